"""Builds, verifies and streams on every path that this machine has."""

from __future__ import annotations

import contextlib
import logging

from speechrt.deployment import Deployment
from speechrt.errors import ModelError, SpeechError
from speechrt.formats.model_folder import ModelFolder
from speechrt_app.bench import Workload, measure
from speechrt_app.home import convert_at_home
from speechrt_build.builder import build
from speechrt_build.choice import choose
from speechrt_build.recipe import QUANTISED, NotOffered, Recipe, choose_recipes
from speechrt_build.report import table
from speechrt_convert.sources import Source

log = logging.getLogger(__name__)

_SECONDS = 4
_STREAMS = 8


def check_every_path(model: ModelFolder, source: Source | None = None) -> tuple[str, list[str]]:
    """Returns the report, and the names of the paths that failed.

    Given the model's `source`, each path uses whichever copy of the model already has its engines.
    """
    rows = [["path", "result", "diffusion error", "LLM error", "first audio", f"real time x, {_STREAMS} streams"]]
    faults = {}
    for recipe in _recipes():
        try:
            copy = convert_at_home(source, [recipe]) if source else model
            rows.append([recipe.name, "passed", *_check(copy, recipe)])
        except NotOffered:
            rows.append([recipe.name, "not offered", *[""] * 4])
        except SpeechError as error:
            rows.append([recipe.name, "FAILED", *[""] * 4])
            faults[recipe.name] = str(error)
    return "\n".join([table(rows), *(f"{name}: {fault}" for name, fault in faults.items())]), list(faults)


def time_auto(source: Source) -> ModelFolder:
    """Times the candidates of `auto`, if it has several, and returns the copy of the model that stores their times."""
    recipes = choose_recipes()
    model = convert_at_home(source, recipes)
    with contextlib.suppress(ModelError):  # `check_every_path` reports the paths that fail
        choose(model, recipes)
    return model


def _recipes() -> list[Recipe]:
    recipes = choose_recipes()
    others = [("torch", "int8"), ("onnx", "auto"), *(("tensorrt", precision) for precision in ("fp32", *QUANTISED))]
    for backend, precision in others:
        with contextlib.suppress(ModelError):  # this machine lacks the path
            recipes += choose_recipes(backend, precision)[:1]
    return [recipe for recipe in recipes if recipe.gpu == recipes[0].gpu]


def _check(model: ModelFolder, recipe: Recipe) -> list[str]:
    deployment = Deployment.open(build(model, recipe))
    errors = {name: check["error"] for name, check in deployment.manifest.checks.items()}
    log.info("streaming on %s", recipe.name)
    alone = measure(deployment, Workload(seconds=_SECONDS))
    together = measure(deployment, Workload(seconds=_SECONDS, concurrency=_STREAMS))
    return [
        f"{max(error for name, error in errors.items() if name.endswith(('mel', 'latents'))):.1e}",
        f"{max(error for name, error in errors.items() if name.startswith('llm')):.1e}",
        f"{alone['first_audio_ms']:.0f} ms",
        f"{together['times_real_time']:.1f}",
    ]
