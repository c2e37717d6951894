"""Picks the language in which a text is normalised. The model itself is never told a language."""

from __future__ import annotations

import re

from speechrt.errors import InputError

#: This code stands for any language that no normaliser knows.
OTHER = "other"
CJK_LETTERS = "\u3040-\u30ff\u4e00-\u9fff"

_CODES = {"chinese": "zh", "mandarin": "zh", "cantonese": "zh", "cmn": "zh", "yue": "zh", "zho": "zh"}
_CODES |= {"english": "en", "eng": "en", "japanese": "ja", "jpn": "ja", "korean": "ko", "german": "de", "french": "fr"}
_CODES |= {"russian": "ru", "portuguese": "pt", "spanish": "es", "italian": "it", OTHER: OTHER}

# Each pattern has common words that the other's languages do not share. The second covers German, French, Spanish,
# Italian, Portuguese and Dutch, and any word with a letter outside a to z.
_ENGLISH = re.compile(
    r"\b(?:the|and|is|are|of|to|you|your|it|this|that|for|with|have|be|at|from|we|my|she|they|not|but|by|or|what)\b"
)
_NOT_ENGLISH = re.compile(
    r"\b(?:der|das|und|ist|ich|nicht|eine?[nmr]?|mit|sie|wir|es|zu|auf|uhr|sind|von|haben?|ihre?|kostet|bitte"
    r"|les?|la|une?|est|et|des|du|je|nous|vous|il|elle|pas|dans|avec|votre|que|qui|sont|de"
    r"|el|los|las|una|uno|por|para|del|su|y|tengo|tiene|hay|che|di|sono|della|gli|uma|tem|seu|het|een|ik|niet)\b"
    r"|\b\w*[^\W\d_a-z]\w*"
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


def detect(text: str, before: str = "en") -> str:
    """Returns "zh", "ja", "en" or `OTHER`. A text that gives no sign keeps the language of the one `before` it."""
    if re.search("[\u3041-\u3096\u30a1-\u30fa]", text):
        return "ja"
    if re.search("[\uac00-\ud7a3]", text):
        return OTHER
    if is_chinese(text):
        return "ja" if before == "ja" and len(text) < 12 else "zh"
    words = text.lower()
    if lead := len(_ENGLISH.findall(words)) - len(_NOT_ENGLISH.findall(words)):
        return "en" if lead > 0 else OTHER
    return "en" if before in ("zh", "ja") and re.search("[a-z]", words) else before


def is_chinese(text: str) -> bool:
    return re.search("[\u4e00-\u9fff]", text) is not None
