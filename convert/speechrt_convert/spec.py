"""The interface that a model family gives the converter. docs/adding-a-family.md shows how to write one."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from speechrt.errors import ModelError
from speechrt.formats.model_folder import ModelFolder
from speechrt.models.registry import find_family
from speechrt.voices.store import EncodedVoice


@dataclass(frozen=True)
class DraftConverter:
    """Converts a family's draft models, for speculative decoding."""

    #: A draft's folder has all of these files.
    files: Sequence[str]
    #: The conversion takes the draft's folder, the model, and the folder to write.
    convert: Callable[[Path, ModelFolder, Path], None]
    write_seeded: Callable[[Path, ModelFolder], None]


@dataclass(frozen=True)
class Part:
    """One file of a checkpoint's weights, which the flag of the part's name replaces."""

    #: The file has one of these names in a checkpoint, and the first that exists is taken.
    files: Sequence[str]
    #: This piece of a tensor's name occurs in no other part, so it shows which part a file holds.
    telltale: str
    #: `--rl` takes one of these files instead.
    rl_files: Sequence[str] = ()
    takes_lora: bool = False

    def names(self, rl: bool) -> Sequence[str]:
        return self.rl_files if rl and self.rl_files else self.files


@dataclass(frozen=True)
class FamilyConverter:
    """Everything that shared code needs to convert a family's checkpoints.

    One folder may serve several versions of a model, so the first four functions take the family's name first.
    """

    #: The marker is a small file that is downloaded first, and by which `is_family` recognises a checkpoint.
    marker_file: Callable[[str], str]
    is_family: Callable[[str, Path], bool]
    #: The wanted files are glob patterns for all that `convert` reads, other than the files of `parts`.
    wanted_files: Callable[[str], list[str]]
    #: The conversion takes the checkpoint, the folder to write, and the file of each of `parts`, with the adapter's
    #: as `lora`. It returns a config with `sample_rate`.
    convert: Callable[[str, Path, Path, Mapping[str, Path]], dict[str, Any]]
    #: A seeded checkpoint is named `random:NAME` or `random:NAME-tiny`, and has the published layout.
    write_seeded: Callable[[str, Path], None]
    #: Raise the revision when the seeded checkpoints change, so that converted copies are made again.
    seeded_revision: int
    #: The parts are named `llm`, `flow` or `vocoder`, as their flags are.
    parts: Mapping[str, Part] = field(default_factory=dict)
    #: A file of this name beside the weights has speakers for `read_speakers`, which become the model's own.
    speakers_file: str | None = None
    #: `speechrt voices import` reads a file of the makers' voices with this function.
    read_speakers: Callable[[Path, ModelFolder], dict[str, EncodedVoice]] | None = None
    #: Each export writes a converted model into a new folder, in another server's format.
    exports: Mapping[str, Callable[[ModelFolder, Path], None]] = field(default_factory=dict)
    drafts: DraftConverter | None = None


def family_converter(name: str) -> FamilyConverter:
    return find_family("speechrt_convert", name, FamilyConverter)


def not_offered(model: ModelFolder, what: str) -> ModelError:
    return ModelError(f"a {model.family} model has no {what}; leave them out")
