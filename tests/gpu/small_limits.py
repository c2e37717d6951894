"""Fewer and smaller graphs, and shorter probes, so that a test's builds and warm-ups take seconds."""

_LIMITS = {
    "speechrt.kv_cache.memory_plan._MAX_SLOTS": 3,
    "speechrt.llm.graph_decoder.PREFILL_TOKENS": (32, 128),
    "speechrt.models.cosyvoice.flow.stage.MAX_BATCH": 3,
    "speechrt.models.cosyvoice.flow.solver._LONG_SPAN_BLOCKS": (4,),
    "speechrt.models.cosyvoice.vocoder.stage.MAX_BATCH": 2,
    "speechrt.models.latent.decoder_stage.MAX_BATCH": 2,
    "speechrt_build.cosyvoice.graph_checks.PREFILL_TOKENS": (32, 128),
    "speechrt_build.cosyvoice.probes._LONG_BLOCKS": {"cuda": 5, "cpu": 5},
    "speechrt_build.latent.engine_build._PROBE_STEPS": {"cuda": 3, "cpu": 3},
    "speechrt_convert.cosyvoice.read_config._EULER_STEPS": 2,
    "speechrt_app.bench.floor._SIZES": {"cuda": (64, 1 << 16)},
    "speechrt_app.checkup._SECONDS": 0.4,
    "speechrt_app.checkup._STREAMS": 2,
}


def use_small_limits(patch):
    for name, value in _LIMITS.items():
        patch.setattr(name, value)
