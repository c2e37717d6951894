"""Checkpoints that overflow FP16, on `torch` and in the real TensorRT-RTX network evaluated on the CPU."""

from types import SimpleNamespace

import pytest
import torch

from speechrt.layers.attention import split_heads
from speechrt.models.cosyvoice.flow.paged_attention import PagedAttention
from speechrt.models.cosyvoice.loader import ModelLoader
from speechrt.models.cosyvoice.precision import FP32, Precision, site
from speechrt_build.cosyvoice.audit.estimator import _promote, audit, with_fused_attention
from speechrt_build.cosyvoice.flow_trace import first_fault
from speechrt_build.cosyvoice.probes import Probes
from speechrt_build.cosyvoice.verification import MIXED_LIMITS, check_vocoder, compare_flow, verify_flow
from speechrt_convert.cosyvoice.seeded import write_checkpoint
from tests.helpers.reference_flow import call_estimator, evaluated, reference_voice
from tests.support import CPU, QUICK, flow_stage, mel_of, relative_error, run_flow, scaled

LAYERS = range(QUICK.dit_depth)
MIXED = Precision.mixed(QUICK.dit_depth)
FP32_SOFTMAX_ONLY = MIXED.lowered([site("residual"), *(site("scores", layer) for layer in LAYERS)])
ALL_FP16 = FP32_SOFTMAX_ONLY.lowered(site("softmax", layer) for layer in LAYERS)
BACKENDS = {"torch": lambda model, precision: ModelLoader(model, CPU, precision), "tensorrt": evaluated}
GATE_ROWS = torch.tensor([1, 1, 1e6, 1, 1, 1]).repeat_interleave(QUICK.dit_dim)

#: Each case has the tensors to scale, the peak that results, where naive builds fail, and what has to be FP32.
CASES = {
    "scores": (
        {"transformer_blocks.1.attn.to_q": 600, "transformer_blocks.1.attn.to_k": 600},
        ("blocks.1.scores", 1e6),
        "block 1",
        {"blocks.1.qk"},
    ),
    # This scales a gate, so that no projection overflows with the residual.
    "residual": ({"transformer_blocks.1.attn_norm.linear": GATE_ROWS}, ("blocks.1.residual", 1e5), "block 1", set()),
    "feed-forward": ({"transformer_blocks.2.ff.ff.0.0": 1e5}, ("blocks.2.ff", 1e5), "block 2", {"blocks.2.ff"}),
    "values": ({"transformer_blocks.0.attn.to_v": 1e5}, ("blocks.0.values", 1e5), "block 0", {"blocks.0.values"}),
    "input": ({"input_embed.proj": 1e5}, ("position", 1e5), "the input layers", {"position"}),
}


@pytest.fixture(scope="module", params=CASES)
def case(request, tmp_path_factory):
    factors, peak, origin, promoted = CASES[request.param]
    checkpoint = tmp_path_factory.mktemp("overflow")
    write_checkpoint(checkpoint, QUICK)
    probes = Probes(model := scaled(checkpoint, factors), CPU, with_long=True)
    return SimpleNamespace(model=model, probes=probes, mixed=audit(probes), peak=peak, origin=origin, promoted=promoted)


class Fp16ScoresAttention(PagedAttention):
    """Computes what a plain FP16 build would. No recipe does this: it shows that verification refuses such a build."""

    def attend(self, layer, queries, keys, values, mask):
        self.write(layer, keys, values)
        keys, values = (torch.cat(pair, 2) for pair in zip(self.read(layer), (keys, values), strict=True))
        scores = (split_heads(queries.float(), keys.shape[1]) * keys.shape[3] ** -0.5 @ keys.float().mT).half()
        softmax_type = self._cache.precision.dtype("softmax", layer)
        weights = scores.masked_fill(~mask[:, None], -torch.inf).softmax(-1, softmax_type).to(values.dtype)
        return (weights.float() @ values.float()).to(values.dtype).transpose(1, 2).flatten(2)


def made_up_call():
    """Returns inputs for the estimator that the audit has not seen."""
    random = torch.Generator().manual_seed(1)
    vectors = {f"estimator.{name}": torch.randn(2, 80, 130, generator=random) for name in ("x", "cond", "mu")}
    vectors["estimator.spks"], vectors["estimator.t"] = torch.randn(2, 80, generator=random), torch.tensor([0.3])
    return vectors | {"estimator.mask": torch.ones(2, 1, 130)}


def test_the_audit_sees_the_peak_and_keeps_the_rest_in_fp16(case):
    assert case.probes.ranges.peaks[case.peak[0]] > case.peak[1]
    promoted = MIXED.fp16_sites - case.mixed.fp16_sites
    # Sharp attention may need earlier parts in FP32 too, but never what comes after it.
    assert case.promoted <= promoted if "scores" in case.peak[0] else case.promoted == promoted
    assert case.mixed.is_fp16("qk", 2)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("naive", [ALL_FP16, FP32_SOFTMAX_ONLY], ids=["all FP16", "FP32 softmax only"])
