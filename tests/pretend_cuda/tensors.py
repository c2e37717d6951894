"""Tensors that say `cuda:0`, and the one function through which all their operators run."""

import functools
from typing import NamedTuple

import torch
from torch._prims_common import suggest_memory_format
from torch.nn.functional import gelu

from tests.pretend_cuda import generators, state
from tests.pretend_cuda.costs import ATTENTION, CONVOLUTIONS, PRODUCTS, Cost, cost_of, size_of

CUDA = torch.device("cuda", 0)

#: PyTorch writes these in terms of other operators, but on a GPU each is one kernel.
_FUSED = {ATTENTION, "rms_norm", "layer_norm", *CONVOLUTIONS}
_NO_KERNEL = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"}
#: These read values on the host, or need them for the shape of their result.
_WAITS = {"_local_scalar_dense", "equal", "allclose", "nonzero", "masked_select", "_unique2", "repeat_interleave"}
#: Without values, a tensor of integers is still computed up to this size. Block tables and positions are.
_MAX_KNOWN = 1 << 14
_NESTED = torch.Tensor, list, tuple, dict


class CudaTensor(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, values, base=None):
        """`values` is a CPU tensor, or a meta tensor if there are none. A view shares the memory of its `base`."""
        with torch._C._InferenceMode(torch.is_inference_mode_enabled() if base is None else base.is_inference()):
            tensor = torch.Tensor._make_wrapper_subclass(
                cls, values.shape, values.stride(), values.storage_offset(), dtype=values.dtype, device=CUDA
            )
        tensor.backing, tensor.allocation = values, state.Allocation(values) if base is None else base.allocation
        return tensor

    @classmethod
    def __torch_dispatch__(cls, operator, types, args=(), kwargs=None):
        return dispatch(operator, args, kwargs or {})

    def __repr__(self):
        return f"CudaTensor({self.backing!r})"

    def tolist(self):
        return self.cpu().tolist()

    def numpy(self):
        raise TypeError("can't convert cuda:0 device type tensor to numpy. Use Tensor.cpu() first")


def pin_memory(tensor):
    pinned = tensor.clone()
    pinned.is_pretend_pinned = True
    return pinned


def mapped(function, value):
    """Applies `function` to each tensor among nested arguments, and keeps named tuples as they are."""
    if isinstance(value, torch.Tensor):
        return function(value)
    if isinstance(value, dict):
        return {key: mapped(function, item) for key, item in value.items()} if value else value
    if not isinstance(value, _NESTED):
        return value
    items = [mapped(function, item) if isinstance(item, _NESTED) else item for item in value]
    return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)


def tensors_in(value):
    found = []
    for item in value if isinstance(value, list | tuple) else [value]:
        if isinstance(item, torch.Tensor):
            found.append(item)
        elif isinstance(item, list | tuple):
            found += tensors_in(item)
    return found


def unwrapped(value):
    """A tensor on the host is copied, as CUDA copies a scalar or a pinned buffer when the launch is made."""
    return mapped(lambda tensor: tensor.backing if isinstance(tensor, CudaTensor) else tensor.clone(), value)


def note_uses(tensors):
    if state.thread.capture is not None:
        for tensor in tensors:
            if isinstance(tensor, CudaTensor):
                state.thread.capture.uses(tensor.allocation)


class _Operator(NamedTuple):
    name: str
    is_composite: bool
    is_view: bool
    is_in_place: bool


@functools.cache
def _describe(operator):
    name = operator.__name__.partition(".")[0]
    has_composite = torch._C._dispatch_has_kernel_for_dispatch_key(operator.name(), "CompositeImplicitAutograd")
    is_view = operator.is_view or name in ("_unsafe_view", "detach_")
    return _Operator(name, has_composite and name not in _FUSED, is_view, operator._schema.is_mutable)


def dispatch(operator, args, kwargs):
    name, is_composite, is_view, is_in_place = _describe(operator)
    if is_composite:
        return operator._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)
    if is_view:
        return mapped(lambda view: CudaTensor(view, args[0]), operator(args[0].backing, *args[1:], **kwargs))
    if name in ("copy_", "_to_copy") and (result := _transfer(operator, args, kwargs)) is not None:
        return result
    inputs = tensors_in([*args, *(value for key, value in kwargs.items() if key != "out")])
    _check_rules(name, args, kwargs, inputs)
    note_uses([*inputs, kwargs.get("out")])
    plain_args, plain_kwargs = unwrapped(args), unwrapped(kwargs)
    if "device" in kwargs:
        plain_kwargs |= {"device": "cpu", "pin_memory": False}
    if name in _WAITS or (name in ("index", "index_put_") and _has_mask(args[1])):
        state.device.block(name)
        return _run_now(operator, args, plain_args, plain_kwargs)

    plain_inputs = tensors_in(plain_args)
    if is_in_place:
        results = kwargs.get("out", args[0])
    else:
        has_values = functools.partial(_has_values, plain_inputs)
        results = _new_results(_result_layouts(operator, plain_args, plain_kwargs), has_values)
    outputs = [result.backing for result in tensors_in(results)]
    if name not in _NO_KERNEL and any(output.numel() for output in outputs):

        def work():
            computed = _compute(operator, plain_args, plain_kwargs)
            for output, value in zip(outputs, tensors_in(computed), strict=True) if not is_in_place else ():
                output.copy_(value)

        is_known = not any(tensor.is_meta for tensor in (*outputs, *plain_inputs))
        state.device.launch(cost_of(name, plain_inputs, outputs), work if is_known else None)
    return results if operator._schema.returns else None


