"""`Estimator` in fewer kernels, with products that may be packed or INT8."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from speechrt.layers.convolution import FrameConvolution, pack_convolutions
from speechrt.layers.kernels.selection import Kernels
from speechrt.layers.kernels.twins import Activation, Norm
from speechrt.layers.linear import Linear, LinearFactory, SplitFp16Linear
from speechrt.layers.residual import ResidualStream
from speechrt.models.cosyvoice.config import FlowConfig
from speechrt.models.cosyvoice.flow.dit import Dit
from speechrt.models.cosyvoice.flow.estimator import Estimator, EstimatorInputs, FusedFlowAttention
from speechrt.models.cosyvoice.precision import Precision, linear_site


class _Block:
    """With fused kernels, a DiT's block is seven launches."""

    def __init__(self, plain: nn.Module, index: int, config: FlowConfig, make: LinearFactory, splits: bool) -> None:
        """With `splits`, the product that gives the queries and keys is a `SplitFp16Linear`."""

        def joined(*layers: str) -> Linear:
            linears: list[Any] = list(map(plain.get_submodule, layers))
            weight = torch.cat([linear.weight for linear in linears])
            bias = None if linears[0].bias is None else torch.cat([linear.bias for linear in linears])
            if splits and "q" in layers:
                return SplitFp16Linear(weight, bias)
            return make(linear_site("estimator", index, "".join(layers)), weight, bias)

        self._index, self._config, self._splits = index, config, splits
        is_one_type = plain.get_parameter("q.weight").dtype == plain.get_parameter("v.weight").dtype
        # The first product gives the values too, if they have the type of the queries and keys.
        self._qk = joined("q", "k", "v") if is_one_type else joined("q", "k")
        self._values = None if is_one_type else joined("v")
        self._out, self._up, self._down = joined("out"), joined("up"), joined("down")

    def __call__(
        self, stream: ResidualStream, modulation: Tensor, inputs: EstimatorInputs, history: FusedFlowAttention
    ) -> None:
        """The modulation's scales have had their 1 added."""
        config, by_head = self._config, (*inputs.x.shape[:2], -1, self._config.heads, self._config.head_dim)
        shift, scale, gate, ff_shift, ff_scale, ff_gate = modulation.unbind()
        dtype = self._qk.input_dtype if self._values is None else torch.float32
        h = stream.normed(Norm(scale, shift, config.norm_eps), dtype, self._splits)
        projected = self._qk(h).view(by_head)
        # The last third of a split input is its plain rounding to FP16.
        values = projected if self._values is None else self._values(h[:, -config.dim :]).view(by_head)
        rotary = None if config.unet_levels else (inputs.cos, inputs.sin)
        mixed = history.rotate_and_attend(self._index, projected[:, :, :2], values[:, :, -1], rotary, inputs.mask)
        stream.add(self._out(mixed.flatten(0, 1)), gate)
        h = stream.normed(Norm(ff_scale, ff_shift, config.norm_eps), self._up.input_dtype)
        stream.add(self._down(self._up.with_gelu(h, config.gelu)), ff_gate)


class FusedEstimator:
    """An `EstimatorNetwork`. It takes the blocks out of `plain` one by one, so that memory never holds both forms."""

    #: The type in which a stream keeps what its causal convolutions last read.
    tails_dtype = torch.float32

    def __init__(self, plain: Estimator, precision: Precision, make: LinearFactory, kernels: Kernels) -> None:
        config, is_gpu = plain.config, plain.get_parameter("project.weight").is_cuda
        self._blocks = [
            _Block(plain.blocks.pop(0), index, config, make, splits=is_gpu and precision.is_fp16("split", index))
            for index in range(config.depth)
        ]
        self._ends, self._config, self._kernels = plain, config, kernels
        pack_convolutions(plain)

    def __call__(self, inputs: EstimatorInputs, history: FusedFlowAttention) -> tuple[Tensor, Tensor | None]:
        modulation = self._modulation(inputs)

        def blocks(layers: range, x: Tensor) -> Tensor:
            stream = ResidualStream(x.flatten(0, 1).contiguous(), self._kernels)
            for layer in layers:
                self._blocks[layer](stream, modulation[layer], inputs, history)
            return stream.value().view(x.shape)

        return self._ends.around(inputs, blocks)

    def _modulation(self, inputs: EstimatorInputs) -> Tensor:
        modulation = inputs.modulation[: 6 * len(self._blocks)].unflatten(0, (-1, 6)).clone()
        modulation[:, 1::3].add_(1)
        return modulation


class FusedDit(FusedEstimator):
    """For a GPU: the DiT's position convolutions and its final norm use the kernels too."""

    def __init__(self, plain: Dit, precision: Precision, make: LinearFactory, kernels: Kernels) -> None:
        super().__init__(plain, precision, make, kernels)
        self._embed, self._project = plain.embed, plain.project
        self._position = [FrameConvolution(layer) for layer in plain.position if isinstance(layer, nn.Conv1d)]
        self.tails_dtype = self._position[0].dtype

    def __call__(self, inputs: EstimatorInputs, history: FusedFlowAttention) -> tuple[Tensor, Tensor | None]:
        """It hands the convolutions' tails to the history itself, so it returns no signals."""
        config, conv_input = self._config, self._kernels.conv_input
        signal = embedded = self._embed(torch.cat([inputs.x, inputs.context], -1))
        activation = Activation()
        for index, convolution in enumerate(self._position):
            carry = history.carry(slice(index * config.dim, (index + 1) * config.dim))
            signal = convolution(conv_input(signal, activation, convolution.dtype, carry, (0, 0))[0])
            activation = Activation(bias=convolution.bias, mish=True)
        stream = ResidualStream(embedded.flatten(0, 1), self._kernels)
        stream.add(conv_input(signal, activation, signal.dtype, None, (0, 0))[0].flatten(0, 1))

        for block, modulation in zip(self._blocks, self._modulation(inputs), strict=True):
            block(stream, modulation, inputs, history)
        final = Norm(1 + inputs.modulation[-2], inputs.modulation[-1], config.norm_eps)
        return self._project(stream.normed(final, torch.float32)).view(inputs.x.shape), None
