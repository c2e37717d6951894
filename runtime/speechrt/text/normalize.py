"""Spelling out numbers and symbols, with the clean-up that the models saw in training."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable
from typing import Any

#: (text, is_chinese) -> the text with dates, units and numbers as words.
Verbalizer = Callable[[str, bool], str]

_CHINESE_REPLACEMENTS = str.maketrans({"²": "平方", "³": "立方", ".": "。"} | dict.fromkeys("（）【】`"))
_STRAIGHT_QUOTES = str.maketrans("‘’“”", "''\"\"")
_LONGEST_NUMBER_DIGITS = 30  # inflect runs out of names soon after


def is_chinese(text: str) -> bool:
    return re.search("[\u4e00-\u9fff]", text) is not None


def wetext_verbalizer(text: str, chinese: bool) -> str:
    try:
        spoken = _wetext().normalize(text, lang="zh" if chinese else "en")
    except AssertionError:
        # Its parser rejects some text with brackets. The model then reads that text as it was written.
        return text
    # wetext leaves in the escapes of its own token syntax.
    return re.sub(r'\\(["\\])', r"\1", spoken)


def normalize(text: str, tags: re.Pattern[str], verbalize: Verbalizer = wetext_verbalizer) -> str:
    """`tags` has one group, which matches the model's pronunciation and breath tags; they are left as they are."""
    chinese = is_chinese(text)
    pieces = tags.split(" ".join((text if chinese else text.translate(_STRAIGHT_QUOTES)).split()))
    for index in range(0, len(pieces), 2):
        if core := pieces[index].strip():
            spoken = verbalize(core, chinese)
            pieces[index] = pieces[index].replace(core, spoken if chinese else re.sub(r"\d+", _spell_digits, spoken))
    text = "".join(pieces)
    if not chinese:
        return text
    # A space stays only between words in an alphabet.
    text = re.sub("(?<![!-\u1fff]) | (?![!-\u1fff])", "", text)
    text = text.translate(_CHINESE_REPLACEMENTS).replace(" - ", "，").replace("——", " ")
    return re.sub("[，,、]+$", "。", text)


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
