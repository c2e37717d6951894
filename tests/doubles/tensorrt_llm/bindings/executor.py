"""Test double of the executor: a thread that takes one step of every active request, with the real one's rules."""

import itertools
import json
import queue
import threading
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import torch

from tensorrt_llm.qwen import Qwen

ModelType, BatchingType = SimpleNamespace(DECODER_ONLY="decoder"), SimpleNamespace(INFLIGHT="in flight")


@dataclass
class KvCacheConfig:
    enable_block_reuse: bool = True
    max_tokens: int | None = None


@dataclass
class LogitsPostProcessorConfig:
    processor_batched: Any


class ExtendedRuntimePerfKnobConfig:
    """As in the real class, the settings of the graphs are properties, and there are no other attributes."""

    __slots__ = ("cuda_graph_cache_size", "cuda_graph_mode")

    def __init__(self):
        self.cuda_graph_mode, self.cuda_graph_cache_size = False, 0


@dataclass
class ExecutorConfig:
    batching_type: str
    max_batch_size: int
    extended_runtime_perf_knob_config: ExtendedRuntimePerfKnobConfig
    kv_cache_config: KvCacheConfig
    logits_post_processor_config: LogitsPostProcessorConfig
    fail_fast_on_attention_window_too_large: bool


@dataclass
class SamplingConfig:
    top_k: int


@dataclass
class Request:
    BATCHED_POST_PROCESSOR_NAME = "batched"

    input_token_ids: list
    max_tokens: int
    streaming: bool
    sampling_config: SamplingConfig
    end_id: int
    logits_post_processor_name: str
    client_id: int


class Executor:
    def __init__(self, model_path, model_type, executor_config):
        self.model = Qwen(model_path / "config.json", model_path / "rank0.engine")
        self._limits = json.loads((model_path / "config.json").read_text())["build_config"]
        self.config = executor_config
        if executor_config.max_batch_size > self._limits["max_batch_size"]:
            raise RuntimeError("the executor's batch is larger than the engine's")
        if executor_config.kv_cache_config.max_tokens < self._limits["max_seq_len"]:
            raise RuntimeError("the cache does not hold one sequence")
        self._device = "cuda" if torch.cuda.is_available() else "cpu"
        self.active, self.largest_batch, self.cancelled = {}, 0, set()
        self._ids, self._responses, self._stopping = itertools.count(100), queue.SimpleQueue(), threading.Event()
        self.thread = threading.Thread(target=self._loop, daemon=True)
        self.thread.start()

    def enqueue_request(self, request):
        assert request.streaming and request.sampling_config.top_k == 1
        assert request.logits_post_processor_name == Request.BATCHED_POST_PROCESSOR_NAME
        self.active[key := next(self._ids)] = request, list(request.input_token_ids)
        return key

    def cancel_request(self, id):
        self.cancelled.add(id)

    def await_responses(self, timeout):
        try:
            first = self._responses.get(timeout=timeout.total_seconds())
        except queue.Empty:
            return []
        return [first, *(self._responses.get() for _ in range(self._responses.qsize()))]

    def shutdown(self):
        self._stopping.set()
        self.thread.join()

    def _loop(self):
        while self.active or not self._stopping.wait(0.002):
            batch = dict(list(self.active.items())[: self.config.max_batch_size])
            try:
                self._step(batch)
            except Exception as error:  # one fault ends every request
                for key in batch:
                    self._respond(key, [], True, repr(error))

    def _step(self, batch):
        if not batch:
            return
        self.largest_batch = max(self.largest_batch, len(batch))
        logits = [self.model.logits(ids)[None, -1:].to(self._device, copy=True) for _, ids in batch.values()]
        histories, clients = [[list(ids)] for _, ids in batch.values()], [r.client_id for r, _ in batch.values()]
        self.config.logits_post_processor_config.processor_batched(list(batch), logits, histories, 0, clients)
        for (key, (request, ids)), scores in zip(batch.items(), logits, strict=True):
            token = int(scores.argmax())
            if key in self.cancelled or token == request.end_id:
                self._respond(key, [], True)
            else:
                ids.append(token)
                limit = min(len(request.input_token_ids) + request.max_tokens, self._limits["max_seq_len"])
                self._respond(key, [token], len(ids) >= limit)

    def _respond(self, key, tokens, is_final, error=None):
        request, _ = self.active.pop(key) if is_final else self.active[key]
        content = (
            {"error_msg": error} if error else {"result": SimpleNamespace(output_token_ids=[tokens], is_final=is_final)}
        )
        self._responses.put(SimpleNamespace(client_id=request.client_id, has_error=lambda: bool(error), **content))
