"""The output folder, and its record of which files are finished. docs/batch.md describes the format."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path

from speechrt.audio.encode import Written
from speechrt.errors import InputError
from speechrt.files import replacing
from speechrt.records import read_record, write_record

FORMAT = "speechrt-batch"
FORMAT_VERSION = 1
_RECORDS = ".speechrt-batch"


@dataclass(frozen=True)
class Finished:
    #: Of all that decides the audio.
    fingerprint: str
    size: int
    seconds: float
    truncated: bool


class OutputFolder:
    def __init__(self, path: Path) -> None:
        self.path, self._records = path, path / _RECORDS

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Also removes what a killed run was writing."""
        from filelock import FileLock, Timeout

        lock = FileLock(self._records / "lock", timeout=0)
        try:
            self._records.mkdir(parents=True, exist_ok=True)
            lock.acquire()
        except Timeout:
            raise InputError(f"another batch is writing to {self.path}; wait for it, or use another --out") from None
        except OSError as error:
            raise InputError(f"cannot write to {self.path}: {error.strerror}; use another --out") from None
        try:
            for folder in (self.path, self._records):
                for scratch in folder.glob(f".{'[0-9a-f]' * 32}.part"):
                    scratch.unlink()
            yield
        finally:
            lock.release()

    def finished(self, name: str, fingerprint: str) -> Finished | None:
        """None if the file is still to be made."""
        file = self.path / name
        record = read_record(self._record(name), FORMAT, FORMAT_VERSION, Finished, "delete it and its audio")
        if file.is_symlink() or (file.exists() and record is None):
            raise InputError(f"{file} was not made by a batch; move it away, or use another --out")
        is_current = record and record.fingerprint == fingerprint and file.exists()
        return record if record and is_current and file.stat().st_size == record.size else None

    def make(self, name: str, fingerprint: str, write: Callable[[Path], Written]) -> Finished:
        """The record goes first, so a kill leaves no file of ours without one."""
        with replacing(self.path / name) as scratch:
            written = write(scratch)
            record = Finished(fingerprint, scratch.stat().st_size, *written)
            write_record(self._record(name), FORMAT, FORMAT_VERSION, asdict(record))
        return record

    def _record(self, name: str) -> Path:
        return self._records / f"{name}.json"
