"""Audio features and text handling against upstream's recorded results."""

import re

import pytest
import torch

from speechrt import Voice
from speechrt.audio.features import kaldi_fbank, log_mel, whisper_log_mel
from speechrt.audio.resample import resample
from speechrt.models.cosyvoice.config import Config
from speechrt.models.cosyvoice.frontend.formatter import CosyVoiceFormatter
from speechrt.models.cosyvoice.frontend.prompt import PromptBuilder
from speechrt.models.cosyvoice.frontend.voice_encoder import VoiceEncoder
from speechrt.pipeline.segmenter import Segmenter
from speechrt.request import Request
from speechrt.text.reader import TextReader
from speechrt.text.tokenizer import TOKENIZER_FILE, TextTokenizer
from tests.support import assert_close


@pytest.fixture(scope="module")
def config(reference_model):
    return Config.from_dict(reference_model.config)


@pytest.fixture(scope="module")
def clip(reference):
    return Voice.from_file(reference / "prompt.wav")


@pytest.mark.parametrize("khz", [16, 24])
def test_resampling(clip, vectors, khz):
    samples = resample(torch.from_numpy(clip.samples), clip.sample_rate, khz * 1000)
    assert_close(samples, vectors[f"frontend.audio_{khz}k"][0], 1e-5)


def test_features(vectors, config):
    narrow, wide = vectors["frontend.audio_16k"][0], vectors["frontend.audio_24k"][0]
    assert_close(whisper_log_mel(narrow).T, vectors["frontend.whisper_logmel"][0], 1e-3)
    assert_close(kaldi_fbank(narrow), vectors["frontend.kaldi_fbank"], 5e-3)
    assert_close(log_mel(wide, 24_000, config.mel), vectors["frontend.mel_untrimmed"][0], 2e-3)


def test_voice_conditioning(reference_model, config, clip, vectors):
    encoder = VoiceEncoder(reference_model.path, config)
    untrimmed = encoder.speech_tokens(vectors["frontend.audio_16k"][0])
    assert untrimmed.tolist() == vectors["frontend.speech_tokens_untrimmed"][0].tolist()
    voice = encoder.encode(clip)
    assert voice.tensors["tokens"].tolist() == vectors["prompt.tokens"][0].tolist()
    assert_close(voice.tensors["mel"], vectors["prompt.mel"][0], 2e-3)
    assert_close(voice.tensors["speaker"], vectors["prompt.speaker"][0], 1e-3)


def test_tokenizer(reference_model, text_cases, config):
    tokenizer = TextTokenizer(reference_model.path / TOKENIZER_FILE)
    for case in text_cases["tokenize"]:
        assert tokenizer.encode(case["text"], markup=True) == case["ids"]
    for token, expected in text_cases["special_token_ids"].items():
        assert tokenizer.encode(token, markup=True) == [expected]
    assert config.llm.end_of_prompt_id == text_cases["special_token_ids"]["<|endofprompt|>"]


def test_normalising_and_splitting(reference_model, config, text_cases):
    # The cases were recorded without a normaliser, so upstream spelled only runs of digits, and only in English.
    readings = {"twenty-one": "twenty one", "three.five": "three point five", "5 m平方": "五平方米"}
    prompts = PromptBuilder(TextTokenizer(reference_model.path / TOKENIZER_FILE), None, None, [], markup=True)
    formatter = CosyVoiceFormatter(prompts, config, None)
    for case in text_cases["normalize"]:
        splitter = Segmenter(Request("any", markup=True), TextReader(None), formatter, prompts.tokenizer, print)
        expected = [re.sub("|".join(readings), lambda m: readings[m[0]], segment) for segment in case["segments"]]
        assert splitter.split(case["text"] + "\n") == expected
