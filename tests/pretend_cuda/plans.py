"""A STAND-IN for a TensorRT engine: it runs a real network definition on the pretend device.

TensorRT-RTX infers every shape and type. `NetworkEvaluator` computes the values, or ONNX Runtime does for a parsed
network, and our real plugin is called between the layers. It enforces what NVIDIA documents for profiles, scratch
memory and graph capture. It cannot show that TensorRT builds a plan, or which layers it fuses.
"""

import functools
from types import SimpleNamespace
from typing import NamedTuple

import onnxruntime
import tensorrt_rtx as trt
import torch

from speechrt_build.tensorrt.evaluator import NetworkEvaluator
from tests.pretend_cuda import state
from tests.pretend_cuda.addresses import tensor_at
from tests.pretend_cuda.costs import Cost
from tests.pretend_cuda.tensors import CUDA, note_uses

_DTYPES = {trt.float32: torch.float32, trt.float16: torch.float16, trt.int64: torch.int64, trt.bool: torch.bool}
#: These layers read their operands to compute something else. Any other layer that reads the history copies it.
_PRODUCTS = {"MATRIX_MULTIPLY", "ATTENTION_INPUT"}


class _Layout(NamedTuple):
    shape: tuple
    dtype: object

    @property
    def nbytes(self):
        return torch.Size(self.shape).numel() * self.dtype.itemsize


class Engine:
    """An `ICudaEngine` for a `tensorrt.Network`. `profiles` has the three bounds of each dynamic input, by name."""

    def __init__(self, network, profiles):
        self.network, self.profiles = network, profiles
        self.inputs = {tensor.name: tensor for tensor in map(network.get_input, range(network.num_inputs))}
        self.outputs = {tensor.name: tensor for tensor in map(network.get_output, range(network.num_outputs))}
        self.declared = {name: _Layout(tuple(x.shape), x.dtype) for name, x in (self.inputs | self.outputs).items()}
        self.num_io_tensors, self.num_optimization_profiles = len(self.declared), len(profiles)
        self._layers = list(map(network.get_layer, range(network.num_layers)))
        self._copies = self._layers_that_copy_history()
        self.layouts = functools.cache(self._layouts)
        if network.onnx is not None:
            self.session = onnxruntime.InferenceSession(network.onnx, providers=["CPUExecutionProvider"])
        elif state.device.has_values:
            dtypes = {ours: theirs for theirs, ours in _DTYPES.items()}
            self.steps = NetworkEvaluator(SimpleNamespace(network=network, trt=trt, dtypes=dtypes))._steps

    def get_tensor_name(self, index):
        return list(self.declared)[index]

    def get_tensor_dtype(self, name):
        return self.declared[name].dtype

    def get_tensor_shape(self, name):
        return self.declared[name].shape

    def get_tensor_mode(self, name):
        return trt.TensorIOMode.INPUT if name in self.inputs else trt.TensorIOMode.OUTPUT

    def get_tensor_profile_shape(self, name, index):
        return self.profiles[index][name]

    def create_execution_context(self, strategy):
        assert strategy == trt.ExecutionContextAllocationStrategy.USER_MANAGED
        return _Context(self)

    def copied_history_bytes(self, layouts):
        """Adds up what the layers that copy the history read and write."""
        return sum(layouts[name].nbytes for names in self._copies for name in names)

    def _layers_that_copy_history(self):
        """Follows the past keys and values through the network. Gives the names of each copying layer's tensors."""
        history, copies = {name for name in self.inputs if name.startswith("past_")}, []
        for layer in self._layers if history else ():
            names = [tensor.name for tensor in map(layer.get_input, range(layer.num_inputs)) if tensor is not None]
            if history.intersection(names) and layer.type.name not in _PRODUCTS:
                history.add(layer.get_output(0).name)
                copies.append([*names, layer.get_output(0).name])
        return copies

    def _layouts(self, shapes):
        """Has TensorRT infer the layouts of the tensors that matter here, from the shapes of the inputs."""
        wanted = {*self.outputs, *(name for names in self._copies for name in names)}
        wanted |= {name for call in self.network.plugin_calls for name in call.tensors}
        for name, shape in shapes:
            self.inputs[name].shape = shape
        tensors = [*self.inputs.values(), *(layer.get_output(0) for layer in self._layers)]
        return {x.name: _Layout(tuple(x.shape), x.dtype) for x in tensors if x.is_network_input or x.name in wanted}


