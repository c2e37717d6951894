"""The parts of CosyVoice2 that the reference vectors do not cover."""

import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from speechrt import Speech
from speechrt.models.context import RunOptions
from speechrt.models.cosyvoice.frontend.interleave import Interleaver
from speechrt.models.cosyvoice.frontend.prompt import Prompt
from speechrt.models.cosyvoice.loader import ModelLoader
from speechrt_app import load
from speechrt_app.loading import converted
from speechrt_client import GrpcClient, HttpClient
from tests.helpers.audio import tone
from tests.helpers.serving import gauges, http, serve_command
from tests.support import CPU, SEEDED_V2, assert_close, eventually, flow_stage, made_up_voice, mel_of, run_flow


@pytest.fixture(scope="module")
def loader():
    return ModelLoader(converted(SEEDED_V2), CPU, options=RunOptions(steps=2))


@pytest.fixture(scope="module")
def engine():
    with load(SEEDED_V2, backend="torch", steps=2) as loaded:
        yield loaded


def test_each_token_is_encoded_once_and_a_full_pool_changes_nothing(loader):
    voice, stage, encoded = made_up_voice(loader.config.flow, 60), flow_stage(loader), []
    expected = mel_of(run_flow(flow_stage(loader, 0), "a", voice, range(90)))
    stage._encoder.token_layers[0].register_forward_hook(lambda _, inputs, __: encoded.append(len(inputs[0])))
    for name in ("new", "cached"):
        assert_close(mel_of(run_flow(stage, name, voice, range(90))), expected, 2e-4)
    assert sum(encoded) == 150 + 100
    three_blocks = flow_stage(loader, 3 * 2 * 2 * 50 * 64 * 3 * 2 * 4)
    assert three_blocks._cache.pool.capacity == 3
    assert_close(mel_of(run_flow(three_blocks, "a", voice, range(90))), expected, 2e-4)


@pytest.mark.parametrize("cuts", [[1], [3, 0], [5, 5, 5, 5, 5], [16, 0], [15, 1, 7, 1, 30], [0]])
def test_the_vocoder_returns_every_sample_however_small_its_pieces(loader, cuts):
    vocoder = loader.vocoder()
    state, last = vocoder.new_state(), len(cuts) - 1
    waves = [vocoder.feed([state], [torch.full((n, 80), -4.0)], [i == last])[0] for i, n in enumerate(cuts)]
    assert sum(map(len, waves)) == 480 * sum(cuts)


def test_live_text_has_no_system_prompt_to_read_first(loader):
    llm = loader.config.llm
    (turn,) = Interleaver(Prompt([], [], []), llm).add([1, 2, 3, 4, 5])
    assert turn.ids == [llm.start_id, *(llm.speech_vocab + token for token in range(1, 6))]


def test_live_text_speed_and_conversion(engine):
    with engine.stream(live=True, granularity="token", seed=0, speed=2, trace=True) as stream:
        stream.append("A few words come in. ")
        stream.end()
        speech = Speech.join(stream)
    assert len(speech.samples) == 480 * len(speech.speech_tokens) > 0
    assert engine.convert(Speech(tone(150, 2), 24_000), voice="low").seconds == pytest.approx(2)


def test_it_is_served_under_its_familys_names_with_a_draft(engine):
    flags = "--model", SEEDED_V2, "--backend", "torch", "--steps", "2", "--draft", "random:dspark", "--min-pace", "0"
    options = [{"voice": voice, "temperature": 0} for voice in ("low", "high")]
    with serve_command([sys.executable, "-m", "speechrt_app"], *flags) as (addresses, _):
        assert all(http(addresses, "http", f"/v2/models/cosyvoice2{end}/ready")[0] == 200 for end in ("", "_offline"))
        with ThreadPoolExecutor(2) as threads:
            client = GrpcClient(addresses.of("grpc"))
            streams = threads.map(lambda request: list(client.stream("Hi.", **request)), options)
            for request, served in zip(options, streams, strict=True):
                assert_close(Speech.join(served).samples, Speech.join(engine.stream("Hi.", **request)).samples, 1e-3)
        whole = HttpClient(addresses.of("http")).synthesize("Hi.", **options[0])
        assert np.abs(whole.samples - engine.synthesize("Hi.", **options[0]).samples).max() < 1e-3
        eventually(lambda: gauges(addresses)["llm", "acceptance_length"] >= 1)
