"""Chooses a backend's device and stream, and copies data to that device."""

from __future__ import annotations

import logging
import os
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from speechrt.errors import ModelError, first_line

log = logging.getLogger(__name__)

#: The Compose file and the Helm chart set this variable in a container that they give a GPU.
REQUIRE_GPU = "SPEECHRT_REQUIRE_GPU"
#: NVIDIA's driver has a file here for each GPU of a machine or a container.
_DEVICE_FOLDER = Path("/dev")


def device_for(backend: str, precision: str | None = None) -> torch.device:
    """Returns the first visible GPU if the backend can use it at this precision, and otherwise the CPU."""
    if not torch.cuda.is_available():
        _report_unusable_gpu()
        return torch.device("cpu")
    if (backend, precision) == ("torch", "int8"):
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


def why_no_gpu() -> str | None:
    """Returns why PyTorch cannot run a kernel on the first visible GPU, or None if it can."""
    if torch.version.cuda is None:
        return f"PyTorch {torch.__version__} is a CPU build"
    try:
        torch.ones(1, device="cuda").item()
    except RuntimeError as error:
        driver = {"12": " and a driver from 535", "13": " and a driver from 580"}.get(torch.version.cuda[:2], "")
        return f"PyTorch {torch.__version__} needs CUDA {torch.version.cuda}{driver}, and reports: {first_line(error)}"
    return None


@cache
def _report_unusable_gpu() -> None:
    """Raises if the process is required to use a GPU, and otherwise warns once if it has one that it did not hide."""
    if os.environ.get(REQUIRE_GPU, "0") not in ("", "0"):
        raise ModelError(
            f"this container was given a GPU that PyTorch cannot use ({why_no_gpu()}); "
            f"check the host's driver, or set {REQUIRE_GPU}=0 to run on the CPU"
        )
    is_hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    if not is_hidden and any(_DEVICE_FOLDER.glob("nvidia[0-9]*")):
        log.warning(
            "running on the CPU, since PyTorch cannot use this machine's GPU (%s); "
            "update the driver, or run `make -B setup`, which installs the CUDA that fits it",
            why_no_gpu(),
        )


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
