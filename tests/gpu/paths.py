import pytest
import torch

from speechrt import ModelError
from speechrt_build.recipe import choose_recipes

#: The pretend device runs only PyTorch, and leaves FP32 to `make test-slow`.
PATHS = [pytest.param("torch-fp32", marks=pytest.mark.slow), "torch-mixed"]
LLM_ENGINE_PATHS = []
if torch.cuda.is_available():
    PATHS = ["torch-fp32", "torch-mixed", "onnx-fp32", "tensorrt-fp32", "tensorrt-mixed", "trtllm-mixed"]
    LLM_ENGINE_PATHS = ["trtllm-int8", "trtllm-fp8"]


def recipe_for(path):
    kind, precision = path.split("-")
    try:
        recipes = choose_recipes("tensorrt" if kind == "trtllm" else kind, precision)
    except ModelError as error:
        pytest.skip(str(error))
    return next((r for r in recipes if r.name.startswith(path) and r.gpu), None) or pytest.skip(
        f"no {path} on this GPU"
    )
