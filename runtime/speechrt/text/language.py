"""Picks the language in which a sentence is normalised. The model itself is never told a language."""

from __future__ import annotations

import re
from functools import cache
from pathlib import Path

from speechrt.errors import InputError
from speechrt.text.marks import PAUSE, TAG

#: This code stands for any language that has no rules, and for text whose language is not clear.
OTHER = "other"
CJK_LETTERS = "\u3005\u3040-\u30ff\u3400-\u4dbf\u4e00-\u9fff"

_CODES = {"chinese": "zh", "mandarin": "zh", "cantonese": "zh", "cmn": "zh", "yue": "zh", "zho": "zh"}
_CODES |= {"english": "en", "eng": "en", "japanese": "ja", "jpn": "ja", "korean": "ko", "german": "de", "french": "fr"}
_CODES |= {"russian": "ru", "portuguese": "pt", "spanish": "es", "italian": "it", OTHER: OTHER}

#: Tags, addresses, units and the letters that touch a digit look the same in every language.
_NEUTRAL = re.compile(
    rf"{PAUSE.pattern}|{TAG}|\b[\w.+-]{{1,64}}(?:@|://|\.(?:com|org|net)\b)[!-~]*"
    r"|(?<=\d) ?°?(?:[kcm]?[mgl](?:/[hs])?|[ap]\.?m|[KMGT]B|[CF])\b|(?<=\d)(?!(?:st|nd|rd|th)\b)[A-Za-z]{1,4}\b",
    re.ASCII,
)
_QUOTATION = re.compile('"[^"]{1,200}"|“[^“”]{1,200}”|「[^「」]{1,200}」')
_WORD = re.compile(rf"(?:(?![{CJK_LETTERS}ª-¾⁰-₉⅐-⅞])[^\W\d_])+(?:['’][a-z]+)?")
_CJK_RUN = re.compile(f"[{CJK_LETTERS}]+")
#: A Chinese or Japanese sentence has their punctuation, no space before a number, or their letters at both its ends.
_CJK_LAYOUT = re.compile(rf"[，。？！、]|[{CJK_LETTERS}]\d|\A\W*[{CJK_LETTERS}]+ .*[{CJK_LETTERS}]\W*\Z")
_KANA = re.compile("[\u3041-\u3096\u30a1-\u30fa]")
_ONLY_CHINESE = re.compile("[这们个吗呢吧啊哪你您她很没说请为过还对时间么从给让买卖钱块岁现该两這們嗎說]")
_MOSTLY_CHINESE = re.compile("[的了是我有在和]")
_ONLY_JAPANESE = re.compile("[円々駅歳県働込〒]|午[前後]|曜日|[令昭]和|平成|丁目|番地|東京都|大阪府")
_ENGLISH_ENDING = re.compile(r"['’](?:s|t|re|ve|ll|d|m)$|^(?:st|nd|rd|th)$|^[a-z]{2,}(?:ed|ly|ght|ness|ful|ship)$")
#: Only English puts a month before its day, or these currencies before their amount.
_ENGLISH_ORDER = re.compile(
    r"\b(?:(?:Jan|Feb|Mar|Apr|Jun|Jul|Aug|Sept?|Oct|Nov|Dec)\.?|April|August|\w+ember) \d\d?\b|[$£]\d"
)
_ENGLISH_SUFFIXES = (
    ("s", ""),
    ("es", ""),
    ("ies", "y"),
    ("ed", ""),
    ("ed", "e"),
    ("ing", ""),
    ("ing", "e"),
    ("est", ""),
)


def language_code(language: str | None) -> str | None:
    """Returns the code of a language, given a tag such as "zh-CN" or a name. None means that it is to be detected."""
    name = (language or "auto").strip().lower()
    code = re.split("[-_]", name)[0]
    if name in ("", "auto"):
        return None
    if code not in _CODES and not re.fullmatch("[a-z]{2,3}", code):
        raise InputError(f"the language {name[:40]!r} is unknown; give its code, such as en, zh, ja or de, or auto")
    return _CODES.get(code, code)


