"""Which device a backend runs on, and how much of it a cache may take."""

from __future__ import annotations

import os
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

_CPU_CACHE_LIMIT_BYTES = 6 << 30


def device_for(backend: str, precision: str | None = None) -> torch.device:
    """The first visible GPU where the backend can use it; otherwise the CPU."""
    if not torch.cuda.is_available() or (backend, precision) == ("torch", "int8"):
        return torch.device("cpu")
    if backend == "onnx":
        from speechrt.backends.onnx_runner import has_cuda_provider

        if not has_cuda_provider():
            return torch.device("cpu")
    # cuDNN would round FP32 convolutions to TF32, which is not the precision that was asked for or verified.
    torch.backends.cudnn.allow_tf32 = False
    # Nor is it to let cuBLAS add the partial sums of an FP16 product in FP16.
    torch.backends.cuda.matmul.allow_fp16_reduced_precision_reduction = False
    return torch.device("cuda", 0)


def own_stream(device: torch.device) -> AbstractContextManager[Any]:
    """On a GPU, the thread's kernels then overlap those of other threads. They follow whatever loaded the weights."""
    if device.type != "cuda":
        return nullcontext()
    stream = torch.cuda.Stream(device)
    stream.wait_stream(torch.cuda.default_stream(device))
    return torch.cuda.stream(stream)


def gpu_name(device: torch.device) -> str | None:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else None


def default_cache_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        return int(0.4 * torch.cuda.mem_get_info(device)[0])
    return min(_CPU_CACHE_LIMIT_BYTES, os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 4)
