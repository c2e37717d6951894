"""One planted fault of each kind that the pretend device is there to catch, and its counts on known work."""

import pytest
import torch

from speechrt.layers.kernels import twins
from tests import pretend_cuda
from tests.support import CUDA, needs_no_gpu

pytestmark = needs_no_gpu


@pytest.fixture
def x(pretend_gpu):
    with torch.inference_mode():
        yield torch.arange(4.0, device=CUDA)


def captured(step, pool=None):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.stream(torch.cuda.Stream()):
        graph.capture_begin(pool)
        try:
            return graph, step()
        finally:
            graph.capture_end()


def launch_on_the_host(x):
    from speechrt.layers.kernels.gating import swiglu

    swiglu(x.cpu()[None], torch.float32)


FAULTS = {
    "a tensor left on the host": (lambda x: x + torch.ones(4), "same device"),
    "a host tensor indexed from the device": (lambda x: torch.ones(4)[x.long()], "same device"),
    "a host tensor given to a kernel": (launch_on_the_host, "cpu tensor"),
    "numpy without a copy": (lambda x: x.numpy(), "can't convert cuda:0"),
    "a product of integers": (lambda x: x.long()[None] @ x.long()[:, None], "not implemented"),
    "a product of two types": (lambda x: x.half()[None] @ x[:, None], "same dtype"),
    "the host's generator on the device": (lambda x: x.normal_(generator=torch.Generator()), "Expected a 'cuda'"),
    "the device's generator on the host": (
        lambda x: torch.randn(1, generator=torch.Generator(CUDA)),
        "Expected a 'cpu'",
    ),
    "a capture on the default stream": (lambda x: torch.cuda.CUDAGraph().capture_begin(), "non-default stream"),
    "more memory than there is": (lambda x: pretend_cuda.state.device.take(80 << 30), "out of memory"),
}
FAULTS_IN_A_CAPTURE = {
    "reading a value": lambda x: x.sum().item(),
    "a copy to the host": lambda x: x.cpu(),
    "a copy from the host": lambda x: torch.tensor([1.0], device=CUDA),
    "an index on the host": lambda x: x[torch.tensor([1, 2])],
    "a mask as an index": lambda x: x[x > 0],
    "waiting for a stream": lambda x: torch.cuda.current_stream().synchronize(),
    "a generator that the graph does not know": lambda x: x.normal_(generator=torch.Generator(CUDA)),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_it_refuses(x, fault):
    action, message = FAULTS[fault]
    with pytest.raises((RuntimeError, TypeError, ValueError), match=message):
        action(x)


@pytest.mark.parametrize("fault", FAULTS_IN_A_CAPTURE)
def test_it_refuses_only_in_a_capture(x, fault):
    FAULTS_IN_A_CAPTURE[fault](x)
    with pytest.raises(RuntimeError, match="captur"):
        captured(lambda: FAULTS_IN_A_CAPTURE[fault](x))


def test_a_capture_runs_nothing_and_a_replay_has_only_the_addresses_and_numbers_that_it_saw(x):
    held = {"input": x, "factor": 2}
    graph, result = captured(lambda: (held["input"].add_(1) * held["factor"]).neg())
    assert x.tolist() == [0, 1, 2, 3] and result.isnan().all()
    held.update(input=torch.zeros_like(x), factor=3)
    graph.replay()
    graph.replay()
    assert result.tolist() == [-4, -6, -8, -10]


def test_a_graph_whose_tensor_was_replaced_reads_freed_memory(x):
    cache = [x + 1]
    graph, _ = captured(lambda: cache[0] * 2)
    cache[0] = torch.zeros(8, device=CUDA)
    with pytest.raises(RuntimeError, match="illegal memory access"):
        graph.replay()


def test_graphs_of_one_pool_overwrite_each_others_results_and_the_pool_ends_with_them(x):
    pool = torch.cuda.graph_pool_handle()
    (first, result), (second, _) = (captured(lambda: x + 1, pool) for _ in range(2))
    first.replay()
    assert result.tolist() == [1, 2, 3, 4]
    second.replay()
    assert result.isnan().all()
    del first, second
    with pytest.raises(RuntimeError, match="ended with its last graph"):
        captured(lambda: x + 1, pool)


@pytest.mark.parametrize("has_values", [True, False])
def test_it_counts_known_work(has_values):
    from speechrt.layers.kernels import gating

    with pretend_cuda.installed(has_values=has_values) as device, torch.inference_mode():
        x, weight = (torch.ones(shape, dtype=torch.float16, device=CUDA) for shape in ((8, 64), (32, 64)))
        assert device.used_bytes == 2 * 40 * 64
        device.counts.clear()
        graph, result = captured(lambda: gating.swiglu(torch.nn.functional.linear(x, weight), torch.float32).T)
        x.copy_(torch.ones(8, 64, dtype=torch.float16).pin_memory(), non_blocking=True)
        graph.replay()
        values = result.cpu()
        moved = 2 * 8 * 64 + 2 * (40 * 64 + 8 * 32) + (2 * 8 * 32 + 4 * 8 * 16)
        counts = {"captures": 1, "replays": 1, "eager_kernels": 1, "graph_kernels": 2, "blocking_copies": 1}
        assert device.counts == counts | {
            "bytes": moved,
            "flops": 2 * 8 * 64 * 32,
            "modelled_seconds": pytest.approx(8e-6, rel=0.01),
        }
        assert not has_values or values.T.equal(twins.swiglu(torch.full((8, 32), 64.0), torch.float32))
    assert not torch.cuda.is_available()
