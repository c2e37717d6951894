"""The readings of English money, measures, fractions and arithmetic."""

from __future__ import annotations

import re

from speechrt.text.normalize.english.numbers import cardinal, fraction, inflected
from speechrt.text.normalize.english.words import NUMBERED, PERIODS, SCALES, is_counted
from speechrt.text.normalize.spans import DASH, VULGAR_FRACTION, Match, plain_digits, text_after, text_before
from speechrt.text.normalize.symbols import CURRENCIES, OPERATORS, UNITS

_KINDS = {"sq": "square ", "fl": "fluid "}
#: In "Step 1 - 3 eggs", the dash parts a heading from its text.
_AFTER_HEADING = re.compile(rf"\b(?:{NUMBERED}|Day|Item|Lesson|Option|Question|Step|Week) \d+ \Z")
_AFTER_RATING_WORD = re.compile(r"(?i)\b(?:rat(?:e|ed|es|ing)|score[ds]?|g[ai]ves?|got|marks?|page|step)\b")


def money(match: Match) -> str:
    fields = match.groupdict()
    major, _, minor = CURRENCIES[match["currency"]].en.partition(", ")
    whole, _, decimals = match["amount"].replace(",", "").partition(".")
    decimals = decimals.rstrip("0").ljust(2, "0")
    scale = SCALES[match["scale"].lower()] if match["scale"] else ""
    sign = "minus " if fields.get("sign") else ""
    if scale or fields.get("upper") or len(decimals) > 2 or (int(decimals) and not minor):
        amounts = " to ".join(cardinal(number) for number in (match["amount"], fields.get("upper")) if number)
        return f"{sign}{amounts} {scale} {inflected(major, _is_adjective(match))}{_rates(match)}"
    parts = [(int(whole or 0), major), (int(decimals), minor)]
    named = [
        f"{cardinal(count)} {inflected(name, count == 1 or _is_adjective(match))}" for count, name in parts if count
    ]
    return sign + (" and ".join(named) or f"zero {inflected(major, False)}") + _rates(match)


def currency_name(match: Match) -> str:
    return inflected(CURRENCIES[match[0]].en.partition(",")[0], is_singular=True)


def measure(match: Match) -> str | None:
    """Reads an amount with its unit. A single letter may be something else, as in "iPhone 4s" or "12 W 5th Street"."""
    amount, unit, before = match["amount"], match["unit"], text_before(match)
    is_after_name = re.search(r"(?:[a-z] [A-Z]\w* |[a-z][A-Z]\w* |[A-Za-z]-)\Z", before)
    if unit in ("s", "h", "l", "L", "V", "W") and is_after_name:
        return None
    if unit in ("L", "V", "W") and re.match(r"\.? [A-Z\d]", text_after(match)):
        return None
    if match[0] == f"{amount}m" and is_counted(match):
        return f"{mixed_number(amount)} million"
    ends_range = re.search(rf"\d ?{DASH} ?\Z", before)
    is_one = re.fullmatch(rf"1|1/\d+|{VULGAR_FRACTION}", amount) and not match["scale"] and not ends_range
    name = inflected(UNITS[unit].en, bool(is_one) or _is_adjective(match) or f"-{unit}" in match[0])
    return f"{mixed_number(amount)} {match['scale'] or ''} {_KINDS.get(match['kind'], '')}{name}{_rates(match)}"


def inches(match: Match) -> str | None:
    """Reads 12" as inches, unless the mark closes a quotation."""
    if match[0].endswith('"') and len(re.findall(r'(?<!\d)"', match.string[: match.start()])) % 2:
        return None
    return f"{mixed_number(match[1])} {inflected('inch(es)', match[1] == '1' or _is_adjective(match))}"


def feet(match: Match) -> str:
    return f"{cardinal(match[1])} {inflected(UNITS['ft'].en, match[1] == '1')}"


def compound_unit(match: Match) -> str | None:
    """Reads a unit such as m/s whose amount has been read by another rule."""
    return inflected(UNITS[match["unit"]].en, False) + _rates(match) if match["rates"] else None


def rate(match: Match) -> str:
    return cardinal(match["amount"]) + _rates(match)


