import gc
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import pytest

from speechrt import InputError, Speech
from speechrt.kv_cache.memory_plan import PROCESS_BYTES, MemoryNeeds, MemoryPlan, plan_for_gpu
from speechrt.models.cosyvoice.precision import Precision
from speechrt.models.spec import model_family
from speechrt.pipeline.messages import Audio, Begin, Done, Prefill, Start
from speechrt_app.serving.triton.addresses import Addresses
from speechrt_app.serving.triton.server import TritonServer
from tests import pretend_cuda
from tests.helpers.drawn_models import drawn_deployment, with_estimator_plan
from tests.helpers.serving import settings_of
from tests.helpers.stage_calls import voice_of, with_memory_plan
from tests.support import LATENT, SEEDED, drive, needs_no_gpu, slow

GIB = 1 << 30
NEEDS = MemoryNeeds(weights=2 * GIB, workspace=3 * GIB, slot=GIB // 16, has_flow_cache=True)


@pytest.mark.parametrize("free_gib", [8, 24, 80])
@pytest.mark.parametrize("has_flow_cache", [True, False])
def test_the_plan_fits_what_is_free(free_gib, has_flow_cache):
    plan = plan_for_gpu(replace(NEEDS, has_flow_cache=has_flow_cache), free_gib * GIB, 3, None)
    caches = plan.kv_slots * NEEDS.slot + plan.cache_bytes * has_flow_cache
    assert 0 < caches <= (free_gib - 5) * GIB - 3 * PROCESS_BYTES
    assert (plan.kv_slots == 128) == (free_gib == 80 or (free_gib == 24 and not has_flow_cache))


def test_a_gpu_with_no_room_for_caches_still_gets_a_slot_and_a_warning(caplog):
    assert plan_for_gpu(NEEDS, 4 * GIB, 1, None) == MemoryPlan(0, 1) and caplog.records[-1].levelname == "WARNING"


def test_the_users_budget_is_kept_or_refused_with_what_is_left():
    assert plan_for_gpu(NEEDS, 24 * GIB, 1, 18 * GIB) == MemoryPlan(18 * GIB, 4)
    with pytest.raises(InputError, match=r"19\.0 GiB, but the GPU has 18\.2 GiB left.*--cache-gib"):
        plan_for_gpu(NEEDS, 24 * GIB, 1, 19 * GIB)


def test_tritons_processes_all_get_the_plan_that_the_launcher_made(pretend_gpu, tmp_path):
    deployment = drawn_deployment(SEEDED, tmp_path)
    expected, server = deployment.memory_plan(processes=3), TritonServer(deployment, Addresses())
    pretend_gpu.take(70 * GIB)  # as when one process has loaded, or a dead one has not yet let go
    server.write_models(tmp_path / "models", tmp_path / "table")
    launch = settings_of(tmp_path / "models/cosyvoice3_flow").launch
    assert MemoryPlan(**launch.memory) == expected != deployment.memory_plan(processes=3)


@contextmanager
def no_collection():
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


@needs_no_gpu
@pytest.mark.parametrize("name", [SEEDED, *LATENT])
def test_a_closed_engine_holds_no_memory_even_while_it_is_referred_to(name, tmp_path):
    with pretend_cuda.installed(has_values=False) as device:
        deployment = drawn_deployment(name, tmp_path, steps=2)
        request = model_family(deployment.model.family).bench_request
        with no_collection():
            with deployment.engine() as engine:
                assert Speech.join(engine._core.submit(request(deployment.model, 0.5, 1, 0))).seconds > 0
                assert device.used_bytes > 1 << 20
            assert device.used_bytes == 0


def heaviest_work(deployment, frontend):
    """Returns unstreamed requests of the longest text, which make the largest calls outside the graphs."""
    if deployment.model.family.startswith("cosyvoice"):
        voice, lengths = voice_of(deployment, 1), [2200, *[250] * 9]
        pieces = [
            (Begin(str(n), voice, False), Prefill(str(n), np.ones(2000, np.int64), count, count))
            for n, count in enumerate(lengths)
        ]
        return [message for begin, segment in pieces for message in (begin, segment, Done(begin.request_id))]
    bench_request = model_family(deployment.model.family).bench_request
    request = replace(bench_request(deployment.model, 3, 30, 0), stream=False)
    return drive(frontend, [Start(str(n), request) for n in range(32)])


@needs_no_gpu
@pytest.mark.parametrize("family", ["cosyvoice3", slow("cosyvoice2"), slow("voxcpm2"), slow("vibevoice")])
def test_full_size_stages_stay_within_their_plan_on_a_24_gib_gpu(family, tmp_path):
    with pretend_cuda.installed(24 * GIB, has_values=False) as device:
        # The Euler steps reuse one another's memory, and `block_bytes` has the cache's share of them.
        deployment = with_memory_plan(drawn_deployment(f"random:{family}", tmp_path, steps=2), processes=3)
        frontend, *stages = (deployment.load_stage(name) for name in deployment.family.stage_names)
        messages = heaviest_work(deployment, frontend)
        # Each stage has a thread or a process, and its allocator keeps the most that it has used.
        workspace = 0
        for stage in stages:
            stage.warm_up()
            device.peak_bytes = device.used_bytes
            messages = drive(stage, messages)
            workspace += device.peak_bytes - device.used_bytes
        assert sum(isinstance(m, Done) for m in messages) >= 10 and any(isinstance(m, Audio) for m in messages)
        needs, plan = model_family(family).memory_needs(deployment), deployment.memory
        planned = needs.weights + needs.workspace + plan.kv_slots * needs.slot + plan.cache_bytes * needs.has_flow_cache
        print(f"{family}: {(device.used_bytes + workspace) / GIB:.2f} GiB of {planned / GIB:.2f} planned")
        assert 0.7 * planned < device.used_bytes + workspace <= planned


@needs_no_gpu
@pytest.mark.slow
def test_the_workspace_grows_by_what_a_plan_without_the_plugin_copies(tmp_path):
    """The stand-in does not know how much scratch memory TensorRT asks for, so this covers our own buffers."""
    pytest.importorskip("tensorrt_rtx")
    from tests.pretend_cuda import tensorrt

    def used_and_planned(precision):
        planned = with_memory_plan(with_estimator_plan(deployment, precision), processes=3)
        stage = planned.load_stage("flow")
        loaded = device.peak_bytes = device.used_bytes
        stage.warm_up()
        assert stage._solver.is_graphed
        return np.array([device.peak_bytes - loaded, planned.family.memory_needs(planned).workspace]) / GIB

    with pretend_cuda.installed(24 * GIB, has_values=False) as device, tensorrt.installed():
        deployment = drawn_deployment("random:cosyvoice3", tmp_path, steps=1)
        plain = Precision(frozenset(deployment.manifest.fp16_sites))
        paged, copying = map(used_and_planned, (plain.lowered(["paged"]), plain))
    print(f"GiB used and planned: {paged} with the plugin, {copying} without")
    more_used, more_planned = copying - paged
    assert paged[0] < paged[1] and 0.7 * more_planned < more_used <= more_planned
