"""What a model finds out about the Triton that loaded it, where no launcher tells it.

Triton's Python API says nothing of the server, but Triton is the parent of each model's process.
"""

from __future__ import annotations

import argparse
import hashlib
import os
from collections.abc import Sequence
from pathlib import Path

from speechrt.errors import ModelError

_TRUE, _FALSE = ("true", "on", "1"), ("false", "off", "0")


def command_line() -> list[str]:
    return os.fsdecode(Path(f"/proc/{os.getppid()}/cmdline").read_bytes()).rstrip("\0").split("\0")


def grpc_address(command: Sequence[str]) -> str:
    """Returns the address of the gRPC port that Triton's command opens, or raises if the models cannot use it."""
    remedy = "set the parameter grpc_address of the front models to a plain gRPC port of this Triton alone"
    if not Path(command[0]).name.startswith("tritonserver"):
        raise ModelError(f"Triton runs inside {command[0]}, so its gRPC port is unknown; {remedy}")
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--grpc-address", default="0.0.0.0")
    parser.add_argument("--grpc-port", default="8001")
    for flag in ("--allow-grpc", "--grpc-use-ssl", "--grpc-use-ssl-mutual", "--reuse-grpc-port"):
        parser.add_argument(flag, type=str.lower)
    flags, _ = parser.parse_known_args(command[1:])
    if flags.allow_grpc in _FALSE:
        raise ModelError("the front models call the ensemble through Triton's gRPC port; leave out --allow-grpc")
    if flags.grpc_use_ssl in _TRUE or flags.grpc_use_ssl_mutual in _TRUE:
        raise ModelError(f"Triton's gRPC port needs TLS, which the front models lack; end TLS at a proxy, or {remedy}")
    if flags.reuse_grpc_port in _TRUE:
        raise ModelError("another Triton could get a request's messages on a shared port; leave out --reuse-grpc-port")
    host = {"0.0.0.0": "127.0.0.1", "[::]": "[::1]"}.get(flags.grpc_address, flags.grpc_address)
    return f"{host}:{flags.grpc_port}"


def status_table_path(files: Path) -> Path:
    """Returns a path that is the same for all models with these files in this Triton, and differs for any other."""
    triton = Path(f"/proc/{os.getppid()}")
    started_at = (triton / "stat").read_bytes().rpartition(b")")[2].split()[19]
    # Containers may share /dev/shm, and each has its own process ids.
    identity = triton.name, started_at, Path("/proc/self/ns/pid").stat().st_ino, os.fsencode(files)
    return Path("/dev/shm") / f"speechrt_{hashlib.sha256(repr(identity).encode()).hexdigest()[:32]}_status_table"
