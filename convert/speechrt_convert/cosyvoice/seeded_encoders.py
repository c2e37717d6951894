"""Random projections behind the ONNX interfaces of the speech tokenizer and the speaker encoder."""

from __future__ import annotations

from pathlib import Path

import onnx
import torch
from onnx import numpy_helper, parser
from torch import Tensor

_HEADER = '<ir_version: 8, opset_import: ["" : 17]>'


def write_speech_tokenizer(path: Path, vocab: int, generator: torch.Generator) -> None:
    graph = """
        tokenizer (float[1, 128, frames] feats, int32[1] feats_length) => (int32[1, tokens] indices) {
            scores = Conv <strides = [4]> (feats, codebook)
            best = ArgMax <axis = 1, keepdims = 0> (scores)
            indices = Cast <to = 6> (best)
        }"""
    codebook = torch.randn(vocab, 128, 1, generator=generator)
    _save(path, graph, "codebook", codebook - codebook.mean(1, keepdim=True))


def write_speaker_encoder(path: Path, dim: int, generator: torch.Generator) -> None:
    graph = f"""
        speaker (float[batch, frames, 80] input) => (float[batch, {dim}] output) {{
            mixed = MatMul (input, projection)
            size = Abs (mixed)
            output = ReduceMean <axes = [1], keepdims = 0> (size)
        }}"""
    _save(path, graph, "projection", torch.randn(80, dim, generator=generator))


def _save(path: Path, graph: str, name: str, weight: Tensor) -> None:
    model = parser.parse_model(_HEADER + graph)
    model.graph.initializer.append(numpy_helper.from_array(weight.numpy(), name))
    onnx.save(model, path)
