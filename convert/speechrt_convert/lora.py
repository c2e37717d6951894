"""Merges a LoRA adapter into published tensors. It reads what PEFT saves, and what VoxCPM's training does."""

from __future__ import annotations

import re
import reprlib
from collections.abc import Mapping, Sequence
from pathlib import Path

from torch import Tensor

from speechrt.errors import ModelError
from speechrt_convert.checkpoint import read_weights
from speechrt_convert.fields import Fields, read_json

_PEFT_CONFIG, _VOXCPM_CONFIG = "adapter_config.json", "lora_config.json"
ADAPTER_FILES = ("adapter_model.safetensors", "adapter_model.bin", "lora_weights.safetensors", "lora_weights.ckpt")
CONFIG_FILES = (_PEFT_CONFIG, _VOXCPM_CONFIG)

#: PEFT's other ways to initialise an adapter, such as PiSSA, also change the base model's weights.
_PLAIN_INITS = (True, False, "gaussian", "eva", "orthogonal")
#: With any of these PEFT options, a layer is not its base weight plus a product of two matrices.
_UNSUPPORTED_OPTIONS = (
    *("alora_invocation_tokens", "arrow_config", "kasa_config", "layer_replication", "monteclora_config"),
    *("target_parameters", "trainable_token_indices", "use_bdlora", "use_qalora"),
)
_FACTOR = re.compile(
    r"(?P<layer>.+)\.lora_(?P<role>A|B|embedding_A|embedding_B|magnitude_vector)"
    r"(\.default)?(\.weight|(?P<bias>\.bias))?"
)
_REMEDY = "give --model the model that the adapter was trained on"


def merge_lora(path: Path, tensors: Mapping[str, Tensor], roots: Sequence[str] = ("",)) -> dict[str, Tensor]:
    """Returns the tensors with the adapter in `path` merged. Those that change are FP32, which keeps small updates.

    An adapter's names are relative to the module that it wrapped, and `roots` has the prefix of each such module.
    """
    adapter = read_weights(path)
    scales = _Scales(path)
    layers: dict[str, dict[str, Tensor]] = {}
    whole = {}  # PEFT saves these in full: `modules_to_save`, trained biases, and embeddings.
    for name, tensor in adapter.items():
        if not tensor.isfinite().all():
            raise ModelError(f"{path}: {name} holds NaN or infinity; use an adapter from before training diverged")
        name = name.removeprefix("base_model.model.").replace(".base_layer.", ".")
        if factor := _FACTOR.fullmatch(name):
            layers.setdefault(factor["layer"], {})[factor["role"] + (factor["bias"] or "")] = tensor.float()
        else:
            whole[name] = tensor
    if not layers:
        raise ModelError(f"{path} has no LoRA matrices; give --lora an adapter's folder")
    targets = [*(f"{layer}.weight" for layer in layers), *whole]
    root = max(roots, key=lambda root: sum(root + name in tensors for name in targets))
    if unknown := [name for name in targets if root + name not in tensors]:
        raise ModelError(f"{path} changes {unknown[0]}, which the model does not have; {_REMEDY}")

    merged = dict(tensors)
    for name, tensor in whole.items():
        _check_shape(path, name, tensor, merged[root + name].shape)
        merged[root + name] = tensor
    for layer, factors in layers.items():
        weight, bias = f"{root}{layer}.weight", f"{root}{layer}.bias"
        rank, scale = scales.of(layer)
        if (added_bias := factors.pop("B.bias", None)) is not None:
            if bias not in merged:
                raise ModelError(f"{path} adds a bias to {layer}, which has none; train it without lora_bias")
            _check_shape(path, f"the bias of {layer}", added_bias, merged[bias].shape)
            merged[bias] = merged[bias].float() + scale * added_bias
        merged[weight] = _merged_weight(path, layer, merged[weight].float(), factors, rank, scale)
    return merged


