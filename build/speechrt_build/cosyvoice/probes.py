"""Seeded inputs through the path that serves (cached, batched, chunked) and through one plain FP32 pass."""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch import Tensor

from speechrt.cosyvoice.flow_cache import BlockTable, block_bytes
from speechrt.cosyvoice.flow_solver import Span
from speechrt.cosyvoice.parts import CACHE_DTYPES, Parts
from speechrt_build.checks import Check

# Relative L2. The mel's limits are wider because ten steps of attention amplify rounding.
_LIMIT = 1e-3
_MEL_LIMITS = {"fp32": 5e-3, "mixed": 2e-2}


def check_llm(candidate: Parts, reference: Parts) -> Iterator[Check]:
    config = reference.config.llm
    ids = torch.randint(config.speech_vocab + config.text_vocab, (2, 24), generator=_generator()).tolist()
    backend = candidate.llm()
    backend.extend({"a": ids[0][:23], "b": ids[1][:16]})
    actual = backend.extend({"a": ids[0][23:], "b": ids[1][16:17]})
    backend = reference.llm()
    expected = torch.cat([backend.extend({"a": ids[0]}), backend.extend({"b": ids[1][:17]})])
    yield Check.compare("llm logits", actual, expected, _LIMIT)


def check_flow(candidate: Parts, reference: Parts) -> Iterator[Check]:
    config, generator = reference.config.flow, _generator()
    size = config.block_frames
    tokens = torch.randint(config.vocab, (config.block_tokens * 8 // 5,), generator=generator)
    speaker = torch.randn(config.speaker_dim, generator=generator)
    context = reference.flow_encoder()(tokens, 0, len(tokens), _mel(size // 2, config.mel_bins), speaker)
    whole = Span(BlockTable(), context[: size * 6 // 5], chunked=False, keep=False)

    solver, table = candidate.flow_solver(block_bytes(config, CACHE_DTYPES[candidate.precision])), BlockTable()
    first, actual_whole = solver.solve([Span(table, context[:size], chunked=True, keep=True), whole])
    (rest,) = solver.solve([Span(table, context[size:], chunked=True, keep=False)])
    solver = reference.flow_solver(0)
    (streamed,) = solver.solve([Span(BlockTable(), context, chunked=True, keep=False)])

    limit = _MEL_LIMITS[candidate.precision]
    yield Check.compare("streamed mel", torch.cat([first, rest]), streamed, limit)
    yield Check.compare("whole mel", actual_whole, solver.solve([whole])[0], limit)


def check_vocoder(candidate: Parts, reference: Parts) -> Iterator[Check]:
    mel = _mel(40, reference.config.vocoder.mel_bins)
    vocoder = candidate.vocoder()
    state = vocoder.new_state()
    first, _ = vocoder.feed([state, vocoder.new_state()], [mel[:22], mel[5:]], [False, True])
    (rest,) = vocoder.feed([state], [mel[22:]], [True])
    vocoder = reference.vocoder()
    (expected,) = vocoder.feed([vocoder.new_state()], [mel], [True])
    yield Check.compare("vocoder audio", torch.cat([first, rest]), expected, _LIMIT)


def _mel(frames: int, bins: int) -> Tensor:
    """About the level and spread of speech."""
    return torch.randn(frames, bins, generator=_generator()) - torch.linspace(3, 7, bins)


def _generator() -> torch.Generator:
    return torch.Generator().manual_seed(0)
