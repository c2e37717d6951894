"""Chooses between each kernel and its twin, by comparing them on the device."""

from __future__ import annotations

import logging
import os
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from speechrt.errors import first_line, is_out_of_memory
from speechrt.layers.kernels import twins

log = logging.getLogger(__name__)

_SWITCH = "SPEECHRT_KERNELS"
#: The relative L2 distance that a kernel's result may have from its twin's, by the narrowest type involved.
TOLERANCES = {torch.float32: 2e-5, torch.float16: 2e-3}


@dataclass(frozen=True)
class Kernels:
    """The elementwise operations that a network calls. By default they are the twins."""

    add_norm: Callable[..., tuple[Tensor, Tensor | None]] = twins.add_norm
    swiglu: Callable[..., Tensor] = twins.swiglu
    conv_input: Callable[..., tuple[Tensor, Tensor | None, Tensor | None]] = twins.conv_input
    #: True where these are Triton's kernels, and so the attention kernel is worth trying too.
    is_fused: bool = False


TWINS = Kernels()


def kernels_for(device: torch.device) -> Kernels:
    """Returns the Triton kernels on a GPU, unless they are switched off or do not import, and otherwise the twins."""
    if device.type != "cuda" or os.environ.get(_SWITCH) == "0":
        return TWINS
    try:
        from speechrt.layers.kernels import convolution, gating, norm
    except ImportError as error:
        log.warning("the fused kernels need Triton, so the model runs more slowly: %s", first_line(error))
        return TWINS
    return Kernels(
        _Checked(norm.add_norm, twins.add_norm),
        _Checked(gating.swiglu, twins.swiglu),
        _Checked(convolution.conv_input, twins.conv_input),
        is_fused=True,
    )


def passes(name: str, check: Callable[[], None]) -> bool:
    """Returns whether a kernel's check passes, and warns if it does not. Running out of memory is still an error."""
    try:
        check()
    except Exception as error:  # Triton's errors have no common base. It also needs a C compiler.
        if is_out_of_memory(error):
            raise
        log.warning("the %s kernel gives way to its slower twin: %s", name, first_line(error))
        return False
    return True


def require_close(actual: Tensor, expected: Tensor, tolerance: float) -> None:
    actual, expected = actual.double(), expected.double()
    if not (actual - expected).norm() <= tolerance * expected.norm():
        raise RuntimeError("its result is not the twin's")


class _Checked:
    """A kernel that is compared with its twin at the first call of each variant, which warm-up makes at load.

    Triton compiles a variant for each set of types, widths and options. After one fails, the twin takes every call.
    """

    def __init__(self, kernel: Callable[..., Any], twin: Callable[..., Any]) -> None:
        self._kernel, self._twin = kernel, twin
        self._passed: set[Hashable] = set()

    def __call__(self, *args: Any) -> Any:
        variant = _variant(args)
        if self._kernel is not self._twin and variant not in self._passed:
            twin_result = self._twin(*args)
            results = _tensors(twin_result)
            # A call that overflows proves nothing, and a capture cannot wait for a comparison.
            if torch.cuda.is_current_stream_capturing() or not all(result.isfinite().all() for result in results):
                return twin_result
            if passes(self._twin.__name__, lambda: self._compare(args, results)):
                self._passed.add(variant)
            else:
                self._kernel = self._twin
        return self._kernel(*args)

    def _compare(self, args: Sequence[Any], twin_results: list[Tensor]) -> None:
        expected = [result.clone() for result in twin_results]
        for result in twin_results:
            # A result may be a buffer among the arguments, which the kernel has to fill again.
            if any(result is buffer for arg in args if isinstance(arg, twins.Carry) for buffer in arg):
                result.fill_(torch.nan)
        for actual, wanted in zip(_tensors(self._kernel(*args)), expected, strict=True):
            require_close(actual, wanted, TOLERANCES[wanted.dtype])


def _variant(value: Any) -> Hashable:
    """Returns a key for the types, widths and options in a kernel's arguments."""
    if isinstance(value, Tensor):
        return value.dtype, value.shape[-1] if value.is_floating_point() else None
    return tuple(map(_variant, value)) if isinstance(value, tuple | list) else value


def _tensors(results: Tensor | Sequence[Tensor | None]) -> list[Tensor]:
    return [results] if isinstance(results, Tensor) else [result for result in results if result is not None]
