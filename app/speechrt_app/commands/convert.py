"""Convert a checkpoint to safetensors and a JSON config, and export its LLM for other servers."""

from __future__ import annotations

import argparse

from speechrt.formats.model_folder import ModelFolder
from speechrt_app.commands.model_flags import add_model_flags, add_out_flag
from speechrt_app.loading import converted
from speechrt_convert.exporting import EXPORTS, export
from speechrt_convert.sources import fine_tune_of, resolve
from speechrt_convert.spec import family_converter


def add_flags(parser: argparse.ArgumentParser) -> None:
    add_model_flags(parser)
    add_out_flag(parser)
    parser.add_argument(
        "--export", nargs="*", choices=EXPORTS, help="default: both, unless the model is a built folder; no value: none"
    )


def run(args: argparse.Namespace) -> None:
    # A built folder that is used in place may be read-only, so it gets no exports by default.
    is_in_place = args.out is None and resolve(args.model).kind == "converted"

    def write_exports(model: ModelFolder) -> None:
        default = [] if is_in_place else list(family_converter(model.family).exports)
        for name in default if args.export is None else args.export:
            export(model, name)

    model = converted(args.model, rl=args.rl, fine_tune=fine_tune_of(args), out=args.out, extras=write_exports)
    write_exports(model)
