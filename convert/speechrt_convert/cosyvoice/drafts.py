"""A DSpark draft in the speculators format to ours, which has only the speech vocabulary."""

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
from speechrt_convert.checkpoint import check_tensors, read_safetensors
from speechrt_convert.fields import read_json
from speechrt_convert.folder_files import write_json, write_tensors

FILES = CONFIG, WEIGHTS = "config.json", "model.safetensors"
_EMBED, _HEAD, _W1, _W2 = "embed_tokens.weight", "lm_head.weight", *(f"markov_head.markov_w{n}.weight" for n in (1, 2))
_SLICED = (_EMBED, _HEAD, "lm_head.bias", "markov_w1", "markov_w2")


def convert_draft(source: Path, model: ModelFolder, out: Path) -> None:
    llm, fields = Config.from_dict(model.config).llm, read_json(source / CONFIG)
    try:
        config = _config(fields, llm, source)
        size, own_size = int(fields["transformer_layer_config"]["vocab_size"]), int(fields["draft_vocab_size"])
        offset, mask = _speech_offset(size, model, llm), int(fields["mask_token_id"])
    except (KeyError, TypeError, ValueError, AttributeError, ZeroDivisionError) as error:
        raise ModelError(f"{source / CONFIG} is not a DSpark config ({error!r}); give a speculators folder") from None
    tensors = read_safetensors(source / WEIGHTS)
    if not 0 <= offset <= size - llm.speech_vocab or not 0 <= mask < size:
        raise ModelError(
            f"the draft in {source} has another vocabulary than this model; use one that was trained for it"
        )

    ids = torch.arange(own_size) + tensors.pop("d2t").long() if "d2t" in tensors else torch.arange(size)
    # The confidence head only guesses acceptance, which we measure.
    tensors = {n: t for n, t in tensors.items() if not n.startswith(("t2d", "confidence_head.", "verifier_"))}
    shapes = _unsliced_shapes(config) | {_EMBED: (size, llm.hidden), _HEAD: (len(ids), llm.hidden)}
    shapes |= {_W1: (size, config.markov_rank), _W2: (len(ids), config.markov_rank)} if config.markov_rank else {}
    # speculators leaves out what the draft shares with the LLM.
    shared = [name for name in (_EMBED, _HEAD) if name not in tensors and (name == _EMBED or len(ids) == size)]
    check_tensors(source / WEIGHTS, tensors, {name: shape for name, shape in shapes.items() if name not in shared})

    speech, is_speech = slice(offset, offset + llm.speech_vocab), (ids >= offset) & (ids < offset + llm.speech_vocab)
    if not is_speech.any():
        raise ModelError(f"the draft in {source} proposes none of this model's speech tokens; use one trained for it")

    def by_speech_id(rows: Tensor, missing: float = 0) -> Tensor:
        result = torch.full((llm.speech_vocab, *rows.shape[1:]), float(missing))
        return result.index_copy_(0, ids[is_speech] - offset, rows[is_speech].float())

    embed, no_rank = tensors.pop(_EMBED, None), torch.zeros(size, 0)
    sliced = {
        _EMBED: _own_embeddings(model, offset, mask)
        if embed is None
        else torch.cat([embed[speech], embed[mask][None]]),
        _HEAD: model.tensors(LLM_FILE, "decoder.head.")["weight"]
        if _HEAD in shared
        else by_speech_id(tensors.pop(_HEAD)),
        "lm_head.bias": by_speech_id(torch.zeros(len(ids)), BANNED),
        "markov_w1": tensors.pop(_W1, no_rank)[speech],
        "markov_w2": by_speech_id(tensors.pop(_W2, no_rank[: len(ids)])),
    }
    write_tensors(out / TENSORS_FILE, {name: t.to(torch.float32, copy=True) for name, t in (tensors | sliced).items()})
    config.write(out)


