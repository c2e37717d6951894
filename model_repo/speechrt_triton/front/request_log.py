"""The log line that ends each request."""

from __future__ import annotations

import logging
import time

from speechrt.errors import SpeechError
from speechrt_triton.front.admission import AdmittedRequest
from speechrt_triton.logs import FAILURE_OUTCOMES, REQUEST_EVENT, _logs_text

log = logging.getLogger(__name__)


def log_request(
    name: str, error: Exception | None, ticket: AdmittedRequest | None = None, truncated: bool = False
) -> None:
    outcome = "done" if error is None else FAILURE_OUTCOMES.get(type(error), "failed")
    fields: dict[str, object] = {"outcome": outcome}
    if isinstance(error, SpeechError) and (outcome != "invalid" or _logs_text()):
        fields["error"] = str(error)
    if ticket:
        fields |= {"stream": ticket.request.stream, "live": ticket.request.live, "truncated": truncated}
        fields |= {"seconds": round(time.monotonic() - ticket.opened_at, 4), "underruns": ticket.underruns}
        fields["audio_seconds"] = round(ticket.audio_seconds, 3)
        if ticket.first_audio_at is not None:
            fields["first_audio_seconds"] = round(ticket.first_audio_at - ticket.opened_at, 4)
        if _logs_text():
            fields["text"] = ticket.request.text[:200]
    log.info(REQUEST_EVENT, extra={"fields": fields, "request_id": name})
