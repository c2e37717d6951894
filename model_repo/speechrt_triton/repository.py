"""Lays out a family's model repository for one run of Triton."""

from __future__ import annotations

import re
import shutil
from pathlib import Path

from speechrt.deployment import FAMILY_PACKAGES
from speechrt_client.contract import OFFLINE_SUFFIX, STREAM_SUFFIX

_ENGINE = "_engine"
_CALLED_MODELS = re.compile(r'(key: "(?:ensemble|steps)" value \{ string_value: ")[^"]*')


def write_repository(family: str, folder: Path, offline: bool, one_process: bool) -> None:
    """With `offline`, the family's plain name answers unary calls too, and another streams. With `one_process`,
    one model holds every stage, and takes the place of the ensemble and its steps.

    The configs carry no `name`, so Triton takes each model's name from its folder.
    """
    packaged = Path(__file__).parent / FAMILY_PACKAGES[family]
    # Families that share a folder share its models, which are written under the name of one.
    written = min(model.name for model in packaged.glob("*/") if (model / "config.pbtxt").exists())
    sources = {model.name.removeprefix(written): model for model in packaged.glob(f"{written}*")}
    unused = set(sources) - {"", OFFLINE_SUFFIX, _ENGINE} if one_process else {_ENGINE}
    if offline:
        sources |= {"": sources[OFFLINE_SUFFIX], STREAM_SUFFIX: sources[""]}
    for suffix in sources.keys() - unused:
        # An ensemble needs a version folder too, though it stays empty.
        (model := folder / (family + suffix) / "1").mkdir(parents=True)
        for file in sources[suffix].glob("1/model.py"):
            shutil.copyfile(file, model / file.name)
        config = (sources[suffix] / "config.pbtxt").read_text().replace(written, family)
        model.with_name("config.pbtxt").write_text(
            _CALLED_MODELS.sub(rf"\g<1>{family}{_ENGINE}", config) if one_process else config
        )
