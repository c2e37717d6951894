"""`Estimator` in fewer kernels, with linear layers that may be packed or INT8."""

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
    """One transformer block. With fused kernels, a DiT's block is seven launches."""

    def __init__(
        self, plain: nn.Module, index: int, config: FlowConfig, make_linear: LinearFactory, splits_qk: bool
    ) -> None:
        """With `splits_qk`, the linear layer for the queries and keys is a `SplitFp16Linear`."""

        def joined(*layers: str) -> Linear:
            linears: list[Any] = list(map(plain.get_submodule, layers))
            weight = torch.cat([linear.weight for linear in linears])
            bias = None if linears[0].bias is None else torch.cat([linear.bias for linear in linears])
            if splits_qk and "q" in layers:
                return SplitFp16Linear(weight, bias)
            return make_linear(linear_site("estimator", index, "".join(layers)), weight, bias)

        self._index = index
        self._config = config
        self._splits_qk = splits_qk
        is_one_type = plain.get_parameter("q.weight").dtype == plain.get_parameter("v.weight").dtype
        # The first linear layer gives the values too, if they have the type of the queries and keys.
        self._qk = joined("q", "k", "v") if is_one_type else joined("q", "k")
        self._values = None if is_one_type else joined("v")
        self._out, self._up, self._down = joined("out"), joined("up"), joined("down")

    def __call__(
        self, stream: ResidualStream, modulation: Tensor, inputs: EstimatorInputs, attention: FusedFlowAttention
    ) -> None:
        """Adds the block's results to `stream`. The scales in `modulation` must have had 1 added."""
        config = self._config
        by_head = (*inputs.x.shape[:2], -1, config.heads, config.head_dim)
        shift, scale, gate, ff_shift, ff_scale, ff_gate = modulation.unbind()
        dtype = self._qk.input_dtype if self._values is None else torch.float32
        h = stream.normed(Norm(scale, shift, config.norm_eps), dtype, self._splits_qk)
        projected = self._qk(h).view(by_head)
        # The last third of a split input is its plain rounding to FP16.
        values = projected if self._values is None else self._values(h[:, -config.dim :]).view(by_head)
        rotary = None if config.unet_levels else (inputs.cos, inputs.sin)
        mixed = attention.rotate_and_attend(self._index, projected[:, :, :2], values[:, :, -1], rotary, inputs.mask)
        stream.add(self._out(mixed.flatten(0, 1)), gate)
        h = stream.normed(Norm(ff_scale, ff_shift, config.norm_eps), self._up.input_dtype)
        stream.add(self._down(self._up.with_gelu(h, config.gelu)), ff_gate)


class FusedEstimator:
    """An `EstimatorNetwork` that runs fused blocks, and leaves the rest of the network to `plain`.

    It takes the blocks out of `plain` one by one, so that memory never holds both forms.
    """

    #: A stream keeps the last inputs of its causal convolutions in this type.
    tails_dtype = torch.float32

    def __init__(self, plain: Estimator, precision: Precision, make_linear: LinearFactory, kernels: Kernels) -> None:
        self._config = config = plain.config
        self._kernels = kernels
        self._ends = plain
        is_gpu = plain.get_parameter("project.weight").is_cuda
        self._blocks = [
            _Block(plain.blocks.pop(0), index, config, make_linear, is_gpu and precision.is_fp16("split", index))
            for index in range(config.depth)
        ]
        pack_convolutions(plain)

    def __call__(self, inputs: EstimatorInputs, attention: FusedFlowAttention) -> tuple[Tensor, Tensor | None]:
        modulation = self._modulation(inputs)

        def blocks(layers: range, x: Tensor) -> Tensor:
            stream = ResidualStream(x.flatten(0, 1).contiguous(), self._kernels)
            for layer in layers:
                self._blocks[layer](stream, modulation[layer], inputs, attention)
            return stream.value().view(x.shape)

        return self._ends.around(inputs, blocks)

    def _modulation(self, inputs: EstimatorInputs) -> Tensor:
        modulation = inputs.modulation[: 6 * len(self._blocks)].unflatten(0, (-1, 6)).clone()
        modulation[:, 1::3].add_(1)
        return modulation


class FusedDit(FusedEstimator):
    """A `FusedEstimator` for a GPU, in which the DiT's position convolutions and final norm use the kernels too."""

    def __init__(self, plain: Dit, precision: Precision, make_linear: LinearFactory, kernels: Kernels) -> None:
        super().__init__(plain, precision, make_linear, kernels)
        self._embed, self._project = plain.embed, plain.project
        self._position = [FrameConvolution(layer) for layer in plain.position if isinstance(layer, nn.Conv1d)]
        self.tails_dtype = self._position[0].dtype

    def __call__(self, inputs: EstimatorInputs, attention: FusedFlowAttention) -> tuple[Tensor, Tensor | None]:
        """Returns the velocity and no signals, since it stores the convolutions' tails through `attention.carry`."""
        config, conv_input = self._config, self._kernels.conv_input
        signal = embedded = self._embed(torch.cat([inputs.x, inputs.context], -1))
        activation = Activation()
        for index, convolution in enumerate(self._position):
            carry = attention.carry(slice(index * config.dim, (index + 1) * config.dim))
            signal = convolution(conv_input(signal, activation, convolution.dtype, carry, (0, 0))[0])
            activation = Activation(bias=convolution.bias, mish=True)
        stream = ResidualStream(embedded.flatten(0, 1), self._kernels)
        stream.add(conv_input(signal, activation, signal.dtype, None, (0, 0))[0].flatten(0, 1))

        for block, modulation in zip(self._blocks, self._modulation(inputs), strict=True):
            block(stream, modulation, inputs, attention)
        final = Norm(1 + inputs.modulation[-2], inputs.modulation[-1], config.norm_eps)
        return self._project(stream.normed(final, torch.float32)).view(inputs.x.shape), None
