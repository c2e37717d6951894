"""The sizes and text vocabulary of `mini`, as the files of a published checkpoint."""

from __future__ import annotations

import shutil
from pathlib import Path

import yaml
from tokenizers import Tokenizer, models, pre_tokenizers, trainers

from speechrt.models.cosyvoice.config import Config
from speechrt.models.cosyvoice.frontend.prompt import SYSTEM_PROMPT
from speechrt.voices.transcript import END_OF_PROMPT
from speechrt_convert.cosyvoice.read_config import QWEN_FOLDER, V3, marker_file, read_config
from speechrt_convert.cosyvoice.seeded import Sizes, write_configs
from speechrt_convert.cosyvoice.tokenizer import added_tokens, build_tokenizer
from training.data.words import WORDS

CHECKPOINT = "checkpoint"


def spellings(word: str) -> list[str]:
    return [word, word.title(), word.upper()]


def write(work: Path, speech_tokens: int) -> None:
    folder = work / CHECKPOINT
    shutil.rmtree(folder, ignore_errors=True)
    bpe = _byte_pairs()
    sizes = Sizes(
        text_vocab=bpe.get_vocab_size() + len(added_tokens(V3)),
        speech_tokens=speech_tokens,
        llm_hidden=128,
        llm_layers=4,
        llm_heads=4,
        llm_intermediate=256,
        lookahead_channels=192,
        dit_dim=192,
        dit_depth=3,
        dit_heads=4,
        dit_head_dim=32,
        hift_channels=512,
        f0_channels=64,
    )
    write_configs(folder, sizes)
    bpe.model.save(str(folder / QWEN_FOLDER))
    description = yaml.safe_load((folder / marker_file(V3)).read_text())
    # A slow word repeats a state, which the published setting would take for a loop.
    description["llm"]["sampling"] = {"tau_r": 0.4}
    description["feat_extractor"] |= {"n_fft": 960, "win_size": 960, "fmax": 8000}
    # The vocoder has one column of spectrum per frame. The published 120 columns cost more than two cores can train.
    description["hift"] |= {
        "conv_pre_look_right": 2,
        "upsample_rates": [1],
        "upsample_kernel_sizes": [3],
        "resblock_kernel_sizes": [1],
        "resblock_dilation_sizes": [[1] * 4],
        "source_resblock_kernel_sizes": [1],
        "source_resblock_dilation_sizes": [[1]],
        "istft_params": {"n_fft": 960, "hop_len": 480},
        "nb_harmonics": 31,
        "nsf_sigma": 0.02,
    }
    (folder / marker_file(V3)).write_text(yaml.safe_dump(description))


def read(work: Path) -> Config:
    return read_config(work / CHECKPOINT, build_tokenizer(work / CHECKPOINT / QWEN_FOLDER).get_vocab()[END_OF_PROMPT])


def _byte_pairs() -> Tokenizer:
    """Trains a BPE in which each word is one token. A space is another, which doubles the speech a word may take."""
    bpe = Tokenizer(models.BPE())
    words = [spelling for word in WORDS for spelling in spellings(word)] + SYSTEM_PROMPT.rstrip(".").split()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    bpe.train_from_iterator(words, trainers.BpeTrainer(initial_alphabet=alphabet, show_progress=False))
    return bpe
