"""Reads a checkpoint's tensors, and checks them strictly."""

from __future__ import annotations

import pickle
import re
from collections.abc import Iterable, Mapping
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from speechrt.errors import ModelError, first_line

_TRAINING_ENTRIES = ("epoch", "step")
#: The suffixes of a weight-normalised tensor's magnitude and direction. Current PyTorch saves the first pair.
WEIGHT_NORM_SPELLINGS = (
    ("parametrizations.weight.original0", "parametrizations.weight.original1"),
    ("weight_g", "weight_v"),
)


def require_files(checkpoint: Path, names: Iterable[str]) -> None:
    for name in names:
        if not (checkpoint / name).is_file():
            raise ModelError(f"{checkpoint} has no {name}; download or copy the whole checkpoint")


def read_checkpoint(path: Path) -> dict[str, Tensor]:
    """Returns the tensors of a pickled state dict. It never runs code from the file."""
    try:
        entries = torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # A damaged file raises many types of error.
        refused = re.search(r"Unsupported global: GLOBAL (\S+)", str(error))
        if refused and isinstance(error, pickle.UnpicklingError):
            raise ModelError(f"{path} holds {refused[1]}, which is not a tensor; save the state_dict alone") from None
        raise ModelError(f"{path} is truncated or is not a PyTorch checkpoint; download or copy it again") from None
    if not isinstance(entries, Mapping):
        raise ModelError(f"{path} holds a {type(entries).__name__}; save the model's state_dict instead")
    entries = entries["state_dict"] if isinstance(entries.get("state_dict"), Mapping) else entries
    tensors = {str(name): value for name, value in entries.items() if name not in _TRAINING_ENTRIES}
    for name, value in tensors.items():
        if not isinstance(value, Tensor):
            raise ModelError(f"{path}: {name} is not a tensor; save the model's state_dict alone")
    return tensors


def read_safetensors(path: Path) -> dict[str, Tensor]:
    try:
        return load_file(path)
    except SafetensorError as error:
        raise ModelError(f"cannot read {path} ({first_line(error)}); download or copy it again") from None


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
