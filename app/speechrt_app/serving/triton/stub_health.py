"""Keeps Triton's own check of its Python processes from failing a request during a short pause.

The Python backend runs each model in a process that it calls a stub. While a call waits, the backend clears a flag in
shared memory each second, and fails the call unless the stub has set the flag again. No setting changes that second.
The launcher therefore sets the flags too, which leaves the watchdog as the only judge of a stub.
"""

from __future__ import annotations

import logging
import os
import threading
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from speechrt_app.serving.triton.reaper import SHARED_MEMORY

log = logging.getLogger(__name__)

_PERIOD_SECONDS = 0.1
#: A stub's command line names its region of shared memory, and the offset of the backend's `IPCControlShm` in it.
_REGION_ARGUMENT, _OFFSET_ARGUMENT = 2, 7
#: The structure follows its reference count, which is padded to 16 bytes. Its first field is the flag, `stub_health`.
_ONE_REFERENCE, _FLAG_OFFSET = (1).to_bytes(4, "little"), 16


@contextmanager
def vouching_for(pids: Iterable[int]) -> Iterator[None]:
    """Sets the health flags of these stubs, on a thread, inside the `with` block."""
    stop = threading.Event()
    with ExitStack() as files:
        flags = [flag for pid in pids if (flag := _open_flag(pid, files))]

        def vouch() -> None:
            while not stop.wait(_PERIOD_SECONDS):
                for region, offset in flags:
                    os.pwrite(region.fileno(), b"\1", offset)

        thread = threading.Thread(target=vouch, name="speechrt-stub-health", daemon=True)
        thread.start()
        try:
            yield
        finally:
            stop.set()
            thread.join(1)


def _open_flag(pid: int, files: ExitStack) -> tuple[BinaryIO, int] | None:
    """Returns a stub's region and its flag's offset, or None if the stub has gone or its layout is not as expected."""
    with suppress(OSError, IndexError, ValueError):
        arguments = os.fsdecode(Path(f"/proc/{pid}/cmdline").read_bytes()).split("\0")
        offset = int(arguments[_OFFSET_ARGUMENT])
        region = files.enter_context((SHARED_MEMORY / Path(arguments[_REGION_ARGUMENT]).name).open("r+b"))
        found = os.pread(region.fileno(), _FLAG_OFFSET + 1, offset)
        if found.startswith(_ONE_REFERENCE) and found[_FLAG_OFFSET] in (0, 1):
            return region, offset + _FLAG_OFFSET
    log.warning("the health flag of process %d was not found, so Triton may fail requests if it pauses for 1 s", pid)
    return None
