"""A GPU that PyTorch cannot use is never passed over in silence. A folder stands in for the driver's device files."""

from unittest.mock import Mock

import pytest
import torch

from speechrt import ModelError
from speechrt.backends import devices
from speechrt.backends.devices import REQUIRE_GPU, device_for, why_no_gpu
from tests.support import CPU, SEEDED, needs_no_gpu

pytestmark = needs_no_gpu


@pytest.fixture(autouse=True)
def warn(monkeypatch, tmp_path):
    monkeypatch.setattr(devices, "_DEVICE_FOLDER", tmp_path)
    monkeypatch.setattr(devices.log, "warning", Mock())
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    devices._report_unusable_gpu.cache_clear()
    return devices.log.warning


@pytest.mark.parametrize(
    ("device_file", "environment", "warnings"),
    [
        ("nvidia3", {}, 1),
        ("nvidia3", {REQUIRE_GPU: "0"}, 1),
        ("nvidia3", {"CUDA_VISIBLE_DEVICES": ""}, 0),
        ("nvidiactl", {}, 0),
    ],
)
def test_a_gpu_that_is_not_hidden_gets_one_warning(warn, monkeypatch, tmp_path, device_file, environment, warnings):
    (tmp_path / device_file).touch()
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    assert device_for("torch") == device_for("onnx") == CPU
    assert warn.call_count == warnings


def test_a_required_gpu_is_an_error_every_time(monkeypatch):
    monkeypatch.setenv(REQUIRE_GPU, "1")
    for backend, precision in (("torch", "fp32"), ("torch", "fp32"), ("torch", "int8"), ("onnx", "fp32")):
        with pytest.raises(ModelError, match="was given a GPU that PyTorch cannot use"):
            device_for(backend, precision)


@pytest.mark.parametrize("command", ["build", "say Hello. -o hello.wav --precision int8"])
def test_a_container_that_cannot_use_its_gpu_neither_builds_nor_loads(speechrt, monkeypatch, tmp_path, command):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv(REQUIRE_GPU, "1")
    code, _, error = speechrt(*command.split(), "--model", SEEDED)
    assert code == 2 and f"set {REQUIRE_GPU}=0 to run on the CPU" in error


@pytest.mark.parametrize(
    ("cuda", "reason"),
    [
        (None, "is a CPU build"),
        ("12.8", "needs CUDA 12.8 and a driver from 535, and reports: the driver is too old"),
        ("13.0", "needs CUDA 13.0 and a driver from 580, and reports: the driver is too old"),
    ],
)
def test_the_reason_names_the_driver_that_this_pytorch_needs(monkeypatch, cuda, reason):
    monkeypatch.setattr(torch.version, "cuda", cuda)
    monkeypatch.setattr(torch, "ones", Mock(side_effect=RuntimeError("the driver is too old")))
    assert why_no_gpu().endswith(reason)
