"""Show what is installed, which path `auto` takes, and what to install for a faster one."""

from __future__ import annotations

import argparse

from speechrt.errors import InputError, SynthesisError
from speechrt_app.commands.model_flags import add_fine_tune_flags
from speechrt_app.loading import converted
from speechrt_convert.sources import fine_tune_of, resolve

_MODEL = "random:cosyvoice3"


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--check", action="store_true", help="also build, verify and stream on every path; takes long")
    parser.add_argument("--model", help=f"for --check (default: {_MODEL}, which needs no download)")
    add_fine_tune_flags(parser)


def run(args: argparse.Namespace) -> None:
    from speechrt_app.checkup import check_every_path, time_auto
    from speechrt_app.doctor import diagnose

    fine_tune = fine_tune_of(args)
    if not args.check:
        if args.model is not None or fine_tune:
            raise InputError(f"--{next(iter(fine_tune), 'model')} is for --check; add that, or leave it out")
        print(diagnose())
        return
    model = _MODEL if args.model is None else args.model
    source = resolve(model, fine_tune=fine_tune)
    report, failed = check_every_path(converted(model, fine_tune=fine_tune), source)
    print(diagnose(time_auto(source)), f"Model: {model}", report, sep="\n\n")
    if failed:
        raise SynthesisError(f"{', '.join(failed)} failed; the report above has the reason")
