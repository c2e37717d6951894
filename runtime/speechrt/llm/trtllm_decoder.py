"""A `TokenDecoder` on TensorRT-LLM's executor, which does in-flight batching on a separate thread.

The engine embeds speech ids and text ids, and its head covers the speech ids alone. It has no prompt-embedding table,
with which the executor's CUDA graphs would read a freed buffer. Our `Sampler` runs as the batched logits processor and
leaves one id possible, so the executor's built-in sampler and stop rules decide nothing.
"""

from __future__ import annotations

import itertools
import json
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor

from speechrt.backends.cuda_graph import CudaGraphRunner
from speechrt.backends.libraries import TENSORRT_LLM, import_library
from speechrt.errors import InputError, ModelError, SynthesisError, first_line
from speechrt.llm.sampler import NOT_FINITE, Sampler
from speechrt.llm.sequence import TokenSequence
from speechrt.llm.token_decoder import warm_up_by_decoding
from speechrt.llm.token_forcer import TokenForcer

#: If the model's head has a bias, it is in this file beside the engine, since TensorRT-LLM's Qwen2 has no place for it.
HEAD_BIAS_FILE = "head_bias.safetensors"
#: An engine is built for this batch. The executor takes its own from the server's limits, and allocates only for that.
MAX_ENGINE_BATCH = 512
# The wait for responses is short, because the thread that waits also takes in new requests.
_WAIT = timedelta(milliseconds=5)


@dataclass
class _SequenceState:
    """A sequence's request in the executor, and the tokens or the error that `next_tokens` has yet to return."""

    sequence: TokenSequence
    client_id: int
    #: This is None unless the executor is working on the sequence.
    request_id: int | None = None
    ready: deque[int | Exception] = field(default_factory=deque)


