"""Stored formats keep opening. tests/data/format_1 has the JSON of a version 1 folder, and its tensors' names."""

import hashlib
import json
import shutil
from dataclasses import replace

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import save_file

from speechrt.deployment import Deployment
from speechrt.formats.manifest import Manifest
from speechrt.formats.model_folder import ModelFolder
from speechrt.llm.speculation.draft import Draft, DraftConfig
from speechrt.models.cosyvoice.config import Config
from speechrt.models.cosyvoice.loader import ModelLoader
from speechrt.models.cosyvoice.precision import Precision
from speechrt.models.latent.weights import WEIGHTS_FILE
from speechrt_app.loading import converted
from speechrt_convert import exporting
from tests.support import CPU, LATENT, ROOT

STORED = ROOT / "tests/data/format_1"
BACKENDS = ("torch", "onnx", "tensorrt")


def test_version_1_records_open(seeded_model):
    model = ModelFolder.find(STORED)
    assert Config.from_dict(model.config) == Config.from_dict(seeded_model.config)
    assert model.files.keys() == seeded_model.files.keys()
    assert model.source == seeded_model.source  # or it would be converted again
    assert model.origin is None
    assert Manifest.find(STORED).weights_hash == model.weights_hash


def test_version_1_engines_are_still_current_except_for_tensorrt_plans_which_had_no_audit(seeded_model):
    manifest = replace(Manifest.find(STORED), weights_hash=seeded_model.weights_hash, libraries={})
    assert manifest.fp16_sites == []
    outdated = [Deployment(seeded_model, STORED, replace(manifest, backend=b)).outdated() for b in BACKENDS]
    assert outdated == [None, None, "was built by another release of speechrt"]


def test_a_version_2_manifest_opens_with_its_precision():
    manifest = Manifest.find(ROOT / "tests/data/format_2")
    assert Precision(frozenset(manifest.fp16_sites)) == Precision.mixed(3)


def test_a_version_3_manifest_opens_with_its_int8_sites(loader):
    sites, names = Manifest.find(ROOT / "tests/data/format_3").int8_sites, []
    named = ModelLoader(loader.model, loader.device)
    named.make_linear = lambda name, weight, bias: names.append(name)
    named.llm(), named.estimator()
    assert sites == sorted(names) and Manifest.find(ROOT / "tests/data/format_2").int8_sites == []


def test_a_version_4_manifest_opens_with_its_llm_and_vocoder_sites():
    manifest = Manifest.find(ROOT / "tests/data/format_4")
    precision = Precision(frozenset(manifest.fp16_sites))
    assert all(map(precision.has_fp16, ("llm", "estimator", "vocoder"))) and manifest.audit_revision == 2
    earlier = Manifest.find(ROOT / "tests/data/format_2")
    assert earlier.audit_revision == 1 and not Precision(frozenset(earlier.fp16_sites)).has_fp16("llm")


def test_records_with_checksums_open_and_still_match_their_files():
    folder = ROOT / "tests/data/checksums_1"
    model, manifest = ModelFolder.open(folder), Manifest.find(folder)
    assert model.checksums == manifest.checksums == {"draft.safetensors": "ec74b23f"}
    assert DraftConfig.find(folder).checksums == model.checksums
    assert exporting._is_current(folder, model)


def test_version_1_tensors_are_the_ones_that_the_networks_load(seeded_model):
    for file, shapes in json.loads((STORED / "tensors.json").read_text()).items():
        with safe_open(seeded_model.path / file, "pt") as stored:
            names = stored.keys()
            assert {name: stored.get_slice(name).get_shape() for name in names} == shapes


def test_a_version_1_draft_opens(tmp_path):
    shutil.copy(ROOT / "tests/data/draft_1/draft.json", tmp_path)
    shapes = json.loads((ROOT / "tests/data/draft_1/shapes.json").read_text())
    save_file({name: torch.zeros(shape) for name, shape in shapes.items()}, tmp_path / "draft.safetensors")
    assert Draft.load(tmp_path, CPU).config.proposals == 7


@pytest.mark.parametrize("name", LATENT)
def test_the_other_families_are_still_written_as_in_version_1(name):
    """If this has to change, folders that were written so need a migration."""
    model, stored = converted(name), json.loads((STORED / "latent.json").read_text())[name]
    shapes = sorted((key, *tensor.shape) for key, tensor in model.tensors(WEIGHTS_FILE, "").items())
    assert {"config": model.config, "tensors": hashlib.sha256(repr(shapes).encode()).hexdigest()} == stored
