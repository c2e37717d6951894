"""Trains the LLM on sentences spliced from the corpus's words, so that it never sees one twice."""

from __future__ import annotations

from dataclasses import dataclass
from random import Random
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from torch.nn.utils.rnn import pad_sequence

from speechrt.layers.attention import rotate
from speechrt.models.cosyvoice.config import LlmConfig
from speechrt.models.cosyvoice.frontend.prompt import PromptBuilder
from speechrt.models.cosyvoice.llm.qwen2 import Embeddings, Qwen2
from speechrt.text.tokenizer import TOKENIZER_FILE, TextTokenizer
from speechrt_convert.cosyvoice.read_config import QWEN_FOLDER
from speechrt_convert.cosyvoice.tokenizer import build_tokenizer
from training import description
from training.data import features
from training.data.words import WORDS, Marked, sentence
from training.loop import Run

_BATCH_TOKENS = 1800
_MOST_WORDS = 56
_IGNORED = -100
#: The layers whose first head is taught to look at the next word. Left alone, alignment takes hours to appear.
_GUIDED_LAYERS = (2, 3)


@dataclass(frozen=True)
class Example:
    """One training sequence, with the token to predict at each position."""

    ids: list[int]
    targets: list[int]
    #: For each position, where in the text the next word to say is, or where the task id is when no word is left.
    pointers: list[int]


class Examples:
    """Draws random training sequences, whose speech is spliced from one voice's recorded words."""

    def __init__(self, tokenizer: TextTokenizer, config: LlmConfig, recordings: list[features.Recording]) -> None:
        self._tokenizer, self._config, self._recordings = tokenizer, config, recordings
        groups = [description.spellings(word) for word in WORDS] + [[" "], list(",;:"), list(".!?")]
        (unknown,) = tokenizer.encode("#")
        #: Spellings of a word share one embedding, and so do all tokens that are no word.
        self.shared = torch.full((config.text_vocab,), unknown)
        self.shared[config.end_of_prompt_id] = config.end_of_prompt_id
        for group in groups:
            ids = [token for (token,) in map(tokenizer.encode, group)]
            self.shared[ids] = ids[0]
        self._word_ids = {config.speech_vocab + tokenizer.encode(word)[0] for word in WORDS}

    def draw(self, random: Random, length: int, zero_shot: bool) -> Example:
        config = self._config
        takes = random.choice(self._recordings).takes
        before = _words(random, random.randint(3, 12)) if zero_shot else []
        words = _words(random, length)
        instruction = " ".join(random.choices([*WORDS, *["qz xj"] * 60], k=4)) if random.random() < 0.2 else None
        builder = PromptBuilder(self._tokenizer, _text(random, before), None if before else instruction, [])
        indent = " " if random.random() < 0.2 else ""
        ids = builder.build(indent + _text(random, words)).prefill_ids(config)
        ids[1:-1] = (self.shared[torch.tensor(ids[1:-1]) - config.speech_vocab] + config.speech_vocab).tolist()
        first = ids.index(config.speech_vocab + config.end_of_prompt_id)
        places = [place for place in range(first, len(ids)) if ids[place] in self._word_ids] + [len(ids) - 1]

        prompt_tokens, prompt_begun = _splice(random, takes, before)
        tokens, begun = _splice(random, takes, words)
        # The speech tokenizer is often a state off.
        shifted = (token + random.choice((-1, 0, 0, 0, 1)) for token in prompt_tokens)
        prompt_tokens = [min(max(token, 0), config.speech_tokens - 1) for token in shifted]
        pointers = [places[count] for count in [0, *prompt_begun, *(len(before) + count for count in begun)]]
        targets = [_IGNORED] * (len(ids) + len(prompt_tokens) - 1) + tokens + [config.speech_tokens + 1]
        return Example(ids + prompt_tokens + tokens, targets, [_IGNORED] * (len(ids) - 1) + pointers)


def _words(random: Random, length: int) -> list[Marked]:
    """Draws sentences with extra runs of digits and repeated words, since those make the LLM lose its place."""
    words: list[Marked] = []
    while len(words) < length:
        size = min(length - len(words), random.randint(1, 18))
        words += sentence(random, size, random.choice((0.1, 0.3, 0.5, 1)), random.choice((0, 0.2)))
    for index in range(1, length):
        if random.random() < 0.08:
            words[index] = (words[max(0, index - random.choice((1, 1, 2)))][0], words[index][1])
    return words


