"""Verifies the CUDA graphs that will serve: each is captured as at warm-up, and replayed on the probes against FP32.

A stage without graphs gives no check.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from functools import cache

import torch
from torch import Tensor

from speechrt.backends.cuda_graph import ROW_BUCKETS, buckets_down_from
from speechrt.llm.graph_decoder import BURST, PREFILL_TOKENS, GraphDecoder
from speechrt.llm.sequence import TokenSequence
from speechrt.models.cosyvoice.flow import stage as flow_stage
from speechrt.models.cosyvoice.flow.cache import BlockTable, block_bytes
from speechrt.models.cosyvoice.flow.solver import Span
from speechrt.models.cosyvoice.loader import ModelLoader
from speechrt.models.cosyvoice.vocoder.causal import Vocoder
from speechrt.models.cosyvoice.vocoder.stage import VocoderStage
from speechrt_build.checks import Check, relative_error, worst
from speechrt_build.cosyvoice.probes import Probes

#: A batch's rows cycle through this many inputs, so that neighbours differ and FP32 has little to compute.
_VARIANTS = 3


def check_llm_graphs(candidate: ModelLoader, probes: Probes, limit: float) -> Iterator[Check]:
    """Compares the logits of every prefill graph and every decode graph with those of a plain FP32 pass."""
    if candidate.llm_engine is not None:
        return
    with closing(candidate.decoder()) as decoder:
        if not isinstance(decoder, GraphDecoder):
            return
        decoder.warm_up(decoder.max_batch)
        plain = probes.fp32.llm()
        utterance = probes.utterances[-1]
        ids = (utterance.prompt_ids + utterance.tokens) * PREFILL_TOKENS[-1]

        @cache
        def expected(prefix: tuple[int, ...]) -> Tensor:
            logits = plain.extend({"probe": prefix})[0].cpu()
            plain.truncate("probe", 0)
            return logits

        prefills = [(rows, tokens, 1) for rows, tokens in decoder.prefill_shapes(decoder.max_batch)]
        bursts = [(rows, PREFILL_TOKENS[0], 1 + BURST) for rows in buckets_down_from(decoder.max_batch, ROW_BUCKETS)]
        errors = []
        for rows, tokens, count in prefills + bursts:
            prompts = [ids[row % _VARIANTS : tokens] for row in range(rows)]
            prefixes, logits = zip(*_decode(decoder, prompts, count), strict=True)
            errors.append(relative_error(torch.stack(logits), torch.stack(list(map(expected, prefixes)))))
        if decoder.graphs.is_on:
            yield Check("llm logits from graphs", worst(errors), limit)


def _decode(decoder: GraphDecoder, prompts: list[list[int]], count: int) -> Iterator[tuple[tuple[int, ...], Tensor]]:
    """Decodes `count` tokens greedily after each prompt. For each token it yields the ids before it, and its logits."""
    sequences = [
        TokenSequence(str(row), ids, count, count, temperature=0, generator=torch.Generator(decoder.device))
        for row, ids in enumerate(prompts)
    ]
    logits: dict[TokenSequence, list[Tensor]] = defaultdict(list)

    def note(batch: Sequence[TokenSequence], scores: Tensor) -> None:
        for sequence, row in zip(batch, scores.cpu(), strict=False):
            logits[sequence].append(row)

    decoder.on_logits = note
    steps = [decoder.next_tokens(sequences) for _ in range(count)]
    for sequence in sequences:
        decoder.drop(sequence.name)
        tokens = [max(0, step[sequence.name]) for step in steps]  # Logits that are not finite give -1.
        for index, scores in enumerate(logits[sequence]):
            yield (*sequence.prompt_ids, *tokens[:index]), scores


def check_flow_graphs(candidate: ModelLoader, probes: Probes, limit: float) -> Iterator[Check]:
    """Streams the long probe block by block, and then fills each graph with pieces of it that start at other blocks."""
    probe = probes.flow[-2]
    size = candidate.config.flow.block_frames
    total = len(probe.context) // size
    solver = candidate.flow_solver(total * block_bytes(candidate.config.flow, candidate.precision))
    solver.warm_up(flow_stage.MAX_BATCH)
    if not solver.graphs.is_on:
        return

    def error(tables: list[BlockTable], blocks: int, keep: bool) -> float:
        pieces = [slice(len(table.blocks) * size, (len(table.blocks) + blocks) * size) for table in tables]
        mels = solver.solve([Span(t, probe.context[at], True, keep) for t, at in zip(tables, pieces, strict=True)])
        return relative_error(torch.cat(mels), torch.cat([probe.expected.mel[at] for at in pieces]))

    table = BlockTable()
    earlier = []
    errors = []
    for _ in range(total):
        earlier.append(replace(table, blocks=list(table.blocks)))
        errors.append(error([table], 1, keep=True))
    for count, blocks in solver.graph_shapes(flow_stage.MAX_BATCH):
        starts = range(max(0, total - blocks), -1, -1)
        errors.append(error([replace(earlier[starts[row % len(starts)]]) for row in range(count)], blocks, keep=False))
    yield Check("mel from graphs", worst(errors), limit)


def check_vocoder_graphs(candidate: ModelLoader, probes: Probes, limit: float) -> Iterator[Check]:
    """Feeds each graph two pieces of the probe's mel, so that the second reads the state that the first left."""
    vocoder, plain = candidate.vocoder(), probes.fp32.vocoder()
    stage = VocoderStage(vocoder, candidate.config.sample_rate)
    stage.warm_up()
    if not vocoder.graphs.is_on:
        return
    errors = []
    for frames in vocoder.graph_frames:
        mels = [probes.vocoder_mels[-1].roll(-first, 0)[: 2 * frames] for first in range(_VARIANTS)]
        expected = _in_two_pieces(plain, mels, frames)
        for rows in buckets_down_from(stage.max_batch, ROW_BUCKETS):
            variants = [row % _VARIANTS for row in range(rows)]
            actual = _in_two_pieces(vocoder, [mels[variant] for variant in variants], frames)
            errors.append(relative_error(actual, expected[variants]))
    yield Check("vocoder audio from graphs", worst(errors), limit)


def _in_two_pieces(vocoder: Vocoder, mels: list[Tensor], frames: int) -> Tensor:
    states = [vocoder.new_state() for _ in mels]
    first = vocoder.feed(states, [mel[:frames] for mel in mels], [False] * len(mels))
    second = vocoder.feed(states, [mel[frames:] for mel in mels], [True] * len(mels))
    return torch.cat([torch.stack(first), torch.stack(second)], 1)
