import random
import re

import pytest

from speechrt.text.language import detect, language_code
from speechrt.text.normalize import normalize
from speechrt.text.split import paragraphs, sentence_ends, split_segments

TAGS = re.compile(r"(\[AA1\]|\[breath\]|</?strong>)")


@pytest.mark.parametrize(
    ("written", "spoken"),
    [
        ("I have 3.5 dogs", "I have three point five dogs"),
        ('He said "stop" 2 times', 'He said "stop" two times'),
        ("Say [AA1] <strong>5</strong> times", "Say [AA1] <strong>five</strong> times"),
        ("Two\r\nlines,\tand\u00a0a space", "Two lines, and a space"),
        ("2026年，\n很好，", "二零二六年，很好。"),
        ("It’s “fine”", 'It\'s "fine"'),
        ("去 café au lait 吧", "去café au lait吧"),
        ("报道[AA1]予", "报道[AA1]予"),
        ("Die Fläche misst 10 m².", "Die Fläche misst 10 m²."),
        ("Ich habe 3,50 Euro", "Ich habe 3,50 Euro"),
        ("Tengo 25 años", "Tengo 25 años"),
        ("У меня 2 кота", "У меня 2 кота"),
        ("3월 5일에 만나요", "3월 5일에 만나요"),
        ("3月5日に会いましょう", "三月五日に会いましょう"),
        ("The cafe\u0301 in Zürich is at gate 7", "The café in Zürich is at gate seven"),
        ("号码是13800138000对吗", "号码是幺三八零零幺三八零零零对吗"),
        ("≈5 km/s", "about five kilometers per second"),
        ("Call (212) 555-0123.", "Call two one two five five five zero one two three."),
        ("It is 1,005 or 0.005", "It is thousand and five or zero point oh oh five"),
        ("PIN 0042", "PIN zero zero four two"),
    ],
)
def test_normalize(written, spoken):
    assert normalize(written, TAGS, detect(written)) == spoken


def test_a_named_language_decides():
    assert [normalize("Gate 7", TAGS, language_code(name)) for name in ("de-AT", "English")] == ["Gate 7", "Gate seven"]
    assert (language_code("Auto"), language_code("zh_CN")) == (None, "zh")


def test_a_text_with_no_sign_is_in_the_language_before_it():
    assert [detect("1, 2, 3.", before) for before in ("zh", "other")] == ["zh", "other"]
    assert detect("Gate 7", "zh") == "en"


def test_kept_digits_are_never_cut_apart():
    for segment in split_segments("Es kostet 3.50 um 10:30 oder 1,000 und so weiter " * 20, len):
        assert all(word in ("3.50", "10:30", "1,000") for word in re.findall(r"\S*\d", segment))


def test_text_that_wetext_rejects_is_kept():
    assert normalize("say [AB1] 5 <b>x</b>", TAGS, "en").replace(" ", "").startswith("say[ABone]five")


def test_any_run_of_digits_is_spelled(monkeypatch):
    monkeypatch.setattr("speechrt.text.normalize._verbalize", lambda text, language: text)
    assert normalize("9" * 40 + " ٣", TAGS, "en") == "nine " * 40 + "three"


@pytest.mark.parametrize("seed", range(20))
def test_splitting_loses_nothing_and_bounds_every_segment(seed):
    choose = random.Random(seed)
    words = choose.choice(
        [["word ", "no, ", "end. ", '"quoted." ', "wait... ", "x" * 150], ["字", "好，", "。", "“对。”"], ["字"]]
    )
    text = "".join(choose.choices(words, k=300)) + "end."
    segments = split_segments(text, len)
    assert re.sub(r"\W", "", "".join(segments)) == re.sub(r"\W", "", text)
    assert max(map(len, segments)) <= 180


@pytest.mark.parametrize(
    ("text", "rest"),
    [("It costs $3.", "It costs $3."), ("One. Two! Thr", " Thr"), ("你好。再", "再"), ('"Go." He', " He")],
)
def test_only_complete_sentences_end(text, rest):
    assert text[max(sentence_ends(text), default=0) :] == rest


@pytest.mark.parametrize(("unit", "ending"), [("It is 3.5 now.\n", "now."), ("word ", "word"), ("字", "字")])
def test_a_book_without_blank_lines_comes_in_bounded_pieces(unit, ending):
    pieces = paragraphs(unit * 3000)
    assert "".join(pieces) == unit * 3000
    assert all(len(piece) <= 2000 and piece.strip().endswith(ending) for piece in pieces)
