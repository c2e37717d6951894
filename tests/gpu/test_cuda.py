"""Needs a GPU. With torch alone, it needs no audio, text or Triton library."""

import importlib.util
from dataclasses import replace

import pytest
import torch

from speechrt import Speech
from speechrt.cosyvoice.bench_request import bench_request
from speechrt.cosyvoice.parts import Parts
from speechrt.cosyvoice.stages import parts_of
from speechrt_app.loading import deploy
from speechrt_build.cosyvoice.probes import check_flow, check_llm, check_vocoder
from tests.support import CPU, SEEDED, assert_close

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA GPU")


@pytest.fixture(scope="module", params=["torch", "onnx", "tensorrt"])
def deployment(request):
    if request.param == "tensorrt" and not any(map(importlib.util.find_spec, ("tensorrt", "tensorrt_rtx"))):
        pytest.skip("TensorRT is not installed")
    deployed = deploy(SEEDED, request.param, "auto", False, None, 1)
    if deployed.device.type != "cuda":
        pytest.skip("ONNX Runtime has no CUDA provider")
    return deployed


@pytest.mark.parametrize("probe", [check_llm, check_vocoder, check_flow])
def test_the_gpu_computes_what_the_cpu_does(deployment, probe):
    for check in probe(parts_of(deployment), Parts(deployment.model, CPU)):
        assert check.error <= check.limit, check


def test_concurrent_streams_equal_their_solo_results(deployment):
    requests = [replace(bench_request(deployment.model, 2 + seed / 4, 3, seed), trace=True) for seed in range(8)]
    with deployment.engine() as engine:
        solo = [Speech.join(engine._submit(request)) for request in requests]
        for stream, alone in zip([engine._submit(request) for request in requests], solo, strict=True):
            together = Speech.join(stream)
            assert together.speech_tokens.tolist() == alone.speech_tokens.tolist()
            assert_close(together.mel, alone.mel, 2e-4 if engine.precision == "fp32" else 2e-2)
        assert engine._gauges()["flow"]["largest_batch"] > 1
