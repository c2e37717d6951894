"""The record beside each set of engines: what they were built from, for what, and whether they were verified."""

from __future__ import annotations

from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from speechrt.records import read_record, write_record

FORMAT = "speechrt-engines"
FORMAT_VERSION = 1
MANIFEST_FILE = "manifest.json"


@dataclass(frozen=True)
class Manifest:
    backend: str
    precision: str
    weights_hash: str
    #: Changes whenever the networks' inputs, outputs or arithmetic do, which outdates older engines.
    network_revision: int
    libraries: dict[str, str]
    #: The GPU's name; None for a build without one.
    gpu: str | None
    #: The compute capability that a TensorRT plan is for, such as "sm89".
    target: str | None
    shape_limits: dict[str, Any]
    files: dict[str, int]
    verified: bool
    verification: str
    #: Per check: the measured error and its limit.
    checks: dict[str, dict[str, float]] = field(default_factory=dict)

    @classmethod
    def find(cls, folder: Path) -> Manifest | None:
        return read_record(folder / MANIFEST_FILE, FORMAT, FORMAT_VERSION, cls)

    def write(self, folder: Path) -> None:
        write_record(folder / MANIFEST_FILE, FORMAT, FORMAT_VERSION, asdict(self))
