"""The LLM's keys and values, in one tensor with a slot for each sequence."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from speechrt.errors import InputError

#: Slots that are not sized once grow by this many tokens. It is also the shortest length that a graph reads.
LENGTH_STEP = 256
#: A slot has this much room past its longest sequence, for tokens that are decoded ahead of a stop.
_SPARE_POSITIONS = 64
#: A manifest has this among its FP16 sites if the slots are FP16.
CACHE_SITE = "llm.cache"


def cache_dtype(fp16_sites: Collection[str]) -> torch.dtype:
    return torch.float16 if CACHE_SITE in fp16_sites else torch.float32


@dataclass(frozen=True)
class SlotShape:
    """The size of one slot, which holds the longest sequence that the model allows."""

    layers: int
    heads: int
    head_dim: int
    max_tokens: int
    dtype: torch.dtype = torch.float32

    @property
    def positions(self) -> int:
        return self.max_tokens + _SPARE_POSITIONS

    @property
    def nbytes(self) -> int:
        return 2 * self.layers * self.heads * self.positions * self.head_dim * self.dtype.itemsize


class SlotCache:
    """A batch is moved into adjacent slots, so attention reads a view. Slots move only when the batch changes.

    With a `count`, the storage is allocated once, because CUDA graphs hold its address. A sequence that finds no free
    slot then displaces an idle one to host memory. Without a count, the storage grows and shrinks with its use.
    Attention multiplies what is masked by zero, so whatever a sequence does not own is kept finite.
    """

    def __init__(self, shape: SlotShape, device: torch.device, count: int | None = None) -> None:
        self.count = count
        slots, positions = (count, shape.positions) if count else (0, 0)
        size = shape.layers * 2, slots, shape.heads, positions, shape.head_dim
        #: [layers * 2, slots, heads, positions, head_dim]
        self.storage = torch.zeros(size, dtype=shape.dtype, device=device)
        self.lengths: dict[str, int] = {}
        self._owners: list[str | None] = [None] * slots
        self._on_host: dict[str, Tensor] = {}

    def reserve(self, slots: int, length: int) -> None:
        old = self.storage
        planes, old_slots, heads, old_length, head_dim = old.shape
        if self.count:
            assert slots <= self.count
            if length > old_length:
                raise InputError("the text and voice are too long for the LLM's cache; shorten them")
        elif slots > old_slots or length > old_length:
            slots = old_slots if slots <= old_slots else max(slots, old_slots * 3 // 2)
            length = max(old_length, -(-length // LENGTH_STEP) * LENGTH_STEP)
            self.storage = old.new_zeros(planes, slots, heads, length, head_dim)
            self.storage[:, :old_slots, :, :old_length] = old
            self._owners += [None] * (slots - old_slots)

    def view(self, rows: int, length: int) -> Tensor:
        """Returns the first positions of the first slots, which a network reads and writes in place."""
        return self.storage[:, :rows, :, :length]

    def place(self, names: Sequence[str], first: int) -> list[str]:
        """Puts these sequences in the slots from `first` on, starting any new ones. Returns them in slot order."""
        new = [name for name in names if name not in self.lengths]
        self.reserve(max(first + len(names), 0 if self.count else len(self.lengths) + len(new)), 0)
        self.lengths.update(dict.fromkeys(new, 0))
        wanted, span = set(names), range(first, first + len(names))
        outside = wanted.difference(self._owners[first : span.stop])
        vacancies = [slot for slot in span if self._owners[slot] not in wanted]
        for name, slot in zip((name for name in names if name in outside), vacancies, strict=True):
            if name in self._owners:
                self._swap(self._owners.index(name), slot)
            else:
                self._vacate(slot)
                self._owners[slot] = name
                if name in self._on_host:
                    held = self._on_host[name]
                    self.storage[:, slot, :, : held.shape[2]] = held.to(self.storage.device)
                    del self._on_host[name]
        return [name for name in self._owners[first : span.stop] if name is not None]

    def length_in(self, slot: int) -> int:
        owner = self._owners[slot]
        return 0 if owner is None else self.lengths[owner]

    def truncate(self, name: str, length: int) -> None:
        if name in self._on_host:
            self._on_host[name] = self._on_host[name][:, :, :length]
        elif name in self._owners:
            slot = self._owners.index(name)
            self.storage[:, slot, :, length:] = 0
            if not length:
                self._owners[slot] = None
        if length and name in self.lengths:
            self.lengths[name] = min(length, self.lengths[name])
        else:
            self.lengths.pop(name, None)
            self._on_host.pop(name, None)
        if not self.lengths and not self.count:
            self.storage, self._owners = self.storage[:, :0, :, :0].clone(), []

    def _vacate(self, slot: int) -> None:
        """Moves the slot's sequence to a free slot, or to the host if there is none."""
        if (owner := self._owners[slot]) is None:
            return
        if None in self._owners:
            self._swap(slot, self._owners.index(None))
        else:
            self._on_host[owner] = self.storage[:, slot, :, : self.lengths[owner]].to("cpu", copy=True)
            self.storage[:, slot] = 0
            self._owners[slot] = None

    def _swap(self, a: int, b: int) -> None:
        if a != b:
            length = max(self.length_in(a), self.length_in(b))
            first, second = (self.storage[:, slot, :, :length] for slot in (a, b))
            held = first.clone()
            first.copy_(second)
            second.copy_(held)
            self._owners[a], self._owners[b] = self._owners[b], self._owners[a]
