"""Runs the phases of `make test-gpu`. Each part has a process and a time limit, and a failure skips nothing."""

import argparse
import contextlib
import logging
import multiprocessing
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pytest
import torch._dynamo  # noqa: F401 (PyTorch imports it at first use, which each part would wait seconds for)

from tests import pretend_cuda
from tests.gpu.phases.parts import phases
from tests.gpu.phases.results import Results
from tests.gpu.small_limits import use_small_limits

#: A phase ends within this time, so that it fits a command that may take eight minutes.
PHASE_SECONDS = 460
#: However long the parts before it take, each part gets at least this.
LEAST_PART_SECONDS = 45


def run_phase(name, parts, folder, is_pretend, seconds=PHASE_SECONDS, least_seconds=LEAST_PART_SECONDS):
    """Gives the names of the parts that failed. This process never starts CUDA, so that it can fork them."""
    results, log, deadline = Results(folder / f"{name}.json"), folder / f"{name}.log", time.monotonic() + seconds
    results.clear()
    log.write_bytes(b"")
    failed = []
    for index, (part, function) in enumerate(parts.items()):
        started = time.monotonic()
        limit = max(least_seconds, deadline - started - least_seconds * (len(parts) - index - 1))
        results.write(part, status="running")
        arguments = function, lambda part=part, **figures: results.write(part, **figures), log, is_pretend
        process = multiprocessing.get_context("fork").Process(target=_run_part, args=arguments)
        process.start()
        try:
            process.join(limit)
        finally:
            status = "timed out" if process.exitcode is None else "failed" if process.exitcode else "passed"
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.join()
        results.write(part, status=status, seconds=round(time.monotonic() - started, 1))
        print(f"{name}, {part}: {results.summary(part)}", flush=True)
        failed += [f"{name}, {part}"] * (status != "passed")
    return failed


def _run_part(function, report, log, is_pretend):
    os.setsid()  # a time limit then ends the processes that it starts too
    with log.open("ab") as file:
        for descriptor in (1, 2):
            os.dup2(file.fileno(), descriptor)
    logging.basicConfig(level=logging.INFO, force=True)
    with contextlib.ExitStack() as context:
        if is_pretend:
            context.enter_context(pretend_cuda.installed())
            use_small_limits(patch := context.enter_context(pytest.MonkeyPatch.context()))
            patch.setenv("SPEECHRT_HOME", context.enter_context(tempfile.TemporaryDirectory()))
        function(report)


def main():
    parser = argparse.ArgumentParser(prog="make test-gpu", description=__doc__)
    parser.add_argument("--phase", default="", help="one phase (default: all, in order)")
    parser.add_argument("--out", default="", help="the folder for the results (default: a new one)")
    parser.add_argument("--model", default="", help="for the doctor phase")
    parser.add_argument("--pretend", action="store_true", help="use the pretend device and tiny models")
    args = parser.parse_args()
    names = list(phases(Path(), args.model, args.pretend))
    if args.phase and args.phase not in names:
        parser.error(f"there is no phase {args.phase!r}; use {', '.join(names)}")
    has_gpu = [sys.executable, "-c", "import sys, torch; sys.exit(not torch.cuda.is_available())"]
    if not args.pretend and subprocess.run(has_gpu).returncode:
        parser.error("PyTorch sees no GPU; add ARGS=--pretend to try the phases on the pretend device")

    folder = Path(args.out or tempfile.mkdtemp(prefix="speechrt-gpu-")).resolve()
    folder.mkdir(parents=True, exist_ok=True)
    print(f"results go to {folder}" + "; the pretend device's times mean nothing" * args.pretend, flush=True)
    chosen = {
        name: parts for name, parts in phases(folder, args.model, args.pretend).items() if args.phase in ("", name)
    }
    failed = [part for name, parts in chosen.items() for part in run_phase(name, parts, folder, args.pretend)]
    return f"failed: {'; '.join(failed)}. The logs are in {folder}" if failed else 0


if __name__ == "__main__":
    sys.exit(main())
