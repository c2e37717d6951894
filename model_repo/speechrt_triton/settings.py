"""How the launcher tells the models what to load: by environment, so that no path is ever quoted into a config."""

from __future__ import annotations

import json
import os
from pathlib import Path

from speechrt.deployment import Deployment
from speechrt.errors import ModelError

_ENGINES = "SPEECHRT_ENGINES"
_CACHE_BYTES = "SPEECHRT_CACHE_BYTES"


def to_environment(deployment: Deployment) -> dict[str, str]:
    budget = deployment.cache_bytes
    return {_ENGINES: str(deployment.engines.resolve()), _CACHE_BYTES: "" if budget is None else str(budget)}


def from_environment() -> Deployment:
    if _ENGINES not in os.environ:
        raise ModelError(f"{_ENGINES} is not set; start Triton with `speechrt serve`")
    budget = os.environ.get(_CACHE_BYTES)
    return Deployment.open(Path(os.environ[_ENGINES]), int(budget) if budget else None)


def parameter(args: dict[str, str], name: str) -> str:
    """From the `parameters` of a model's config.pbtxt."""
    return str(json.loads(args["model_config"])["parameters"][name]["string_value"])
