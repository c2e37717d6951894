"""Stored formats keep opening. tests/data/format_1 has the JSON of a version 1 folder, and its tensors' names."""

import json

from safetensors import safe_open

from speechrt.cosyvoice.config import Config
from speechrt.manifest import Manifest
from speechrt.model_folder import ModelFolder
from tests.support import ROOT

STORED = ROOT / "tests/data/format_1"


def test_version_1_records_open(seeded_model):
    model = ModelFolder.find(STORED)
    assert Config.from_dict(model.config) == Config.from_dict(seeded_model.config)
    assert model.files.keys() == seeded_model.files.keys()
    assert Manifest.find(STORED).weights_hash == model.weights_hash


def test_version_1_tensors_are_the_ones_that_the_networks_load(seeded_model):
    for file, shapes in json.loads((STORED / "tensors.json").read_text()).items():
        with safe_open(seeded_model.path / file, "pt") as stored:
            names = stored.keys()
            assert {name: stored.get_slice(name).get_shape() for name in names} == shapes
