"""Counts one solve on a TensorRT plan. The real runner and plugin drive a stand-in for the plan of the real network."""

import statistics
import time
from unittest import mock

from speechrt.models.cosyvoice.config import Config
from speechrt.models.cosyvoice.precision import Precision
from speechrt_build.cosyvoice.audit.estimator import faster_attentions
from tests.gpu_budgets.figures import STREAMS
from tests.helpers.drawn_models import with_estimator_plan
from tests.helpers.stage_calls import flow_block
from tests.pretend_cuda import graphs, tensorrt, tensors

_TIMED_SOLVES = 15


def of_tensorrt_flow(device, deployment):
    """Gives the figures of the plan that a build tries first, and the bytes of the two that it can fall back to."""
    config = Config.from_dict(deployment.model.config).flow
    plain = Precision(frozenset(deployment.manifest.fp16_sites))
    first, fused = faster_attentions(plain, config.depth, has_plugins=True).values()
    found = {}
    for name, precision in (("tensorrt_flow", first), ("tensorrt_fused_flow", fused), ("tensorrt_plain_flow", plain)):
        with tensorrt.installed():
            stage = with_estimator_plan(deployment, precision).load_stage("flow")
            with flow_block(stage, deployment, STREAMS) as solve:
                before = device.counts.copy()
                solve()
                counts = device.counts - before
            assert counts["replays"] == 1 and not counts["captures"]
            found[f"{name}_eager_kernels"] = counts["eager_kernels"]
            found[f"{name}_gb"] = counts["bytes"] / 1e9
            if precision is first:
                found[f"{name}_python_ms"] = _python_ms(deployment, stage)
            del stage, solve  # Two flow caches would not fit on the device.
    return found


def _python_ms(deployment, stage):
    """Measures the stage's processor time for one solve, less the time that the pretend device takes for its work."""
    pretending = [0.0]

    def untimed(function):
        def call(*args):
            before, started = pretending[0], time.thread_time()
            try:
                return function(*args)
            finally:
                pretending[0] = before + time.thread_time() - started

        return call

    seconds = []
    with (
        mock.patch.object(tensors, "dispatch", untimed(tensors.dispatch)),
        mock.patch.object(graphs.Graph, "replay", untimed(graphs.Graph.replay)),
        flow_block(stage, deployment, STREAMS) as solve,
    ):
        for _ in range(_TIMED_SOLVES):
            pretending[0], started = 0.0, time.thread_time()
            solve()
            seconds.append(time.thread_time() - started - pretending[0])
    return 1000 * statistics.median(seconds)
