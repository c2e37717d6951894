"""Runs the gateway on a thread, beside the Triton that it calls."""

from __future__ import annotations

import socket
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

import uvicorn

from speechrt.errors import SynthesisError
from speechrt.model_folder import ModelFolder
from speechrt_app.gateway.app import create_app
from speechrt_app.gateway.service import Service


@contextmanager
def gateway(
    listener: socket.socket, model: ModelFolder, name: str, triton_url: str, triton_model: str
) -> Iterator[None]:
    """It answers inside the `with` block, and cuts what is in progress at its end."""
    app = create_app(Service(model, name), triton_url, triton_model)
    config = uvicorn.Config(
        app, log_config=None, access_log=False, timeout_graceful_shutdown=1, ws_per_message_deflate=False
    )
    server = uvicorn.Server(config)
    # Connections inherit this. Without it the first audio waits 40 ms for the headers to be acknowledged.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    thread = threading.Thread(target=server.run, args=[[listener]], name="speechrt-gateway", daemon=True)
    thread.start()
    try:
        while not server.started:
            if not thread.is_alive():
                raise SynthesisError("the gateway did not start; see the output above")
            time.sleep(0.02)
        yield
    finally:
        server.should_exit = True
        thread.join()
