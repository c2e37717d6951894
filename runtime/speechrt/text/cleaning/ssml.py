"""What the SSML elements that steer the reading stand for in cleaned text."""

from __future__ import annotations

import re
from collections.abc import Mapping

from speechrt.text.cleaning.phonemes import pronounced
from speechrt.text.marks import CARDINAL, DURATION, ORDINAL, Notation, pause_mark, seconds_of

#: Each of these elements is replaced together with its content, if it has the attribute that is named here.
REPLACED_ELEMENTS = {"sub": "alias", "say-as": "interpret-as", "phoneme": "ph"}

_BREAK_SECONDS = {"none": 0, "x-weak": 0.1, "weak": 0.25, "medium": 0.5, "strong": 0.75, "x-strong": 1.25}
_INTEGER = r"\d+(?:,\d{3})*"


def read_break(attributes: Mapping[str, str]) -> str:
    time = re.fullmatch(DURATION, attributes.get("time", "").strip(), re.IGNORECASE)
    seconds = seconds_of(time) if time else _BREAK_SECONDS.get(attributes.get("strength", ""), _BREAK_SECONDS["medium"])
    return pause_mark(seconds) if seconds else " "


def read_element(name: str, attributes: Mapping[str, str], content: str, notation: Notation) -> str:
    """Returns what is read for one of `REPLACED_ELEMENTS`. With unusable attributes, that is its content."""
    if name == "sub":
        return attributes["alias"]
    if name == "phoneme":
        return pronounced(attributes.get("alphabet", "ipa").lower(), attributes["ph"], notation) or content
    match attributes["interpret-as"].lower():
        case "characters" | "spell-out" | "verbatim":
            return " ".join(CARDINAL + c if c.isdecimal() else c.upper() for c in content if c not in " -")
        case "digits":
            return re.sub(r"\d+", lambda digits: _one_by_one(digits[0]), content)
        case "telephone":
            groups = re.findall(r"\+?\d+|[^\W\d]+", content)
            return ", ".join(group if group.isalpha() else _one_by_one(group) for group in groups)
        case "cardinal" | "number":
            return re.sub(rf"{_INTEGER}(?:\.\d+)?", rf"{CARDINAL}\g<0>", content)
        case "ordinal":
            return re.sub(rf"({_INTEGER})(?:st|nd|rd|th)?", rf"{ORDINAL}\1", content)
        case "date":
            return _date(content, attributes.get("format", ""))
    return content


def _one_by_one(digits: str) -> str:
    return " ".join(CARDINAL + digit if digit.isdecimal() else digit for digit in digits)


def _date(content: str, order: str) -> str:
    """Rewrites a date as 2026-03-05, --03-05 or 03/2026, which no language's rules misread."""
    fields = list(dict.fromkeys(re.findall("[ymd]", order.lower())))
    numbers = re.findall(r"\d+", content)
    if len(numbers) == 1 and len(fields) > 1:
        widths = "".join(rf"(\d{{{4 if field == 'y' else 2}}})" for field in fields)
        numbers = list(packed.groups()) if (packed := re.fullmatch(widths, numbers[0])) else []
    if len(numbers) != len(fields) or "m" not in fields or len(fields) < 2 or re.search(r"[^\W\d]", content):
        return content
    date = dict(zip(fields, numbers, strict=True))
    if len(year := date.get("y", "-")) == 2:
        year = ("19" if year >= "69" else "20") + year  # POSIX puts two-digit years into centuries so.
    month = date["m"].zfill(2)
    return f"{year}-{month}-{date['d'].zfill(2)}" if "d" in date else f"{month}/{year}"
