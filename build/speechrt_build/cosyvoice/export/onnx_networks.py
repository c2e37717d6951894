"""Exports the three networks to ONNX, with the tensor names that `speechrt.models.cosyvoice.compiled` feeds."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor, nn

from speechrt.layers.attention import split_heads
from speechrt.models.cosyvoice import compiled
from speechrt.models.cosyvoice.config import VocoderConfig
from speechrt.models.cosyvoice.flow.estimator import Estimator, EstimatorInputs
from speechrt.models.cosyvoice.loader import ModelLoader
from speechrt.models.cosyvoice.vocoder.hift import tail_size
from speechrt.models.cosyvoice.vocoder.hift_fused import round_hift
from speechrt_build.onnx_export import Example, export_onnx

# The examples' sizes all differ, and are above 1 so that nothing broadcasts by accident.
_ROWS, _NEW, _PAST = 2, 5, 7


def export_networks(loader: ModelLoader, folder: Path) -> None:
    _export_llm(loader, folder / "llm.onnx")
    _export_estimator(loader, folder / "estimator.onnx")
    export_hift(loader, folder / "hift.onnx")


def _export_llm(loader: ModelLoader, path: Path) -> None:
    config = loader.config.llm
    examples: list[Example] = [
        (torch.zeros(_ROWS, _NEW, config.hidden), (0, 1)),
        (torch.zeros(_ROWS, _NEW, dtype=torch.int64), (0, 1)),
        _mask(),
        (torch.zeros(_ROWS, dtype=torch.int64), (0,)),
        (torch.zeros(2 * config.layers, _ROWS, _PAST, config.kv_width), (1, 2)),
    ]
    export_onnx(loader.torch_llm(), dict(zip(compiled.LLM_INPUTS, examples, strict=True)), compiled.LLM_OUTPUTS, path)


def _export_estimator(loader: ModelLoader, path: Path) -> None:
    config = loader.config.flow

    def per_frame(width: int) -> Example:
        return torch.zeros(_ROWS, _NEW, width), (0, 1)

    inputs = {
        "x": per_frame(config.mel_bins),
        "context": per_frame(3 * config.mel_bins),
        "modulation": (torch.zeros(config.modulation_rows, config.dim), ()),
        "cos": per_frame(config.head_dim // 2),
        "sin": per_frame(config.head_dim // 2),
        "mask": _mask(),
        "tails": (torch.zeros(_ROWS, config.position_kernel - 1, config.signal_width), (0,)),
    }
    inputs = {name: inputs[name] for name in compiled.estimator_inputs(config)}
    outputs = list(compiled.ESTIMATOR_OUTPUTS)
    for layer in range(config.depth):
        for name in compiled.cache_names("past", layer):
            inputs[name] = torch.zeros(_ROWS, config.heads, _PAST, config.head_dim), (0, 2)
        outputs += compiled.cache_names("new", layer)
    export_onnx(_ExplicitCache(loader.torch_estimator()), inputs, outputs, path)


def export_hift(loader: ModelLoader, path: Path) -> None:
    """Exports the vocoder's convolutions in the loader's precision."""
    config = loader.config.vocoder
    inputs: dict[str, Example] = {}
    for name, shape in hift_shapes(config, _ROWS, _NEW).items():
        # The fill value also sets the example's type.
        example = torch.full(shape, {"frames": _NEW, "is_first": True}.get(name, 0.0))
        inputs[name] = example, (0, len(shape) - 1) if name in ("mel", "source") else (0,)
    outputs = compiled.HIFT_OUTPUTS if config.is_causal else compiled.HIFT_OUTPUTS[:1]
    hift = loader.torch_hift()
    round_hift(hift, loader.precision)
    export_onnx(hift, inputs, outputs, path)


def hift_shapes(config: VocoderConfig, rows: int, frames: int) -> dict[str, tuple[int, ...]]:
    """Returns the shape of each of the vocoder's inputs, for a batch of this size."""
    shapes = {
        "mel": (rows, config.mel_bins, frames + (config.lookahead_frames if config.is_causal else 0)),
        "source": (rows, frames * config.frame_samples + config.fft_size),
        "frames": (rows,),
        "is_first": (rows,),
        "tails": (rows, tail_size(config)),
    }
    return {name: shapes[name] for name in compiled.hift_inputs(config)}


def _mask() -> Example:
    return torch.ones(_ROWS, _NEW, _PAST + _NEW, dtype=torch.bool), (0, 1, 2)


class _ExplicitCache(nn.Module):
    """The estimator with its past keys and values as inputs, and its new ones as outputs."""

    def __init__(self, estimator: Estimator) -> None:
        super().__init__()
        self.estimator = estimator

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        given = dict(zip(compiled.estimator_inputs(self.estimator.config), tensors, strict=False))
        inputs = EstimatorInputs(*(given.get(name, torch.empty(0)) for name in EstimatorInputs._fields))
        attention = _TensorAttention(tensors[len(given) :])
        return *self.estimator(inputs, attention), *attention.new


class _TensorAttention:
    """A `FlowAttention` that reads the past from plain tensors, and collects the new keys and values."""

    def __init__(self, past: Sequence[Tensor]) -> None:
        self._past = past
        self.new: list[Tensor] = []

    def read(self, layer: int) -> tuple[Tensor, Tensor]:
        return self._past[2 * layer], self._past[2 * layer + 1]

    def write(self, layer: int, keys: Tensor, values: Tensor) -> None:
        self.new += [keys, values]

    def attend(self, layer: int, queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor) -> Tensor:
        """Concatenates the scores, not the keys: a plain export would copy, scale and transpose all past keys."""
        self.write(layer, keys, values)
        past_keys, past_values = self.read(layer)
        q = split_heads(queries * int(keys.shape[3]) ** -0.5, int(keys.shape[1]))
        scores = torch.cat([q @ past_keys.transpose(2, 3), q @ keys.transpose(2, 3)], 3)
        weights = torch.where(mask[:, None], scores, -torch.inf).softmax(3)
        past = past_keys.shape[2]
        return (weights[..., :past] @ past_values + weights[..., past:] @ values).transpose(1, 2).flatten(2)
