"""Keys and values of solved frames, in pooled blocks, and the prompts that voices share."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import chain

import torch
from torch import Tensor

from speechrt.block_pool import NULL_BLOCK, BlockPool
from speechrt.cosyvoice.attention import attend, attend_with_fp16_scores
from speechrt.cosyvoice.config import FlowConfig
from speechrt.cosyvoice.precision import Precision

GUIDANCE_ROWS = 2  # conditional, unconditional
_MAX_BLOCKS = 4096


def block_bytes(config: FlowConfig, precision: Precision) -> int:
    sizes = sum(dtype.itemsize for layer in range(config.depth) for dtype in precision.cache_dtypes(layer))
    return config.steps * GUIDANCE_ROWS * config.block_frames * config.inner_dim * sizes


@dataclass
class BlockTable:
    """The cached start of one segment."""

    blocks: list[int] = field(default_factory=list)
    #: [steps, GUIDANCE_ROWS, position_kernel - 1, 2 * dim] at the end of those blocks. Replaced, never written to.
    tails: Tensor | None = None


class FlowCache:
    """One model, schedule, guidance and precision fill a cache, so within it a voice's key is enough."""

    def __init__(self, config: FlowConfig, budget_bytes: int, precision: Precision, device: torch.device) -> None:
        self.config, self.precision, self.device = config, precision, device
        self.pool = BlockPool(min(budget_bytes // block_bytes(config, precision), _MAX_BLOCKS))
        # Per layer, keys and values of [steps, tile, block_frames, head_dim]. A tile is one head of one guidance row of
        # a block. Attention is much faster when each head's frames lie together.
        tiles = GUIDANCE_ROWS * config.heads
        shape = (config.steps, (self.pool.capacity + 1) * tiles, config.block_frames, config.head_dim)
        self.storage = [
            [torch.empty(shape, dtype=dtype, device=device) for dtype in precision.cache_dtypes(layer)]
            for layer in range(config.depth)
        ]
        for stored in chain.from_iterable(self.storage):
            stored[:, :tiles] = 0
        self._prompts: OrderedDict[str, BlockTable] = OrderedDict()  # least recently used first

    def allocate(self, count: int) -> list[int]:
        """Up to `count` blocks, at the cost of prompts that no stream is using."""
        for key, table in list(self._prompts.items()):
            if self.pool.num_free >= count:
                break
            if not self.pool.is_shared(table.blocks[0]):
                self.pool.release(self._prompts.pop(key).blocks)
        return self.pool.allocate(count)

    def remember_prompt(self, key: str, table: BlockTable) -> None:
        self._prompts[key] = self._share(table)

    def find_prompt(self, key: str) -> BlockTable | None:
        """A table that starts with the voice's blocks. The caller releases them."""
        if key not in self._prompts:
            return None
        self._prompts.move_to_end(key)
        return self._share(self._prompts[key])

    def gauges(self) -> dict[str, float]:
        prompts = sum(len(table.blocks) for table in list(self._prompts.values()))  # from another thread
        return {"prompt_blocks": prompts, "stream_blocks": self.pool.capacity - self.pool.num_free - prompts}

    def tiles(self, blocks: Sequence[int]) -> Tensor:
        """[GUIDANCE_ROWS * heads, blocks] positions in `storage`, on the host."""
        count = GUIDANCE_ROWS * self.config.heads
        return torch.tensor(blocks, dtype=torch.int64) * count + torch.arange(count)[:, None]

    def _share(self, table: BlockTable) -> BlockTable:
        self.pool.share(table.blocks)
        return replace(table, blocks=list(table.blocks))


class PagedHistory:
    """A `History` over the pool for one batch. Set `step` before each estimator call."""

    def __init__(
        self, cache: FlowCache, cached: Sequence[list[int]], fresh: Sequence[list[int]], new_frames: int
    ) -> None:
        """Per span: the blocks to read, and the blocks that its first new frames go to."""
        self.step = 0
        self._storage, self._precision = cache.storage, cache.precision
        size = cache.config.block_frames
        # At least one block, masked if unused, so that no runtime meets an empty tensor.
        width = max(1, *map(len, cached))
        self.past_frames = width * size
        past = torch.cat([cache.tiles(blocks + [NULL_BLOCK] * (width - len(blocks))) for blocks in cached])

        # Frame by frame, from each head of each row of the new keys to its tiles.
        targets = [(cache.tiles(blocks)[:, :, None] * size + torch.arange(size)).flatten(1) for blocks in fresh]
        starts = (torch.arange(len(past)) * new_frames).view(len(fresh), -1, 1)
        sources = [start + torch.arange(frames.shape[1]) for start, frames in zip(starts, targets, strict=True)]

        device = cache.device
        self._sources, self._targets = (torch.cat([t.flatten() for t in ts]).to(device) for ts in (sources, targets))
        self._past = past.view(-1, cache.config.heads, width).to(device)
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
            key = buffer, index, stored.dtype
            if key not in self._buffers:
                self._buffers[key] = stored.new_empty(*tiles.shape, *stored.shape[2:])
            torch.index_select(stored[self.step], 0, tiles.flatten(), out=self._buffers[key].flatten(0, 2))
            gathered.append(self._buffers[key].flatten(2, 3))
        return gathered
