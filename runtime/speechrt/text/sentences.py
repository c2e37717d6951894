"""Finds where sentences and clauses end, in whole text and in text that is still arriving."""

from __future__ import annotations

import re
from collections.abc import Iterator

from speechrt.text.language import CJK_LETTERS, shown_language

_ABBREVIATIONS = {
    "en": """
        adm approx apr assn assoc asst attn aug ave blvd bros capt cf cmdr col corp cpl dec dept dr esp esq etc
        feb fri ft gen gov govt hon hwy inc incl intl jan jr jul jun lb lbs lt ltd maj messrs misc mr mrs ms msgr
        mt nov oct oz ph.d pkwy pres prof pvt rd rep rev sen sep sept sgt sq sr st supt tbsp thu thur thurs tsp
        tue tues univ viz vs""",
    "de": """
        abb abs abt bd bsp bspw bzgl bzw ca dez dipl evtl exkl fr geb ggf hr hrn inkl jh mio mrd nr okt sog std
        str usw vgl zzgl""",
    "fr": "av avr bd boul chap déc env fév févr janv juil mgr mlle mme mmes ste tél",
    "es": """
        abr admón aprox avda cía dic dpto dra dres dña ej ene ing lic núm pág págs profa sra sras sres srta sta
        sto ud uds vd vds""",
    "it": "arch avv dott ecc egr gent.mo geom pag rag sig sigg spett",
    "pt": "exma exmo ltda",
    "nl": "bijv blz dhr enz mevr",
    "ru": "акад г гг гл д доц др им кв коп млн млрд напр обл пр проф р рис руб с св см стр т тел тыс ул",
}
_ALL_ABBREVIATIONS = "|".join(map(re.escape, " ".join(_ABBREVIATIONS.values()).split()))
#: Besides the listed words, an abbreviation may be an initial, a lone letter or letters with dots, such as "a.m.".
_ABBREVIATION = re.compile(
    rf"(?<![\w°/])(?:(?i:{_ALL_ABBREVIATIONS})|MM|EE|UU|Rs|(?!I)(?<![\d'’])[^\W\d_{CJK_LETTERS}\uac00-\ud7a3])\.\Z"
    r"|(?<![^\W\d])(?:[^\W\d_]{1,2}\.){2,}\Z|\b[Ee]t al\.\Z|\b(?:Co|Ln|Ct|Pl|Mon|Wed)\.\Z"
)
#: These are abbreviations only before a number. Elsewhere they are words, or end a sentence.
_BEFORE_NUMBER = re.compile(
    r"(?i)\b(?:apt|art|cap|ch|ed|eq|est|ex|ext|figs?|mar|max|min|nos?|para|ref|sat|sec|sun|tel|vols?"
    r"|mins|mo|yrs?)\.\Z"
)
#: A word with no vowel or with a capital inside may be an abbreviation that is not listed.
_MAY_BE_ABBREVIATION = re.compile(r"(?:\b(?i:[b-df-hj-np-tv-xz]{2,5})|[a-z][A-Z][a-z]{0,2}|\d in)\.\Z")
_DIALOGUE_LINE = re.compile(r"(?:\A|\n) ?[—–][^\n]*\Z")
_LIST_NUMBER = re.compile(r"(?:\A|\n)[ \t]*(?:\d{1,3}|[IVX]{1,6})\.\Z")
#: German and other languages write an ordinal with a dot.
_ORDINAL = re.compile(r"(?<![\w.,:$€£])(?:\d{1,3}|\d\d?\.\d\d?|[IVX]{1,6})\.\Z")

CLOSERS = "\"”’“‘'»«›)\\]）」』》】"
_QUOTES = "“”", "‘’", "「」", "『』", "（）", "«»", "„“"
_END = re.compile(
    rf"(?P<stop>[.?!…])(?P<closers>(?: ?»|[{CLOSERS}])*)(?=\s)"
    rf"|(?P<unspaced>(?:[。？！।॥؟]|(?<=[{CJK_LETTERS}])[?!])[。？！?!]*(?:(?![“‘«])[{CLOSERS}])*)"
    r"|(?P<blank>\n[^\S\n]*\n)|(?P<line>\n)"
    r"|(?P<clause>(?<!\d)[,;](?=\s)|:(?=\s)|[，；：،؛])"
)
#: These commas join a quotation to its verb, or a day's name to its date.
_JOINING_COMMA = re.compile(r"(?:[?!.][”“»«\"]|\b(?:Mon|Tues?|Wed|Thu|Thurs?|Fri|Sat|Sun)\.?),\Z")
_TITLE_WORD = r"(?:[A-Z\d][\w'’:.-]*)"
_HEADING = re.compile(rf" *{_TITLE_WORD}(?: +(?:{_TITLE_WORD}|[a-z]{{1,3}}|[-–—&])){{0,8}}(?<=\w)\s*")
_MAX_CJK_HEADING_CHARACTERS = 20
#: A quotation that was opened longer ago than this is not waited for.
MAX_QUOTATION_CHARACTERS = 1000
LOOKAHEAD_CHARACTERS = 20


