"""Seeded weights and a tokenizer of bytes."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from pathlib import Path

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from torch import Tensor

from speechrt_convert.folder_files import write_tokenizer


def seeded_tensors(shapes: Mapping[str, tuple[int, ...]], gains: Mapping[str, float]) -> dict[str, Tensor]:
    """In BF16, and scaled so that every layer matters. A gain applies to each name that has its key in it."""
    random, tensors = torch.Generator().manual_seed(0), {}
    for name, shape in shapes.items():
        tensor = torch.randn(shape, generator=random)
        if name.endswith("bias"):
            tensor *= 0.05
        elif len(shape) <= 1 or name.endswith(("alpha", "weight_g", "scale_embed.weight")):
            tensor = 1 + 0.1 * tensor
        elif not name.endswith(("embed_tokens.weight", "special_token", "types.weight")):
            tensor /= math.sqrt(math.prod(shape[1:]))
        tensors[name] = tensor.mul_(math.prod(gain for part, gain in gains.items() if part in name)).bfloat16()
    return tensors


def write_byte_tokenizer(folder: Path, controls: Sequence[str]) -> None:
    """The controls come first."""
    pieces = [*controls, *sorted(pre_tokenizers.ByteLevel.alphabet())]
    tokenizer = Tokenizer(models.BPE({piece: index for index, piece in enumerate(pieces)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer.add_special_tokens(list(controls))
    write_tokenizer(folder, tokenizer)
