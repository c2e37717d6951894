"""A flow cache that is too small for all its streams, on a fake clock."""

import random
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from speechrt.models.context import RunOptions
from speechrt.models.cosyvoice.flow.admission import STALL_SECONDS
from speechrt.models.cosyvoice.flow.cache import block_bytes
from speechrt.models.cosyvoice.loader import ModelLoader
from speechrt.models.cosyvoice.precision import FP32
from speechrt.pipeline.messages import Begin, Cancel, Done, Mel, Tokens
from tests.support import CPU, assert_close, drive, flow_stage, made_up_voice, mel_of


@pytest.fixture(scope="module")
def loader(odd_model):
    """A block is 10 tokens, which here last a second. A segment's first chunk is two blocks."""
    return ModelLoader(odd_model, CPU, options=RunOptions(steps=1))


def stage_of(loader, blocks):
    stage, clock = flow_stage(loader, blocks * block_bytes(loader.config.flow, FP32)), SimpleNamespace(now=0.0)
    stage.clock = lambda: clock.now
    return stage, clock


def stream(loader, name, *lengths, prompt=0):
    """Returns a stream's `Begin`, then its tokens ten at a time as the LLM sends them, and then its `Done`."""
    messages = [Begin(name, made_up_voice(loader.config.flow, prompt), stream=True, token_seconds=0.1)]
    for length in lengths:
        for first in range(0, length, 10):
            left = max(0, length - first - 10)
            messages.append(Tokens(name, np.arange(first, length - left), not left, most_left=left))
    return [*messages, Done(name)]


def chunk_order(out):
    """Returns the stream's name for each chunk of mel, in the order in which they were sent."""
    return "".join(message.request_id for message in out if isinstance(message, Mel))


def recomputed_frames(stage):
    return stage.gauges()["solved_generated_frames"] - stage.gauges()["generated_frames"]


def test_new_streams_wait_in_order_for_the_blocks_that_a_playing_one_may_still_need(loader):
    (stage, _), playing = stage_of(loader, 6), stream(loader, "a", 50)
    assert chunk_order(drive(stage, playing[:4])) == "a" and stage.gauges()["free_blocks"] == 4
    # Stream c would fit, but it must not starve b, which came first.
    assert chunk_order(drive(stage, stream(loader, "b", 50) + stream(loader, "c", 30))) == ""
    assert stage.gauges()["waiting_for_cache"] == 2
    assert chunk_order(drive(stage, playing[4:])).startswith("aaabc") and not recomputed_frames(stage)
    assert stage.gauges()["requests"] == stage.gauges()["stream_blocks"] == 0


@pytest.mark.parametrize("relief", ["ends early", "is cancelled"])
def test_a_reservation_is_given_back_when_its_stream(loader, relief):
    stage, _ = stage_of(loader, 6)
    assert chunk_order(drive(stage, stream(loader, "a", 70)[:4] + stream(loader, "b", 30))) == "a"
    message = Tokens("a", np.arange(3), True) if relief == "ends early" else Cancel("a")
    assert chunk_order(drive(stage, [message])).count("b") == 2


def test_streams_of_one_voice_reserve_its_prompt_once(loader):
    stage, _ = stage_of(loader, 4 + 3 * 2)
    drive(stage, [message for name in "abc" for message in stream(loader, name, 27, prompt=43)[:2]])
    assert stage.gauges()["waiting_for_cache"] == 0 and stage.gauges()["prompt_blocks"] == 4


def test_a_stream_that_could_never_fit_runs_at_once_and_takes_no_reserved_block(loader):
    (stage, _), playing = stage_of(loader, 6), stream(loader, "a", 50)
    drive(stage, playing[:4])
    out = drive(stage, (long := stream(loader, "b", 100))[:-3])
    assert stage.gauges()["stream_blocks"] == 2 + 2 and (by_long := recomputed_frames(stage))
    assert chunk_order(drive(stage, playing[4:])) == "aaa" and recomputed_frames(stage) == by_long
    assert_close(mel_of(out + drive(stage, long[-3:])), mel_of(drive(stage_of(loader, 20)[0], long)), 2e-4)


def test_a_playing_streams_next_segment_goes_before_new_streams_and_does_not_run_dry(loader):
    (stage, clock), other = stage_of(loader, 8), stream(loader, "a", 50)
    drive(stage, other[:4])
    assert chunk_order(drive(stage, stream(loader, "b", 40, 70))) == "bbb"
    assert chunk_order(drive(stage, stream(loader, "c", 20))) == ""
    clock.now = 2.5  # the listener has 1.5 s buffered
    assert chunk_order(stage.expire() + drive(stage, [])).startswith("b" * 6) and not recomputed_frames(stage)


def test_nobody_waits_for_ever_for_a_stream_that_has_paused(loader):
    stage, clock = stage_of(loader, 6)
    assert chunk_order(drive(stage, stream(loader, "a", 70)[:4] + stream(loader, "b", 30))) == "a"
    clock.now = STALL_SECONDS + 1
    assert chunk_order(stage.expire() + drive(stage, [])) == "bb"


@pytest.mark.parametrize("seed", range(4))
def test_streams_in_any_interleaving_all_finish_with_each_frame_solved_once(loader, seed):
    (stage, _), draw, out = stage_of(loader, 10), random.Random(seed), []
    pending = [stream(loader, str(n), draw.randint(1, 60), prompt=draw.choice((0, 14, 25, 33))) for n in range(10)]
    # The LLM's bound is seldom the true length.
    pending = [
        [replace(m, most_left=m.most_left + 9) if getattr(m, "most_left", 0) else m for m in ms] for ms in pending
    ]
    while pending := [messages for messages in pending if messages]:
        out += stage.receive([draw.choice(pending).pop(0)]) + (stage.step() if draw.random() < 0.5 else [])
    assert sum(isinstance(message, Done) for message in out + drive(stage, [])) == 10
    assert not recomputed_frames(stage) and not stage.gauges()["stream_blocks"]
