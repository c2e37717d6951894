"""The readings of English digits that may be no amount, such as codes, years and serial numbers, and of addresses."""

from __future__ import annotations

import re

from speechrt.text.normalize.english.numbers import cardinal, digits, in_pairs, two_digits
from speechrt.text.normalize.english.words import NUMBERED, is_amount, is_code, is_counted, is_year
from speechrt.text.normalize.spans import DASH, Match, text_before

_ADDRESS_MARKS = {".": "dot", "/": "slash", ":": "colon", "-": "dash", "_": "underscore", "@": "at", "+": "plus"}
_ADDRESS_MARKS |= {"?": "question mark", "=": "equals", "&": "and", "%": "percent", "#": "hash", "~": "tilde"}


def address(match: Match) -> str:
    parts = re.findall(r"[A-Za-z]+|.", match[0])
    spelled = [part.upper() if part in ("http", "https", "www", "ftp") else part for part in parts]
    return " ".join(digits(part) or _ADDRESS_MARKS.get(part, part) for part in spelled)


def groups(match: Match) -> str:
    """Reads a telephone number or a code digit by digit, with a comma between its groups."""
    spoken = ", ".join(digits(group) or group for group in re.findall(r"\d+|[A-Za-z]+", match[0]))
    if match[0].startswith("1-800-"):
        return spoken.replace(digits("800"), "eight hundred", 1)
    return f"plus {spoken}" if match[0].startswith("+") else spoken


def labelled_groups(match: Match) -> str | None:
    """Reads groups of digits that a word calls a code. Two groups of three are one anyway, unless they count."""
    is_pair = re.fullmatch(r"\d{3} \d{3}", match[0]) and not is_counted(match)
    return groups(match) if is_pair or is_code(match) else None


def short_telephone(match: Match) -> str | None:
    """Reads 555-0172, which "500-1000" and "225-1224 people" only look like."""
    is_range = is_counted(match) or re.fullmatch(r"\d\d[05]-[1-9]\d\d0", match[0])
    return groups(match) if is_code(match) or not is_range else None


def version(match: Match) -> str:
    parts = (digits(part) if part[0] == "0" else cardinal(part) for part in re.findall(r"\d+", match[0]))
    return "v " * match[0][0].isalpha() + " point ".join(parts)


def integer(match: Match) -> str:
    """Reads bare digits as a code, a year or a count."""
    number, before = match[0], text_before(match)
    if len(number) == 2 and number[0] == "0" and not is_code(match):
        if re.search(rf"\d{{4}}{DASH}\Z", before):
            return two_digits(int(number))
        if re.search(r"[A-Z][a-z]+ \Z", before):
            return cardinal(number)
    if len(number) > 1 and number[0] == "0" and not re.search(rf"{NUMBERED} \Z", before):
        return digits(number)
    # In "the number is 500" and "order 500", a round number is more likely an amount.
    may_be_amount = number.endswith("00") and re.search(r"(?i)(?:number|no\.|order)\D*\Z", before)
    if len(number) > 2 and is_code(match) and not may_be_amount:
        return digits(number)
    if len(number) == 4 and is_year(match):
        return in_pairs(number)
    is_zip_code = len(number) == 5 and re.search(r", [A-Z]{2},? \Z", before)
    is_long = len(number) > 5 and not number.endswith("000") and not is_amount(match)
    return digits(number) if is_zip_code or is_long else cardinal(number)


def serial(match: Match) -> str:
    """Reads the digits in a name such as MP3, 512K or A380, and keeps its letters."""
    is_amount_with_suffix = re.fullmatch(r"[\d.]{1,4}[A-Za-z]+", match[0])
    spoken = []
    for run in re.findall(r"\d+(?:\.\d+)?|[A-Za-z]+", match[0]):
        is_short = len(run) <= 2 or (len(run) <= 4 and run.endswith("00")) or is_amount_with_suffix
        if not run[0].isdecimal():
            spoken.append(run)
        elif "." in run or (is_short and run[0] != "0" and not is_code(match)):
            spoken.append(cardinal(run))
        else:
            spoken.append(digits(run))
    return " ".join(spoken)


def number_sign(match: Match) -> str:
    return "" if re.search(r"(?i)\b(?:number|no\.) ?\Z", text_before(match)) else "number "
