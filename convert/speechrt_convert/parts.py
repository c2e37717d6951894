"""Finds the file that each part of a model is converted from, and the weights that a folder holds in vain."""

from __future__ import annotations

import shlex
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from speechrt.errors import ModelError
from speechrt_convert.lora import ADAPTER_FILES
from speechrt_convert.sources import LORA, Source
from speechrt_convert.spec import Part

#: DeepSpeed saves a checkpoint as a folder, in which this file has the weights.
_DEEPSPEED_FILE = "mp_rank_00_model_states.pt"
_WEIGHT_SUFFIXES = (".pt", ".pth", ".ckpt", ".bin", ".safetensors")
#: These files name a part's tensors, but are DeepSpeed's optimizer and a variant that comes with CosyVoice2.
_NOT_WEIGHTS = ("_optim_states.pt", "flow.cache.pt")
#: Both PyTorch's format and safetensors have the tensors' names in plain text before any values.
_NAMES_BYTES = 1 << 20
_ADAPTER = Part(ADAPTER_FILES, telltale=".lora_")


def choose_files(parts: Mapping[str, Part], checkpoint: Path, source: Source) -> dict[str, Path]:
    """Returns the file of each part, and that of the adapter if there is one."""
    given = given_files(parts, source)
    own = {name: _own_file(part, name, checkpoint, source) for name, part in parts.items() if name not in given}
    return {name: given.get(name) or own[name] for name in (*parts, *given)}


def given_files(parts: Mapping[str, Part], source: Source) -> dict[str, Path]:
    """Returns the file for each flag of a fine-tune."""
    return {name: _given_file(parts, name, path) for name, path in source.fine_tune.items()}


def check_flags(parts: Mapping[str, Part], family: str, source: Source) -> None:
    """Raises if the source asks for a part that the family lacks. It needs no weights, so it precedes a download."""
    if source.rl and not any(part.rl_files for part in parts.values()):
        raise ModelError(f"--rl picks a file of a CosyVoice checkpoint, which {source.location} is not; leave it out")
    offered = _with_adapter(parts)
    for name in source.fine_tune:
        if name not in offered:
            remedy = f"it takes {', '.join(f'--{flag}' for flag in offered)}" if offered else "leave it out"
            raise ModelError(f"a {family} model takes no --{name}; {remedy}")


def candidates(parts: Mapping[str, Part], source: Source) -> list[Sequence[str]]:
    """Returns the possible file names, best first, of each part that has to come from the checkpoint itself."""
    return [part.names(source.rl) for name, part in parts.items() if name not in source.fine_tune]


def unused_weights(parts: Mapping[str, Part], source: Source) -> Iterator[str]:
    """Yields a warning for each flag that would use weights in a checkpoint folder, or one level below it.

    A part that a flag has chosen gets none, since a training run leaves many files for each.
    """
    checkpoint = Path(source.location)
    used = choose_files(parts, checkpoint, source).values()
    unused: dict[str, list[Path]] = {}
    for file in sorted([*checkpoint.glob("[!.]*"), *checkpoint.glob("[!.]*/[!.]*")]):
        if file.suffix in _WEIGHT_SUFFIXES and file not in used and not file.name.endswith(_NOT_WEIGHTS):
            name = _part_in(parts, file)
            if name and name not in source.fine_tune:
                unused.setdefault(name, []).append(file)
    for name, files in unused.items():
        part = _with_adapter(parts)[name]
        is_rl = source.rl and bool(part.rl_files)
        for file in [file for file in files if file.parent == checkpoint and file.name in part.rl_files]:
            files.remove(file)
            if not is_rl:
                yield f"{file} is not used; add --rl to use it"
        if is_rl:
            files = [file for file in files if file.parent != checkpoint or file.name not in part.files]
        if files:
            newest = max(files, key=lambda file: file.stat().st_mtime_ns)
            subject = f"{newest} and {len(files) - 1} more like it are" if len(files) > 1 else f"{newest} is"
            flag = f"--{name} {shlex.quote(str(newest))}"
            yield f"{subject} not used; {f'give {flag} in place of --rl' if is_rl else f'add {flag}'} to use it"


def _with_adapter(parts: Mapping[str, Part]) -> dict[str, Part]:
    return {**parts, LORA: _ADAPTER} if any(part.takes_lora for part in parts.values()) else dict(parts)


def _first_file(folder: Path, names: Sequence[str]) -> Path | None:
    return next((folder / name for name in names if (folder / name).is_file()), None)


def _own_file(part: Part, name: str, checkpoint: Path, source: Source) -> Path:
    names = part.names(source.rl)
    if file := _first_file(checkpoint, names):
        return file
    missing = f"{source.location} has no {' or '.join(names)}"
    if rl_file := _first_file(checkpoint, part.rl_files):
        raise ModelError(f"{missing}, but has {rl_file.name}; add --rl to use that")
    if source.is_download and part.rl_files and not source.rl:
        raise ModelError(f"{missing}; add --rl if it has {part.rl_files[0]}, or give the weights with --{name}")
    raise ModelError(f"{missing}; download or copy the whole checkpoint, or give the weights with --{name}")


def _given_file(parts: Mapping[str, Part], name: str, path: Path) -> Path:
    """Returns the file that a flag names, or the part's file in the folder that it names."""
    names = _with_adapter(parts)[name].files
    file = _first_file(path, [*names, _DEEPSPEED_FILE]) if path.is_dir() else path
    if file is None and any(path.glob("zero_pp_rank_*_model_states.pt")):
        raise ModelError(f"{path} is split by ZeRO stage 3; join it with its zero_to_fp32.py, and give --{name} that")
    if file is None:
        raise ModelError(f"the folder {path} has no {' or '.join(names)}; give --{name} the file of weights itself")
    found = _part_in(parts, file)
    if found == LORA != name:
        raise ModelError(f"{file} holds a LoRA adapter that is not merged; give it with --lora, not --{name}")
    if found not in (None, name):
        raise ModelError(f"{file} holds the weights of the {found}; give it with --{found}, not --{name}")
    return file


def _part_in(parts: Mapping[str, Part], file: Path) -> str | None:
    """Returns the part whose tensors the file names, without loading it. An adapter may name a part's too."""
    with suppress(OSError):
        if file.is_file():
            with file.open("rb") as stream:
                start = stream.read(_NAMES_BYTES)
            known = reversed(_with_adapter(parts).items())
            return next((name for name, part in known if part.telltale.encode() in start), None)
    return None
