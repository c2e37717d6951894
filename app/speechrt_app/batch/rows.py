"""Reads a batch's rows from JSON Lines, CSV or a folder of text files. A bad row does not affect the others."""

from __future__ import annotations

import csv
import io
import logging
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from speechrt.errors import InputError
from speechrt.formats.files import read_text
from speechrt_app.lists import JSON_SUFFIXES, KEYS, Item, item_from, json_fields, numbered_lines, warn_of_ignored

log = logging.getLogger(__name__)

_KEYS = (*KEYS, "speed", "seed")
_TEXT_SUFFIXES = (".txt", ".md")


@dataclass(frozen=True)
class Job:
    """What one row asks for. A speed or seed of None leaves the batch's default."""

    item: Item
    speed: float | None = None
    seed: int | None = None


@dataclass(frozen=True)
class Row:
    """One row of the input, which has not been checked yet."""

    #: Where the row is, such as "line 3" or a file's name.
    place: str
    #: Returns the job, or raises `InputError` for a bad row. A chapter's file is not read until this is called.
    read: Callable[[], Job]


def read_rows(path: Path) -> list[Row]:
    if path.is_dir():
        rows = list(_chapters(path))
    elif path.suffix.lower() in (".csv", ".tsv"):
        rows = list(_table(path))
    elif path.suffix.lower() in JSON_SUFFIXES or not path.exists():
        rows = list(_lines(path))
    else:
        raise InputError(f"cannot tell what {path} is; give a .jsonl or .csv file, or a folder of .txt and .md files")
    if not rows:
        raise InputError(f"{path} holds nothing to say; give it rows, or .txt or .md files")
    return rows


def _chapters(folder: Path) -> Iterator[Row]:
    def read(file: Path) -> Job:
        fields: dict[str, object] = {"id": str(file.with_suffix("")), "text": read_text(folder / file)}
        return Job(item_from(fields, "", folder))

    def in_reading_order(file: Path) -> str:
        return re.sub(r"\d+", lambda number: number[0].zfill(12), str(file).casefold())

    files = [file.relative_to(folder) for file in folder.rglob("*") if file.is_file()]
    files = [file for file in files if not any(part.startswith((".", "~$")) for part in file.parts)]
    if others := sorted({file.suffix.lower() for file in files} & {".doc", ".docx", ".epub", ".odt", ".pdf", ".rtf"}):
        log.warning("ignoring the %s files in %s; save them as text", ", ".join(others), folder)
    for file in sorted(files, key=in_reading_order):
        if file.suffix.lower() in _TEXT_SUFFIXES:
            yield Row(str(file), partial(read, file))


def _lines(path: Path) -> Iterator[Row]:
    ignored: set[str] = set()
    lines = numbered_lines(path)
    if lines and lines[0][1].startswith("["):
        raise InputError(f"{path} is one JSON list; write one object on each line")
    for count, (number, line) in enumerate(lines, 1):
        try:
            fields = json_fields(line)
            ignored |= fields.keys() - set(_KEYS)
            yield Row(f"line {number}", partial(_job, fields, count, path.parent))
        except InputError as error:
            yield Row(f"line {number}", partial(_refuse, str(error)))
    warn_of_ignored(ignored, path, _KEYS)


def _table(path: Path) -> Iterator[Row]:
    lines = io.StringIO(read_text(path)).readlines()
    header, delimiter, names = _header(lines, path)
    warn_of_ignored({name for name in names if name and name not in _KEYS}, path, _KEYS)
    width = max(place for place, name in enumerate(names, 1) if name)
    csv.field_size_limit(2**31 - 1)
    reader = csv.reader(lines[header:], delimiter=delimiter, skipinitialspace=True)
    count = 0
    end = header
    for cells in reader:
        start, end = end, header + reader.line_num
        if not "".join(cells).strip() or list(map(_column_name, cells)) == names:
            continue
        count += 1
        if _has_open_quote(lines[start:end], delimiter):
            read = partial(_refuse, f'a quote is open until line {end}; put the cell in quotes, with "" for each "')
        elif "".join(cells[width:]).strip():
            read = partial(_refuse, f"there are more cells than columns; put a text with {delimiter!r} in quotes")
        else:
            read = partial(_job, dict(zip(names, cells, strict=False)), count, path.parent)
        yield Row(f"line {start + 1}", read)


def _has_open_quote(lines: list[str], delimiter: str) -> bool:
    """Returns whether a row's lines leave a quote open. A stray quote that closes on its line loses no words."""
    try:
        list(csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True))
    except csv.Error as error:
        return len(lines) > 1 or "end of data" in str(error)
    return False


def _header(lines: list[str], path: Path) -> tuple[int, str, list[str]]:
    """Returns the header's line number, delimiter and column names.

    The header is the first line with a column called "text", since a spreadsheet may have titles above it.
    """
    for number, line in enumerate(lines[:50], 1):
        for delimiter in sorted(",;\t|", key=line.count, reverse=True):
            cells = next(csv.reader([line[:10_000]], delimiter=delimiter, skipinitialspace=True), [])
            names = [_column_name(cell) for cell in cells]
            if "text" in names:
                if twice := [name for name in _KEYS if names.count(name) > 1]:
                    raise InputError(f"{path} has two columns called {twice[0]!r}; rename one")
                return number, delimiter, names
    raise InputError(f'{path} has no column called "text"; start it with a row of names, such as id,text,voice')


def _column_name(cell: str) -> str:
    return re.sub(r"[\s-]+", "_", cell.strip().lower())


def _job(fields: dict[str, object], count: int, folder: Path) -> Job:
    """Returns a row's job. The default id is `count`, its position among the rows, which blank lines do not change."""
    speed, seed = (_number(fields, key) for key in ("speed", "seed"))
    if seed is not None and seed % 1:
        raise InputError(f'"seed" is {seed}; use a whole number')
    return Job(item_from(fields, str(count), folder), speed, None if seed is None else int(seed))


def _number(fields: dict[str, object], key: str) -> float | None:
    """Parses an optional number. A comma is a decimal point, and is refused where it could separate thousands."""
    text = "" if fields.get(key) is None else str(fields[key]).strip()
    if text and not re.fullmatch(r"\d{1,19}|\d*\.\d+(?:[eE][-+]?\d{1,2})?|\d*,(?!\d{3}$)\d+", text):
        raise InputError(f'"{key}" is {text[:40]!r}; use a plain number, such as 1.25')
    return None if not text else int(text) if text.isdecimal() else float(text.replace(",", "."))


def _refuse(reason: str) -> Job:
    raise InputError(reason)
