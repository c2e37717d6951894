"""The audit, INT8 and the plans of VoxCPM2 and VibeVoice."""

import onnx
import pytest
from safetensors.torch import load_file, save_file

from speechrt import ModelError
from speechrt.backends.onnx_runner import OnnxRunner
from speechrt.deployment import Deployment
from speechrt.formats.manifest import Manifest
from speechrt.layers import linear
from speechrt_app.loading import converted
from speechrt_build import linear_trials
from speechrt_build.builder import build
from speechrt_build.latent import engine_build
from speechrt_build.recipe import choose_recipes
from speechrt_convert.vibevoice.seeded import write_named
from tests.support import VIBE, VOX, needs_no_gpu, slow


@pytest.fixture
def overflowing(tmp_path):
    """A model whose head has a second feed-forward that is unchanged in FP32, but passes 65,504 between its layers."""
    write_named(VIBE, tmp_path)
    tensors = {name: tensor.clone() for name, tensor in load_file(tmp_path / "model.safetensors").items()}
    tensors["model.prediction_head.layers.1.ffn.up_proj.weight"] *= 2**16
    tensors["model.prediction_head.layers.1.ffn.down_proj.weight"] /= 2**16
    save_file(tensors, tmp_path / "model.safetensors")
    return converted(tmp_path)


def test_the_audit_keeps_in_fp32_just_what_would_overflow(overflowing):
    deployment = Deployment.open(build(overflowing, *choose_recipes("torch", "mixed")))
    head = {site for site in deployment.manifest.fp16_sites if site.startswith("head.")}
    assert head == {"head.noisy", "head.modulation", "head.out", "head.0.up", "head.0.down"}
    assert all(1e-5 < check["error"] < 5e-3 for check in deployment.manifest.checks.values())
    with deployment.engine() as engine:
        assert engine.synthesize("Hi.", normalize=False).samples.std() > 0.01


def test_without_the_audit_the_build_fails_and_names_the_network(overflowing, monkeypatch):
    monkeypatch.setattr(engine_build, "closest_share", lambda trials, *_: list(trials))
    with pytest.raises(ModelError, match=r"head latents holds NaN.*--precision fp32"):
        build(overflowing, *choose_recipes("torch", "mixed"))


def test_an_engine_that_loses_its_conv_state_fails_the_build(tmp_path, monkeypatch):
    def run(self, inputs, outputs, right=OnnxRunner.run):
        right(self, inputs | {name: 0 * inputs[name] for name in inputs.keys() & {"tails"}}, outputs)

    monkeypatch.setattr(OnnxRunner, "run", run)
    with pytest.raises(ModelError, match="decoder audio is"):
        build(converted(VIBE, out=tmp_path / "out"), *choose_recipes("onnx"))


@pytest.mark.skipif(not linear.has_x86_kernels(), reason="needs an x86 processor with AVX2")
@pytest.mark.parametrize("has_bf16", [False, True])
def test_int8_is_used_where_it_is_faster_and_bf16_only_where_the_processor_has_it(tmp_path, monkeypatch, has_bf16):
    if has_bf16 and not linear.has_bf16_kernels():
        pytest.skip("needs a processor with BF16")

    def faster(trials):  # INT8 is tried first, on all of a network's linear layers.
        is_first = any(site.endswith("0.up") for site in trials)
        return [site for site in trials if site.endswith("0.up" if is_first else "0.down")]

    monkeypatch.setattr(linear_trials, "faster_sites", faster)
    monkeypatch.setattr(engine_build, "has_bf16_kernels", lambda: has_bf16)
    manifest = Manifest.find(build(converted(VIBE, out=tmp_path / "out"), *choose_recipes("torch", "int8")))
    assert {"head.0.up", "llm_speech.0.up"} < set(manifest.int8_sites) and "head.1.up" not in manifest.int8_sites
    assert ("head.0.down" in manifest.bf16_sites) == bool(manifest.bf16_sites) == has_bf16
    assert manifest.checks["head latents"]["error"] > 1e-4


@needs_no_gpu
@pytest.mark.parametrize("name", [VIBE, slow(VOX)])
def test_real_plans_build_from_audited_networks(name, tmp_path, monkeypatch):
    pytest.importorskip("tensorrt_rtx")
    casts, right = [], engine_build.compiling.build_plan

    def build_plan(latent_model, network, path, *rest):
        nodes = [node for node in onnx.load(path).graph.node if node.op_type == "Cast"]
        casts.append(sum(node.attribute[0].i == onnx.TensorProto.FLOAT16 for node in nodes))
        right(latent_model, network, path, *rest)

    monkeypatch.setattr(engine_build.compiling, "build_plan", build_plan)
    manifest = Manifest.find(build(converted(name, out=tmp_path / "out"), *choose_recipes(target="sm89")))
    assert manifest.files.keys() == {"head.plan", "decoder.plan"} and not manifest.verified
    assert casts == [sum(site.startswith(prefix) for site in manifest.fp16_sites) for prefix in ("head", "decoder")]
    assert min(casts) > 5
