"""Convert a checkpoint to safetensors and a JSON config, and export its LLM for other servers."""

from __future__ import annotations

import argparse

from speechrt.deployment import family_has
from speechrt_app.commands.model_flags import add_model_flags, add_out_flag
from speechrt_app.loading import converted
from speechrt_convert.exporting import EXPORTS, export
from speechrt_convert.sources import resolve


def add_flags(parser: argparse.ArgumentParser) -> None:
    add_model_flags(parser)
    add_out_flag(parser)
    parser.add_argument(
        "--export", nargs="*", choices=EXPORTS, help="default: both, unless the model is a built folder; no value: none"
    )


def run(args: argparse.Namespace) -> None:
    model = converted(args.model, args.rl, args.out)
    # A built folder that is only named may be read-only.
    is_named = args.out is None and resolve(args.model).kind == "converted"
    default = EXPORTS if family_has("speechrt_convert", model.family, "exports") and not is_named else ()
    for name in default if args.export is None else args.export:
        export(model, name)
