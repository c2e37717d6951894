"""Resolves what `--model` names to the source of a conversion."""

from __future__ import annotations

import hashlib
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from speechrt.errors import ModelError
from speechrt.formats.model_folder import ModelFolder
from speechrt.models.registry import FAMILIES

#: Checkpoint folders that come with the package.
SHIPPED = {"mini": Path(__file__).parent / "cosyvoice" / "mini"}
#: The names of the seeded models, each with its family.
SEEDED = {f"random:{family}{size}": family for family in FAMILIES for size in ("", "-tiny")}

#: A revision is a branch, a tag or a commit. The hub client uses it as a path in its cache, so no part may be "..".
_REVISION = r"(@\w[\w.+-]*(/\w[\w.+-]*)*)?"


@dataclass(frozen=True)
class Source:
    """Where a model comes from: a converted folder, a checkpoint folder, a Hugging Face id or a seeded name."""

    kind: Literal["converted", "checkpoint", "hub", "seeded"]
    #: A Hugging Face id here may end in `@` and a revision.
    location: str
    #: A folder name for the result, unique to this source.
    name: str
    #: True to take the LLM that was tuned with reinforcement learning.
    rl: bool


def is_hub_id(text: str) -> bool:
    """True if the text looks like a Hugging Face id, and is not a mistyped path inside a local folder."""
    match = re.fullmatch(rf"(?P<owner>\w[\w.-]*)/\w[\w.-]*{_REVISION}", text)
    return match is not None and not Path(match["owner"]).is_dir()


def _is_alias(text: str) -> bool:
    return any(re.fullmatch(re.escape(family) + _REVISION, text) for family in FAMILIES)


def resolve(model: str | os.PathLike[str], rl: bool = False) -> Source:
    """Returns the source, without reading weights or downloading. A local folder wins over a name that it shadows."""
    text = os.fspath(model)
    suffix = "-rl" if rl else ""
    path = Path(text).expanduser()
    if text and path.is_dir():
        path = path.resolve()
        name = f"{path.name[:64]}-{_short_hash(path)}{suffix}"
        source = Source("converted" if ModelFolder.is_at(path) else "checkpoint", str(path), name, rl)
    elif text in SHIPPED:
        source = Source("checkpoint", str(SHIPPED[text]), text, rl)
    elif text in SEEDED:
        source = Source("seeded", text, text.replace(":", "-"), rl)
    elif _is_alias(text) or is_hub_id(text):
        source = _hub_source(text, suffix, rl)
    else:
        raise ModelError(
            f"the model {text!r} is not a folder; give a checkpoint or built folder, a Hugging Face id, "
            f"or one of {', '.join([*FAMILIES, *SHIPPED, *SEEDED])}"
        )
    if rl and (source.kind in ("converted", "seeded") or source.name in SHIPPED):
        raise ModelError(f"--rl picks a file of a published checkpoint, which {text} is not; leave it out")
    return source


def _hub_source(text: str, suffix: str, rl: bool) -> Source:
    repository, at, revision = text.partition("@")
    hub_id = FAMILIES[repository].hub_id if repository in FAMILIES else repository
    name = repository.replace("/", "--") + suffix
    if revision:
        name += f"@{revision.replace('/', '-')[:40]}-{_short_hash(revision)}"
    return Source("hub", hub_id + at + revision, name, rl)


def _short_hash(name: str | Path) -> str:
    return hashlib.sha256(os.fsencode(name)).hexdigest()[:8]
