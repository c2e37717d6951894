"""Token-by-token generation, whoever runs the loop: we do on a stepwise backend, and TensorRT-LLM runs its own."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Protocol

import torch

from speechrt.llm.model_runner import MAX_BATCH, ModelRunner
from speechrt.llm.sampler import Sampler
from speechrt.llm.sequence import TokenSequence


class TokenDecoder(Protocol):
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
        self.device, self.max_batch = backend.device, max_batch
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
