"""Brings a converted model's exports for other programs up to date."""

from __future__ import annotations

import logging
import shutil
from pathlib import Path
from typing import Any

from speechrt.errors import ModelError
from speechrt.formats.checksums import file_checksums, file_sizes, first_damaged
from speechrt.formats.model_folder import ModelFolder
from speechrt.formats.records import read_record, write_record
from speechrt_convert.conversion import scratch_folder
from speechrt_convert.spec import family_converter, not_offered

log = logging.getLogger(__name__)

EXPORTS = ("huggingface", "tensorrt-llm")
_RECORD_FILE = "speechrt.json"
_FORMAT = "speechrt-export"
_FORMAT_VERSION = 2


def export(model: ModelFolder, name: str) -> Path:
    """Writes the export `name` into the model's folder unless it is current, and returns the export's folder."""
    writers = family_converter(model.family).exports
    if name not in writers:
        raise not_offered(model, "exports")
    folder = model.path / name
    if folder.exists() and not (folder / _RECORD_FILE).exists():
        raise ModelError(f"{folder} already holds something else; move it away, or leave {name} out of --export")
    if _is_current(folder, model):
        log.info("the export in %s is current", folder)
        return folder
    with scratch_folder(model.path) as scratch:
        writers[name](model, scratch)
        sizes = file_sizes(scratch)
        fields = {"weights_hash": model.weights_hash, "files": sizes, "checksums": file_checksums(scratch, sizes)}
        write_record(scratch / _RECORD_FILE, _FORMAT, _FORMAT_VERSION, fields)
        shutil.rmtree(folder, ignore_errors=True)
        scratch.rename(folder)
    log.info("exported the LLM into %s", folder)
    return folder


def _is_current(folder: Path, model: ModelFolder) -> bool:
    record: dict[str, Any] | None = read_record(folder / _RECORD_FILE, _FORMAT, _FORMAT_VERSION, dict)
    if record is None or record["weights_hash"] != model.weights_hash:
        return False
    return not first_damaged(folder, record["files"], record.get("checksums", {}))  # Version 1 has no checksums.
