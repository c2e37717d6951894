"""Counts our logits processor, which TensorRT-LLM's executor calls once a token. The executor itself is not counted."""

import json
from dataclasses import replace
from unittest import mock

import torch

from speechrt.models.cosyvoice.config import MAX_LLM_TOKENS, Config
from tests.gpu_budgets.figures import STREAMS
from tests.helpers.stage_calls import llm_burst


def of_executor_sampler(device, deployment):
    """Starts the streams on an executor that never answers, and calls the processor as the real one would."""
    vocab = Config.from_dict(deployment.model.config).llm.speech_vocab
    limits = {"max_batch_size": STREAMS, "max_seq_len": MAX_LLM_TOKENS}
    deployment = replace(deployment, manifest=replace(deployment.manifest, files={"llm/config.json": 0}))
    deployment.llm_engine.mkdir()
    config = {"pretrained_config": {"vocab_size": vocab}, "build_config": limits}
    (deployment.llm_engine / "config.json").write_text(json.dumps(config))

    api = mock.MagicMock()
    with (
        mock.patch("speechrt.llm.trtllm_decoder.import_library", return_value=api),
        mock.patch("torch.cuda.ExternalStream", lambda pointer, device: torch.cuda.Stream(device)),
        llm_burst(deployment.load_stage("llm"), deployment, STREAMS),
    ):
        process = api.LogitsPostProcessorConfig.call_args.kwargs["processor_batched"]
        requests = [call.kwargs for call in api.Request.call_args_list]
        token_ids = [[[*request["input_token_ids"], *range(50)]] for request in requests]
        client_ids = [request["client_id"] for request in requests]
        logits = list(torch.zeros(STREAMS, 1, 1, vocab, device="cuda"))
        for _ in range(2):  # The first call captures the graph.
            before = device.counts.copy()
            process(client_ids, logits, token_ids, 0, client_ids)
            counts = device.counts - before
    assert len(requests) == STREAMS and counts["eager_kernels"] >= STREAMS, "not every stream was sampled"
    return {f"trtllm_sampler_{name}": counts[name] for name in ("blocking_copies", "eager_kernels", "graph_kernels")}
