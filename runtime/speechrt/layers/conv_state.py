"""The state of a network of causal convolutions, packed into one vector per row."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn.functional import pad

from speechrt.layers.kernels.twins import Carry


class ConvState:
    """The state of a network's causal convolutions during one chunk.

    Each convolution, in call order, gets its tail (the inputs that came before the chunk) and leaves its next tail.
    Rows may be padded on the right, so each row's next tails end at that row's `frames`.
    """

    def __init__(self, packed: Tensor | None, frames: Tensor) -> None:
        """`packed` [B, size] is an earlier call's `pack()`, or None for silence. `frames` is [B]."""
        self._packed = packed
        self._frames = frames
        self._offset = 0
        self._next: list[Tensor] = []
        self._kept_steps: dict[tuple[int, int], Tensor] = {}

    def prepend(self, x: Tensor, length: int, per_frame: int) -> Tensor:
        """Puts the next tail, of `length` steps, before x [B, C, T]. The signal has `per_frame` steps to a frame."""
        if not length:
            return x
        channels = int(x.shape[1])  # The cast keeps this a plain number while tracing.
        tail = self._read_tail(x, channels, length)
        # A packed convolution's result is channels-last, and the next convolution is fastest if it stays so.
        if x.stride(1) == 1 < x.stride(2):
            x = torch.cat([tail.transpose(1, 2), x.transpose(1, 2)], 1).transpose(1, 2)
        else:
            x = torch.cat([tail, x], 2)
        if (length, per_frame) not in self._kept_steps:
            steps = self._frames[:, None, None] * per_frame + torch.arange(length, device=x.device)
            self._kept_steps[length, per_frame] = steps
        self._next.append(x.gather(2, self._kept_steps[length, per_frame].expand(-1, channels, -1)).flatten(1))
        return x

    def padding(self, x: Tensor, length: int, per_frame: int) -> tuple[Carry | None, tuple[int, int]]:
        """Returns the last two arguments with which `conv_input` does what `prepend` does, for x [B, T, C]."""
        if not length:
            return None, (0, 0)
        tail = self._read_tail(x, x.shape[2], length)
        next_tail = tail.new_empty(tail.shape)
        self._next.append(next_tail.flatten(1))
        return Carry(tail.mT, next_tail.mT, self._frames, per_frame), (0, 0)

    def pack(self) -> Tensor:
        """Returns the next tails of all convolutions as one tensor [B, size]."""
        return torch.cat(self._next, 1)

    def _read_tail(self, x: Tensor, channels: int, length: int) -> Tensor:
        """Returns the next convolution's tail, [B, channels, length]."""
        if self._packed is None:
            return x.new_zeros(x.shape[0], channels, length)
        first, self._offset = self._offset, self._offset + channels * length
        return self._packed[:, first : self._offset].reshape(-1, channels, length)


class CentredPadding(ConvState):
    """A stand-in for `ConvState` that runs the same convolutions non-causally, with silence on both sides."""

    def __init__(self) -> None:
        pass

    def prepend(self, x: Tensor, length: int, per_frame: int) -> Tensor:
        sides = length // 2, length - length // 2
        return pad(x.mT, (0, 0, *sides)).mT if x.stride(1) == 1 < x.stride(2) else pad(x, sides)

    def padding(self, x: Tensor, length: int, per_frame: int) -> tuple[Carry | None, tuple[int, int]]:
        return None, (length // 2, length - length // 2)


class CausalConv(torch.nn.Conv1d):
    """A convolution that takes its left padding from a `ConvState`."""

    def after(self, conv_state: ConvState, x: Tensor, per_frame: int) -> Tensor:
        """Convolves x [B, C, T] as the continuation of the signal that `conv_state` remembers."""
        return self(conv_state.prepend(x, (self.kernel_size[0] - 1) * self.dilation[0], per_frame))
