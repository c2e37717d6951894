"""Requests and speech as Triton tensors, for both ends of the wire. docs/serving.md lists the tensors."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from speechrt.audio.decode import MAX_SAMPLES
from speechrt.errors import (
    BusyError,
    DeadlineError,
    InputError,
    SpeechError,
    SynthesisError,
    UnavailableError,
)
from speechrt.request import Request, Voice
from speechrt.speech import Speech

Tensors = Mapping[str, NDArray[Any]]

OFFLINE_SUFFIX = "_offline"
#: Where `serve --offline` keeps the streaming model, for the gateway.
STREAM_SUFFIX = "_stream"
#: A gRPC stream drops status codes, so the message itself says what kind of error it is.
_PREFIXES: dict[type[Exception], str] = {
    InputError: "invalid request: ",
    BusyError: "busy: ",
    UnavailableError: "unavailable: ",
    DeadlineError: "deadline exceeded: ",
}
MAX_ID_CHARACTERS = 256
#: Of one request to Triton's ports.
MAX_MESSAGE_BYTES = 64 << 20
_MAX_TEXT_BYTES, _MAX_FIELD_BYTES = 16 << 20, 1 << 16
#: Of speech at its natural speed. The server makes 30 s beyond the last receipt.
_RECEIPT_EVERY_SECONDS = 4
_DEFAULT_REFERENCE_RATE = 16_000
#: Fields of `Request` that travel as one value under their own name.
_OPTIONS = {
    "instruct": object,
    "seed": np.int64,
    "speed": np.float64,
    "temperature": np.float64,
    "normalize": np.bool_,
    "trace": np.bool_,
    "exact_tokens": np.int64,
    "language": object,
    "mode": object,
}
_CLIPS = ("reference_wav", "source_wav")


def request_to_tensors(request: Request) -> Tensors:
    values: dict[str, tuple[Any, Any]] = {name: (getattr(request, name), kind) for name, kind in _OPTIONS.items()}
    values |= {"target_text": (request.text, object), "plain_text": (not request.markup, np.bool_)}
    tensors: dict[str, NDArray[Any]] = {}
    if isinstance(request.voice, Voice):
        tensors["reference_wav"] = request.voice.samples[None]
        values["reference_sample_rate"] = request.voice.sample_rate, np.int32
        values["reference_text"] = request.voice.transcript, object
    else:
        values["voice"] = request.voice, object
    if request.source is not None:
        tensors["source_wav"] = request.source.samples[None]
        values["source_sample_rate"] = request.source.sample_rate, np.int32
    if request.live:
        values |= {"live": (True, np.bool_), "granularity": (request.granularity, object)}
    if not request.stream:
        values["whole_segments"] = True, np.bool_
    return tensors | _tensors(values)


class MoreText(NamedTuple):
    """For a live request, as a Triton request of its own."""

    #: The live request's id.
    continues: str
    text: str
    is_last: bool

    def to_tensors(self) -> Tensors:
        return _tensors(
            {
                "continues": (self.continues, object),
                "target_text": (self.text, object),
                "live": (not self.is_last, np.bool_),
            }
        )


class Receipt(NamedTuple):
    """For a paced request, as a Triton request of its own."""

    continues: str
    #: Read so far.
    chunks: int

    def to_tensors(self) -> Tensors:
        return _tensors(
            {"continues": (self.continues, object), "target_text": ("", object), "chunks_read": (self.chunks, np.int64)}
        )


class Stop(NamedTuple):
    """Cancels a paced or live request. At gRPC's own cancel, Triton 2.51 leaks memory and at times a socket."""

    continues: str

    def to_tensors(self) -> Tensors:
        return _tensors({"continues": (self.continues, object), "target_text": ("", object), "stop": (True, np.bool_)})


Continuation = MoreText | Receipt | Stop
#: How long a client lets its stream end in order, before it cancels it.
CLOSING_SECONDS = 2.0


class Receipts:
    """Counts the chunks of one paced request as they are read."""

    def __init__(self, request_id: str, request: Request) -> None:
        self._id, self._speed = request_id, request.speed
        self._chunks, self._seconds = 0, 0.0

    def after(self, chunk: Speech) -> Receipt | None:
        self._chunks, self._seconds = self._chunks + 1, self._seconds + chunk.seconds * self._speed
        if self._seconds < _RECEIPT_EVERY_SECONDS:
            return None
        self._seconds = 0.0
        return Receipt(self._id, self._chunks)


def continuation(tensors: Tensors) -> Continuation:
    values = _values(tensors)
    if values.get("stop"):
        return Stop(values["continues"])
    if "chunks_read" in values:
        return Receipt(values["continues"], values["chunks_read"])
    return MoreText(values["continues"], values["target_text"], not values.get("live"))


class Caller(NamedTuple):
    """What a streaming caller says of itself, beside its request."""

    #: It sends receipts.
    paced: bool = False
    #: The request is the next part of speech that was admitted.
    goes_on: bool = False

    def to_tensors(self) -> Tensors:
        return _tensors({name: (value or None, np.bool_) for name, value in self._asdict().items()})

    @classmethod
    def from_tensors(cls, tensors: Tensors) -> Caller:
        return cls(*(name in tensors and bool(tensors[name].item()) for name in cls._fields))


