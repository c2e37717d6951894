"""One Triton process and everything that it starts."""

from __future__ import annotations

import contextlib
import json
import logging
import os
import re
import secrets
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections import deque
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from speechrt.deployment import Deployment
from speechrt.errors import ModelError
from speechrt.formats import checksums
from speechrt_app.serving.triton import reaper
from speechrt_app.serving.triton.addresses import Addresses
from speechrt_app.serving.triton.binary import triton_command
from speechrt_triton.limits import Limits
from speechrt_triton.logs import REQUEST_EVENT, logs_text
from speechrt_triton.repository import Layout
from speechrt_triton.settings import Launch, write_repository
from speechrt_triton.status_table import StatusTable

log = logging.getLogger(__name__)

START_SECONDS = 900
#: The reaper has this long to clean up, and then as long again to die.
_REAP_SECONDS = 5
#: Triton prints lines like these on every machine without a GPU.
_HARMLESS = re.compile(
    r"CudaDriverHelper|CUDA driver|unable to create stream|NVML|DCGM|pinned (system )?memory|CUDA memory pool"
)
_CLOSED_APIS = "model-repository,shared-memory,logging,trace"


@dataclass(eq=False)
class TritonServer:
    """A Triton that is ready inside the `with` block, which may be entered again to restart it.

    After the block, no process, file or shared memory of the server is left.
    """

    deployment: Deployment
    addresses: Addresses
    offline: bool = False
    one_process: bool = False
    limits: Limits | None = None
    #: This is called with the log fields of each request that has ended.
    on_request: Callable[[dict[str, Any]], None] = lambda fields: None

    def __post_init__(self) -> None:
        if self.limits:
            options = replace(self.deployment.options, max_requests=self.limits.max_requests)
            self.deployment = replace(self.deployment, options=options)
        family = self.deployment.model.family
        self._layout = Layout(family, family, self.offline, self.one_process)
        # Memory is planned once, because at a restart the old processes may still hold theirs.
        self.deployment = replace(self.deployment, memory=self.deployment.memory_plan(len(self._layout.steps)))

    def __enter__(self) -> TritonServer:
        self._output: deque[str] = deque(maxlen=500)
        self._is_ready = False
        with contextlib.ExitStack() as cleanup:
            folder = tempfile.mkdtemp(prefix="speechrt-")
            prefix = f"speechrt_{secrets.token_hex(16)}_"
            cleanup.callback(reaper.remove_files, folder, prefix)
            self._start(Path(folder), prefix)
            cleanup.callback(self._stop)
            self._wait_until_ready()
            self._cleanup = cleanup.pop_all()
        return self

    def __exit__(self, *exception: object) -> None:
        self._cleanup.close()

    def exit_status(self) -> int | None:
        return self._process.poll()

    def stub_pids(self) -> list[int]:
        """Returns the ids of the processes that run the Python models."""
        return [int(row["pid"]) for row in self.status_table.members()]

    def answers_ready(self) -> bool:
        return self.addresses.get("http", "/v2/health/ready") is not None

    def write_models(self, folder: Path, status_table: Path) -> None:
        """Writes the repository of one run, which links to the model's folder."""
        deployment = self.deployment
        limits = self.limits or Limits.default(bool(deployment.manifest.gpu))
        launch = Launch(str(status_table), self.addresses.of("grpc"), asdict(deployment.memory_plan()), checksums.known)
        link = write_repository(folder, self._layout, deployment, limits, launch=launch, log_text=logs_text())
        link.symlink_to(deployment.model.path.resolve())

    def _start(self, folder: Path, prefix: str) -> None:
        command, environment = triton_command(folder)
        command += [
            f"--model-repository={folder / 'models'}",
            *self.addresses.flags(),
            "--disable-auto-complete-config",
            "--model-control-mode=none",
            # These APIs are closed with a key that no client is given.
            f"--http-restricted-api={_CLOSED_APIS}:key={secrets.token_hex(16)}",
            f"--grpc-restricted-protocol={_CLOSED_APIS}:key={secrets.token_hex(16)}",
            f"--backend-config=python,shm-region-prefix-name={prefix}",
            "--log-info=false",
        ]
        log.info("starting Triton")
        table_path = reaper.SHARED_MEMORY / f"{prefix}status_table"
        self.status_table = StatusTable.create(table_path)
        self.write_models(folder / "models", table_path)
        self._process = subprocess.Popen(
            [sys.executable, "-I", "-S", reaper.__file__, str(folder), prefix, *command],
            env=environment,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            errors="replace",
            start_new_session=True,
        )
        self._reader = threading.Thread(target=self._read_output, name="speechrt-triton-output", daemon=True)
        self._reader.start()

    def _read_output(self) -> None:
        assert self._process.stdout is not None
        with self._process.stdout as lines:
            for line in map(str.rstrip, lines):
                if fields := _log_fields(line):
                    self._pass_on(fields)
                elif line and (self.deployment.manifest.gpu or not _HARMLESS.search(line)):
                    (log.warning if self._is_ready else self._output.append)(line)

    def _pass_on(self, fields: dict[str, Any]) -> None:
        if fields["message"] == REQUEST_EVENT:
            self.on_request(fields)
        else:
            log.warning("%s", fields["message"], extra={"fields": fields})

    def _wait_until_ready(self) -> None:
        deadline = time.monotonic() + START_SECONDS
        while not self.answers_ready():
            if self._process.poll() is not None or time.monotonic() > deadline:
                self._reader.join(1)
                errors = [match[1] for line in self._output if (match := re.search(r"(\w*Error: .*|error.*)", line))]
                reason = next(iter(errors or reversed(self._output)), "it printed nothing")
                raise ModelError(f"Triton did not start: {reason[:500]}")
            time.sleep(0.1)
        self._is_ready = True
        for line in list(self._output):
            log.warning(line)

    def _stop(self) -> None:
        assert self._process.stdin is not None
        self._process.stdin.close()
        self._process.send_signal(signal.SIGCONT)  # The reaper may have been stopped.
        status = self._wait_for_reaper()
        if status is None or status < 0:
            # The reaper is stuck or was killed, but its process group holds Triton and its children.
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
            if self._wait_for_reaper() is None:
                log.error("process %d outlives SIGKILL, and is left behind", self._process.pid)
        self._reader.join(5)

    def _wait_for_reaper(self) -> int | None:
        """Returns the reaper's exit status, or None if it does not exit in time."""
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(_REAP_SECONDS)
        return self._process.returncode


def _log_fields(line: str) -> dict[str, Any] | None:
    """Parses one of our JSON log lines. Returns None for other lines, and for one that another process cut into."""
    with contextlib.suppress(ValueError):
        return json.loads(line) if line.startswith('{"time": ') else None
    return None
