"""Build if needed, then write a model repository that your own Triton loads."""

from __future__ import annotations

import argparse
import logging
import re
from pathlib import Path

from speechrt.errors import InputError
from speechrt_app.commands.model_flags import add_run_flags
from speechrt_app.commands.server_flags import ServerFlags, add_server_flags
from speechrt_app.serving.stored_repository import StoredRepository, copy_model
from speechrt_triton.repository import Layout, check_name
from speechrt_triton.settings import MODEL_LIMITS, write_repository

log = logging.getLogger(__name__)

#: Triton 2.51 starts each Python model through a shell, and does not quote its path. Its Python assumes ASCII.
_PLAIN_PATH = re.compile(r"[\w/.,:+=@%-]+", re.ASCII)


def add_flags(parser: argparse.ArgumentParser) -> None:
    add_run_flags(parser)
    parser.add_argument("-o", "--out", type=Path, required=True, metavar="DIR", help="the repository's folder")
    parser.add_argument("--name", help="what the names of its models start with (default: the family's)")
    parser.add_argument(
        "--voices", type=Path, metavar="DIR", help="the saved voices, where Triton runs (default: its user's)"
    )
    add_server_flags(parser, only_limits=MODEL_LIMITS)


def run(args: argparse.Namespace) -> None:
    # Everything that can be refused is refused before a build that may take minutes.
    if args.name is not None:
        check_name(args.name)
    voices = args.voices and args.voices.absolute()
    if voices and not str(voices).isprintable():
        raise InputError(f"--voices is {str(voices)!r}; use a path of printable UTF-8")
    flags, repository = ServerFlags(args), StoredRepository(args.out)

    deployment, limits = flags.deploy()
    family = deployment.model.family
    layout = Layout(family, args.name or family, args.offline, args.one_process)
    with repository.replacing(layout) as folder:
        model_folder = write_repository(folder, layout, deployment, limits, voices=voices, log_text=args.log_text)
        copy_model(deployment, model_folder)

    path = str(args.out.absolute())
    print(f"wrote {', '.join(layout.models)} to {args.out}")
    if _PLAIN_PATH.fullmatch(path):
        print(f"start Triton with: tritonserver --model-repository {path}")
    else:
        log.warning("Triton cannot load %r; move it to a path of ASCII letters, digits, dots, _ and -", path)
    print(f"under explicit model control, load {', '.join([layout.ensemble, *layout.fronts])}")
