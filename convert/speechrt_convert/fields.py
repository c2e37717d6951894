"""Reads the values of a checkpoint's config, and checks each one as it is read."""

from __future__ import annotations

import json
import reprlib
from contextlib import suppress
from pathlib import Path
from typing import Any

from speechrt.errors import ModelError

MAX_SIZE = 2**31
REQUIRED: Any = object()


def read_json(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except OSError as error:
        raise ModelError(f"cannot read {path}: {error.strerror}; check the path and its permissions") from None
    except (TypeError, ValueError, RecursionError) as error:
        raise ModelError(f"{path} is not a JSON object ({error}); download or copy it again") from None


class Fields:
    """A parsed config file, read by dotted keys. A missing or malformed value is a `ModelError` that names its key."""

    def __init__(self, path: Path, root: Any) -> None:
        self.path = path
        self._root = root

    def get(self, key: str, default: Any = REQUIRED, depth: int = 0) -> Any:
        """Returns the value at a dotted key. `depth` counts the references that led to this call."""
        value = self._root
        for name in key.split("."):
            if not isinstance(value, dict) or name not in value:
                if default is REQUIRED:
                    raise ModelError(f"{self.path} has no {key}; use the file that the checkpoint was trained with")
                return default
            value = self._follow(value[name], key, depth)
        return value

    def size(self, key: str, default: Any = REQUIRED) -> int:
        return self._size(self.get(key, default), key)

    def sizes(self, key: str) -> list[int]:
        return [self._size(value, key) for value in self._list(self.get(key), key)]

    def size_lists(self, key: str) -> list[list[int]]:
        return [[self._size(value, key) for value in self._list(row, key)] for row in self._list(self.get(key), key)]

    def number(self, key: str, default: Any = REQUIRED) -> float:
        return self._number(self.get(key, default), key)

    def numbers(self, key: str) -> list[float]:
        return [self._number(value, key) for value in self._list(self.get(key), key)]

    def _number(self, value: Any, key: str) -> float:
        with suppress(TypeError, ValueError, OverflowError):
            if abs(float(value)) < MAX_SIZE:  # YAML 1.1 reads 1e-6 as a string.
                return float(value)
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
        """Resolves a value that refers to others. JSON has no references, and `HyperYaml` overrides this."""
        return value
