"""Converts a DSpark draft from the speculators format to ours, which has only the speech vocabulary."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from speechrt.errors import ModelError
from speechrt.formats.model_folder import ModelFolder
from speechrt.llm.sampler import BANNED
from speechrt.llm.speculation.draft import TENSORS_FILE, Draft, DraftConfig
from speechrt.models.cosyvoice.config import LLM_FILE, Config, LlmConfig
from speechrt.text.tokenizer import TOKENIZER_FILE, TextTokenizer
from speechrt_convert.checkpoint import check_tensors, read_weights
from speechrt_convert.cosyvoice.export.llm_tensors import qwen_sizes
from speechrt_convert.fields import read_json
from speechrt_convert.folder_files import write_json, write_tensors

FILES = CONFIG, WEIGHTS = "config.json", "model.safetensors"
_EMBED, _HEAD = "embed_tokens.weight", "lm_head.weight"
_W1, _W2 = "markov_head.markov_w1.weight", "markov_head.markov_w2.weight"
#: These tensors of ours are cut down to the speech vocabulary.
_SLICED = (_EMBED, _HEAD, "lm_head.bias", "markov_w1", "markov_w2")


def convert_draft(source: Path, model: ModelFolder, out: Path) -> None:
    llm = Config.from_dict(model.config).llm
    fields = read_json(source / CONFIG)
    try:
        config = _config(fields, llm, source)
        size, draft_size = int(fields["transformer_layer_config"]["vocab_size"]), int(fields["draft_vocab_size"])
        offset = _speech_offset(size, model, llm)
        mask = int(fields["mask_token_id"])
    except (KeyError, TypeError, ValueError, AttributeError, ZeroDivisionError) as error:
        raise ModelError(f"{source / CONFIG} is not a DSpark config ({error!r}); give a speculators folder") from None
    tensors = read_weights(source / WEIGHTS)
    if not 0 <= offset <= size - llm.speech_vocab or not 0 <= mask < size:
        remedy = "use one that was trained for it"
        raise ModelError(f"the draft in {source} has another vocabulary than this model; {remedy}")

    ids = torch.arange(draft_size) + tensors.pop("d2t").long() if "d2t" in tensors else torch.arange(size)
    # The confidence head only guesses acceptance, which we measure.
    tensors = {n: t for n, t in tensors.items() if not n.startswith(("t2d", "confidence_head.", "verifier_"))}
    shapes = _unsliced_shapes(config) | {_EMBED: (size, llm.hidden), _HEAD: (len(ids), llm.hidden)}
    shapes |= {_W1: (size, config.markov_rank), _W2: (len(ids), config.markov_rank)} if config.markov_rank else {}
    # speculators leaves out what the draft shares with the LLM.
    shared = [name for name in (_EMBED, _HEAD) if name not in tensors and (name == _EMBED or len(ids) == size)]
    check_tensors(source / WEIGHTS, tensors, {name: shape for name, shape in shapes.items() if name not in shared})

    speech = slice(offset, offset + llm.speech_vocab)
    is_speech = (ids >= speech.start) & (ids < speech.stop)
    if not is_speech.any():
        raise ModelError(f"the draft in {source} proposes none of this model's speech tokens; use one trained for it")

    def by_speech_id(rows: Tensor, missing: float = 0) -> Tensor:
        result = torch.full((llm.speech_vocab, *rows.shape[1:]), float(missing))
        return result.index_copy_(0, ids[is_speech] - offset, rows[is_speech].float())

    if _EMBED in shared:
        embed = _llm_embeddings(model, offset, mask)
    else:
        embed = torch.cat([tensors[_EMBED][speech], tensors[_EMBED][mask][None]])
    head = model.tensors(LLM_FILE, "decoder.head.")["weight"] if _HEAD in shared else by_speech_id(tensors[_HEAD])
    no_rank = torch.zeros(size, 0)
    sliced = {
        _EMBED: embed,
        _HEAD: head,
        "lm_head.bias": by_speech_id(torch.zeros(len(ids)), BANNED),
        "markov_w1": tensors.pop(_W1, no_rank)[speech],
        "markov_w2": by_speech_id(tensors.pop(_W2, no_rank[: len(ids)])),
    }
    write_tensors(out / TENSORS_FILE, {name: t.to(torch.float32, copy=True) for name, t in (tensors | sliced).items()})
    config.write(out)


def write_published(folder: Path, draft: Draft, llm: LlmConfig) -> None:
    """Writes a draft in the speculators format, with the ids of our Hugging Face export.

    It leaves out the embeddings, and uses the last id as the mask token.
    """
    config = draft.config
    tensors = draft.state_dict()
    offset = llm.text_vocab
    layers = {
        "model_type": "qwen3",
        "vocab_size": offset + config.vocab,
        **qwen_sizes(config, layers=len(config.windows)),
        "head_dim": config.head_dim,
        "rms_norm_eps": config.norm_eps,
        "rope_theta": config.rope_theta,
        "use_sliding_window": True,
        "sliding_window": config.windows[0],
        "layer_types": ["sliding_attention"] * len(config.windows),
    }
    fields = {
        "speculators_model_type": "dspark",
        "transformer_layer_config": layers,
        "draft_vocab_size": config.vocab,
        "block_size": config.block_size,
        "aux_hidden_state_layer_ids": config.taps,
        "mask_token_id": offset + config.vocab - 1,
        "sample_from_anchor": config.from_anchor,
        "markov_rank": config.markov_rank,
        "enable_confidence_head": False,
    }
    published = {name: tensor for name, tensor in tensors.items() if name == _HEAD or name not in _SLICED}
    published |= {_W1: torch.nn.functional.pad(tensors["markov_w1"], (0, 0, offset, 0)), _W2: tensors["markov_w2"]}
    write_json(folder / CONFIG, fields)
    halves = {name: tensor.half() for name, tensor in published.items()}
    write_tensors(folder / WEIGHTS, halves | {"d2t": torch.full((config.vocab,), offset)})


def draft_for(llm: LlmConfig, layers: int, intermediate: int, markov_rank: int) -> Draft:
    """Returns an untrained draft for this LLM, laid out as the published one is."""
    taps = sorted({min(2, llm.layers // 4), llm.layers // 2, max(llm.layers - 3, llm.layers * 3 // 4)})
    config = DraftConfig(
        hidden=llm.hidden,
        heads=llm.heads,
        kv_heads=llm.kv_heads,
        head_dim=llm.head_dim,
        norm_eps=llm.norm_eps,
        rope_theta=llm.rope_theta,
        intermediate=intermediate,
        vocab=llm.speech_vocab,
        markov_rank=markov_rank,
        block_size=8,
        taps=taps,
        windows=[2048] * layers,
        causal=[True] * layers,
        from_anchor=False,
    )
    draft = Draft(config)
    for table in (draft.markov_w1, draft.markov_w2):
        torch.nn.init.normal_(table, std=0.1)
    return draft


def write_seeded(folder: Path, model: ModelFolder) -> None:
    """Writes a random draft. It costs as much time as a published one, and almost none of its tokens are accepted."""
    llm = Config.from_dict(model.config).llm
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        draft = draft_for(llm, layers=3, intermediate=llm.intermediate, markov_rank=min(256, llm.hidden))
        write_published(folder, draft, llm)


def _config(fields: dict[str, Any], llm: LlmConfig, source: Path) -> DraftConfig:
    qwen = fields["transformer_layer_config"]
    layer_types = qwen.get("layer_types") or ["full_attention"] * min(int(qwen["num_hidden_layers"]), 1000)
    windows = [int(qwen["sliding_window"]) if name == "sliding_attention" else None for name in layer_types]
    rope = qwen.get("rope_parameters") or qwen.get("rope_scaling") or {}
    config = DraftConfig(
        hidden=int(qwen["hidden_size"]),
        heads=int(qwen["num_attention_heads"]),
        kv_heads=int(qwen["num_key_value_heads"]),
        head_dim=int(qwen.get("head_dim", 128)),  # The defaults are Qwen3's.
        intermediate=int(qwen["intermediate_size"]),
        norm_eps=float(qwen.get("rms_norm_eps", 1e-6)),
        rope_theta=float(rope.get("rope_theta") or qwen.get("rope_theta", 10_000)),
        vocab=llm.speech_vocab,
        markov_rank=int(fields.get("markov_rank", 256)),
        block_size=int(fields.get("block_size", 8)),
        taps=[int(layer) for layer in fields["aux_hidden_state_layer_ids"]],
        windows=windows,
        causal=[window is not None and not fields.get("sliding_window_non_causal") for window in windows],
        # The published drafts predate this field, which current speculators takes as true if it is missing.
        from_anchor=bool(fields.get("sample_from_anchor")),
    )
    has_plain_rope = rope.get("rope_type", "default") == "default"
    has_valid_taps = config.taps and all(0 <= tap <= llm.layers for tap in config.taps)
    for holds, rule in (
        (fields["speculators_model_type"] == "dspark" and qwen["model_type"] == "qwen3", "is DSpark on Qwen3 layers"),
        (fields.get("markov_head_type", "vanilla") == "vanilla", "has the vanilla Markov head"),
        (has_plain_rope and qwen.get("hidden_act", "silu") == "silu", "has plain layers"),
        (min(config.heads, config.intermediate, len(layer_types)) > 0 <= config.markov_rank, "has positive sizes"),
        (2 <= config.block_size <= 32, "has a block of 2 to 32"),
        (config.hidden == llm.hidden, f"has this LLM's width, {llm.hidden}"),
        ((config.kv_heads, config.head_dim) == (llm.kv_heads, llm.head_dim), "has this LLM's key-value heads"),
        (has_valid_taps, f"reads only this LLM's {llm.layers} layers"),
    ):
        if not holds:
            raise ModelError(f"the draft in {source} is not supported; speechrt needs one that {rule}")
    return config


def _speech_offset(size: int, model: ModelFolder, llm: LlmConfig) -> int:
    """Returns the first speech id in a draft's vocabulary of this size.

    Our Hugging Face export puts the speech ids after the text embedding's rows, and upstream's after the tokenizer's.
    """
    is_ours = size == llm.text_vocab + llm.speech_vocab
    return llm.text_vocab if is_ours else TextTokenizer(model.path / TOKENIZER_FILE).size


def _unsliced_shapes(config: DraftConfig) -> dict[str, tuple[int, ...]]:
    with torch.device("meta"):
        return {name: tuple(t.shape) for name, t in Draft(config).state_dict().items() if name not in _SLICED}


def _llm_embeddings(model: ModelFolder, offset: int, mask: int) -> Tensor:
    """Returns the LLM's speech embeddings and then its embedding of the mask, for a draft that was saved with none."""
    tables = model.tensors(LLM_FILE, "embeddings.")
    row = tables["text"][mask : mask + 1] if mask < offset else tables["speech"][mask - offset : mask - offset + 1]
    if not len(row):
        raise ModelError(f"the draft has no {_EMBED}, and this LLM none for its mask; save the draft with that tensor")
    return torch.cat([tables["speech"], row])
