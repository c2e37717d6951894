"""The record beside each set of engines: what they were built from, for what, and whether they were verified."""

from __future__ import annotations

from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from speechrt.backends.libraries import library_version
from speechrt.formats.model_folder import check_inside
from speechrt.formats.records import read_record, write_record

FORMAT = "speechrt-engines"
FORMAT_VERSION = 4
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
    #: The parts of the networks that the audit left in FP16. Version 1 had no such field, and no audit.
    fp16_sites: list[str] = field(default_factory=list)
    #: The products that PyTorch runs in INT8 on a CPU. From version 3 on.
    int8_sites: list[str] = field(default_factory=list)
    #: Those that it runs in BF16 there instead, if the processor has it.
    bf16_sites: list[str] = field(default_factory=list)
    #: Engines from an earlier audit still run, and a build replaces them. From version 4 on.
    audit_revision: int = 1

    def __post_init__(self) -> None:
        check_inside(self.files)

    @classmethod
    def find(cls, folder: Path) -> Manifest | None:
        return read_record(folder / MANIFEST_FILE, FORMAT, FORMAT_VERSION, cls)

    def other_library(self) -> str | None:
        """How the installed libraries differ from those that built the engines, if they do."""
        for name, built in self.libraries.items():
            # A plan does not depend on the torch that built it, which is a CPU build when it is for another machine.
            if (name != "torch" or self.backend != "tensorrt") and (installed := library_version(name)) != built:
                return f"{name} {built}, and this machine has {installed or 'none'}"
        return None

    def write(self, folder: Path) -> None:
        write_record(folder / MANIFEST_FILE, FORMAT, FORMAT_VERSION, asdict(self))
