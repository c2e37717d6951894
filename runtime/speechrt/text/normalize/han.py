"""What Chinese and Japanese share: numerals that count in myriads, and the patterns of their spans."""

from __future__ import annotations

import re
from dataclasses import dataclass

from speechrt.text.language import CJK_LETTERS
from speechrt.text.normalize.spans import END, INTEGER, Match, one_of, text_before
from speechrt.text.normalize.symbols import CURRENCIES, UNITS

NUMBER = rf"{INTEGER}(?:[.．]\d{{1,32}}(?!\d))?"
RANGE_MARK = "[-–—~〜～]"
CURRENCY = one_of(CURRENCIES)
UNIT = one_of(UNITS)
CLOCK = (
    r"(?P<hour>2\d|[01]?\d)[:：](?P<minute>[0-5]\d)(?:[:：](?P<second>[0-5]\d))?"
    r"(?: ?(?P<half>[AaPp])\.?[Mm]\b\.?)?(?!\d)"
)
DATE = rf"(?P<year>[12]\d{{3}})(?P<mark>[-/.])(?P<month>1[0-2]|0?[1-9])(?P=mark)(?P<day>3[01]|[12]\d|0?[1-9]){END}"
#: A telephone number has a country's code, an area's code, or the groups of a mobile or a card.
TELEPHONE = (
    r"(?:\+\d{1,3}(?:[ -]?\d){7,13}|[(（]0\d{1,4}[)）] ?\d{2,4}-?\d{4}|0\d{1,4}(?:[ -]\d{2,8}){1,3}(?<=\d{3})"
    rf"|\d{{3,4}}(?:[ -]\d{{3,4}}){{2,4}}|1[3-9]\d{{9}}(?<!00000)){END}"
)
#: A name in Latin letters that has digits in it, such as GPT-4 or G1372.
LATIN_NAME = r"[A-Za-z][A-Za-z\d]{0,40}(?:[-._][A-Za-z\d]{1,40}){0,8}\+*#?|\d{1,20}[A-Za-z]{1,20}\d[A-Za-z\d]{0,40}"
ROMAN_KIND = "(?![VX][型级級类])[IVX]{1,6}(?=[型世期级級类])"
ROMAN_CHAPTER = rf"[IVX]{{1,6}}{END}"
#: A number that follows one of these, or starts the text, may have a sign.
BEFORE_SIGN = r"\A|[^A-Za-z\d%℃°)）]"

_LONGEST_CARDINAL_DIGITS = 16
_PLACES = (10**12, 10**8, 10**4, 1000, 100, 10)


@dataclass(frozen=True)
class Numerals:
    """One language's way of writing numbers in Han characters."""

    #: These name 10**12, 10**8 and 10**4.
    myriads: tuple[str, str, str]
    #: Chinese says 一百 and marks skipped places with 零, and Japanese does neither.
    is_chinese: bool

    def digits(self, text: str, names: str = "零一二三四五六七八九") -> str:
        return "".join(names[int(digit)] for digit in text if digit.isdecimal())

    def cardinal(self, number: str | int) -> str:
        """Reads a whole or decimal number, which may have commas."""
        whole, *decimals = re.split("[.．]", str(number).replace(",", ""))
        spoken = self.digits(whole) if len(whole) > _LONGEST_CARDINAL_DIGITS else self._whole(int(whole))
        # Chinese drops the one only from a leading ten. Japanese keeps it only in a thousand that a myriad follows.
        spoken = re.sub("^一(?=十)" if self.is_chinese else "一(?=[十百]|千(?![^万億兆]{0,5}[万億兆]))", "", spoken)
        return "点".join([spoken, *map(self.digits, decimals)])

    def ordinal(self, match: Match) -> str:
        return ("" if text_before(match).endswith("第") else "第") + self.cardinal(match[1])

    def _whole(self, number: int) -> str:
        for size, name in zip(_PLACES, (*self.myriads, "千", "百", "十"), strict=True):
            count, rest = divmod(number, size)
            if count:
                has_gap = self.is_chinese and 0 < rest < size // 10
                return self._whole(count) + name + "零" * has_gap + (self._whole(rest) if rest else "")
        return self.digits(str(number))


def with_full_stops(text: str) -> str:
    """Turns a dot into 。, unless it is inside or before a word in Latin letters, as in Node.js."""
    return re.sub(rf"(?<![A-Za-z\d.])\.(?![A-Za-z\d.])|(?<=[A-Za-z\d])\.(?=[{CJK_LETTERS}]|\Z)", "。", text)
