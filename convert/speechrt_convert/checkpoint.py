"""Reads a checkpoint's tensors, and checks them strictly."""

from __future__ import annotations

import pickle
import re
from collections.abc import Iterable, Mapping
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from speechrt.errors import ModelError, first_line

_TRAINING_ENTRIES = ("epoch", "step")
#: A trainer may keep the weights under one of these keys, beside its own state. DeepSpeed uses the second.
_WRAPPER_KEYS = ("state_dict", "module")
#: Data-parallel training adds `module.` in front of a name, and `torch.compile` adds `_orig_mod.` at any depth.
_WRAPPER_NAMES = re.compile(r"^(?:module\.|_orig_mod\.)+|(?<=\.)_orig_mod\.")
_LFS_POINTER = b"version https://git-lfs.github.com/spec/"
#: The suffixes of a weight-normalised tensor's magnitude and direction. Current PyTorch saves the first pair.
WEIGHT_NORM_SPELLINGS = (
    ("parametrizations.weight.original0", "parametrizations.weight.original1"),
    ("weight_g", "weight_v"),
)


def require_files(checkpoint: Path, names: Iterable[str]) -> None:
    for name in names:
        if not (checkpoint / name).is_file():
            raise ModelError(f"{checkpoint} has no {name}; download or copy the whole checkpoint")
        read_start(checkpoint / name)


def read_start(path: Path) -> bytes:
    """Returns a file's first bytes. It raises if the file is unreadable, or is only a Git LFS pointer."""
    try:
        with path.open("rb") as file:
            start = file.read(len(_LFS_POINTER))
    except OSError as error:
        raise ModelError(f"cannot read {path}: {error.strerror}; check the path and its permissions") from None
    if start == _LFS_POINTER:
        raise ModelError(f"{path} is a Git LFS pointer, and not the file itself; run `git lfs pull` in its clone")
    return start


def read_weights(path: Path) -> dict[str, Tensor]:
    """Returns the tensors of a PyTorch or safetensors file, under the bare network's names. It never runs code."""
    is_safetensors = read_start(path)[8:9] == b"{" or path.suffix == ".safetensors"
    tensors = _read_safetensors(path) if is_safetensors else _read_pickled(path)
    bare = {_WRAPPER_NAMES.sub("", name): tensor for name, tensor in tensors.items()}
    if len(bare) != len(tensors):
        raise ModelError(f"{path} holds a tensor both with and without a prefix such as module.; keep one of them")
    return bare


def _read_pickled(path: Path) -> dict[str, Tensor]:
    try:
        entries = torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # A damaged file raises many types of error.
        refused = re.search(r"Unsupported global: GLOBAL (\S+)", str(error))
        if refused and isinstance(error, pickle.UnpicklingError):
            raise ModelError(f"{path} holds {refused[1]}, which is not a tensor; save the state_dict alone") from None
        raise ModelError(f"{path} is truncated or is not a PyTorch checkpoint; download or copy it again") from None
    if not isinstance(entries, Mapping):
        raise ModelError(f"{path} holds a {type(entries).__name__}; save the model's state_dict instead")
    entries = next((entries[key] for key in _WRAPPER_KEYS if isinstance(entries.get(key), Mapping)), entries)
    tensors = {
        str(name): value
        for name, value in entries.items()
        if name not in _TRAINING_ENTRIES and not isinstance(value, int | float | str | None)
    }
    for name, value in tensors.items():
        if not isinstance(value, Tensor):
            raise ModelError(f"{path}: {name} is not a tensor; save the model's state_dict alone")
    return tensors


def _read_safetensors(path: Path) -> dict[str, Tensor]:
    try:
        with safe_open(path, "pt") as stored:
            names = stored.keys()
            tensors = {name: stored.get_tensor(name) for name in names}
            # The library's `save_model` stores tied tensors once, and notes each dropped name with the one it kept.
            tied = {name: tensors[kept] for name, kept in (stored.metadata() or {}).items() if kept in tensors}
    except SafetensorError as error:
        raise ModelError(f"cannot read {path} ({first_line(error)}); download or copy it again") from None
    return tied | tensors


def fold_weight_norm(path: Path, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Returns the tensors with each pair of a magnitude and a direction folded into a plain `weight`."""
    folded = dict(tensors)
    for suffixes in WEIGHT_NORM_SPELLINGS:
        for layer in sorted({name.removesuffix(s) for name in tensors for s in suffixes if name.endswith("." + s)}):
            names = [layer + suffix for suffix in suffixes]
            if missing := [name for name in names if name not in folded]:
                raise ModelError(f"{path} lacks the tensor {missing[0]}; use a complete checkpoint")
            if layer + "weight" in folded:
                raise ModelError(f"{path} has the extra tensor {names[1]} beside {layer}weight; keep one of them")
            magnitude, direction = (folded.pop(name).float() for name in names)
            if magnitude.shape != (*direction.shape[:1], *[1] * (direction.ndim - 1)):
                shapes = f"{names[0]} has shape {list(magnitude.shape)} and {names[1]} {list(direction.shape)}"
                raise ModelError(f"{path}: {shapes}, which do not match; use an intact checkpoint")
            folded[layer + "weight"] = direction * (magnitude / direction.flatten(1).norm(dim=1).view_as(magnitude))
    return folded


def check_tensors(path: Path, tensors: Mapping[str, Tensor], shapes: Mapping[str, tuple[int, ...]]) -> None:
    """Raises unless the tensors have exactly these names and shapes, and are finite."""
    remedy = "use the config files that this checkpoint was trained with"
    for verb, names in (("lacks the", shapes.keys() - tensors), ("has the extra", tensors.keys() - shapes)):
        if names:
            more = f" and {len(names) - 1} more" if len(names) > 1 else ""
            raise ModelError(f"{path} {verb} tensor {min(names)}{more}; {remedy}")
    for name, shape in shapes.items():
        if tensors[name].shape != shape:
            raise ModelError(f"{path}: {name} has shape {list(tensors[name].shape)}, not {list(shape)}; {remedy}")
        if not tensors[name].isfinite().all():
            raise ModelError(f"{path}: {name} holds NaN or infinity; use a checkpoint from before training diverged")