def scaled_count(match: Match) -> str | None:
    """Reads the k of "10k users". That of "a 5k run" or "4K" is a letter."""
    return f"{cardinal(match[1])} {SCALES[match[2].lower()]}" if is_counted(match) or match[2] == "bn" else None


def mixed_number(written: str) -> str:
    """Reads a number, a fraction or both, such as 1½."""
    parts = re.split("[ -]+", plain_digits(re.sub(VULGAR_FRACTION, r" \g<0>", written)).strip())
    spoken = " and ".join(fraction(*part.split("/")) if "/" in part else cardinal(part) for part in parts)
    return re.sub("and one (?=half|quarter)", "and a ", spoken)


def slashed_pair(match: Match) -> str:
    """Reads two numbers around a slash as a score, a blood pressure or a fraction."""
    first, second = match[1], match[2]
    if "." in first or (_AFTER_RATING_WORD.search(text_before(match)) and int(first) <= int(second)):
        return f"{cardinal(first)} out of {cardinal(second)}"
    if int(first) >= int(second) > 4:
        return f"{cardinal(first)} over {cardinal(second)}"
    return fraction(first, second)


def dimension(match: Match) -> str:
    return f"{cardinal(match[1])} {'times' if '=' in text_after(match) else 'by'} "


def scientific(match: Match) -> str:
    return f"{cardinal(match[1])} times ten {_to_the_power(match[2])}"


def power(match: Match) -> str:
    exponent = plain_digits(match[0]).lstrip("^")
    return {"2": "squared", "3": "cubed"}.get(exponent) or _to_the_power(exponent)


def operator(match: Match) -> str:
    return f" {OPERATORS[match[0]].en} "


def dash(match: Match) -> str | None:
    """Reads a dash between two numbers as a subtraction, a range or a score."""
    before, after = text_before(match), text_after(match)
    if re.match(r"[\d .+*/×()-]*=", after) or re.search(r"=[\d .+*/×()-]*\Z", before):
        return " minus "
    is_in_serial = re.search(r"[A-Za-z][-/]?[\d-]*\d\Z", before) or re.match(r"\d+-[A-Za-z]+-", after)
    if is_in_serial or _AFTER_HEADING.search(before):
        return None
    first, second = re.search(r"(?<![\d:.,])(\d+) ?\Z", before), re.match(r" ?(\d+)(?![\d,])", after)
    if first and second:
        if (first[1], second[1]) in (("50", "50"), ("24", "7")):
            return " "
        if len(first[1]) == 1 and len(second[1]) > 3 and not second[1].endswith("00"):
            return None
        falls = int(first[1]) >= int(second[1])
        if falls and (before.endswith(" ") or (len(first[1]) == 3 and len(second[1]) == 1)):
            return None
    return " and " if re.search(r"(?i)\bbetween \S+ ?\Z", before) else " to "


def colon(match: Match) -> str:
    """Reads the colon of a ratio. That of a verse, as in "Luke 19:8", or of a lap time is silent."""
    is_verse = re.search(r"[A-Z][a-z]+\.? \d+\Z", text_before(match)) and "atio" not in text_before(match)
    return " " if is_verse or re.match(r"\d\d\.\d", text_after(match)) else " to "


def _to_the_power(exponent: str) -> str:
    return f"to the power of {'minus ' * ('-' in exponent)}{cardinal(exponent.lstrip('+-'))}"


def _is_adjective(match: Match) -> bool:
    """Returns whether an amount describes a noun, as in "a $5 bill", and so stays singular."""
    is_before_noun = re.match(r" (?!(?:a|an|and|at|for|in|of|on|or|per|to)\b)[a-z]", text_after(match))
    return bool(is_before_noun and re.search(r"(?i)\ban? \Z", text_before(match)))


def _rates(match: Match) -> str:
    """Reads each "/month" or "/kg" that ends a span."""
    names = (name.strip(" .") for name in (match["rates"] or "").split("/")[1:])
    return "".join(f" per {inflected(UNITS[n].en, True) if n in UNITS else PERIODS.get(n, n)}" for n in names)
