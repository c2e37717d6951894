"""Fast checksums, by which damage to a stored file is found. They do not guard against a deliberate change."""

from __future__ import annotations

import os
import time
import zlib
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from speechrt.formats.files import file_state, name_in, named

#: The stored checksums depend on this size. Threads take a piece each, so one large file uses every core.
_PIECE_BYTES = 64 << 20
_READ_BYTES = 1 << 20
_MAX_THREADS = 8
#: A file's times advance in ticks, so one that changed this recently could change again and keep its state.
_SETTLING_SECONDS = 0.1

#: The checksums that have been computed, by the state of their file. A launcher hands them on to its processes.
known: dict[str, str] = {}


def checksum(path: Path) -> str:
    """Returns the CRC-32 of the CRC-32s of the file's pieces. A file is read again only once it has changed."""
    stat = path.stat()
    state = file_state(stat)
    if state in known:
        return known[state]
    has_settled = abs(time.time() - stat.st_ctime) > _SETTLING_SECONDS
    with ThreadPoolExecutor(min(_MAX_THREADS, os.cpu_count() or 1)) as pool:
        pieces = pool.map(partial(_piece_crc, path), range(0, stat.st_size, _PIECE_BYTES))
        result = f"{zlib.crc32(b''.join(pieces)):08x}"
    if has_settled:
        known[state] = result
    return result


def _piece_crc(path: Path, start: int) -> bytes:
    crc, buffer = 0, memoryview(bytearray(_READ_BYTES))
    with path.open("rb") as file:
        file.seek(start)
        for _ in range(_PIECE_BYTES // _READ_BYTES):
            crc = zlib.crc32(buffer[: file.readinto(buffer)], crc)
    return crc.to_bytes(4, "little")


def file_sizes(folder: Path) -> dict[str, int]:
    return {name_in(folder, file): file.stat().st_size for file in sorted(folder.rglob("*")) if file.is_file()}


def file_checksums(folder: Path, names: Iterable[str]) -> dict[str, str]:
    return {name: checksum(named(folder, name)) for name in names}


def first_damaged(folder: Path, sizes: Mapping[str, int], checksums: Mapping[str, str]) -> str | None:
    """Returns the name of a file that cannot be read, or whose size or checksum is not the recorded one."""
    for name in {**sizes, **checksums}:
        path = named(folder, name)
        try:
            if not path.is_file() or (name in sizes and path.stat().st_size != sizes[name]):
                return name
            if name in checksums and checksum(path) != checksums[name]:
                return name
        except OSError:
            return name
    return None
