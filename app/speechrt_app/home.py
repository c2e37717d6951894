"""Chooses the folder that holds a model and its engines when no `--out` is given.

`SPEECHRT_HOME`, if it is set, is the only home. Otherwise the homes are `engines/` in the checkout and
`~/.cache/speechrt`, so `make` and the `speechrt` command find each other's builds from any directory.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from speechrt.errors import ModelError
from speechrt.formats.model_folder import ModelFolder
from speechrt_convert.conversion import convert
from speechrt_convert.sources import Source

if TYPE_CHECKING:
    from speechrt_build.recipe import Recipe

_ROOT = Path(__file__).resolve().parents[2]
#: The source tree that this code runs from, or None if it was installed from a wheel.
CHECKOUT = _ROOT if (_ROOT / "runtime/speechrt").is_dir() and (_ROOT / "pyproject.toml").is_file() else None

#: Adds what else a command needs to a model's folder, such as a draft. It writes nothing if that is already there.
Extras = Callable[[ModelFolder], object]


def convert_at_home(source: Source, recipes: Sequence[Recipe] = (), extras: Extras | None = None) -> ModelFolder:
    """Returns the converted model from the home in which it leaves the least to build.

    The first choice is the copy with current engines for the earliest of `recipes`, then a copy that can be built
    in, then a new folder in the first writable home. A read-only copy is chosen only if it lacks nothing.
    """
    if source.kind == "converted":
        return convert(source, Path(source.location))
    folders = [home / source.name for home in _homes()]
    if len(folders) == 1:
        return convert(source, folders[0])

    from speechrt_build.builder import build, reusable_manifest

    copies = [copy for folder in folders if os.access(folder, os.R_OK) and (copy := ModelFolder.find(folder))]
    wanted: list[Recipe | None] = [*recipes] or [None]  # None accepts a copy without engines
    for recipe in wanted:
        for copy in copies:
            if recipe and not reusable_manifest(copy, recipe, copy.path / recipe.name):
                continue
            if _is_writable(copy.path):
                model = convert(source, copy.path)
                # If the checkpoint has changed, the other copy may be the one with engines for the new weights.
                if recipe is None or model.weights_hash == copy.weights_hash:
                    return model
            else:
                with suppress(ModelError):  # each step raises it if it has anything to write
                    model = convert(source, copy.path)
                    if recipe:
                        build(model, recipe)
                    if extras:
                        extras(model)
                    return model
    writable = filter(_is_writable, [*(copy.path for copy in copies), *folders])
    return convert(source, next(writable, folders[-1]))


def models_at_home() -> list[ModelFolder]:
    """Returns the converted models in every home."""
    models = []
    for folder in sorted(folder for home in _homes() for folder in home.glob("*/")):
        with suppress(ModelError, OSError):  # the folder is unreadable, or is from a later release
            models.append(ModelFolder.open(folder))
    return models


def _homes() -> list[Path]:
    if chosen := os.environ.get("SPEECHRT_HOME"):
        return [Path(chosen).expanduser()]
    cache = Path("~/.cache/speechrt").expanduser()
    return [CHECKOUT / "engines", cache] if CHECKOUT else [cache]


def _is_writable(folder: Path) -> bool:
    """Returns whether the folder can be written to, or created if it does not exist."""
    nearest = next(path for path in (folder, *folder.parents) if os.access(path, os.F_OK))
    return os.access(nearest, os.W_OK)
