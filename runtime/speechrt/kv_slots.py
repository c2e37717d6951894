"""The LLM's keys and values, in one tensor with a slot for each sequence."""

from __future__ import annotations

from collections.abc import Sequence

import torch

#: Slots grow by this many tokens, and a graph reads them up to a multiple of it.
LENGTH_STEP = 256


class KvSlots:
    """A batch is moved into adjacent slots, so attention reads a view. Slots move only when the batch changes.

    Attention multiplies what is masked by zero, so whatever a sequence does not own is kept finite.
    """

    def __init__(self, layers: int, heads: int, head_dim: int, device: torch.device) -> None:
        #: [layers * 2, slots, heads, length, head_dim]. It is replaced when it has to grow.
        self.storage = torch.zeros(layers * 2, 0, heads, 0, head_dim, device=device)
        self.lengths: dict[str, int] = {}
        self._owners: list[str | None] = []

    def reserve(self, slots: int, length: int) -> None:
        old = self.storage
        planes, old_slots, heads, old_length, head_dim = old.shape
        if slots > old_slots or length > old_length:
            slots = old_slots if slots <= old_slots else max(slots, old_slots * 3 // 2)
            length = max(old_length, -(-length // LENGTH_STEP) * LENGTH_STEP)
            self.storage = old.new_zeros(planes, slots, heads, length, head_dim)
            self.storage[:, :old_slots, :, :old_length] = old
            self._owners += [None] * (slots - old_slots)

    def place(self, names: Sequence[str], first: int) -> list[str]:
        """Puts these sequences in the slots from `first` on, starting any new ones. Returns them in slot order."""
        new = [name for name in names if name not in self.lengths]
        self.reserve(max(first + len(names), len(self.lengths) + len(new)), 0)
        self.lengths.update(dict.fromkeys(new, 0))
        wanted, span = set(names), range(first, first + len(names))
        outside = wanted.difference(self._owners[first : span.stop])
        vacancies = [slot for slot in span if self._owners[slot] not in wanted]
        for name, slot in zip((name for name in names if name in outside), vacancies, strict=True):
            if name in new:
                self._owners[self._owners.index(None, slot if self._owners[slot] is None else 0)] = name
            self._swap(self._owners.index(name), slot)
        return [name for name in self._owners[first : span.stop] if name is not None]

    def length_in(self, slot: int) -> int:
        owner = self._owners[slot]
        return 0 if owner is None else self.lengths[owner]

    def truncate(self, name: str, length: int) -> None:
        if name in self.lengths:
            slot = self._owners.index(name)
            self.storage[:, slot, :, length:] = 0
            self.lengths[name] = min(length, self.lengths[name])
            if not length:
                del self.lengths[name]
                self._owners[slot] = None
        # A GPU's graphs are tied to its storage.
        if not self.lengths and self.storage.is_cpu:
            self.storage, self._owners = self.storage[:, :0, :, :0].clone(), []

    def _swap(self, a: int, b: int) -> None:
        if a != b:
            length = max(self.length_in(a), self.length_in(b))
            first, second = (self.storage[:, slot, :, :length] for slot in (a, b))
            held = first.clone()
            first.copy_(second)
            second.copy_(held)
            self._owners[a], self._owners[b] = self._owners[b], self._owners[a]
