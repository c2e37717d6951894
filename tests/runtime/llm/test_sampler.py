import pytest
import torch

from speechrt.llm.sampler import RasConfig, draw_noise, likeliest, sample

RAS = RasConfig(top_p=0.8, top_k=4, window=10, repeat_share=0.1)
DRAWS = 20_000


def frequencies(probabilities, recent, temperature=1.0):
    generator = torch.Generator().manual_seed(0)
    noise = torch.stack([draw_noise(generator, len(probabilities), RAS) for _ in range(DRAWS)])
    logits, window = torch.tensor(probabilities).log().expand(DRAWS, -1), torch.tensor(recent).expand(DRAWS, -1)
    tokens = sample(logits, torch.full((DRAWS,), temperature), window, noise, RAS)
    return tokens.bincount(minlength=len(probabilities)) / DRAWS


def distance(a, b):
    return float((a - torch.as_tensor(b)).abs().sum() / 2)


def test_it_follows_the_closed_form_of_ras():
    s = torch.tensor([0.05, 0.4, 0.3, 0.15, 0.06, 0.04])
    nucleus = torch.tensor([0, 0.4, 0.3, 0.15, 0, 0]) / 0.85
    repeated = torch.tensor([1, 1, 0, 1, 0, 0])
    thrown_away = nucleus * repeated / (1 - s)
    seen = frequencies(s.tolist(), [0, 1, 3, -1])
    assert distance(seen, nucleus * (1 - repeated) + s * (thrown_away.sum() - thrown_away)) < 0.015
    assert distance(seen, nucleus) > 0.2


def test_top_k_caps_a_flat_nucleus_and_ties_keep_their_order():
    assert distance(frequencies([0.1] * 10, [-1]), [0.25] * 4 + [0] * 6) < 0.015


def test_a_confident_repeat_is_redrawn_from_everything_else():
    assert distance(frequencies([1.0, 3e-38, 1e-38, 0], [0]), [0, 0.75, 0.25, 0]) < 0.015


def test_temperature_sharpens_and_zero_is_argmax_without_ras():
    assert distance(frequencies([0.6, 0.4], [-1], temperature=0.5), [36 / 52, 16 / 52]) < 0.015
    assert frequencies([0.6, 0.4], [0], temperature=0.0).tolist() == [1, 0]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("count", [25, 7000])
def test_the_likeliest_ids_are_those_of_a_stable_sort(dtype, count):
    logits = torch.randn(4, 6761, generator=torch.Generator().manual_seed(0)) * torch.tensor([[0], [1], [5], [99]])
    probabilities = torch.cat([logits, logits.round()]).softmax(-1).to(dtype)
    expected = probabilities.sort(descending=True, stable=True)
    assert all(map(torch.equal, likeliest(probabilities, count), (part[:, :count] for part in expected)))