def detect(text: str, before: str | None = None) -> str:
    """Returns "en", "zh", "ja" or `OTHER`. `before` is the language of the text or the voice before this text."""
    if shown := shown_language(text, before):
        return shown
    # The single letters of a formula are no words.
    if all(len(word) == 1 for word in _WORD.findall(_NEUTRAL.sub(" ", text))):
        return before or "en"
    return "en" if before == "en" else OTHER


def shown_language(text: str, before: str | None = None) -> str | None:
    """Returns the language of which the text gives a clear sign, or None. `before` only tells kanji from Chinese."""
    text = _NEUTRAL.sub(" ", text)
    # A quotation in another language does not change that of its sentence.
    unquoted = _QUOTATION.sub(" ", text)
    return (unquoted != text and _shown(unquoted, before)) or _shown(text, before)


def _shown(text: str, before: str | None) -> str | None:
    words = _WORD.findall(text)
    alphabetic = _alphabetic_language(words)
    if not (runs := _CJK_RUN.findall(text)):
        has_english_order = words and _ENGLISH_ORDER.search(text) and all(map(_may_be_english, words))
        return alphabetic or ("en" if has_english_order else None)
    # A word of Chinese or Japanese has about two characters. Words that show no language are often only names.
    cjk_weight = sum(map(len, runs)) / 2 + len(runs) - 1 + 2 * bool(_CJK_LAYOUT.search(text))
    if (alphabetic and len(words) >= cjk_weight) or len(words) > 3 * cjk_weight:
        return alphabetic
    chinese = 2 * len(_ONLY_CHINESE.findall(text)) + len(_MOSTLY_CHINESE.findall(text))
    japanese = len(_KANA.findall(text)) + 2 * len(_ONLY_JAPANESE.findall(text))
    if japanese:
        return "ja" if japanese > chinese or (japanese == chinese and before != "zh") else "zh"
    return "ja" if before == "ja" and not _ONLY_CHINESE.search(text) and chinese < 2 else "zh"


def _alphabetic_language(words: list[str]) -> str | None:
    """Weighs the words that only English has against those that it lacks. Most others count for neither."""
    english = foreign = unknown = 0.0
    is_shouted = "".join(words).isupper()
    is_capitalised = [index > 0 and word[0].isupper() for index, word in enumerate(words)]
    for index, written in enumerate(words):
        word = written.lower()
        # A capitalised word may be a name from any language, unless it only opens the sentence.
        may_be_name = written[0].isupper() and any(is_capitalised[index : index + 2])
        if word in _words("foreign") and (is_shouted or not written.isupper()):
            foreign += 0.5 if may_be_name else 1
        elif not word.replace("’", "").isascii():
            is_latin = max(word) < "\u0250"
            foreign += 1 if not is_latin else 0.25 if may_be_name else 0.5
        elif _is_english(word) or (written == "I" and all(map(_may_be_english, words[index + 1 : index + 2]))):
            is_in_title = any(is_capitalised[max(0, index - 2) : index]) and any(is_capitalised[index + 1 : index + 3])
            english += 0.25 if is_in_title else 0.5 if is_capitalised[index] else 1
        elif not _may_be_english(word):
            unknown += not may_be_name and len(word) > 1
    # Other languages borrow English words, so a few of them among many unknown words are no sign.
    if english > foreign and 3 * english >= unknown:
        return "en"
    return OTHER if foreign > english or unknown > 3 * english + 2 else None


def _is_english(word: str) -> bool:
    known = _words("english")
    if word in known or word in _words("shared"):
        return word in known
    stems = (word.removesuffix(suffix) + ending for suffix, ending in _ENGLISH_SUFFIXES if word.endswith(suffix))
    return any(len(stem) > 2 and stem in known for stem in stems) or _ENGLISH_ENDING.search(word) is not None


def _may_be_english(word: str) -> bool:
    return word.lower() in _words("shared") or word.lower().removesuffix("s") in _words("shared")


@cache
def _words(kind: str) -> frozenset[str]:
    lines = (Path(__file__).parent / "words" / f"{kind}.txt").read_text("utf-8").splitlines()
    return frozenset(word for line in lines if not line.startswith("#") for word in line.split())


def is_chinese(text: str) -> bool:
    return re.search("[\u4e00-\u9fff]", text) is not None
