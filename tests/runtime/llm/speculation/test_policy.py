import random
from collections import Counter

import pytest

from speechrt.llm.speculation.policy import ProposalPolicy


def choices(policy, rows, chance, extra_cost, rounds=400):
    """Counts the policy's choices in the second half of a simulated run.

    Each proposal is accepted with probability `chance`, and adds `extra_cost` to a plain step's cost of 1.
    """
    draw, chosen = random.Random(0), []
    for number in range(rounds):
        count = policy.choose(rows)
        accepted = [next((n for n in range(count) if draw.random() > chance), count) for _ in range(rows)]
        policy.record(rows, count, (1 + extra_cost * count) * (20 if number % 50 == 0 else 1), accepted)
        chosen.append(count)
    return Counter(chosen[rounds // 2 :])


@pytest.mark.parametrize(("chance", "extra_cost", "best"), [(0.9, 0.02, 7), (0.6, 0.2, 2), (0.1, 0.3, 0), (0.8, 1, 0)])
def test_it_settles_on_the_fastest_count(chance, extra_cost, best):
    def speed(count):
        return sum(chance**n for n in range(count + 1)) / (1 + extra_cost * count)

    chosen = choices(ProposalPolicy(7), 8, chance, extra_cost)
    assert chosen.most_common(1)[0][0] == best and sum(map(speed, chosen.elements())) > 0.97 * 200 * speed(best)


def test_each_batch_size_has_separate_costs():
    policy = ProposalPolicy(7)
    assert choices(policy, 32, 0.9, 1)[0] > 180 and choices(policy, 1, 0.9, 0.02)[7] > 180


def test_a_draft_that_was_dropped_comes_back():
    policy = ProposalPolicy(7)
    assert choices(policy, 8, 0, 0.1)[0] > 180 and policy.gauges()["acceptance_length"] == 1
    assert choices(policy, 8, 0.9, 0.1, 1200)[0] < 30
