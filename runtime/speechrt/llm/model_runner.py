"""A language model that is run one step at a time, and what any LLM backend declares of itself."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Protocol

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from speechrt.kv_cache.slot_cache import SlotCache
from speechrt.pipeline.batching import similar_lengths

#: The most sequences in a step, unless a decoder has graphs for more.
MAX_BATCH = 32
MAX_BATCH_TOKENS = 4096


class ModelRunner(Protocol):
    device: torch.device

    def extend(self, new_ids: Mapping[str, Sequence[int]]) -> Tensor:
        """Append ids to each named sequence, starting it if new; the rest stay idle.

        Returns the logits after each sequence's last id, [sequences, vocab], in the mapping's order.
        """

    def truncate(self, sequence: str, length: int) -> None:
        """Forget everything past `length` ids. At 0 the sequence is freed."""


#: (embeds [B, T, hidden], positions [B, T], mask [B, T, S + T], last [B], past [layers * 2, B, S, width])
#: -> (logits [B, vocab] at `last`, the new keys and values [layers * 2, B, T, width])
LlmNetwork = Callable[[Tensor, Tensor, Tensor, Tensor, Tensor], tuple[Tensor, Tensor]]


class EagerModelRunner:
    """Runs an `LlmNetwork` on any backend, and keeps each sequence's keys and values."""

    def __init__(
        self,
        network: LlmNetwork,
        embed: Callable[[Tensor], Tensor],
        layers: int,
        kv_width: int,
        device: torch.device,
    ) -> None:
        self.device = device
        self._network = network
        self._embed = embed
        self._empty = torch.zeros(0, layers * 2, kv_width, device=device)
        self._caches: dict[str, Tensor] = {}  # [length, layers * 2, width]

    @torch.inference_mode()
    def extend(self, new_ids: Mapping[str, Sequence[int]]) -> Tensor:
        logits: dict[str, Tensor] = {}
        for names in similar_lengths(list(new_ids), lambda name: len(new_ids[name]), MAX_BATCH_TOKENS):
            logits.update(zip(names, self._run(names, [new_ids[name] for name in names]), strict=True))
        return torch.stack([logits[name] for name in new_ids])

    def truncate(self, sequence: str, length: int) -> None:
        if length:
            self._caches[sequence] = self._caches[sequence][:length]
        else:
            self._caches.pop(sequence, None)

    def _run(self, names: list[str], ids: list[Sequence[int]]) -> Tensor:
        caches = [self._caches.get(name, self._empty) for name in names]
        # At least one slot, masked if unused, so that no runtime meets an empty tensor.
        slots = max(1, *map(len, caches))
        past = self._empty.new_zeros(self._empty.shape[1], len(names), slots, self._empty.shape[2])
        for row, cache in enumerate(caches):
            past[:, row, : len(cache)] = cache.transpose(0, 1)

        embeds = self._embed(pad_sequence([torch.tensor(row) for row in ids], batch_first=True)).to(self.device)
        lengths = torch.tensor([len(cache) for cache in caches], device=self.device)[:, None]
        steps = torch.arange(embeds.shape[1], device=self.device)
        sees_past = (torch.arange(slots, device=self.device) < lengths)[:, None].expand(-1, len(steps), -1)
        sees_new = (steps <= steps[:, None]).expand(len(names), -1, -1)
        last = torch.tensor([len(row) - 1 for row in ids], device=self.device)

        logits, new = self._network(embeds, lengths + steps, torch.cat([sees_past, sees_new], 2), last, past)
        for row, name in enumerate(names):
            self._caches[name] = torch.cat([caches[row], new[:, row, : len(ids[row])].transpose(0, 1)])
        return logits


#: (embeds [B, T, hidden], positions [B, T], last [B], cache [layers * 2, B, heads, S, head_dim]) -> logits [B, vocab]
#: It writes the new keys and values into the cache, at `positions`. A decode step needs no `last`.
InPlaceNetwork = Callable[[Tensor, Tensor, Tensor | None, Tensor], Tensor]


def states_at(states: Tensor, last: Tensor | None) -> Tensor:
    """Maps [B, T, hidden] to [B, hidden]."""
    return (states if last is None else states.gather(1, last[:, None, None].expand(-1, 1, states.shape[2])))[:, 0]


class SlotModelRunner:
    def __init__(
        self,
        network: InPlaceNetwork,
        embed: Callable[[Tensor], Tensor],
        slots: SlotCache,
        has_free_length: bool = False,
    ) -> None:
        """`has_free_length` is that of the network's `SlotAttention`."""
        self.network, self.slots, self.device = network, slots, slots.storage.device
        self.embed, self.has_free_length = embed, has_free_length

    @torch.inference_mode()
    def extend(self, new_ids: Mapping[str, Sequence[int]], first_slot: int = 0) -> Tensor:
        """Sequences that lie before `first_slot`, and are not named, stay where they are."""
        logits: dict[str, Tensor] = {}
        for group in similar_lengths(list(new_ids), lambda name: len(new_ids[name]), MAX_BATCH_TOKENS):
            names = self.slots.place(group, first_slot)
            logits.update(zip(names, self._run(names, [new_ids[name] for name in names], first_slot), strict=True))
            first_slot += len(names)
        return torch.stack([logits[name] for name in new_ids])

    @torch.inference_mode()
    def truncate(self, sequence: str, length: int) -> None:
        self.slots.truncate(sequence, length)

    def _run(self, names: list[str], ids: list[Sequence[int]], first_slot: int) -> Tensor:
        """A row's padding lands past its length, where it is overwritten before anything may look at it."""
        lengths, width = self.slots.lengths, max(map(len, ids))
        starts = [lengths[name] for name in names]
        longest = max(start + len(row) for start, row in zip(starts, ids, strict=True))
        self.slots.reserve(0, longest if self.slots.count else max(starts) + width)
        embeds = self.embed(torch.tensor([[*row, *[0] * (width - len(row))] for row in ids])).to(self.device)
        first, last = torch.tensor([starts, [len(row) - 1 for row in ids]], device=self.device)
        cache = self.slots.storage[:, first_slot : first_slot + len(names), :, : max(starts) + width]
        logits = self.network(embeds, first[:, None] + torch.arange(width, device=self.device), last, cache)
        for name, row in zip(names, ids, strict=True):
            lengths[name] += len(row)
        return logits
