"""What the gateway adds to the first PCM audio: a caller's wait, less the gateway's own wait for Triton."""

from __future__ import annotations

import http.client
import json
import time
from contextlib import closing

import numpy as np

from speechrt.errors import SynthesisError
from speechrt_app.serving.keys import api_keys
from speechrt_client import contract

_BODY = json.dumps({"input": "Good morning, and thank you.", "response_format": "pcm", "seed": 0})


def measure_gateway(address: str, requests: int) -> dict[str, float]:
    """One after another on one connection, after one that is not counted."""
    try:
        with closing(
            http.client.HTTPConnection(address.removeprefix("http://").rstrip("/"), timeout=600)
        ) as connection:
            first, added = np.array([_time(connection) for _ in range(requests + 1)][1:]).T
    except (OSError, http.client.HTTPException):
        raise contract.unreachable(address, "gateway") from None
    worst = np.percentile(added, 99, method="higher")
    return {
        "first_audio_ms": float(np.median(first)),
        "gateway_ms": float(np.median(added)),
        "gateway_p99_ms": float(worst),
    }


def _time(connection: http.client.HTTPConnection) -> tuple[float, float]:
    headers = {"content-type": "application/json", "authorization": "Bearer " + "".join(api_keys(None)[:1])}
    started = time.perf_counter()
    connection.request("POST", "/v1/audio/speech", _BODY.encode(), headers)
    response = connection.getresponse()
    if response.status != 200:
        raise SynthesisError(f"the gateway answered {response.status}: {response.read(300).decode(errors='replace')}")
    response.read(2)
    first = 1000 * (time.perf_counter() - started)
    response.read()
    return first, first - float(response.headers["server-timing"].partition("dur=")[2])
