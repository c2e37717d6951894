"""Closing a worker does not wait for a long step."""

import threading
import time
from contextlib import nullcontext

import onnx
import pytest
import torch

from speechrt.backends.onnx_runner import OnnxRunner
from speechrt.pipeline.worker import Worker
from tests.runtime.pipeline.test_scheduler import Player

#: This graph adds to a number ten million times, which takes ONNX Runtime many seconds in one call.
LONG_LOOP = """
<ir_version: 8, opset_import: ["" : 17]>
long_loop (float[1] x) => (float[1] y) {
    count = Constant <value = int64 {10000000}> ()
    y = Loop (count, "", x) <body = turn (int64 i, bool goes_on, float[1] a) => (bool still, float[1] b) {
        still = Identity (goes_on)
        b = Add (a, x)
    }>
}
"""


def in_torch(folder):
    def network(output):
        give_up_at = time.monotonic() + 20
        while time.monotonic() < give_up_at:
            torch.ones(100).sum()
        output += 1

    return network


def in_onnx(folder):
    onnx.save(onnx.parser.parse_model(LONG_LOOP), folder / "loop.onnx")
    runner = OnnxRunner(folder / "loop.onnx", torch.device("cpu"))
    return lambda output: runner.run({"x": torch.ones(1)}, {"y": output})


@pytest.mark.parametrize("make_network", [in_torch, in_onnx])
def test_a_long_step_is_interrupted_and_its_stage_is_still_closed(tmp_path, make_network):
    network, output = make_network(tmp_path), torch.zeros(1)
    stage, began, closed = Player(), threading.Event(), threading.Event()

    def run(batch):
        began.set()
        network(output)
        return []

    stage.run, stage.close = run, closed.set
    stage.start("a")
    worker = Worker([stage], lambda messages: None, nullcontext)
    assert began.wait(30)
    worker.close()
    assert closed.is_set() and output.item() == 0
