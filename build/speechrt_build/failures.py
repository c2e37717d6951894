"""The record of a failed build, so that `auto` does not spend minutes on it again at every start."""

from __future__ import annotations

import shutil
from typing import Any

from speechrt.backends.libraries import library_version
from speechrt.formats.model_folder import ModelFolder
from speechrt.formats.records import read_record, write_record
from speechrt.models.spec import model_family
from speechrt_build.recipe import Recipe

_FORMAT = "speechrt-failure"
_FORMAT_VERSION = 1


class FailureRecord:
    """The stored reason why a recipe failed. It applies only to the same weights, networks, GPU and libraries."""

    def __init__(self, model: ModelFolder, recipe: Recipe) -> None:
        #: The failed verification's report goes here too.
        self.folder = model.path / "failed" / recipe.name
        self._file = self.folder / "failure.json"
        versions = [library_version(name) for name in recipe.libraries]
        network_revision = model_family(model.family).network_revisions[recipe.backend]
        self._inputs = [model.weights_hash, network_revision, recipe.gpu, *versions]

    def recall(self) -> str | None:
        """Returns why the same build failed before, or None if it did not."""
        record: dict[str, Any] | None = read_record(self._file, _FORMAT, _FORMAT_VERSION, dict)
        return record["reason"] if record and record["inputs"] == self._inputs else None

    def record(self, reason: str) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)
        write_record(self._file, _FORMAT, _FORMAT_VERSION, {"inputs": self._inputs, "reason": reason})

    def forget(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)
