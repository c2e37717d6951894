"""Keys and values of solved frames, in pooled blocks, and the prompts that voices share."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from speechrt.block_pool import NULL_BLOCK, BlockPool
from speechrt.cosyvoice.config import FlowConfig

GUIDANCE_ROWS = 2  # conditional, unconditional
_MAX_BLOCKS = 4096


def block_bytes(config: FlowConfig, dtype: torch.dtype) -> int:
    return config.steps * config.depth * 2 * GUIDANCE_ROWS * config.block_frames * config.inner_dim * dtype.itemsize


@dataclass
class BlockTable:
    """The cached start of one segment."""

    blocks: list[int] = field(default_factory=list)
    #: [steps, GUIDANCE_ROWS, position_kernel - 1, 2 * dim] at the end of those blocks. Replaced, never written to.
    tails: Tensor | None = None


class FlowCache:
    """One model, schedule, guidance and precision fill a cache, so within it a voice's key is enough."""

    def __init__(self, config: FlowConfig, budget_bytes: int, dtype: torch.dtype, device: torch.device) -> None:
        self.config = config
        slots = GUIDANCE_ROWS * config.block_frames
        self.pool = BlockPool(min(budget_bytes // block_bytes(config, dtype), _MAX_BLOCKS))
        # [steps, depth, keys or values, slot, width]. A slot is a frame of a guidance row of a block.
        shape = (config.steps, config.depth, 2, (self.pool.capacity + 1) * slots, config.inner_dim)
        self.storage = torch.empty(shape, dtype=dtype, device=device)
        self.storage[:, :, :, :slots] = 0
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

    def slots(self, blocks: Sequence[int]) -> Tensor:
        """[GUIDANCE_ROWS, frames] positions in `storage`, on the host."""
        frames = self.config.block_frames
        rows = torch.tensor(blocks, dtype=torch.int64) * GUIDANCE_ROWS + torch.arange(GUIDANCE_ROWS)[:, None]
        return (rows[:, :, None] * frames + torch.arange(frames)).flatten(1)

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
        self._storage = cache.storage
        # At least one block, masked if unused, so that no runtime meets an empty tensor.
        width = max(1, *map(len, cached))
        self.past_frames = width * cache.config.block_frames
        past = torch.cat([cache.slots(blocks + [NULL_BLOCK] * (width - len(blocks))) for blocks in cached])
        targets = [row for blocks in fresh for row in cache.slots(blocks)]
        sources = [index * new_frames + torch.arange(len(row)) for index, row in enumerate(targets)]

        device = cache.storage.device
        self._past = past.to(device)
        self._past_and_room = torch.nn.functional.pad(self._past, (0, new_frames))
        self._sources, self._targets = torch.cat(sources).to(device), torch.cat(targets).to(device)
        self._buffers: dict[object, Tensor] = {}

    def read(self, layer: int) -> tuple[Tensor, Tensor]:
        keys, values = self._gather(layer, self._past, buffer=layer)
        return keys, values

    def write(self, layer: int, keys: Tensor, values: Tensor) -> None:
        for stored, new in zip(self._storage[self.step, layer], (keys, values), strict=True):
            stored.index_copy_(0, self._targets, new.flatten(0, 1)[self._sources])

    def join(self, layer: int, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        self.write(layer, keys, values)
        # Gathering with room for the new frames copies the history once; a concatenation would copy it twice.
        joined = self._gather(layer, self._past_and_room, buffer="any layer")
        joined[0, :, self.past_frames :] = keys
        joined[1, :, self.past_frames :] = values
        return joined[0], joined[1]

    def _gather(self, layer: int, slots: Tensor, buffer: object) -> Tensor:
        """Into a buffer that the steps reuse: fresh host memory costs more than the copy does."""
        stored = self._storage[self.step, layer]
        if buffer not in self._buffers:
            self._buffers[buffer] = stored.new_empty(2, *slots.shape, stored.shape[2])
        for source, target in zip(stored, self._buffers[buffer], strict=True):
            torch.index_select(source, 0, slots.flatten(), out=target.flatten(0, 1))
        return self._buffers[buffer]
