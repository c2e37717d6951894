"""From a model's name to verified engines: resolve, convert, build, verify."""

from __future__ import annotations

import logging
import os
from dataclasses import replace
from pathlib import Path

from speechrt.deployment import Deployment, family_module
from speechrt.engine import Engine
from speechrt.errors import InputError, ModelError
from speechrt.formats.model_folder import ModelFolder
from speechrt_convert.conversion import convert
from speechrt_convert.drafting import converted_draft
from speechrt_convert.sources import resolve

log = logging.getLogger(__name__)

PathName = str | os.PathLike[str]


def load(
    model: PathName = "cosyvoice3",
    *,
    backend: str = "auto",
    precision: str = "auto",
    rl: bool = False,
    out: PathName | None = None,
    cache_gib: float | None = None,
    steps: int | None = None,
    guidance: float | None = None,
    draft: PathName | None = None,
    top_k: int | None = None,
    top_p: float | None = None,
    repetition_penalty: float | None = None,
) -> Engine:
    """An engine for a checkpoint folder, a built folder, a Hugging Face id, an alias or a `random:` model.

    Whatever has to be converted or built goes to `out`, by default a folder in `SPEECHRT_HOME`, and is reused.
    `rl` takes the checkpoint's `llm.rl.pt`. `cache_gib` is the flow cache's budget. `steps` and `guidance` are
    the flow's Euler steps and classifier-free guidance, by default the checkpoint's; so are `top_k` and `top_p`. A
    `repetition_penalty` takes the place of repetition-aware sampling. `draft` names one for speculative decoding.
    """
    sampling = sampling_from(top_k, top_p, repetition_penalty)
    return deploy(model, backend, precision, rl, out, cache_gib, steps, guidance, sampling, draft).engine(warm=True)


def deploy(
    model: PathName,
    backend: str,
    precision: str,
    rl: bool,
    out: PathName | None,
    cache_gib: float | None,
    steps: int | None = None,
    guidance: float | None = None,
    sampling: dict[str, float] | None = None,
    draft: PathName | None = None,
) -> Deployment:
    """The fastest path that passes verification."""
    import torch

    from speechrt_build.builder import build
    from speechrt_build.recipe import choose_recipes

    if cache_gib is not None and not 0 <= cache_gib < 2**20:
        raise InputError(f"the cache budget is {cache_gib} GiB; use 0 or more")
    check_solver(steps, guidance)
    *faster, last = choose_recipes(backend, precision)
    folder = converted(model, rl, out)
    capabilities = family_module("speechrt", folder.family, "stages").CAPABILITIES
    if (sampling or draft is not None) and not capabilities.samples_tokens:
        raise InputError(
            f"{capabilities.title} draws no tokens; leave out the draft, top-k, top-p and repetition penalty"
        )
    draft_folder = None if draft is None else converted_draft(draft, folder)
    for recipe in faster:
        try:
            engines = build(folder, recipe, retry=False)
            break
        except ModelError as error:
            log.warning("not using %s: %s", recipe.name, error)
    else:
        engines = build(folder, last)
    torch.cuda.empty_cache()  # what verification used, which Triton's processes could not reach

    deployment = Deployment.open(engines, None if cache_gib is None else int(cache_gib * 2**30))
    deployment = replace(deployment, steps=steps, guidance=guidance, sampling=sampling or {}, draft=draft_folder)
    manifest = deployment.manifest
    log.info("using the %s backend in %s on %s", manifest.backend, manifest.precision, manifest.gpu or "the CPU")
    if draft_folder:
        log.info("the LLM runs on PyTorch, with the draft")
    elif manifest.backend == "tensorrt":
        log.info("the LLM runs on %s", "TensorRT-LLM" if deployment.llm_engine else "PyTorch, beside the TensorRT flow")
    return deployment


def check_solver(steps: int | None, guidance: float | None) -> None:
    if steps is not None and not (isinstance(steps, int) and 1 <= steps <= 100):
        raise InputError(f"the number of steps is {steps}; use a whole number from 1 to 100")
    if guidance is not None and not 0 <= guidance <= 10:
        raise InputError(f"the guidance is {guidance}; use 0 to 10")


def sampling_from(top_k: int | None, top_p: float | None, penalty: float | None) -> dict[str, float]:
    if top_k is not None and not (isinstance(top_k, int) and 1 <= top_k <= 1000):
        raise InputError(f"top-k is {top_k}; use a whole number from 1 to 1000")
    if top_p is not None and not 0 < top_p <= 1:
        raise InputError(f"top-p is {top_p}; use more than 0, and at most 1")
    if penalty is not None and not 1 <= penalty <= 10:
        raise InputError(f"the repetition penalty is {penalty}; use 1 to 10")
    return {name: value for name, value in (("top_k", top_k), ("top_p", top_p), ("penalty", penalty)) if value}


def converted(model: PathName, rl: bool, out: PathName | None) -> ModelFolder:
    source = resolve(model, rl)
    if out is None:
        home = Path(os.environ.get("SPEECHRT_HOME") or "~/.cache/speechrt").expanduser()
        out = source.location if source.kind == "converted" else home / source.name
    folder = convert(source, Path(out))
    if folder.seeded:
        log.warning("%s has seeded random weights: its output is not speech", model)
    return folder
