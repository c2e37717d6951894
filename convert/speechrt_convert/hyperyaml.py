"""Reads HyperPyYAML as plain data, because its tags would import and call whatever they name."""

from __future__ import annotations

import math
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from speechrt.errors import ModelError
from speechrt_convert.fields import MAX_SIZE, REQUIRED, Fields

_MAX_REFERENCE_DEPTH = 16
#: These limit the references followed for one value, and the keys of one mapping. Both can double with each line of a
#: file.
_MAX_LOOKUPS, _MAX_KEYS = 1000, 10_000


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


class HyperYaml(Fields):
    """The fields of a HyperPyYAML file.

    References are followed only for the values that are read, so the training sections can hold anything.
    """

    def __init__(self, path: Path) -> None:
        self._lookups = 0
        try:
            super().__init__(path, yaml.load(path.read_bytes(), _Loader))
        except (yaml.YAMLError, ValueError, LookupError, AttributeError, TypeError, RecursionError) as error:
            raise ModelError(f"{path} is not valid YAML ({' '.join(str(error).split())}); fix that line") from None

    def get(self, key: str, default: Any = REQUIRED, depth: int = 0) -> Any:
        self._lookups = self._lookups + 1 if depth else 0
        return super().get(key, default, depth)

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
