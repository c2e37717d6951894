"""Tests the model repository in a real Triton, through our clients."""

import json
import shutil
import wave
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from speechrt import InputError, Speech, SynthesisError, Voice
from speechrt_app.loading import LoadOptions, deploy
from speechrt_app.serving.triton.addresses import Addresses
from speechrt_app.serving.triton.server import TritonServer
from speechrt_client import GrpcClient, HttpClient, stream_script
from tests.helpers.listening import configurations, write_list
from tests.helpers.serving import STAGES, gauges, holds_nothing, http
from tests.support import FEW_STEPS, SEEDED, assert_close, eventually

TEXT = "A sentence that is long enough for several chunks."
LONG = "This sentence is said again and again, for a long time. " * 200


@pytest.fixture
def client(server):
    return GrpcClient(server.of("grpc"))


def assert_same(actual, expected):
    assert actual.speech_tokens.tolist() == expected.speech_tokens.tolist()
    assert_close(actual.mel, expected.mel, 2e-4)
    assert_close(actual.samples, expected.samples, 2e-2)


def test_it_is_an_ensemble_of_three_batching_steps(server):
    config = json.loads(http(server, "http", "/v2/models/cosyvoice3_ensemble/config")[1])
    steps = [step["model_name"] for step in config["ensemble_scheduling"]["step"]]
    assert (config["platform"], steps) == ("ensemble", [f"cosyvoice3_{stage}" for stage in STAGES])
    assert all("dynamic_batching" in http(server, "http", f"/v2/models/{step}/config")[1] for step in steps)


@pytest.mark.parametrize("mode", [{"transcript": "Ein Summen, 嗯."}, {}, {"instruct": "Whisper <|endofprompt|>."}])
def test_streams_equal_the_in_process_engines(client, engine, seeded_model, mode):
    voice = Voice.from_file(seeded_model.path / "voices/low.wav", mode.get("transcript"))
    options = {"voice": voice, "instruct": mode.get("instruct"), "seed": 3, "temperature": 0.9, "trace": True}
    served, local = list(client.stream(TEXT, **options)), list(engine.stream(TEXT, **options))
    assert len(served) == len(local) > 2
    for chunk, expected in zip(served, local, strict=True):
        assert_same(chunk, expected)
        assert np.array_equal(chunk.samples, expected.samples)


@pytest.mark.parametrize(("client_class", "protocol"), [(GrpcClient, "grpc"), (HttpClient, "http")])
def test_whole_utterances_equal_the_in_process_engines(server, engine, client_class, protocol):
    options = {"voice": "low", "seed": 3, "speed": 1.1, "trace": True}
    assert_same(client_class(server.of(protocol)).synthesize(TEXT, **options), engine.synthesize(TEXT, **options))


def test_eight_concurrent_streams_are_batched_and_equal_their_solo_results(client, server):
    def say(seed):
        return Speech.join(client.stream(TEXT[seed:], voice=("low", "high")[seed % 2], seed=seed, trace=True))

    solo = list(map(say, range(8)))
    eventually(lambda: holds_nothing(server))
    before = gauges(server)
    with ThreadPoolExecutor(8) as threads:
        for together, alone in zip(threads.map(say, range(8)), solo, strict=True):
            assert_same(together, alone)
    eventually(lambda: holds_nothing(server))
    after = gauges(server)
    for stage in STAGES:
        assert after[stage, "rows"] - before[stage, "rows"] > after[stage, "steps"] - before[stage, "steps"], stage


def test_concurrent_unary_requests_do_not_mix_their_results(server, engine):
    def say(seed):
        return HttpClient(server.of("http")).synthesize(TEXT[:20], seed=seed, trace=True)

    with ThreadPoolExecutor(6) as threads:
        for seed, speech in enumerate(threads.map(say, range(6))):
            assert_same(speech, engine.synthesize(TEXT[:20], seed=seed, trace=True))


def test_two_clips_with_one_transcript_are_two_voices(client, engine, seeded_model):
    voices = [Voice.from_file(seeded_model.path / f"voices/{name}.wav", "The same words.") for name in ("low", "high")]
    served = [Speech.join(client.stream(TEXT, voice=voice, seed=0, trace=True)) for voice in voices]
    assert np.abs(served[0].mel[:, :50] - served[1].mel[:, :50]).max() > 0.1
    assert_same(served[1], Speech.join(engine.stream(TEXT, voice=voices[1], seed=0, trace=True)))


def test_a_stream_longer_than_the_llms_lead_completes(client):
    assert Speech.join(client.stream(LONG[:400], seed=0)).seconds > 31


def test_a_cancel_frees_all_three_stages(client, server):
    stream = client.stream(LONG, seed=0)
    next(stream)
    eventually(lambda: all(gauges(server)[stage, "requests"] for stage in STAGES))
    before = gauges(server)["llm", "rows"]
    stream.close()
    eventually(lambda: holds_nothing(server))
    assert gauges(server)["llm", "rows"] - before < 1000  # the text takes over 20,000


def test_a_unary_call_that_gives_up_frees_the_stages(server):
    with pytest.raises(SynthesisError, match="no audio came"):
        GrpcClient(server.of("grpc"), timeout=1).synthesize(LONG, seed=0)
    before = gauges(server)["llm", "rows"]
    eventually(lambda: holds_nothing(server))
    assert gauges(server)["llm", "rows"] - before < 1000


