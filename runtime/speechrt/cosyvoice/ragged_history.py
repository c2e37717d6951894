"""Attention over each span's own history, with no padding. `PagedHistory` is the eager twin."""

from __future__ import annotations

import logging
from dataclasses import replace
from functools import cached_property

import torch
from torch import Tensor

from speechrt.cosyvoice.attention import attend, split_heads
from speechrt.cosyvoice.config import FlowConfig
from speechrt.cosyvoice.flow_cache import GUIDANCE_ROWS, FlowCache, block_bytes
from speechrt.cosyvoice.paged_history import PagedHistory, Pages, attention_mask
from speechrt.cosyvoice.precision import Precision
from speechrt.errors import first_line

log = logging.getLogger(__name__)


class SpanwiseHistory(PagedHistory):
    """For a CPU, where copying one layer of one span into the processor's cache is faster than reading it in place."""

    def write(self, layer: int, keys: Tensor, values: Tensor) -> None:
        """A block at a time: its tiles are adjacent."""
        for rows, frames, tiles in self._fresh:
            for stored, new in zip(self._storage[layer], (keys, values), strict=True):
                piece = new[rows, :, frames]
                stored[self.step, tiles].view_as(piece).copy_(piece)

    @cached_property
    def _fresh(self) -> list[tuple[slice, slice, slice]]:
        """Each block to keep: its rows and frames among the new ones, and its tiles in the pool."""
        size, count = self._block_frames, GUIDANCE_ROWS * self._past.shape[1]
        targets = self._targets.split((count * self._counts[:, 3]).tolist())
        return [
            (_rows(span), slice(block * size, (block + 1) * size), slice(first, first + count))
            for span, own in enumerate(targets)
            for block, first in enumerate((own[: len(own) // count : size] // size).tolist())
        ]

    @cached_property
    def _spans(self) -> list[tuple[int, int, Tensor | None]]:
        """Each one's start, length and mask. Attention would turn a mask of booleans into these terms at every call."""
        spans = []
        for counts in self._counts:
            start, length, reach, _ = counts.tolist()
            terms = attention_mask(counts[None], start, length).float().log() if reach < length else None
            spans.append((start, length, terms))
        return spans

    def attend(self, layer: int, queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor) -> Tensor:
        self.write(layer, keys, values)
        mixed, size = values.new_zeros(queries.shape), self._block_frames
        for span, (start, length, own_mask) in enumerate(self._spans):
            rows, end = _rows(span), start + length
            joined = self._gather(layer, self._past_and_room[rows, :, : -(-end // size)], buffer="any layer")
            for tensor, new in zip(joined, (keys, values), strict=True):
                tensor[:, :, start:end] = new[rows, :, :length]
            own_keys, own_values = (tensor[:, :, :end] for tensor in joined)
            mixed[rows, :length] = attend(queries[rows, :length], own_keys, own_values, own_mask, keys.shape[1])
        return mixed


def _rows(span: int) -> slice:
    return slice(GUIDANCE_ROWS * span, GUIDANCE_ROWS * (span + 1))


class InPlaceHistory(PagedHistory):
    """For a GPU: one kernel follows each row's block table through the pool."""

    has_free_width = True

    def attend(self, layer: int, queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor) -> Tensor:
        from speechrt.cosyvoice.paged_kernel import paged_attention

        self.write(layer, keys, values)
        past_keys, past_values = (stored[self.step] for stored in self._storage[layer])
        queries = split_heads(queries, keys.shape[1])
        return paged_attention(queries, keys, values, past_keys, past_values, self._past, self._counts)


def fastest_history(config: FlowConfig, precision: Precision, device: torch.device) -> type[PagedHistory]:
    if any(precision.is_fp16("scores", layer) for layer in range(config.depth)):
        return PagedHistory
    if device.type == "cuda":
        try:
            check_kernel(config, precision, device)
            return InPlaceHistory
        except Exception as error:  # Triton's have no common base. It also needs a C compiler
            log.warning("the flow copies its history for attention, which is slower: %s", first_line(error))
    return SpanwiseHistory if device.type == "cpu" else PagedHistory


@torch.inference_mode()
def check_kernel(config: FlowConfig, precision: Precision, device: torch.device) -> None:
    """Compiles it for each pair of types, and raises unless it gives the twin's result on a ragged batch."""
    config, size = replace(config, steps=1), config.block_frames
    cache, generator = FlowCache(config, 2 * block_bytes(config, precision), precision, device), torch.Generator(device)
    pages = Pages.of(cache, [[2, 1], []], [[], []], 2 * size)
    counts = torch.tensor([[2 * size, size - 1, size, 0], [0, 2 * size, size, 0]], device=device)
    mask = attention_mask(counts, 2 * size, 2 * size)
    for layer in {precision.cache_dtypes(layer): layer for layer in range(config.depth)}.values():
        shape = len(mask), 2 * size, config.inner_dim
        past_keys, past_values = (stored.normal_(generator=generator) for stored in cache.storage[layer])
        queries, *new = (x.new_empty(shape).normal_(generator=generator) for x in (past_keys, past_keys, past_values))
        keys, values = (split_heads(x, config.heads) for x in new)
        actual, expected = (
            kind(cache, pages, counts, 2 * size).attend(layer, queries, keys, values, mask)
            for kind in (InPlaceHistory, PagedHistory)
        )
        if not torch.allclose(actual, expected, rtol=0, atol=1e-4 if actual.dtype == torch.float32 else 1e-2):
            raise RuntimeError("the attention kernel's result is not the eager one")
