"""Converts the draft that `--draft` names, into a folder inside its converted model."""

from __future__ import annotations

import logging
import os
import shutil
from pathlib import Path

from speechrt.errors import ModelError
from speechrt.formats.model_folder import ModelFolder
from speechrt_convert import hub
from speechrt_convert.conversion import scratch_folder, stamp_of
from speechrt_convert.sources import SHIPPED, is_hub_id
from speechrt_convert.spec import family_converter, not_offered

log = logging.getLogger(__name__)

SHIPPED_DRAFTS = {"mini": SHIPPED["mini"].with_name("mini-draft")}
_SEEDED = "random:dspark"
_DRAFTS_FOLDER = "drafts"


def converted_draft(name: str | os.PathLike[str], model: ModelFolder) -> Path:
    """Returns the converted draft's folder, and converts only if it is not current.

    A local folder wins over a shipped name or a Hugging Face id that it shadows.
    """
    from speechrt.llm.speculation.draft import DraftConfig

    drafts = family_converter(model.family).drafts
    if drafts is None:
        raise not_offered(model, "drafts")
    text = os.fspath(name)
    source: Path | None = Path(text).expanduser().resolve()
    if source and text and source.is_dir():
        if source.parent == (model.path / _DRAFTS_FOLDER).resolve() and not (source / drafts.files[0]).exists():
            if not DraftConfig.find(source):
                raise ModelError(f"the converted draft in {source} is damaged; give --draft the one that it came from")
            return source
    elif text in SHIPPED_DRAFTS or text == _SEEDED:
        source = SHIPPED_DRAFTS.get(text)
    elif is_hub_id(text):
        source = hub.download(text, drafts.files)
    else:
        raise ModelError(f"the draft {text!r} is not a folder; give one, a Hugging Face id, mini or {_SEEDED}")
    if source and (missing := [file for file in drafts.files if not (source / file).is_file()]):
        raise ModelError(f"{source} has no {missing[0]}; give a draft in the speculators format")

    stamp = stamp_of(source, drafts.files)[:12] if source else "seeded"
    folder = model.path / _DRAFTS_FOLDER / f"{model.weights_hash[:12]}-{stamp}"
    if not DraftConfig.find(folder):
        log.info("converting the draft")
        with scratch_folder(model.path) as scratch:
            if not DraftConfig.find(folder):  # Another process may have done it while this one waited.
                if source is None:
                    drafts.write_seeded(scratch, model)
                (scratch / "draft").mkdir()
                drafts.convert(source or scratch, model, scratch / "draft")
                shutil.rmtree(folder, ignore_errors=True)
                folder.parent.mkdir(exist_ok=True)
                (scratch / "draft").rename(folder)
    return folder
