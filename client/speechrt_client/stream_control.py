"""What a streaming caller sends besides its request: flags, live text, receipts and a stop.

Text, receipts and a stop are continuations. Each travels as a separate Triton request, whose `continues` tensor holds
the id of the request that it belongs to.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from speechrt_client.contract import Tensors, scalars_from_tensors, scalars_to_tensors


class Caller(NamedTuple):
    """The flags that a streaming caller sends with its request. The fields' names are those of the tensors."""

    #: The caller sends receipts, so the server generates only a bounded lead over what has been read.
    paced: bool = False
    #: The request is the next part of speech that was admitted, so only the hard limits can refuse it.
    goes_on: bool = False

    def to_tensors(self) -> Tensors:
        return scalars_to_tensors({name: (value or None, np.bool_) for name, value in self._asdict().items()})

    @classmethod
    def from_tensors(cls, tensors: Tensors) -> Caller:
        return cls(*(name in tensors and bool(tensors[name].item()) for name in cls._fields))


class MoreText(NamedTuple):
    """A continuation that appends text to a live request."""

    continues: str
    text: str
    is_last: bool


class Receipt(NamedTuple):
    """A continuation that tells the server how many chunks of a paced request have been read so far."""

    continues: str
    chunks: int


class Stop(NamedTuple):
    """A continuation that cancels a paced or live request.

    Clients prefer it to cancelling the gRPC call, at which Triton 2.51 leaks memory and at times a socket.
    """

    continues: str


Continuation = MoreText | Receipt | Stop


def continuation_to_tensors(continuation: Continuation) -> Tensors:
    """`target_text` is a required input, so a continuation that has no text sends it empty."""
    scalars: dict[str, tuple[object, type]] = {
        "continues": (continuation.continues, object),
        "target_text": (continuation.text if isinstance(continuation, MoreText) else "", object),
    }
    if isinstance(continuation, MoreText):
        scalars["live"] = not continuation.is_last, np.bool_
    elif isinstance(continuation, Receipt):
        scalars["chunks_read"] = continuation.chunks, np.int64
    else:
        scalars["stop"] = True, np.bool_
    return scalars_to_tensors(scalars)


def continuation_from_tensors(tensors: Tensors) -> Continuation:
    values = scalars_from_tensors(tensors)
    if values.get("stop"):
        return Stop(values["continues"])
    if "chunks_read" in values:
        return Receipt(values["continues"], values["chunks_read"])
    return MoreText(values["continues"], values["target_text"], is_last=not values.get("live"))
