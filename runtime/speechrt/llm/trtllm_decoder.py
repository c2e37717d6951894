"""A `TokenDecoder` on TensorRT-LLM's executor, which does in-flight batching on a separate thread.

The engine's vocabulary is the speech ids alone. Any larger id in a prompt travels as a row of that request's
prompt-embedding table. Our `Sampler` runs as the batched logits processor and leaves one id possible, so the executor's
built-in sampler and stop rules decide nothing.
"""

from __future__ import annotations

import itertools
import json
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor

from speechrt.backends.libraries import TENSORRT_LLM, import_library
from speechrt.errors import InputError, ModelError, SynthesisError, first_line
from speechrt.llm.sampler import NOT_FINITE, Sampler
from speechrt.llm.sequence import TokenSequence
from speechrt.llm.token_decoder import warm_up_by_decoding

#: If the model's head has a bias, it is in this file beside the engine, since TensorRT-LLM's Qwen2 has no place for it.
HEAD_BIAS_FILE = "head_bias.safetensors"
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
        self, folder: Path, embed: Callable[[Tensor], Tensor], sampler: Sampler, first_stop: int, device: torch.device
    ) -> None:
        """`folder` is what `trtllm-build` wrote. Ids from `first_stop` on, of which there are two or more, all stop."""
        self.device, self._embed, self._sampler = device, embed, sampler
        self._end_id, self._not_finite_id = first_stop, first_stop + 1
        config = json.loads((folder / "config.json").read_bytes())
        model, limits = config["pretrained_config"], config["build_config"]
        self._vocab, self._dtype = model["vocab_size"], getattr(torch, model["dtype"])
        self._max_length, self.max_batch = limits["max_seq_len"], limits["max_batch_size"]
        self._max_table_rows = limits["max_prompt_embedding_table_size"] // self.max_batch
        has_bias = (folder / HEAD_BIAS_FILE).exists()
        self._bias = load_file(folder / HEAD_BIAS_FILE)["bias"].to(device) if has_bias else 0.0

        self._client_ids = itertools.count(1)
        self._by_name: dict[str, _SequenceState] = {}
        self._by_client: dict[int, _SequenceState] = {}  # The executor's thread reads this.
        self._api = api = import_library(f"{TENSORRT_LLM}.bindings.executor")
        # CUDA graphs stay off, because the executor allocates a prompt table's index anew at each step, and a replay
        # would read the freed one.
        settings = api.ExecutorConfig(
            batching_type=api.BatchingType.INFLIGHT,
            # Block reuse would mistake prompts with equal table ids for equal text. Without `max_tokens`, the cache
            # takes 90% of the GPU.
            kv_cache_config=api.KvCacheConfig(enable_block_reuse=False, max_tokens=self.max_batch * self._max_length),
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
        """Cancels the sequence. `keep` is ignored, since the executor keeps nothing: live text is prefilled anew."""
        if state := self._by_name.pop(name, None):
            del self._by_client[state.client_id]
            if state.request_id is not None:
                self._executor.cancel_request(state.request_id)

    def warm_up(self, max_batch: int) -> None:
        warm_up_by_decoding(self)

    def close(self) -> None:
        """Cancels every sequence, since `shutdown` waits for them, and deletes the executor, which frees its memory."""
        for name in list(self._by_name):
            self.drop(name)
        self._executor.shutdown()
        del self._executor

    def _start(self, sequence: TokenSequence) -> _SequenceState:
        state = _SequenceState(sequence, next(self._client_ids))
        self._by_name[sequence.name] = self._by_client[state.client_id] = state
        api = self._api
        ids = torch.tensor(sequence.prompt_ids)
        is_text = ids >= self._vocab
        text, rows = ids[is_text].unique(return_inverse=True)
        # The executor would cut the speech short with a log line, and fail every running request for one large table.
        if len(ids) + sequence.max_tokens > self._max_length or len(text) > self._max_table_rows:
            state.ready.append(InputError("the text and voice are too long for the LLM's engine; shorten them"))
            return state
        ids[is_text] = self._vocab + rows
        table = self._embed(text).to(self._dtype).contiguous()
        request = api.Request(
            input_token_ids=ids.tolist(),
            max_tokens=sequence.max_tokens,
            streaming=True,
            sampling_config=api.SamplingConfig(top_k=1),
            end_id=self._end_id,
            prompt_tuning_config=api.PromptTuningConfig(embedding_table=table) if len(text) else None,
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
        state.ready += [NOT_FINITE if token == self._not_finite_id else token for token in result.output_token_ids[0]]
        if result.is_final:
            state.request_id = None
            # The executor leaves the end id out. After `max_tokens`, nobody reads this far.
            state.ready.append(self._end_id)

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
            views = [logits[row].view(-1) for row in sequences]
            scores = torch.stack(views).float() + self._bias
            tokens = self._sampler(list(sequences.values()), generated, scores)
            tokens = torch.where(tokens == NOT_FINITE, self._not_finite_id, tokens.clamp(max=self._end_id))
            forced = torch.full_like(scores, -torch.inf).scatter_(1, tokens[:, None], 0)
            for view, forced_row in zip(views, forced, strict=True):
                view.copy_(forced_row)
