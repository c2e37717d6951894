import base64
import random
import re
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from itertools import islice
from pathlib import Path

import pytest

from speechrt import InputError, Speech, Voice
from speechrt_client import GrpcClient
from tests.helpers.audio import tone
from tests.support import FULL, eventually
from tests.trials import callers
from tests.trials.callers import STREAMING, UNARY, assert_is
from tests.trials.harness import AUTH, CAPACITY, figure

REQUESTS, CASES, ROUNDS = (5000, 60, 20) if FULL else (60, 6, 2)
TEXTS = ["Hi.", "No.", "Yes", "Go!", "7", "好", "Oh.", "Why?", "Not now, but a little later."]


def memory(server):
    """Returns each process's proportional set size in MiB, so that shared libraries and shared memory count once."""
    files = [Path(f"/proc/{pid}/smaps_rollup") for pid in (server.process.pid, *server.processes())]
    return [int(re.search(r"Pss: +(\d+)", file.read_text())[1]) / 1024 for file in files]


def descriptors(server):
    return [len(list(Path(f"/proc/{pid}/fd").iterdir())) for pid in (server.process.pid, *server.processes())]


class Case:
    """A request and its expected audio. No two cases sound alike, so audio sent to the wrong caller is noticed."""

    def __init__(self, number, oracle, folder):
        self.text, self.options = TEXTS[number % len(TEXTS)], {"seed": number, "speed": (1, 1, 1.5)[number % 3]}
        voice = ("low", "high")[number % 2]
        self.fields = self.options | {"voice": voice}
        if number % 4 == 0:
            Speech(tone(100 + number, 1 + number / 30), 24_000).save(clip := folder / f"{number}.wav")
            self.fields |= {"ref_audio": base64.b64encode(clip.read_bytes()).decode(), "ref_text": "A tone."}
            voice = Voice.from_file(clip, "A tone.")
        self.options["voice"] = voice
        self.streamed = Speech.join(oracle.stream(self.text, **self.options))
        self.whole = oracle.synthesize(self.text, **self.options)

    def by(self, call, server, text=None):
        return call(server, text or self.text, **self.options if call in (callers.grpc_stream, *UNARY) else self.fields)


def leave_before_any_audio(server, seconds):
    body = b'{"input": "This is never heard."}'
    head = f"POST /v1/audio/speech HTTP/1.1\r\nhost: x\r\nauthorization: {AUTH['authorization']}\r\n"
    with socket.create_connection(("127.0.0.1", server.port)) as line:
        line.sendall(f"{head}content-type: application/json\r\ncontent-length: {len(body)}\r\n\r\n".encode() + body)
        time.sleep(seconds)


def test_mixed_requests_of_which_a_fifth_are_cancelled(server, oracle, tmp_path):
    cases = [Case(number, oracle, tmp_path) for number in range(CASES)]

    def request(number):
        draw = random.Random(number)
        case, call = draw.choice(cases), draw.choice(STREAMING if number % 5 == 0 else STREAMING + UNARY)
        if number % 15 == 0:
            leave_before_any_audio(server, draw.uniform(0, 0.1))
        elif number % 5 == 0:
            with closing(case.by(call, server, case.text + " And a good deal more.")) as stream:
                assert list(islice(stream, draw.randint(1, 2)))
        elif number % 50 == 1:
            with pytest.raises(InputError, match="no voice called"):
                GrpcClient(server.triton.of("grpc")).synthesize("Hi.", voice="nobody")
        else:
            assert_is(case.by(call, server), case.whole if call in UNARY else case.streamed)

    before, logged, sizes, files = server.metrics(), len(server.log()), [], []
    with ThreadPoolExecutor(CAPACITY // 2) as threads:  # one that has left may hold its place a moment longer
        for start in range(0, REQUESTS, REQUESTS // ROUNDS):
            list(threads.map(request, range(start, start + REQUESTS // ROUNDS)))
            eventually(server.is_idle)
            sizes.append(memory(server))
            files.append(descriptors(server))
            print(start, [round(size) for size in sizes[-1]], files[-1], flush=True)
    after = server.metrics()
    for name in ("speechrt_restarts_total", 'speechrt_requests_total{outcome="failed"}', "speechrt_queue_depth"):
        assert after[name] == before[name], name
    assert not [line for line in server.log()[logged:] if line["level"] != "info"]
    eventually(lambda: sum(descriptors(server)) <= sum(files[0]))
    half, end = sum(sizes[ROUNDS // 2 - 1]), sum(sizes[-1])
    figure(f"{REQUESTS} requests: % growth in the last half, from {half:.0f} MiB", 100 * (end / half - 1), 2)
