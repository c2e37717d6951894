import asyncio
import threading
import time
from itertools import islice

import numpy as np
import pytest

from speechrt import InputError, Speech, SynthesisError
from speechrt_app import load
from tests.support import SEEDED, assert_close, eventually

TEXT = "A short sentence to say."
LONG = "This sentence is said again and again, for a long time. " * 30


def is_idle(engine):
    gauges = engine._core.gauges()
    return not any(stage["requests"] for stage in gauges.values()) and not gauges["flow"]["stream_blocks"]


def test_a_seed_repeats_a_result_and_no_seed_varies(engine):
    first, again = (engine.synthesize(TEXT, seed=1, trace=True) for _ in range(2))
    assert np.array_equal(first.samples, again.samples)
    assert first.mel.shape == (80, 2 * len(first.speech_tokens))
    assert (len(first.samples), first.sample_rate) == (480 * first.mel.shape[1], 24_000)
    unseeded = [engine.synthesize(TEXT, trace=True).speech_tokens.tolist() for _ in range(2)]
    assert unseeded[0] != unseeded[1]


def test_a_stream_has_the_whole_utterances_tokens_and_length(engine):
    chunks, whole = list(engine.stream(TEXT, seed=1, trace=True)), engine.synthesize(TEXT, seed=1, trace=True)
    assert len(chunks) > 1
    assert Speech.join(chunks).speech_tokens.tolist() == whole.speech_tokens.tolist()
    assert Speech.join(chunks).seconds == whole.seconds


def test_concurrent_async_streams_equal_their_solo_results(engine):
    async def read(seed):
        async with engine.stream(TEXT, voice=("low", "high")[seed % 2], seed=seed, trace=True) as stream:
            return Speech.join([chunk async for chunk in stream])

    async def read_all():
        return await asyncio.gather(*map(read, range(4)))

    for seed, together in enumerate(asyncio.run(read_all())):
        alone = asyncio.run(read(seed))
        assert together.speech_tokens.tolist() == alone.speech_tokens.tolist()
        assert_close(together.mel, alone.mel, 2e-4)
    assert all(engine._core.gauges()[stage]["largest_batch"] > 1 for stage in ("llm", "flow", "vocoder"))


def test_live_text_sounds_before_it_ends(engine):
    with engine.stream(live=True, seed=0) as stream:
        stream.append("One sentence. And the st")
        assert next(stream).seconds > 0
        stream.append("art of another")
        stream.end()
        assert Speech.join(stream).seconds > 0
        with pytest.raises(InputError, match="no more text"):
            stream.append("late")
    eventually(lambda: is_idle(engine))


def test_live_text_at_token_level_sounds_in_mid_sentence_whatever_its_pieces(engine):
    options, text = {"voice": "low", "seed": 0, "trace": True}, "It costs $3.50. Dr. No agrees with all of that"
    with engine.stream(text, live=True, granularity="token", **options) as stream:
        stream.end()
        whole = Speech.join(stream)
    with engine.stream(live=True, granularity="token", **options) as stream:
        for piece in ("It costs $3", ".", "50. Dr"):
            stream.append(piece)
        first = next(stream)
        stream.append(". No agrees with all of that")
        stream.end()
        assert Speech.join([first, *stream]).speech_tokens.tolist() == whole.speech_tokens.tolist()
    eventually(lambda: is_idle(engine))


@pytest.mark.parametrize("speed", [0.25, 1.3, 4])
def test_speed_while_streaming(engine, speed):
    plain, changed = (Speech.join(engine.stream("Short.", seed=1, speed=factor)) for factor in (1, speed))
    assert changed.seconds == pytest.approx(plain.seconds / speed, abs=0.02)


def test_a_conversion_keeps_the_sources_tokens_and_takes_the_voice(engine, seeded_model):
    source = Speech.from_file(seeded_model.path / "voices/low.wav")
    low, high = (engine.convert(source, voice=name, trace=True) for name in ("low", "high"))
    assert low.speech_tokens.tolist() == high.speech_tokens.tolist() and low.seconds == source.seconds
    assert np.abs(low.mel - high.mel).max() > 0.1


def test_speech_longer_than_the_llms_lead_completes(engine):
    assert engine.synthesize(LONG[:450], seed=0, speed=4).seconds * 4 > 35


@pytest.mark.parametrize("ending", ["cancel", "drop"])
def test_an_abandoned_stream_frees_every_stage(engine, ending):
    stream = engine.stream(LONG, seed=0)
    next(stream)
    assert not is_idle(engine)
    if ending == "cancel":
        stream.cancel()
        assert list(stream) == []
    del stream
    eventually(lambda: is_idle(engine))


def test_sixteen_streams_behind_a_slow_vocoder_are_whole_and_ordered_while_others_leave(engine, monkeypatch):
    vocoder, options = engine._core._pipeline.stages[-1], {"voice": "low", "seed": 0, "trace": True}
    expected = list(engine.stream("Hi there.", **options))
    monkeypatch.setattr(vocoder, "max_batch", 3)
    monkeypatch.setattr(vocoder, "run", lambda batch, run=vocoder.run: time.sleep(0.02) or run(batch))
    streams = [engine.stream("Hi there.", **options) for _ in range(19)]
    for chunks_read in (0, 1, len(expected) - 1):
        with streams.pop() as stream:
            assert len(list(islice(stream, chunks_read))) == chunks_read
    for stream in streams:
        for chunk, alone in zip(stream, expected, strict=True):
            assert chunk.seconds == alone.seconds
            assert_close(chunk.mel, alone.mel, 2e-4)
    eventually(lambda: is_idle(engine))


def test_cancel_wakes_a_waiting_reader(engine):
    stream = engine.stream(live=True)
    threading.Timer(0.05, stream.cancel).start()
    assert list(stream) == []


def test_bad_input_found_by_a_stage_is_an_input_error(engine):
    with pytest.raises(InputError, match="no voice called 'nobody'"):
        engine.synthesize(TEXT, voice="nobody")


def test_closing_fails_open_streams_and_later_requests():
    engine = load(SEEDED)
    stream = engine.stream(live=True)
    engine.close()
    with pytest.raises(SynthesisError, match="closed"):
        next(stream)
    with pytest.raises(SynthesisError, match="closed"):
        engine.synthesize(TEXT)


def test_a_model_without_voices_speaks_unprompted(odd_model, tmp_path):
    with load(odd_model.path, out=tmp_path / "copy"):
        (tmp_path / "copy/voices").rename(tmp_path / "voices")
    with load(tmp_path / "copy") as engine:
        assert Speech.join(engine.stream(TEXT, seed=0)).seconds > 1
        assert engine._core.gauges()["flow"]["solved_prompt_frames"] == 0
