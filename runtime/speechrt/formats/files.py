"""Helpers to write files atomically, to name them safely, and to read users' text files."""

from __future__ import annotations

import os
import re
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from speechrt.errors import InputError


def check_writable(path: str | os.PathLike[str]) -> Path:
    """Raises `InputError` unless `path` can be written, so a command can refuse it before doing the work."""
    target = Path(path)
    if target.exists() and not target.is_file():
        raise InputError(f"cannot write {target}: it is not a regular file; name a file")
    if not target.parent.is_dir() or not os.access(target.parent, os.W_OK):
        raise InputError(f"cannot write {target}: {target.parent} is not a writable folder; create it or pick another")
    return target


@contextmanager
def replacing(path: str | os.PathLike[str], writer_id: str = "") -> Iterator[Path]:
    """Yields a scratch path that takes the place of `path` if the block succeeds.

    The scratch name ends in `writer_id` and ".part", so a writer can find the files that it left behind.
    """
    target = check_writable(path).resolve()
    scratch = target.with_name(f".{uuid.uuid4().hex}{writer_id}.part")
    try:
        yield scratch
        with scratch.open("rb") as written:  # Without the sync, a power cut could leave the new name empty.
            os.fsync(written.fileno())
        scratch.replace(target)
    finally:
        scratch.unlink(missing_ok=True)


def remove_abandoned(folder: Path) -> None:
    """Deletes the scratch files of `replacing` calls that were killed.

    Other processes may be writing to the folder, so only files that are over an hour old count as abandoned.
    """
    for scratch in folder.glob(f".{'[0-9a-f]' * 32}.part"):
        with suppress(OSError):
            if scratch.stat().st_mtime < time.time() - 3600:
                scratch.unlink()


def file_stem(name: str) -> str:
    """Percent-encodes the characters that a file name cannot hold. The caller must add a suffix, as ".." stays."""
    return re.sub(r"[%/\x00-\x1f]", lambda match: f"%{ord(match[0]):02X}", name)


def named(folder: Path, name: str) -> Path:
    """Returns the path of `name`, in UTF-8. Triton's embedded Python would assume ASCII, whatever the locale."""
    return folder / os.fsdecode(name.encode(errors="surrogateescape"))


def stem_of(path: Path) -> str:
    """Returns the name that was given to `named`, without its suffix."""
    return os.fsencode(path.stem).decode(errors="surrogateescape")


def name_in(folder: Path, path: Path) -> str:
    """Returns the name for which `named` gives `path`."""
    return os.fsencode(path.relative_to(folder)).decode(errors="surrogateescape")


def file_state(stat: os.stat_result) -> str:
    """Returns a key that changes whenever the file is written to or replaced."""
    return f"{stat.st_dev} {stat.st_ino} {stat.st_size} {stat.st_mtime_ns} {stat.st_ctime_ns}"


def read_text(path: Path) -> str:
    try:
        text = path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}; check the path") from None
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 (byte {error.start}); save it as UTF-8") from None
    if "\0" in text:
        raise InputError(f"{path} is not UTF-8 text (it holds NUL bytes); save it as UTF-8")
    return text
