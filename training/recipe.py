"""Trains `mini` from nothing: python -m training."""

from __future__ import annotations

import argparse
import logging
import os
from collections.abc import Callable
from functools import partial
from multiprocessing import get_context
from pathlib import Path

import torch

from speechrt.formats.files import replacing
from speechrt_convert.sources import SHIPPED
from training import pack
from training.data import corpus, features, holdout
from training.loop import Run, log_progress
from training.networks import encoders, flow, llm, vocoder

#: Each network's trainer and steps, the slowest first.
STAGES = {
    "vocoder": (vocoder.train, 7000),
    "flow": (flow.train, 4400),
    "llm": (llm.train, 2600),
    "encoders": (encoders.train, 1600),
}


def train(work: Path, stage: str, seed: int, scale: float) -> None:
    trainer, steps = STAGES[stage]
    torch.manual_seed(seed)
    weights = trainer(Run(work, stage, seed, max(1, round(steps * scale))))
    with replacing(pack.weights_file(work, stage)) as scratch:
        torch.save(weights, scratch)


def _once(marker: Path, job: Callable[[], None]) -> None:
    """Runs `job` unless its marker file shows that an earlier run finished it."""
    if not marker.exists():
        try:
            job()
        except Exception:
            # The pool reports only its first failure, and only once every other job has ended.
            logging.getLogger("training").exception("%s failed", marker.stem)
            raise
        marker.touch()


def _set_up_worker() -> None:
    """Gives a worker process one thread, so that the result does not depend on how many jobs run."""
    log_progress()
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m training", description=__doc__)
    parser.add_argument("--work", type=Path, default=Path("engines/mini-training"), help="default: %(default)s")
    parser.add_argument("--out", type=Path, default=SHIPPED["mini"], help="default: the package's own copy")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--scale", type=float, default=1.0, help="of every network's number of steps")
    parser.add_argument("--jobs", type=int, default=2, help="processes at once, each on one core (default: 2)")
    args = parser.parse_args()
    work, seed = args.work, args.seed
    work.mkdir(parents=True, exist_ok=True)
    settings = f"--seed {seed} --scale {args.scale}"
    file = work / "settings.txt"
    if file.exists() and file.read_text() != settings:
        parser.error(f"{work} holds a run with {file.read_text()}; give --work another folder")
    file.write_text(settings)

    rounds: list[dict[str, Callable[[], None]]] = [
        {name: partial(corpus.record, work, name, seed) for name in corpus.VOICES},
        {"features": partial(features.prepare, work), "holdout": partial(holdout.write, work, seed)},
        {stage: partial(train, work, stage, seed, args.scale) for stage in STAGES},
        {"weights": partial(pack.write_weights, work), "presets": partial(pack.write_presets, work, seed)},
    ]
    # glibc would hand every large tensor's pages back to the kernel, and fault them in again at the next step.
    os.environ.update(MALLOC_MMAP_MAX_="0", MALLOC_TRIM_THRESHOLD_=str(2**32), OMP_NUM_THREADS="1")
    with get_context("spawn").Pool(args.jobs, _set_up_worker, maxtasksperchild=1) as pool:
        for jobs in rounds:
            print("running:", ", ".join(jobs), flush=True)
            pool.starmap(_once, [(work / f"{name}.done", job) for name, job in jobs.items()], chunksize=1)
    pack.install(work, args.out)
    print(f"wrote {args.out}; the test list is {work / holdout.FOLDER / 'meta.lst'}")
