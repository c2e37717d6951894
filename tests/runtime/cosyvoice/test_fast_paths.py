"""Each fast path against its eager twin. Graphs are recorded and replayed by a stand-in."""

import random

import numpy as np
import pytest
import torch

from speechrt.cosyvoice.llm_stage import LlmStage
from speechrt.cosyvoice.paged_history import PagedHistory
from speechrt.cosyvoice.parts import Parts
from speechrt.cosyvoice.precision import FP32, Precision
from speechrt.graphed_decoder import GraphedDecoder
from speechrt.messages import Begin, Done, Failed, Segment
from tests.graph_double import CpuRecorder
from tests.support import (
    CPU,
    assert_close,
    drive,
    flow_messages,
    flow_stage,
    made_up_voice,
    mel_of,
    run_flow,
    tokens_of,
)


@pytest.fixture
def twins(odd_model, caplog, monkeypatch):
    monkeypatch.setattr("speechrt.cosyvoice.parts.fastest_history", lambda *_: PagedHistory)  # shapes must be static

    def make(precision=FP32):
        fast, recorder = Parts(odd_model, CPU, precision, steps=2), CpuRecorder()
        fast.recorder = lambda: recorder
        return fast, Parts(odd_model, CPU, precision, steps=2, eager=True), recorder

    yield make
    assert not [record for record in caplog.get_records("call") if "CUDA graphs" in record.message]


def test_the_slotted_llm_under_any_order_of_extending_idling_and_truncating(twins):
    (fast, plain), draw = (parts.llm() for parts in twins()[:2]), random.Random(0)
    for _ in range(80):
        names = draw.sample("abcdefg", draw.randint(1, 6))
        ids = {name: draw.choices(range(3000), k=draw.choice((1, 1, 1, 2, 9, 70))) for name in names}
        assert_close(fast.extend(ids), plain.extend(ids), 1e-4)
        name, length = draw.choice(names), draw.choice((0, 0, 5, 10_000))
        for backend in (fast, plain):
            backend.truncate(name, length)
    assert fast.slots.storage.shape[3] > 256


@torch.inference_mode()
def test_a_sequence_that_overflowed_leaves_nothing_in_its_slot(twins):
    fast, plain = (parts.llm() for parts in twins()[:2])
    for backend in (fast, plain):
        backend.extend({"long": list(range(30)), "broken": list(range(30))})
    fast.slots.storage[:, 1] = torch.nan
    fast.truncate("broken", 0)
    assert_close(fast.extend({"long": [1], "new": [2]}), plain.extend({"long": [1], "new": [2]}), 1e-4)


def llm_request(parts, seed, segments=1):
    begin = Begin(f"r{seed}", made_up_voice(parts.config.flow, 8), True, seed, temperature=seed % 3 / 2)
    segment = Segment(begin.request_id, np.arange(10, 15 + 245 * (seed == 2)), 5 + seed, 14 + 3 * seed)
    return [begin, *[segment] * segments, Done(begin.request_id)]


def test_graphed_decoding_as_requests_come_idle_and_go(twins):
    fast, plain, recorder = twins()
    stages = [LlmStage(parts.decoder(), parts.config) for parts in (fast, plain)]
    assert isinstance(stages[0]._decoder, GraphedDecoder)
    outputs = [[], []]
    for stage, out in zip(stages, outputs, strict=True):
        stage.max_batch = 5
        for seed in range(7):
            out += stage.receive(llm_request(fast, seed)) + stage.step() + stage.step()
        out += drive(stage, [])
    for name in (f"r{seed}" for seed in range(7)):
        assert tokens_of(outputs[0], name) == tokens_of(outputs[1], name) != []
    assert recorder.replayed > 2 * recorder.recorded and not stages[0]._decoder._slots.lengths


def test_graphed_decoding_bans_stop_ids_for_exactly_the_minimum(twins):
    fast = twins()[0]
    stage, config = LlmStage(fast.decoder(), fast.config), fast.config.llm
    network = stage._decoder._backend.network
    eagerness = 1e3 * (torch.arange(config.speech_vocab) == config.speech_tokens + 1)
    stage._decoder._backend.network = lambda *inputs: network(*inputs) + eagerness
    out = drive(stage, [message for seed in (0, 1, 3) for message in llm_request(fast, seed)])
    assert [len(tokens_of(out, f"r{seed}")) for seed in (0, 1, 3)] == [5, 6, 8]


