"""HiFT's convolutions in FP16 where the audit allows, with one kernel between each and the next."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from speechrt.layers.conv_state import ConvState
from speechrt.layers.convolution import FrameConvolution
from speechrt.layers.kernels.selection import Kernels
from speechrt.layers.kernels.twins import Activation
from speechrt.models.cosyvoice.flow.estimator import in_weight_dtype
from speechrt.models.cosyvoice.precision import Precision


class _FusedResBlock(nn.Module):
    """A residual block on signals that lie frame by frame. Snakes and the residual stream stay FP32."""

    def __init__(self, plain: Any, kernels: Kernels) -> None:
        super().__init__()
        units = [unit for pair in zip(plain.dilated, plain.plain, strict=True) for unit in pair]
        self._snakes = [(unit.alpha.detach(), 1 / (unit.alpha + 1e-9)) for unit in units]
        self._convolutions = [FrameConvolution(unit.conv) for unit in units]
        self._kernels = kernels

    def forward(self, x: Tensor, conv_state: ConvState, per_frame: int) -> Tensor:
        signal = residual = x.mT.contiguous()
        bias = None
        for index, (snake, convolution) in enumerate(zip(self._snakes, self._convolutions, strict=True)):
            # A pair's result joins the residual stream in the kernel that starts the next pair.
            activation = Activation(bias, residual if index and index % 2 == 0 else None, snake)
            padding = conv_state.padding(signal, convolution.reach, per_frame)
            padded, total, _ = self._kernels.conv_input(signal, activation, convolution.dtype, *padding)
            signal, bias = convolution(padded), convolution.bias
            residual = residual if total is None else total
        return self._kernels.conv_input(signal, Activation(bias, residual), torch.float32, None, (0, 0))[0].mT


class _Upsampling(nn.Module):
    """An upsampling convolution in the type of its weights, between FP32 signals."""

    def __init__(self, plain: Any) -> None:
        super().__init__()
        self.plain, self.kernel_size = plain, plain.kernel_size

    def forward(self, x: Tensor) -> Tensor:
        y = in_weight_dtype(self.plain, x)
        # The blocks read the result frame by frame.
        return y.mT.to(torch.float32, memory_format=torch.contiguous_format).mT


def rounded_parts(hift: nn.Module) -> Iterator[tuple[str, nn.Module, str]]:
    """Yields the site of each part that may be FP16, its parent, and its name there.

    The first and last convolutions and both Fourier transforms stay FP32. They are small, and the last ones make
    exponents and phases.
    """
    for index, level in enumerate(hift.get_submodule("levels").children()):
        blocks = level.get_submodule("blocks")
        yield f"vocoder.{index}.up", level, "up"
        yield f"vocoder.{index}.source_block", level, "source_block"
        yield from ((f"vocoder.{index}.block_{name}", blocks, name) for name, _ in list(blocks.named_children()))


def _rounded_convolutions(hift: nn.Module, precision: Precision) -> list[nn.Module]:
    parts = [parent.get_submodule(name) for site, parent, name in rounded_parts(hift) if site in precision.fp16_sites]
    return [layer for part in parts for layer in part.modules() if isinstance(layer, nn.Conv1d | nn.ConvTranspose1d)]


def round_hift(hift: nn.Module, precision: Precision) -> None:
    """Makes the FP16 convolutions of a plain `hift` FP16, in place, between the casts that an export then records."""
    for layer in _rounded_convolutions(hift, precision):
        layer.half()
        layer.register_forward_pre_hook(lambda layer, inputs: inputs[0].half())
        layer.register_forward_hook(lambda layer, inputs, result: result.float())


def fuse_hift(hift: nn.Module, precision: Precision, kernels: Kernels) -> None:
    """Replaces the upsampling convolutions and residual blocks of `hift` with their fused forms, in place."""
    for layer in _rounded_convolutions(hift, precision):
        layer.half()
    for _, parent, name in rounded_parts(hift):
        part = parent.get_submodule(name)
        parent.register_module(name, _Upsampling(part) if name == "up" else _FusedResBlock(part, kernels))