def test_naive_builds_fail_verification_at_the_right_block(case, backend, naive, monkeypatch):
    monkeypatch.setattr("speechrt.models.cosyvoice.loader.fastest_flow_attention", lambda *_: Fp16ScoresAttention)
    result = next(compare_flow(BACKENDS[backend](case.model, naive), case.probes.flow))
    assert result.checks(MIXED_LIMITS)[0].fault.endswith(f"NaN or infinity, starting in {case.origin} at step 1")


@pytest.mark.parametrize("backend", BACKENDS)
def test_the_audited_build_passes_and_is_within_two_percent_on_one_call(case, backend):
    loader = BACKENDS[backend](case.model, case.mixed)
    assert all(result.is_within(MIXED_LIMITS) for result in compare_flow(loader, case.probes.flow))
    errors = [
        relative_error(*(call_estimator(p, made_up_call(), chunked) for p in (loader, ModelLoader(case.model, CPU))))
        for chunked in (False, True)
    ]
    promoted = sorted(MIXED.fp16_sites - case.mixed.fp16_sites)
    print(f"{case.peak[0]} {case.probes.ranges.peaks[case.peak[0]]:.1e} {promoted} {backend}: {max(errors):.1e}")
    assert all(0 < error < 0.02 for error in errors)


def test_weights_that_underflow_are_found_by_their_error(quick_checkpoint):
    model = scaled(quick_checkpoint, {"transformer_blocks.1.attn.to_v": 1e-7})
    precision = audit(Probes(model, CPU, with_long=False))
    assert not precision.is_fp16("values", 1) and precision.is_fp16("values", 0) and precision.is_fp16("values", 2)


@pytest.mark.parametrize("backend", BACKENDS)
def test_mixed_mel_of_the_reference_is_within_one_percent(reference_model, vectors, reference_precision, backend):
    for stream, name in ((False, "offline"), (True, "chunk_masked")):
        stage = flow_stage(BACKENDS[backend](reference_model, reference_precision))
        mel = mel_of(run_flow(stage, "a", reference_voice(vectors), vectors["flow.tokens"][0], stream=stream))
        print(f"reference, {name}, {backend}: {(error := relative_error(mel.T, vectors[f'flow.{name}.mel'][0])):.1e}")
        # The lower bound shows that FP16 rounding really happens.
        assert 1e-5 < error < 2e-3


@pytest.fixture(scope="module")
def reference_precision(reference_model):
    precision = audit(Probes(reference_model, CPU, with_long=True))
    assert precision == Precision.mixed(reference_model.config["flow"]["depth"])
    return precision


def test_promotion_widens_from_the_block_to_what_feeds_it_to_everything():
    block = _promote(MIXED, 2, 3, amplifies=False)
    assert MIXED.fp16_sites - block.fp16_sites == {"blocks.1.qk", "blocks.1.values", "blocks.1.ff"}
    before = _promote(block, 2, 3, amplifies=False)
    assert before.fp16_sites == {"blocks.2.qk", "blocks.2.values", "blocks.2.ff"}
    assert _promote(before, 2, 3, amplifies=False) == FP32
    fed_first = MIXED.fp16_sites - _promote(MIXED, 2, 3, amplifies=True).fp16_sites
    assert fed_first == {"position", "blocks.0.qk", "blocks.0.values", "blocks.0.ff"}


def test_a_chaotic_checkpoint_is_verified_step_by_step_and_a_wrong_engine_still_fails(quick_checkpoint):
    model = scaled(quick_checkpoint, {f"transformer_blocks.{n}.attn.to_{p}": 600 for n in LAYERS for p in "qk"})
    probes, estimator = Probes(model, CPU, with_long=False).flow, ModelLoader(model, CPU).torch_estimator()

    def verify(factor):
        loader = ModelLoader(model, CPU)
        loader.estimator = lambda: lambda *call: (factor * (result := estimator(*call))[0], result[1])
        return verify_flow(loader, probes)[1]

    checks = verify(1 + 1e-4)
    assert checks[0].name == "streamed step-by-step mel" and not any(check.fault for check in checks)
    assert checks[0].error > 1e-5
    assert "streamed mel is" in verify(1.02)[0].fault


def test_a_vocoder_that_is_slightly_wrong_fails_its_check(quick_model):
    loader = ModelLoader(quick_model, CPU)
    hift = loader.torch_hift()
    hift.last.weight *= 1.05
    loader.torch_hift = lambda: hift
    assert "vocoder audio is" in check_vocoder(loader, Probes(quick_model, CPU, with_long=False)).fault


def test_only_blocks_with_fp16_operands_are_fused():
    fused = with_fused_attention(MIXED.promoted(["blocks.0.qk", "blocks.1.ff", "blocks.2.values"]), 3)
    assert [fused.is_fp16("fused", layer) for layer in LAYERS] == [False, True, False]


def test_a_fault_is_placed_where_the_error_first_jumps():
    errors = torch.tensor([[0.001, 0.002, 0.003, 0.003], [0.001, 0.002, 0.05, 0.06], [0.5, 0.5, 0.5, torch.inf]])
    assert first_fault(errors, 0.02) == (1, 2)
    assert first_fault(errors[:1], 0.02)[0] == 0
    assert first_fault(torch.tensor([[0.001, torch.inf, torch.inf]]), 0.02) == (0, 1)
