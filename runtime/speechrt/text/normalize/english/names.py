"""The readings of English abbreviations and Roman numerals."""

from __future__ import annotations

import re

from speechrt.text.normalize.english.numbers import cardinal, ordinal
from speechrt.text.normalize.english.words import LABELS, MONTH, NAME, RULER, STREETS, TITLES, is_counted
from speechrt.text.normalize.spans import NUMBER, Match, roman, text_after, text_before

_NUMBER = re.compile(rf" ?{NUMBER}")
_AFTER_STREET_NAME = re.compile(rf"(?:\d|\b(?:[Oo]n|[Aa]t|down|along|off|onto)) (?:[NSEW]\.? )?(?:{NAME} ){{1,3}}\Z")


def street(match: Match) -> str | None:
    """Reads St. or Dr. after a street's name. Before another name it is a title, unless a place is meant."""
    before, name = text_before(match), match[1].capitalize()
    may_be_title = name in TITLES and re.match(r"\.? [A-Z]", text_after(match))
    is_place = _AFTER_STREET_NAME.search(before) and not re.search(rf"(?:day|{MONTH}) \Z", before)
    return None if may_be_title and not is_place else STREETS[name]


def label(match: Match) -> str | None:
    """Reads "No." and its kind before a number. In "No. 5 minutes is enough", it is an answer."""
    number = _NUMBER.match(match.string, match.end())
    may_be_answer = match[1] == "no" or (match[1] == "No" and re.fullmatch(r"(?:.*[.?!])?\W*", text_before(match)))
    is_count = number and (is_counted(number) or text_after(number).startswith(" of "))
    return None if may_be_answer and is_count else LABELS[match[1].lower()] + " "


def regnal_number(match: Match) -> str | None:
    """Reads a ruler's number. A lone I needs more evidence, since in "I told Henry I was late" it is a pronoun."""
    before, after = text_before(match), text_after(match)
    has_title = re.search(rf"{RULER} (?:\w+ ){{1,2}}\Z", before)
    is_subject = re.search(r"(?:\A|, |\bbut )\w+ \Z", before) and re.match(r" (?:was|had|is|became|\w+ed)\b", after)
    if match[0] == "I" and not (has_title or is_subject or re.match(r" of |'s|[,.;]|\Z", after)):
        return None
    return "the " + ordinal(roman(match[0])).title()


def roman_cardinal(match: Match) -> str | None:
    is_pronoun = match[0] == "I" and re.match(r" (?:am|have|read|think|wrote|want|need|like|love)\b", text_after(match))
    return None if is_pronoun or match[0] in ("L", "C") else cardinal(roman(match[0]))
