"""One sequence that an LLM is generating."""

from __future__ import annotations

from dataclasses import dataclass

import torch


@dataclass(frozen=True, eq=False)
class TokenSequence:
    """A prompt and the settings for generating from it. Generation ends at a stop id, or after `max_tokens`."""

    name: str
    prompt_ids: list[int]
    min_tokens: int
    max_tokens: int
    temperature: float
    generator: torch.Generator
    #: The tokens that were generated before a pause, which the sampler counts as recent.
    earlier: tuple[int, ...] = ()
