"""Measures the largest magnitude in each part of an FP32 network, over its weights, inputs and results."""

from __future__ import annotations

from collections import defaultdict
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from speechrt.layers.attention import split_heads
from speechrt.models.cosyvoice.flow.estimator import PROJECTION_PARTS, Estimator
from speechrt.models.cosyvoice.precision import site


class Ranges:
    """The peaks of the layers that it watches, which forward hooks collect while the network runs."""

    def __init__(self) -> None:
        #: The peak of each site, where NaN counts as infinite. A block's "residual" covers its input and output.
        self.peaks: dict[str, float] = defaultdict(float)

    def watch(self, estimator: object) -> None:
        assert isinstance(estimator, Estimator)
        for conv in estimator.position:
            self.watch_layer(conv, site("position"))
        for layer, block in enumerate(estimator.blocks):
            block.register_forward_hook(partial(self._note_call, site("residual", layer)))
            for projection, part in PROJECTION_PARTS.items():
                self.watch_layer(block.get_submodule(projection), site(part, layer))

    def note_scores(self, layer: int, queries: Tensor, keys: Tensor) -> None:
        """Computes and records a layer's attention scores, which the kernel never shows. It is an `OnAttend`."""
        self._note(site("scores", layer), split_heads(queries, keys.shape[1]) * keys.shape[3] ** -0.5 @ keys.mT)

    def watch_layer(self, layer: nn.Module, name: str) -> None:
        self._note(name, *layer.parameters())
        layer.register_forward_hook(partial(self._note_call, name))

    def _note_call(self, name: str, module: nn.Module, inputs: Any, result: Tensor) -> None:
        self._note(name, inputs[0], result)

    def _note(self, name: str, *tensors: Tensor) -> None:
        for tensor in tensors:
            self.peaks[name] = max(self.peaks[name], float(tensor.abs().max().nan_to_num(torch.inf, torch.inf)))