def test_a_later_segment_does_not_depend_on_the_batch(twins):
    fast = twins()[0]
    stage = LlmStage(fast.decoder(), fast.config)
    alone = drive(stage, llm_request(fast, 1, segments=2))
    stage = LlmStage(fast.decoder(), fast.config)
    together = stage.receive(llm_request(fast, 4)) + stage.step() + stage.step()
    together += drive(stage, llm_request(fast, 1, segments=2))
    assert tokens_of(together, "r1") == tokens_of(alone, "r1")


def test_graphed_turns_of_live_text_beside_another_request(twins):
    fast, plain, _ = twins()
    begin = Begin("a", made_up_voice(fast.config.flow, 8), True, temperature=0)
    turns = [Segment("a", np.arange(first, first + 5), count, count, True) for first, count in ((10, 7), (30, 15))]
    outputs = []
    for parts in (fast, plain):
        stage = LlmStage(parts.decoder(), parts.config)
        out = drive(stage, [begin, turns[0]]) + drive(stage, llm_request(fast, 1))
        outputs.append(
            out + drive(stage, [*llm_request(fast, 2), turns[1], Segment("a", np.arange(3), 6, 6), Done("a")])
        )
    assert tokens_of(outputs[0]) == tokens_of(outputs[1]) and len(tokens_of(outputs[0])) == 28


def test_a_warm_decoder_records_nothing_more(twins):
    fast, _, recorder = twins()
    stage = LlmStage(fast.decoder(), fast.config)
    stage.max_batch = 2
    stage.warm_up()
    assert recorder.recorded == 8
    drive(stage, llm_request(fast, 1) + llm_request(fast, 2))
    assert recorder.recorded == 8 < recorder.replayed


@pytest.mark.parametrize("precision", [FP32, Precision.mixed(4)])
def test_the_graphed_flow_on_ragged_streams(twins, precision):
    *both, recorder = twins(precision)
    config, outputs = both[0].config.flow, []

    def streams(seeds):
        for seed in seeds:
            tokens = np.random.default_rng(seed).integers(config.vocab, size=24 + 4 * (seed % 5) + seed // 5)
            yield from flow_messages(f"r{seed}", made_up_voice(config, 7 * (seed % 5), seed), tokens)

    for parts in both:
        stage = flow_stage(parts)
        outputs.append(drive(stage, streams(range(5))) + drive(stage, streams(range(5, 10))))  # records, then replays
        assert not stage.gauges()["stream_blocks"] and not any(isinstance(m, Failed) for m in outputs[-1])
    for seed in range(10):
        assert_close(*(mel_of(out, f"r{seed}") for out in outputs), 2e-4 if precision == FP32 else 2e-2)
    assert recorder.replayed > recorder.recorded


@pytest.mark.parametrize("prompt", [20, 22, 25])
def test_a_cached_voices_chunks_all_come_from_graphs(twins, prompt):
    fast, plain, recorder = twins()
    stage, voice = flow_stage(fast), made_up_voice(fast.config.flow, prompt)
    drive(stage, flow_messages("first", voice, range(12)))
    before = recorder.replayed, stage.stats.steps
    actual, expected = (mel_of(run_flow(s, "a", voice, range(25), piece=3)) for s in (stage, flow_stage(plain)))
    assert_close(actual, expected, 2e-4)
    assert recorder.replayed - before[0] == stage.stats.steps - before[1] >= 3


def test_a_warm_flow_records_nothing_more(twins):
    fast, plain, recorder = twins()
    stage = flow_stage(fast)
    stage.max_batch = 1
    stage.warm_up()
    messages = flow_messages("a", made_up_voice(fast.config.flow, 25), range(45))
    assert_close(mel_of(drive(stage, messages)), mel_of(drive(flow_stage(plain), messages)), 2e-4)
    assert (recorder.recorded, recorder.replayed) == (4, 4 + 5)


def test_the_graphed_vocoder_on_ragged_chunks(twins):
    *both, recorder = twins()
    mel, outputs = torch.randn(5, 90, 80, generator=torch.Generator().manual_seed(0)) - 4, []
    for vocoder in (parts.vocoder() for parts in both):
        states, waves = [vocoder.new_state() for _ in mel], []
        for turn, size in enumerate((17, 14, 18)):
            chunks = [row[30 * turn :][: size - index] for index, row in enumerate(mel)]
            waves += vocoder.feed(states, chunks, [turn == 2] * len(mel))
        outputs.append(torch.cat(waves))
    assert_close(*outputs, 2e-5)
    assert (recorder.recorded, recorder.replayed) == (2, 3)
