"""Clients and commands exit however they end, even when their server has stopped answering.

`make trials` allows each 2 s. Otherwise the limit only tells an exit from a hang.
"""

import ctypes
import json
import signal
import socket
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import pytest

from tests.support import FULL, SEEDED, eventually
from tests.trials.harness import SENTENCE

EXIT_SECONDS = 2 if FULL else 20
SPEECHRT = [sys.executable, "-m", "speechrt_app"]
STREAM = [sys.executable, "-c", "import sys; from speechrt_client.stream_script import main; sys.exit(main())"]
only_in_full = pytest.mark.skipif(not FULL, reason="`make trials` runs it")


@contextmanager
def running(command, folder):
    def restore_ctrl_c():
        signal.signal(signal.SIGINT, signal.SIG_DFL)  # A shell's background job ignores it.

    output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen(command, cwd=folder, preexec_fn=restore_ctrl_c, **output) as process:
        try:
            yield process
        finally:
            process.kill()


def script(code):
    return [sys.executable, "-u", "-c", code]


def send_to_last_thread(process, number):
    """The kernel may give a process's signal to any of its threads, and the main thread then sleeps on."""
    time.sleep(0.2)  # The main thread has to be waiting by then.
    thread = max(int(task.name) for task in Path(f"/proc/{process.pid}/task").iterdir())
    assert ctypes.CDLL(None).tgkill(process.pid, thread, number) == 0


def read_until(process, words):
    assert any(words in line for line in process.stdout), f"it never printed {words!r}"


@pytest.mark.parametrize(("ending", "code"), [("pass", 0), ("1 / 0", 1)])
def test_a_script_that_leaves_its_streams_open_exits_and_frees_the_server(server, tmp_path, ending, code):
    client = f"from speechrt_client import GrpcClient; client = GrpcClient({server.triton.of('grpc')!r})"
    streams = f"streams = [client.stream({SENTENCE * 30!r}) for _ in range(2)]; list(map(next, streams))"
    with running(script(f"{client}; {streams}; print('left'); {ending}"), tmp_path) as process:
        read_until(process, "left")
        assert process.wait(EXIT_SECONDS) == code
    eventually(server.is_idle)


@pytest.mark.parametrize("command", ["say --file rows/a.txt -o a.wav", "batch rows -o out"])
def test_a_command_exits_after_a_write_error(server, tmp_path, command):
    (tmp_path / "rows").mkdir()
    (tmp_path / "rows/a.txt").write_text(SENTENCE * 30)
    limited = ["bash", "-c", 'ulimit -f 20 && exec "$@"', "bash", *SPEECHRT]
    with running([*limited, *command.split(), "--url", server.triton.of("grpc")], tmp_path) as process:
        read_until(process, "File too large")
        assert process.wait(EXIT_SECONDS) == 1
    assert not list(tmp_path.rglob("*.part"))


BENCH = """
from speechrt_client import GrpcClient, load_generator
import sys
load_generator.closed_loop(lambda number: GrpcClient(sys.argv[-1]).stream("Hi."), 2, 4)
"""
EVAL = [*SPEECHRT, "eval", "rows.jsonl", "--asr", "openai/whisper-base"]


@pytest.mark.parametrize(
    ("command", "scheme", "number", "code"),
    [
        ([*SPEECHRT, "batch", "rows.jsonl", "-o", "out"], "", signal.SIGTERM, 130),
        ([*SPEECHRT, "batch", "rows.jsonl", "-o", "out"], "http://", signal.SIGINT, 130),
        ([*SPEECHRT, "say", "Hi.", "-o", "a.wav"], "http://", signal.SIGTERM, 130),
        ([*STREAM, "Hi.", "-o", "a.wav"], "", signal.SIGINT, 130),
        (script(BENCH), "", signal.SIGINT, -signal.SIGINT),
        pytest.param(EVAL, "http://", signal.SIGTERM, 130, marks=only_in_full),
    ],
)
def test_a_signal_ends_a_command_whose_server_never_answers(tmp_path, command, scheme, number, code):
    (tmp_path / "rows.jsonl").write_text(json.dumps({"id": "a", "text": "Hi."}))
    with socket.create_server(("127.0.0.1", 0)) as mute:
        mute.settimeout(120)
        url = f"{scheme}127.0.0.1:{mute.getsockname()[1]}"
        with running([*command, "--url", url], tmp_path) as process, mute.accept()[0] as connection:
            assert connection.recv(1)
            send_to_last_thread(process, number)
            assert process.wait(EXIT_SECONDS) == code
    assert not list(tmp_path.rglob("*.part"))


@only_in_full
def test_ctrl_c_ends_a_script_whose_engine_is_in_a_long_step(tmp_path):
    engine = f"import time, speechrt_app; engine = speechrt_app.load({SEEDED!r}, backend='torch', steps=100)"
    streams = f"streams = [engine.stream({SENTENCE * 5!r}) for _ in range(16)]; next(streams[0])"
    with running(script(f"{engine}; {streams}; print('speaking'); time.sleep(60)"), tmp_path) as process:
        read_until(process, "speaking")
        process.send_signal(signal.SIGINT)
        assert process.wait(EXIT_SECONDS) == -signal.SIGINT
