"""Measures what the gateway adds to the first PCM audio: the caller's wait, less the gateway's wait for Triton."""

from __future__ import annotations

import http.client
import json
import time
from contextlib import closing

import numpy as np

from speechrt.errors import SynthesisError
from speechrt_app.serving.keys import api_keys
from speechrt_client.wire_errors import unreachable

_BODY = json.dumps({"input": "Good morning, and thank you.", "response_format": "pcm", "seed": 0})


def measure_gateway(address: str, requests: int) -> dict[str, float]:
    """Times requests one after another on one connection, after a warm-up request that is not counted."""
    host = address.removeprefix("http://").rstrip("/")
    try:
        with closing(http.client.HTTPConnection(host, timeout=600)) as connection:
            first, added = np.array([_time(connection) for _ in range(requests + 1)][1:]).T
    except (OSError, http.client.HTTPException):
        raise unreachable(address, "gateway") from None
    return {
        "first_audio_ms": float(np.median(first)),
        "gateway_ms": float(np.median(added)),
        "gateway_p99_ms": float(np.percentile(added, 99, method="higher")),
    }


def _time(connection: http.client.HTTPConnection) -> tuple[float, float]:
    """Returns one request's milliseconds to its first audio, and the gateway's part of them."""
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
