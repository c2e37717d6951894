"""The stored times of one set of engines, so that `auto` does not measure them again at every start."""

from __future__ import annotations

import hashlib
from dataclasses import asdict, dataclass
from pathlib import Path

from speechrt.formats.manifest import MANIFEST_FILE
from speechrt.formats.records import read_record, write_record
from speechrt_build.stage_timer import StageSeconds

TIMING_FILE = "timing.json"
_FORMAT = "speechrt-timing"
_FORMAT_VERSION = 1


@dataclass(frozen=True)
class _Timing:
    #: The manifest names the weights, the libraries, the engines' files and the GPU, so its hash stands for them all.
    manifest_hash: str
    seconds: StageSeconds


def read_timing(engines: Path) -> StageSeconds | None:
    """Returns the stored times, or None if there are none for these engines on the GPU that verified them."""
    timing = read_record(engines / TIMING_FILE, _FORMAT, _FORMAT_VERSION, _Timing)
    return timing.seconds if timing and timing.manifest_hash == _manifest_hash(engines) else None


def write_timing(engines: Path, seconds: StageSeconds) -> None:
    write_record(engines / TIMING_FILE, _FORMAT, _FORMAT_VERSION, asdict(_Timing(_manifest_hash(engines), seconds)))


def _manifest_hash(engines: Path) -> str:
    return hashlib.sha256((engines / MANIFEST_FILE).read_bytes()).hexdigest()
