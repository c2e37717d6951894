"""The interface that a model family gives the builder. docs/adding-a-family.md shows how to write one."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

from speechrt.deployment import Deployment
from speechrt.formats.model_folder import ModelFolder
from speechrt.models.registry import find_family
from speechrt_build.recipe import Recipe
from speechrt_build.report import Report


@dataclass(frozen=True)
class CompileResult:
    """What compiling decided, which the manifest records under the same names."""

    shape_limits: dict[str, Any] = field(default_factory=dict)
    fp16_sites: list[str] = field(default_factory=list)
    int8_sites: list[str] = field(default_factory=list)
    bf16_sites: list[str] = field(default_factory=list)


class EngineBuild(Protocol):
    """The build of one recipe for one model."""

    def compile(self, folder: Path) -> CompileResult:
        """Audits the precision, and writes the recipe's engines into the folder."""

    def verify(self, deployment: Deployment) -> Report:
        """Compares the engines with FP32 on this machine. It is also called without `compile`, on a new GPU."""

    def verify_without_gpu(self) -> Report:
        """After `compile`, checks on the CPU the networks of plans that are for another machine."""


@dataclass(frozen=True)
class FamilyBuilder:
    """Everything that shared code needs to build a family's engines."""

    #: A build starts from the model, the recipe, and a scratch folder for intermediate files.
    start_build: Callable[[ModelFolder, Recipe, Path], EngineBuild]


def family_builder(name: str) -> FamilyBuilder:
    return find_family("speechrt_build", name, FamilyBuilder)
