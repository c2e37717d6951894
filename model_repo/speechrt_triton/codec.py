"""Messages as bytes. One opaque tensor has the same shape for every message, so Triton can batch any mix of them."""

from __future__ import annotations

import json
from dataclasses import is_dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from safetensors.numpy import load, save

from speechrt import messages
from speechrt.messages import Message
from speechrt.request import Voice

_TYPES: dict[str, Any] = {name: kind for name, kind in vars(messages).items() if is_dataclass(kind)} | {"Voice": Voice}


def encode(message: Message) -> NDArray[Any]:
    """A BYTES tensor [1, 1]: safetensors, with the other fields as JSON beside the arrays."""
    arrays: dict[str, NDArray[Any]] = {}

    def describe(value: Any) -> Any:
        if isinstance(value, np.ndarray):
            name = str(len(arrays))
            arrays[name] = np.ascontiguousarray(value)
            return {"@array": name}
        return {"@type": type(value).__name__, **vars(value)}

    fields = json.dumps(message, default=describe).encode()
    return np.array([[save({**arrays, "fields": np.frombuffer(fields, np.uint8)})]], object)


def decode(tensor: NDArray[Any]) -> Message:
    arrays = load(tensor.item())

    def rebuild(fields: dict[str, Any]) -> Any:
        return arrays[fields["@array"]].copy() if "@array" in fields else _TYPES[fields.pop("@type")](**fields)

    message = json.loads(arrays["fields"].tobytes(), object_hook=rebuild)
    if not isinstance(message, Message):
        raise ValueError("not a message")
    return message
