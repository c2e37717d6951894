"""Lays out a family's model repository for one run of Triton."""

from __future__ import annotations

import re
import shutil
from pathlib import Path

from speechrt.deployment import FAMILY_PACKAGES
from speechrt_client.contract import OFFLINE_SUFFIX, STREAM_SUFFIX

_CALLED_MODELS = re.compile(r'(key: "(?:ensemble|steps)" value \{ string_value: ")[^"]*')


def write_repository(family: str, folder: Path, offline: bool, one_process: bool) -> None:
    """With `offline`, the family's plain name answers unary calls too, and another streams. With `one_process`,
    one model holds every stage, and takes the place of the ensemble and its steps.

    The configs carry no `name`, so Triton takes each model's name from its folder.
    """
    packaged = Path(__file__).parent / FAMILY_PACKAGES[family]
    fronts, engine = [packaged / family, packaged / (family + OFFLINE_SUFFIX)], packaged / f"{family}_engine"
    models = [*fronts, engine] if one_process else set(packaged.glob(f"{family}*")) - {engine}
    sources = {model.name: model for model in models}
    if offline:
        sources |= {family: fronts[1], family + STREAM_SUFFIX: fronts[0]}
    for name, source in sources.items():
        # An ensemble needs a version folder too, though it stays empty.
        (folder / name / "1").mkdir(parents=True)
        for file in (*source.glob("config.pbtxt"), *source.glob("1/model.py")):
            shutil.copyfile(file, folder / name / file.relative_to(source))
        if one_process:
            config = folder / name / "config.pbtxt"
            config.write_text(_CALLED_MODELS.sub(rf"\g<1>{engine.name}", config.read_text()))
