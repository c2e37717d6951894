"""A `speechrt serve` to put on trial. `make trials` runs at full size, and only then holds figures to their targets."""

import json
import os
import re
import socket
import sys
import time
from contextlib import ExitStack, closing, contextmanager
from http.client import HTTPConnection
from pathlib import Path

from tests.helpers.serving import descendants, holds_nothing, http, serve_command
from tests.support import FULL, SEEDED

KEY = "sk-trial"
AUTH = {"authorization": f"Bearer {KEY}"}
STEPS = 1
CAPACITY, MAX_CONNECTIONS, MAX_VOICES = 8, 100, 3
#: This sentence gives about 5 s of the seeded model's noise.
SENTENCE = "This sentence is said again and again, for a long time. "
#: Batched audio is compared on this one. `SENTENCE` meets a tie between two tokens, which a batch's rounding breaks.
STEADY = "Eight streams are open, and all of them have to end well. "


def figure(name, value, limit):
    print(f"\n{name}: {value:.3g} (target: at most {limit:g})")
    assert value <= limit or not FULL


@contextmanager
def stopwatch(times):
    started = time.monotonic()
    yield
    times.append(time.monotonic() - started)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


class Endpoint:
    """An address that serves the gateway's API: a server, or a proxy in front of some."""

    def __init__(self, port):
        self.port, self.address = port, f"127.0.0.1:{port}"

    @contextmanager
    def open(self, method, path, body=None, headers=AUTH):
        if isinstance(body, dict):
            body, headers = json.dumps(body), {"content-type": "application/json"} | headers
        with closing(HTTPConnection(self.address, timeout=120)) as connection:
            connection.request(method, path, body, headers)
            with connection.getresponse() as response:
                yield response

    def ask(self, *request, **more):
        with self.open(*request, **more) as response:
            return response.status, response.read()

    def speech(self, text, headers=AUTH, **fields):
        body = {"input": text, "response_format": "pcm", "seed": 0, "voice": "low"} | fields
        return self.open("POST", "/v1/audio/speech", body, headers)

    def form(self, path, **fields):
        parts = [
            f'--cut\r\ncontent-disposition: form-data; name="{name}"'.encode()
            + (b'; filename="a"\r\n\r\n' + value if isinstance(value, bytes) else f"\r\n\r\n{value}".encode())
            for name, value in fields.items()
        ]
        body = b"\r\n".join([*parts, b"--cut--\r\n"])
        return self.ask("POST", path, body, AUTH | {"content-type": "multipart/form-data; boundary=cut"})

    def is_ready(self):
        try:
            return self.ask("GET", "/health/ready", headers={})[0] == 200
        except ConnectionRefusedError:
            return False


class Server(Endpoint):
    """A `speechrt serve` on the seeded model, with API keys, small limits and its log in `folder`."""

    def __init__(self, folder, *flags):
        super().__init__(free_port())
        self.scratch, self._log = folder / "scratch", folder / "log"
        self._running = ExitStack()
        self.scratch.mkdir()
        self.triton, self.process = self._running.enter_context(
            serve_command(
                [sys.executable, "-m", "speechrt_app"],
                *f"--model {SEEDED} --backend torch --steps {STEPS} --port {self.port} --min-pace 0".split(),
                *f"--max-requests {CAPACITY} --max-connections {MAX_CONNECTIONS} --max-voices {MAX_VOICES}".split(),
                *flags,
                env=os.environ | {"SPEECHRT_API_KEY": f"sk-other,{KEY}", "TMPDIR": str(self.scratch)},
                stderr=self._running.enter_context(self._log.open("w")),
            )
        )

    def close(self):
        self._running.close()

    def log(self):
        return [json.loads(line) for line in self._log.read_text().splitlines(True) if re.fullmatch(r"{.*}\n", line)]

    def metrics(self):
        lines = http(self.triton, "metrics", "/metrics")[1].splitlines()
        return {line.rpartition(" ")[0]: float(line.rpartition(" ")[2]) for line in lines if line[:1].isalpha()}

    def is_idle(self):
        return holds_nothing(self.triton) and not self.metrics()["speechrt_open_requests"]

    def processes(self):
        return descendants(self.process.pid)

    def process_of(self, model):
        (pid,) = (
            pid for pid in self.processes() if f"/{model}/1/".encode() in Path(f"/proc/{pid}/cmdline").read_bytes()
        )
        return pid

    def shared_memory(self):
        prefix = re.search(rb"speechrt_\w{32}_", Path(f"/proc/{self.processes()[0]}/cmdline").read_bytes())[0]
        return list(Path("/dev/shm").glob(f"{prefix.decode()}*"))
