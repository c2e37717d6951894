"""INT8 on a CPU. These linear layers are too small to gain from it, so the tests decide what counts as faster."""

from types import SimpleNamespace

import pytest
import torch

from speechrt import ModelError
from speechrt.deployment import Deployment
from speechrt.layers.linear import has_x86_kernels
from speechrt.layers.linear_int8 import Int8Linear
from speechrt.models.cosyvoice.precision import FP32
from speechrt_app.loading import converted
from speechrt_build import linear_trials
from speechrt_build.builder import build
from speechrt_build.cosyvoice import family
from speechrt_build.cosyvoice.audit.int8_choice import choose_int8
from speechrt_build.cosyvoice.probes import Probes
from speechrt_build.linear_trials import faster_sites
from speechrt_build.recipe import choose_recipes
from tests.support import CPU, scaled

pytestmark = pytest.mark.skipif(not has_x86_kernels(), reason="needs an x86 processor with AVX2")

ESTIMATOR = {f"estimator.{layer}.{name}" for layer in range(3) for name in ("qkv", "out", "up", "down")}
LLM = {f"llm.{layer}.{name}" for layer in range(2) for name in ("qkv", "out", "up", "down")} | {"llm.2.head"}


@pytest.fixture(autouse=True)
def all_are_faster(monkeypatch):
    monkeypatch.setattr(linear_trials, "faster_sites", list)
    monkeypatch.setattr(family, "Probes", lambda model, device, with_long: Probes(model, device, False))


def test_a_build_verifies_and_serves_its_int8_linear_layers(quick_checkpoint):
    (recipe,) = choose_recipes("torch", "int8")
    deployment = Deployment.open(build(converted(quick_checkpoint), recipe))
    errors = {name: check["error"] for name, check in deployment.manifest.checks.items()}
    assert set(deployment.manifest.int8_sites) == ESTIMATOR | LLM
    assert errors["streamed mel"] > 1e-4 and errors["llm logits"] > 1e-3
    assert "qkv out up down" in (deployment.engines / "report.md").read_text()
    with deployment.engine() as engine:
        assert engine.precision == "int8" and engine.synthesize("Hi.", seed=0, normalize=False).samples.std() > 0
        assert isinstance(engine._core._pipeline.stages[2]._solver.estimator._blocks[2]._down, Int8Linear)


def test_sharp_attention_and_a_linear_layer_that_outliers_ruin_stay_in_fp32(quick_checkpoint):
    # One hidden channel dwarfs the others, and the next layer ignores it.
    tensors = torch.load(quick_checkpoint / "flow.pt")
    tensors["decoder.estimator.transformer_blocks.1.ff.ff.0.0.bias"][0] = 1e4
    tensors["decoder.estimator.transformer_blocks.1.ff.ff.2.weight"][:, 0] = 0
    torch.save(tensors, quick_checkpoint / "flow.pt")
    model = scaled(quick_checkpoint, {"transformer_blocks.2.attn.to_q": 30})
    sites = choose_int8(Probes(model, CPU, False)).int8_sites
    assert ESTIMATOR - sites == {"estimator.1.down", "estimator.2.qkv"} and sites >= LLM


def test_with_nothing_faster_it_says_that_all_is_fp32(quick_model, monkeypatch, caplog):
    monkeypatch.setattr(linear_trials, "faster_sites", lambda trials: [])
    assert choose_int8(Probes(quick_model, CPU, False)) == FP32 and "all FP32" in caplog.text


def test_a_wrong_int8_kernel_fails_the_build(quick_checkpoint, monkeypatch):
    monkeypatch.setattr(family, "choose_int8", lambda probes: family.Precision(int8_sites=frozenset(ESTIMATOR)))
    monkeypatch.setattr(Int8Linear, "__call__", lambda self, x, right=Int8Linear.__call__: 1.3 * right(self, x))
    with pytest.raises(ModelError, match=r"failed verification.*--precision fp32"):
        build(converted(quick_checkpoint), *choose_recipes("torch", "int8"))


def test_speed_is_decided_by_shape_and_one_slow_call_decides_nothing():
    speedups = {"a": ("wide", [1.5, 0.1]), "b": ("wide", [1.4, 1.6]), "c": ("narrow", [0.9, 9.0, 0.8])}
    trials = {name: SimpleNamespace(shape=shape, speedups=calls) for name, (shape, calls) in speedups.items()}
    assert faster_sites(trials) == ["a", "b"]
