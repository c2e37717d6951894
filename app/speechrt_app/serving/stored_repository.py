"""A model repository on disk, for a Triton that the user runs. docs/own-triton.md describes its format."""

from __future__ import annotations

import fcntl
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path

from speechrt.deployment import Deployment
from speechrt.errors import InputError
from speechrt.formats.files import named
from speechrt.formats.model_folder import CONFIG_FILE, VOICES_FOLDER, transcript_of
from speechrt.formats.records import read_record, write_record
from speechrt_triton.repository import FORMAT_VERSION, Layout
from speechrt_triton.settings import place_in_model

FORMAT = "speechrt-repository"
_RECORD_SUFFIX = ".speechrt.json"
_SCRATCH_FOLDER = ".speechrt.part"


@dataclass(frozen=True)
class _Record:
    """The list of the models that were written under one name. Only these may be replaced."""

    models: list[str]

    def __post_init__(self) -> None:
        for model in self.models:
            if Path(model).name != model or model in ("", ".."):
                raise TypeError(f"{model!r} is no model's name")


class StoredRepository:
    """A folder that is new, is empty, or holds models that speechrt wrote, under one name or several."""

    def __init__(self, path: Path) -> None:
        self.path = path
        if path.exists() and not path.is_dir():
            raise InputError(f"{path} is not a folder; give --out a new or empty one")
        has_content = any(entry.name not in (_SCRATCH_FOLDER, "lost+found") for entry in path.glob("*"))
        if has_content and not any(map(_read, path.glob(f"*{_RECORD_SUFFIX}"))):
            raise InputError(
                f"{path} is not a repository that speechrt wrote; give --out a new or empty folder, and give Triton "
                "a --model-repository for each"
            )
        if not os.access(next(folder for folder in (path, *path.absolute().parents) if folder.exists()), os.W_OK):
            raise InputError(f"cannot write {path}: it is not in a writable folder; pick another")

    @contextmanager
    def replacing(self, layout: Layout) -> Iterator[Path]:
        """Yields a scratch folder. If the block succeeds, its models take the place of those of the same name."""
        self.path.mkdir(parents=True, exist_ok=True)
        record_path, scratch = self.path / (layout.name + _RECORD_SUFFIX), self.path / _SCRATCH_FOLDER
        with _locked(self.path):
            earlier = (_read(record_path) or _Record([])).models
            for model in layout.models:
                if model not in earlier and os.path.lexists(self.path / model):
                    raise InputError(f"{self.path / model} is another model; pick another --name")
            shutil.rmtree(scratch, ignore_errors=True)
            try:
                yield scratch / "new"
                # The record claims the old and the new models meanwhile, so a run that is killed can be repeated.
                _write(record_path, sorted({*earlier, *layout.models}))
                for model in earlier:
                    if os.path.lexists(self.path / model):
                        (self.path / model).rename(scratch / f"old-{model}")
                for model in layout.models:
                    (scratch / "new" / model).rename(self.path / model)
                _write(record_path, layout.models)
            finally:
                shutil.rmtree(scratch, ignore_errors=True)


def copy_model(deployment: Deployment, target: Path) -> None:
    """Copies the converted model with its presets, and of its engines and drafts only those that are used."""
    model = deployment.model
    files = [named(model.path, name) for name in (CONFIG_FILE, *model.files)]
    for clip in (model.path / VOICES_FOLDER).glob("*.wav"):
        files += filter(None, (clip, transcript_of(clip)))
    folders = {deployment.engines, deployment.options.draft, *(path for path, _ in deployment.stage_engines.values())}
    for folder in filter(None, folders):
        files += filter(Path.is_file, named(model.path, place_in_model(deployment, folder)).rglob("*"))
    for file in files:
        copy = target / file.relative_to(model.path)
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(file, copy)


def _read(path: Path) -> _Record | None:
    return read_record(path, FORMAT, FORMAT_VERSION, _Record, remedy="give --out a new or empty folder")


def _write(path: Path, models: list[str]) -> None:
    write_record(path, FORMAT, FORMAT_VERSION, asdict(_Record(models)))


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)
