"""Tests the speculative decoder on `mini` and its trained draft, whose proposals are both accepted and rejected."""

import pytest
import torch

from speechrt import Speech
from speechrt.models.context import RunOptions
from speechrt.models.cosyvoice.frontend.stage import CosyVoiceFrontend
from speechrt.models.cosyvoice.llm.stage import LlmStage
from speechrt.models.cosyvoice.loader import ModelLoader
from speechrt.pipeline.messages import AppendText, Cancel, EndText, Failed, Start
from speechrt.request import Request
from speechrt_app import load
from speechrt_app.loading import converted
from speechrt_convert.drafting import converted_draft
from tests.support import CPU, CUDA, SEEDED_V2, drive, tokens_of

TEXTS = ["Your order number is four two seven one.", "Hello.", "Please hold, we will call you again tomorrow morning."]


@pytest.fixture(scope="module")
def mini():
    return converted("mini")


@pytest.fixture(scope="module")
def prompts(mini):
    frontend = CosyVoiceFrontend(mini)

    def prompts(name, text, live=False, **options):
        live_options = {"live": True, "granularity": "token"} if live else {}
        request = Request("" if live else text, "tom", stream=True, normalize=False, **live_options, **options)
        live_text = [AppendText(name, text), EndText(name)] if live else []
        return drive(frontend, [Start(name, request), *live_text])

    return prompts


def stage_of(mini, count=None, device=CPU, sampling=None, kv_slots=None):
    loader = ModelLoader(
        mini,
        device,
        options=RunOptions(draft=converted_draft("mini", mini), sampling=sampling or {}),
        kv_slots=kv_slots,
    )
    stage = LlmStage(loader.decoder(), loader.config)
    if count is not None:
        stage._decoder.policy.choose = lambda rows: count
    return stage


@pytest.fixture(scope="module")
def greedy(mini, prompts):
    requests = [prompts(str(n), text, live=n == 3, temperature=0) for n, text in enumerate([*TEXTS, TEXTS[2]])]
    plain = ModelLoader(mini, CPU, options=RunOptions(eager=True))
    return requests, drive(LlmStage(plain.decoder(), plain.config), [m for messages in requests for m in messages])


@pytest.mark.parametrize(("count", "graphed"), [(0, False), (1, False), (7, False), (None, False), (4, True)])
def test_greedy_output_is_the_same_while_requests_join_pause_and_leave(request, mini, prompts, greedy, count, graphed):
    requests, expected = greedy
    graphs = request.getfixturevalue("gpu") if graphed else None
    stage = stage_of(mini, count, CUDA if graphed else CPU)
    out = []
    for messages in (prompts(f"leaves {count}", TEXTS[0]), *requests):
        out += stage.receive(messages) + [message for _ in range(5) for message in stage.step()]
    out += drive(stage, [Cancel(f"leaves {count}")])
    assert all(tokens_of(out, str(n)) == tokens_of(expected, str(n)) != [] for n in range(4))
    assert not stage._decoder._slots.lengths and (not graphed or graphs.replayed > 2 * graphs.captured > 0)
    assert count == 0 or stage.gauges()["acceptance_length"] > 1.3


@pytest.mark.parametrize("sampling", [{}, {"top_k": 15, "top_p": 0.95, "penalty": 1.1}], ids=["ras", "plain"])
def test_the_mean_acceptance_length_is_at_least_two(mini, prompts, sampling):
    stage = stage_of(mini, 7, sampling=sampling)
    out = drive(stage, [m for n in range(12) for m in prompts(f"{n} {sampling}", TEXTS[n % 3], seed=n)])
    assert stage.gauges()["acceptance_length"] >= 2 and not any(getattr(m, "truncated", False) for m in out)


def test_a_draft_that_gives_nan_changes_nothing_but_an_llm_that_does_fails(mini, greedy):
    requests, expected = greedy
    stage = stage_of(mini, 4)
    network = stage._decoder._network
    network.draft.fc.weight[0] = network.draft.lm_head.weight[3] = torch.nan
    assert tokens_of(drive(stage, requests[0]), "0") == tokens_of(expected, "0")
    out = stage.receive(requests[1]) + stage.step()
    network.table[:] = torch.nan
    assert [m.reason[:26] for m in out + drive(stage, []) if isinstance(m, Failed)] == ["the LLM's output holds NaN"]


def test_a_seeded_draft_on_cosyvoice2_is_dropped_and_loses_nothing():
    with (
        load(SEEDED_V2, backend="torch", steps=1) as plain,
        load(SEEDED_V2, backend="torch", steps=1, draft="random:dspark") as drafted,
    ):
        request = Request("Hi.", stream=True, temperature=0, trace=True, exact_tokens=60)
        first, second = (
            Speech.join(engine._core.submit(request)).speech_tokens.tolist() for engine in (plain, drafted)
        )
        assert first == second and drafted._core.gauges()["llm"]["plain_rounds"] > 0