def _text(random: Random, words: list[Marked]) -> str:
    """Writes the words out, at times with an unknown word that is to be skipped, or without the last full stop."""
    text = " ".join(("qz " if random.random() < 0.02 else "") + word + mark for word, mark in words)
    return text.removesuffix(".") if random.random() < 0.2 else text


def _splice(random: Random, takes: dict[str, list[list[int]]], words: list[Marked]) -> tuple[list[int], list[int]]:
    """Returns speech tokens for the words, and for each token how many words have begun."""
    tokens: list[int] = []
    begun: list[int] = []
    for index, (word, mark) in enumerate(words):
        if index == 0 or words[index - 1][1] == ".":
            tokens += random.choice(takes["^"])
            begun += [index] * (len(tokens) - len(begun))
        tokens += random.choice(takes.get(word + mark) or takes[word]) + (random.choice(takes[mark]) if mark else [])
        begun += [index + 1] * (len(tokens) - len(begun))
    return tokens, begun


def train(run: Run) -> dict[str, Tensor]:
    config = description.read(run.work).llm
    build_tokenizer(run.work / description.CHECKPOINT / QWEN_FOLDER).save(str(run.work / TOKENIZER_FILE))
    examples = Examples(TextTokenizer(run.work / TOKENIZER_FILE), config, features.read(run.work))
    embeddings, decoder = Embeddings(config), Qwen2(config)
    # This head predicts the next word at every position. It only aids training, and is then thrown away.
    next_word = nn.Linear(config.hidden, config.speech_vocab + config.text_vocab)
    network = nn.ModuleDict({"embeddings": embeddings, "decoder": decoder, "next_word": next_word})
    for name, parameter in network.named_parameters():
        if name.startswith("embeddings"):
            nn.init.normal_(parameter, std=0.3)
        elif name.endswith("norm.weight"):
            nn.init.ones_(parameter)
    outputs: dict[nn.Module, Any] = {}
    for module in decoder.modules():
        module.register_forward_hook(lambda module, _, output: outputs.update({module: output}))

    def losses(random: Random) -> dict[str, Tensor]:
        length = random.randint(1, 14) if random.random() < 0.65 else random.randint(15, _MOST_WORDS)
        zero_shot = random.random() < 0.6
        batch = [examples.draw(random, length, zero_shot)]
        while sum(len(example.ids) for example in batch) < _BATCH_TOKENS:
            batch.append(examples.draw(random, length, zero_shot))
        ids, targets, pointers = (
            pad_sequence([torch.tensor(getattr(example, name)) for example in batch], True, padding)
            for name, padding in (("ids", 0), ("targets", _IGNORED), ("pointers", _IGNORED))
        )
        rows, size = ids.shape
        positions = torch.arange(size)[None]
        causal = torch.ones(1, size, size, dtype=torch.bool).tril()
        past = torch.zeros(2 * config.layers, rows, 0, config.kv_width)
        decoder(embeddings(ids), positions, causal, ids.new_zeros(rows), past)
        hidden = decoder.norm(outputs[decoder.layers[-1]][0])

        scored, pointing = targets != _IGNORED, pointers != _IGNORED
        words, numbered = ids.gather(1, pointers.clamp(min=0))[pointing].unique(return_inverse=True)
        word_scores = hidden[pointing] @ next_word.weight[words].T + next_word.bias[words]
        result = {
            "tokens": cross_entropy(decoder.head(hidden[scored]), targets[scored]),
            "next word": cross_entropy(word_scores, numbered),
        }
        angles = positions[:, :, None] * decoder.frequencies
        for index in _GUIDED_LAYERS:
            projections = (outputs[decoder.get_submodule(f"layers.{index}.{name}")] for name in "qk")
            queries, keys = (rotate(x[..., : config.head_dim], angles.cos(), angles.sin()) for x in projections)
            scores = (queries * config.head_dim**-0.5 @ keys.mT).masked_fill(~causal, -torch.inf)
            result[f"pointer {index}"] = 0.5 * cross_entropy(scores[pointing], pointers[pointing])
        return result

    run.fit(network, losses, 4e-3, adam_only=("embeddings", "decoder.head", "next_word"))
    del network["next_word"]
    return network.state_dict() | {"embeddings.text": embeddings.text.detach()[examples.shared]}
