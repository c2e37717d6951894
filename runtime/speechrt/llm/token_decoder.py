"""Token-by-token generation, whoever runs the loop: we do on a stepwise backend, and TensorRT-LLM runs its own."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from speechrt.llm.distribution import distribution, draw
from speechrt.llm.model_runner import MAX_BATCH, Capabilities, ModelRunner
from speechrt.llm.sampler import RasConfig, draw_noise, sample

#: In place of a token, where the logits held NaN or infinity.
NOT_FINITE = -1


@dataclass(frozen=True, eq=False)
class TokenSequence:
    """One sequence. It ends at a stop id, or after `max_tokens`."""

    name: str
    prompt_ids: list[int]
    min_tokens: int
    max_tokens: int
    temperature: float
    generator: torch.Generator
    #: What was generated before a pause, which the sampler counts as recent.
    earlier: tuple[int, ...] = ()


#: (sequences, the tokens that each has generated, logits [sequences, vocab]) -> tokens [sequences], on the device
Sampler = Callable[[Sequence[TokenSequence], Sequence[Sequence[int]], Tensor], Tensor]


class TokenDecoder(Protocol):
    capabilities: Capabilities
    device: torch.device
    max_batch: int

    def next_tokens(self, batch: Sequence[TokenSequence]) -> Mapping[str, int | Exception]:
        """Starts the sequences that are new. By name: one more token of each that has one ready, or why it failed."""

    def drop(self, name: str, keep: int = 0) -> None:
        """Frees a sequence, finished or not. Its name may then be used again.

        With `keep`, the next sequence of that name starts with that many of this one's ids, which may stay cached.
        """

    def warm_up(self, max_batch: int) -> None:
        """Before any sequence: do now what the first batch of each size would wait for."""

    def close(self) -> None: ...


@dataclass(frozen=True)
class RasSampler:
    """A `Sampler`. Every id from `first_stop` on is a stop id, and all are banned until `min_tokens`."""

    config: RasConfig
    first_stop: int

    def __call__(self, batch: Sequence[TokenSequence], generated: Sequence[Sequence[int]], logits: Tensor) -> Tensor:
        device = logits.device
        too_short = [len(tokens) < row.min_tokens for row, tokens in zip(batch, generated, strict=True)]
        is_short = torch.tensor(too_short, device=device)
        temperature = torch.tensor([float(row.temperature) for row in batch], device=device)
        windows = [self.window([*row.earlier, *tokens]) for row, tokens in zip(batch, generated, strict=True)]
        noise = torch.stack([draw_noise(row.generator, logits.shape[1], self.config) for row in batch])
        seen = None if self.config.penalty is None else self.seen(batch, generated, logits.shape[1]).to(device)
        return self.on_device(logits, is_short, temperature, torch.tensor(windows, device=device), noise, seen)

    def seen(self, batch: Sequence[TokenSequence], generated: Sequence[Sequence[int]], vocab: int) -> Tensor:
        """[sequences, vocab], on the host: the speech in each prompt and after it, which a penalty applies to."""
        marks = torch.zeros(len(batch), vocab, dtype=torch.bool)
        if self.config.penalty is not None:
            for own, row, tokens in zip(marks, batch, generated, strict=True):
                own[[token for token in {*row.prompt_ids, *tokens} if 0 <= token < self.first_stop]] = True
        return marks

    def window(self, generated: Sequence[int]) -> list[int]:
        """The latest tokens, padded on the left."""
        size = self.config.window
        return [*[-1] * size, *generated[-size:]][-size:]

    def on_device(
        self,
        logits: Tensor,
        too_short: Tensor,
        temperature: Tensor,
        recent: Tensor,
        noise: Tensor,
        seen: Tensor | None = None,
    ) -> Tensor:
        is_stop = torch.arange(logits.shape[1], device=logits.device) >= self.first_stop
        allowed = logits.masked_fill(too_short[:, None] & is_stop, -torch.inf)
        if seen is None:
            tokens = sample(allowed, temperature, recent, noise, self.config)
        else:
            tokens = draw(distribution(allowed, temperature, recent, seen, self.config), noise[:, self.config.top_k :])
        return torch.where(logits.isfinite().all(1), tokens, NOT_FINITE)


def warm_up_by_decoding(decoder: TokenDecoder) -> None:
    """A GPU loads its kernels at their first use. A CPU has nothing to prepare."""
    if decoder.device.type == "cuda":
        row, count = TokenSequence("warm-up", [0, 0], 2, 2, 1.0, torch.Generator(decoder.device)), 0
        while count < row.max_tokens:
            tokens = list(decoder.next_tokens([row]).values())
            if tokens and isinstance(tokens[0], Exception):
                raise tokens[0]
            count += len(tokens)
        decoder.drop(row.name)


class EagerDecoder:
    """A `TokenDecoder` that runs one step of the backend per call."""

    def __init__(self, backend: ModelRunner, sampler: Sampler, max_batch: int = MAX_BATCH) -> None:
        self.capabilities, self.device, self.max_batch = backend.capabilities, backend.device, max_batch
        self._backend, self._sampler = backend, sampler
        self._generated: dict[str, list[int]] = {}
        self._kept: dict[str, int] = {}

    def next_tokens(self, batch: Sequence[TokenSequence]) -> dict[str, int]:
        generated = [self._generated.setdefault(row.name, []) for row in batch]
        new_ids = {
            row.name: tokens[-1:] or row.prompt_ids[self._kept.pop(row.name, 0) :]
            for row, tokens in zip(batch, generated, strict=True)
        }
        picked = self._sampler(batch, generated, self._backend.extend(new_ids)).tolist()
        for tokens, token in zip(generated, picked, strict=True):
            tokens.append(token)
        return dict(zip(new_ids, picked, strict=True))

    def drop(self, name: str, keep: int = 0) -> None:
        self._generated.pop(name, None)
        self._kept.pop(name, None)
        self._kept |= {name: keep} if keep else {}
        self._backend.truncate(name, keep)

    def warm_up(self, max_batch: int) -> None:
        warm_up_by_decoding(self)

    def close(self) -> None:
        pass
