"""LLMs and vocoders that overflow FP16, and graphs that go wrong after their capture."""

from dataclasses import replace

import pytest
import torch

from speechrt.backends.cuda_graph import CudaGraphRunner
from speechrt.models.cosyvoice.loader import ModelLoader
from speechrt.models.cosyvoice.precision import FP32
from speechrt_app.loading import converted
from speechrt_build.cosyvoice import graph_checks
from speechrt_build.cosyvoice.audit.llm import audit_llm
from speechrt_build.cosyvoice.audit.vocoder import audit_vocoder
from speechrt_build.cosyvoice.probes import Probes
from speechrt_build.cosyvoice.verification import LLM_LIMITS, check_llm, check_vocoder
from tests.support import CPU, CUDA

pytestmark = pytest.mark.usefixtures("few_steps")

LLM = {"llm.cache", *(f"llm.{layer}.{linear}" for layer in range(2) for linear in ("qkv", "out", "up", "down"))}
VOCODER = {
    f"vocoder.{level}.{part}" for level in range(3) for part in ("up", "source_block", "block_0", "block_1", "block_2")
}
LAYER = "llm.model.model.layers.1."
GAIN = "parametrizations.weight.original0"


def probes_of(checkpoint, file, factors):
    tensors = torch.load(checkpoint / file)
    for name, factor in factors.items():
        tensors[name] = tensors[name] * factor
    torch.save(tensors, checkpoint / file)
    return Probes(converted(checkpoint, out=checkpoint.with_name("out")), CPU, with_long=False)


@pytest.mark.parametrize(
    ("factors", "promoted"),
    [
        ({"mlp.up_proj.weight": 2**17, "mlp.down_proj.weight": 2**-17}, {"llm.1.up", "llm.1.down"}),
        (
            {"self_attn.v_proj.weight": 2**17, "self_attn.v_proj.bias": 2**17, "self_attn.o_proj.weight": 2**-17},
            {"llm.1.qkv", "llm.1.out", "llm.cache"},
        ),
        ({"self_attn.k_proj.bias": 2**15}, {"llm.0.qkv", "llm.1.qkv", "llm.cache"}),
    ],
    ids=["the feed-forward overflows", "the values overflow", "large keys lose their digits"],
)
def test_the_llm_keeps_in_fp32_what_would_fail_verification(quick_checkpoint, factors, promoted):
    probes = probes_of(quick_checkpoint, "llm.pt", {LAYER + name: factor for name, factor in factors.items()})
    sites = audit_llm(probes)
    # Sharp attention also amplifies the rounding of what comes before it.
    assert LLM - set(sites) >= promoted and sites if "k_proj" in str(factors) else LLM - set(sites) == promoted
    candidates = (ModelLoader(probes.fp32.model, CPU, FP32.lowered(fp16)) for fp16 in (sites, LLM))
    audited, naive = (check_llm(candidate, probes, LLM_LIMITS["fp16"]) for candidate in candidates)
    assert audited.fault is None and audited.error > 1e-5 and naive.fault is not None


@pytest.mark.parametrize(
    ("factors", "promoted"),
    [
        ({}, set()),
        ({f"resblocks.4.convs1.0.{GAIN}": 2**18, f"resblocks.4.convs2.0.{GAIN}": 2**-18}, {"vocoder.1.block_1"}),
    ],
    ids=["as seeded", "a block overflows"],
)
def test_the_vocoder_keeps_in_fp32_what_would_fail_verification(quick_checkpoint, factors, promoted):
    probes = probes_of(quick_checkpoint, "hift.pt", factors)
    sites = audit_vocoder(probes)
    assert VOCODER - set(sites) == promoted
    audited, naive = (
        check_vocoder(ModelLoader(probes.fp32.model, CPU, FP32.lowered(fp16)), probes) for fp16 in (sites, VOCODER)
    )
    assert audited.fault is None and audited.error > 1e-5 and (naive.fault is not None) == bool(promoted)


@pytest.mark.parametrize(
    "check", [graph_checks.check_llm_graphs, graph_checks.check_flow_graphs, graph_checks.check_vocoder_graphs]
)
def test_a_graph_that_is_right_only_on_its_warm_up_rows_fails_verification(quick_checkpoint, gpu, monkeypatch, check):
    probes = probes_of(quick_checkpoint, "llm.pt", {})

    def replay_with_a_stale_input(self, graph, inputs, replay=CudaGraphRunner._replay):
        first = next(index for index, value in enumerate(inputs) if not isinstance(value, int))
        return replay(self, graph, [graph.inputs[n].clone() if n == first else x for n, x in enumerate(inputs)])

    monkeypatch.setattr(CudaGraphRunner, "_replay", replay_with_a_stale_input)
    probes.flow[:] = [replace(probe, context=probe.context.cuda()) for probe in probes.flow]
    (result,) = check(ModelLoader(probes.fp32.model, CUDA, kv_slots=2), probes, 1e-2)
    assert "from graphs is" in result.fault
