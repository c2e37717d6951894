"""The state that the supervisor, the gateway, the relay and the metrics share."""

from __future__ import annotations

import math
import time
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
    """The server's phase, which the supervisor sets, and the gateway's account of its requests."""

    phase: Literal["starting", "ready", "restarting", "draining"] = "starting"
    #: A drain waits for these responses and utterances of the gateway.
    unfinished: set[object] = field(default_factory=set)
    #: The gateway counts its responses here by HTTP status.
    responses: Counter[int] = field(default_factory=Counter)
    #: The supervisor is stuck if it has not moved this time on when `time.monotonic` reaches it.
    supervised_until: float = math.inf

    def check_live(self) -> None:
        if time.monotonic() > self.supervised_until:
            raise UnavailableError("the supervisor is stuck, so no fault would be repaired; restart the server")

    def check_ready(self) -> None:
        if self.phase != "ready":
            raise UnavailableError(_REFUSALS[self.phase])
