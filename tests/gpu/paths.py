import pytest

from speechrt import ModelError
from speechrt_build.recipe import choose_recipes

PATHS = ["torch-fp32", "torch-mixed", "onnx-fp32", "tensorrt-fp32", "tensorrt-mixed", "trtllm-mixed"]


def recipe_for(path):
    kind, precision = path.split("-")
    try:
        recipes = choose_recipes("tensorrt" if kind == "trtllm" else kind, precision)
    except ModelError as error:
        pytest.skip(str(error))
    return next((r for r in recipes if r.name.startswith(path) and r.gpu), None) or pytest.skip(
        f"no {path} on this GPU"
    )
