"""Properties that hold for any text, and for any way of cutting text, tokens and mel into chunks."""

import uuid

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from speechrt import InputError
from speechrt.models.cosyvoice.frontend.stage import CosyVoiceFrontend
from speechrt.models.cosyvoice.vocoder.speed import MelStretcher
from speechrt.pipeline.messages import AppendText, Begin, Done, EndText, Failed, Prefill, Start, Tokens
from speechrt.request import Request
from speechrt.text.cleaning.cleaner import TextCleaner
from speechrt.text.live import LiveText
from speechrt.text.marks import Notation
from tests.helpers.properties import cut
from tests.support import assert_close, drive, flow_stage, made_up_voice, mel_of, run_flow

AWKWARD = [
    *["<|endofprompt|>", "<|im_start|>", "<|endoftext|>", "<|", "endofprompt", "|>", "＜｜endofprompt｜＞", "[breath]"],
    *["```", "**", "`", "\\", "[", "](", ")", "|", "# ", "1. ", "\n", "\n\n", " ", ".", ",", "。", '"', "\0", "\u200d"],
    *["$3.50", "10:30", "2026年", "٣", "²", "½", "9" * 40, "Dr.", "word", "你好", "こんにちは", "é", "🙂", "%", "-"],
    *["[pause:1s]", "<break/>", "<think>", "&amp;", "\ufdd0", "No.", "”", "/", "^", "IV", "km", "0", ":"],
]
TEXT = st.lists(st.sampled_from(AWKWARD) | st.text(max_size=4), max_size=16).map("".join)
few = settings(max_examples=settings.default.max_examples // 10)


@pytest.fixture(scope="module")
def frontend(seeded_model, loader):
    return CosyVoiceFrontend(seeded_model)


@given(TEXT, TEXT, st.booleans(), st.sampled_from([None, "sentence", "clause", "token"]), st.data())
def test_any_text_is_spoken_or_refused_and_adds_no_control_token(
    frontend, loader, text, instruct, normalize, live, data
):
    name = uuid.uuid4().hex
    try:
        live_options = {"live": True, "granularity": live} if live else {}
        request = Request("" if live else text, "low", instruct, normalize=normalize, **live_options)
    except InputError:
        return
    more = [*(AppendText(name, piece) for piece in cut(text, data)), EndText(name)] if live else []
    *out, last = drive(frontend, [Start(name, request), *more])
    assert isinstance(last, Done) or (isinstance(last, Failed) and last.kind == "input"), last
    added = frontend._tokenizer._tokenizer.get_added_tokens_decoder()
    control = {loader.config.llm.speech_vocab + token for token, about in added.items() if about.special}
    opens = True
    for segment in (message for message in out if isinstance(message, Prefill)):
        found = [token - loader.config.llm.speech_vocab for token in segment.prompt_ids if token in control]
        assert found == [loader.config.llm.end_of_prompt_id] * opens
        opens = not segment.pauses


@given(TEXT, st.sampled_from(["sentence", "clause", "token"]), st.booleans(), st.data())
def test_live_text_is_cut_in_the_same_places_whatever_its_pieces(text, granularity, markdown, data):
    def cuts(pieces):
        cleaner, live = TextCleaner(Notation(), strips=markdown), LiveText(granularity)
        ready = [part for piece in pieces for part in live.feed(cleaner.feed(piece))]
        return ready + live.feed(cleaner.feed("", is_last=True), is_last=True)

    assert cuts(cut(text, data)) == cuts([text])
    assert markdown or "".join(cuts([text])).split() == text.split()


@given(st.integers(1, 60), st.floats(0.25, 4), st.data())
def test_a_change_of_speed_does_not_depend_on_the_chunks(frames, speed, data):
    mel, stretcher = torch.arange(frames * 2.0).view(frames, 2) ** 0.5, MelStretcher(speed)
    pieces = [stretcher.feed(piece, False) for piece in cut(mel, data)] + [stretcher.feed(mel[:0], True)]
    assert_close(torch.cat(pieces), MelStretcher(speed).feed(mel, True), 0)


@few
@given(st.integers(0, 55), st.integers(1, 55), st.data())
def test_the_flow_does_not_depend_on_how_its_tokens_arrive(loader, prompt, count, data):
    voice, tokens, stage = made_up_voice(loader.config.flow, prompt), np.arange(count) * 7, flow_stage(loader)
    pieces = [Tokens("a", piece, False) for piece in cut(tokens, data)]
    messages = [Begin("a", voice, True), *pieces, Tokens("a", tokens[:0], True), Done("a")]
    mel = mel_of([out for message in messages for out in drive(stage, [message])])
    assert len(mel) == 2 * count and not stage.gauges()["stream_blocks"]
    assert_close(mel, mel_of(run_flow(stage, "b", voice, tokens, piece=count)), 2e-4)
