"""What Triton's models take over from the launcher."""

import shutil
import time

import pytest

from speechrt import ModelError
from speechrt.deployment import Deployment
from speechrt.formats import checksums
from speechrt_app.loading import LoadOptions, deploy
from speechrt_app.serving.triton.addresses import Addresses
from speechrt_app.serving.triton.server import TritonServer
from tests.helpers.records import flip_bit
from tests.helpers.serving import settings_of
from tests.support import SEEDED


def test_a_model_checks_only_the_files_that_changed_after_the_launcher_did(tmp_path, monkeypatch):
    built = deploy(LoadOptions(SEEDED, backend="torch", precision="fp32"))
    folder = shutil.copytree(built.model.path, tmp_path / "model")
    time.sleep(2 * checksums._SETTLING_SECONDS)
    deployment = Deployment.open(folder / built.engines.name)
    TritonServer(deployment, Addresses()).write_models(tmp_path / "models", tmp_path / "table")
    settings = settings_of(tmp_path / "models/cosyvoice3_flow")
    monkeypatch.setattr(checksums, "known", {})
    with monkeypatch.context() as patch:
        patch.delattr(checksums, "_piece_crc")
        assert settings.deployment().model == deployment.model
    flip_bit(folder / "vocoder.safetensors")
    with pytest.raises(ModelError, match=r"vocoder\.safetensors is missing, unreadable or damaged"):
        settings.deployment()
