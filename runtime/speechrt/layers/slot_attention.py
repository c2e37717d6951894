"""The attention of Llama-style layers: rotary embedding, the write to a cache slot, and grouped queries."""

from __future__ import annotations

from collections.abc import Iterable
from functools import partial
from typing import Protocol

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from speechrt.layers.kernels.selection import TOLERANCES, Kernels, passes, require_close
from speechrt.layers.kernels.twins import as_dtype


class AttentionSizes(Protocol):
    """The fields of a model's config that its transformer layers need."""

    @property
    def heads(self) -> int: ...
    @property
    def kv_heads(self) -> int: ...
    @property
    def head_dim(self) -> int: ...
    @property
    def norm_eps(self) -> float: ...


class SlotAttention:
    """Attention in PyTorch, for all layers of one call. It reads the whole cache that it is given, under a mask."""

    #: True if positions that a row does not have cost nothing, so that a graph can be given whole slots.
    has_free_length = False

    def __init__(self, sizes: AttentionSizes, frequencies: Tensor, positions: Tensor, cache: Tensor | None) -> None:
        """Prepares the rotation and the mask. Each row of `positions` [B, T] counts up by one.

        Without a cache, one row of positions serves the whole batch, and every token sees every other.
        """
        self._sizes, self._tokens = sizes, int(positions.shape[1])
        at = positions[:, None, :, None]
        # With the first half's angles negated, a roll by half a head is all that the rotation needs.
        angles = at * torch.cat([-frequencies, frequencies])
        self._cos, self._sin = angles.cos(), angles.sin()
        self._mask = None
        if cache is not None:
            group, length = sizes.heads // sizes.kv_heads, cache.shape[3]
            is_later = torch.arange(length, device=at.device) > at.repeat(1, 1, group, 1)
            mask_type = torch.float32 if cache.is_cpu else cache.dtype
            self._mask = torch.zeros_like(is_later, dtype=mask_type).masked_fill_(is_later, -torch.inf)
            # Only padding can lie past the end of a slot.
            self._places = at.clamp(max=length - 1).expand(-1, sizes.kv_heads, -1, sizes.head_dim)

    def __call__(self, qkv: Tensor, cache: Tensor | None, dtype: torch.dtype) -> Tensor:
        """Maps a layer's projections [B * T, width] to [B * T, heads * head_dim]. Its cache is [2, B, heads, S, D]."""
        q_heads, kv_heads, head_dim = self._sizes.heads, self._sizes.kv_heads, self._sizes.head_dim
        tokens = self._tokens
        heads = qkv.view(-1, tokens, q_heads + 2 * kv_heads, head_dim).transpose(1, 2)
        rotated, values = heads.split([q_heads + kv_heads, kv_heads], 1)
        rotated = as_dtype(torch.addcmul(rotated * self._cos, rotated.roll(head_dim // 2, 3), self._sin), qkv.dtype)
        if cache is not None and cache.dtype != qkv.dtype:
            rotated, values = rotated.to(cache.dtype), values.to(cache.dtype)
        queries, keys = rotated.split([q_heads, kv_heads], 1)
        if cache is not None:
            keys, values = cache[0].scatter_(2, self._places, keys), cache[1].scatter_(2, self._places, values)
        if keys.is_cpu and keys.dtype == torch.float16:  # Most CPUs have no FP16 units.
            queries, keys, values = queries.float(), keys.float(), values.float()
        # Query heads that share keys are laid out as more positions.
        queries = queries.reshape(-1, kv_heads, q_heads // kv_heads * tokens, head_dim)
        mixed = scaled_dot_product_attention(queries, keys, values, self._mask)
        return as_dtype(
            mixed.reshape(-1, q_heads, tokens, head_dim).transpose(1, 2).reshape(-1, q_heads * head_dim), dtype
        )


class FusedSlotAttention(SlotAttention):
    """`SlotAttention` in one Triton kernel, which reads only the positions that each row has."""

    has_free_length = True

    def __init__(self, sizes: AttentionSizes, frequencies: Tensor, positions: Tensor, cache: Tensor | None) -> None:
        self._sizes, self._positions = sizes, positions.contiguous()
        angles = self._positions[:, :, None] * frequencies
        self._cos, self._sin = angles.cos(), angles.sin()

    def __call__(self, qkv: Tensor, cache: Tensor | None, dtype: torch.dtype) -> Tensor:
        from speechrt.layers.kernels.attention import slot_attention

        sizes, tokens = self._sizes, self._positions.shape[1]
        heads = qkv.view(-1, tokens, sizes.heads + 2 * sizes.kv_heads, sizes.head_dim)
        positions = None if cache is None else self._positions
        return slot_attention(heads, (self._cos, self._sin), sizes.kv_heads, cache, positions, dtype)


#: The types of a layer's projections, of its cache if it has one, and of the attention's result.
Types = tuple[torch.dtype, torch.dtype | None, torch.dtype]


def fastest_attention(
    sizes: AttentionSizes, frequencies: Tensor, types: Iterable[Types], kernels: Kernels
) -> type[SlotAttention]:
    """Returns the fused attention if its kernel matches the twin for each set of `types`, and otherwise the twin."""
    if not kernels.is_fused:
        return SlotAttention
    checks = (partial(check_kernel, sizes, frequencies, layer_types) for layer_types in set(types))
    return FusedSlotAttention if all(passes("attention", check) for check in checks) else SlotAttention


@torch.inference_mode()
def check_kernel(sizes: AttentionSizes, frequencies: Tensor, types: Types) -> None:
    """Raises unless the kernel gives the twin's result and cache, for a decode step and a prefill of ragged rows."""
    qkv_type, cache_type, result_type = types
    device = frequencies.device
    generator = torch.Generator(device)
    width = (sizes.heads + 2 * sizes.kv_heads) * sizes.head_dim
    tolerance = TOLERANCES[torch.float16 if torch.float16 in types else torch.float32]

    def random_tensor(dtype: torch.dtype, *shape: int) -> Tensor:
        return torch.empty(shape, dtype=dtype, device=device).normal_(generator=generator)

    for tokens in (1, 19):
        starts = [0] if cache_type is None else [131, 0]
        positions = torch.tensor(starts, device=device)[:, None] + torch.arange(tokens, device=device)
        qkv = random_tensor(qkv_type, 2 * tokens, width)
        cache = None if cache_type is None else random_tensor(cache_type, 2, 2, sizes.kv_heads, 160, sizes.head_dim)
        twin_cache = None if cache is None else cache.clone()
        actual = FusedSlotAttention(sizes, frequencies, positions, cache)(qkv, cache, result_type)
        expected = SlotAttention(sizes, frequencies, positions, twin_cache)(qkv, twin_cache, result_type)
        require_close(actual, expected, tolerance)
        if cache is not None and twin_cache is not None:
            require_close(cache, twin_cache, tolerance)
