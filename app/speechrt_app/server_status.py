"""What the supervisor, the gateway and the metrics know of each other."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field
from typing import Literal

from speechrt.errors import UnavailableError

_REFUSALS = {
    "starting": "the server is starting; send the request again shortly",
    "restarting": "the server is restarting after a fault; send the request again shortly",
    "draining": "the server is stopping; send the request to another",
}


@dataclass
class ServerStatus:
    phase: Literal["starting", "ready", "restarting", "draining"] = "starting"
    #: The gateway's responses and utterances that a drain has to wait for.
    unfinished: set[object] = field(default_factory=set)
    #: The gateway's, by HTTP status.
    responses: Counter[int] = field(default_factory=Counter)

    def check_ready(self) -> None:
        if self.phase != "ready":
            raise UnavailableError(_REFUSALS[self.phase])
