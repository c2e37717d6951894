"""Builds and streams on the GPU, or on the pretend device. It needs no audio or text library, and no Triton server."""

from dataclasses import replace

import pytest

from speechrt import Speech
from speechrt.deployment import Deployment
from speechrt.models.context import RunOptions
from speechrt.models.cosyvoice.bench import bench_request
from speechrt.models.cosyvoice.loader import model_loader
from speechrt_app import load
from speechrt_app.loading import converted
from speechrt_build.builder import build
from speechrt_build.cosyvoice import verification
from speechrt_build.cosyvoice.probes import Probes
from speechrt_convert.cosyvoice.seeded import write_checkpoint
from tests import pretend_cuda
from tests.gpu.paths import LLM_ENGINE_PATHS, PATHS, recipe_for
from tests.support import CPU, QUICK, SEEDED_V2, assert_close, scaled

pytestmark = pytest.mark.usefixtures("gpu")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("on gpu")
    write_checkpoint(folder / "checkpoint", QUICK)
    return folder


@pytest.fixture(params=PATHS + LLM_ENGINE_PATHS)
def deployment(request, gpu, folder):
    """The first test of each path builds it."""
    model = converted(folder / "checkpoint", out=folder / "model")
    return Deployment.open(build(model, recipe_for(request.param)), RunOptions(cache_bytes=1 << 30))


def is_exact(deployment):
    """In 16 bits, a real GPU rounds by the size of the batch, which can tip a near tie between tokens."""
    return deployment.manifest.precision == "fp32" or deployment.manifest.gpu == pretend_cuda.NAME


def test_verification_has_run_the_graphs_and_covers_all_that_is_fp16(deployment):
    manifest = deployment.manifest
    if manifest.backend == "onnx":
        pytest.skip("ONNX Runtime cannot be captured")
    for name in ("mel", "vocoder audio", *([] if deployment.llm_engine else ["llm logits"])):
        error = manifest.checks[f"{name} from graphs"]["error"]
        assert error < 2e-5 if manifest.precision == "fp32" else error > 2e-5
    expected = {"vocoder.2.block_0", *([] if deployment.llm_engine else ["llm.0.qkv", "llm.cache"])}
    expected |= {"paged"} if "tensorrt" in manifest.libraries else set()
    assert manifest.precision == "fp32" or expected < set(manifest.fp16_sites)


def test_the_gpu_computes_what_the_cpu_does(deployment):
    loader, probes = model_loader(deployment), Probes(deployment.model, CPU, True)
    assert (loader.llm_engine is not None) == deployment.engines.name.startswith("trtllm")
    on_gpu = [replace(probe, context=probe.context.cuda()) for probe in probes.flow]
    _, checks = verification.verify_flow(loader, on_gpu)
    checks.append(verification.check_llm(loader, probes, deployment.manifest.checks["llm logits"]["limit"]))
    checks.append(verification.check_vocoder(loader, probes))
    assert [check.fault for check in checks if check.fault] == []


def test_concurrent_streams_equal_their_solo_results(deployment):
    requests = [replace(bench_request(deployment.model, 1 + seed / 4, 1, seed), trace=True) for seed in range(4)]
    with deployment.engine() as engine:
        solo = [Speech.join(engine._core.submit(request)) for request in requests]
        assert Speech.join(engine._core.submit(requests[0])).speech_tokens.tolist() == solo[0].speech_tokens.tolist()
        for stream, alone in zip([engine._core.submit(request) for request in requests], solo, strict=True):
            together = Speech.join(stream)
            assert together.seconds == alone.seconds
            if is_exact(deployment):
                assert together.speech_tokens.tolist() == alone.speech_tokens.tolist()
                assert_close(together.mel, alone.mel, 2e-4 if engine.precision == "fp32" else 2e-2)
        assert engine._core.gauges()["flow"]["largest_batch"] > 1


def test_graphs_give_the_eager_result_and_a_warm_engine_captures_none(deployment, gpu):
    if deployment.llm_engine is not None:
        pytest.skip("the executor has no eager twin that would draw the same tokens")
    request, results = replace(bench_request(deployment.model, 1.2, 1, 0), trace=True), []
    # The eager LLM is FP32, so it would draw other tokens than one in FP16.
    sites = [site for site in deployment.manifest.fp16_sites if not site.startswith("llm")]
    deployment = replace(deployment, manifest=replace(deployment.manifest, fp16_sites=sites))
    for eager in (False, True):
        with replace(deployment, options=replace(deployment.options, eager=eager)).engine(warm=not eager) as engine:
            captured = gpu.captured
            results.append(Speech.join(engine._core.submit(request)))
            assert gpu.captured == captured
    assert results[0].speech_tokens.tolist() == results[1].speech_tokens.tolist()
    assert_close(results[0].mel, results[1].mel, 2e-4 if engine.precision == "fp32" else 2e-2)


def test_a_cancelled_stream_frees_the_llm_and_the_next_one_runs(deployment):
    with deployment.engine() as engine:
        with engine._core.submit(bench_request(deployment.model, 50, 1, 0)) as stream:
            next(iter(stream))
        assert Speech.join(engine._core.submit(bench_request(deployment.model, 1, 1, 1))).seconds == pytest.approx(1)
        assert engine._core.gauges()["llm"]["requests"] == 0


@pytest.mark.parametrize("path", [path for path in PATHS if "mixed" in path])
def test_a_checkpoint_that_overflows_fp16_builds_and_verifies(quick_checkpoint, path):
    factors = {"1.attn.to_q": 600, "1.attn.to_k": 600, "2.ff.ff.0.0": 1e5}
    model = scaled(quick_checkpoint, {f"transformer_blocks.{name}": factor for name, factor in factors.items()})
    manifest = Deployment.open(build(model, recipe_for(path))).manifest
    assert manifest.verified and not {"blocks.1.qk", "blocks.2.ff"} & set(manifest.fp16_sites)
    assert manifest.gpu != pretend_cuda.NAME or "blocks.1.split" in manifest.fp16_sites


def test_cosyvoice2_builds_verifies_and_streams(tmp_path):
    deployment = Deployment.open(build(converted(SEEDED_V2, out=tmp_path / "out"), recipe_for("torch-mixed")))
    assert sum(name.endswith("from graphs") for name in deployment.manifest.checks) == 3
    with deployment.engine() as engine:
        assert Speech.join(engine._core.submit(bench_request(deployment.model, 2.4, 1, 0))).seconds == pytest.approx(
            2.4
        )


@pytest.mark.parametrize("path", PATHS[:1])
def test_a_draft_runs_from_graphs_and_changes_no_greedy_token(tmp_path, path):
    model, results = converted("mini", out=tmp_path / "out"), []
    request = replace(bench_request(model, 2, 1, 0), temperature=0, trace=True)
    for draft in (None, "mini"):
        with load(model.path, backend="torch", precision="fp32", draft=draft) as engine:
            results.append(Speech.join(engine._core.submit(request)))
    assert results[0].speech_tokens.tolist() == results[1].speech_tokens.tolist()
