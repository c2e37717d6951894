"""Tests that speculation keeps the target's distribution. The oracle is the plain sampler, one token at a time."""

from types import SimpleNamespace

import pytest
import torch

from speechrt.llm.sampler import RasConfig, RasSampler, distribution, draw
from speechrt.llm.speculation import round as rounds
from tests.support import assert_close

VOCAB, STOP, DRAWS, LENGTH = 6, 5, 40_000, 3
RAS, PLAIN = RasConfig(0.8, 4, 3, 0.3), RasConfig(0.9, 4, 3, 0.3, penalty=1.5)
RANDOM = torch.Generator().manual_seed(0)
#: The target's logits, indexed by the previous token.
TARGET = 1.5 * torch.randn(VOCAB, VOCAB, generator=RANDOM)
DRAFT = TARGET + torch.randn(VOCAB, VOCAB, generator=RANDOM)
START = torch.tensor([[-1, 2, 0]]).expand(DRAWS, -1)
MIN_TOKENS = 2


def marks(history):
    return (history[:, :, None] == torch.arange(VOCAB)).any(1) & (torch.arange(VOCAB) < STOP)


def noise(*shape):
    return torch.empty(DRAWS, *shape).exponential_(generator=RANDOM)


def plainly(config):
    history = START
    sampler = RasSampler(config, STOP)
    temperature = torch.full((DRAWS,), 0.9)
    for step in range(LENGTH):
        seen = marks(history) if config.penalty else None
        too_short = torch.full((DRAWS,), step < MIN_TOKENS)
        token = sampler.on_device(
            TARGET[history[:, -1]], too_short, temperature, history[:, -3:], noise(4 + VOCAB), seen
        )
        history = torch.cat([history, token[:, None]], 1)
    return history[:, 3:]


def speculatively(config, count):
    """Samples with the real round, on a target and a draft that are look-up tables."""
    target = SimpleNamespace(states=lambda embeds, *_: (embeds, [embeds]), logits=lambda states: states @ TARGET)
    draft = SimpleNamespace(layers=[None], config=SimpleNamespace(taps=[0]), markov=lambda previous: DRAFT[previous])
    draft.context = lambda states, positions: torch.zeros(2, DRAWS, 1, positions.shape[1], 1)
    draft.proposal_logits = lambda *_: torch.zeros(DRAWS, 1, count, VOCAB)
    network = rounds.SpeculativeModel(target, draft, torch.eye(VOCAB), RasSampler(config, STOP))
    history = torch.nn.functional.pad(START, (0, LENGTH * (count + 1)), value=-1)
    generated = torch.zeros(DRAWS, dtype=int)
    for _ in range(LENGTH):
        state = rounds.RoundState(
            temperature=torch.full((DRAWS,), 0.9),
            recent=history.gather(1, generated[:, None] + torch.arange(3)),
            counters=torch.stack([0 * generated, MIN_TOKENS - generated], 1),
            seen=marks(history),
        )
        cache = torch.zeros(2, DRAWS, 1, count + 1, 1)
        tokens, accepted = network.round(state, noise(count + 1, VOCAB + 1), cache)
        steps = torch.arange(count + 1)
        history.scatter_(1, 3 + generated[:, None] + steps, tokens.where(steps <= accepted[:, None], -1))
        generated += accepted + 1
    return history[:, 3 : 3 + LENGTH]


def deviation(a, b):
    """Returns the two-sample chi-square of whole sequences, in standard deviations above its mean."""
    a, b = (torch.bincount((x * VOCAB ** torch.arange(LENGTH)).sum(1), minlength=VOCAB**LENGTH) for x in (a, b))
    cells = a + b > 0
    return float((((a - b) ** 2 / (a + b))[cells].sum() - cells.sum()) / (2 * cells.sum()).sqrt())


@pytest.mark.parametrize("count", [0, 1, 3])
@pytest.mark.parametrize("config", [RAS, PLAIN], ids=["ras", "plain"])
def test_sequences_have_the_targets_distribution(config, count):
    RANDOM.manual_seed(count)
    assert deviation(plainly(config), speculatively(config, count)) < 3.5


@pytest.mark.parametrize("mistake", ["redraws from p", "is lenient", "takes the nucleus for RAS"])
def test_a_wrong_acceptance_rule_is_found(monkeypatch, mistake):
    right = rounds.accept

    def accept(proposals, target, drafted, noise):
        accepted, last = right(proposals, target, drafted * (0.7 if mistake == "is lenient" else 1), noise)
        if "redraws" in mistake:
            last = draw(target[torch.arange(DRAWS), accepted], noise[:, -1, :-1])
        return accepted, last

    monkeypatch.setattr(rounds, "accept", accept)
    if "nucleus" in mistake:
        monkeypatch.setattr(
            rounds, "distribution", lambda a, b, recent, *rest: distribution(a, b, recent * 0 - 1, *rest)
        )
    RANDOM.manual_seed(0)
    assert deviation(plainly(RAS), speculatively(RAS, 3)) > 10


def test_after_a_certain_token_the_redraw_is_from_all_the_others():
    logits, recent = torch.tensor([[200.0, 1.0, 0.0, -torch.inf]]), torch.tensor([[-1, -1, 0]])
    assert_close(distribution(logits, torch.ones(1), recent, None, RAS)[0], torch.tensor([0, 0.7311, 0.2689, 0]), 1e-4)


def test_plain_sampling_is_that_of_transformers():
    import transformers as hf

    logits, history = 2 * torch.randn(50, 30, generator=RANDOM.manual_seed(0)), torch.arange(500).view(50, 10) % 30
    steps = hf.RepetitionPenaltyLogitsProcessor(1.5), hf.TemperatureLogitsWarper(0.8), hf.TopKLogitsWarper(4)
    expected = hf.LogitsProcessorList([*steps, hf.TopPLogitsWarper(0.9)])(history, logits.clone()).softmax(1)
    seen = torch.zeros(50, 30, dtype=torch.bool).scatter(1, history, True)
    assert_close(distribution(logits, torch.full((50,), 0.8), history, seen, PLAIN), expected, 1e-6)
