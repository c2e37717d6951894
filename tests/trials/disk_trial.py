"""A script that test_disk.py runs in a new mount namespace, on a folder that is a small file system.

Each command is stopped at several points, by a full disk and by SIGKILL, while it replaces an earlier result.
"""

import json
import os
import shutil
import signal
import sys
from itertools import count
from pathlib import Path

import torch

from speechrt import Speech
from speechrt.deployment import Deployment
from speechrt.formats.model_folder import ModelFolder
from speechrt.voices.store import VoiceStore
from speechrt_app import cli
from speechrt_convert.cosyvoice.seeded import write_checkpoint
from tests.helpers.audio import tone
from tests.support import FULL, QUICK

DISK, SOURCES = map(Path, sys.argv[1:])


def speechrt(*args, kill_at=None):
    """Returns a command's exit code and standard error. It is killed just before rename or removal number `kill_at`."""
    if pid := os.fork():
        return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]), (SOURCES / "errors").read_text()
    changes = count()

    def hook(event, details):
        if event in ("os.rename", "os.remove") and str(details[0]).startswith(str(DISK)) and next(changes) == kill_at:
            os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(hook)
    os.dup2(os.open(SOURCES / "errors", os.O_WRONLY | os.O_CREAT | os.O_TRUNC), 2)
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    try:
        os._exit(cli.main(list(map(str, args))))
    except BaseException:
        sys.excepthook(*sys.exc_info())
        os._exit(99)


def trial(name, first, second, state, rooms, stride):
    """Interrupts `second` while it replaces the result of `first`.

    `state` raises if a file is damaged, and otherwise returns a list. Each item has to match one of the two results.
    """
    work, saved = DISK / "work", SOURCES / f"saved {name}"
    shutil.rmtree(work, ignore_errors=True)
    work.mkdir()
    assert (result := speechrt(*first))[0] == 0, result
    old = state()
    shutil.copytree(work, saved)
    assert (result := speechrt(*second))[0] == 0, result
    assert (new := state()) != old

    def interrupted(room=None, kill_at=None):
        shutil.rmtree(work)
        shutil.copytree(saved, work)
        with (DISK / "filler").open("wb") as filler:
            if room is not None:
                os.posix_fallocate(filler.fileno(), 0, shutil.disk_usage(DISK).free - room)
        code, errors = speechrt(*second, kill_at=kill_at)
        (DISK / "filler").unlink()
        if code:
            assert (code == -signal.SIGKILL) if room is None else (code in (1, 2) and "Traceback" not in errors), errors
            assert all(part in pair for part, *pair in zip(state(), old, new, strict=True)), (room, kill_at)
            for scratch in work.glob(".*.part"):
                os.utime(scratch, (0, 0))
            assert (result := speechrt(*second))[0] == 0, result
        assert state() == new and not list(work.rglob("*.part*")), (room, kill_at)
        return bool(code)

    assert all(map(interrupted, rooms if FULL else rooms[:1]))
    kills = next(done for done, at in enumerate(count(1 - FULL, 1 if FULL else stride)) if not interrupted(None, at))
    assert kills
    print(f"{name}: whole after {len(rooms) if FULL else 1} full disks and {kills} kills", flush=True)


def main():
    torch.set_num_threads(1)
    work = DISK / "work"
    os.environ |= {"SPEECHRT_VOICES": str(work), "SPEECHRT_HOME": str(SOURCES / "home")}
    for number in (1, 2):
        Speech(tone(100 * number, 3), 24_000).save(SOURCES / f"{number}.wav")
        (SOURCES / f"checkpoint {number}").mkdir()
        write_checkpoint(SOURCES / f"checkpoint {number}", QUICK)
    weights = torch.load(file := SOURCES / "checkpoint 2" / "flow.pt")
    torch.save(weights | {"input_embedding.weight": -weights["input_embedding.weight"]}, file)

    add = [("voices", "add", "me", SOURCES / f"{number}.wav", "--replace") for number in (1, 2)]
    trial("voice", *add, lambda: [VoiceStore().clip("me")], [0, 65_536], 1)

    def model():
        folder = ModelFolder.open(work)
        return [(folder.weights_hash, [hash((work / name).read_bytes()) for name in sorted(folder.files)])]

    convert = [("convert", "--model", SOURCES / f"checkpoint {n}", "--out", work, "--export") for n in (1, 2)]
    trial("conversion", *convert, model, [0, 500_000, 2_000_000], 4)

    def engines():
        found = [(work / name).exists() and Deployment.open(work / name) for name in ("torch-fp32", "onnx-fp32")]
        return [deployment and deployment.manifest.verified for deployment in found]

    build = ("build", "--model", SOURCES / "checkpoint 1", "--precision", "fp32", "--out", work, "--backend")
    if FULL:
        trial("build", (*build, "torch"), (*build, "onnx"), engines, [0, 100_000, 500_000], 100)
    else:
        trial("build", convert[0], (*build, "torch"), engines, [0, 0], 100)

    (rows := SOURCES / "rows.jsonl").write_text("\n".join(json.dumps({"text": text}) for text in ("Hi.", "No.")))
    batch = ("batch", rows, "--model", SOURCES / "checkpoint 1", "--backend", "torch", "--steps", 1, "--out", work)
    batch += ("--no-normalize", "--concurrency", 1, "--seed")
    trial(
        "batch", (*batch, 1), (*batch, 2), lambda: [(work / f"{n}.wav").read_bytes() for n in (1, 2)], [0, 65_536], 100
    )


main()
