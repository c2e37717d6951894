"""Test double. Each call is recorded for replay, and tried at once on two examples to find its type and shape."""

from collections import OrderedDict
from types import SimpleNamespace

import torch
from torch.nn import functional as nn

NETWORKS = []


class Tensor:
    def __init__(self, name=None, dtype=None, shape=None, dim_range=None, is_network_input=True, **wrapped):
        if not is_network_input:
            assert wrapped["network"] is NETWORKS[-1]
            self._record(lambda x: x, [wrapped["trt_tensor"]])
            return
        assert isinstance(dim_range, OrderedDict) and len(dim_range) == len(shape)
        for size, (axis, ranges) in zip(shape, dim_range.items(), strict=True):
            assert NETWORKS[-1].ranges.setdefault(axis, ranges) == ranges, "axes of one name are tied"
            assert all(len(entry) == 3 if size == -1 else entry == size for entry in ranges)
        sizes = [(r[0][:2] if size == -1 else (size, size)) for size, r in zip(shape, dim_range.values(), strict=True)]
        self.examples = [torch.ones(example, dtype=getattr(torch, dtype)) for example in zip(*sizes, strict=True)]

        def read(inputs, values):
            assert inputs[name].dtype == self.dtype
            assert all(size in (-1, real) for size, real in zip(shape, inputs[name].shape, strict=True))
            return inputs[name]

        self.compute = read
        NETWORKS[-1].tensors.append(self)

    def _record(self, operation, operands):
        self.examples = [operation(*(operand.examples[index] for operand in operands)) for index in range(2)]
        self.compute = lambda inputs, values: operation(*(values[operand] for operand in operands))
        NETWORKS[-1].tensors.append(self)
        return self

    @property
    def shape(self):
        return tuple(a if a == b else -1 for a, b in zip(*(x.shape for x in self.examples), strict=True))

    @property
    def dtype(self):
        return self.examples[0].dtype

    @property
    def trt_tensor(self):
        return self

    def mark_output(self, name):
        NETWORKS[-1].outputs[name] = self


def _layer(operation, *operands):
    return Tensor.__new__(Tensor)._record(operation, operands)


def _typed(operation, *operands):
    """Strongly typed: one type in, the same type out, and FP32 inside."""
    (dtype,) = {operand.dtype for operand in operands}
    return _layer(lambda *values: operation(*(value.float() for value in values)).to(dtype), *operands)


def constant(ndarray):
    assert ndarray.flags.c_contiguous
    tensor = _layer(lambda: torch.from_numpy(ndarray))
    tensor.is_constant = True
    return tensor


def cast(input, dtype):
    return _layer(lambda x: x.to(getattr(torch, dtype)), input)


def add(left, right):
    return _typed(torch.add, left, right)


def sub(left, right):
    return _typed(torch.sub, left, right)


def mul(left, right):
    return _typed(torch.mul, left, right)


def matmul(input, mat2, transb=False, use_fp32_acc=True):
    assert use_fp32_acc
    return _typed(lambda a, b: a @ (b.mT if transb else b), input, mat2)


def conv1d(input, weight, bias, groups):
    assert weight.is_constant and bias.is_constant
    return _typed(lambda x, w, b: nn.conv2d(x[..., None], w, b, groups=groups)[..., 0], input, weight, bias)


def activation(input, act_type):
    return _typed({"GELU_ERF": nn.gelu}[act_type.name], input)


def gelu(x):
    return _typed(lambda x: nn.gelu(x, approximate="tanh"), x)


def softplus(input, beta, threshold):
    return _typed(lambda x: nn.softplus(x, beta, threshold), input)


def tanh(input):
    return _typed(torch.tanh, input)


def softmax(input, dim):
    return _typed(lambda x: x.softmax(dim), input)


def layer_norm(input, normalized_shape, weight, bias, eps):
    return _typed(lambda x, w, b: nn.layer_norm(x, (normalized_shape,), w, b, eps), input, weight, bias)


def where(condition, left, right):
    assert condition.dtype == torch.bool and left.dtype == right.dtype
    return _layer(torch.where, condition, left, right)


def shape(input, dim):
    return _layer(lambda x: torch.tensor(x.shape[dim]), input)


def concat(inputs, dim=0):
    tensors = [_layer(lambda x=x: torch.tensor(x)) if isinstance(x, int) else x for x in inputs]
    assert len({tensor.dtype for tensor in tensors}) == 1
    return _layer(lambda *parts: torch.cat([torch.atleast_1d(part) for part in parts], dim), *tensors)


def slice(input, starts, sizes):
    def cut(x, starts, sizes):
        for axis, (start, size) in enumerate(zip(starts.tolist(), sizes.tolist(), strict=True)):
            x = x.narrow(axis, start, size)
        return x

    return _layer(cut, input, starts if isinstance(starts, Tensor) else concat(starts), sizes)


def view(input, shape, zero_is_placeholder):
    assert zero_is_placeholder
    return _layer(lambda x: x.reshape([size or x.shape[axis] for axis, size in enumerate(shape)]), input)


def permute(input, dims):
    return _layer(lambda x: x.permute(dims), input)


class TrtAttention:
    """TensorRT's `IAttention`, which scales nothing."""

    def __init__(self, query, key, value, norm_op, causal):
        assert norm_op.name == "SOFTMAX" and not causal and {x.dtype for x in (query, key, value)} == {torch.float16}
        self._operands = query, key, value

    def get_output(self, index):
        def attend(query, key, value, mask):
            return nn.scaled_dot_product_attention(query.float(), key.float(), value.float(), mask, scale=1).half()

        return _layer(attend, *self._operands, self.mask)


class TrtPlugin:
    """TensorRT's `IPluginV3Layer` with one output, shaped like its last input. Its pointers are to host memory."""

    def __init__(self, inputs, shape_inputs, plugin):
        assert not shape_inputs
        self._inputs, self._plugin = inputs, plugin

    def get_output(self, index):
        import tensorrt as trt

        def enqueue(*inputs):
            tensors = [*(x.contiguous() for x in inputs), torch.zeros(inputs[-1].shape, dtype=inputs[-1].dtype)]
            types = {torch.float32: trt.float32, torch.float16: trt.float16}
            layouts = [SimpleNamespace(dims=x.shape, type=types[x.dtype]) for x in tensors]
            addresses = [x.data_ptr() for x in tensors]
            self._plugin.enqueue(layouts[:-1], layouts[-1:], addresses[:-1], addresses[-1:], 0, 0)
            return tensors[-1]

        return _layer(enqueue, *self._inputs)
