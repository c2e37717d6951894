"""Show what is installed, which path `auto` takes, and what to install for a faster one."""

from __future__ import annotations

import argparse

from speechrt.errors import InputError, SynthesisError
from speechrt_app.loading import converted
from speechrt_convert.sources import resolve

_MODEL = "random:cosyvoice3"


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--check", action="store_true", help="also build, verify and stream on every path; takes long")
    parser.add_argument("--model", help=f"for --check (default: {_MODEL}, which needs no download)")


def run(args: argparse.Namespace) -> None:
    from speechrt_app.checkup import check_every_path, time_auto
    from speechrt_app.doctor import diagnose

    if not args.check:
        if args.model is not None:
            raise InputError("--model is for --check; add that, or leave it out")
        print(diagnose())
        return
    model = _MODEL if args.model is None else args.model
    report, failed = check_every_path(converted(model), resolve(model))
    print(diagnose(time_auto(resolve(model))), f"Model: {model}", report, sep="\n\n")
    if failed:
        raise SynthesisError(f"{', '.join(failed)} failed; the report above has the reason")
