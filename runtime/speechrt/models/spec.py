"""What one stage has to compute and read, for the benchmark's floor."""

from __future__ import annotations

from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class StageWork:
    flops: float
    bytes_read: float
    dtype: torch.dtype
