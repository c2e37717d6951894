"""Measure streamed synthesis in process, with a cached voice."""

from __future__ import annotations

import argparse
import json

from speechrt_app.bench import Workload, describe, measure
from speechrt_app.commands.model_flags import add_run_flags, deployment_from


def add_flags(parser: argparse.ArgumentParser) -> None:
    add_run_flags(parser)
    parser.add_argument("--seconds", type=float, default=Workload.seconds, help="of speech per stream (%(default)s)")
    parser.add_argument("--prompt-seconds", type=float, default=Workload.prompt_seconds, help="default: %(default)s")
    parser.add_argument("--concurrency", type=int, default=Workload.concurrency, help="streams at once (%(default)s)")
    parser.add_argument("--json", action="store_true", help="print the figures as JSON")


def run(args: argparse.Namespace) -> None:
    workload = Workload(args.seconds, args.prompt_seconds, args.concurrency)
    report = measure(deployment_from(args), workload)
    print(json.dumps(report, indent=2) if args.json else describe(report))
