"""Reads a list of utterances, either JSON Lines or seed-tts-eval's `meta.lst`."""

from __future__ import annotations

import json
import logging
import re
from dataclasses import dataclass
from pathlib import Path

from speechrt.errors import InputError
from speechrt.formats.files import file_stem, read_text
from speechrt.request import Request, Voice, clean_text

log = logging.getLogger(__name__)

KEYS = ("id", "text", "voice", "ref_audio", "ref_text", "instruct", "language")
JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
#: The keys of a `meta.lst` line, by its number of columns. A fifth column names a recording, which is not read.
_COLUMNS = {
    2: ("id", "text"),
    3: ("id", "text", "ref_audio"),
    4: ("id", "ref_text", "ref_audio", "text"),
}
_MAX_NAME_BYTES = 240


@dataclass(frozen=True)
class Item:
    """One utterance of a list: its text, and the voice and style in which to say it."""

    id: str
    text: str
    voice: str | None = None
    ref_audio: Path | None = None
    ref_text: str | None = None
    instruct: str | None = None
    language: str | None = None

    @property
    def file_stem(self) -> str:
        return file_stem(self.id)

    def clip(self) -> Voice | None:
        return Voice.from_file(self.ref_audio, self.ref_text) if self.ref_audio else None


def read_list(path: Path, limit: int | None = None) -> list[Item]:
    """Returns the items after checking every line and its clip, so that a long run does not stop at a typing error."""
    lines = numbered_lines(path)
    if not lines:
        raise InputError(f"{path} lists nothing; write one utterance on each line")
    is_json = path.suffix.lower() in JSON_SUFFIXES or lines[0][1].startswith("{")
    items: dict[str, Item] = {}
    ignored: set[str] = set()
    for number, line in lines[:limit]:
        try:
            fields = json_fields(line) if is_json else _column_fields(line)
            item = item_from(fields, str(number), path.parent)
            Request(item.text, item.clip())
            if items.setdefault(item.id, item) is not item:
                raise InputError(f"the id {item.id!r} is used twice; give each line its own")
        except InputError as error:
            raise InputError(f"{path}, line {number}: {error}") from None
        ignored |= fields.keys() - set(KEYS)
    warn_of_ignored(ignored, path, KEYS)
    return list(items.values())


def numbered_lines(path: Path) -> list[tuple[int, str]]:
    """Returns the lines that are not blank. `splitlines` is avoided, since it cuts at characters that texts hold."""
    return [(number, line.strip()) for number, line in enumerate(read_text(path).split("\n"), 1) if line.strip()]


def warn_of_ignored(ignored: set[str], path: Path, keys: tuple[str, ...]) -> None:
    if ignored:
        log.warning("ignoring %s in %s; the keys are %s", ", ".join(map(repr, sorted(ignored))), path, ", ".join(keys))


def json_fields(line: str) -> dict[str, object]:
    remedy = 'write one object on each line, such as {"text": "Hello."}'
    try:
        fields = json.loads(line)
    except (ValueError, RecursionError) as error:
        raise InputError(f"this is not JSON ({getattr(error, 'msg', error)}); {remedy}") from None
    if not isinstance(fields, dict):
        raise InputError(f"this is not a JSON object; {remedy}")
    return fields | ({"id": str(fields["id"])} if type(fields.get("id")) is int else {})


def _column_fields(line: str) -> dict[str, object]:
    values = [value.strip() for value in line.rstrip("| \t").split("|")]
    if len(values) == 5 and re.search(r"\.\w{3,4}$", values[4]):
        values.pop()
    if len(values) not in _COLUMNS:
        raise InputError(
            "expected ID|TEXT, ID|TEXT|CLIP or ID|TRANSCRIPT|CLIP|TEXT; for a text with a | in it, use JSON Lines"
        )
    values[0] = values[0].removesuffix(".wav")
    return dict(zip(_COLUMNS[len(values)], values, strict=True))


def item_from(fields: dict[str, object], default_id: str, folder: Path) -> Item:
    """Checks one line's fields and returns its item. A clip's path is relative to `folder`."""
    values: dict[str, str] = {}
    for key in KEYS:
        value = fields.get(key)
        if not isinstance(value, str | None):
            raise InputError(f'"{key}" is not a string; put it in double quotes')
        if cleaned := clean_text(f'"{key}"', value):
            values[key] = cleaned
    if "text" not in values:
        raise InputError('there is no "text"; give something to say')
    if "voice" in values and "ref_audio" in values:
        raise InputError('there is both a "voice" and a "ref_audio"; keep one of them')
    if "ref_text" in values and "ref_audio" not in values:
        raise InputError('"ref_text" is the transcript of a clip; add "ref_audio"')
    clip = values.pop("ref_audio", None)
    item = Item(values.pop("id", default_id), values.pop("text"), ref_audio=folder / clip if clip else None, **values)
    if len(item.file_stem.encode()) > _MAX_NAME_BYTES:
        raise InputError("the id is too long to name a file; shorten it")
    return item
