"""The LLM against upstream's recorded results, on torch and onnx."""

from functools import partial

import pytest
import torch

from speechrt.llm.sampler import sample
from speechrt.models.cosyvoice.frontend.prompt import PromptBuilder
from speechrt.models.cosyvoice.llm.stage import SilenceFilter
from speechrt.models.cosyvoice.loader import ModelLoader, model_loader
from speechrt.text.tokenizer import TOKENIZER_FILE, TextTokenizer
from tests.support import CPU, MODES, assert_close, only, recorded_prompt

TRANSCRIPT = "The morning train left the station before the rain began."


@pytest.mark.parametrize("mode", MODES)
def test_plain_and_upstream_syntax_build_the_recorded_prompt(reference_model, vectors, text_cases, mode):
    tokenizer, tokens = TextTokenizer(reference_model.path / TOKENIZER_FILE), vectors["prompt.tokens"][0].tolist()
    transcript = None if mode == "cross_lingual" else TRANSCRIPT
    instruct = "请用四川话表达。" if mode == "instruct" else None
    loader = ModelLoader(reference_model, CPU)
    builder = partial(PromptBuilder, tokenizer, has_system_prompt=loader.config.llm.has_system_prompt)
    plain = builder(transcript, instruct, tokens).build(text_cases["inputs"]["zero_shot"]["text"])
    written = text_cases["inputs"][mode]
    marked = builder(written.get("prompt_text"), None, tokens, markup=True).build(written["text"])
    assert plain == marked == recorded_prompt(vectors, mode)
    embeds = loader.embeddings()(torch.tensor(plain.prefill_ids(loader.config.llm)))
    assert_close(embeds, vectors[f"llm.{mode}.prefix_embeds"][0], 1e-6)


def test_log_probabilities_of_all_modes_in_one_batch(reference_deployment, vectors):
    loader = model_loader(reference_deployment)
    backend, steps = loader.llm(), vectors["llm.logp_steps"].tolist()
    new_ids = {mode: recorded_prompt(vectors, mode).prefill_ids(loader.config.llm) for mode in MODES}
    for step in range(40):
        for mode, logp in zip(MODES, backend.extend(new_ids).log_softmax(-1).cpu(), strict=True):
            if step in steps:
                assert_close(logp, vectors[f"llm.{mode}.logp"][steps.index(step)], 5e-4)
            new_ids[mode] = [int(logp.argmax())]
            assert new_ids[mode] == [vectors[f"llm.{mode}.greedy"][0, step]]


@pytest.mark.parametrize("mode", MODES)
def test_sampling_gives_upstreams_tokens_from_upstreams_random_numbers(reference_deployment, vectors, mode):
    """Replays upstream's draws, which is possible because torch.multinomial is an exponential race too.

    Upstream draws once for the nucleus, and a second time only if that token is a recent one.
    """
    loader, prompt = model_loader(reference_deployment), recorded_prompt(vectors, mode)
    config, backend, generator = loader.config.llm, loader.llm(), torch.Generator().manual_seed(0)
    ras, tokens = config.sampling, []
    while True:
        logits = backend.extend({"a": tokens[-1:] or prompt.prefill_ids(config)}).cpu().clone()
        if len(tokens) < 2 * len(prompt.text_ids):
            logits[0, config.start_id] = -torch.inf  # all that upstream's minimum length masks
        ranked = logits[0].softmax(0).sort(descending=True).values[: ras.top_k]
        size = int((ranked.cumsum(0) - ranked < ras.top_p).sum())
        noise = torch.ones(1, ras.top_k + config.speech_vocab)
        noise[0, :size] = torch.empty(size).exponential_(generator=generator)
        recent = torch.tensor([[-1, *tokens[-ras.window :]]])
        if int(sample(logits, torch.ones(1), recent[:, :1], noise, ras)) in tokens[-ras.window :]:
            noise[0, ras.top_k :] = torch.empty(config.speech_vocab).exponential_(generator=generator)
        token = int(sample(logits, torch.ones(1), recent, noise, ras))
        if token >= config.speech_tokens or len(tokens) > 200:
            break
        tokens.append(token)
    assert tokens == vectors[f"llm.{mode}.sampled_seed0"][0].tolist()


@only("cosyvoice3")
def test_silent_token_suppression(reference_model, vectors):
    silence = SilenceFilter(frozenset(reference_model.config["llm"]["silent_tokens"]))
    assert list(filter(silence.passes, vectors["llm.silent.input"].tolist())) == vectors["llm.silent.output"].tolist()
