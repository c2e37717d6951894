"""Token-by-token generation, whoever runs the loop: we do on a stepwise backend, and TensorRT-LLM runs its own."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from speechrt.llm_backend import Capabilities, LlmBackend
from speechrt.sampling import RasConfig, draw_noise, sample

#: In place of a token, where the logits held NaN or infinity.
NOT_FINITE = -1


@dataclass(frozen=True, eq=False)
class Decoding:
    """One sequence. It ends at a stop id, or after `max_tokens`."""

    name: str
    prompt_ids: list[int]
    min_tokens: int
    max_tokens: int
    temperature: float
    generator: torch.Generator


#: (sequences, the tokens that each has generated, logits [sequences, vocab]) -> tokens [sequences], on the device
Pick = Callable[[Sequence[Decoding], Sequence[Sequence[int]], Tensor], Tensor]


class Decoder(Protocol):
    capabilities: Capabilities
    device: torch.device

    def next_tokens(self, batch: Sequence[Decoding]) -> Mapping[str, int | Exception]:
        """Starts the sequences that are new. By name: one more token of each that has one ready, or why it failed."""

    def drop(self, name: str) -> None:
        """Frees a sequence, finished or not. Its name may then be used again."""

    def close(self) -> None: ...


@dataclass(frozen=True)
class RasPick:
    """A `Pick`. Every id from `first_stop` on is a stop id, and all are banned until `min_tokens`."""

    config: RasConfig
    first_stop: int

    def __call__(self, batch: Sequence[Decoding], generated: Sequence[Sequence[int]], logits: Tensor) -> Tensor:
        size, device = self.config.window, logits.device
        too_short = [len(tokens) < row.min_tokens for row, tokens in zip(batch, generated, strict=True)]
        is_stop = torch.arange(logits.shape[1], device=device) >= self.first_stop
        tokens = sample(
            logits.masked_fill(torch.tensor(too_short, device=device)[:, None] & is_stop, -torch.inf),
            torch.tensor([float(row.temperature) for row in batch], device=device),
            torch.tensor([[*tokens[-size:], *[-1] * size][:size] for tokens in generated], device=device),
            torch.stack([draw_noise(row.generator, logits.shape[1], self.config) for row in batch]),
            self.config,
        )
        return torch.where(logits.isfinite().all(1), tokens, NOT_FINITE)


class SteppedDecoder:
    """A `Decoder` that runs one step of the backend per call."""

    def __init__(self, backend: LlmBackend, pick: Pick) -> None:
        self.capabilities, self.device = backend.capabilities, backend.device
        self._backend, self._pick = backend, pick
        self._generated: dict[str, list[int]] = {}

    def next_tokens(self, batch: Sequence[Decoding]) -> dict[str, int]:
        generated = [self._generated.setdefault(row.name, []) for row in batch]
        new_ids = {row.name: tokens[-1:] or row.prompt_ids for row, tokens in zip(batch, generated, strict=True)}
        picked = self._pick(batch, generated, self._backend.extend(new_ids)).tolist()
        for tokens, token in zip(generated, picked, strict=True):
            tokens.append(token)
        return dict(zip(new_ids, picked, strict=True))

    def drop(self, name: str) -> None:
        self._generated.pop(name, None)
        self._backend.truncate(name, 0)

    def close(self) -> None:
        pass
