"""The ways in which English says a number. inflect supplies the words."""

from __future__ import annotations

import re
from functools import cache, lru_cache
from typing import Any

_LONGEST_CARDINAL_DIGITS = 21
_DENOMINATORS = {"2": "hal(f/ves)", "4": "quarter(s)"}


@cache
def _inflect() -> Any:
    import inflect

    return inflect.engine()


@lru_cache(4096)
def _words(number: int) -> str:
    return str(_inflect().number_to_words(number)).replace(",", "").replace("-", " ")


def digits(text: str) -> str:
    return " ".join(_words(int(digit)) for digit in text if digit.isdecimal())


def cardinal(number: str | int) -> str:
    """Reads a whole or decimal number, which may have commas."""
    whole, _, decimals = str(number).replace(",", "").partition(".")
    words = digits(whole) if len(whole) > _LONGEST_CARDINAL_DIGITS else _words(int(whole)) if whole else ""
    return f"{words} point {digits(decimals)}".strip() if decimals else words


def ordinal(number: str | int) -> str:
    *first, last = cardinal(number).split()
    return " ".join([*first, _inflect().ordinal(last)])


def in_pairs(number: str) -> str:
    """Reads three or four digits as a year or a house number is read, such as "nineteen oh five"."""
    hundreds, rest = divmod(int(number), 100)
    if not hundreds or (hundreds % 10 == 0 and rest < 10):
        return cardinal(number).replace(" and ", " ")
    return f"{cardinal(hundreds)} {two_digits(rest) if rest else 'hundred'}"


def two_digits(number: int) -> str:
    return f"oh {cardinal(number)}" if number < 10 else cardinal(number)


def fraction(numerator: str, denominator: str) -> str:
    if int(denominator) < 2 or (int(denominator) > 16 and denominator not in ("20", "32", "64", "100", "1000")):
        return f"{cardinal(numerator)} over {cardinal(denominator)}"
    name = _DENOMINATORS.get(denominator) or ordinal(denominator).removeprefix("one ") + "(s)"
    return f"{cardinal(numerator)} {inflected(name, numerator == '1')}"


def inflected(name: str, is_singular: bool) -> str:
    """Returns one form of a name such as "mile(s) per hour" or "f(oot/eet)"."""
    return re.sub(r"\((?:(\w+)/)?(\w+)\)", r"\1" if is_singular else r"\2", name)
