"""The LLM backend that serves on PyTorch. `EagerModelRunner` is its eager twin."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor

from speechrt.kv_cache.slot_cache import SlotCache
from speechrt.llm.model_runner import MAX_BATCH_TOKENS, Capabilities
from speechrt.pipeline.batching import similar_lengths

#: (embeds [B, T, hidden], positions [B, T], last [B], cache [layers * 2, B, heads, S, head_dim]) -> logits [B, vocab]
#: It writes the new keys and values into the cache, at `positions`. A decode step needs no `last`.
InPlaceNetwork = Callable[[Tensor, Tensor, Tensor | None, Tensor], Tensor]


def states_at(states: Tensor, last: Tensor | None) -> Tensor:
    """Maps [B, T, hidden] to [B, hidden]."""
    return (states if last is None else states.gather(1, last[:, None, None].expand(-1, 1, states.shape[2])))[:, 0]


class SlotModelRunner:
    capabilities = Capabilities(stepwise=True, truncates=True)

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
