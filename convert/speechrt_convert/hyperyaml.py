"""HyperPyYAML read as plain data: its tags would import and call whatever they name."""

from __future__ import annotations

import math
import re
import reprlib
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from speechrt.errors import ModelError

_MAX_REFERENCE_DEPTH = 16
#: Of the references followed for one value, and the keys of one mapping. Both can double with each line of a file.
_MAX_LOOKUPS, _MAX_KEYS = 1000, 10_000
MAX_SIZE = 2**31
_REQUIRED: Any = object()


@dataclass(frozen=True)
class _Reference:
    expression: str


class _Loader(yaml.SafeLoader):
    def flatten_mapping(self, node: yaml.MappingNode) -> None:
        super().flatten_mapping(node)
        if len(node.value) > _MAX_KEYS:
            raise yaml.YAMLError(f"the mapping on line {node.start_mark.line + 1} has over {_MAX_KEYS} keys")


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
        self.path, self._lookups = path, 0
        try:
            self._root = yaml.load(path.read_bytes(), _Loader)
        except (yaml.YAMLError, ValueError, LookupError, AttributeError, TypeError, RecursionError) as error:
            raise ModelError(f"{path} is not valid YAML ({' '.join(str(error).split())}); fix that line") from None

    def get(self, key: str, default: Any = _REQUIRED, depth: int = 0) -> Any:
        """The value at a dotted key."""
        value = self._root
        self._lookups = self._lookups + 1 if depth else 0
        for name in key.split("."):
            if not isinstance(value, dict) or name not in value:
                if default is _REQUIRED:
                    raise ModelError(f"{self.path} has no {key}; use the YAML that the checkpoint was trained with")
                return default
            value = self._follow(value[name], key, depth)
        return value

    def size(self, key: str, default: Any = _REQUIRED) -> int:
        return self._size(self.get(key, default), key)

    def sizes(self, key: str) -> list[int]:
        return [self._size(value, key) for value in self._list(self.get(key), key)]

    def size_lists(self, key: str) -> list[list[int]]:
        return [[self._size(value, key) for value in self._list(row, key)] for row in self._list(self.get(key), key)]

    def number(self, key: str, default: Any = _REQUIRED) -> float:
        value = self.get(key, default)
        with suppress(TypeError, ValueError, OverflowError):
            if abs(number := float(value)) < MAX_SIZE:  # YAML 1.1 reads 1e-6 as a string
                return number
        raise ModelError(f"{self.path}: {key} is {reprlib.repr(value)}; it must be a number")

    def _list(self, values: Any, key: str) -> list[Any]:
        if not isinstance(values, list) or not values:
            raise ModelError(f"{self.path}: {key} is {reprlib.repr(values)}; it must be a list")
        return values

    def _size(self, value: Any, key: str) -> int:
        if not isinstance(value, int) or not 1 <= value < MAX_SIZE:
            raise ModelError(f"{self.path}: {key} is {reprlib.repr(value)}; it must be a positive whole number")
        return value

    def _follow(self, value: Any, key: str, depth: int) -> Any:
        if not isinstance(value, _Reference):
            return value
        factors = [factor.strip() for factor in value.expression.split("*")]
        is_bounded = depth < _MAX_REFERENCE_DEPTH and self._lookups < _MAX_LOOKUPS and len(factors) <= 8
        if is_bounded and all(re.fullmatch(r"<[\w.]+>|\d{1,10}", factor) for factor in factors):
            values = [int(f) if f.isdecimal() else self.get(f[1:-1], depth=depth + 1) for f in factors]
            if len(values) == 1:
                return values[0]
            if all(isinstance(factor, int | float) and abs(factor) < MAX_SIZE for factor in values):
                return math.prod(values)
        raise ModelError(f"{self.path}: cannot work out {key} from `{value.expression}`; write the value itself")
