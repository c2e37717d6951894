"""Spells out numbers and symbols, and cleans up text as it was for the models' training."""

from __future__ import annotations

import functools
import re
import unicodedata
from typing import Any

_CHINESE_REPLACEMENTS = str.maketrans({"²": "平方", "³": "立方", ".": "。"} | dict.fromkeys("（）【】`"))
_STRAIGHT_QUOTES = str.maketrans("‘’“”", "''\"\"")
_LONGEST_NUMBER_DIGITS = 30  # inflect has no names for much longer numbers.
# wetext would read codes and phone numbers as amounts. They have a leading zero, ten or more digits that are not round,
# or groups of 3, 3 and 4.
_DIGIT_STRING = re.compile(
    r"(?<![\d.$€£¥])(?<!\d[,:])(?:\(?\d{3}\)?[- ]\d{3}-\d{4}|0\d{2,}(?:-\d{4,})*|\d{10,}(?<!0000))(?![.,]?\d)", re.ASCII
)
_DIGIT_NAMES = {
    "en": [f" {name} " for name in ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine")],
    "zh": list("零幺二三四五六七八九"),
}
_ABOUT = {"en": " about ", "zh": "约", "ja": "約"}


def _verbalize(text: str, language: str) -> str:
    """Returns Chinese, English or Japanese text with its dates, units and numbers as words."""
    if names := _DIGIT_NAMES.get(language):
        text = _DIGIT_STRING.sub(lambda match: "".join(names[int(c)] for c in match[0] if c.isdigit()), text)
    text = re.sub(r" (?=[.,?!](?!\d))", "", " ".join(text.replace("≈", _ABOUT[language]).split()))
    try:
        spoken = _wetext().normalize(text, lang=language)
    except AssertionError:
        # Its parser rejects some text with brackets. The model then reads that text as it was written.
        return text
    # wetext leaves in the escapes of its token syntax.
    return re.sub(r'\\(["\\])', r"\1", spoken)


def normalize(text: str, tags: re.Pattern[str], language: str, is_whole: bool = True) -> str:
    """Returns the text as it is to be spoken. A language that wetext does not know keeps its letters and digits.

    `tags` has one group, which matches the model's pronunciation and breath tags; they are left as they are. `is_whole`
    is False for a part of a sentence, whose final comma must not become a stop.
    """
    text = " ".join(unicodedata.normalize("NFC", text).split())
    if language not in ("zh", "en", "ja"):
        return text
    english = language == "en"
    pieces = tags.split(text.translate(_STRAIGHT_QUOTES) if english else text)
    for index in range(0, len(pieces), 2):
        if core := pieces[index].strip():
            spoken = _verbalize(core, language)
            pieces[index] = pieces[index].replace(core, re.sub(r"\d+", _spell_digits, spoken) if english else spoken)
    text = "".join(pieces)
    if language != "zh":
        return text
    # A space stays only between words in an alphabet.
    text = re.sub("(?<![!-\u1fff]) | (?![!-\u1fff])", "", text)
    text = text.translate(_CHINESE_REPLACEMENTS).replace(" - ", "，").replace("——", " ")
    return re.sub("[，,、]+$", "。", text) if is_whole else text


def _spell_digits(match: re.Match[str]) -> str:
    numbers = [match[0]] if len(match[0]) <= _LONGEST_NUMBER_DIGITS else list(match[0])
    return " ".join(_inflect().number_to_words(int(number)) for number in numbers)


@functools.cache
def _wetext() -> Any:
    from wetext import Normalizer

    return Normalizer(operator="tn", remove_erhua=False)


@functools.cache
def _inflect() -> Any:
    import inflect

    return inflect.engine()
