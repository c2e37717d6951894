"""Stored formats keep opening. tests/data/format_1 has the JSON of a version 1 folder, and its tensors' names."""

import json
from dataclasses import replace

from safetensors import safe_open

from speechrt.cosyvoice.config import Config
from speechrt.cosyvoice.parts import Parts
from speechrt.cosyvoice.precision import Precision
from speechrt.deployment import Deployment
from speechrt.manifest import Manifest
from speechrt.model_folder import ModelFolder
from tests.support import ROOT

STORED = ROOT / "tests/data/format_1"
BACKENDS = ("torch", "onnx", "tensorrt")


def test_version_1_records_open(seeded_model):
    model = ModelFolder.find(STORED)
    assert Config.from_dict(model.config) == Config.from_dict(seeded_model.config)
    assert model.files.keys() == seeded_model.files.keys()
    assert Manifest.find(STORED).weights_hash == model.weights_hash


def test_version_1_engines_are_still_current_except_for_tensorrt_plans_which_had_no_audit(seeded_model):
    manifest = replace(Manifest.find(STORED), weights_hash=seeded_model.weights_hash, libraries={})
    assert manifest.fp16_sites == []
    outdated = [Deployment(seeded_model, STORED, replace(manifest, backend=b)).outdated() for b in BACKENDS]
    assert outdated == [None, None, "was built by another release of speechrt"]


def test_a_version_2_manifest_opens_with_its_precision():
    manifest = Manifest.find(ROOT / "tests/data/format_2")
    assert Precision(frozenset(manifest.fp16_sites)) == Precision.mixed(3)


def test_a_version_3_manifest_opens_with_its_int8_products(parts):
    sites, names = Manifest.find(ROOT / "tests/data/format_3").int8_sites, []
    named = Parts(parts.model, parts.device)
    named.product = lambda name, weight, bias: names.append(name)
    named.llm(), named.estimator()
    assert sites == sorted(names) and Manifest.find(ROOT / "tests/data/format_2").int8_sites == []


def test_version_1_tensors_are_the_ones_that_the_networks_load(seeded_model):
    for file, shapes in json.loads((STORED / "tensors.json").read_text()).items():
        with safe_open(seeded_model.path / file, "pt") as stored:
            names = stored.keys()
            assert {name: stored.get_slice(name).get_shape() for name in names} == shapes
