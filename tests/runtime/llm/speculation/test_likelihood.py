"""Tests on `mini` that the plain LLM finds tokens sampled with a draft as likely as those that it samples itself."""

from random import Random

import pytest
import torch

from speechrt.llm.sampler import distribution
from speechrt.llm.sequence import TokenSequence
from speechrt.models.context import RunOptions
from speechrt.models.cosyvoice.frontend.prompt import PromptBuilder
from speechrt.models.cosyvoice.loader import ModelLoader
from speechrt.text.tokenizer import TOKENIZER_FILE, TextTokenizer
from speechrt_app.loading import converted
from speechrt_convert.drafting import converted_draft
from tests.support import CPU
from training.data.words import sentence, written

pytestmark = pytest.mark.slow


def decoded(decoder, rows, sampler):
    spoken = {row.name: [] for row in rows}
    while rows:
        for name, token in decoder.next_tokens(rows).items():
            spoken[name].append(token)
        going = [row for row in rows if len(spoken[row.name]) < row.max_tokens]
        going = [row for row in going if spoken[row.name][-1] < sampler.first_stop]
        for row in set(rows) - set(going):
            decoder.drop(row.name)
        rows = going
    return spoken


def deviation(temperature):
    """Returns the tokens' surprise less the entropy of their steps, in standard deviations.

    An impossible token makes the result infinite.
    """
    mini, random, terms = converted("mini"), Random(0), []
    loader = ModelLoader(mini, CPU, options=RunOptions(draft=converted_draft("mini", mini)))
    prompts = PromptBuilder(TextTokenizer(mini.path / TOKENIZER_FILE), None, None, [])
    drafted = loader.decoder()
    drafted.policy.choose = lambda rows: random.choice((1, 2, 4, 7))
    sampler = drafted._sampler

    def follow(batch, generated, logits):
        tokens = torch.tensor([spoken[row.name][len(past)] for row, past in zip(batch, generated, strict=True)])
        recent = torch.tensor(list(map(sampler.window, generated)))
        p = distribution(logits, torch.ones(len(batch)), recent, None, sampler.config).double()
        entropy = -p.xlogy(p).sum(1)
        variance = (p.xlogy(p) * p.clamp(min=1e-300).log()).sum(1) - entropy**2
        terms.append(torch.stack([-p.gather(1, tokens[:, None])[:, 0].log() - entropy, variance]))
        return tokens

    plain = ModelLoader(mini, CPU, options=RunOptions(eager=True)).decoder(follow)
    for _ in range(100):
        rows = []
        for name in "abcdefgh":
            ids = prompts.build(written(sentence(random, random.randint(4, 10), 0.5))).prefill_ids(loader.config.llm)
            generator = torch.Generator().manual_seed(random.getrandbits(32))
            rows.append(TokenSequence(name, ids, 0, 200, temperature, generator))
        spoken = decoded(drafted, rows, sampler)
        assert decoded(plain, rows, sampler) == spoken
    terms = torch.cat(terms, 1)
    excess, variance = terms.sum(1)
    print(f"{terms.shape[1]} tokens: {float(excess / variance.sqrt()):+.2f} standard deviations")
    return float(excess / variance.sqrt())


def test_they_surprise_it_no_more_and_no_less():
    assert abs(deviation(1.0)) < 3.5


def test_a_slightly_sharper_sampler_is_found():
    assert deviation(0.95) < -3.5
