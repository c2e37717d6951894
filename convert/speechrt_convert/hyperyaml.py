"""HyperPyYAML read as plain data: its tags would import and call whatever they name."""

from __future__ import annotations

import math
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from speechrt.errors import ModelError

_MAX_REFERENCE_DEPTH = 16
_REQUIRED: Any = object()


@dataclass(frozen=True)
class _Reference:
    expression: str


class _Loader(yaml.SafeLoader):
    pass


def _untagged(loader: yaml.SafeLoader, tag: str, node: yaml.Node) -> Any:
    if isinstance(node, yaml.MappingNode):
        return loader.construct_mapping(node, deep=True)
    if isinstance(node, yaml.SequenceNode):
        return loader.construct_sequence(node, deep=True)
    return _Reference(node.value) if tag in ("!ref", "!copy") else node.value


_Loader.add_multi_constructor("", _untagged)


class HyperYaml:
    """References are followed only for the values that are read, so training sections can hold anything."""

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            self._root = yaml.load(path.read_bytes(), _Loader)
        except yaml.YAMLError as error:
            raise ModelError(f"{path} is not valid YAML ({' '.join(str(error).split())}); fix that line") from None

    def get(self, key: str, default: Any = _REQUIRED, depth: int = 0) -> Any:
        """The value at a dotted key."""
        value = self._root
        for name in key.split("."):
            if not isinstance(value, dict) or name not in value:
                if default is _REQUIRED:
                    raise ModelError(f"{self.path} has no {key}; use the YAML that the checkpoint was trained with")
                return default
            value = self._follow(value[name], key, depth)
        return value

    def size(self, key: str, default: Any = _REQUIRED) -> int:
        return self._size(self.get(key, default), key)

    def sizes(self, key: str) -> list[Any]:
        """A list of sizes, or a list of such lists."""
        values = self.get(key)
        if not isinstance(values, list) or not values:
            raise ModelError(f"{self.path}: {key} is {values!r}; it must be a list")
        return [[self._size(n, key) for n in v] if isinstance(v, list) else self._size(v, key) for v in values]

    def number(self, key: str, default: Any = _REQUIRED) -> float:
        value = self.get(key, default)
        try:
            return float(value)  # YAML 1.1 reads 1e-6 as a string
        except (TypeError, ValueError):
            raise ModelError(f"{self.path}: {key} is {value!r}; it must be a number") from None

    def _size(self, value: Any, key: str) -> int:
        if not isinstance(value, int) or value < 1:
            raise ModelError(f"{self.path}: {key} is {value!r}; it must be a positive whole number")
        return value

    def _follow(self, value: Any, key: str, depth: int) -> Any:
        if not isinstance(value, _Reference):
            return value
        factors = [factor.strip() for factor in value.expression.split("*")]
        if depth < _MAX_REFERENCE_DEPTH and all(re.fullmatch(r"<[\w.]+>|\d+", factor) for factor in factors):
            values = [int(f) if f.isdecimal() else self.get(f[1:-1], depth=depth + 1) for f in factors]
            if len(values) == 1:
                return values[0]
            if all(isinstance(factor, int | float) for factor in values):
                return math.prod(values)
        raise ModelError(f"{self.path}: cannot work out {key} from `{value.expression}`; write the value itself")
