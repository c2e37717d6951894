from random import Random

import pytest

from speechrt_app.evaluation.wer import compare, language_of, units

DIGITS = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"]


@pytest.mark.parametrize(
    ("text", "transcript"),
    [
        ("Four thousand two hundred seventy-one.", "4,271"),
        ("It costs twenty five dollars, or ten percent.", "It costs $25 or 10%."),
        ("The twenty-first, in room zero seven.", "the 21st in Room 07"),
        ('Wait [pause:1.5s] and <break time="2s"/> go.', "Wait and go."),
        ("We’re [breath] <strong>late</strong> (again).", "We are late again!"),
        ("The colour.", "the color"),
        ("今天有25个人，对吗？", "今天有二十五個人對嗎"),
        ("こんにちは、世界。", "こんにちは 世界"),
    ],
)
def test_other_ways_to_write_the_same_speech_are_no_errors(text, transcript):
    difference = compare(text, transcript, language_of(text), {"colour": "color"})
    assert difference.errors == 0 < difference.length


def test_digits_count_one_by_one_however_they_are_written():
    random = Random(0)
    for _ in range(300):
        digits = [random.randrange(10) for _ in range(random.randint(1, 8))]
        wanted = ["gate", *map(str, digits), "please"]
        spelled = "".join(DIGITS[digit] + random.choice((" ", ", ", "-")) for digit in digits)
        figures = "".join(str(digit) + random.choice(("", " ", ", ", "-", ".", ",")) for digit in digits)
        for written in (spelled, figures):
            assert units(f"Gate {written} please.", "en", {}) == wanted, written


def test_each_kind_of_error_is_counted_and_placed():
    difference = compare("Call me at gate five now.", "Well, call me at gate 9.", "en", {})
    assert (difference.substitutions, difference.deletions, difference.insertions, difference.length) == (1, 1, 1, 6)
    assert difference.rate == 0.5 and difference.pieces[:2] == [("", "well"), ("call me at gate",) * 2]


def test_a_missing_ending_is_told_from_a_missing_middle():
    assert compare("Thank you, goodbye.", "Thank you.", "en", {}).lacks_ending
    assert not compare("Thank you, goodbye.", "Thank, goodbye.", "en", {}).lacks_ending


def test_chinese_is_scored_by_character_and_other_scripts_keep_their_marks():
    difference = compare("今天天气很好。", "今天天汽很好", "zh", {})
    assert (difference.unit, difference.errors, difference.length) == ("character", 1, 6)
    assert units("Schön, नमस्ते!", "de", {}) == ["schön", "नमस्ते"]
