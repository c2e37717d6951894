"""OpenAI's speech and model routes, and voice conversion."""

import asyncio
import time
from functools import partial
from typing import Annotated, Any

from fastapi import APIRouter, Form, Response, UploadFile

from speechrt.audio.decode import MAX_SOURCE_SECONDS, decode_file
from speechrt.request import Request
from speechrt.speech import Speech
from speechrt_app.gateway.responses import AudioResponse, EventResponse
from speechrt_app.gateway.schema import Settings, SpeechBody
from speechrt_app.gateway.service import RequestId, Served, text_request

router = APIRouter(prefix="/v1")
_STARTED_AT = int(time.time())


class ConversionForm(Settings):
    file: UploadFile


@router.post("/audio/speech")
async def speech(body: SpeechBody, service: Served, request_id: RequestId) -> Response:
    service.status.check_ready()
    output = service.output(body, "mp3")
    call = service.client.call(request := text_request(body.input, await service.options(body)), request_id)
    if body.stream_format == "sse":
        return EventResponse(call, output, partial(service.usage.of, request))
    return AudioResponse(call, output)


@router.post("/audio/conversions")
async def conversion(
    form: Annotated[ConversionForm, Form(media_type="multipart/form-data")], service: Served, request_id: RequestId
) -> Response:
    service.status.check_ready()
    output, options = service.output(form, "mp3"), await service.options(form)

    def read() -> Request:
        source = Speech(*decode_file(form.file.file, "the file", MAX_SOURCE_SECONDS))
        return Request("", stream=True, source=source, **options)

    return AudioResponse(
        service.client.call(await asyncio.wrap_future(service.decoders.submit(read)), request_id), output
    )


@router.get("/models")
async def models(service: Served) -> dict[str, Any]:
    return {"object": "list", "data": list(map(_model, service.model_ids))}


@router.get("/models/{name:path}")
async def model(name: str, service: Served) -> dict[str, Any]:
    service.check_model(name)
    return _model(name)


def _model(name: str) -> dict[str, Any]:
    return {"id": name, "object": "model", "created": _STARTED_AT, "owned_by": "speechrt"}
