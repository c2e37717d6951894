"""Tests the LLM stage on a test double of TensorRT-LLM's executor, which runs our exported checkpoint on a thread."""

import numpy as np
import pytest
import torch

from speechrt.llm.trtllm_decoder import HEAD_BIAS_FILE
from speechrt.models.context import RunOptions
from speechrt.models.cosyvoice.llm.stage import LlmStage
from speechrt.models.cosyvoice.loader import ModelLoader
from speechrt.pipeline.messages import Begin, Cancel, Credit, Done, Failed, Prefill, Tokens
from speechrt_build import stage_timer
from speechrt_convert.cosyvoice.export.trtllm import write_trtllm_checkpoint
from speechrt_convert.folder_files import write_tensors
from tests.support import CPU, CUDA, drive, eventually, made_up_voice, tokens_of

PROMPT = (6561, 7000, 6900, 7000, 6563, 12)


@pytest.fixture
def start(trtllm_double, seeded_model, tmp_path):
    """Returns a function that starts a stage and returns it with its executor.

    `bias` favours ids, through the head bias that travels beside an engine.
    """
    from tensorrt_llm.commands.build import write_engine

    stages = []

    def start(bias=None, device=CPU, kv_slots=None, **options):
        write_trtllm_checkpoint(seeded_model, tmp_path / "checkpoint", "fp32", embeds_text=True)
        write_engine(tmp_path / "checkpoint", tmp_path / "engine", {"max_batch_size": 4, "max_seq_len": 200})
        if bias:
            values = torch.zeros(6761).index_put((torch.tensor(list(bias)),), torch.tensor(list(bias.values())))
            write_tensors(tmp_path / "engine" / HEAD_BIAS_FILE, {"bias": values})
        loader = ModelLoader(
            seeded_model, device, options=RunOptions(**options), llm_engine=tmp_path / "engine", kv_slots=kv_slots
        )
        decoder = loader.decoder()
        stages.append(LlmStage(decoder, loader.config))
        return stages[-1], decoder._executor

    yield start
    for stage in stages:
        if hasattr(stage._decoder, "_executor"):
            stage.close()


def request(loader, name, *segments, **options):
    begin = Begin(name, made_up_voice(loader.config.flow, 78), True, **options)
    return [begin, *(Prefill(name, np.array(ids), least, most) for ids, least, most in segments), Done(name)]


def test_a_batch_of_seeded_requests_gives_the_tokens_of_the_pytorch_llm(start, loader):
    def messages(seed):
        segments = (PROMPT[seed % 3 :], 20, 20), ((6561, 5, 6563), 9, 9)
        return request(loader, f"r{seed}", *segments, seed=seed, temperature=[1.0, 0.7, 0][seed % 3])

    stage, executor = start()
    out = drive(stage, [message for seed in range(6) for message in messages(seed)])
    for seed in range(6):
        expected = tokens_of(drive(LlmStage(loader.decoder(), loader.config), messages(seed)), f"r{seed}")
        assert tokens_of(out, f"r{seed}") == expected and len(expected) == 29
    assert executor.largest_batch == 4 and not executor.active
    assert [m.truncated for m in out if isinstance(m, Tokens) and m.ends_segment] == [True] * 12


@pytest.mark.parametrize("sampling", [{}, {"penalty": 1.5}], ids=["ras", "penalty"])
def test_on_a_gpu_the_sampler_replays_graphs_and_gives_the_tokens_of_the_plain_one(
    start, pretend_gpu, loader, monkeypatch, sampling
):
    def tokens(stage):
        messages = [m for n in range(4) for m in request(loader, str(n), (PROMPT[n % 3 :], 12 + n, 12 + n), seed=n)]
        out = drive(stage, messages)
        return [tokens_of(out, str(n)) for n in range(4)]

    # Three rows are padded to four, and a batch that is larger than the largest graph is split.
    monkeypatch.setattr("speechrt.backends.cuda_graph.ROW_BUCKETS", (1, 4))
    monkeypatch.setattr("speechrt.llm.token_forcer.ROW_BUCKETS", (1, 3))
    stage, executor = start(device=CUDA, sampling=sampling)
    stage.warm_up()
    before = pretend_gpu.counts.copy()
    plain = ModelLoader(loader.model, CPU, options=RunOptions(sampling=sampling))
    assert tokens(stage) == tokens(LlmStage(plain.decoder(), plain.config))
    counts = pretend_gpu.counts - before
    assert counts["replays"] >= 15 and not counts["captures"] and executor.largest_batch == 4
    knobs = executor.config.extended_runtime_perf_knob_config
    assert (knobs.cuda_graph_mode, knobs.cuda_graph_cache_size) == (True, 4)


