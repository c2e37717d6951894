"""The settings that the launcher passes to Triton's models.

They travel in the environment, so that no path is ever quoted into a config.
"""

from __future__ import annotations

import json
import os
import secrets
from dataclasses import asdict, replace
from pathlib import Path

from speechrt.deployment import Deployment
from speechrt.errors import ModelError
from speechrt.formats import checksums
from speechrt.kv_cache.memory_plan import MemoryPlan
from speechrt.models.context import RunOptions
from speechrt.text.cleaning.lexicon import Entries, checked_entries
from speechrt_triton.limits import Limits
from speechrt_triton.status_table import StatusTable

_ENGINES = "SPEECHRT_ENGINES"
_STAGE_ENGINES = "SPEECHRT_STAGE_ENGINES"
_MEMORY = "SPEECHRT_MEMORY"
_SOLVER = "SPEECHRT_SOLVER"
_DRAFT = "SPEECHRT_DRAFT"
_LEXICON = "SPEECHRT_LEXICON"
_CHECKSUMS = "SPEECHRT_CHECKSUMS"
_LIMITS = "SPEECHRT_LIMITS"
_STATUS_TABLE = "SPEECHRT_STATUS_TABLE"
_GRPC = "SPEECHRT_GRPC"
_SECRET = "SPEECHRT_SECRET"
#: These fields of `RunOptions` travel in `_SOLVER`.
_OPTIONS = ("steps", "guidance", "sampling", "max_requests")


def to_environment(deployment: Deployment, limits: Limits, status_table: Path, grpc: str) -> dict[str, str]:
    stage_folders = {stage: str(folder.resolve()) for stage, (folder, _) in deployment.stage_engines.items()}
    return {
        _ENGINES: str(deployment.engines.resolve()),
        _STAGE_ENGINES: json.dumps(stage_folders),
        _MEMORY: json.dumps(asdict(deployment.memory_plan())),
        _SOLVER: json.dumps({name: getattr(deployment.options, name) for name in _OPTIONS}),
        _DRAFT: str(deployment.options.draft.resolve()) if deployment.options.draft else "",
        _LIMITS: json.dumps(asdict(limits)),
        _STATUS_TABLE: str(status_table),
        _GRPC: grpc,
        _SECRET: secrets.token_hex(16),
    }


def lexicon_to_environment(entries: Entries, folder: Path) -> dict[str, str]:
    """Writes the server's lexicon into `folder`, since a variable could not hold a long one."""
    path = folder / "lexicon.json"
    path.write_text(json.dumps(entries))
    return {_LEXICON: str(path)}


def checksums_to_environment(folder: Path) -> dict[str, str]:
    """Writes the launcher's checksums into `folder`, so that the models check only files that have changed since."""
    path = folder / "checksums.json"
    path.write_text(json.dumps(checksums.known))
    return {_CHECKSUMS: str(path)}


def from_environment() -> Deployment:
    if _CHECKSUMS in os.environ:
        checksums.known.update(json.loads(Path(os.environ[_CHECKSUMS]).read_text()))
    draft = os.environ.get(_DRAFT)
    lexicon = checked_entries(json.loads(Path(os.environ[_LEXICON]).read_text())) if _LEXICON in os.environ else ()
    options = RunOptions(
        draft=Path(draft) if draft else None, lexicon=lexicon, **json.loads(os.environ.get(_SOLVER, "{}"))
    )
    stage_folders = {stage: Path(folder) for stage, folder in json.loads(os.environ.get(_STAGE_ENGINES, "{}")).items()}
    deployment = Deployment.open(Path(_setting(_ENGINES)), options, stage_folders)
    return replace(deployment, memory=MemoryPlan(**json.loads(_setting(_MEMORY))))


def limits() -> Limits:
    return Limits(**json.loads(_setting(_LIMITS)))


def status_table() -> StatusTable:
    return StatusTable(Path(_setting(_STATUS_TABLE)))


def grpc_address() -> str:
    return _setting(_GRPC)


def secret() -> bytes:
    return _setting(_SECRET).encode()


def parameter(args: dict[str, str], name: str) -> str:
    """Returns a value from the `parameters` of a model's config.pbtxt."""
    return str(json.loads(args["model_config"])["parameters"][name]["string_value"])


def _setting(name: str) -> str:
    if name not in os.environ:
        raise ModelError(f"{name} is not set; start Triton with `speechrt serve`")
    return os.environ[name]
