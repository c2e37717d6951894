"""Versioned JSON files."""

from __future__ import annotations

import json
import zipfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeVar

from speechrt.errors import ModelError
from speechrt.formats.files import replacing

Record = TypeVar("Record")


def read_record(
    path: Path | zipfile.Path,
    kind: str,
    newest: int,
    make: Callable[..., Record],
    remedy: str = "delete the file, and build the model again",
) -> Record | None:
    """None if the file is missing, or is not of this kind."""
    try:
        fields = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError):
        return None
    if not isinstance(fields, dict) or fields.pop("format", None) != kind:
        return None
    try:
        if (version := fields.pop("version")) > newest:
            raise ModelError(f"{path} has format version {version}, but {newest} is the newest known; upgrade speechrt")
        return make(**fields)
    except (KeyError, TypeError) as error:
        raise ModelError(f"{path} has a wrong field ({error}); {remedy}") from None


def record_text(kind: str, version: int, fields: Mapping[str, Any]) -> str:
    return json.dumps({"format": kind, "version": version, **fields}, indent=2) + "\n"


def write_record(path: Path, kind: str, version: int, fields: Mapping[str, Any], owner: str = "") -> None:
    with replacing(path, owner) as scratch:
        scratch.write_text(record_text(kind, version, fields))
