"""The log line that ends each request."""

from __future__ import annotations

import logging
import time

from speechrt.errors import SpeechError
from speechrt_triton.front.admission import AdmittedRequest
from speechrt_triton.logs import FAILURE_OUTCOMES, REQUEST_EVENT, logs_text

log = logging.getLogger(__name__)


def log_request(
    name: str, error: Exception | None, admitted: AdmittedRequest | None = None, truncated: bool = False
) -> None:
    """Logs how a request ended. The error of an invalid request may quote its text, so it needs `--log-text`."""
    outcome = "done" if error is None else FAILURE_OUTCOMES.get(type(error), "failed")
    fields: dict[str, object] = {"outcome": outcome}
    if isinstance(error, SpeechError) and (outcome != "invalid" or logs_text()):
        fields["error"] = str(error)
    if admitted:
        fields |= {"stream": admitted.request.stream, "live": admitted.request.live, "truncated": truncated}
        fields |= {"seconds": round(time.monotonic() - admitted.opened_at, 4), "underruns": admitted.underruns}
        fields["audio_seconds"] = round(admitted.audio_seconds, 3)
        if admitted.first_audio_at is not None:
            fields["first_audio_seconds"] = round(admitted.first_audio_at - admitted.opened_at, 4)
        if logs_text():
            fields["text"] = admitted.request.text[:200]
    log.info(REQUEST_EVENT, extra={"fields": fields, "request_id": name})
