"""Needs a GPU. With torch alone, it needs no audio, text or Triton library."""

from dataclasses import replace

import pytest
import torch

from speechrt import Speech
from speechrt.cosyvoice.bench_request import bench_request
from speechrt.cosyvoice.stages import parts_of
from speechrt.deployment import Deployment
from speechrt_app import load
from speechrt_app.loading import converted
from speechrt_build.builder import build
from speechrt_build.cosyvoice import verification
from speechrt_build.cosyvoice.probes import Probes
from tests.gpu.paths import PATHS, recipe_for
from tests.support import CPU, assert_close, scaled

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA GPU")


@pytest.fixture(scope="module", params=[*PATHS, "trtllm-int8", "trtllm-fp8"])
def deployment(request, quick_model):
    return Deployment.open(build(quick_model, recipe_for(request.param)), 1 << 30)


def test_the_gpu_computes_what_the_cpu_does(deployment):
    parts, probes = parts_of(deployment), Probes(deployment.model, CPU, True)
    assert (parts.llm_engine is not None) == deployment.engines.name.startswith("trtllm")
    on_gpu = [replace(probe, context=probe.context.cuda()) for probe in probes.flow]
    _, checks = verification.verify_flow(parts, on_gpu)
    checks.append(verification.check_llm(parts, probes, deployment.manifest.checks["llm logits"]["limit"]))
    checks.append(verification.check_vocoder(parts, probes))
    assert [check.fault for check in checks if check.fault] == []


def test_concurrent_streams_equal_their_solo_results(deployment):
    requests = [replace(bench_request(deployment.model, 2 + seed / 4, 3, seed), trace=True) for seed in range(8)]
    with deployment.engine() as engine:
        solo = [Speech.join(engine._submit(request)) for request in requests]
        assert Speech.join(engine._submit(requests[0])).speech_tokens.tolist() == solo[0].speech_tokens.tolist()
        for stream, alone in zip([engine._submit(request) for request in requests], solo, strict=True):
            together = Speech.join(stream)
            assert together.seconds == alone.seconds
            if deployment.llm_engine is None:  # in BF16, the size of a batch can tip a near tie
                assert together.speech_tokens.tolist() == alone.speech_tokens.tolist()
                assert_close(together.mel, alone.mel, 2e-4 if engine.precision == "fp32" else 2e-2)
        assert engine._gauges()["flow"]["largest_batch"] > 1


def test_graphs_record_and_give_the_eager_result(deployment, caplog):
    if deployment.llm_engine is not None:
        pytest.skip("nothing of this path runs in PyTorch's graphs")
    request, results = replace(bench_request(deployment.model, 4, 3, 0), trace=True), []
    for eager in (False, True):
        with replace(deployment, eager=eager).engine(warm=True) as engine:
            results.append(Speech.join(engine._submit(request)))
    assert "without CUDA graphs" not in caplog.text and "copies its history" not in caplog.text
    assert results[0].speech_tokens.tolist() == results[1].speech_tokens.tolist()
    assert_close(results[0].mel, results[1].mel, 2e-4 if engine.precision == "fp32" else 2e-2)


def test_a_cancelled_stream_frees_the_llm_and_the_next_one_runs(deployment):
    with deployment.engine() as engine:
        with engine._submit(bench_request(deployment.model, 50, 1, 0)) as stream:
            next(iter(stream))
        assert Speech.join(engine._submit(bench_request(deployment.model, 1, 1, 1))).seconds == pytest.approx(1)
        assert engine._gauges()["llm"]["requests"] == 0


@pytest.mark.parametrize("path", [path for path in PATHS if "mixed" in path])
def test_a_checkpoint_that_overflows_fp16_builds_and_verifies(quick_checkpoint, path):
    factors = {"1.attn.to_q": 600, "1.attn.to_k": 600, "2.ff.ff.0.0": 1e5}
    model = scaled(quick_checkpoint, {f"transformer_blocks.{name}": factor for name, factor in factors.items()})
    manifest = Deployment.open(build(model, recipe_for(path))).manifest
    assert manifest.verified and not {"blocks.1.qk", "blocks.2.ff"} & set(manifest.fp16_sites)


def test_a_draft_runs_from_graphs_and_changes_no_greedy_token(caplog):
    request, results = replace(bench_request(converted("mini", False, None), 2, 1, 0), temperature=0, trace=True), []
    for draft in (None, "mini"):
        with load("mini", backend="torch", precision="fp32", draft=draft) as engine:
            results.append(Speech.join(engine._submit(request)))
    assert results[0].speech_tokens.tolist() == results[1].speech_tokens.tolist()
    assert "without CUDA graphs" not in caplog.text
