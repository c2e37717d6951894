import re
import sys

import pytest
import torch

from speechrt import ModelError
from speechrt_app import checkup, doctor
from speechrt_build.recipe import Recipe
from tests.helpers.machines import pretend
from tests.support import needs_no_gpu


@needs_no_gpu
def test_it_describes_this_machine(speechrt):
    code, out, _ = speechrt("doctor")
    assert code == 0 and re.search(rf"PyTorch +{re.escape(torch.__version__)}\n", out)
    assert "auto takes torch-fp32: everything on PyTorch, on the CPU." in out and "To go faster:" in out


@pytest.mark.parametrize(
    ("installed", "path", "advice"),
    [
        ({}, "torch-mixed: everything on PyTorch, on a GPU", ["pip install 'tensorrt", "make -B setup"]),
        ({"tensorrt": "11.4"}, "on TensorRT, and the LLM on PyTorch", ["TensorRT-LLM is not installed"]),
        ({"tensorrt": "11.4", "tensorrt_llm": "1.3.0"}, "tensorrt-mixed-sm90", ["1.3.0 is installed"]),
        ({"tensorrt": "10.14", "tensorrt_llm": "1.2.1"}, "trtllm-mixed-sm90", ["That is the fastest path."]),
    ],
)
def test_it_advises_on_a_stand_in_gpu(monkeypatch, installed, path, advice):
    pretend(monkeypatch, (9, 0), installed)
    text = doctor.diagnose()
    assert "a GPU, sm90, 24 GiB" in text and path in text and all(step in text for step in advice)


@pytest.mark.parametrize(("cuda", "package"), [("12.8", "tensorrt-cu12"), ("13.0", "tensorrt")])
def test_it_names_the_tensorrt_for_the_cuda_of_pytorch(monkeypatch, cuda, package):
    pretend(monkeypatch, (9, 0), {})
    monkeypatch.setattr(torch.version, "cuda", cuda)
    assert f"pip install '{package}>=10.14,<12'" in doctor.diagnose()


@pytest.mark.parametrize(("provider", "state"), [("CUDA", "by onnxruntime-gpu"), ("CPU", "on the CPU")])
def test_it_says_where_voices_are_encoded(monkeypatch, provider, state):
    pretend(monkeypatch, (9, 0), {})
    monkeypatch.setattr("onnxruntime.get_available_providers", lambda: [f"{provider}ExecutionProvider"])
    assert f"New voices are encoded {state}." in doctor.diagnose()


def test_it_still_reports_on_a_gpu_without_onnx_runtime(monkeypatch):
    pretend(monkeypatch, (9, 0), {})
    monkeypatch.setitem(sys.modules, "speechrt.backends.onnx_runner", None)
    assert "ONNX Runtime does not import" in doctor.diagnose()


def test_it_says_how_to_turn_mps_on_until_it_is(monkeypatch, tmp_path):
    pretend(monkeypatch, (9, 0), {})
    monkeypatch.setenv("CUDA_MPS_PIPE_DIRECTORY", str(tmp_path))
    assert "run `nvidia-cuda-mps-control -d`" in doctor.diagnose()
    (tmp_path / "control").touch()
    assert "MPS has been started" in doctor.diagnose()


def test_it_says_why_tensorrt_llm_does_not_import(trtllm_double, monkeypatch, tmp_path):
    (tmp_path / "tensorrt_llm.py").write_text("raise OSError('libmpi.so.40: no such file')")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    assert "1.2.1, but it does not import (OSError: libmpi.so.40: no such file)" in doctor.diagnose()


@needs_no_gpu
def test_check_reports_every_path_and_fails_if_one_does(speechrt, quick_model, monkeypatch):
    def build(model, recipe, real=checkup.build):
        if recipe.name != "torch-fp32":
            raise ModelError("it broke")
        return real(model, recipe)

    assert [recipe.name for recipe in checkup._recipes()] == ["torch-fp32", "torch-int8", "onnx-fp32"]
    monkeypatch.setattr(checkup, "build", build)
    monkeypatch.setattr(checkup, "_SECONDS", 0.4)
    code, out, error = speechrt("doctor", "--check", "--model", quick_model.path)
    assert re.search(r"\| torch-fp32 \| passed \| \d\.\de-0\d .* \d+ ms +\| \d+\.\d", out)
    assert "| onnx-fp32  | FAILED" in out and "onnx-fp32: it broke" in out
    assert code == 1 and "onnx-fp32 failed" in error


def test_check_passes_over_a_path_that_the_family_lacks(speechrt, monkeypatch):
    monkeypatch.setattr(checkup, "_recipes", lambda: [Recipe("tensorrt", "fp8", "tensorrt_llm", "a GPU", "sm90")])
    code, out, _ = speechrt("doctor", "--check", "--model", "random:vibevoice-tiny")
    assert code == 0 and "| trtllm-fp8-sm90 | not offered" in out


def test_a_model_without_check_is_refused(speechrt):
    assert speechrt("doctor", "--model", "x")[0] == 2
