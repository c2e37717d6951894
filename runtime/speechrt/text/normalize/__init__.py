"""Spells out numbers, symbols and abbreviations. Each language has one table of rules."""

from __future__ import annotations

import re

from speechrt.text.marks import without_readings
from speechrt.text.normalize import chinese, japanese
from speechrt.text.normalize.english import rules as english

_LANGUAGES = {"en": english.read, "zh": chinese.read, "ja": japanese.read}


def normalize(text: str, language: str, before: str = "") -> str:
    """Returns cleaned text as it is to be spoken. A language that has no rules keeps its letters and digits.

    `before` is the start of the sentence, if that came earlier. The rules look at it, and it is not returned.
    """
    if read := _LANGUAGES.get(language):
        before = re.sub(r"\s+", " ", before).lstrip()
        text = re.sub(r"\s+", " ", text).rstrip()
        text = read(before + (text if before and not before.endswith(" ") else text.lstrip()), len(before))
    return " ".join(without_readings(text).split())
