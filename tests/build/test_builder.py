import json
from dataclasses import replace

import pytest
import torch

from speechrt import ModelError
from speechrt.deployment import Deployment
from speechrt.manifest import Manifest
from speechrt_app.loading import converted
from speechrt_build import builder, recipe
from speechrt_build.cosyvoice import onnx_networks
from speechrt_build.recipe import Recipe, choose_recipes

TORCH, ONNX = Recipe("torch", "fp32", "torch"), Recipe("onnx", "fp32", "onnxruntime")
needs_no_gpu = pytest.mark.skipif(torch.cuda.is_available(), reason="this is about machines without a GPU")


def scale(checkpoint, name, factor):
    tensors = torch.load(checkpoint / "flow.pt")
    tensors[f"decoder.estimator.{name}.weight"] *= factor
    torch.save(tensors, checkpoint / "flow.pt")
    return converted(checkpoint, False, checkpoint.parent / "out")


def test_current_engines_are_skipped_and_stale_ones_are_rebuilt(checkpoint):
    model = scale(checkpoint, "proj_out", 1)
    folder = builder.build(model, TORCH)
    path, manifest = folder / "manifest.json", Manifest.find(folder)
    assert manifest.verified and manifest.weights_hash == model.weights_hash
    assert list(manifest.checks) == ["llm logits", "streamed mel", "whole mel", "vocoder audio"]

    written = path.stat().st_mtime_ns
    builder.build(scale(checkpoint, "proj_out", 1), TORCH)  # saved again, with the same weights
    assert path.stat().st_mtime_ns == written

    for stale in ({"libraries": {"torch": "0.1"}}, {"network_revision": 0}, {"files": {"gone.onnx": 1}}):
        replace(manifest, **stale).write(folder)
        assert replace(Manifest.find(builder.build(model, TORCH)), checks={}) == replace(manifest, checks={})

    tuned = scale(checkpoint, "proj_out", 2)
    with pytest.raises(ModelError, match=r"no engines for these weights.*speechrt build"):
        Deployment.open(folder)
    assert Manifest.find(builder.build(tuned, TORCH)).weights_hash == tuned.weights_hash != model.weights_hash


def test_an_engine_that_differs_from_the_weights_fails_the_build(checkpoint, monkeypatch):
    real = onnx_networks.export_onnx

    def export_wrongly(network, inputs, outputs, path):
        if path.name == "estimator.onnx":
            network.estimator.project.weight.data = network.estimator.project.weight * 1.1
        real(network, inputs, outputs, path)

    monkeypatch.setattr(onnx_networks, "export_onnx", export_wrongly)
    model = scale(checkpoint, "proj_out", 1)
    with pytest.raises(ModelError, match="onnx-fp32 failed verification: streamed mel"):
        builder.build(model, ONNX)
    assert [path.name for path in model.path.iterdir() if path.is_dir()] == ["voices"]


@needs_no_gpu
def test_a_plan_for_another_machine_is_real_and_says_that_it_is_unverified(speechrt, tmp_path):
    pytest.importorskip("tensorrt_rtx")
    command = (
        "build",
        "--model",
        "random:cosyvoice3-tiny",
        "--out",
        "out",
        "--backend",
        "tensorrt",
        "--target",
        "sm89",
    )
    assert speechrt(*command)[0] == 0
    folder = tmp_path / "out/tensorrt-mixed-sm89"
    manifest = json.loads((folder / "manifest.json").read_text())
    assert (manifest["verified"], manifest["gpu"], manifest["target"]) == (False, None, "sm89")
    assert "not yet verified on a device" in manifest["verification"]
    assert manifest["shape_limits"]["estimator_profiles"][0]["rows"] == [2, 8, 32]
    assert "tensorrt_rtx" in manifest["libraries"] and 0 < manifest["checks"]["streamed mel"]["error"] < 2e-3
    assert (folder / "estimator.plan").stat().st_size > 100_000
    assert "tensorrt-mixed-sm89 engines are current" in speechrt(*command)[1]
    with pytest.raises(ModelError, match="not yet verified on a device"):
        Deployment.open(folder)


@needs_no_gpu
def test_fp16_overflow_fails_the_build_even_without_a_gpu(checkpoint):
    pytest.importorskip("tensorrt_rtx")
    model = scale(checkpoint, "transformer_blocks.0.ff.ff.0.0", 1e5)
    with pytest.raises(ModelError, match=r"failed verification.*--precision fp32"):
        builder.build(model, choose_recipes("tensorrt", "mixed", "sm89")[0])


@needs_no_gpu
@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (("tensorrt",), "needs a CUDA GPU"),
        (("auto", "mixed"), "no precision 'mixed'"),
        (("onnx", "int8"), "no precision 'int8'"),
        (("onnx", "auto", "sm89"), "--target is for TensorRT"),
        (("tensorrt", "auto", "sm90"), "cannot build for 'sm90'|not installed"),
        (("vllm",), "no backend 'vllm'"),
    ],
)
def test_a_named_path_that_is_unavailable_is_an_error(flags, message):
    with pytest.raises(ModelError, match=message):
        choose_recipes(*flags)


@pytest.mark.parametrize(
    ("capability", "precision", "names"),
    [
        ((8, 9), "auto", ["tensorrt-mixed-sm89", "torch-fp32"]),
        ((8, 9), "mixed", ["tensorrt-mixed-sm89"]),
        ((9, 0), "auto", ["torch-fp32"]),
    ],
)
def test_auto_on_a_stand_in_gpu_with_tensorrt_rtx_alone(monkeypatch, capability, precision, names):
    pytest.importorskip("tensorrt_rtx")
    monkeypatch.setattr(recipe, "LIBRARIES", ["tensorrt_rtx"])
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "a GPU")
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    assert [choice.name for choice in choose_recipes("auto", precision)] == names
