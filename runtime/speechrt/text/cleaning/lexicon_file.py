"""Reads a lexicon from a CSV or JSON file."""

from __future__ import annotations

import csv
import io
import json
from pathlib import Path

from speechrt.errors import InputError
from speechrt.formats.files import read_text
from speechrt.text.cleaning.lexicon import Entries, checked_entries, checked_entry

_COLUMNS = ["written", "spoken"]
_DELIMITERS = ",;\t|"

#: A table is a list of rows, each with the number of its last line and its cells.
_Table = list[tuple[int, list[str]]]


def read_lexicon(path: Path) -> Entries:
    text = read_text(path)
    try:
        is_json = path.suffix.lower() == ".json" or text.lstrip().startswith(("{", "[{", "[\n"))
        entries = checked_entries(json_entries(text) if is_json else _csv_entries(text))
        if not entries:
            raise InputError("it lists nothing; write a written and a spoken form on each line")
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    return entries


def json_entries(text: str) -> list[object]:
    """Returns an object's pairs or a list's items. The pairs are kept as they are written, so a repeated key shows."""
    try:
        is_object = text.lstrip().startswith("{")
        return json.loads(text, object_pairs_hook=list if is_object else dict)
    except (ValueError, RecursionError) as error:
        raise InputError(f'the lexicon is not JSON ({error}); write it as {{"SQL": "sequel"}}') from None


def _csv_entries(text: str) -> list[tuple[str, str]]:
    """Returns the rows below the header. With no header, the table is the two columns in their order."""
    tables = {delimiter: _table(text, delimiter) for delimiter in _DELIMITERS}
    for delimiter, rows in tables.items():
        for index, (_, cells) in enumerate(rows):
            if set(_COLUMNS) <= set(names := _names(cells)):
                return _entries([row for row in rows[index:] if _names(row[1]) != names], names, delimiter)
    delimiter = max(tables, key=lambda delimiter: sum(len(cells) == 2 for _, cells in tables[delimiter]))
    return _entries(tables[delimiter], _COLUMNS, delimiter)


def _table(text: str, delimiter: str) -> _Table:
    """Returns the rows that are not blank, without their empty last cells."""
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    rows = []
    try:
        for cells in reader:
            while cells and not cells[-1].strip():
                cells.pop()
            rows.append((reader.line_num, cells))
    except csv.Error as error:
        raise InputError(f"line {reader.line_num} cannot be read ({error}); close its quotes") from None
    return [row for row in rows if row[1]]


def _names(cells: list[str]) -> list[str]:
    return [cell.strip().lower() for cell in cells]


def _entries(rows: _Table, names: list[str], delimiter: str) -> list[tuple[str, str]]:
    entries = []
    for line, cells in rows:
        row = dict(zip(names, cells, strict=False))
        try:
            if len(cells) > len(names):
                raise InputError(f"there are more cells than columns; put a form with {delimiter!r} in quotes")
            if any("\n" in row.get(name, "").strip() for name in _COLUMNS):
                raise InputError('a form runs over several lines; close its quotes, and write "" for each "')
            entries.append(checked_entry(*(row.get(name, "") for name in _COLUMNS)))
        except InputError as error:
            raise InputError(f"line {line}: {error}") from None
    return entries