class TrtLlmDecoder:
    """A `TokenDecoder` that submits each sequence as a streaming request to TensorRT-LLM's executor."""

    def __init__(
        self,
        folder: Path,
        sampler: Sampler,
        first_stop: int,
        device: torch.device,
        graphs: CudaGraphRunner,
        *,
        max_requests: int,
        kv_slots: int | None,
    ) -> None:
        """`folder` is what `trtllm-build` wrote. The executor uses its own CUDA graphs if `graphs` is on.

        All sequences share a paged cache, which has room for `kv_slots` of the longest. Without `kv_slots`, it has that
        room for a whole batch.
        """
        config = json.loads((folder / "config.json").read_bytes())
        limits = config["build_config"]
        self.device = device
        self.max_batch = min(max_requests, limits["max_batch_size"])
        self._max_length = limits["max_seq_len"]
        has_bias, vocab = (folder / HEAD_BIAS_FILE).exists(), config["pretrained_config"]["vocab_size"]
        bias = load_file(folder / HEAD_BIAS_FILE)["bias"] if has_bias else torch.zeros(vocab)
        self._forcer = TokenForcer(sampler, first_stop, bias.to(device), graphs)

        self._client_ids = itertools.count(1)
        self._by_name: dict[str, _SequenceState] = {}
        self._by_client: dict[int, _SequenceState] = {}  # The executor's thread reads this.
        self._api = api = import_library(f"{TENSORRT_LLM}.bindings.executor")
        # The executor pads no batch, so each size has a graph. Its constructor takes neither of these settings.
        knobs = api.ExtendedRuntimePerfKnobConfig()
        knobs.cuda_graph_mode = graphs.is_on
        knobs.cuda_graph_cache_size = self.max_batch
        # Without `max_tokens`, the cache takes 90% of the GPU.
        cached_tokens = min(kv_slots or self.max_batch, self.max_batch) * self._max_length
        settings = api.ExecutorConfig(
            batching_type=api.BatchingType.INFLIGHT,
            max_batch_size=self.max_batch,
            kv_cache_config=api.KvCacheConfig(enable_block_reuse=True, max_tokens=cached_tokens),
            extended_runtime_perf_knob_config=knobs,
            logits_post_processor_config=api.LogitsPostProcessorConfig(processor_batched=self._process),
            fail_fast_on_attention_window_too_large=True,
        )
        try:
            self._executor = api.Executor(folder, api.ModelType.DECODER_ONLY, settings)
        except RuntimeError as error:
            raise ModelError(
                f"TensorRT-LLM cannot start {folder} ({first_line(error)}); free the GPU, or run `speechrt build`"
            ) from None

    def next_tokens(self, batch: Sequence[TokenSequence]) -> dict[str, int | Exception]:
        states = [self._by_name.get(row.name) or self._start(row) for row in batch]
        wait = timedelta() if any(state.ready for state in states) else _WAIT
        for response in self._executor.await_responses(timeout=wait):
            self._receive(response)
        return {state.sequence.name: state.ready.popleft() for state in states if state.ready}

    def drop(self, name: str, keep: int = 0) -> None:
        """Cancels the sequence. `keep` is ignored, since the executor itself finds the cached start of a prompt."""
        if state := self._by_name.pop(name, None):
            del self._by_client[state.client_id]
            if state.request_id is not None:
                self._executor.cancel_request(state.request_id)

    def warm_up(self, max_batch: int) -> None:
        self._forcer.warm_up(max_batch)
        warm_up_by_decoding(self)

    def close(self) -> None:
        """Cancels every sequence, since `shutdown` waits for them, and deletes the executor, which frees its memory."""
        for name in list(self._by_name):
            self.drop(name)
        self._executor.shutdown()
        self._forcer.close()
        del self._executor

    def _start(self, sequence: TokenSequence) -> _SequenceState:
        state = _SequenceState(sequence, next(self._client_ids))
        self._by_name[sequence.name] = self._by_client[state.client_id] = state
        # The executor would cut the speech short with only a log line.
        if len(sequence.prompt_ids) + sequence.max_tokens > self._max_length:
            state.ready.append(InputError("the text and voice are too long for the LLM's engine; shorten them"))
            return state
        api = self._api
        request = api.Request(
            input_token_ids=sequence.prompt_ids,
            max_tokens=sequence.max_tokens,
            streaming=True,
            sampling_config=api.SamplingConfig(top_k=1),
            end_id=self._forcer.end_id,
            logits_post_processor_name=api.Request.BATCHED_POST_PROCESSOR_NAME,
            client_id=state.client_id,
        )
        state.request_id = self._executor.enqueue_request(request)
        return state

    def _receive(self, response: Any) -> None:
        state = self._by_client.get(response.client_id)
        if state is None:
            return
        if response.has_error():
            state.request_id = None
            state.ready.append(SynthesisError(f"TensorRT-LLM reported: {response.error_msg}"))
            return
        result = response.result
        not_finite_id = self._forcer.not_finite_id
        state.ready += [NOT_FINITE if token == not_finite_id else token for token in result.output_token_ids[0]]
        if result.is_final:
            state.request_id = None
            # The executor leaves the end id out. After `max_tokens`, nobody reads this far.
            state.ready.append(self._forcer.end_id)

    def _process(
        self,
        request_ids: list[int],
        logits: list[Tensor],
        token_ids: list[list[list[int]]],
        stream: int,
        client_ids: list[int],
    ) -> None:
        """Samples a token for each row and bans every other id. The executor calls this as its logits processor.

        Each of `logits` is a [1, 1, vocab] view of the engine's output, and `token_ids` start with the prompt.
        """
        # A dropped sequence may take another step before its cancel is seen.
        states = map(self._by_client.get, client_ids)
        sequences = {row: state.sequence for row, state in enumerate(states) if state}
        if not sequences:
            return
        generated = [token_ids[row][0][len(sequence.prompt_ids) :] for row, sequence in sequences.items()]
        # The forward pass is only queued when the processor is called, so our work has to follow it on its stream.
        with torch.cuda.stream(torch.cuda.ExternalStream(stream, self.device)):
            self._forcer(list(sequences.values()), generated, [logits[row].view(1, -1) for row in sequences])
