"""Builds one tokenizer from the checkpoint's Qwen2 vocabulary and the tokens that CosyVoice adds when it loads."""

from __future__ import annotations

from pathlib import Path

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers

from speechrt.errors import ModelError, first_line
from speechrt_convert.cosyvoice.read_config import V2, V3
from speechrt_convert.fields import read_json

_QWEN2_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)

_CONTROLS_AND_EFFECTS = """
    <|endoftext|> <|im_start|> <|im_end|> <|endofprompt|> [breath] <strong> </strong> [noise] [laughter] [cough]
    [clucking] [accent] [quick_breath] <laughter> </laughter> [hissing] [sigh] [vocalized-noise] [lipsmack] [mn]
    <|endofsystem|>"""
_ARPABET_VOWELS = "AA AE AH AO AW AY EH ER EY IH IY OW OY UH UW"
_ARPABET_CONSONANTS = "B CH D DH F G HH JH K L M N NG P R S SH T TH V W Y Z ZH"
_PINYIN_INITIALS = "b c ch d f g h j k l m n p q r s sh t w x y z zh"
_PINYIN_NEUTRAL = "a ai an ang ao e ei en eng i ian in ing iu o ong ou u uang ue un uo"
# The capital carries each of the four tones.
_PINYIN_TONED = "A Ai An Ang Ao E Ei En Eng I In Ing O Ong Ou U Un iA iAn iAng iAo iE iOng iU uA uAi uAn uAng uE uI uO"
_PINYIN_OTHER = "ér ěr èr vè ǘ ǚ ǜ"
_TONES = {"A": "āáǎà", "E": "ēéěè", "I": "īíǐì", "O": "ōóǒò", "U": "ūúǔù"}


def added_tokens(family: str) -> list[str]:
    """Returns the tokens in id order: controls and effects, then ARPAbet and pinyin, each sorted by code point."""
    if family == V2:
        return _CONTROLS_AND_EFFECTS.split()[:-1]
    arpabet = [vowel + stress for vowel in _ARPABET_VOWELS.split() for stress in ("", "0", "1", "2")]
    arpabet += _ARPABET_CONSONANTS.split()
    pinyin = f"{_PINYIN_INITIALS} {_PINYIN_NEUTRAL} {_PINYIN_OTHER}".split()
    pinyin += [
        final.replace(vowel, tone)
        for final in _PINYIN_TONED.split()
        for vowel, tones in _TONES.items()
        if vowel in final
        for tone in tones
    ]
    return _CONTROLS_AND_EFFECTS.split() + [f"[{sound}]" for sound in sorted(arpabet) + sorted(pinyin)]


def build_tokenizer(folder: Path, family: str = V3) -> Tokenizer:
    try:
        tokenizer = Tokenizer(models.BPE.from_file(str(folder / "vocab.json"), str(folder / "merges.txt")))
    except Exception as error:  # The library raises nothing narrower.
        cause = f"cannot read vocab.json and merges.txt in {folder} ({first_line(error)})"
        raise ModelError(f"{cause}; copy them again") from None
    tokenizer.normalizer = normalizers.NFC()
    words = pre_tokenizers.Split(Regex(_QWEN2_WORDS), "isolated")
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([words, as_bytes])
    tokenizer.decoder = decoders.ByteLevel()

    path = folder / "tokenizer_config.json"
    declared = {int(key): token["content"] for key, token in read_json(path).get("added_tokens_decoder", {}).items()}
    for content in dict.fromkeys([declared[key] for key in sorted(declared)] + added_tokens(family)):
        tokenizer.add_tokens([AddedToken(content, special=content.startswith("<|"), normalized=False)])
    for key, content in declared.items():
        if tokenizer.token_to_id(content) != key:
            raise ModelError(
                f"{path} gives {content} the id {key}, which does not follow vocab.json; use its own files"
            )
    return tokenizer
