"""The attention arithmetic that the LLM and the estimator share."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Half-split rotary embedding: channel i of the last axis is paired with channel i + half."""
    first, second = x.chunk(2, dim=-1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1)


def attend(queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor, head_dim: int) -> Tensor:
    """[B, T, heads * head_dim] over [B, S, kv_heads * head_dim], where mask [B, T, S] is true."""
    q, k, v = (x.unflatten(2, (-1, head_dim)).transpose(1, 2) for x in (queries, keys, values))
    grouped = queries.shape[2] != keys.shape[2]
    return scaled_dot_product_attention(q, k, v, mask[:, None], enable_gqa=grouped).transpose(1, 2).flatten(2)
