"""Seeded drafts for the tiny model, as speculators saves them. Like the published one, they come after the tokenizer's
ids, mask with the id after the speech, and propose some text ids and not all speech ids."""

import json

import torch
from safetensors.torch import save_file

OFFSET, SPEECH, VOCAB, OWN = 537, 6761, 7302, 300
#: Target ids of the draft's own vocabulary.
IDS = torch.cat([torch.arange(20), OFFSET + 24 * torch.arange(OWN - 20)])
VARIANTS = {
    "published": ({}, {"layer_types": ["sliding_attention"] * 2}),
    "from_anchor": ({"sample_from_anchor": True}, {"layer_types": ["full_attention", "sliding_attention"]}),
    "non_causal": ({"sliding_window_non_causal": True}, {"layer_types": ["sliding_attention"] * 2}),
}


def write_draft(folder, variant="published"):
    layers = {"model_type": "qwen3", "vocab_size": VOCAB, "hidden_size": 64, "intermediate_size": 48}
    layers |= {"num_hidden_layers": 2, "num_attention_heads": 6, "num_key_value_heads": 2, "head_dim": 16}
    layers |= {"rope_theta": 500.0, "rms_norm_eps": 1e-5, "use_sliding_window": True, "sliding_window": 6}
    fields = {"speculators_model_type": "dspark", "draft_vocab_size": OWN, "block_size": 4, "markov_rank": 8}
    fields |= {"aux_hidden_state_layer_ids": [0, 1], "mask_token_id": OFFSET + SPEECH}
    fields |= VARIANTS[variant][0] | {"transformer_layer_config": layers | VARIANTS[variant][1]}
    shapes = {"embed_tokens": (VOCAB, 64), "fc": (64, 128), "hidden_norm": (64,), "norm": (64,), "lm_head": (OWN, 64)}
    shapes |= {"markov_head.markov_w1": (VOCAB, 8), "markov_head.markov_w2": (OWN, 8), "confidence_head.proj": (1, 72)}
    attention = {"q_proj": (96, 64), "k_proj": (32, 64), "v_proj": (32, 64), "o_proj": (64, 96)}
    layer_shapes = {
        f"self_attn.{name}": shape for name, shape in (attention | {"q_norm": (16,), "k_norm": (16,)}).items()
    }
    layer_shapes |= {"mlp.gate_proj": (48, 64), "mlp.up_proj": (48, 64), "mlp.down_proj": (64, 48)}
    layer_shapes |= {"input_layernorm": (64,), "post_attention_layernorm": (64,)}
    shapes |= {f"layers.{layer}.{name}": shape for layer in range(2) for name, shape in layer_shapes.items()}
    random = torch.Generator().manual_seed(0)
    tensors = {
        f"{n}.weight": torch.randn(s, generator=random) / s[-1] ** 0.5 + (len(s) == 1) for n, s in shapes.items()
    }
    tensors |= {"confidence_head.proj.bias": torch.zeros(1), "d2t": IDS - torch.arange(OWN)}
    tensors["t2d"] = torch.zeros(VOCAB, dtype=torch.bool).index_fill(0, IDS, True)
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(fields))
    save_file(tensors, folder / "model.safetensors")
    return folder


def inputs():
    """The tapped states and the speech ids of one sequence, and two anchors in it."""
    random = torch.Generator().manual_seed(1)
    return (
        torch.randn(1, 20, 128, generator=random),
        torch.randint(6561, (1, 20), generator=random),
        torch.tensor([3, 14]),
    )
