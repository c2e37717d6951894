import numpy as np
import pytest
import torch

from speechrt.models.context import RunOptions
from speechrt.models.cosyvoice.flow.cache import BlockTable, block_bytes
from speechrt.models.cosyvoice.flow.solver import Span, fixed_noise
from speechrt.models.cosyvoice.loader import ModelLoader
from speechrt.models.cosyvoice.precision import FP32
from speechrt.pipeline.messages import Cancel, Done, Failed, Mel, Tokens
from tests.support import CPU, assert_close, drive, flow_messages, flow_stage, made_up_voice, mel_of, run_flow

TOKENS = np.random.default_rng(1).integers(6561, size=70)


@pytest.fixture
def config(loader):
    return loader.config.flow


def uncached(loader, voice, tokens, chunked=True):
    """Returns the generated mel from one solve of all frames, with no cache."""
    tokens = torch.from_numpy(np.concatenate([voice.tensors["tokens"], tokens]))
    mel, speaker = (torch.from_numpy(voice.tensors[name]) for name in ("mel", "speaker"))
    context = loader.flow_encoder()(tokens, 0, len(tokens), mel, speaker)
    (solved,) = loader.flow_solver(0).solve([Span(BlockTable(), context, chunked, keep=False)])
    return solved[len(mel) :]


@pytest.mark.parametrize(("count", "blocks"), [(0, 0), (10, 0), (74, 2), (75, 2), (76, 2), (77, 2), (78, 3)])
def test_a_cached_prompt_serves_other_speech(loader, config, count, blocks):
    stage, voice = flow_stage(loader), made_up_voice(config, count)
    assert_close(mel_of(run_flow(stage, "a", voice, TOKENS)), uncached(loader, voice, TOKENS), 2e-4)
    first = stage.gauges()
    assert (first["prompt_blocks"], first["stream_blocks"], first["solved_prompt_frames"]) == (blocks, 0, 2 * count)

    assert_close(mel_of(run_flow(stage, "b", voice, TOKENS[::-1])), uncached(loader, voice, TOKENS[::-1]), 2e-4)
    second = stage.gauges()
    assert second["solved_prompt_frames"] - first["solved_prompt_frames"] == 2 * count - 50 * blocks
    assert second["solved_generated_frames"] == second["generated_frames"] == 4 * len(TOKENS)


@pytest.mark.parametrize(("count", "frames"), [(74, [52, 50, 38]), (75, [50, 50, 40]), (80, [40, 50, 50])])
def test_chunks_depend_on_neither_timing_nor_earlier_requests(loader, config, count, frames):
    stage, voice = flow_stage(loader), made_up_voice(config, count)
    for out in (run_flow(stage, "a", voice, TOKENS, piece=1), drive(stage, flow_messages("b", voice, TOKENS))):
        chunks = [message for message in out if isinstance(message, Mel)]
        assert [len(chunk.mel) for chunk in chunks] == frames
        assert np.concatenate([chunk.tokens for chunk in chunks]).tolist() == TOKENS.tolist()
        assert [chunk.ends_segment for chunk in chunks] == [False, False, True]
        assert isinstance(out[-1], Done)


def test_a_ragged_batch_equals_each_request_alone(loader, config):
    cases = {
        "a": (made_up_voice(config, 78), TOKENS, True),
        "same voice": (made_up_voice(config, 78), TOKENS[:33], True),
        "b": (made_up_voice(config, 31, 1), TOKENS[:60], True),
        "whole": (made_up_voice(config, 20, 2), TOKENS[:21], False),
        "one token": (made_up_voice(config, 30, 3), TOKENS[:1], False),
    }
    stage = flow_stage(loader)
    out = drive(stage, [message for name, case in cases.items() for message in flow_messages(name, *case)])
    for name, case in cases.items():
        assert_close(mel_of(out, name), uncached(loader, *case), 2e-4)
    assert stage.stats.largest_batch >= 3
    assert stage.gauges()["prompt_blocks"] == 3 + 1


@pytest.mark.parametrize("blocks", [0, 2, 4])
def test_a_full_pool_costs_time_but_changes_nothing(loader, config, blocks):
    stage, voice = flow_stage(loader, blocks * block_bytes(config, FP32)), made_up_voice(config, 78)
    out = drive(stage, flow_messages("a", voice, TOKENS) + flow_messages("b", voice, TOKENS[::-1]))
    assert_close(mel_of(out, "a"), uncached(loader, voice, TOKENS), 2e-4)
    assert_close(mel_of(out, "b"), uncached(loader, voice, TOKENS[::-1]), 2e-4)
    gauges = stage.gauges()
    assert gauges["solved_generated_frames"] > gauges["generated_frames"]
    assert gauges["stream_blocks"] == 0


