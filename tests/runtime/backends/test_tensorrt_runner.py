"""Tests how the runner chooses profiles, splits batches and keeps contexts, on a stand-in for TensorRT and CUDA.

tests/gpu runs the real libraries.
"""

import ctypes
import sys
from types import SimpleNamespace
from unittest.mock import MagicMock, create_autospec

import pytest
import torch

from speechrt import ModelError, SynthesisError
from speechrt.backends import tensorrt_runner
from speechrt.backends.tensorrt_runner import TensorRTRunner
from tests.support import CPU

trt = pytest.importorskip("tensorrt_rtx")

PROFILES = [[(1, 1), (2, 3), (2, 3)], [(1, 1), (1, 8), (1, 8)]]


def doubling_context(calls):
    """Returns an execution context that computes y = 2 x, and has only the methods that the real class has."""
    context, shapes, addresses = create_autospec(trt.IExecutionContext, instance=True), {}, {}
    context.set_input_shape.side_effect = lambda name, shape: shapes.update({name: shape}) or True
    context.get_tensor_shape.side_effect = lambda name: shapes["x"]
    context.set_tensor_address.side_effect = lambda name, address: addresses.update({name: address}) or True
    context.update_device_memory_size_for_shapes.return_value = 1024

    def execute(stream):
        x, y = ((ctypes.c_float * (shapes["x"][0] * shapes["x"][1])).from_address(addresses[name]) for name in "xy")
        y[:] = [2 * value for value in x]
        calls.append((context.set_optimization_profile_async.call_args.args[0], shapes["x"]))
        return True

    context.execute_async_v3.side_effect = execute
    return context


@pytest.fixture
def runner(monkeypatch, tmp_path):
    engine, calls = create_autospec(trt.ICudaEngine, instance=True), []
    engine.num_io_tensors, engine.num_optimization_profiles = 2, len(PROFILES)
    engine.get_tensor_name.side_effect = "xy".__getitem__
    engine.get_tensor_dtype.return_value, engine.get_tensor_shape.return_value = trt.float32, (-1, -1)
    engine.get_tensor_mode.side_effect = {"x": trt.TensorIOMode.INPUT, "y": trt.TensorIOMode.OUTPUT}.get
    engine.get_tensor_profile_shape.side_effect = lambda name, index: PROFILES[index]
    engine.create_execution_context.side_effect = lambda strategy: doubling_context(calls)
    engine.create_runtime_config.return_value = create_autospec(trt.IRuntimeConfig, instance=True, spec_set=True)
    runtime = SimpleNamespace(deserialize_cuda_engine=lambda plan: engine)
    monkeypatch.setitem(sys.modules, "stand_in", SimpleNamespace(**{**vars(trt), "Runtime": lambda logger: runtime}))
    monkeypatch.setattr(torch.cuda, "Stream", MagicMock())
    monkeypatch.setattr(torch.cuda, "current_stream", MagicMock())
    (tmp_path / "plan").touch()
    return TensorRTRunner(tmp_path / "plan", "stand_in", CPU), calls


@pytest.mark.parametrize(
    ("shape", "expected"),
    [((2, 3), [(0, (2, 3))]), ((5, 3), [(0, (2, 3)), (0, (2, 3)), (0, (1, 3))]), ((2, 8), [(1, (1, 8))] * 2)],
)
def test_it_picks_a_profile_and_splits_a_large_batch(runner, shape, expected):
    x, y = torch.rand(shape[::-1]).T, torch.zeros(shape)
    runner[0].run({"x": x}, {"y": y})
    assert torch.equal(y, 2 * x)
    assert runner[1] == expected


def test_it_repeats_a_row_that_is_fewer_than_the_plan_takes(runner):
    runner[0]._profiles[0]["x"][0] = (2, 1)
    x, y = torch.rand(3, 3), torch.zeros(3, 3)
    runner[0].run({"x": x}, {"y": y})
    assert torch.equal(y, 2 * x) and runner[1] == [(0, (2, 3))] * 2


def test_a_profile_that_takes_the_whole_batch_is_preferred_to_a_split(runner):
    runner[0]._profiles[1]["x"][2] = (5, 8)
    runner[0].run({"x": torch.ones(5, 3)}, {"y": torch.ones(5, 3)})
    assert runner[1] == [(1, (5, 3))]


@pytest.mark.parametrize(("is_for_graph", "shapes"), [(False, [4]), (True, [1, 1])])
def test_a_context_that_a_graph_holds_is_given_its_shapes_and_memory_once(runner, monkeypatch, is_for_graph, shapes):
    monkeypatch.setattr(tensorrt_runner, "is_making_graph", lambda: is_for_graph)
    for rows in (1, 2, 1, 2):
        x, y = torch.rand(rows, 3), torch.zeros(rows, 3)
        runner[0].run({"x": x}, {"y": y})
        assert torch.equal(y, 2 * x)
    contexts = [context.execution for context in runner[0]._contexts.values()]
    assert [context.set_input_shape.call_count for context in contexts] == shapes
    assert [context.set_device_memory.call_count for context in contexts] == shapes
    (settings,) = runner[0]._engine.create_execution_context.call_args.args
    if is_for_graph:
        assert settings.dynamic_shapes_kernel_specialization_strategy.name == "EAGER"
        assert contexts[0].set_device_memory.call_args == contexts[1].set_device_memory.call_args


def test_it_refuses_what_the_plan_was_not_built_for(runner):
    with pytest.raises(SynthesisError, match=r"x of shape \[1, 9\] is outside"):
        runner[0].run({"x": torch.ones(1, 9)}, {"y": torch.ones(1, 9)})
    with pytest.raises(ModelError, match="speechrt build"):
        runner[0].run({"x": torch.ones(1, 1).half()}, {"y": torch.ones(1, 1)})
    with pytest.raises(SynthesisError, match="could not produce y"):
        runner[0].run({"x": torch.ones(1, 1)}, {"y": torch.ones(1, 2)})
    assert runner[1] == []
