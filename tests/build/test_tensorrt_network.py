"""The real TensorRT-RTX network, evaluated layer by layer on the CPU."""

import pytest
import torch

from speechrt.models.cosyvoice.loader import ModelLoader
from speechrt.models.cosyvoice.precision import FP32, Precision
from speechrt_app.loading import converted
from speechrt_build.cosyvoice.audit.estimator import with_fused_attention
from speechrt_build.cosyvoice.export.plans import estimator_network, estimator_profiles
from speechrt_build.cosyvoice.probes import Probes
from speechrt_build.cosyvoice.verification import compare_flow
from speechrt_build.tensorrt.evaluator import NetworkEvaluator
from speechrt_build.tensorrt.network import TensorRTNetwork
from tests.helpers.reference_flow import call_estimator, evaluated, reference_voice
from tests.support import CPU, SEEDED, SEEDED_V2, assert_close, flow_stage, mel_of, relative_error, run_flow

trt = pytest.importorskip("tensorrt_rtx")

MIXED = Precision.mixed(8)


@pytest.mark.parametrize("precision", [FP32, MIXED, with_fused_attention(MIXED, 8)], ids=["fp32", "mixed", "fused"])
@pytest.mark.parametrize(("chunked", "name"), [(False, "out_full"), (True, "out_streaming")])
def test_estimator_vectors(reference_model, vectors, precision, chunked, name):
    velocity = call_estimator(evaluated(reference_model, precision), vectors, chunked)
    if precision == FP32:
        assert_close(velocity, vectors[f"estimator.{name}"], 1e-4)
    else:
        # The lower bound shows that FP16 rounding is really evaluated.
        assert 1e-5 < relative_error(velocity, vectors[f"estimator.{name}"]) < 2e-3


@pytest.mark.parametrize(("stream", "name"), [(False, "offline"), (True, "chunk_masked")])
def test_ten_steps_on_the_cache(reference_model, vectors, stream, name):
    stage = flow_stage(evaluated(reference_model, FP32))
    mel = mel_of(run_flow(stage, "a", reference_voice(vectors), vectors["flow.tokens"][0], stream=stream))
    assert_close(mel.T, vectors[f"flow.{name}.mel"][0], 2e-4)


def test_other_sizes_in_a_ragged_batch(odd_model):
    results = compare_flow(evaluated(odd_model, FP32), Probes(odd_model, CPU, with_long=False).flow)
    assert max(result.mel_error for result in results) < 1e-5


@pytest.mark.parametrize("name", [SEEDED, SEEDED_V2])
def test_a_plan_with_fused_and_promoted_blocks_builds(name, tmp_path):
    loader = ModelLoader(seeded_model := converted(name), CPU)
    precision = with_fused_attention(Precision.mixed(2).promoted(["blocks.0.qk"]), 2)
    network = estimator_network(seeded_model, "tensorrt_rtx", precision)
    network.build(tmp_path / "plan", estimator_profiles(loader.config.flow, precision), "sm89")
    assert (tmp_path / "plan").stat().st_size > 100_000


def test_mixed_has_fp16_projections_and_fp32_scores_softmax_and_norms(seeded_model):
    definition = estimator_network(seeded_model, "tensorrt_rtx", Precision.mixed(2))
    layers = [definition.network.get_layer(index) for index in range(definition.network.num_layers)]
    types = {
        kind: [layer.get_output(0).dtype for layer in layers if layer.type.name == kind]
        for kind in ("MATRIX_MULTIPLY", "SOFTMAX", "NORMALIZATION")
    }
    half, full = trt.float16, trt.float32
    # v, q, k, Q·K and weights·V for the past and for the new frames, out, up, down
    assert types["MATRIX_MULTIPLY"] == [full, *[half, half, half, full, full, half, half, half, half, half] * 2, full]
    assert (types["SOFTMAX"], types["NORMALIZATION"]) == ([full] * 2, [full] * 5)


def test_the_evaluator_overflows_as_fp16_does_and_checks_its_inputs():
    ops = TensorRTNetwork("tensorrt_rtx", {})
    x = ops.input("x", torch.float32, ("rows", 1))
    half = ops.cast(x, torch.float16)
    ops.output("y", ops.cast(ops.mul(half, half), torch.float32))
    evaluator, y = NetworkEvaluator(ops), torch.empty(2, 1)
    evaluator.run({"x": torch.tensor([[3.0], [300.0]])}, {"y": y})
    assert y.tolist() == [[9], [torch.inf]]
    with pytest.raises(ValueError, match="declared"):
        evaluator.run({"x": torch.ones(2, 2)}, {"y": y})
