"""A forward pass over a TensorRT-LLM Qwen2 checkpoint, written from what each tensor name means there.

It shares no code with speechrt, takes every size from the checkpoint's config, and computes in FP32.
"""

import json

import torch
from safetensors.torch import load_file
from torch.nn import functional as nn


class Qwen:
    def __init__(self, config_file, weights_file):
        config = json.loads(config_file.read_text())
        self.config = config = config.get("pretrained_config", config)
        assert (config["architecture"], config["qwen_type"]) == ("Qwen2ForCausalLM", "qwen2")
        assert (config["position_embedding_type"], config["hidden_act"]) == ("rope_gpt_neox", "silu")
        assert config["seq_length"] and config["attn_bias"] and not config["mlp_bias"]
        self.tensors, self.dtype = load_file(weights_file), getattr(torch, config["dtype"])
        self.unread = set(self.tensors)

    def read(self, name, dtype=None):
        self.unread.discard(name)
        assert self.tensors[name].dtype == (dtype or self.dtype), name
        return self.tensors[name].float()

    def linear(self, name, x):
        algorithm = self.config["quantization"]["quant_algo"]
        if algorithm == "FP8":
            scale = self.read(f"{name}.activation_scaling_factor", torch.float32)
            x = (x / scale).clamp(-448, 448).to(torch.float8_e4m3fn).float() * scale
            weight = self.read(f"{name}.weight", torch.float8_e4m3fn)
            return x @ weight.T * self.read(f"{name}.weights_scaling_factor", torch.float32)
        weight = self.read(f"{name}.weight")
        if algorithm == "W8A16":  # made while the checkpoint is loaded, with a scale for each output
            scale = weight.abs().amax(1, keepdim=True) / 128
            weight = (weight / scale).round().clamp(-128, 127) * scale
        return x @ weight.T

    def norm(self, name, x):
        return nn.rms_norm(x, x.shape[-1:], self.read(f"{name}.weight"), self.config["norm_epsilon"])

    def logits(self, ids, table=None):
        """[tokens, vocab_size]. An id past the embedding's rows is a row of the prompt-embedding table."""
        config, size = self.config, self.config["head_size"]
        heads, kv_heads = config["num_attention_heads"], config["num_key_value_heads"]
        vocabulary = self.read("transformer.vocab_embedding.weight")
        assert vocabulary.shape == (config.get("input_vocab_size", config["vocab_size"]), config["hidden_size"])
        x = torch.stack([vocabulary[i] if i < len(vocabulary) else table[i - len(vocabulary)].float() for i in ids])
        angles = torch.arange(len(ids))[:, None] * config["rotary_base"] ** (-torch.arange(0, size, 2) / size)

        def rotate(x):
            turned = torch.complex(*x.chunk(2, -1)) * torch.polar(torch.ones_like(angles), angles)
            return torch.cat([turned.real, turned.imag], -1)

        for index in range(config["num_hidden_layers"]):
            layer = f"transformer.layers.{index}"
            qkv = self.linear(f"{layer}.attention.qkv", self.norm(f"{layer}.input_layernorm", x))
            qkv = (qkv + self.read(f"{layer}.attention.qkv.bias")).view(len(ids), -1, size).transpose(0, 1)
            q, k, v = qkv.split([heads, kv_heads, kv_heads])
            mixed = nn.scaled_dot_product_attention(rotate(q), rotate(k), v, is_causal=True, enable_gqa=True)
            x = x + self.linear(f"{layer}.attention.dense", mixed.transpose(0, 1).flatten(1))
            h = self.norm(f"{layer}.post_layernorm", x)
            h = nn.silu(self.linear(f"{layer}.mlp.fc", h)) * self.linear(f"{layer}.mlp.gate", h)
            assert h.shape[1] == config["intermediate_size"]
            x = x + self.linear(f"{layer}.mlp.proj", h)
        logits = self.norm("transformer.ln_f", x) @ self.read("lm_head.weight").T
        assert not self.unread, "TensorRT-LLM would skip these tensors with a warning"
        return logits
