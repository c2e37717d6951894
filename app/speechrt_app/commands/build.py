"""Convert, build and verify engines, skipping what is current."""

from __future__ import annotations

import argparse
from functools import partial

from speechrt_app.commands.model_flags import add_backend_flags, add_draft_flag, add_model_flags, add_out_flag
from speechrt_app.loading import converted
from speechrt_convert.drafting import converted_draft
from speechrt_convert.sources import fine_tune_of


def add_flags(parser: argparse.ArgumentParser) -> None:
    add_model_flags(parser)
    add_out_flag(parser)
    add_backend_flags(parser)
    add_draft_flag(parser)
    parser.add_argument("--target", metavar="SM", help="build a TensorRT-RTX plan for another GPU, such as sm89")


def run(args: argparse.Namespace) -> None:
    from speechrt_build.builder import build
    from speechrt_build.choice import choose
    from speechrt_build.recipe import choose_recipes

    recipes = choose_recipes(args.backend, args.precision, args.target)
    is_auto = args.backend == "auto" and args.target is None
    recipes = recipes if is_auto else recipes[:1]
    convert_draft = None if args.draft is None else partial(converted_draft, args.draft)
    model = converted(
        args.model, rl=args.rl, fine_tune=fine_tune_of(args), out=args.out, recipes=recipes, extras=convert_draft
    )
    if convert_draft:
        print(f"draft: {convert_draft(model)}")
    if not is_auto:
        print(f"engines: {build(model, recipes[0])}")
        return
    choice = choose(model, recipes, retry=True)
    if choice.seconds:
        print(choice.text())
    for candidate in choice.candidates:
        print(f"engines: {candidate.engines}")
