"""VoxCPM2 and VibeVoice behind the same commands."""

import json
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import openai
import pytest

from speechrt import Speech, Voice
from speechrt_app import load
from speechrt_client import GrpcClient, HttpClient
from tests.helpers.makers import clip, write_preset
from tests.helpers.serving import gauges, http, serve_command
from tests.support import LATENT, VIBE, VOX, assert_close, eventually, slow


@pytest.mark.parametrize("name", [VIBE, slow(VOX)])
def test_served_through_triton_and_the_gateway(name, preset, speechrt):
    family = name.removeprefix("random:").removesuffix("-tiny")
    voice_options = (
        {"voice": Voice(clip(), 24_000, "A hum."), "mode": "continuation"} if name == VOX else {"voice": preset}
    )
    asked = [{"seed": seed, "normalize": False} | (voice_options if seed % 2 else {}) for seed in range(8)]
    flags = "--model", name, "--backend", "torch", "--min-pace", "0", *["--one-process"] * (name == VOX)
    with load(name, backend="torch") as engine:
        expected = [engine.synthesize("Hello you.", **options) for options in asked]
    with serve_command([sys.executable, "-m", "speechrt_app"], *flags) as (addresses, process):
        assert http(addresses, "http", f"/v2/models/{family}_offline/ready")[0] == 200
        grpc, gateway = GrpcClient(addresses.of("grpc")), process.stdout.readline().rpartition("//")[2].strip()
        with ThreadPoolExecutor(8) as threads:
            served = list(threads.map(lambda options: list(grpc.stream("Hello you.", **options)), asked))
        for chunks, solo in zip(served, expected, strict=True):
            assert_close(Speech.join(chunks).samples, solo.samples, 1e-4)
            assert chunks[0].sample_rate == solo.sample_rate and chunks[0].seconds < 0.2
        assert_close(
            HttpClient(addresses.of("http")).synthesize("Hello you.", **asked[1]).samples, expected[1].samples, 1e-4
        )

        fast = Speech.join(grpc.stream("Hello you.", speed=4, **asked[0]))
        assert len(fast.samples) == len(expected[0].samples) / 4

        with openai.OpenAI(base_url=f"http://{gateway}/v1", api_key="none") as client:
            say = {"model": family, "voice": preset, "input": "Hello you.", "response_format": "pcm"}
            clip_or_style = {"instructions": "Slowly."} if name == VIBE else {}
            with pytest.raises(openai.BadRequestError, match=r"takes no instruction|imported for another model"):
                client.audio.speech.create(**say, **clip_or_style)
            speechrt("voices", "remove", preset)
            pcm = client.audio.speech.create(**say | {"voice": "alloy"}, extra_body=asked[0]).content
        assert len(np.frombuffer(pcm, "<i2")) == round(24_000 * expected[0].seconds)
        code, out, _ = speechrt("bench", "--url", addresses.of("grpc"), "--seconds", "0.8", "--json")
        assert code == 0 and json.loads(out)["audio_seconds"] == pytest.approx(0.8)
        eventually(lambda: not any(value for (_, gauge), value in gauges(addresses).items() if gauge == "requests"))


@pytest.mark.parametrize("name", LATENT)
def test_bench(speechrt, name):
    code, out, _ = speechrt("bench", "--model", name, "--seconds", "1.6", "--concurrency", "2", "--json")
    report = json.loads(out)
    assert code == 0 and report["audio_seconds"] == pytest.approx(3.2) and report["floor_seconds"] > 0
    assert report["stage_seconds"].keys() == {"frontend", "generator", "decoder"}


def test_an_imported_preset_in_say_and_batch(speechrt, store, tmp_path):
    assert speechrt("voices", "import", write_preset(tmp_path / "en-Zoë.pt"), "--model", VIBE)[0] == 0
    flags = "--model", VIBE, "--voice", "en-Zoë", "--seed", "3"
    (tmp_path / "rows.jsonl").write_text('{"id": "a", "text": "Good day."}')
    assert speechrt("batch", "rows.jsonl", "--out", "out", "--format", "wav", *flags)[0] == 0
    assert speechrt("say", "Good day.", "-o", "a.wav", "--trace", "a.safetensors", *flags)[0] == 0
    assert_close(*(Speech.from_file(tmp_path / file).samples for file in ("a.wav", "out/a.wav")), 1e-4)