def sentence_ends(text: str, start: int = 0, and_clauses: bool = False) -> Iterator[int]:
    """Yields the offset after each sentence that ends past `start`.

    It stops at the first end that depends on text still to come, so more text never changes what it has yielded.
    """
    for match in _END.finditer(text, start):
        if match["clause"] and not and_clauses:
            continue
        before = text[max(0, match.start() - MAX_QUOTATION_CHARACTERS) : match.start()]
        after = text[match.end() : match.end() + LOOKAHEAD_CHARACTERS]
        if match["stop"]:
            ends = _stop_ends(before + match["stop"], match["closers"], after)
        elif match["unspaced"]:
            if not _is_in_quotation(before):
                # No space will follow, so the sentence ends at once.
                yield match.start() + 1
                continue
            ends = _quoted_stop_ends(match[0], after)
        elif match["clause"]:
            ends = _clause_ends(before + match[0], after)
        else:
            ends = bool(match["blank"]) or _heading_ends(before.rpartition("\n")[2], after)
        if ends is None:
            return
        if ends:
            yield match.end()


def _stop_ends(before: str, closers: str, after: str) -> bool | None:
    """Returns whether the stop with which `before` ends also ends a sentence, or None if that is not yet known."""
    tail = before[-20:]
    if not closers and (_ABBREVIATION.search(tail) or _LIST_NUMBER.search(tail)):
        return False
    if not closers and _ORDINAL.search(tail):
        sentence = re.split(r"[.?!]\W*\s|[。？！\n]", before[-100:])[-1]
        return shown_language(sentence) == "en"
    may_be_abbreviation = _BEFORE_NUMBER.search(tail) or _MAY_BE_ABBREVIATION.search(tail)
    is_in_speech = _has_open(before, "«»") or (tail[-1] in "?!" and _DIALOGUE_LINE.search(before))
    if not (closers or may_be_abbreviation or is_in_speech or tail.endswith(("…", ".."))):
        return True
    if not (following := after.lstrip()):
        return None if len(after) < LOOKAHEAD_CHARACTERS and "\n" not in after else True
    if "\n" in after[: -len(following)]:
        return True
    is_number = following[0].isdecimal() or following[0] == "#"
    continues = following[0].islower() or following[0] in "»,;—–"
    return not (continues or (may_be_abbreviation and is_number))


def _is_in_quotation(before: str) -> bool:
    return any(_has_open(before, pair) for pair in _QUOTES) or before.rpartition("\n")[2].count('"') % 2 == 1


def _quoted_stop_ends(stop: str, after: str) -> bool | None:
    """Returns whether a Chinese or Japanese stop in a quotation ends a sentence. と or って may join it to a verb."""
    return not (stop[-1] in CLOSERS and after[0] in "とっ，。、,") if after else None


def _clause_ends(before: str, after: str) -> bool | None:
    """Keeps a number whole, as in 10：30, and with the label that says how to read it, as in "PIN: 7305"."""
    if _JOINING_COMMA.search(before[-8:]):
        return False
    if before[-1] not in ":：" and not before[-2:-1].isdecimal():
        return (after[0] not in "”’」』" if after else None) if _is_in_quotation(before) else True
    if following := after.lstrip():
        return not following[0].isdecimal()
    return None if len(after) < LOOKAHEAD_CHARACTERS else True


def _heading_ends(line: str, after: str) -> bool | None:
    """Returns whether a line with no stop is a heading, and not part of a sentence that was wrapped."""
    if re.search(f"[{CJK_LETTERS}]", line):
        if len(line.strip()) > _MAX_CJK_HEADING_CHARACTERS or re.search(r"[，。,]|\W\Z", line.rstrip()):
            return False
        return True if after else None
    if not _HEADING.fullmatch(line) or line.split()[-1].islower():
        return False
    return not after[0].islower() if after else None


def _has_open(text: str, pair: str) -> bool:
    return text.rfind(pair[0]) > max(text.rfind(pair[1]), text.rfind("\n"))
