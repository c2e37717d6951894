"""Chooses a backend's device and stream, and copies data to that device."""

from __future__ import annotations

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor


def device_for(backend: str, precision: str | None = None) -> torch.device:
    """Returns the first visible GPU if the backend can use it at this precision, and otherwise the CPU."""
    if not torch.cuda.is_available() or (backend, precision) == ("torch", "int8"):
        return torch.device("cpu")
    if backend == "onnx":
        from speechrt.backends.onnx_runner import has_cuda_provider

        if not has_cuda_provider():
            return torch.device("cpu")
    # cuDNN would round FP32 convolutions to TF32, which is not the precision that was asked for or verified.
    torch.backends.cudnn.allow_tf32 = False
    # For the same reason, cuBLAS must not add the partial sums of an FP16 matrix product in FP16.
    torch.backends.cuda.matmul.allow_fp16_reduced_precision_reduction = False
    return torch.device("cuda", 0)


def dedicated_stream(device: torch.device) -> AbstractContextManager[Any]:
    """Returns a context that gives the calling thread a new CUDA stream, so that its kernels overlap other threads'.

    The stream first waits for the default stream, which loaded the weights. On a CPU the context does nothing.
    """
    if device.type != "cuda":
        return nullcontext()
    stream = torch.cuda.Stream(device)
    stream.wait_stream(torch.cuda.default_stream(device))
    return torch.cuda.stream(stream)


def gpu_name(device: torch.device) -> str | None:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else None


def upload(tensor: Tensor, device: torch.device) -> Tensor:
    """Copies a tensor to the device through pinned memory, since a pageable copy waits for the stream's kernels."""
    if tensor.is_cpu and device.type == "cuda":
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)
