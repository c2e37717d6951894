"""The converted-model format. docs/models.md describes it."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from speechrt.errors import ModelError, first_line
from speechrt.formats.files import stem_of
from speechrt.formats.records import read_record, write_record

if TYPE_CHECKING:
    from torch import Tensor, device, nn

FORMAT = "speechrt-model"
FORMAT_VERSION = 1
CONFIG_FILE = "config.json"
VOICES_FOLDER = "voices"
#: Inside a model's folder: a whole new model, which takes the old one's place before either is read.
INCOMING_FOLDER = ".speechrt.incoming"

Network = TypeVar("Network", bound="nn.Module")


@dataclass(frozen=True)
class ModelFolder:
    path: Path
    family: str
    config: dict[str, Any]
    weights_hash: str
    #: Sizes of the converted files, by name.
    files: dict[str, int]
    #: Identifies what was converted, so that an unchanged source is skipped.
    source: str
    #: The weights are random, and the output is not speech.
    seeded: bool

    def __post_init__(self) -> None:
        check_inside(self.files)

    @classmethod
    def find(cls, path: Path) -> ModelFolder | None:
        _move_in(path)
        return read_record(path / CONFIG_FILE, FORMAT, FORMAT_VERSION, partial(cls, path))

    @classmethod
    def open(cls, path: Path) -> ModelFolder:
        folder = cls.find(path)
        if folder is None:
            raise ModelError(f"{path} is not a converted model; run `speechrt convert` first")
        if damaged := folder.damaged_files():
            raise ModelError(f"{path / damaged[0]} is missing or cut short; copy or convert the model again")
        return folder

    def write(self, folder: Path) -> None:
        fields = {name: value for name, value in vars(self).items() if name != "path"}
        write_record(folder / CONFIG_FILE, FORMAT, FORMAT_VERSION, fields)

    def damaged_files(self) -> list[str]:
        return damaged_files(self.path, self.files)

    def tensors(self, file: str, prefix: str) -> dict[str, Tensor]:
        """The tensors under `prefix`, named without it."""
        from safetensors import SafetensorError, safe_open

        try:
            with safe_open(self.path / file, "pt") as stored:
                names = stored.keys()
                return {name.removeprefix(prefix): stored.get_tensor(name) for name in names if name.startswith(prefix)}
        except (OSError, SafetensorError) as error:
            raise ModelError(f"cannot read {self.path / file} ({first_line(error)}); convert the model again") from None

    def network(self, make: Callable[[], Network], file: str, prefix: str, on: device | None) -> Network:
        """A network with exactly the tensors under `prefix`. With no device they stay mapped from the file."""
        import torch

        with torch.device("meta"):
            network = make()
        tensors = self.tensors(file, prefix + ".")
        if on is not None:
            # A copy on the CPU too: the file's tensors are not aligned, which slows matrix products.
            tensors = {name: tensor.to(on, copy=True) for name, tensor in tensors.items()}
        try:
            network.load_state_dict(tensors, assign=True)
        except RuntimeError as error:
            detail = " ".join(str(error).split())[:300]
            raise ModelError(f"{self.path / file} does not fit {CONFIG_FILE} ({detail}); convert again") from None
        return network.requires_grad_(False).eval().to(on or "cpu")

    def voice_names(self) -> list[str]:
        return sorted(stem_of(clip) for clip in (self.path / VOICES_FOLDER).glob("*.wav"))


def _move_in(path: Path) -> None:
    """Any reader finishes what a killed writer began, and several may do so at once. Added voices stay."""
    incoming = path / INCOMING_FOLDER
    if not incoming.is_dir():
        return
    with suppress(FileNotFoundError):
        for entry in sorted(incoming.rglob("*")):
            with suppress(FileNotFoundError):
                if entry.is_dir():
                    (path / entry.relative_to(incoming)).mkdir(exist_ok=True)
                else:
                    entry.replace(path / entry.relative_to(incoming))
    for folder in (incoming / VOICES_FOLDER, incoming):
        with suppress(FileNotFoundError):
            folder.rmdir()


def check_inside(names: Iterable[str]) -> None:
    """A record's files are read and copied by name. `read_record` reports the error."""
    for name in map(Path, names):
        if name.is_absolute() or ".." in name.parts:
            raise TypeError(f"{str(name)!r} is outside the folder")


def transcript_of(clip: Path) -> Path | None:
    """A link may lead where the clip's own does, as in a hub's cache, but not to any file of whoever serves it."""
    transcript = clip.with_suffix(".txt")
    if not transcript.exists():
        return None
    if transcript.resolve().parent not in (clip.parent.resolve(), clip.resolve().parent):
        raise ModelError(f"{transcript} is a link to another folder; put the transcript itself there")
    return transcript


def file_sizes(folder: Path) -> dict[str, int]:
    return {str(file.relative_to(folder)): file.stat().st_size for file in sorted(folder.rglob("*")) if file.is_file()}


def damaged_files(folder: Path, sizes: dict[str, int]) -> list[str]:
    return [n for n, size in sizes.items() if not (folder / n).is_file() or (folder / n).stat().st_size != size]
