"""Executes ONNX networks with ONNX Runtime."""

from __future__ import annotations

import threading
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime as ort
import torch
from torch import Tensor

from speechrt.backends.interruption import onnx_run_options
from speechrt.errors import ModelError, first_line

_CUDA = "CUDAExecutionProvider"
_ELEMENT_TYPES = {torch.float32: np.float32, torch.int64: np.int64, torch.bool: np.bool_}


def has_cuda_provider() -> bool:
    return torch.cuda.is_available() and _CUDA in ort.get_available_providers()


def open_session(path: Path, cuda: bool) -> Any:
    options = ort.SessionOptions()
    options.log_severity_level = 3
    options.intra_op_num_threads = torch.get_num_threads()
    # Sessions take turns with each other and with torch; a spinning pool would hold their cores.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    # Shapes change with every call, so a plan of buffers per shape would only grow.
    options.enable_mem_pattern = False
    gpu = [(_CUDA, {"use_tf32": "0", "cudnn_conv_algo_search": "HEURISTIC"})] if cuda else []
    try:
        return ort.InferenceSession(str(path), options, providers=[*gpu, "CPUExecutionProvider"])
    except Exception as error:  # ONNX Runtime's exceptions have no common base.
        raise ModelError(f"ONNX Runtime cannot load {path} ({first_line(error)}); fetch or build it again") from None


class OnnxRunner:
    """A `Runner` on an ONNX Runtime session, which reads and writes torch tensors in place."""

    can_be_captured = False

    def __init__(self, path: Path, device: torch.device) -> None:
        self._device = device
        self._session = open_session(path, device.type == "cuda")
        if device.type == "cuda" and _CUDA not in self._session.get_providers():
            raise ModelError("ONNX Runtime could not start CUDA; install the onnxruntime-gpu for torch's CUDA version")

    def run(self, inputs: Mapping[str, Tensor], outputs: Mapping[str, Tensor]) -> None:
        binding = self._session.io_binding()
        contiguous = {name: tensor.contiguous() for name, tensor in inputs.items()}
        for bind, tensors in ((binding.bind_input, contiguous), (binding.bind_output, outputs)):
            for name, tensor in tensors.items():
                bind(name, self._device.type, 0, _ELEMENT_TYPES[tensor.dtype], tuple(tensor.shape), tensor.data_ptr())
        if self._device.type == "cuda":
            # The session runs on a separate stream, so its inputs must be ready. It waits for that stream as it ends.
            torch.cuda.current_stream(self._device).synchronize()
        options = onnx_run_options.setdefault(threading.current_thread(), ort.RunOptions())
        self._session.run_with_iobinding(binding, options)
