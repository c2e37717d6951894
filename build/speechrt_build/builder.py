"""Builds and verifies one recipe's engines inside a converted model's folder, unless they are current."""

from __future__ import annotations

import logging
import shutil
from dataclasses import replace
from pathlib import Path
from types import ModuleType

from speechrt.deployment import Deployment, family_module
from speechrt.manifest import Manifest
from speechrt.model_folder import ModelFolder, damaged_files
from speechrt_build.checks import require
from speechrt_build.recipe import Recipe, library_version
from speechrt_convert.conversion import scratch_folder

log = logging.getLogger(__name__)


def build(model: ModelFolder, recipe: Recipe) -> Path:
    """The engines' folder. It appears only once every check that this machine can run has passed."""
    folder = model.path / recipe.name
    if _is_ready(_current(model, recipe, folder), recipe):
        log.info("the %s engines are current", recipe.name)
        return folder
    with scratch_folder(model.path) as scratch:
        manifest = _current(model, recipe, folder)
        if manifest is None:
            manifest = _compile(model, recipe, scratch)
            (_verify(model, recipe, scratch, manifest) if recipe.can_run_here else manifest).write(scratch)
            shutil.rmtree(folder, ignore_errors=True)
            scratch.rename(folder)
        elif not _is_ready(manifest, recipe):
            _verify(model, recipe, folder, manifest).write(folder)
    return folder


def _is_ready(manifest: Manifest | None, recipe: Recipe) -> bool:
    return manifest is not None and (not recipe.can_run_here or (manifest.verified and manifest.gpu == recipe.gpu))


def _current(model: ModelFolder, recipe: Recipe, folder: Path) -> Manifest | None:
    """The manifest, if these engines could be used here without compiling them again."""
    manifest = Manifest.find(folder)
    if manifest is None or damaged_files(folder, manifest.files):
        return None
    same_networks = (manifest.weights_hash, manifest.network_revision) == (model.weights_hash, _family(model).REVISION)
    # A plan does not depend on the torch that built it, which is a CPU build when the plan is for another machine.
    libraries = [name for name in manifest.libraries if name != "torch" or recipe.backend != "tensorrt"]
    same_libraries = all(library_version(name) == manifest.libraries[name] for name in libraries)
    # Plain TensorRT tunes its kernels on one model of GPU. Everything else only needs verifying on a new one.
    same_gpu = "tensorrt" not in manifest.libraries or manifest.gpu == recipe.gpu
    return manifest if same_networks and same_libraries and same_gpu else None


def _compile(model: ModelFolder, recipe: Recipe, folder: Path) -> Manifest:
    log.info("building the %s engines", recipe.name)
    family = _family(model)
    shape_limits, cpu_checks = family.compile_networks(model, recipe, folder)
    checks = {}
    if not recipe.can_run_here:
        checks = require(cpu_checks, recipe.name, _remedy(recipe))
        log.warning("the plan is not yet verified on a device; that happens when it is first loaded on one")
    return Manifest(
        backend=recipe.backend,
        precision=recipe.precision,
        weights_hash=model.weights_hash,
        network_revision=family.REVISION,
        libraries={name: library_version(name) or "" for name in ("torch", recipe.library)},
        gpu=recipe.gpu,
        target=recipe.target,
        shape_limits=shape_limits,
        files={file.name: file.stat().st_size for file in sorted(folder.iterdir())},
        verified=False,
        verification="not yet verified on a device; the checks are of its network, evaluated on the CPU",
        checks=checks,
    )


def _verify(model: ModelFolder, recipe: Recipe, folder: Path, manifest: Manifest) -> Manifest:
    where = recipe.gpu or "the CPU"
    log.info("verifying the %s engines on %s", recipe.name, where)
    checks = require(_family(model).verify(Deployment(model, folder, manifest)), recipe.name, _remedy(recipe))
    return replace(manifest, gpu=recipe.gpu, verified=True, verification=f"verified on {where}", checks=checks)


def _remedy(recipe: Recipe) -> str:
    if recipe.precision != "fp32":
        return "build with --precision fp32"
    return "check the checkpoint" if recipe.backend == "torch" else "build with --backend torch"


def _family(model: ModelFolder) -> ModuleType:
    return family_module(__package__, model.family, "engines")
