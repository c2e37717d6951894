import json
import re
import shlex
from dataclasses import replace

import pytest
import torch

from speechrt import ModelError
from speechrt.deployment import Deployment
from speechrt.formats.manifest import Manifest
from speechrt_app import loading
from speechrt_app.loading import LoadOptions
from speechrt_build import builder
from speechrt_build.cosyvoice import family
from speechrt_build.cosyvoice.export import onnx_networks
from speechrt_build.recipe import Recipe
from tests.support import ROOT, needs_no_gpu, scaled

pytestmark = [needs_no_gpu, pytest.mark.usefixtures("few_steps")]

TORCH, MIXED = Recipe("torch", "fp32", "torch"), Recipe("torch", "mixed", "torch")
ONNX = Recipe("onnx", "fp32", "onnxruntime")


def test_current_engines_are_skipped_and_stale_ones_are_rebuilt(quick_checkpoint):
    model = scaled(quick_checkpoint, {})
    folder = builder.build(model, TORCH)
    path, manifest = folder / "manifest.json", Manifest.find(folder)
    assert manifest.verified and manifest.weights_hash == model.weights_hash
    assert manifest.checks.keys() >= {"llm logits", "streamed mel", "whole mel", "vocoder audio"}

    written = path.stat().st_mtime_ns
    builder.build(scaled(quick_checkpoint, {}), TORCH)  # saved again, with the same weights
    assert path.stat().st_mtime_ns == written

    replace(manifest, libraries={"torch": "0.1"}).write(folder)
    assert replace(Manifest.find(builder.build(model, TORCH)), checks={}) == replace(manifest, checks={})

    tuned = scaled(quick_checkpoint, {"proj_out": 2})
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
    model = scaled(checkpoint, {})
    with pytest.raises(ModelError, match=r"onnx-fp32 failed verification: streamed mel .* starting in block 1"):
        builder.build(model, ONNX)
    assert sorted(path.name for path in model.path.iterdir() if path.is_dir()) == ["failed", "voices"]
    assert not list(model.path.rglob("manifest.json")) and not list(model.path.rglob("estimator.onnx"))


@pytest.mark.slow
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
    code, out, _ = speechrt(*command)
    assert code == 0 and "the LLM will run on PyTorch" in out
    folder = tmp_path / "out/tensorrt-mixed-sm89"
    manifest = json.loads((folder / "manifest.json").read_text())
    assert (manifest["verified"], manifest["gpu"], manifest["target"]) == (False, None, "sm89")
    assert "not yet verified on a device" in manifest["verification"]
    assert manifest["shape_limits"]["estimator_profiles"][0]["rows"] == [2, 8, 32]
    assert "tensorrt_rtx" in manifest["libraries"] and 0 < manifest["checks"]["streamed mel"]["error"] < 2e-3
    assert manifest["checks"]["vocoder audio"]["error"] > 0
    assert all((folder / name).stat().st_size > 100_000 for name in ("estimator.plan", "hift.plan"))
    assert "tensorrt-mixed-sm89 engines are current" in speechrt(*command)[1]
    with pytest.raises(ModelError, match="not yet verified on a device"):
        Deployment.open(folder)


OVERFLOW = {"transformer_blocks.1.ff.ff.0.0": 1e5}


def test_build_promotes_what_overflows_prints_the_table_and_serves_it(speechrt, quick_checkpoint):
    model = scaled(quick_checkpoint, OVERFLOW)
    code, out, _ = speechrt("build", "--model", model.path, "--backend", "torch", "--precision", "mixed")
    assert code == 0
    assert re.search(r"\| block 0 .*\| qk values ff \|.*\n\| block 1 .*e\+05 .*\| qk values +\|", out)
    assert re.search(r"\| long streamed mel .* passed", out)
    folder = model.path / "torch-mixed"
    assert "![Error by step and block](errors.png)" in (folder / "report.md").read_text()
    assert (folder / "errors.png").read_bytes().startswith(b"\x89PNG")
    with Deployment.open(folder).engine() as engine:
        assert engine.precision == "mixed" and engine.synthesize("Hi.", seed=0, normalize=False).samples.std() > 0
        assert (
            engine._core._pipeline.stages[2]._solver.estimator._blocks[0]._up(torch.ones(1, 64)).dtype == torch.float16
        )


def test_mixed_engines_from_the_earlier_audit_still_serve_and_a_build_replaces_them(quick_checkpoint, monkeypatch):
    monkeypatch.setattr("speechrt_build.cosyvoice.probes._LONG_BLOCKS", {"cpu": 5})
    model, earlier = scaled(quick_checkpoint, {}), Manifest.find(ROOT / "tests/data/format_2")
    (folder := model.path / "torch-mixed").mkdir()
    fields = json.loads((ROOT / "tests/data/format_2/manifest.json").read_bytes())
    here = {"backend": "torch", "network_revision": 1, "weights_hash": model.weights_hash, "verified": True}
    (folder / "manifest.json").write_text(json.dumps(fields | here | {"libraries": {}, "files": {}, "gpu": None}))
    with Deployment.open(folder).engine() as engine:
        assert engine.synthesize("Hi.", seed=0, normalize=False).samples.std() > 0
    assert set(Manifest.find(builder.build(model, MIXED)).fp16_sites) > {*earlier.fp16_sites, "llm.cache"}


def test_a_failed_build_names_the_block_and_auto_does_not_repeat_it(quick_checkpoint, monkeypatch, caplog):
    model, audits = scaled(quick_checkpoint, OVERFLOW), []
    monkeypatch.setattr(family, "audit", lambda probes: audits.append(1) or family.Precision.mixed(3))
    monkeypatch.setattr("speechrt_build.recipe.choose_recipes", lambda *flags: [MIXED, TORCH])
    with pytest.raises(ModelError, match=r"NaN or infinity, starting in block 1 at step 1.*--precision fp32"):
        builder.build(model, MIXED)
    assert "FAILED" in (model.path / "failed/torch-mixed/report.md").read_text()
    assert loading.deploy(LoadOptions(model.path)).manifest.precision == "fp32"
    assert len(audits) == 1 and "on an earlier run" in caplog.text

    builder.build(scaled(quick_checkpoint, {"transformer_blocks.1.ff.ff.0.0": 1e-5}), MIXED, retry=False)
    assert len(audits) == 2 and not (model.path / "failed/torch-mixed").exists()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"weights_hash": "0"}, "no engines for these weights"),
        ({"gpu": "NVIDIA L4"}, "was verified on NVIDIA L4, and would run on the CPU"),
        ({"libraries": {"onnxruntime": "0.9"}}, r"built with onnxruntime 0\.9, and this machine has 1\."),
        ({"libraries": {"tensorrt_0": "10.14"}}, "built with tensorrt_0 10.14, and this machine has none"),
        ({"network_revision": 0}, "another release"),
        ({"files": {"hift.plan": 5}}, "missing or damaged hift.plan"),
    ],
)
def test_a_server_refuses_other_engines_and_names_a_command_that_works(speechrt, stale_model, change, message):
    folder = builder.build(stale_model, TORCH)
    replace(Manifest.find(folder), **change).write(folder)
    with pytest.raises(ModelError, match=message) as refusal:
        Deployment.open(folder)
    program, *command = shlex.split(re.search("`(.*)`", str(refusal.value))[1])
    assert program == "speechrt" and speechrt(*command)[0] == 0
    assert Deployment.open(folder).manifest.verified


@pytest.fixture(scope="module")
def stale_model(quick_model, tmp_path_factory):
    return loading.converted(quick_model.path, out=tmp_path_factory.mktemp("stale") / "it's a $model")
