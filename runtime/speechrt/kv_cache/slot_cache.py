"""The LLM's keys and values, in one tensor with a slot for each sequence."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from speechrt.errors import InputError

#: Slots that grow do so by this many tokens at a time. It is also the shortest length that a graph reads.
LENGTH_STEP = 256
#: A slot has this much room past its longest sequence, for tokens that are decoded ahead of a stop.
_EXTRA_POSITIONS = 64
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
        return self.max_tokens + _EXTRA_POSITIONS

    @property
    def nbytes(self) -> int:
        return 2 * self.layers * self.heads * self.positions * self.head_dim * self.dtype.itemsize


class SlotCache:
    """A KV cache in which each sequence has one contiguous slot.

    A batch is moved into adjacent slots, so that attention reads a view. Sequences move only when the batch changes.

    With a `count`, the storage is allocated once, because CUDA graphs hold its address. A sequence that finds no free
    slot then displaces an idle one to host memory. Without a count, the storage grows and shrinks with its use.
    Attention multiplies what is masked by zero, so every position outside a sequence is kept finite.
    """

    def __init__(self, shape: SlotShape, device: torch.device, count: int | None = None) -> None:
        self.count = count
        slots, positions = (count, shape.positions) if count else (0, 0)
        size = shape.layers * 2, slots, shape.heads, positions, shape.head_dim
        #: The keys and values, [layers * 2, slots, heads, positions, head_dim]. A plane is one index of the first axis.
        self.storage = torch.zeros(size, dtype=shape.dtype, device=device)
        #: The number of cached tokens of each sequence, whether it is in a slot or on the host.
        self.lengths: dict[str, int] = {}
        self._occupants: list[str | None] = [None] * slots
        self._on_host: dict[str, Tensor] = {}

    def reserve(self, slots: int, length: int) -> None:
        """Grows the storage to at least this many slots and positions. Fixed storage raises if it is too short."""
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
            self._occupants += [None] * (slots - old_slots)

    def view(self, rows: int, length: int) -> Tensor:
        """Returns the first positions of the first slots, which a network reads and writes in place."""
        return self.storage[:, :rows, :, :length]

    def place(self, names: Sequence[str], first: int) -> list[str]:
        """Puts these sequences in the slots from `first` on, starting any new ones. Returns them in slot order."""
        new = [name for name in names if name not in self.lengths]
        self.reserve(max(first + len(names), 0 if self.count else len(self.lengths) + len(new)), 0)
        self.lengths.update(dict.fromkeys(new, 0))
        wanted = set(names)
        end = first + len(names)
        outside = wanted.difference(self._occupants[first:end])
        vacancies = [slot for slot in range(first, end) if self._occupants[slot] not in wanted]
        for name, slot in zip((name for name in names if name in outside), vacancies, strict=True):
            if name in self._occupants:
                self._swap(self._occupants.index(name), slot)
            else:
                self._vacate(slot)
                self._occupants[slot] = name
                if name in self._on_host:
                    saved = self._on_host[name]
                    self.storage[:, slot, :, : saved.shape[2]] = saved.to(self.storage.device)
                    del self._on_host[name]
        return [name for name in self._occupants[first:end] if name is not None]

    def length_in(self, slot: int) -> int:
        occupant = self._occupants[slot]
        return 0 if occupant is None else self.lengths[occupant]

    def truncate(self, name: str, length: int) -> None:
        """Forgets everything past `length` tokens of a sequence. A length of 0 frees its slot."""
        if name in self._on_host:
            self._on_host[name] = self._on_host[name][:, :, :length]
        elif name in self._occupants:
            slot = self._occupants.index(name)
            self.storage[:, slot, :, length:] = 0
            if not length:
                self._occupants[slot] = None
        if length and name in self.lengths:
            self.lengths[name] = min(length, self.lengths[name])
        else:
            self.lengths.pop(name, None)
            self._on_host.pop(name, None)
        if not self.lengths and not self.count:
            self.storage = self.storage[:, :0, :, :0].clone()
            self._occupants = []

    def _vacate(self, slot: int) -> None:
        """Moves the slot's sequence to a free slot, or to the host if there is none."""
        if (occupant := self._occupants[slot]) is None:
            return
        if None in self._occupants:
            self._swap(slot, self._occupants.index(None))
        else:
            self._on_host[occupant] = self.storage[:, slot, :, : self.lengths[occupant]].to("cpu", copy=True)
            self.storage[:, slot] = 0
            self._occupants[slot] = None

    def _swap(self, a: int, b: int) -> None:
        if a != b:
            length = max(self.length_in(a), self.length_in(b))
            first, second = (self.storage[:, slot, :, :length] for slot in (a, b))
            saved = first.clone()
            first.copy_(second)
            second.copy_(saved)
            self._occupants[a], self._occupants[b] = self._occupants[b], self._occupants[a]