def _merged_weight(
    path: Path, layer: str, weight: Tensor, factors: dict[str, Tensor], rank: int, scale: float
) -> Tensor:
    magnitude = factors.pop("magnitude_vector", None)
    is_embedding = "embedding_A" in factors
    roles = ("embedding_A", "embedding_B") if is_embedding else ("A", "B")
    if weight.ndim != 2 or factors.keys() != set(roles):
        raise ModelError(f"{path} does not have one lora_A and one lora_B for {layer}; save the adapter again")
    weight = weight.T if is_embedding else weight
    down, up = (factors[role] for role in roles)
    if down.ndim == 2 and len(down) != rank:
        raise ModelError(f"{path}: {layer} has rank {len(down)}, but its config says {rank}; use the adapter's own")
    _check_shape(path, f"lora_A of {layer}", down, (rank, weight.shape[1]))
    _check_shape(path, f"lora_B of {layer}", up, (weight.shape[0], rank))
    weight = weight + scale * (up @ down)
    if magnitude is not None:  # DoRA learns the length of each output's row separately.
        _check_shape(path, f"the magnitude of {layer}", magnitude, weight.shape[:1])
        weight = weight * (magnitude / weight.norm(dim=1))[:, None]
    return weight.T if is_embedding else weight


def _check_shape(path: Path, name: str, tensor: Tensor, shape: Sequence[int]) -> None:
    if list(tensor.shape) != list(shape):
        raise ModelError(f"{path}: {name} has shape {list(tensor.shape)}, not {list(shape)}; {_REMEDY}")


class _Scales:
    """The config beside an adapter's weights. It is required, since the weights do not record their scale."""

    def __init__(self, weights: Path) -> None:
        names = CONFIG_FILES[::-1] if weights.name.startswith("lora_weights") else CONFIG_FILES
        path = next((weights.with_name(name) for name in names if weights.with_name(name).is_file()), None)
        if path is None:
            raise ModelError(f"{weights} has no {' or '.join(names)} beside it; copy the one that training wrote")
        self._fields = fields = Fields(path, read_json(path))
        is_peft = path.name == _PEFT_CONFIG
        if is_peft:
            self._check_supported()
        self._rank = fields.size("r" if is_peft else "lora_config.r")
        self._alpha = fields.number("lora_alpha" if is_peft else "lora_config.alpha")
        self._rank_power = 0.5 if fields.get("use_rslora", False) else 1

    def of(self, layer: str) -> tuple[int, float]:
        """Returns the layer's rank, and the factor of its update."""
        rank = self._for_layer("rank_pattern", layer, self._rank).size("rank_pattern")
        alpha = self._for_layer("alpha_pattern", layer, self._alpha).number("alpha_pattern")
        return rank, alpha / rank**self._rank_power

    def _for_layer(self, key: str, layer: str, default: float) -> Fields:
        """Returns, as the field `key`, the value of the first pattern that matches the end of the layer's name."""
        try:
            patterns = (self._fields.get(key, None) or {}).items()
            value = next((value for end, value in patterns if re.fullmatch(rf"(.*\.)?({end})", layer)), default)
        except (AttributeError, re.error):
            raise ModelError(f"{self._fields.path}: {key} must map regular expressions to numbers") from None
        return Fields(self._fields.path, {key: value})

    def _check_supported(self) -> None:
        fields = self._fields
        refused = [key for key in _UNSUPPORTED_OPTIONS if fields.get(key, None)]
        if fields.get("init_lora_weights", True) not in _PLAIN_INITS:
            refused.append("init_lora_weights")
        if fields.get("peft_type", "LORA") != "LORA":
            refused.append("peft_type")
        if refused:
            raise ModelError(
                f"{fields.path}: speechrt cannot merge an adapter whose {refused[-1]} is "
                f"{reprlib.repr(fields.get(refused[-1]))}; merge it with PEFT, and give the result with --llm"
            )
