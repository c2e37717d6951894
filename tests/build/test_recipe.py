"""Which engines the flags ask for, on this machine and on stand-ins for others."""

import pytest

from speechrt import ModelError
from speechrt_build.recipe import choose_recipes
from tests.helpers.machines import pretend
from tests.support import needs_no_gpu

TORCH = ["torch-mixed", "torch-fp32"]
ALL = {"tensorrt_llm": "1.2.1", "tensorrt": "10.14.1", "tensorrt_rtx": "1.7.1"}


@needs_no_gpu
@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (("tensorrt",), "needs a CUDA GPU"),
        (("onnx", "mixed"), "no precision 'mixed'"),
        (("torch", "fp8"), "no precision 'fp8'"),
        (("tensorrt", "int8"), "int8 weights need TensorRT-LLM on a GPU"),
        (("tensorrt", "fp8", "sm89"), "only for the GPU that it is on"),
        (("auto", "bf16"), "no precision 'bf16'"),
        (("onnx", "auto", "sm89"), "--target is for TensorRT"),
        (("tensorrt", "auto", "sm90"), "cannot build for 'sm90'|not installed"),
        (("vllm",), "no backend 'vllm'"),
    ],
)
def test_a_named_path_that_is_unavailable_is_an_error(flags, message):
    with pytest.raises(ModelError, match=message):
        choose_recipes(*flags)


@pytest.mark.parametrize(
    ("capability", "installed", "flags", "names"),
    [
        (None, ALL, (), ["torch-fp32"]),
        (None, {}, ("auto", "mixed"), ["torch-mixed"]),
        (None, ALL, ("auto", "int8"), ["torch-int8"]),
        ((9, 0), ALL, ("auto", "int8"), ["trtllm-int8-sm90"]),
        ((9, 0), ALL, ("torch", "int8"), ["torch-int8"]),
        ((9, 0), {}, (), TORCH),
        ((9, 0), ALL, (), ["trtllm-mixed-sm90", "tensorrt-mixed-sm90", *TORCH]),
        ((9, 0), ALL, ("tensorrt",), ["trtllm-mixed-sm90", "tensorrt-mixed-sm90"]),
        ((9, 0), ALL, ("auto", "fp8"), ["trtllm-fp8-sm90"]),
        ((9, 0), ALL, ("auto", "auto", "sm89"), ["tensorrt-mixed-sm89"]),
        ((9, 0), ALL | {"tensorrt_llm": "1.3.0"}, (), ["tensorrt-mixed-sm90", *TORCH]),
        ((7, 5), ALL, (), ["tensorrt-mixed-sm75", *TORCH]),
        ((8, 9), {"tensorrt_rtx": "1.7.1"}, (), ["tensorrt-mixed-sm89", *TORCH]),
        ((8, 9), {"tensorrt_rtx": "1.7.1"}, ("auto", "fp32"), ["tensorrt-fp32-sm89", "torch-fp32"]),
        ((9, 0), {"tensorrt_rtx": "1.7.1"}, (), TORCH),
    ],
)
def test_the_fastest_path_comes_first(monkeypatch, capability, installed, flags, names):
    pretend(monkeypatch, capability, installed)
    assert [choice.name for choice in choose_recipes(*flags)] == names


@pytest.mark.parametrize(("capability", "precision", "message"), [((8, 6), "fp8", "sm89"), ((10, 0), "int8", "sm100")])
def test_quantised_weights_need_a_gpu_that_has_them(monkeypatch, capability, precision, message):
    pretend(monkeypatch, capability, ALL)
    with pytest.raises(ModelError, match=message):
        choose_recipes("auto", precision)
