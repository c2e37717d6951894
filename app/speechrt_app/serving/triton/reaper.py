"""Triton's parent process, which kills Triton and its descendants and removes their files.

It does so when Triton exits, or when its standard input closes, as that does however the launcher ends.
It is run as a script, and needs only the standard library: `reaper.py FOLDER SHARED_MEMORY_PREFIX COMMAND...`
"""

from __future__ import annotations

import contextlib
import ctypes
import os
import select
import shutil
import signal
import subprocess
import sys
from pathlib import Path

SHARED_MEMORY = Path("/dev/shm")
_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36


def remove_files(folder: str, prefix: str) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    for region in SHARED_MEMORY.glob(f"{prefix}*"):
        region.unlink(missing_ok=True)


def _children() -> list[int]:
    found = []
    for status in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(OSError):
            if int(status.read_bytes().rpartition(b")")[2].split()[1]) == os.getpid():
                found.append(int(status.parent.name))
    return found


def _run(folder: str, prefix: str, *command: str) -> int:
    prctl = ctypes.CDLL(None).prctl
    prctl(_PR_SET_CHILD_SUBREAPER, 1)  # Orphans become our children, even those that left the process group.
    prctl(_PR_SET_PDEATHSIG, int(signal.SIGCONT))  # If this process is stopped, the launcher's death wakes it.
    for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGINT):
        signal.signal(number, lambda *_: None)  # Only the launcher decides when to stop.
    triton = subprocess.Popen(
        command, stdin=subprocess.DEVNULL, preexec_fn=lambda: prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL))
    )
    while triton.poll() is None and not select.select([sys.stdin], [], [], 0.1)[0]:
        pass
    # Triton is killed, since it holds nothing worth saving, and after some cancels 2.51 never finishes unloading.
    while children := _children():
        for pid in children:
            os.kill(pid, signal.SIGKILL)
        for pid in children:
            os.waitpid(pid, 0)
    remove_files(folder, prefix)
    status = triton.returncode or 0
    return 128 - status if status < 0 else status


if __name__ == "__main__":
    sys.exit(_run(*sys.argv[1:]))
