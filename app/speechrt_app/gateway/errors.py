"""Every failure in OpenAI's shape."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from typing import Any

from fastapi import Response
from fastapi.exceptions import RequestValidationError
from pydantic import ValidationError
from starlette.exceptions import HTTPException

from speechrt.errors import InputError, SpeechError


class ApiError(SpeechError):
    def __init__(self, message: str, param: str | None = None, status: int = 400, code: str | None = None) -> None:
        super().__init__(message)
        self.param, self.status, self.code = param, status, code

    @property
    def body(self) -> dict[str, str | None]:
        kind = "invalid_request_error" if self.status < 500 else "server_error"
        return {"message": str(self), "type": kind, "param": self.param, "code": self.code}


def api_error(error: Exception) -> ApiError:
    if isinstance(error, ApiError):
        return error
    if isinstance(error, RequestValidationError | ValidationError):
        return _invalid(error.errors())
    if isinstance(error, HTTPException):
        return ApiError(error.detail, status=error.status_code)
    if isinstance(error, SpeechError):
        return ApiError(str(error), status=400 if isinstance(error, InputError) else 500)
    return ApiError("the gateway failed; the cause is in the server's log", status=500)


async def error_response(request: object, error: Exception) -> Response:
    failure = api_error(error)
    # ASCII, because a message may quote text that is not valid Unicode.
    body = json.dumps({"error": failure.body})
    return Response(body, failure.status, getattr(error, "headers", None), "application/json")


def _invalid(errors: Sequence[Mapping[str, Any]]) -> ApiError:
    first = errors[0]
    param = next((part for part in first["loc"] if isinstance(part, str) and part != "body"), None)
    if param is None:
        return ApiError("the body is not a JSON object; send one, with Content-Type: application/json")
    cause = "this server has no such field" if first["type"] == "extra_forbidden" else first["msg"]
    return ApiError(f"{param[:100]}: {cause}", param[:100])
