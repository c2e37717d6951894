"""Writes the files that checkpoint folders are made of. Each writer reports a full disk as an `OSError`."""

from __future__ import annotations

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from tokenizers import Tokenizer
from torch import Tensor

from speechrt.errors import first_line
from speechrt.text.tokenizer import TOKENIZER_FILE


def write_tensors(path: Path, tensors: Mapping[str, Tensor], metadata: dict[str, str] | None = None) -> None:
    # The library creates its file for the owner alone, which a server running as another user could not read.
    path.touch()
    mode = path.stat().st_mode
    try:
        save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, path, metadata)
    except SafetensorError as error:  # The library reports a full disk with this type.
        raise OSError(str(error)) from None
    path.chmod(mode)


def write_json(path: Path, fields: Mapping[str, Any]) -> None:
    path.write_text(json.dumps(fields, indent=2) + "\n")


def write_tokenizer(folder: Path, tokenizer: Tokenizer) -> None:
    """Writes the tokenizer's file without `Tokenizer.save`, which reports a full disk as a plain `Exception`."""
    (folder / TOKENIZER_FILE).write_text(tokenizer.to_str(pretty=True), encoding="utf-8")


def write_pickled(path: Path, entries: Mapping[str, Any]) -> None:
    try:
        torch.save(entries, path)
    except RuntimeError as error:  # The library reports a full disk with this type.
        raise OSError(first_line(error)) from None
