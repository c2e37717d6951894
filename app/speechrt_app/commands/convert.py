"""Convert a checkpoint to safetensors and a JSON config."""

from __future__ import annotations

import argparse

from speechrt_app.commands.model_flags import add_model_flags, add_out_flag
from speechrt_app.loading import converted


def add_flags(parser: argparse.ArgumentParser) -> None:
    add_model_flags(parser)
    add_out_flag(parser)


def run(args: argparse.Namespace) -> None:
    converted(args.model, args.rl, args.out)
