"""The folder that a report is written to. docs/evaluation.md describes it."""

from __future__ import annotations

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path

from speechrt.errors import InputError
from speechrt.formats.records import read_record, write_record
from speechrt_app.evaluation import page
from speechrt_app.evaluation.summary import SetupResult

FORMAT, FORMAT_VERSION = "speechrt-eval", 1
JSON_FILE, PAGE_FILE, AUDIO_FOLDER = "report.json", "report.html", "audio"
#: A report's entries, in the order in which they are put in place.
_ENTRIES = (JSON_FILE, PAGE_FILE, AUDIO_FOLDER)


@contextmanager
def replacing_report(out: Path, inputs: list[Path]) -> Iterator[Path]:
    """Yields an empty folder. If the block succeeds, what is in it takes the place of an earlier report in `out`."""
    is_report = read_record(out / JSON_FILE, FORMAT, FORMAT_VERSION, dict) is not None
    for entry in (out / name for name in _ENTRIES):
        is_read = any(path.resolve().is_relative_to(entry.resolve()) for path in inputs)
        if entry.exists() and (is_read or not is_report):
            reason = "this command reads it" if is_read else "it is not from an earlier report"
            raise InputError(f"the report would replace {entry}, but {reason}; give -o another folder")
    is_new = not out.exists()
    try:
        out.mkdir(parents=True, exist_ok=True)
        scratch = Path(tempfile.mkdtemp(prefix=".partial-", dir=out))
    except OSError as error:
        raise InputError(f"cannot write to the folder {out} ({error.strerror}); give -o another") from None
    try:
        yield scratch
        for name in _ENTRIES:
            if (out / name).exists():
                (out / name).rename(scratch / f"earlier-{name}")
            (scratch / name).rename(out / name)
    finally:
        shutil.rmtree(scratch)
        if is_new and not any(out.iterdir()):
            out.rmdir()


def write_report(folder: Path, title: str, recognizer: str, outcomes: list[SetupResult]) -> None:
    fields = {"list": title, "recognizer": recognizer, "configurations": [asdict(outcome) for outcome in outcomes]}
    write_record(folder / JSON_FILE, FORMAT, FORMAT_VERSION, fields)
    (folder / PAGE_FILE).write_text(page.render(title, recognizer, outcomes), encoding="utf-8", errors="replace")