def test_the_switch_for_cuda_graphs_reaches_the_executor(start, pretend_gpu, monkeypatch):
    monkeypatch.setenv("SPEECHRT_CUDA_GRAPHS", "0")
    assert not start(device=CUDA)[1].config.extended_runtime_perf_knob_config.cuda_graph_mode


@pytest.mark.parametrize(("max_requests", "kv_slots", "batch", "cached"), [(3, 2, 3, 400), (9, 8, 4, 800)])
def test_the_batch_follows_the_limit_on_requests_and_the_cache_follows_the_plan(
    start, loader, max_requests, kv_slots, batch, cached
):
    stage, executor = start(max_requests=max_requests, kv_slots=kv_slots)
    out = drive(stage, [message for name in "abcde" for message in request(loader, name, (PROMPT, 20, 20))])
    assert [len(tokens_of(out, name)) for name in "abcde"] == [20] * 5
    assert stage.max_batch == executor.largest_batch == batch
    assert executor.config.kv_cache_config.max_tokens == cached


def test_an_id_means_the_same_in_every_request_so_that_blocks_can_be_reused(start, loader):
    stage, executor = start()
    prompts = [[6561, 7000, 6900, text, 6563] for text in (6800, 7100)]
    stage.receive([message for ids in prompts for message in request(loader, str(ids), (ids, 190, 190))])
    stage.step()
    assert [sent.input_token_ids for sent, _ in executor.active.values()] == prompts
    assert executor.config.kv_cache_config.enable_block_reuse


def test_the_stage_timer_waits_for_the_executors_thread(start, loader):
    stage, _ = start()
    messages = [message for name in "abcdef" for message in request(loader, name, (PROMPT, 8, 8))]
    out = stage_timer._work_off(stage, messages)
    assert [len(tokens_of(out, name)) for name in "abcdef"] == [8] * 6


@pytest.mark.parametrize("stop", [6561, 6562, 6564, 6760])
@pytest.mark.parametrize("least", [0, 3])
def test_every_stop_id_ends_a_segment_once_it_is_long_enough(start, loader, stop, least):
    stage, executor = start({stop: 200.0, 7: 100.0})
    out = drive(stage, request(loader, "a", (PROMPT, least, 50), temperature=0))
    assert (tokens_of(out), out[-2].truncated, type(out[-1])) == ([7] * least, False, Done)
    assert not executor.cancelled


def test_ras_breaks_a_loop(start, loader):
    tokens = tokens_of(drive(start({7: 100.0})[0], request(loader, "a", (PROMPT, 12, 12))))
    assert [index for index, token in enumerate(tokens) if token == 7] == [0, 11]


def test_cancel_reaches_the_executor_and_leaves_the_others_running(start, loader):
    stage, executor = start()
    stage.receive(request(loader, "a", (PROMPT, 190, 190)) + request(loader, "b", (PROMPT, 30, 30)))
    stage.step()
    out = drive(stage, [Cancel("a")])
    assert len(tokens_of(out, "b")) == 30 and not tokens_of(out, "a") and 100 in executor.cancelled
    eventually(lambda: not executor.active)


def test_tokens_wait_for_playback_credit(start, loader):
    stage, _ = start()
    stage._lead_tokens = 50
    assert len(tokens_of(drive(stage, request(loader, "a", (PROMPT, 120, 120))))) == 50
    assert len(tokens_of(drive(stage, [Credit("a", 25)]))) == 25


def test_a_request_past_the_engines_limits_fails_alone(start, loader):
    out = drive(start()[0], request(loader, "a", (PROMPT, 0, 195)) + request(loader, "b", (PROMPT, 5, 5)))
    assert [(m.request_id, m.kind) for m in out if isinstance(m, Failed)] == [("a", "input")]
    assert len(tokens_of(out, "b")) == 5


def test_non_finite_logits_fail_the_request(start, loader):
    last = drive(start({9: torch.nan})[0], request(loader, "a", (PROMPT, 5, 50)))[-1]
    assert isinstance(last, Failed) and "NaN" in last.reason


def test_the_executors_error_reaches_the_request(start, loader):
    stage, executor = start()
    executor.model.tensors.pop("lm_head.weight")
    last = drive(stage, request(loader, "a", (PROMPT, 5, 50)))[-1]
    assert isinstance(last, Failed) and "TensorRT-LLM reported: KeyError('lm_head.weight')" in last.reason


def test_closing_cancels_what_runs_and_stops_the_executor(start, loader):
    stage, executor = start()
    stage.receive(request(loader, "a", (PROMPT, 190, 190)))
    stage.step()
    stage.close()
    assert executor.cancelled == {100} and not executor.thread.is_alive()
