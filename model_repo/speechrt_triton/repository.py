"""Lays out a family's model repository for one run of Triton, from the templates in models/."""

from __future__ import annotations

import shutil
from pathlib import Path
from string import Template

from speechrt.models.spec import model_family
from speechrt_client.contract import OFFLINE_SUFFIX, STREAM_SUFFIX

_TEMPLATES = Path(__file__).parent / "models"
_STEP = """  step {{
    model_name: "{}"
    model_version: -1
    input_map {{ key: "message_in" value: "{}" }}
    output_map {{ key: "message_out" value: "{}" }}
  }}
"""


def write_repository(family: str, folder: Path, offline: bool, one_process: bool) -> None:
    """Writes a family's front models, ensemble and steps into `folder`.

    With `offline`, the model with the family's plain name answers unary calls too, and one with a suffix streams. With
    `one_process`, one model holds every stage, and takes the place of the ensemble and its steps.

    The configs carry no `name`, so Triton takes each model's name from its folder.
    """

    def write(name: str, template: str, **values: str) -> None:
        # An ensemble needs a version folder too, though it stays empty.
        version = folder / name / "1"
        version.mkdir(parents=True)
        for file in (_TEMPLATES / template).glob("1/model.py"):
            shutil.copyfile(file, version / file.name)
        config = Template((_TEMPLATES / template / "config.pbtxt").read_text())
        version.with_name("config.pbtxt").write_text(config.substitute(values))

    stages = model_family(family).stage_names
    ensemble = f"{family}_engine" if one_process else f"{family}_ensemble"
    if one_process:
        steps = {ensemble: stages}
    else:  # the front end shares the next stage's process
        steps = {f"{family}_{stage}": stages[:2] if stage == stages[1] else [stage] for stage in stages[1:]}
        tensors = ["message_in", *(f"from_{stage}" for stage in stages[1:-1]), "message_out"]
        write(ensemble, "ensemble", steps="".join(map(_STEP.format, steps, tensors, tensors[1:])))
    for name, step_stages in steps.items():
        write(name, "step", stages=" ".join(step_stages))
    fronts = {"": "offline", STREAM_SUFFIX: "stream"} if offline else {"": "stream"}
    tensors_text = (_TEMPLATES / "tensors.pbtxt").read_text()
    for suffix, template in (fronts | {OFFLINE_SUFFIX: "offline"}).items():
        write(family + suffix, template, ensemble=ensemble, steps=" ".join(steps), tensors=tensors_text)
