"""Writes the pronunciation that SSML's `phoneme` gives in the notation of a model."""

from __future__ import annotations

import re
import unicodedata

from speechrt.text.marks import Notation

_IPA_VOWELS = {
    **{"aɪ": "AY", "aʊ": "AW", "eɪ": "EY", "oʊ": "OW", "əʊ": "OW", "ɔɪ": "OY", "ɜɹ": "ER", "ɜr": "ER", "ɑ": "AA"},
    **{"ɒ": "AA", "a": "AA", "æ": "AE", "ʌ": "AH", "ə": "AH", "ɐ": "AH", "ɔ": "AO", "ɛ": "EH", "e": "EH", "ɝ": "ER"},
    **{"ɚ": "ER", "ɜ": "ER", "ɪ": "IH", "i": "IY", "o": "OW", "ʊ": "UH", "u": "UW"},
}
_IPA_CONSONANTS = {
    **{"tʃ": "CH", "dʒ": "JH", "ʧ": "CH", "ʤ": "JH", "ð": "DH", "θ": "TH", "ʃ": "SH", "ʒ": "ZH", "ŋ": "NG", "h": "HH"},
    **{"j": "Y", "ɹ": "R", "ɡ": "G", "ɫ": "L", "ɾ": "T"},
    **{letter: letter.upper() for letter in "bdfgklmnprstvwz"},
}
_IPA_STRESS = {"ˈ": "1", "'": "1", "ˌ": "2"}
_IPA_SOUND = re.compile("|".join(sorted(_IPA_VOWELS | _IPA_CONSONANTS, key=len, reverse=True)) + "|.")
_ARPABET = {*_IPA_VOWELS.values(), *_IPA_CONSONANTS.values()}

_SYLLABLE = re.compile(r"([zcs]h|[bpmfdtnlgkhjqxrzcsyw]|)([aeiouvü][a-zü]{0,3}?) ?([1-5])")
_TONE_MARKS = {"1": "\u0304", "2": "\u0301", "3": "\u030c", "4": "\u0300", "5": ""}


def pronounced(alphabet: str, sounds: str, notation: Notation) -> str | None:
    """Returns the model's tags or hints for these sounds, or None if it has none for one of them."""
    if re.search("pinyin|py|sapi", alphabet):
        syllables = _syllables(sounds.lower())
        hints = "".join(f"{{{''.join(syllable)}}}" for syllable in syllables)
        tags = [part for initial, final, tone in syllables for part in (initial, _with_tone(final, tone)) if part]
    else:
        tags = (
            sounds.upper().split()
            if re.search("arpa|cmu", alphabet)
            else _from_ipa(sounds)
            if alphabet == "ipa"
            else []
        )
        hints = f"{{{' '.join(tags)}}}" if all(tag.rstrip("012") in _ARPABET for tag in tags) else ""
    if not tags or not hints:
        return None
    if notation.has_brace_hints:
        return hints
    return "".join(f"[{tag}]" for tag in tags) if all(notation.tags.fullmatch(f"[{tag}]") for tag in tags) else None


def _from_ipa(sounds: str) -> list[str]:
    """Returns the ARPAbet of English IPA. A sound that English lacks is kept, so the caller finds no tag for it."""
    tags = []
    sounds = re.sub("[ː./ \u0361-]", "", sounds)
    stress = "0" if _IPA_STRESS.keys() & set(sounds) else "1"
    for sound in _IPA_SOUND.findall(sounds):
        if sound in _IPA_STRESS:
            stress = _IPA_STRESS[sound]
        elif sound in _IPA_VOWELS:
            tags.append(_IPA_VOWELS[sound] + stress)
            stress = "0"
        else:
            tags.append(_IPA_CONSONANTS.get(sound, sound))
    return tags


def _syllables(pinyin: str) -> list[tuple[str, str, str]]:
    """Returns the initial, final and tone of each numbered syllable, or nothing if the text holds anything else."""
    return [] if _SYLLABLE.sub("", pinyin).strip(" -") else _SYLLABLE.findall(pinyin)


def _with_tone(final: str, tone: str) -> str:
    """Puts the tone's mark on a or e, or on the o of ou, or else on the last vowel."""
    final = final if final == "ve" else final.replace("v", "ü")
    vowel = re.search("[ae]|o(?=u)|[iouü](?![aeiouü])", final)
    end = vowel.end() if vowel else len(final)
    return unicodedata.normalize("NFC", final[:end] + _TONE_MARKS[tone] + final[end:])
