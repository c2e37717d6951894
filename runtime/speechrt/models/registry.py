"""The one table of model families, through which every package finds its side of a family."""

from __future__ import annotations

import importlib
from typing import NamedTuple, TypeVar

from speechrt.errors import ModelError

FamilyObject = TypeVar("FamilyObject")


class FamilyEntry(NamedTuple):
    """Where a family's code and its published checkpoint are."""

    #: This folder has the same name in the runtime, the converter and the builder.
    folder: str
    hub_id: str


#: The names are what `--model` takes, what converted models store, and what Triton's models are called.
FAMILIES = {
    "cosyvoice3": FamilyEntry("cosyvoice", "FunAudioLLM/Fun-CosyVoice3-0.5B-2512"),
    "cosyvoice2": FamilyEntry("cosyvoice", "FunAudioLLM/CosyVoice2-0.5B"),
    "voxcpm2": FamilyEntry("voxcpm", "openbmb/VoxCPM2"),
    "vibevoice": FamilyEntry("vibevoice", "microsoft/VibeVoice-Realtime-0.5B"),
}


def find_family(package: str, name: str, interface: type[FamilyObject]) -> FamilyObject:
    """Returns the `FAMILY` of `package.FOLDER.family`. It is imported only now, so that clients need no torch."""
    if name not in FAMILIES:
        raise ModelError(f"the model family {name!r} is unknown to this release; upgrade speechrt")
    family = importlib.import_module(f"{package}.{FAMILIES[name].folder}.family").FAMILY
    assert isinstance(family, interface)
    return family
