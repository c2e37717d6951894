"""The flags that `serve` and `repository` share, which shape Triton's models."""

from __future__ import annotations

import argparse
from collections.abc import Container
from dataclasses import fields, replace

from speechrt.deployment import Deployment
from speechrt.errors import InputError
from speechrt.text.cleaning.lexicon import Entries
from speechrt.text.cleaning.lexicon_file import read_lexicon
from speechrt_app.commands.model_flags import deployment_from
from speechrt_client.command_line import add_lexicon_flag
from speechrt_triton.limits import Limits, least_value


def add_server_flags(parser: argparse.ArgumentParser, only_limits: Container[str] | None = None) -> None:
    parser.add_argument("--offline", action="store_true", help="make the model's plain name the unary one")
    parser.add_argument("--one-process", action="store_true", help="run every stage in one model, not an ensemble")
    add_lexicon_flag(parser)
    parser.add_argument("--log-text", action="store_true", help="let the log quote users' text")
    limits = parser.add_argument_group("limits", "docs/production.md explains each")
    for field in fields(Limits):
        if only_limits is None or field.name in only_limits:
            gpu, cpu = (getattr(Limits.default(on_gpu), field.name) for on_gpu in (True, False))
            default = f"default: {gpu}" if cpu == gpu else f"default: {gpu}, or {cpu} on a CPU"
            kind = int if field.type == "int" else float
            limits.add_argument(_flag(field.name), type=kind, metavar="N", help=default)


class ServerFlags:
    """The shared flags of one command. They are checked at once, and the model is loaded later."""

    def __init__(self, args: argparse.Namespace) -> None:
        self._args = args
        names = [field.name for field in fields(Limits)]
        self._limits = {name: value for name in names if (value := getattr(args, name, None)) is not None}
        for name, value in self._limits.items():
            if not least_value(name) <= value <= 10**9:
                raise InputError(f"{_flag(name)} is {value}; use {least_value(name)} to a billion")
        self._lexicon: Entries = read_lexicon(args.lexicon) if args.lexicon else ()

    def deploy(self) -> tuple[Deployment, Limits]:
        """Builds what is missing. The limits' defaults depend on the device that the engines are for."""
        deployment = deployment_from(self._args)
        deployment = replace(deployment, options=replace(deployment.options, lexicon=self._lexicon))
        return deployment, replace(Limits.default(bool(deployment.manifest.gpu)), **self._limits)


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")
