"""The LLM's two exports, each run by code that shares nothing with our runtime."""

import json
import shutil
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file

from speechrt import ModelError
from speechrt.llm.trtllm_decoder import HEAD_BIAS_FILE
from speechrt.models.cosyvoice.loader import ModelLoader
from speechrt_build.cosyvoice.export.llm_engine import input_peaks
from speechrt_build.cosyvoice.probes import Probes
from speechrt_convert.cosyvoice.export.huggingface import write_hf_folder
from speechrt_convert.cosyvoice.export.trtllm import write_trtllm_checkpoint
from tests.support import CPU, MODES, SEEDED, assert_close, recorded_prompt, relative_error

IDS = [6561, *range(6800, 6820), 6563, *range(100, 130)]


def recorded_ids(model, vectors, mode):
    """Returns a prefill followed by upstream's greedy tokens, and the positions of the recorded log-probabilities."""
    prefill = recorded_prompt(vectors, mode).prefill_ids(ModelLoader(model, CPU).config.llm)
    return prefill + vectors[f"llm.{mode}.greedy"][0].tolist(), len(prefill) - 1 + vectors["llm.logp_steps"]


def open_hf(model, folder):
    from transformers import AutoModelForCausalLM

    write_hf_folder(model, folder)
    network, loading = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not any(loading.values())
    return network.requires_grad_(False)


def hf_ids(network, ids):
    speech = network.config.vocab_size - (offset := network.config.speech_token_offset)
    return torch.tensor([[i + offset if i < speech else i - speech for i in ids]])


def hf_logits(network, ids):
    return network(hf_ids(network, ids)).logits[0, :, network.config.speech_token_offset :]


def trtllm_logits(model, folder, ids, *options):
    from tensorrt_llm.qwen import Qwen

    write_trtllm_checkpoint(model, folder, *options)
    # With the whole text embedding as the table, TensorRT-LLM's ids are ours.
    return Qwen(folder / "config.json", folder / "rank0.safetensors").logits(
        ids, ModelLoader(model, CPU).embeddings().text
    )


def with_tensor(model, folder, name, tensor):
    shutil.copytree(model.path, folder)
    save_file(load_file(model.path / "llm.safetensors") | {name: tensor}, folder / "llm.safetensors")
    return replace(model, path=folder)


def test_transformers_gives_the_reference_log_probabilities_and_tokens(reference_model, vectors, tmp_path):
    network = open_hf(reference_model, tmp_path)
    bias = torch.tensor([value for _, value in network.generation_config.sequence_bias or [(None, 0)]])
    for mode in MODES:
        ids, positions = recorded_ids(reference_model, vectors, mode)
        assert_close((hf_logits(network, ids)[positions] + bias).log_softmax(-1), vectors[f"llm.{mode}.logp"], 5e-4)
    generated = network.generate(hf_ids(network, ids[: positions[0] + 1]), do_sample=False, max_new_tokens=10)
    assert torch.equal(generated, hf_ids(network, ids[: positions[0] + 11]))


def test_the_hf_tokenizer_and_generation_config_match_the_vocabulary(seeded_model, loader, tmp_path):
    from transformers import AutoTokenizer

    network = open_hf(seeded_model, tmp_path)
    ids = AutoTokenizer.from_pretrained(tmp_path)("<|sos|><|endofprompt|><|task_id|><|s_0|><|s_6760|>")["input_ids"]
    assert [ids] == hf_ids(network, [6561, 6761 + loader.config.llm.end_of_prompt_id, 6563, 0, 6760]).tolist()
    assert [network.generation_config.eos_token_id] == hf_ids(network, range(6561, 6761)).tolist()
    assert network.generation_config.suppress_tokens == list(range(loader.config.llm.text_vocab))


@pytest.mark.parametrize("mode", MODES)
def test_the_trtllm_checkpoint_gives_the_reference_log_probabilities(
    trtllm_double, reference_model, vectors, tmp_path, mode
):
    ids, positions = recorded_ids(reference_model, vectors, mode)
    logits = trtllm_logits(reference_model, tmp_path, ids, "fp32")
    bias = load_file(tmp_path / HEAD_BIAS_FILE)["bias"] if reference_model.family == "cosyvoice2" else 0
    assert_close((logits[positions] + bias).log_softmax(-1), vectors[f"llm.{mode}.logp"], 5e-4)
    assert load_file(tmp_path / "rank0.safetensors")["lm_head.weight"].shape[0] == vectors[f"llm.{mode}.logp"].shape[1]