def test_only_idle_prompts_are_evicted(loader, config):
    stage = flow_stage(loader, 4 * block_bytes(config, FP32))
    busy, idle, new = (made_up_voice(config, 53, seed) for seed in range(3))
    begin, *rest = flow_messages("busy", busy, TOKENS, piece=5)
    out = drive(stage, [begin, rest[0]])
    run_flow(stage, "idle", idle, TOKENS[:5])
    run_flow(stage, "new", new, TOKENS[:5])
    assert list(stage._cache._prompts) == [busy.key, new.key]
    assert_close(mel_of(out + drive(stage, rest[1:])), uncached(loader, busy, TOKENS), 2e-4)


def test_segments_are_independent_and_may_be_empty(loader, config):
    voice = made_up_voice(config, 40)
    begin, *_, done = flow_messages("a", voice, [])
    segments = [Tokens("a", tokens, True) for tokens in (TOKENS[:30], TOKENS[:0], TOKENS[30:])]
    expected = torch.cat([uncached(loader, voice, TOKENS[:30]), uncached(loader, voice, TOKENS[30:])])
    assert_close(mel_of(drive(flow_stage(loader), [begin, *segments, done])), expected, 2e-4)


def test_cancel_returns_the_blocks(loader, config):
    stage = flow_stage(loader)
    drive(stage, flow_messages("a", made_up_voice(config, 78), TOKENS)[:-2])
    assert stage.gauges()["stream_blocks"] == 2
    (failed,) = stage.receive([Cancel("a")])
    assert (failed.kind, stage.gauges()["stream_blocks"], stage.gauges()["requests"]) == ("cancelled", 0, 0)


def test_a_non_finite_request_fails_alone_and_leaves_nothing_behind(loader, config):
    stage, good, bad = flow_stage(loader), made_up_voice(config, 53), made_up_voice(config, 53, 1)
    bad.tensors["mel"][3] = np.inf
    out = drive(stage, flow_messages("bad", bad, TOKENS) + flow_messages("good", good, TOKENS))
    assert [type(message) for message in out if message.request_id == "bad"][1:] == [Failed]
    assert_close(mel_of(out, "good"), uncached(loader, good, TOKENS), 2e-4)
    assert (stage.gauges()["prompt_blocks"], stage.gauges()["stream_blocks"]) == (2, 0)


def test_an_estimator_error_returns_the_blocks(loader, config):
    def out_of_memory(*_):
        raise RuntimeError("out of memory")

    stage = flow_stage(loader)
    stage._solver.estimator = out_of_memory
    assert "out of memory" in drive(stage, flow_messages("a", made_up_voice(config, 78), TOKENS))[-1].reason
    assert stage._cache.pool.num_free == stage._cache.pool.capacity


@pytest.mark.parametrize("guidance", [0.0, 2.0])
def test_one_step_at_any_guidance_is_the_noise_plus_one_guided_velocity(seeded_model, guidance):
    solver = ModelLoader(seeded_model, CPU, options=RunOptions(steps=1, guidance=guidance)).flow_solver(0)
    solver.estimator = lambda inputs, attention: (
        inputs.context[..., :80] + 1,
        inputs.tails.new_zeros(2 if guidance else 1, 4, inputs.tails.shape[2]),
    )
    (mel,) = solver.solve([Span(BlockTable(), torch.full((4, 240), 2.0), chunked=True, keep=False)])
    assert_close(mel, fixed_noise(80)[:4] + 3 + 2 * guidance, 1e-5)


def test_without_guidance_a_span_is_one_row_and_a_block_half_the_size(seeded_model):
    unguided, barely = (
        ModelLoader(seeded_model, CPU, options=RunOptions(steps=2, guidance=guidance)) for guidance in (0, 1e-9)
    )
    voice = made_up_voice(unguided.config.flow, 40)
    assert_close(*(mel_of(run_flow(flow_stage(loader), "a", voice, TOKENS)) for loader in (unguided, barely)), 2e-5)
    assert 2 * block_bytes(unguided.config.flow, FP32) == block_bytes(barely.config.flow, FP32)


def test_the_voice_goes_no_further(loader, config):
    (begin,) = flow_stage(loader).receive(flow_messages("a", made_up_voice(config, 78), TOKENS)[:1])
    assert begin.stream and not begin.voice.nbytes
