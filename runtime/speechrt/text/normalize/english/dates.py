"""The readings of English dates and times."""

from __future__ import annotations

import re

from speechrt.text.normalize.english.numbers import cardinal, in_pairs, inflected, ordinal, two_digits
from speechrt.text.normalize.english.words import MONTHS, WEEKDAYS, is_counted
from speechrt.text.normalize.spans import Match, text_before

_AFTER_DURATION_WORD = re.compile(
    r"(?i)(?:\b(?:a|about|after|every|for|in|is|last|of|over|takes?|than|took|under|wait|was|within)"
    r"|\d ?m|min|[:=~]) ?\Z"
)


def named_date(match: Match) -> str | None:
    """Reads a date that names its month. In lower case "march" and "may" are verbs, unless a year follows."""
    month, year, last_day = match["month"], match["year"], match["last"]
    may_be_verb = month.lower() in ("march", "may", "mar") and not year and not re.search(r"\d[snrt]", match[0])
    if may_be_verb and (month.islower() or (not text_before(match) and is_counted(match))):
        return None
    if not year and re.search(r"(?i)\bin \Z", text_before(match)) and is_counted(match):
        return None
    days = " to ".join(ordinal(day) for day in (match["day"], last_day) if day)
    if match.start("month") < match.start("day"):
        spoken = f"{_month_name(month)} {days}"
    else:
        article = "" if re.search(r"(?i)\bthe \Z", text_before(match)) else "the "
        spoken = f"{article}{days} of {_month_name(month)}"
    return f"{spoken}{', ' if ',' in match[0] else ' '}{in_pairs(year)}" if year else spoken


def month_and_year(match: Match) -> str | None:
    is_verb = match["month"].islower() and is_counted(match)
    return None if is_verb else f"{_month_name(match['month'])} {in_pairs(match['year'])}"


def numeric_date(match: Match) -> str | None:
    """Reads a date in figures. The month comes first, as in the United States, unless only the day can."""
    fields = match.groupdict()
    month, day, year = int(fields["month"]), int(fields.get("day") or 1), fields.get("year")
    is_day_first = month > 12 and "day" in fields and match.start("month") == match.start()
    if is_day_first:
        month, day = day, month
    if not 1 <= month <= 12 or not 1 <= day <= 31:
        return None
    spoken = MONTHS[month - 1]
    if "day" in fields:
        spoken = f"the {ordinal(day)} of {spoken}" if is_day_first else f"{spoken} {ordinal(day)}"
    return f"{spoken} {in_pairs(year) if len(year) == 4 else two_digits(int(year))}" if year else spoken


def iso_month(match: Match) -> str | None:
    """Reads 2026-03 as a month. In 2002-03, which goes up, the dash is that of a range of years."""
    return numeric_date(match) if match["month"] <= match["year"][2:] else None


def season(match: Match) -> str | None:
    """Reads 2025/26, whose second year follows its first."""
    first, second = match.groups()
    if not str(int(first) + 1).endswith(second):
        return None
    return f"{in_pairs(first)} to {in_pairs(second) if len(second) == 4 else two_digits(int(second))}"


def weekday(match: Match) -> str:
    name = next(day for day in WEEKDAYS if day.startswith(match["weekday"]))
    return name if match[0][0].isalpha() else f" to {name}"


def time(match: Match) -> str:
    minute, half = int(match["minute"] or 0), match["half"]
    minutes = two_digits(minute) if minute else "" if half else "o'clock"
    return " ".join(filter(None, [cardinal(match["hour"]), minutes, half and f"{half.upper()}M"]))


def time_with_seconds(match: Match) -> str:
    hours, minutes, seconds = (_counted(match[name], name) for name in ("hour", "minute", "second"))
    return f"{hours} {minutes} and {seconds}" + (f" {match['half'].upper()}M" if match["half"] else "")


def decade(match: Match) -> str:
    spoken = in_pairs(match[1])
    return spoken[:-1] + "ies" if spoken.endswith("y") else spoken + "s"


def short_decade(match: Match) -> str | None:
    """Reads 70s as seventies, unless the word before it makes it seconds."""
    return None if _AFTER_DURATION_WORD.search(text_before(match)) else decade(match)


def expiry(match: Match) -> str:
    return " ".join(two_digits(int(number)) for number in match.groups())


def hours_and_minutes(match: Match) -> str:
    return f"{_counted(match[1], 'hour')} {_counted(match[2], 'minute')}"


def year_with_era(match: Match) -> str:
    return f"{in_pairs(match[1])} {match[2].replace('.', '')}"


def _counted(number: str, noun: str) -> str:
    return f"{cardinal(number)} {inflected(noun + '(s)', int(number) == 1)}"


def _month_name(written: str) -> str:
    return next(month for month in MONTHS if month[:3].lower() == written[:3].lower())
