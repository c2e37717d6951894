"""The record of a failed build, so that `auto` does not spend minutes on it again at every start."""

from __future__ import annotations

import shutil
import traceback
from contextlib import suppress
from typing import Any

from speechrt.backends.libraries import library_version
from speechrt.errors import InputError, ModelError, SpeechError, first_line, is_out_of_memory
from speechrt.formats.model_folder import ModelFolder
from speechrt.formats.records import read_record, write_record
from speechrt.models.spec import model_family
from speechrt_build.recipe import QUANTISED, Recipe

_FORMAT = "speechrt-failure"
_FORMAT_VERSION = 1
_TRACEBACK_FILE = "traceback.txt"


class FailureRecord:
    """The stored reason why a recipe failed. It applies only to the same weights, networks, GPU and libraries."""

    def __init__(self, model: ModelFolder, recipe: Recipe) -> None:
        #: The failed verification's report goes here too.
        self.folder = model.path / "failed" / recipe.name
        self._file = self.folder / "failure.json"
        self._recipe = recipe
        versions = [library_version(name) for name in recipe.libraries]
        network_revision = model_family(model.family).network_revisions[recipe.backend]
        self._inputs = [model.weights_hash, network_revision, recipe.gpu, *versions]

    def recall(self) -> str | None:
        """Returns why the same build failed before, or None if it did not."""
        record: dict[str, Any] | None = read_record(self._file, _FORMAT, _FORMAT_VERSION, dict)
        return record.get("reason") if record and record.get("inputs") == self._inputs else None

    def record(self, error: Exception) -> str:
        """Returns the cause and the remedy, and stores them, unless a run lacked memory that may be free later."""
        name = self._recipe.name
        if is_out_of_memory(error) and not isinstance(error, ModelError):
            if self._recipe.gpu and not isinstance(error, MemoryError):
                return f"the GPU ran out of memory for {name}; stop what else is using it"
            return f"this machine ran out of memory for {name}; stop what else is using it"
        cause = str(error)
        if not isinstance(error, SpeechError):
            cause = f"{name} raised {type(error).__name__}: {first_line(error)} (see {self.folder / _TRACEBACK_FILE})"
        reason = f"{cause}; {_remedy(self._recipe)}"
        with suppress(OSError, InputError):  # The model's folder may be read-only.
            self.folder.mkdir(parents=True, exist_ok=True)
            (self.folder / _TRACEBACK_FILE).write_text("".join(traceback.format_exception(error)), encoding="utf-8")
            write_record(self._file, _FORMAT, _FORMAT_VERSION, {"inputs": self._inputs, "reason": reason})
        return reason

    def forget(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)


def _remedy(recipe: Recipe) -> str:
    if recipe.precision in QUANTISED and not recipe.is_cpu_int8:
        return "build with --precision mixed"
    safest = (("--precision", "fp32", recipe.precision), ("--backend", "torch", recipe.backend))
    safer = [f"{flag} {value}" for flag, value, current in safest if current != value]
    return f"build with {' or '.join(safer)}" if safer else "check the checkpoint"
