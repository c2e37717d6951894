"""Reading and writing JSON files that name their format and its version.

A record that has the `checksums` of other files also has a `seal`, which is the checksum of its own other fields.
"""

from __future__ import annotations

import json
import zipfile
import zlib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeVar

from speechrt.errors import ModelError
from speechrt.formats.files import replacing

Record = TypeVar("Record")


def read_record(
    path: Path | zipfile.Path,
    format_name: str,
    newest: int,
    constructor: Callable[..., Record],
    remedy: str = "delete the file, and build the model again",
) -> Record | None:
    """Returns `constructor(**fields)`, or None if the file is unreadable, is damaged or has another format.

    A version above `newest`, or a wrong field, raises `ModelError`.
    """
    try:
        fields = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError):
        return None
    if not isinstance(fields, dict):
        return None
    # Either field calls for the check, since damage may have hit the other one's name.
    if ("seal" in fields or "checksums" in fields) and fields.pop("seal", None) != _seal(fields):
        return None
    if fields.pop("format", None) != format_name:
        return None
    try:
        if (version := fields.pop("version")) > newest:
            raise ModelError(f"{path} has format version {version}, but {newest} is the newest known; upgrade speechrt")
        return constructor(**fields)
    except (KeyError, TypeError) as error:
        raise ModelError(f"{path} has a wrong field ({error}); {remedy}") from None


def record_text(format_name: str, version: int, fields: Mapping[str, Any]) -> str:
    record = {"format": format_name, "version": version, **fields}
    if "checksums" in record:
        record["seal"] = _seal(record)
    return json.dumps(record, indent=2) + "\n"


def write_record(path: Path, format_name: str, version: int, fields: Mapping[str, Any], writer_id: str = "") -> None:
    with replacing(path, writer_id) as scratch:
        scratch.write_text(record_text(format_name, version, fields))


def _seal(fields: Mapping[str, Any]) -> str:
    return f"{zlib.crc32(json.dumps(fields, sort_keys=True).encode()):08x}"
