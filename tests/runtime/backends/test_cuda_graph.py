from dataclasses import replace

import pytest
import torch

from speechrt import Speech
from speechrt.backends import cuda_graph as graphs_module
from speechrt.backends.cuda_graph import Concatenated, CudaGraphRunner
from speechrt.models.spec import model_family
from speechrt_app.loading import LoadOptions, deploy
from tests.support import CUDA, FEW_STEPS, SEEDED, VOX, assert_close

pytestmark = pytest.mark.usefixtures("pretend_gpu")


def test_there_is_a_graph_for_each_shape_and_plain_argument(pretend_gpu):
    graphs, calls = CudaGraphRunner("test", CUDA), []

    def step(x, power):
        calls.append(x)
        return (x**power,)

    for value in (2.0, 3.0, 4.0):
        for size, power in ((1, 2), (2, 2), (2, 3)):
            assert graphs.run(step, torch.full((size,), value), power)[0].tolist() == [value**power] * size
    assert (pretend_gpu.counts["captures"], len(calls)) == (3, 6)


def test_inputs_reach_a_graph_without_a_wait_from_the_host_the_device_and_in_pieces(pretend_gpu):
    graphs, one = CudaGraphRunner("test", CUDA), torch.ones(1, device=CUDA)
    for value in (1.0, 2.0):
        before = pretend_gpu.counts["blocking_copies"]
        inputs = torch.full((2,), value), 10 * value * one, Concatenated([100 * value * one, 0 * one])
        (result,) = graphs.run(lambda *terms: (sum(terms),), *inputs)
    assert pretend_gpu.counts["blocking_copies"] == before and result.tolist() == [222, 22]


@pytest.mark.parametrize("fault", ["waits", "is wrong"])
def test_a_graph_that_fails_gives_way_to_the_eager_step(caplog, fault):
    def step(x):
        if not torch.cuda.is_current_stream_capturing():
            return (x + 1,)
        return (x + x.item() if fault == "waits" else x + 2,)

    graphs = CudaGraphRunner("flow", CUDA)
    assert [graphs.run(step, torch.full((1,), value))[0].item() for value in (1.0, 2.0)] == [2, 3]
    assert not graphs.is_on and caplog.text.count("the flow runs without CUDA graphs") == 1


@pytest.mark.parametrize("earlier_graphs", [0, 1])
def test_a_capture_that_runs_out_of_memory_is_tried_again_and_costs_no_other_graph(
    pretend_gpu, monkeypatch, earlier_graphs
):
    graphs = CudaGraphRunner("flow", CUDA)
    now, is_short = [0.0], False
    monkeypatch.setattr(graphs_module, "time", type("Clock", (), {"monotonic": lambda: now[0]}))

    def step(x):
        if is_short and torch.cuda.is_current_stream_capturing():
            pretend_gpu.take(pretend_gpu.memory_bytes + 1)
        return (x + 1,)

    for _ in range(earlier_graphs):
        graphs.run(step, torch.ones(1))
    is_short = True
    assert [graphs.run(step, torch.ones(2))[0].tolist() for _ in range(3)] == [[2, 2]] * 3
    assert (len(graphs._graphs), pretend_gpu.counts["captures"]) == (earlier_graphs, earlier_graphs + 1)
    now[0], is_short = 11, False
    assert [graphs.run(step, torch.ones(2))[0].tolist() for _ in range(2)] == [[2, 2]] * 2
    assert graphs.is_on and len(graphs._graphs) == earlier_graphs + 1


@pytest.mark.parametrize("name", [SEEDED, VOX])
def test_an_engine_with_graphs_switched_off_captures_none_and_gives_the_same_speech(gpu, monkeypatch, tmp_path, name):
    options = LoadOptions(name, backend="torch", precision="fp32", out=tmp_path / "out", cache_gib=0.5, steps=FEW_STEPS)
    deployment = deploy(options)
    bench_request = model_family(deployment.model.family).bench_request
    request = replace(bench_request(deployment.model, 1.6, 1, 0), stream=True)

    def streamed(switch):
        monkeypatch.setenv("SPEECHRT_CUDA_GRAPHS", switch)
        gpu.captured = gpu.replayed = 0
        with deployment.engine(warm=True) as engine:
            chunks = list(engine._core.submit(request))
        assert len(chunks) > 1
        return Speech.join(chunks).samples

    actual = streamed("0")
    assert (gpu.captured, gpu.replayed) == (0, 0)
    expected = streamed("1")
    assert gpu.captured > 0 and gpu.replayed > 0
    assert abs(expected).max() > 0.01
    assert_close(actual, expected, 1e-3)
