"""The record beside each set of engines: what they were built from, for what, and whether they were verified."""

from __future__ import annotations

from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from speechrt.backends.libraries import library_version
from speechrt.formats.model_folder import check_inside
from speechrt.formats.records import read_record, write_record

FORMAT = "speechrt-engines"
FORMAT_VERSION = 5
MANIFEST_FILE = "manifest.json"


@dataclass(frozen=True)
class Manifest:
    """The content of manifest.json. Fields that later versions added have defaults, so older files still open."""

    backend: str
    precision: str
    weights_hash: str
    #: The revision changes with the networks' inputs, outputs or arithmetic, which outdates older engines.
    network_revision: int
    libraries: dict[str, str]
    #: The GPU's name is None for a build without one.
    gpu: str | None
    #: A TensorRT plan is for this compute capability, such as "sm89".
    target: str | None
    shape_limits: dict[str, Any]
    files: dict[str, int]
    verified: bool
    verification: str
    #: Each check has its measured error and its limit.
    checks: dict[str, dict[str, float]] = field(default_factory=dict)
    #: The audit left these sites of the networks in FP16. Version 1 had neither this field nor an audit.
    fp16_sites: list[str] = field(default_factory=list)
    #: PyTorch runs these linear layers in INT8 on a CPU. Version 3 added the field.
    int8_sites: list[str] = field(default_factory=list)
    #: PyTorch runs these linear layers in BF16 instead, if the CPU supports it.
    bf16_sites: list[str] = field(default_factory=list)
    #: Engines from an earlier audit still run, but a build replaces them. Version 4 added the field.
    audit_revision: int = 1
    #: Each of `files` has a checksum. Version 5 added the field.
    checksums: dict[str, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        check_inside([*self.files, *self.checksums])

    @classmethod
    def find(cls, folder: Path) -> Manifest | None:
        return read_record(folder / MANIFEST_FILE, FORMAT, FORMAT_VERSION, cls)

    def other_library(self) -> str | None:
        """Describes the first library whose installed version is not the build's, or returns None."""
        for name, built in self.libraries.items():
            # A plan does not depend on the torch that built it, which is a CPU build when it is for another machine.
            if (name != "torch" or self.backend != "tensorrt") and (installed := library_version(name)) != built:
                return f"{name} {built}, and this machine has {installed or 'none'}"
        return None

    def write(self, folder: Path) -> None:
        write_record(folder / MANIFEST_FILE, FORMAT, FORMAT_VERSION, asdict(self))
