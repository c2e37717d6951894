"""Seeded weights and a tokenizer of bytes, for the latent families' seeded checkpoints."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from pathlib import Path

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from torch import Tensor

from speechrt_convert.folder_files import write_tokenizer


def seeded_tensors(shapes: Mapping[str, tuple[int, ...]], gains: Mapping[str, float]) -> dict[str, Tensor]:
    """Returns random BF16 tensors, scaled so that every layer matters. A gain applies to each name with its key."""
    random = torch.Generator().manual_seed(0)
    tensors = {}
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
    """Writes a tokenizer whose ids are the control tokens, and then the 256 bytes."""
    pieces = [*controls, *sorted(pre_tokenizers.ByteLevel.alphabet())]
    tokenizer = Tokenizer(models.BPE({piece: index for index, piece in enumerate(pieces)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(list(controls))
    write_tokenizer(folder, tokenizer)
