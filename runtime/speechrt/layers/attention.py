"""The attention arithmetic that the LLM and the estimator share."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Applies half-split rotary embedding, in which channel i of the last axis is paired with channel i + half."""
    first, second = x.chunk(2, dim=-1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1)


def split_heads(x: Tensor, heads: int) -> Tensor:
    """Reshapes [B, T, heads * D] to [B, heads, T, D]."""
    return x.reshape(x.shape[0], x.shape[1], heads, -1).transpose(1, 2)


def attend(queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None, kv_heads: int, group: int = 1) -> Tensor:
    """Attends from queries [B, T, kv_heads * group * D] to keys and values [B, kv_heads, S, D].

    A query sees the keys where `mask` [B, T, S] is true (or 0, in an additive mask), and all keys without a mask.
    Query heads that share keys are laid out as more positions, so the keys are never copied for them.
    """
    if queries.dtype != values.dtype or (queries.is_cpu and values.dtype == torch.float16):
        # A GPU's kernels take FP16 and keep the scores in FP32. They need one type, and most CPUs have no FP16 units.
        return attend(queries.float(), keys.float(), values.float(), mask, kv_heads, group).to(values.dtype)
    rows, length = queries.shape[:2]
    q = queries.reshape(rows, length, kv_heads, group, -1).permute(0, 2, 3, 1, 4).flatten(2, 3)
    if mask is not None:
        mask = (mask.repeat(1, group, 1) if group > 1 else mask)[:, None]
    mixed = scaled_dot_product_attention(q, keys, values, mask)
    return mixed.reshape(rows, kv_heads, group, length, -1).permute(0, 3, 1, 2, 4).flatten(2)
