"""One batch's view of the flow cache."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from speechrt.block_pool import NULL_BLOCK
from speechrt.cosyvoice.attention import attend, attend_with_fp16_scores
from speechrt.cosyvoice.flow_cache import GUIDANCE_ROWS, FlowCache


class Pages(NamedTuple):
    """Where a batch reads and writes, on the device."""

    past: Tensor  # [rows, heads, blocks] tiles
    #: Frame by frame, from each head of each row of the new keys to its tiles.
    sources: Tensor
    targets: Tensor

    @classmethod
    def of(
        cls, cache: FlowCache, cached: Sequence[list[int]], fresh: Sequence[list[int]], new_frames: int, width: int = 1
    ) -> Pages:
        """Per span: the blocks to read, and the blocks that its first new frames go to.

        Each reads at least `width` blocks, masked if unused, so that no runtime meets an empty tensor.
        """
        size, width = cache.config.block_frames, max(width, *map(len, cached))
        past = torch.cat([cache.tiles(blocks + [NULL_BLOCK] * (width - len(blocks))) for blocks in cached])
        targets = [(cache.tiles(blocks)[:, :, None] * size + torch.arange(size)).flatten(1) for blocks in fresh]
        starts = (torch.arange(len(past)) * new_frames).view(len(fresh), -1, 1)
        sources = [start + torch.arange(frames.shape[1]) for start, frames in zip(starts, targets, strict=True)]
        flat = (torch.cat([part.flatten() for part in parts]) for parts in (sources, targets))
        return cls(*(index.to(cache.device) for index in (past.view(-1, cache.config.heads, width), *flat)))


def per_row(per_span: Tensor) -> Tensor:
    """Rows come in pairs: each span's conditional row, then its unconditional one."""
    return torch.stack([per_span] * GUIDANCE_ROWS, 1).flatten(0, 1)


def attention_mask(counts: Tensor, past_frames: int, new_frames: int) -> Tensor:
    """[rows, new_frames, past_frames + new_frames], from `PagedHistory`'s counts."""
    starts, lengths, reach, _ = per_row(counts).T[:, :, None].unbind()
    frames = torch.arange(new_frames, device=counts.device)
    visible = torch.minimum((frames // reach + 1) * reach, lengths)
    sees_past = torch.arange(past_frames, device=counts.device) < starts
    return torch.cat([sees_past[:, None].expand(-1, new_frames, -1), frames < visible[:, :, None]], 2)


class PagedHistory:
    """A `History` over the pool. Set `step` before each estimator call."""

    #: Whether blocks that a row does not have cost nothing.
    has_free_width = False

    def __init__(self, cache: FlowCache, pages: Pages, counts: Tensor, new_frames: int) -> None:
        """`counts` has each span's frames: those before it, its own, those of a mask's block, and those to keep."""
        self.step, self._counts = 0, counts
        self._storage, self._precision = cache.storage, cache.precision
        self._past, self._sources, self._targets = pages
        self._block_frames = size = cache.config.block_frames
        self.past_frames = self._past.shape[2] * size
        self._past_and_room = torch.nn.functional.pad(self._past, (0, -(-new_frames // size)))
        self._buffers: dict[object, Tensor] = {}

    def read(self, layer: int) -> tuple[Tensor, Tensor]:
        keys, values = self._gather(layer, self._past, buffer=layer)
        return keys, values

    def write(self, layer: int, keys: Tensor, values: Tensor) -> None:
        if len(self._targets):
            for stored, new in zip(self._storage[layer], (keys, values), strict=True):
                stored[self.step].flatten(0, 1).index_copy_(0, self._targets, new.flatten(0, 2)[self._sources])

    def attend(self, layer: int, queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor) -> Tensor:
        self.write(layer, keys, values)
        # Gathering with room for the new frames copies the history once; a concatenation would copy it twice.
        joined = self._gather(layer, self._past_and_room, buffer="any layer")
        all_keys, all_values = (tensor[:, :, : self.past_frames + keys.shape[2]] for tensor in joined)
        all_keys[:, :, self.past_frames :] = keys
        all_values[:, :, self.past_frames :] = values
        if self._precision.is_fp16("scores", layer):
            return attend_with_fp16_scores(queries, all_keys, all_values, mask, self._precision.dtype("softmax", layer))
        return attend(queries, all_keys, all_values, mask, kv_heads=keys.shape[1])

    def _gather(self, layer: int, tiles: Tensor, buffer: object) -> list[Tensor]:
        """Two of [B, heads, frames, head_dim], in buffers that the steps reuse: new memory costs more than the copy."""
        gathered = []
        for index, stored in enumerate(self._storage[layer]):
            key, count = (buffer, index, stored.dtype), tiles.numel()
            if key not in self._buffers or len(self._buffers[key]) < count:
                self._buffers[key] = stored.new_empty(count, *stored.shape[2:])
            out = torch.index_select(stored[self.step], 0, tiles.flatten(), out=self._buffers[key][:count])
            gathered.append(out.view(*tiles.shape[:2], -1, stored.shape[3]))
        return gathered
