"""Measure streamed synthesis with a cached voice, in this process or on a server."""

from __future__ import annotations

import argparse
import json
from contextlib import ExitStack
from dataclasses import fields
from pathlib import Path

from speechrt.errors import InputError
from speechrt.formats.files import replacing
from speechrt_app.bench import Workload, measure
from speechrt_app.bench.figures import describe
from speechrt_app.bench.gateway import measure_gateway
from speechrt_app.bench.remote import measure_server
from speechrt_app.commands.model_flags import add_run_flags, deployment_from
from speechrt_app.synthesizers import client_for
from speechrt_client import command_line


def add_flags(parser: argparse.ArgumentParser) -> None:
    add_run_flags(parser)
    parser.add_argument("--seconds", type=float, default=Workload.seconds, help="of speech per segment (%(default)s)")
    parser.add_argument("--segments", type=int, default=Workload.segments, help="of text per request (%(default)s)")
    parser.add_argument("--prompt-seconds", type=float, default=Workload.prompt_seconds, help="default: %(default)s")
    load = parser.add_mutually_exclusive_group()
    load.add_argument("--concurrency", type=int, default=Workload.concurrency, help="streams at once (%(default)s)")
    load.add_argument("--rate", type=float, help="Poisson arrivals, in requests per second")
    parser.add_argument("--requests", type=int, help="in all (default: the concurrency, or 100 with --rate)")
    where = parser.add_mutually_exclusive_group()
    where.add_argument("--url", metavar="HOST:PORT", help="a server's gRPC port. The model flags are then not used")
    where.add_argument("--baseline", action="store_true", help="eager, one request at a time, with no flow cache")
    where.add_argument("--gateway", metavar="HOST:PORT", help="measure only what a gateway adds to the first audio")
    command_line.add_triton_model_flag(parser)
    parser.add_argument("--metrics-url", metavar="HOST:PORT", help="that server's metrics port, for time per stage")
    parser.add_argument("--json", action="store_true", help="print the figures as JSON")
    parser.add_argument(
        "--plot", type=Path, metavar="FILE.png", help="draw each request's wait, playback and underruns"
    )


def run(args: argparse.Namespace) -> None:
    workload = Workload(**{field.name: getattr(args, field.name) for field in fields(Workload)})
    if args.metrics_url and not args.url:
        raise InputError("--metrics-url is that of the server under test; add --url")
    if args.gateway:
        added = measure_gateway(args.gateway, args.requests or 50)
        text = "\n".join(f"{name:18}{ms:.1f}" for name, ms in added.items())
        print(json.dumps(added, indent=2) if args.json else text)
        return
    triton_model = command_line.triton_model(args)
    with ExitStack() as files:
        plot = args.plot and files.enter_context(replacing(args.plot))  # refuses a bad path before the run
        if args.url:
            client_for(args.url, stream=True)  # refuses an HTTP address
            report = measure_server(args.url, args.metrics_url, workload, triton_model)
        else:
            report = measure(deployment_from(args), workload, baseline=args.baseline)
        print(json.dumps(report, indent=2) if args.json else describe(report))
        if plot:
            from speechrt_app.bench.plot import save_plot

            save_plot(report, plot)
