"""Files that appear whole or not at all, and users' text files."""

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
    """Lets a command refuse a bad output path before it does the work."""
    target = Path(path)
    if target.exists() and not target.is_file():
        raise InputError(f"cannot write {target}: it is not a regular file; name a file")
    if not target.parent.is_dir() or not os.access(target.parent, os.W_OK):
        raise InputError(f"cannot write {target}: {target.parent} is not a writable folder; create it or pick another")
    return target


@contextmanager
def replacing(path: str | os.PathLike[str], owner: str = "") -> Iterator[Path]:
    """Yields a scratch path that takes the place of `path` if the block succeeds. Its name ends in `owner`.part."""
    target = check_writable(path).resolve()
    scratch = target.with_name(f".{uuid.uuid4().hex}{owner}.part")
    try:
        yield scratch
        with scratch.open("rb") as written:  # or a power cut could leave the new name on no data
            os.fsync(written.fileno())
        scratch.replace(target)
    finally:
        scratch.unlink(missing_ok=True)


def remove_abandoned(folder: Path) -> None:
    """What `replacing` had begun when it was killed. Where others write too, only its age tells."""
    for scratch in folder.glob(f".{'[0-9a-f]' * 32}.part"):
        with suppress(OSError):
            if scratch.stat().st_mtime < time.time() - 3600:
                scratch.unlink()


def file_stem(name: str) -> str:
    """With whatever a file name cannot hold written as in a URL. Give it a suffix."""
    return re.sub(r"[%/\x00-\x1f]", lambda match: f"%{ord(match[0]):02X}", name)


def named(folder: Path, name: str) -> Path:
    """The name is UTF-8 on disk. Triton's embedded Python would take it for ASCII, whatever the locale."""
    return folder / os.fsdecode(name.encode(errors="surrogateescape"))


def stem_of(path: Path) -> str:
    """The inverse of `named`, without the suffix."""
    return os.fsencode(path.stem).decode(errors="surrogateescape")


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
