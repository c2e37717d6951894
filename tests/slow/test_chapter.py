"""A long text on `mini`: the words that it loses, and how far its segments differ."""

import random

import numpy as np
import pytest
from rapidfuzz.distance import Levenshtein

from speechrt import Speech
from speechrt.audio.loudness import frame_powers
from speechrt.request import Request
from speechrt_app import load
from speechrt_app.evaluation.similarity import SpeakerSimilarity
from speechrt_app.lists import Item
from speechrt_app.loading import converted
from tests.helpers.listening import load_whisper

pytestmark = pytest.mark.slow

SENTENCES = [
    "Good morning, and welcome.",
    "Your train is ready now, thank you.",
    "Please hold, we will call you again tomorrow.",
    "Sorry, your flight is late this evening.",
    "This is your next message.",
    "We have your order, and your ticket is ready.",
]


def words(text):
    return "".join(c if c.isalnum() else " " for c in text.lower()).split()


def test_a_chapter_of_5000_characters_keeps_its_words_voice_and_loudness():
    draw = random.Random(0)
    text = "\n\n".join(" ".join(draw.sample(SENTENCES, 4)) for _ in range(35))
    with load("mini", backend="torch") as engine:
        segments = list(engine._core.submit(Request(text, "linda", seed=0)))
    edits = Levenshtein.editops(words(text), words(" ".join(load_whisper().transcribe(segments, "en"))))
    deleted = sum(edit.tag == "delete" for edit in edits) / len(words(text))
    similarity_model = SpeakerSimilarity(converted("mini"), None)
    least_like = min(similarity_model.of(segment, Item("", "", "linda")) for segment in segments)
    powers = [frame_powers(segment.samples, segment.sample_rate) for segment in segments]
    spread = np.ptp([10 * np.log10(power[power > 1e-4].mean()) for power in powers])
    print(f"{len(text)} characters, {Speech.join(segments).seconds:.0f} s in {len(segments)} segments")
    print(f"{deleted:.1%} of words lost, similarity at least {least_like:.2f}, loudness within {spread:.1f} dB")
    assert len(text) > 5000 and deleted < 0.03 and least_like > 0.9 and spread < 1
