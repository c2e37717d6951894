"""Exports a PyTorch network to an ONNX file with dynamic sizes."""

from __future__ import annotations

import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path

import torch
from torch import Tensor, nn

#: An example input, and which of its axes are dynamic.
Example = tuple[Tensor, Sequence[int]]


def export_onnx(network: nn.Module, inputs: Mapping[str, Example], outputs: Sequence[str], path: Path) -> None:
    """Exports by tracing, because `torch.export` takes over ten times as long on the vocoder's symbolic sizes.

    A trace can silently freeze a size, so verification runs at other sizes than the examples have.
    """
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.onnx.export(
            network.eval(),
            tuple(example for example, _ in inputs.values()),
            str(path),
            input_names=list(inputs),
            output_names=list(outputs),
            dynamic_axes={name: list(axes) for name, (_, axes) in inputs.items()},
            opset_version=20,
            dynamo=False,
        )
