"""Lays out a family's model repository for one run of Triton."""

from __future__ import annotations

import shutil
from pathlib import Path

from speechrt.deployment import FAMILY_PACKAGES
from speechrt_client.contract import OFFLINE_SUFFIX


def write_repository(family: str, folder: Path, offline: bool) -> None:
    """With `offline`, the family's plain name answers unary calls too, and nothing streams.

    The configs carry no `name`, so Triton takes each model's name from its folder.
    """
    packaged = Path(__file__).parent / FAMILY_PACKAGES[family]
    for model in packaged.glob(f"{family}*"):
        source = packaged / (family + OFFLINE_SUFFIX) if offline and model.name == family else model
        # An ensemble needs a version folder too, though it stays empty.
        (folder / model.name / "1").mkdir(parents=True)
        for file in (*source.glob("config.pbtxt"), *source.glob("1/model.py")):
            shutil.copyfile(file, folder / model.name / file.relative_to(source))
