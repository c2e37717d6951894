"""A caller for each protocol. Each yields 16-bit chunks, and raises `Cut` unless the server completes the audio."""

import base64
import json
import os
import re
import signal
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from http.client import HTTPException

import numpy as np
from websockets.exceptions import ConnectionClosed
from websockets.sync.client import connect

from speechrt import Speech, SynthesisError
from speechrt.audio.encode import to_int16
from speechrt_client import GrpcClient, HttpClient
from tests.trials.harness import AUTH, KEY, STEADY


class Cut(Exception):
    """The request was refused, or its audio ended early."""


def raw(server, text, **fields):
    try:
        with server.speech(text, **fields) as response:
            if response.status != 200:
                raise Cut(response.status, response.read())
            while piece := response.read(4800):
                yield piece
    except (HTTPException, ConnectionError) as error:
        raise Cut(error) from None


def http_1_0(server, text, **fields):
    """Calls as nginx calls its upstream by default. The response has neither a length nor chunks."""
    body = json.dumps({"input": text, "response_format": "pcm", "seed": 0, "voice": "low"} | fields)
    head = f"POST /v1/audio/speech HTTP/1.0\r\nauthorization: Bearer {KEY}\r\ncontent-type: application/json"
    with socket.create_connection(("127.0.0.1", server.port), 120) as line, line.makefile("rb") as answer:
        line.sendall(f"{head}\r\ncontent-length: {len(body)}\r\n\r\n{body}".encode())
        try:
            if b" 200 " not in (status := answer.readline()):
                raise Cut(status)
            while answer.readline().strip():
                pass
            while piece := answer.read(4800):
                yield piece
        except ConnectionResetError as error:
            raise Cut(error) from None


def events(server, text, **fields):
    with server.speech(text, stream_format="sse", **fields) as response:
        for line in filter(bytes.strip, response):
            event = json.loads(line.removeprefix(b"data:"))
            if event.get("type") == "speech.audio.done":
                return
            if "error" in event:
                raise Cut(event["error"])
            yield base64.b64decode(event["audio"])
    raise Cut("there was no last event")


def websocket(server, text, **fields):
    config = {"type": "session.config", "stream_audio": True, "seed": 0, "voice": "low"} | fields
    words = [{"type": "input.text", "text": word} for word in re.findall(r"\S+\s*", text)]
    url = f"ws://{server.address}/v1/audio/speech/stream"
    try:
        with connect(url, additional_headers=AUTH, max_size=None, close_timeout=0.1, open_timeout=60) as line:
            for message in (config, *words, {"type": "input.done"}):
                line.send(json.dumps(message))
            while True:
                if isinstance(frame := line.recv(120), bytes):
                    yield frame
                elif (message := json.loads(frame))["type"] == "session.done":
                    return
                elif message["type"] == "error":
                    raise Cut(message)
    except ConnectionClosed as error:
        raise Cut(error) from None


def _triton(chunks):
    try:
        with closing(chunks):
            for chunk in chunks:
                yield to_int16(chunk.samples).tobytes()
    except SynthesisError as error:
        raise Cut(error) from None


def grpc_stream(server, text, voice="low", seed=0, **options):
    return _triton(GrpcClient(server.triton.of("grpc"), wait=False).stream(text, voice=voice, seed=seed, **options))


def _unary(client, text, voice="low", seed=0, **options):
    return _triton(client.synthesize(text, voice=voice, seed=seed, **options) for _ in range(1))


def grpc_unary(server, text, **options):
    return _unary(GrpcClient(server.triton.of("grpc"), wait=False), text, **options)


def http_unary(server, text, **options):
    return _unary(HttpClient(server.triton.of("http"), wait=False), text, **options)


STREAMING = [raw, http_1_0, events, websocket, grpc_stream]
UNARY = [grpc_unary, http_unary]


def samples(chunks):
    return np.frombuffer(b"".join(chunks), "<i2") / 32767


def assert_is(chunks, expected):
    """The seeded model's samples are about 0.02 in size, and 16 bits round them by 1.5e-5."""
    np.testing.assert_allclose(samples(chunks), expected.samples, atol=1e-3, rtol=0)


def assert_survives_a_pause(server, oracle, pid, seconds):
    """Stops a process under an open stream, and sends two more requests meanwhile. All three have to end well."""
    restarts = server.metrics()["speechrt_restarts_total"]
    stream = raw(server, STEADY * 2)
    first = next(stream)
    with ThreadPoolExecutor(3) as threads:
        os.kill(pid, signal.SIGSTOP)
        try:
            ends = threads.map(list, [stream, raw(server, "Hi."), grpc_unary(server, "Hi.")])
            time.sleep(seconds)
        finally:
            os.kill(pid, signal.SIGCONT)
        rest, streamed, whole = ends
    assert_is([first, *rest], Speech.join(oracle.stream(STEADY * 2, voice="low", seed=0)))
    assert_is(streamed, Speech.join(oracle.stream("Hi.", voice="low", seed=0)))
    assert_is(whole, oracle.synthesize("Hi.", voice="low", seed=0))
    assert server.is_ready() and server.metrics()["speechrt_restarts_total"] == restarts
