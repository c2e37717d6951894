"""The interface for token-by-token generation, and its eager implementation."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Protocol

import torch

from speechrt.llm.model_runner import MAX_BATCH, ModelRunner
from speechrt.llm.sampler import Sampler
from speechrt.llm.sequence import TokenSequence


class TokenDecoder(Protocol):
    """Generates tokens for batches of sequences.

    The interface hides who drives generation: most decoders step a model runner, while TensorRT-LLM steps itself.
    """

    device: torch.device
    max_batch: int

    def next_tokens(self, batch: Sequence[TokenSequence]) -> Mapping[str, int | Exception]:
        """Starts the sequences that are new, and returns each sequence's next token or error by its name.

        A sequence that has no token ready is left out.
        """

    def drop(self, name: str, keep: int = 0) -> None:
        """Frees a sequence, finished or not. Its name may then be used again.

        With `keep`, the next sequence of that name starts with that many of this one's ids, which may stay cached.
        """

    def warm_up(self, max_batch: int) -> None:
        """Does the work that the first batch of each size would wait for. It must be called before any sequence."""

    def close(self) -> None: ...


def warm_up_by_decoding(decoder: TokenDecoder) -> None:
    """Decodes two tokens on a GPU, which loads each kernel at its first use. A CPU has nothing to prepare."""
    if decoder.device.type == "cuda":
        generator = torch.Generator(decoder.device)
        row = TokenSequence("warm-up", [0, 0], min_tokens=2, max_tokens=2, temperature=1.0, generator=generator)
        count = 0
        while count < row.max_tokens:
            tokens = list(decoder.next_tokens([row]).values())
            if tokens and isinstance(tokens[0], Exception):
                raise tokens[0]
            count += len(tokens)
        decoder.drop(row.name)


class EagerDecoder:
    """A `TokenDecoder` that runs one step of a model runner per call, and then samples."""

    def __init__(self, model_runner: ModelRunner, sampler: Sampler, max_batch: int = MAX_BATCH) -> None:
        self.device, self.max_batch = model_runner.device, max_batch
        self._model_runner, self._sampler = model_runner, sampler
        self._generated: dict[str, list[int]] = {}
        #: For a name that was dropped with `keep`, the number of prompt ids that are still cached.
        self._num_cached: dict[str, int] = {}

    def next_tokens(self, batch: Sequence[TokenSequence]) -> dict[str, int]:
        generated = [self._generated.setdefault(row.name, []) for row in batch]
        new_ids = {
            row.name: tokens[-1:] or row.prompt_ids[self._num_cached.pop(row.name, 0) :]
            for row, tokens in zip(batch, generated, strict=True)
        }
        sampled = self._sampler(batch, generated, self._model_runner.extend(new_ids)).tolist()
        for tokens, token in zip(generated, sampled, strict=True):
            tokens.append(token)
        return dict(zip(new_ids, sampled, strict=True))

    def drop(self, name: str, keep: int = 0) -> None:
        self._generated.pop(name, None)
        self._num_cached.pop(name, None)
        if keep:
            self._num_cached[name] = keep
        self._model_runner.truncate(name, keep)

    def warm_up(self, max_batch: int) -> None:
        warm_up_by_decoding(self)

    def close(self) -> None:
        pass
