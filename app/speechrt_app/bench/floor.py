"""The least time that this machine's arithmetic and memory allow for a workload."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import Any

import torch

from speechrt.deployment import Deployment
from speechrt.layers.linear import float_linear
from speechrt.layers.linear_int8 import Int8Linear
from speechrt.models.spec import BenchLoad
from speechrt_app.bench.workload import Workload

#: The side of the matrices to multiply, and the number of bytes to read, by device type. No cache holds either.
_SIZES = {"cpu": (1024, 1 << 29), "cuda": (8192, 1 << 30)}
_TRIES = 5


def floor_figures(deployment: Deployment, workload: Workload, wall_seconds: float) -> dict[str, Any]:
    """Measures the machine, and returns the workload's floor.

    Each stage counts with its compute or its reading of weights, whichever takes longer, at the best batch size.
    """
    streams = workload.count if workload.rate else workload.concurrency
    load = BenchLoad(workload.seconds, workload.prompt_seconds, workload.count * workload.segments, streams)
    works = deployment.family.bench_work(deployment, load)
    flops = {dtype: _flops(deployment.device, dtype) for dtype in {work.dtype for work in works}}
    bandwidth = _bandwidth(deployment.device)
    floor = sum(max(work.flops / flops[work.dtype], work.bytes_read / bandwidth) for work in works)
    return {
        "machine_gflops": {str(dtype).removeprefix("torch."): rate / 1e9 for dtype, rate in flops.items()},
        "machine_gb_per_second": bandwidth / 1e9,
        "floor_seconds": floor,
        # With Poisson arrivals the wall time is that of the arrivals.
        "wall_over_floor": None if workload.rate else wall_seconds / floor,
    }


def _flops(device: torch.device, dtype: torch.dtype) -> float:
    side = _SIZES[device.type][0]
    matrix = torch.randn(side, side, device=device)
    matrix = matrix if dtype == torch.int8 else matrix.to(dtype)
    linear = (Int8Linear if dtype == torch.int8 else float_linear)(matrix, None)
    return 2 * side**3 / _fastest(lambda: linear(matrix))


def _bandwidth(device: torch.device) -> float:
    size = _SIZES[device.type][1]
    numbers = torch.ones(size // 4, device=device)
    return size / _fastest(numbers.sum)


def _fastest(operation: Callable[[], torch.Tensor]) -> float:
    times = []
    for _ in range(_TRIES):
        started = time.perf_counter()
        operation().flatten()[0].item()  # waits for the device
        times.append(time.perf_counter() - started)
    return min(times)