class _Context:
    """An `IExecutionContext` with user-managed memory."""

    def __init__(self, engine):
        self._engine, self._profile, self._addresses, self._scratch = engine, 0, {}, (0, 0)
        self._shapes, self._last_run_shapes = {}, None
        self._plugins = [call.load().attach_to_context(None) for call in engine.network.plugin_calls]

    def set_optimization_profile_async(self, index, stream):
        self._profile = index
        return True

    def set_input_shape(self, name, shape):
        low, _, high = self._engine.profiles[self._profile].get(name, [self._engine.declared[name].shape] * 3)
        self._shapes[name] = shape
        return all(least <= size <= most for least, size, most in zip(low, shape, high, strict=True))

    def get_tensor_shape(self, name):
        return self._layouts[name].shape

    def set_tensor_address(self, name, address):
        self._addresses[name] = address
        return address % 256 == 0

    def update_device_memory_size_for_shapes(self):
        """Only a built plan knows this size. The largest tensor stands in for it."""
        return max(layout.nbytes for layout in self._layouts.values())

    def set_device_memory(self, address, size):
        self._scratch = address, size

    def execute_async_v3(self, stream):
        if self._shapes != self._last_run_shapes and state.thread.capture is not None:
            state.device.block("the first run of a context with new shapes")
        shapes = self._last_run_shapes = dict(self._shapes)
        engine, layouts, values = self._engine, self._layouts, {}
        bound = {name: self._tensor(self._addresses[name], layouts[name]) for name in engine.declared}
        assert self._scratch[1] >= self.update_device_memory_size_for_shapes()
        note_uses([*bound.values(), tensor_at(self._scratch[0], [self._scratch[1]], torch.uint8)])
        inputs = {name: bound[name].backing for name in engine.inputs}

        def start():
            assert self._shapes == shapes, "a context changed its shapes after a graph had recorded it"
            values.clear()
            values.update(inputs)

        state.device.launch(Cost(engine.copied_history_bytes(layouts)), start)
        for plugin, call in zip(self._plugins, engine.network.plugin_calls, strict=True):
            self._call_plugin(plugin, call.tensors, values, stream)
        self._compute({name: bound[name] for name in engine.outputs}, values)
        return True

    @property
    def _layouts(self):
        return self._engine.layouts(tuple(sorted(self._shapes.items())))

    def _tensor(self, address, layout):
        return tensor_at(address, layout.shape, _DTYPES[layout.dtype])

    def _call_plugin(self, plugin, names, values, stream):
        layouts = [self._layouts[name] for name in names]
        tensors = [torch.empty(layout.shape, dtype=_DTYPES[layout.dtype], device=CUDA) for layout in layouts]
        self._compute(dict(zip(names[:-1], tensors, strict=False)), values)
        descriptions = [trt.PluginTensorDesc() for _ in layouts]
        for description, layout in zip(descriptions, layouts, strict=True):
            description.dims, description.type = layout.shape, layout.dtype
        addresses = [tensor.data_ptr() for tensor in tensors]
        plugin.enqueue(descriptions[:-1], descriptions[-1:], addresses[:-1], addresses[-1:], 0, stream)
        # The plugin's operands are the plan's activations. All else that its kernels touch stays counted.
        state.device.launch(Cost(-sum(layout.nbytes for layout in layouts)), None)
        result = tensors[-1].backing
        self._launch(lambda: values.update({names[-1]: result.clone()}))

    def _compute(self, targets, values):
        """Fills the targets from the layers that have no value yet."""
        engine, targets = self._engine, {name: tensor.backing for name, tensor in targets.items()}

        def work():
            if engine.network.onnx is not None:
                # A graph's memory must stay resizable, which it would not once NumPy had viewed it.
                results = engine.session.run(list(targets), {name: x.clone().numpy() for name, x in values.items()})
                values.update(zip(targets, map(torch.from_numpy, results), strict=True))
            else:
                steps = (step for step in engine.steps if step.output not in values)
                while not values.keys() >= targets.keys():
                    step = next(steps)
                    values[step.output] = step.result(values)
            for name, target in targets.items():
                target.copy_(values[name])

        self._launch(work)

    def _launch(self, work):
        """The plan's own arithmetic and activations are not counted."""
        state.device.launch(Cost(0), work if state.device.has_values else None)
