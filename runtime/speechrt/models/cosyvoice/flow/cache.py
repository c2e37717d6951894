"""The flow's paged KV cache, in which the streams of one voice share the blocks of its prompt."""

from __future__ import annotations

from collections import OrderedDict
from dataclasses import dataclass, field, replace
from itertools import chain

import torch
from torch import Tensor

from speechrt.kv_cache.block_pool import BlockPool
from speechrt.models.cosyvoice.config import FlowConfig
from speechrt.models.cosyvoice.precision import Precision

_MAX_BLOCKS = 4096


def block_bytes(config: FlowConfig, precision: Precision) -> int:
    sizes = sum(dtype.itemsize for layer in range(config.depth) for dtype in precision.cache_dtypes(layer))
    return config.steps * config.guidance_rows * config.block_frames * config.inner_dim * sizes


@dataclass
class BlockTable:
    """The cached start of one segment.

    Its tensors are replaced and never written to, because the tables of one voice share them.
    """

    blocks: list[int] = field(default_factory=list)
    #: The causal convolutions' last inputs at the end of those blocks, as
    #: [steps, guidance_rows, position_kernel - 1, signal_width].
    tails: Tensor | None = None
    #: The state of an encoder that has one, for at least those blocks.
    encoded: tuple[Tensor, ...] = ()


class FlowCache:
    """A pool of blocks that hold the keys and values of solved frames, at every Euler step.

    A cache serves one model, schedule, guidance and precision, so a voice's key is enough to identify a prompt.
    """

    def __init__(self, config: FlowConfig, budget_bytes: int, precision: Precision, device: torch.device) -> None:
        self.config = config
        self.precision = precision
        self.device = device
        self.pool = BlockPool(min(budget_bytes // block_bytes(config, precision), _MAX_BLOCKS))
        #: `PagedAttention` writes the frames that are not kept to this block. Nothing reads it.
        self.scratch_block = self.pool.capacity + 1
        # Each layer has keys and values of [steps, tile, block_frames, head_dim]. A tile is one head of one guidance
        # row of a block. Attention is much faster when each head's frames lie together.
        self.block_tiles = tiles = config.guidance_rows * config.heads
        shape = (config.steps, (self.scratch_block + 1) * tiles, config.block_frames, config.head_dim)
        self.storage = [
            [torch.empty(shape, dtype=dtype, device=device) for dtype in precision.cache_dtypes(layer)]
            for layer in range(config.depth)
        ]
        for stored in chain.from_iterable(self.storage):
            stored[:, :tiles] = 0
        self._prompts: OrderedDict[str, BlockTable] = OrderedDict()  # least recently used first

    def allocate(self, count: int) -> list[int]:
        """Returns up to `count` blocks. To find them, it evicts prompts that no stream is using."""
        for key, table in list(self._prompts.items()):
            if self.pool.num_free >= count:
                break
            if not self.pool.is_shared(table.blocks[0]):
                self.pool.release(self._prompts.pop(key).blocks)
        return self.pool.allocate(count)

    def available_blocks(self) -> int:
        """Counts the blocks that are free, or that `allocate` would free."""
        idle = (table for table in self._prompts.values() if not self.pool.is_shared(table.blocks[0]))
        return self.pool.num_free + sum(len(table.blocks) for table in idle)

    def blocks_in_use(self, key: str) -> int:
        """Counts a voice's blocks if some stream holds them, so that another can share them at no cost."""
        table = self._prompts.get(key)
        return len(table.blocks) if table and self.pool.is_shared(table.blocks[0]) else 0

    def remember_prompt(self, key: str, table: BlockTable) -> None:
        self._prompts[key] = self._share(table)

    def find_prompt(self, key: str) -> BlockTable | None:
        """Returns a table that starts with the voice's blocks, if they are cached. The caller must release them."""
        if key not in self._prompts:
            return None
        self._prompts.move_to_end(key)
        return self._share(self._prompts[key])

    def gauges(self) -> dict[str, float]:
        prompts = sum(len(table.blocks) for table in list(self._prompts.values()))  # the metrics' thread reads this
        free = self.pool.num_free
        return {"prompt_blocks": prompts, "stream_blocks": self.pool.capacity - free - prompts, "free_blocks": free}

    def _share(self, table: BlockTable) -> BlockTable:
        self.pool.share(table.blocks)
        return replace(table, blocks=list(table.blocks))
