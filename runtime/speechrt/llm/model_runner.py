"""A language model that is run one step at a time, and what any LLM backend declares of itself."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from speechrt.pipeline.batching import similar_lengths

#: The most sequences in a step, unless a decoder has graphs for more.
MAX_BATCH = 32
MAX_BATCH_TOKENS = 4096


@dataclass(frozen=True)
class Capabilities:
    """`stepwise` backends let the stage pick each token; others run a loop of their own."""

    stepwise: bool
    truncates: bool


class ModelRunner(Protocol):
    capabilities: Capabilities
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

    capabilities = Capabilities(stepwise=True, truncates=True)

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