def _check_rules(name, args, kwargs, inputs):
    if (generator := kwargs.get("generator")) is not None:
        generators.check_use_on_device(generator)
    if name in PRODUCTS and not inputs[0].is_floating_point():
        raise RuntimeError(f'"{name}_cuda" not implemented for {inputs[0].dtype}')
    if name in (*PRODUCTS, *CONVOLUTIONS, ATTENTION) and len({x.dtype for x in inputs} - {torch.bool}) > 1:
        raise RuntimeError(f"expected the operands of {name} to have the same dtype")
    on_host = [tensor for tensor in inputs if not isinstance(tensor, CudaTensor) and tensor.dim()]
    if not on_host or name.endswith("_like") or name.startswith("new_"):
        return
    if name in ("index", "index_put_") and isinstance(args[0], CudaTensor):
        state.device.block(f"{name} with a tensor on the host")
    else:
        raise RuntimeError(f"Expected all tensors to be on the same device, but found cuda:0 and cpu ({name})")


def _has_mask(indices):
    return any(index is not None and index.dtype == torch.bool for index in indices)


def _transfer(operator, args, kwargs):
    """Copies between the host and the device. It gives None for a copy within the device."""
    if operator is torch.ops.aten._to_copy.default:
        source, goes_to_device = args[0], torch.device(kwargs.get("device") or args[0].device).type == "cuda"
        if goes_to_device == isinstance(source, CudaTensor):
            return None
        target = torch.empty(source.shape, dtype=kwargs.get("dtype") or source.dtype, device=kwargs["device"])
        non_blocking = kwargs.get("non_blocking", False)
    else:
        (target, source), non_blocking = args[:2], len(args) > 2 and args[2]
        if isinstance(target, CudaTensor) == isinstance(source, CudaTensor):
            return None
    if isinstance(source, CudaTensor):
        state.device.block("a copy to the host")
        return target.copy_(_made_up(source) if source.backing.is_meta else source.backing)
    if state.thread.capture is not None or not (non_blocking and hasattr(source, "is_pretend_pinned")):
        state.device.block("a copy from the host")
    else:
        state.device.launch(Cost(size_of(source)), None)
    if not target.backing.is_meta:
        target.backing.copy_(source)
    return target


def _made_up(tensor):
    """What is read from a tensor without values: true, a small number, or a speech token that is not silent."""
    return torch.full(tensor.shape, 1 / 8 if tensor.is_floating_point() else 7).to(tensor.dtype)


def _run_now(operator, args, plain_args, plain_kwargs):
    """Runs an operator whose result's shape, or whose result itself, the host has waited for."""
    if _describe(operator).is_in_place:
        if not args[0].backing.is_meta:
            operator(*plain_args, **plain_kwargs)
        return args[0]
    plain_args = mapped(lambda tensor: _made_up(tensor) if tensor.is_meta else tensor, plain_args)
    if not state.device.has_values and _describe(operator).name in ("equal", "allclose"):
        return True
    result = operator(*plain_args, **plain_kwargs)
    return mapped(lambda values: CudaTensor(values if _has_values([], values) else values.to("meta")), result)


def _has_values(inputs, layout):
    if state.device.has_values:
        return True
    return layout.dtype == torch.int64 and layout.numel() <= _MAX_KNOWN and not any(x.is_meta for x in inputs)


def _new_results(layouts, has_values):
    def new(layout):
        device = "cpu" if has_values(layout) else "meta"
        return CudaTensor(torch.empty_strided(layout.shape, layout.stride(), dtype=layout.dtype, device=device))

    return mapped(new, layouts)


_LAYOUTS = {}


def _result_layouts(operator, args, kwargs):
    """Gives the results as meta tensors. They are cached, since many of PyTorch's shape functions are slow."""
    kwargs = {key: "meta" if key == "device" else value for key, value in kwargs.items() if key != "generator"}
    key = operator, _signature(args), _signature(list(kwargs.items()))
    if key not in _LAYOUTS:
        args, kwargs = mapped(_on_meta, (args, kwargs))
        _LAYOUTS[key] = _compute(operator, args, kwargs | ({"generator": None} if "generator" in str(operator) else {}))
    return _LAYOUTS[key]


def _signature(value):
    if isinstance(value, torch.Tensor):
        return value.shape, value.stride(), value.dtype
    return tuple(map(_signature, value)) if isinstance(value, list | tuple) else (type(value), value)


def _on_meta(tensor):
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")


def _compute(operator, args, kwargs):
    """Products round as on a GPU: FP16 operands and results, and FP32 sums."""
    name = _describe(operator).name
    if name not in (*PRODUCTS, *CONVOLUTIONS, ATTENTION):
        return operator(*args, **kwargs)
    dtype = args[0].dtype
    args, kwargs = mapped(lambda x: x.float() if x.dtype == torch.float16 else x, (args, kwargs))
    if operator is torch.ops.aten.mm.dtype:
        return torch.mm(*args[:2]).to(args[2])
    if name == "_addmm_activation":  # on a CPU it would be the exact GELU
        assert kwargs["use_gelu"]
        return gelu(torch.addmm(*args), approximate="tanh").to(dtype)
    result = operator(*args, **kwargs).to(dtype)
    # cuDNN writes channels-last if either operand is, which PyTorch's shape function does not know.
    if name in CONVOLUTIONS and torch.channels_last in map(suggest_memory_format, args[:2]):
        return result.contiguous(memory_format=torch.channels_last)
    return result
