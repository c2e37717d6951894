"""A TEST DOUBLE, not TensorRT-LLM: the calls that speechrt makes, with the meaning that they have in its source.

It runs on the CPU in PyTorch, so it proves our side of each call only. tests/gpu runs the real library.
"""

import contextlib
from types import SimpleNamespace

import torch

from tensorrt_llm import functional
from tensorrt_llm.functional import Tensor as Tensor

#: What `build_engine` returns, to a `Runner` that executes it.
ENGINES = {}


class Parameter:
    def __init__(self, *, shape, dtype):
        self._shape, self._dtype, self._stored, self._tensor = shape, getattr(torch, dtype), None, None

    @property
    def value(self):
        self._tensor = self._tensor or functional.constant(self._stored.numpy())
        return self._tensor

    @value.setter
    def value(self, stored):
        assert (stored.shape, stored.dtype) == (self._shape, self._dtype)
        self._stored = stored


class Module:
    def __init__(self):
        self._parameters = {}

    def register_parameter(self, name, param):
        self._parameters[name] = param

    def named_parameters(self):
        yield from self._parameters.items()

    def __call__(self):
        return self.forward()


class Network:
    can_be_captured = False

    def __init__(self):
        self.tensors, self.outputs, self.ranges = [], {}, {}

    def set_named_parameters(self, named_parameters):
        self.parameters = dict(named_parameters)

    def run(self, inputs, outputs):
        values = {}
        for tensor in self.tensors:
            values[tensor] = tensor.compute(inputs, values)
        for name, target in outputs.items():
            assert values[self.outputs[name]].dtype == target.dtype
            target.copy_(values[self.outputs[name]])


class Builder:
    def create_network(self):
        return Network()

    def create_builder_config(self, precision, strongly_typed):
        import tensorrt as trt

        assert strongly_typed
        self._logger = trt.Logger(trt.Logger.INTERNAL_ERROR)
        self._builder = trt.Builder(self._logger)
        return SimpleNamespace(trt_builder_config=self._builder.create_builder_config())

    def build_engine(self, network, builder_config):
        import tensorrt as trt

        assert all(parameter._tensor for parameter in network.parameters.values()), "a weight is unused"
        network.has_tf32 = builder_config.trt_builder_config.get_flag(trt.BuilderFlag.TF32)
        plan = f"plan {len(ENGINES)}".encode()
        ENGINES[plan] = network
        return plan


@contextlib.contextmanager
def net_guard(network):
    functional.NETWORKS.append(network)
    yield
    functional.NETWORKS.pop()


def default_net():
    return functional.NETWORKS[-1]


def default_trtnet():
    return SimpleNamespace(add_attention=functional.TrtAttention, add_plugin_v3=functional.TrtPlugin)
