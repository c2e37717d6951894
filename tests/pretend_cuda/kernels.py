"""Launches of Triton-language kernels on the pretend device. Each counts as one, with the bytes that it touches."""

import functools
import inspect
import math
import threading

import torch

from speechrt.layers.kernels import twins
from tests.helpers import attention_oracle
from tests.pretend_cuda import state
from tests.pretend_cuda.costs import Cost, size_of
from tests.pretend_cuda.tensors import CudaTensor, note_uses, tensors_in, unwrapped

# The interpreter patches Triton's language module while it runs.
_INTERPRETER = threading.Lock()


def install(patch):
    from speechrt.layers.kernels import attention, convolution, gating, norm

    for module, kernel in [
        (attention, "attention_kernel"),
        (convolution, "conv_input_kernel"),
        (gating, "swiglu_kernel"),
        (norm, "add_norm_kernel"),
    ]:
        patch.setattr(module, kernel, _Kernel(kernel, getattr(module, kernel)))
    for module, twin in [
        (attention, attention_oracle.paged_attention),
        (attention, attention_oracle.slot_attention),
        (convolution, twins.conv_input),
        (gating, twins.swiglu),
        (norm, twins.add_norm),
    ]:
        patch.setattr(module, twin.__name__, functools.partial(_with_twin, getattr(module, twin.__name__), twin))


class _Kernel:
    def __init__(self, name, kernel):
        self._name, self._kernel, self._parameters = name, kernel, list(inspect.signature(kernel.fn).parameters)

    def __getitem__(self, grid):
        return functools.partial(self._launch, grid)

    def _launch(self, grid, *args, **constants):
        if not all(isinstance(tensor, CudaTensor) for tensor in tensors_in(args)):
            raise ValueError("Pointer argument cannot be accessed from Triton (cpu tensor?)")
        note_uses(args)
        args = unwrapped(args)
        if self._name == "attention_kernel":
            cost = _attention_cost(dict(zip(self._parameters, args, strict=False)), constants)
        else:
            cost = Cost(sum(map(size_of, tensors_in(args))))

        def interpret():
            with _INTERPRETER:
                self._kernel[grid](*args, **constants)

        state.device.launch(cost, interpret if state.device.interprets else None)


def _with_twin(launcher, twin, *args):
    """The real launcher makes the results and the launch. Unless the kernel is interpreted, its twin fills them."""
    results = launcher(*args)
    if state.device.has_values and not state.device.interprets:
        plain_args, outputs = unwrapped(args), unwrapped(tensors_in(results))

        def work():
            for output, value in zip(outputs, tensors_in(twin(*plain_args)), strict=True):
                output.copy_(value)

        if state.thread.capture is None:
            work()
        else:
            state.thread.capture.steps.append(work)
    return results


def _attention_cost(arguments, constants):
    """Each row reads its own history, even where rows share a voice's blocks, and writes the frames that it keeps."""
    queries, keys, values, cos, counts = (arguments[name] for name in ("queries", "keys", "values", "cos", "counts"))
    rows, frames = queries.shape[:2]
    fixed = sum(map(size_of, (queries, keys, values, arguments["out"]))) + (0 if cos is None else 2 * size_of(cos))
    cache = [tensor for tensor in (arguments["past_keys"], arguments["past_values"]) if tensor is not None]
    frame_bytes = math.prod(keys.shape[2:]) * sum(tensor.element_size() for tensor in cache)
    is_fp16 = all(tensor.dtype == torch.float16 for tensor in cache or [keys])
    arithmetic = torch.float16 if is_fp16 else "tf32x3" if constants["FP32_DOT"] == "tf32x3" else torch.float32
    is_paged = arguments["table"] is not None

    def cost():
        past, kept = 0, 0
        if is_paged:
            past, _, _, kept = (rows // len(counts) * total for total in counts.sum(0).tolist())
        elif cache:
            past, kept = int(counts[:, 0].sum()), rows * frames
        flops = 4 * queries.numel() * (past // rows + frames)
        return Cost(fixed + (past + kept) * frame_bytes, flops, arithmetic)

    # With values, a replay frees its intermediate results, so the history is counted only on a device without.
    return Cost(fixed) if state.device.has_values else cost