@pytest.mark.parametrize("call", ["stream", "grpc", "http"])
def test_bad_input_is_an_input_error_on_every_protocol(client, server, call):
    say = {"stream": client.stream, "grpc": client.synthesize, "http": HttpClient(server.of("http")).synthesize}[call]
    with pytest.raises(InputError, match=r"^this model has no voice called 'nobody'"):
        list(say(TEXT, voice="nobody"))


def test_an_error_after_the_first_chunk_reaches_the_client(engine, checkpoint, few_steps):
    """The checkpoint's flow overflows at one token, which this seed generates after two seconds."""
    tokens = engine.synthesize(TEXT, seed=0, trace=True).speech_tokens
    weights = torch.load(checkpoint / "flow.pt")
    weights["input_embedding.weight"][tokens[60]] = 3e38
    torch.save(weights, checkpoint / "flow.pt")
    with TritonServer(
        deploy(LoadOptions(checkpoint, backend="torch", precision="fp32", cache_gib=0.5)), Addresses.unused()
    ) as running:
        client, chunks = GrpcClient(running.addresses.of("grpc")), []
        with pytest.raises(SynthesisError, match="mel holds NaN"):
            for chunk in client.stream(f"{TEXT}\n\n{LONG}", seed=0):
                chunks.append(chunk)
        assert len(chunks) == 2 and np.isfinite(Speech.join(chunks).samples).all()
        eventually(lambda: holds_nothing(running.addresses))
        with pytest.raises(SynthesisError, match="mel holds NaN"):
            HttpClient(running.addresses.of("http")).synthesize(TEXT, seed=0)
        assert Speech.join(client.stream("Fine.", seed=1)).seconds > 0


def test_the_streaming_script_saves_audio_and_times_it(server, tmp_path, capsys, engine):
    assert stream_script.main([TEXT, "--url", server.of("grpc"), "--seed", "1", "-o", str(tmp_path / "a.wav")]) == 0
    assert "time to first audio: " in capsys.readouterr().out
    with wave.open(str(tmp_path / "a.wav")) as file:
        assert file.getnframes() == len(engine.synthesize(TEXT, seed=1).samples)


@pytest.mark.parametrize(("prefix", "protocol", "flags"), [("", "grpc", ["--stream"]), ("http://", "http", [])])
def test_say_against_a_server(speechrt, server, tmp_path, prefix, protocol, flags):
    say = ("say", TEXT, "--seed", 1, *flags)
    assert speechrt(*say, "--url", prefix + server.of(protocol), "-o", "served.wav")[0] == 0
    assert speechrt(*say, "--model", SEEDED, "--steps", FEW_STEPS, "-o", "local.wav")[0] == 0
    assert_close(*(Voice.from_file(tmp_path / name).samples for name in ("served.wav", "local.wav")), 2e-2)


def test_eval_against_a_server(speechrt, server, tmp_path, parrot):
    flags = ("--url", server.of("grpc"), "--stream", "--concurrency", 2)
    http = ("--vs", "--url", "http://" + server.of("http"), "--no-stream", "--model", "random:cosyvoice3-tiny")
    code, _, err = speechrt("eval", write_list(tmp_path / "list", TEXT, {"text": "Hi.", "voice": "x"}), *flags, *http)
    assert code == 0 and err.count("similarity is not measured") == 1
    streamed, whole = configurations(tmp_path / "eval")
    assert streamed["summary"]["seams"] > 0 == whole["summary"]["seams"]
    assert streamed["summary"]["audio_seconds"] == whole["summary"]["audio_seconds"] > 0
    assert streamed["summary"]["similarity"] is None and whole["summary"]["similarity"] > 0
    assert all("no voice called 'x'" in outcome["utterances"][1]["error"] for outcome in (streamed, whole))


def test_bench_against_a_server(speechrt, server):
    where = ("--url", server.of("grpc"), "--metrics-url", server.of("metrics"))
    report = json.loads(speechrt("bench", *where, "--seconds", 2, "--concurrency", 2, "--requests", 3, "--json")[1])
    assert (report["audio_seconds"], report["generated_frames"]) == (pytest.approx(6), 300)
    assert all(report["stage_seconds"][stage] > 0 for stage in STAGES)


def test_every_stage_in_one_process_with_other_solver_settings(engine, seeded_model, tmp_path):
    folder = shutil.copytree(seeded_model.path, tmp_path / "my 声音")  # Triton itself cannot load from such a path
    deployment = deploy(LoadOptions(folder, backend="torch", precision="fp32", cache_gib=0.5, steps=3, guidance=0.0))
    options = {"seed": 3, "trace": True}
    with deployment.engine() as local, TritonServer(deployment, Addresses.unused(), one_process=True) as running:
        addresses, client = running.addresses, GrpcClient(running.addresses.of("grpc"))
        assert http(addresses, "http", "/v2/models/cosyvoice3_flow/ready")[0] != 200
        served = client.synthesize(TEXT, **options)
        assert_same(served, local.synthesize(TEXT, **options))
        assert np.abs(served.mel - engine.synthesize(TEXT, **options).mel).max() > 0.1
        stream, seconds = client.stream(LONG, seed=0), 0
        while seconds < 35:  # past the LLM's lead, so credit gets through
            seconds += next(stream).seconds
        stream.close()
        eventually(lambda: holds_nothing(addresses))