def bounded(tensors: Tensors) -> Tensors:
    """Refuses, before any work on it, what is too large to be valid."""
    for name, tensor in tensors.items():
        if name in _CLIPS and tensor.size > MAX_SAMPLES:
            raise InputError(f"{name} has over {MAX_SAMPLES} samples; send a shorter clip")
        limit = _MAX_TEXT_BYTES if name == "target_text" else _MAX_FIELD_BYTES
        if tensor.dtype == object and sum(map(len, tensor.flat)) > limit:
            raise InputError(f"{name} is over {limit} bytes; shorten it")
    return tensors


def request_from_tensors(tensors: Tensors, stream: bool) -> Request:
    """It keeps no view of the tensors, whose memory Triton reclaims."""
    values = _values(tensors)
    voice = values.get("voice") or None
    if "reference_wav" in tensors:
        if voice:
            raise InputError("both voice and reference_wav were sent; send one of them")
        samples = tensors["reference_wav"][0]
        # Upstream's clients pad the clip with zeros, often past 30 s.
        length = values.get("reference_wav_len", len(samples))
        if not 0 <= length <= len(samples):
            raise InputError(f"reference_wav_len is {length}, but reference_wav has {len(samples)} samples; correct it")
        rate = values.get("reference_sample_rate", _DEFAULT_REFERENCE_RATE)
        voice = Voice(samples[:length], rate, values.get("reference_text"))
    elif values.get("reference_text"):
        raise InputError("reference_text was sent without reference_wav; send the clip too")
    options = {name: values[name] for name in (*_OPTIONS, "live", "granularity") if name in values}
    if "source_wav" in tensors:
        options["source"] = Speech(tensors["source_wav"][0], values.get("source_sample_rate", _DEFAULT_REFERENCE_RATE))
    stream = stream and not values.get("whole_segments")
    return Request(values["target_text"], voice, stream=stream, markup=not values.get("plain_text"), **options)


def speech_to_tensors(speech: Speech) -> Tensors:
    """`waveform` comes first, because upstream's HTTP client takes the first output."""
    tensors = {
        "waveform": speech.samples,
        "sample_rate": np.array([speech.sample_rate], np.int32),
        "truncated": np.array([speech.truncated]),
        "speech_tokens": speech.speech_tokens,
        "mel": speech.mel,
    }
    return {name: tensor[None] for name, tensor in tensors.items() if tensor is not None}


def speech_from_tensors(output: Callable[[str], Any]) -> Speech:
    """`output` gives a response's tensor by name, or None."""
    tokens, mel = (None if (tensor := output(name)) is None else tensor[0].copy() for name in ("speech_tokens", "mel"))
    return Speech(output("waveform")[0].copy(), output("sample_rate").item(), tokens, mel, output("truncated").item())


def triton_inputs(protocol: Any, tensors: Tensors) -> list[Any]:
    """For `tritonclient.grpc` or `tritonclient.http`."""
    from tritonclient.utils import np_to_triton_dtype

    return [
        protocol.InferInput(name, tensor.shape, np_to_triton_dtype(tensor.dtype)).set_data_from_numpy(tensor)
        for name, tensor in tensors.items()
    ]


def error_message(error: Exception) -> str:
    """What `server_error` reads."""
    cause = str(error) if isinstance(error, SpeechError) else f"the server failed with {type(error).__name__}"
    return _PREFIXES.get(type(error), "") + cause


def server_error(url: str, message: str) -> SpeechError:
    for kind in (InputError, BusyError, UnavailableError, DeadlineError):
        if message.startswith(_PREFIXES[kind]):
            return kind(message.removeprefix(_PREFIXES[kind]))
    return SynthesisError(f"the request to {url} failed: {' '.join(message.split())}")


def cut_off(url: str) -> SpeechError:
    return UnavailableError(f"the server at {url} went away before the audio was whole; send the request again")


def unreachable(url: str, protocol: str) -> SpeechError:
    return UnavailableError(
        f"no {protocol} server answers at {url}; check the port, and that `speechrt serve` is running"
    )


def _tensors(values: Mapping[str, tuple[Any, Any]]) -> dict[str, NDArray[Any]]:
    """From (value, type) by name. None is left out."""
    return {
        name: np.array([[value.encode() if kind is object else value]], kind)
        for name, (value, kind) in values.items()
        if value is not None
    }


def _values(tensors: Tensors) -> dict[str, Any]:
    if any(len(tensor) != 1 for tensor in tensors.values()):
        raise InputError("the batch dimension must be 1; send each utterance as a request of its own")
    return {name: _value(name, tensor) for name, tensor in tensors.items() if name not in _CLIPS}


def _value(name: str, tensor: NDArray[Any]) -> Any:
    value = tensor.item()
    try:
        return value.decode() if isinstance(value, bytes) else value
    except UnicodeDecodeError as error:
        raise InputError(f"{name} is not UTF-8 (byte {error.start}); encode it as UTF-8") from None
