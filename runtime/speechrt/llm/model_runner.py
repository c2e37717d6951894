"""Model runners, which run a language model one step at a time and keep each sequence's keys and values."""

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
#: The most tokens in one call of a network, padding included, unless a single sequence has more.
MAX_BATCH_TOKENS = 4096


class ModelRunner(Protocol):
    """A language model with a KV cache of named sequences."""

    device: torch.device

    def extend(self, new_ids: Mapping[str, Sequence[int]]) -> Tensor:
        """Appends ids to each named sequence, and starts the sequence if it is new. The other sequences stay idle.

        Returns the logits after each sequence's last id, [sequences, vocab], in the mapping's order.
        """

    def truncate(self, sequence: str, length: int) -> None:
        """Forgets everything past `length` ids. A length of 0 frees the sequence."""


#: A network that is given a copy of its cache. It takes embeds [B, T, hidden], positions [B, T], a mask [B, T, S + T],
#: the index `last` [B] of each row's last token, and the past keys and values [layers * 2, B, S, width]. It returns the
#: logits [B, vocab] at `last`, and the new keys and values [layers * 2, B, T, width].
LlmNetwork = Callable[[Tensor, Tensor, Tensor, Tensor, Tensor], tuple[Tensor, Tensor]]


class EagerModelRunner:
    """A `ModelRunner` for an `LlmNetwork` on any backend. Each step copies the caches into a padded batch."""

    def __init__(
        self, network: LlmNetwork, embed: Callable[[Tensor], Tensor], layers: int, kv_width: int, device: torch.device
    ) -> None:
        self.device = device
        self._network = network
        self._embed = embed
        self._empty = torch.zeros(0, layers * 2, kv_width, device=device)
        self._caches: dict[str, Tensor] = {}  # Each is [length, layers * 2, width].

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
        # The past has at least one position, which is masked if unused, so that no backend meets an empty tensor.
        past_length = max(1, *map(len, caches))
        past = self._empty.new_zeros(self._empty.shape[1], len(names), past_length, self._empty.shape[2])
        for row, cache in enumerate(caches):
            past[:, row, : len(cache)] = cache.transpose(0, 1)

        embeds = self._embed(pad_sequence([torch.tensor(row) for row in ids], batch_first=True)).to(self.device)
        lengths = torch.tensor([len(cache) for cache in caches], device=self.device)[:, None]
        steps = torch.arange(embeds.shape[1], device=self.device)
        sees_past = (torch.arange(past_length, device=self.device) < lengths)[:, None].expand(-1, len(steps), -1)
        sees_new = (steps <= steps[:, None]).expand(len(names), -1, -1)
        last = torch.tensor([len(row) - 1 for row in ids], device=self.device)

        logits, new = self._network(embeds, lengths + steps, torch.cat([sees_past, sees_new], 2), last, past)
        for row, name in enumerate(names):
            self._caches[name] = torch.cat([caches[row], new[:, row, : len(ids[row])].transpose(0, 1)])
        return logits


#: A network that writes the new keys and values into its cache, at their positions. It takes embeds [B, T, hidden],
#: positions [B, T], `last` [B] and the cache [layers * 2, B, heads, S, head_dim], and returns the logits [B, vocab] at
#: `last`. A decode step passes None as `last`.
InPlaceNetwork = Callable[[Tensor, Tensor, Tensor | None, Tensor], Tensor]


def states_at(states: Tensor, last: Tensor | None) -> Tensor:
    """Returns each row's state [B, hidden] at index `last` of states [B, T, hidden], or at index 0 without `last`."""
    return (states if last is None else states.gather(1, last[:, None, None].expand(-1, 1, states.shape[2])))[:, 0]


class SlotModelRunner:
    """A `ModelRunner` for an `InPlaceNetwork`, which reads and writes a `SlotCache` without copying it."""

    def __init__(
        self, network: InPlaceNetwork, embed: Callable[[Tensor], Tensor], slots: SlotCache, has_free_length: bool
    ) -> None:
        """`has_free_length` is that of the network's `SlotAttention`."""
        self.network, self.embed = network, embed
        self.slots, self.device = slots, slots.storage.device
        self.has_free_length = has_free_length

    @torch.inference_mode()
    def extend(self, new_ids: Mapping[str, Sequence[int]], first_slot: int = 0) -> Tensor:
        """Extends the sequences in the slots from `first_slot` on. Idle sequences in earlier slots do not move."""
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
        """Runs one padded batch. A row's padding lands past its length, and is overwritten before anything reads it."""
        width = max(map(len, ids))
        starts = [self.slots.lengths[name] for name in names]
        longest = max(start + len(row) for start, row in zip(starts, ids, strict=True))
        self.slots.reserve(0, longest if self.slots.count else max(starts) + width)
        embeds = self.embed(torch.tensor([[*row, *[0] * (width - len(row))] for row in ids])).to(self.device)
        first, last = torch.tensor([starts, [len(row) - 1 for row in ids]], device=self.device)
        cache = self.slots.storage[:, first_slot : first_slot + len(names), :, : max(starts) + width]
        logits = self.network(embeds, first[:, None] + torch.arange(width, device=self.device), last, cache)
        for name, row in zip(names, ids, strict=True):
            self.slots.lengths[name] += len(row)
        return logits
