"""Brings a converted model's exports for other programs up to date."""

from __future__ import annotations

import logging
import shutil
from pathlib import Path
from typing import Any

from speechrt.errors import ModelError
from speechrt.formats.model_folder import ModelFolder, damaged_files, file_sizes
from speechrt.formats.records import read_record, write_record
from speechrt_convert.conversion import scratch_folder
from speechrt_convert.spec import family_converter, not_offered

log = logging.getLogger(__name__)

EXPORTS = ("huggingface", "tensorrt-llm")
_RECORD_FILE = "speechrt.json"
_FORMAT = "speechrt-export"
_FORMAT_VERSION = 1


def export(model: ModelFolder, name: str) -> Path:
    """Writes the export `name` into the model's folder unless it is current, and returns the export's folder."""
    writers = family_converter(model.family).exports
    if name not in writers:
        raise not_offered(model, "exports")
    folder = model.path / name
    record: dict[str, Any] | None = read_record(folder / _RECORD_FILE, _FORMAT, _FORMAT_VERSION, dict)
    if record is None and folder.exists():
        raise ModelError(f"{folder} already holds something else; move it away, or leave {name} out of --export")
    if record and record["weights_hash"] == model.weights_hash and not damaged_files(folder, record["files"]):
        log.info("the export in %s is current", folder)
        return folder
    with scratch_folder(model.path) as scratch:
        writers[name](model, scratch)
        fields = {"weights_hash": model.weights_hash, "files": file_sizes(scratch)}
        write_record(scratch / _RECORD_FILE, _FORMAT, _FORMAT_VERSION, fields)
        shutil.rmtree(folder, ignore_errors=True)
        scratch.rename(folder)
    log.info("exported the LLM into %s", folder)
    return folder
