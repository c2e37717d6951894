import random
import re

import pytest

from speechrt.text.sentences import sentence_ends
from speechrt.text.split import split_segments
from tests.helpers.text import cuts, segments


@pytest.mark.parametrize("words", ["Es kostet 3.50 um 10:30 oder 1,000 und so weiter ", "Dr. Oz uses Node.js, a.m. "])
def test_no_segment_ends_inside_a_word_or_after_an_abbreviation(words):
    parts = split_segments(words * 20 + "now.", len)
    assert len(parts) > 3 and {word for part in parts for word in part.split()} == {*words.split(), "now."}
    assert not any(part.endswith("Dr.") for part in parts)


@pytest.mark.parametrize("seed", range(20))
def test_splitting_loses_nothing_and_bounds_every_segment(seed):
    choose = random.Random(seed)
    words = choose.choice(
        [["word ", "no, ", "end. ", '"quoted." ', "wait... ", "x" * 150], ["字", "好，", "。", "“对。”"], ["字"]]
    )
    text = "".join(choose.choices(words, k=300)) + "end."
    parts = split_segments(text, len)
    assert re.sub(r"\W", "", "".join(parts)) == re.sub(r"\W", "", text)
    assert max(map(len, parts)) <= 180


@pytest.mark.parametrize(
    ("text", "rest"),
    [("It costs $3.", "It costs $3."), ("One. Two! Thr", " Thr"), ("你好。再", "再"), ('"Go." He', " He")],
)
def test_only_complete_sentences_end(text, rest):
    assert text[max(sentence_ends(text), default=0) :] == rest


@pytest.mark.parametrize(("unit", "ending"), [("It is 3.5 now.\n", "now."), ("word ", "word"), ("字", "字")])
def test_a_book_without_blank_lines_comes_in_bounded_pieces(unit, ending):
    pieces = [piece for piece in cuts([unit * 3000], "paragraph") if piece.strip()]
    assert "".join(pieces).strip() == (unit * 3000).strip()
    assert all(len(piece) <= 2000 and piece.strip().endswith(ending) for piece in pieces)


def test_a_live_clause_keeps_its_comma():
    assert segments("如果下雨，就不去。It is hot, so swim.", live="clause") == [
        "如果下雨，",
        "就不去。",
        "It is hot,",
        "so swim.",
    ]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Two\r\nlines,\tand\u00a0a space", ["Two lines, and a space."]),
        ("It’s “fine”", ['It\'s "fine".']),
        ("Chapter 3\nThe night came and\nJohn left.", ["Chapter three. The night came and John left."]),
        ("第二章 离别\n下雨了。", ["第二章，离别。下雨了。"]),
        ("2026年，\n很好，", ["二零二六年，很好。"]),
        (
            "写到了页边，所以被折\n成了两行。",
            ["写到了页边，所以被折成了两行。"],
        ),
        ("We drink 茶", ["We drink 茶."]),
        ("Wait[pause:1.5s], then <break/>go.", ["Wait.", 1.5, "then.", 0.5, "go."]),
        ("Your PIN is [pause:1s] 7305", ["Your PIN is.", 1.0, "seven three zero five."]),
    ],
)
def test_lines_stops_and_pauses(text, expected):
    assert segments(text) == expected
