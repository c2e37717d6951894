"""Trains `mini`'s draft on what `mini` itself says: python -m training.draft. It downloads nothing."""

from __future__ import annotations

import argparse
import tempfile
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from random import Random

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from speechrt.llm.sequence import TokenSequence
from speechrt.llm.speculation.draft import Draft
from speechrt.models.cosyvoice.frontend.prompt import PromptBuilder
from speechrt.models.cosyvoice.frontend.voice_encoder import VoiceEncoder
from speechrt.models.cosyvoice.llm.qwen2_fused import FusedQwen2
from speechrt.models.cosyvoice.loader import ModelLoader
from speechrt.models.cosyvoice.voice import VoicePrompt
from speechrt.text.tokenizer import TOKENIZER_FILE, TextTokenizer
from speechrt.voices.lookup import preset_voice
from speechrt_app.loading import converted
from speechrt_convert.cosyvoice.drafts import draft_for, write_published
from speechrt_convert.drafting import SHIPPED_DRAFTS
from training.data.words import sentence, written
from training.loop import Run, log_progress

_UTTERANCES, _STEPS, _ROWS, _ANCHORS = 1600, 1200, 8, 16
#: Each further proposal counts for this share of the one before, which has to be accepted first.
_DECAY = 0.75


@dataclass(frozen=True)
class GeneratedUtterance:
    """One sequence that the LLM generated, as training data for the draft."""

    #: The prompt, then the speech with its stop id.
    ids: list[int]
    prompt_length: int


def generate(loader: ModelLoader, random: Random, count: int) -> list[GeneratedUtterance]:
    """Has the LLM say at least `count` random sentences in the preset voices."""
    model, config = loader.model, loader.config
    decoder = loader.decoder()
    tokenizer = TextTokenizer(model.path / TOKENIZER_FILE)
    encoder = VoiceEncoder(model.path, config)
    voices = [
        (voice.transcript, VoicePrompt.of(encoder.encode(voice)).tokens.tolist())
        for voice in map(partial(preset_voice, model), model.voice_names())
    ]
    running: dict[TokenSequence, list[int]] = {}
    generated: list[GeneratedUtterance] = []
    while len(generated) < count:
        while len(running) < min(decoder.max_batch, count):
            transcript, tokens = random.choice(voices)
            text = written(sentence(random, random.randint(2, 14), random.choice((0.1, 0.5)), 0.1))
            builder = PromptBuilder(tokenizer, transcript if random.random() < 0.75 else None, None, tokens)
            prompt_ids = builder.build(text).prefill_ids(config.llm)
            seed = random.getrandbits(62)
            generator = torch.Generator().manual_seed(seed)
            sequence = TokenSequence(
                str(seed), prompt_ids, min_tokens=8, max_tokens=400, temperature=1.0, generator=generator
            )
            running[sequence] = []
        for sequence, token in zip(list(running), decoder.next_tokens(list(running)).values(), strict=True):
            assert isinstance(token, int)
            running[sequence].append(token)
            if token >= config.llm.speech_tokens or len(running[sequence]) == sequence.max_tokens:
                generated.append(
                    GeneratedUtterance(sequence.prompt_ids + running.pop(sequence), len(sequence.prompt_ids))
                )
                decoder.drop(sequence.name)
    return generated


def train(run: Run, loader: ModelLoader, utterances: int) -> Draft:
    """Trains a draft towards the LLM's distributions, block by block as tokens will be proposed."""
    llm = loader.config.llm
    embed = loader.embeddings()
    generated = generate(loader, Random(run.seed), utterances)
    target = FusedQwen2(loader.torch_llm(), llm, loader.device, loader.make_linear)
    draft = draft_for(llm, layers=1, intermediate=2 * llm.hidden, markov_rank=32)
    draft.embed_tokens.weight.data = embed(torch.arange(llm.speech_vocab + 1).clamp(max=llm.speech_vocab - 1))
    draft.lm_head.weight.data, draft.lm_head.bias.data = loader.torch_llm().head.weight, torch.zeros(llm.speech_vocab)
    for shared in (draft.embed_tokens.weight, draft.lm_head.bias):
        shared.requires_grad_(False)
    steps = torch.arange(draft.config.proposals)

    def losses(random: Random) -> dict[str, Tensor]:
        batch = random.choices(generated, k=_ROWS)
        ids = pad_sequence([torch.tensor(utterance.ids) for utterance in batch], batch_first=True)
        anchors = torch.tensor(
            [random.choices(range(utterance.prompt_length, len(utterance.ids) - 1), k=_ANCHORS) for utterance in batch]
        )
        positions = torch.arange(ids.shape[1]).expand_as(ids)
        # The token at each of these places is read to give a proposal.
        places = anchors[:, :, None] + steps
        ends = torch.tensor([len(utterance.ids) - 1 for utterance in batch])[:, None, None]
        at = torch.arange(_ROWS)[:, None, None], places.clamp(max=ends - 1)
        with torch.no_grad():
            cache = torch.zeros(2 * llm.layers, _ROWS, llm.kv_heads, ids.shape[1], llm.head_dim)
            states, tapped = target.states(embed(ids), positions, cache, draft.config.taps)
            wanted = target.logits(states[at].flatten(0, 2)).softmax(1)
        context = draft.context(torch.cat(tapped, 2), positions)
        logits = draft.proposal_logits(ids.gather(1, anchors), anchors, context, len(steps)) + draft.markov(ids[at])
        errors = torch.nn.functional.cross_entropy(logits.flatten(0, 2), wanted, reduction="none")
        weights = ((places < ends) * _DECAY**steps).flatten()
        return {"tokens": (errors * weights).sum() / weights.sum()}

    run.fit(draft, losses, 4e-3, adam_only=("lm_head", "markov"))
    return draft


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m training.draft", description=__doc__)
    parser.add_argument("--model", default="mini", help="a miniature that the recipe wrote (default: %(default)s)")
    parser.add_argument("--out", type=Path, default=SHIPPED_DRAFTS["mini"], help="default: the package's own copy")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--scale", type=float, default=1.0, help="of the number of utterances and steps")
    args = parser.parse_args()
    log_progress()
    torch.manual_seed(args.seed)
    loader = ModelLoader(converted(args.model), torch.device("cpu"))
    with tempfile.TemporaryDirectory() as work:
        run = Run(Path(work), "draft", args.seed, max(1, round(_STEPS * args.scale)))
        draft = train(run, loader, max(1, round(_UTTERANCES * args.scale)))
    args.out.mkdir(parents=True, exist_ok=True)
    write_published(args.out, draft, loader.config.llm)


if __name__ == "__main__":
    main()
