"""The runtime's three networks, exported with the tensor names that `speechrt.models.cosyvoice.compiled` feeds."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor, nn

from speechrt.layers.attention import split_heads
from speechrt.models.cosyvoice import compiled
from speechrt.models.cosyvoice.flow.estimator import Estimator, EstimatorInputs
from speechrt.models.cosyvoice.loader import ModelLoader
from speechrt.models.cosyvoice.vocoder.hift import tail_size
from speechrt_build.onnx_export import Example, export_onnx

# Example sizes: all different, and above 1 so that nothing broadcasts by accident.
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
    config = loader.config.vocoder
    examples: list[Example] = [
        (torch.zeros(_ROWS, config.mel_bins, _NEW + config.lookahead_frames * config.is_causal), (0, 2)),
        (torch.zeros(_ROWS, _NEW * config.frame_samples + config.fft_size), (0, 1)),
        (torch.full((_ROWS,), _NEW), (0,)),
        (torch.ones(_ROWS, dtype=torch.bool), (0,)),
        (torch.zeros(_ROWS, tail_size(config)), (0,)),
    ]
    inputs = dict(zip(compiled.hift_inputs(config), examples, strict=False))
    export_onnx(loader.torch_hift(), inputs, compiled.HIFT_OUTPUTS[: 1 + config.is_causal], path)


def _mask() -> Example:
    return torch.ones(_ROWS, _NEW, _PAST + _NEW, dtype=torch.bool), (0, 1, 2)


class _ExplicitCache(nn.Module):
    def __init__(self, estimator: Estimator) -> None:
        super().__init__()
        self.estimator = estimator

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        given = dict(zip(compiled.estimator_inputs(self.estimator.config), tensors, strict=False))
        inputs = EstimatorInputs(*(given.get(name, torch.empty(0)) for name in EstimatorInputs._fields))
        history = _TensorHistory(tensors[len(given) :])
        return *self.estimator(inputs, history), *history.new


class _TensorHistory:
    def __init__(self, past: Sequence[Tensor]) -> None:
        self._past = past
        self.new: list[Tensor] = []

    def read(self, layer: int) -> tuple[Tensor, Tensor]:
        return self._past[2 * layer], self._past[2 * layer + 1]

    def write(self, layer: int, keys: Tensor, values: Tensor) -> None:
        self.new += [keys, values]

    def attend(self, layer: int, queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor) -> Tensor:
        """Joins the scores and not the keys: a plain export concatenates, scales and transposes the whole history."""
        self.write(layer, keys, values)
        past_keys, past_values = self.read(layer)
        q = split_heads(queries * int(keys.shape[3]) ** -0.5, int(keys.shape[1]))
        scores = torch.cat([q @ past_keys.transpose(2, 3), q @ keys.transpose(2, 3)], 3)
        weights, past = torch.where(mask[:, None], scores, -torch.inf).softmax(3), past_keys.shape[2]
        return (weights[..., :past] @ past_values + weights[..., past:] @ values).transpose(1, 2).flatten(2)