def write_published(folder: Path, draft: Draft, llm: LlmConfig) -> None:
    """The inverse, on the ids of our Hugging Face export. It leaves out the embeddings, and masks with the last id."""
    config, tensors = draft.config, draft.state_dict()
    offset = llm.text_vocab
    layers = {
        "model_type": "qwen3",
        "vocab_size": offset + config.vocab,
        "hidden_size": config.hidden,
        "intermediate_size": config.intermediate,
        "num_hidden_layers": len(config.windows),
        "num_attention_heads": config.heads,
        "num_key_value_heads": config.kv_heads,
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
    """Untrained, and laid out as the published one."""
    taps = sorted({min(2, llm.layers // 4), llm.layers // 2, max(llm.layers - 3, llm.layers * 3 // 4)})
    widths = llm.hidden, llm.heads, llm.kv_heads, llm.head_dim, intermediate, llm.norm_eps, llm.rope_theta
    draft = Draft(DraftConfig(*widths, llm.speech_vocab, markov_rank, 8, taps, [2048] * layers, [True] * layers, False))
    for table in (draft.markov_w1, draft.markov_w2):
        torch.nn.init.normal_(table, std=0.1)
    return draft


def write_seeded(folder: Path, model: ModelFolder) -> None:
    """It costs what a published one does, and next to none of its proposals stand."""
    llm = Config.from_dict(model.config).llm
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        write_published(folder, draft_for(llm, 3, llm.intermediate, min(256, llm.hidden)), llm)


def _config(fields: dict[str, Any], llm: LlmConfig, source: Path) -> DraftConfig:
    own = fields["transformer_layer_config"]
    kinds = own.get("layer_types") or ["full_attention"] * min(int(own["num_hidden_layers"]), 1000)
    windows = [int(own["sliding_window"]) if kind == "sliding_attention" else None for kind in kinds]
    rope = own.get("rope_parameters") or own.get("rope_scaling") or {}
    config = DraftConfig(
        hidden=int(own["hidden_size"]),
        heads=int(own["num_attention_heads"]),
        kv_heads=int(own["num_key_value_heads"]),
        head_dim=int(own.get("head_dim", 128)),  # Qwen3's defaults
        intermediate=int(own["intermediate_size"]),
        norm_eps=float(own.get("rms_norm_eps", 1e-6)),
        rope_theta=float(rope.get("rope_theta") or own.get("rope_theta", 10_000)),
        vocab=llm.speech_vocab,
        markov_rank=int(fields.get("markov_rank", 256)),
        block_size=int(fields.get("block_size", 8)),
        taps=[int(layer) for layer in fields["aux_hidden_state_layer_ids"]],
        windows=windows,
        causal=[window is not None and not fields.get("sliding_window_non_causal") for window in windows],
        # The published drafts predate this field, which speculators now takes as true if it is missing.
        from_anchor=bool(fields.get("sample_from_anchor")),
    )
    for holds, rule in (
        (fields["speculators_model_type"] == "dspark" and own["model_type"] == "qwen3", "is DSpark on Qwen3 layers"),
        (fields.get("markov_head_type", "vanilla") == "vanilla", "has the vanilla Markov head"),
        (rope.get("rope_type", "default") == "default" and own.get("hidden_act", "silu") == "silu", "has plain layers"),
        (min(config.heads, config.intermediate, len(kinds)) > 0 <= config.markov_rank, "has positive sizes"),
        (2 <= config.block_size <= 32, "has a block of 2 to 32"),
        (config.hidden == llm.hidden, f"has this LLM's width, {llm.hidden}"),
        ((config.kv_heads, config.head_dim) == (llm.kv_heads, llm.head_dim), "has this LLM's key-value heads"),
        (
            config.taps and all(0 <= tap <= llm.layers for tap in config.taps),
            f"reads only this LLM's {llm.layers} layers",
        ),
    ):
        if not holds:
            raise ModelError(f"the draft in {source} is not supported; speechrt needs one that {rule}")
    return config


def _speech_offset(size: int, model: ModelFolder, llm: LlmConfig) -> int:
    """Our Hugging Face export puts the speech ids after the text embedding's rows; upstream's after the tokenizer's."""
    is_ours = size == llm.text_vocab + llm.speech_vocab
    return llm.text_vocab if is_ours else TextTokenizer(model.path / TOKENIZER_FILE).size


def _unsliced_shapes(config: DraftConfig) -> dict[str, tuple[int, ...]]:
    with torch.device("meta"):
        return {name: tuple(t.shape) for name, t in Draft(config).state_dict().items() if name not in _SLICED}


def _own_embeddings(model: ModelFolder, offset: int, mask: int) -> Tensor:
    tables = model.tensors(LLM_FILE, "embeddings.")
    row = tables["text"][mask : mask + 1] if mask < offset else tables["speech"][mask - offset : mask - offset + 1]
    if not len(row):
        raise ModelError(f"the draft has no {_EMBED}, and this LLM none for its mask; save the draft with that tensor")
    return torch.cat([tables["speech"], row])
