"""Build if needed, then run Triton and the gateway until interrupted."""

from __future__ import annotations

import argparse
import contextlib
import logging
import socket
from pathlib import Path

from speechrt.errors import InputError
from speechrt_app.commands.model_flags import add_run_flags, deployment_from
from speechrt_app.triton.addresses import PROTOCOLS, Addresses, listen
from speechrt_app.triton.server import TritonServer
from speechrt_client.contract import STREAM_SUFFIX

log = logging.getLogger(__name__)

GATEWAY_PORT = 8080


def add_flags(parser: argparse.ArgumentParser) -> None:
    add_run_flags(parser)
    parser.add_argument("--host", default=Addresses.host, help="default: %(default)s. There is no authentication")
    parser.add_argument("--port", type=int, help=f"of the OpenAI API and the web page (default: {GATEWAY_PORT})")
    for name in PROTOCOLS:
        parser.add_argument(f"--{name}-port", type=int, default=getattr(Addresses, name), help="default: %(default)s")
    parser.add_argument("--offline", action="store_true", help="make the model's plain name the unary one")
    parser.add_argument("--one-process", action="store_true", help="run every stage in one model, not an ensemble")


def run(args: argparse.Namespace) -> None:
    from speechrt_app.gateway.server import gateway

    addresses = Addresses(args.host, args.http_port, args.grpc_port, args.metrics_port)
    addresses.check_free()  # before a build that may take minutes
    with _gateway_listener(addresses, args.port) as listener:
        deployment, port = deployment_from(args), listener.getsockname()[1]
        model, name = deployment.model, Path(args.model).name if Path(args.model).exists() else args.model
        streaming = model.family + STREAM_SUFFIX * args.offline
        with (
            contextlib.suppress(KeyboardInterrupt),
            TritonServer(deployment, addresses, args.offline, args.one_process) as server,
            gateway(listener, model, name or model.family, addresses.of("grpc"), streaming),
        ):
            print(
                f"{model.family} is ready: gRPC on {addresses.of('grpc')}, HTTP on {addresses.of('http')}, "
                f"metrics on {addresses.of('metrics')}\nthe OpenAI API and the web page are at http://{args.host}:{port}",
                flush=True,
            )
            server.wait()


def _gateway_listener(addresses: Addresses, port: int | None) -> socket.socket:
    """A port that nobody asked for does not keep Triton from starting."""
    wanted = GATEWAY_PORT if port is None else port
    try:
        if wanted in (getattr(addresses, protocol) for protocol in PROTOCOLS):
            raise InputError(f"port {wanted} is one of Triton's; pass another --port")
        return listen(addresses.host, wanted, "--port")
    except InputError:
        if port is not None:
            raise
        log.warning("port %d is in use, so the gateway takes a free one; choose it with --port", wanted)
        return socket.create_server((addresses.host, 0))
