"""The output folder, and its record of which files are finished. docs/batch.md describes the format."""

from __future__ import annotations

import fcntl
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from speechrt.errors import InputError
from speechrt.formats.files import replacing
from speechrt.formats.records import read_record, write_record
from speechrt.speech_writer import Written
from speechrt_app.batch.shard import Shard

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
    def __init__(self, path: Path, shard: Shard) -> None:
        self.path, self._records, self._owner = path, path / _RECORDS, shard.suffix

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Against a run with the same rows. Also removes what a killed one was writing."""
        locks = {"lock": fcntl.LOCK_SH} | {f"lock{self._owner}": fcntl.LOCK_EX}
        with ExitStack() as held:
            try:
                self._records.mkdir(parents=True, exist_ok=True)
                for name, kind in locks.items():
                    fcntl.flock(held.enter_context((self._records / name).open("a+")), kind | fcntl.LOCK_NB)
            except BlockingIOError:
                raise InputError(
                    f"another batch is writing to {self.path}; wait for it, or use another --out"
                ) from None
            except OSError as error:
                raise InputError(f"cannot write to {self.path}: {error.strerror}; use another --out") from None
            for folder in (self.path, self._records):
                for scratch in folder.glob(f".{'[0-9a-f]' * 32}{self._owner or '*'}.part"):
                    scratch.unlink()
            yield

    def finished(self, name: str, fingerprint: str) -> Finished | None:
        """None if the file is still to be made."""
        file = self.path / name
        record = read_record(self._record(name), FORMAT, FORMAT_VERSION, Finished, "delete it and its audio")
        if file.is_symlink() or (file.exists() and record is None):
            raise InputError(f"{file} was not made by a batch; move it away, or use another --out")
        is_current = record and record.fingerprint == fingerprint and file.exists()
        return record if record and is_current and file.stat().st_size == record.size else None

    def make(self, name: str, fingerprint: str, write: Callable[[Path], Written]) -> Finished:
        """A record that matches no row goes first, so that a kill leaves no file of ours unknown or misdescribed."""

        def note(record: Finished) -> None:
            write_record(self._record(name), FORMAT, FORMAT_VERSION, asdict(record), self._owner)

        with replacing(self.path / name, self._owner) as scratch:
            written = write(scratch)
            record = Finished(fingerprint, scratch.stat().st_size, *written)
            note(replace(record, fingerprint=""))
        note(record)
        return record

    def _record(self, name: str) -> Path:
        return self._records / f"{name}.json"
