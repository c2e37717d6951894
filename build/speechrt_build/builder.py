"""Builds and verifies one recipe's engines inside a converted model's folder, unless they are current."""

from __future__ import annotations

import errno
import logging
import os
import shutil
from dataclasses import asdict, replace
from pathlib import Path

from speechrt.backends.libraries import library_version
from speechrt.deployment import Deployment
from speechrt.errors import ModelError
from speechrt.formats.checksums import file_checksums, file_sizes
from speechrt.formats.manifest import Manifest
from speechrt.formats.model_folder import ModelFolder
from speechrt.models.spec import model_family
from speechrt_build.failures import FailureRecord
from speechrt_build.recipe import NotOffered, Recipe
from speechrt_build.report import REPORT_FILE
from speechrt_build.spec import EngineBuild, family_builder
from speechrt_convert.conversion import scratch_folder

log = logging.getLogger(__name__)

#: Raise this when the audit can put more sites into 16 bits, so that older engines are built again.
AUDIT_REVISION = 2
#: These are no fault of a recipe, and `scratch_folder` reports them.
_DISK_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.EACCES)


def build(model: ModelFolder, recipe: Recipe, retry: bool = True) -> Path:
    """Returns the engines' folder, which appears only once every check that this machine can run has passed.

    Without `retry`, a recipe that failed before with the same weights, libraries and GPU fails again at once. Whatever
    a library raises becomes a `ModelError`.
    """
    folder = model.path / recipe.name
    failures = FailureRecord(model, recipe)
    if not retry and (reason := failures.recall()):
        raise ModelError(f"{reason} (on an earlier run; `speechrt build` tries again)")
    if _is_ready(reusable_manifest(model, recipe, folder), recipe):
        log.info("the %s engines are current", recipe.name)
        failures.forget()  # Engines that verified may have failed when they were timed.
        return folder
    with scratch_folder(model.path) as scratch:
        # Another process may have done the work while this one waited for the lock.
        manifest = reusable_manifest(model, recipe, folder)
        if not _is_ready(manifest, recipe):
            failures.forget()
            try:
                _make_ready(model, recipe, manifest, scratch)
            except Exception as error:
                if isinstance(error, NotOffered) or (isinstance(error, OSError) and error.errno in _DISK_ERRORS):
                    raise
                raise ModelError(failures.record(error)) from None
    return folder


def _is_ready(manifest: Manifest | None, recipe: Recipe) -> bool:
    return manifest is not None and (not recipe.can_run_here or (manifest.verified and manifest.gpu == recipe.gpu))


def reusable_manifest(model: ModelFolder, recipe: Recipe, folder: Path) -> Manifest | None:
    """Returns the folder's manifest if its engines could be used here without compiling them again."""
    manifest = Manifest.find(folder)
    if manifest is None or Deployment(model, folder, manifest).outdated():
        return None
    is_audited = recipe.precision != "fp32" and not recipe.is_cpu_int8
    if is_audited and manifest.audit_revision < AUDIT_REVISION and os.access(model.path, os.W_OK):
        return None
    # Plain TensorRT tunes its kernels on one model of GPU. Everything else only needs verifying on a new one.
    return manifest if "tensorrt" not in manifest.libraries or manifest.gpu == recipe.gpu else None


def _make_ready(model: ModelFolder, recipe: Recipe, manifest: Manifest | None, scratch: Path) -> None:
    """Compiles the engines if there is no `manifest`, verifies them, and moves them into the model's folder."""
    engine_build = family_builder(model.family).start_build(model, recipe, scratch)
    final = folder = model.path / recipe.name
    if manifest is None:
        if (earlier := Manifest.find(final)) and (reason := Deployment(model, final, earlier).outdated()):
            log.info("%s %s", final, reason)
        folder = scratch / "engines"
        manifest = _compile(engine_build, model, recipe, folder)

    if recipe.can_run_here:
        processor = recipe.gpu or "the CPU"
        log.info("verifying the %s engines on %s", recipe.name, processor)
        report = engine_build.verify(Deployment(model, folder, manifest))
        verification = f"verified on {processor}"
    else:
        log.info("evaluating the networks of %s on the CPU", recipe.name)
        report = engine_build.verify_without_gpu()
        verification = "not yet verified on a device; the checks are of its networks, evaluated on the CPU"
    log.info("%s", report.text())
    if report.fault is not None:
        failed = FailureRecord(model, recipe).folder
        failed.mkdir(parents=True)
        report.save(failed, f"{recipe.name}: failed verification", model.parts)
        raise ModelError(f"{recipe.name} failed verification: {report.fault} (see {failed / REPORT_FILE})")

    report.save(folder, f"{recipe.name}: {verification}", model.parts)
    checks = {check.name: {"error": check.error, "limit": check.limit} for check in report.checks}
    manifest = replace(manifest, gpu=recipe.gpu, verified=recipe.can_run_here, verification=verification, checks=checks)
    manifest.write(folder)

    if folder != final:
        shutil.rmtree(final, ignore_errors=True)
        folder.rename(final)
    log.info("report: %s", final / REPORT_FILE)
    if not recipe.can_run_here:
        log.warning("the plans are not yet verified on a device; that happens when they are first loaded on one")


def _compile(engine_build: EngineBuild, model: ModelFolder, recipe: Recipe, folder: Path) -> Manifest:
    log.info("building the %s engines", recipe.name)
    folder.mkdir()
    result = engine_build.compile(folder)
    sizes = file_sizes(folder)
    return Manifest(
        backend=recipe.backend,
        precision=recipe.precision,
        weights_hash=model.weights_hash,
        network_revision=model_family(model.family).network_revisions[recipe.backend],
        libraries={name: library_version(name) or "" for name in recipe.libraries},
        gpu=recipe.gpu,
        target=recipe.target,
        files=sizes,
        checksums=file_checksums(folder, sizes),
        verified=False,
        verification="",
        audit_revision=AUDIT_REVISION,
        **asdict(result),
    )
