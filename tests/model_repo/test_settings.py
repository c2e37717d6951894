"""What Triton's models take over from the launcher."""

import shutil
import time

import pytest

from speechrt import ModelError
from speechrt.deployment import Deployment
from speechrt.formats import checksums
from speechrt_app.loading import LoadOptions, deploy
from speechrt_triton import settings
from speechrt_triton.limits import Limits
from tests.helpers.records import flip_bit
from tests.support import SEEDED


def test_a_model_checks_only_the_files_that_changed_after_the_launcher_did(tmp_path, monkeypatch):
    built = deploy(LoadOptions(SEEDED, backend="torch", precision="fp32"))
    folder = shutil.copytree(built.model.path, tmp_path / "model")
    time.sleep(2 * checksums._SETTLING_SECONDS)
    deployment = Deployment.open(folder / built.engines.name)
    environment = settings.to_environment(deployment, Limits(), tmp_path, "")
    for name, value in (environment | settings.checksums_to_environment(tmp_path)).items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(checksums, "known", {})
    with monkeypatch.context() as patch:
        patch.delattr(checksums, "_piece_crc")
        assert settings.from_environment().model == deployment.model
    flip_bit(folder / "vocoder.safetensors")
    with pytest.raises(ModelError, match=r"vocoder\.safetensors is missing, unreadable or damaged"):
        settings.from_environment()
