"""A STAND-IN for the `tensorrt` module on the pretend device.

It is TensorRT-RTX's real bindings, except that a network takes plugins, a build only keeps its network, and the
runtime gives a `plans.Engine`.
"""

import contextlib
import functools
import sys
from types import ModuleType, SimpleNamespace
from typing import NamedTuple

import pytest
import tensorrt_rtx as trt

from tests.pretend_cuda import addresses, graphs
from tests.pretend_cuda.plans import Engine

#: Each plan's bytes are a key to its engine.
ENGINES = {}
#: A real build copies the weights. Here a network outlives its builder, so they are kept.
_WEIGHTS = []


class _PluginCall(NamedTuple):
    plugin: object
    #: The names of its inputs, and then of its output.
    tensors: list

    def load(self):
        """Makes the plugin again from its serialized fields, through the real registry, as loading a plan does."""
        name, version, namespace = self.plugin.plugin_name, self.plugin.plugin_version, self.plugin.plugin_namespace
        creator = trt.get_plugin_registry().get_creator(name, version, namespace)
        return creator.create_plugin(name, self.plugin.get_fields_to_serialize(), trt.TensorRTPhase.RUNTIME)


class Network:
    """A real `INetworkDefinition`, in which a cast of a plugin's last input holds the place of its output."""

    def __init__(self, real):
        self.real, self.plugin_calls, self.onnx, self.parser = real, [], None, None

    def __getattr__(self, name):
        return getattr(self.real, name)

    def add_plugin_v3(self, inputs, shape_inputs, plugin):
        (dtype,) = plugin.get_output_data_types([tensor.dtype for tensor in inputs])
        layer = self.real.add_cast(inputs[-1], dtype)
        self.plugin_calls.append(_PluginCall(plugin, [tensor.name for tensor in (*inputs, layer.get_output(0))]))
        return layer


class _Builder:
    def __init__(self, logger):
        self._real, self._profiles = trt.Builder(logger), []
        self.create_builder_config = self._real.create_builder_config

    def create_network(self, flags):
        return Network(self._real.create_network(flags))

    def create_optimization_profile(self):
        self._profiles.append(self._real.create_optimization_profile())
        return self._profiles[-1]

    def build_serialized_network(self, network, config):
        inputs = [tensor for tensor in map(network.get_input, range(network.num_inputs)) if -1 in tuple(tensor.shape)]
        profiles = [{x.name: list(map(tuple, profile.get_shape(x.name))) for x in inputs} for profile in self._profiles]
        ENGINES[plan := f"pretend plan {len(ENGINES)}".encode()] = Engine(network, profiles)
        return plan


def _parser(network, logger):
    network.parser = trt.OnnxParser(network.real, logger)

    def parse(onnx):
        network.onnx = onnx
        return network.parser.parse(onnx)

    return SimpleNamespace(parse=parse, get_error=network.parser.get_error)


def _weights(array):
    _WEIGHTS.append(array)
    return trt.Weights(array)


@functools.cache
def _module(has_plugins):
    module = ModuleType("tensorrt")
    vars(module).update(vars(trt), Builder=_Builder, OnnxParser=_parser, Weights=_weights)
    module.Runtime = lambda logger: SimpleNamespace(deserialize_cuda_engine=ENGINES.get)
    module.INetworkDefinition = Network if has_plugins else trt.INetworkDefinition
    del module.IRuntimeCache
    return module


@contextlib.contextmanager
def installed(has_plugins=True):
    """Makes `tensorrt` importable, while the pretend device is installed. Its plans are lost afterwards."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, "tensorrt", _module(has_plugins))
        patch.setattr("torch.cuda.ExternalStream", lambda stream, device: graphs.Stream())
        addresses.install(patch)
        try:
            yield
        finally:
            ENGINES.clear()
            _WEIGHTS.clear()