def test_both_exports_follow_other_sizes(trtllm_double, odd_model, tmp_path):
    ids = [2500, 2750, 2800, 2502, 7, 8]
    expected = ModelLoader(odd_model, CPU).llm().extend({"a": ids})[0]
    assert_close(trtllm_logits(odd_model, tmp_path / "trtllm", ids, "fp32")[-1], expected, 1e-4)
    network = open_hf(odd_model, tmp_path / "hf")
    merged = torch.tensor([[i + 576 if i < 2700 else i - 2700 for i in ids]])
    assert_close(network(merged).logits[0, -1, 576:], expected, 1e-4)


@pytest.mark.parametrize(("weights", "least", "most"), [("bf16", 1e-3, 1e-2), ("int8", 5e-3, 3e-2), ("fp8", 2e-2, 0.1)])
def test_smaller_weights_round_by_about_their_precision(trtllm_double, seeded_model, tmp_path, weights, least, most):
    peaks = input_peaks(Probes(seeded_model, CPU, with_long=False)) if weights == "fp8" else None
    expected = trtllm_logits(seeded_model, tmp_path / "fp32", IDS, "fp32")
    assert least < relative_error(trtllm_logits(seeded_model, tmp_path / weights, IDS, weights, peaks), expected) < most


def test_a_head_bias_is_never_dropped(seeded_model, tmp_path):
    bias = torch.zeros(6761).index_fill(0, torch.tensor(42), 100)
    model = with_tensor(seeded_model, tmp_path / "model", "decoder.head.bias", bias)
    write_trtllm_checkpoint(model, tmp_path / "trtllm")
    network = open_hf(model, tmp_path / "hf")
    for name in ("trtllm", "hf"):
        assert torch.equal(load_file(tmp_path / name / "head_bias.safetensors")["bias"], bias)
    assert network.generate(hf_ids(network, IDS), do_sample=False, max_new_tokens=1)[0, -1] == hf_ids(network, [42])


@pytest.mark.parametrize("write", [write_hf_folder, write_trtllm_checkpoint])
def test_a_tensor_that_qwen2_has_no_place_for_is_refused(seeded_model, tmp_path, write):
    model = with_tensor(seeded_model, tmp_path / "model", "decoder.layers.0.out.bias", torch.ones(64))
    with pytest.raises(ModelError, match=r"layers\.0\.out\.bias, which Qwen2 has no place for"):
        write(model, tmp_path / "export")


def test_convert_writes_the_exports_and_keeps_them_current(speechrt, checkpoint, tmp_path):
    command, out = ("convert", "--model", checkpoint, "--out", "out"), tmp_path / "out"
    assert speechrt(*command, "--export")[0] == 0 and not (out / "huggingface").exists()
    parts = f"llm: {checkpoint}/llm.pt\nflow: {checkpoint}/flow.pt\nvocoder: {checkpoint}/hift.pt\n"
    assert speechrt("convert", "--model", "out") == (0, parts, "")
    assert speechrt("convert", "--model", "out", "--export", "tensorrt-llm")[1].count("exported the LLM") == 1
    assert speechrt(*command)[1].count("exported the LLM") == 1
    assert json.loads((out / "tensorrt-llm/config.json").read_text())["dtype"] == "bfloat16"
    assert (out / "huggingface/model.safetensors").stat().st_mode == (out / "config.json").stat().st_mode
    (out / "huggingface/tokenizer.json").unlink()
    assert speechrt(*command)[1].count("exported the LLM") == 1
    assert speechrt("convert", "--model", SEEDED, "--out", "out")[1].count("exported the LLM") == 0  # equal weights

    tensors = torch.load(checkpoint / "llm.pt")
    tensors["llm_decoder.weight"] *= 2
    torch.save(tensors, checkpoint / "llm.pt")
    assert speechrt(*command)[1].count("exported the LLM") == 2


def test_an_export_never_replaces_a_folder_of_the_users(speechrt, tmp_path):
    speechrt("convert", "--model", SEEDED, "--out", "out", "--export")
    (tmp_path / "out/huggingface").mkdir()
    (tmp_path / "out/huggingface/mine.txt").write_text("keep")
    code, _, error = speechrt("convert", "--model", SEEDED, "--out", "out")
    assert code == 2 and "already holds something else" in error
    assert (tmp_path / "out/huggingface/mine.txt").read_text() == "keep"
