"""Puts the trained networks into a checkpoint folder of the published layout, with the preset voices."""

from __future__ import annotations

import re
import shutil
from pathlib import Path

import torch
from torch import Tensor

from speechrt.formats.model_folder import VOICES_FOLDER
from speechrt.speech import Speech
from speechrt.text.vocabulary import VOCABULARY_FILE
from speechrt_convert.cosyvoice.converter import is_rotated
from speechrt_convert.cosyvoice.layout import layouts
from training import description
from training.data import corpus
from training.data.words import WORDS, written

#: Each stage's published file.
FILES = {"llm": "llm.pt", "flow": "flow.pt", "vocoder": "hift.pt"}
_PRESET = re.findall(r"(\w+)([,.]?)", "good morning, we are ready now, please hold.")


def weights_file(work: Path, stage: str) -> Path:
    return work / f"{stage}.weights.pt"


def write_weights(work: Path) -> None:
    """Writes the weights under their published names. FP16 halves the package, and the converter widens it again."""
    config = description.read(work)
    for stage, file in FILES.items():
        ours = torch.load(weights_file(work, stage))
        names = layouts(config)[file].names
        tensors = {
            published: (_interleave(ours[name], config.flow.head_dim) if is_rotated(name) else ours[name]).half()
            for name, published in names.items()
        }
        if stage == "llm":
            tensors["llm.model.lm_head.weight"] = tensors[names["embeddings.text"]]
        torch.save(tensors, work / description.CHECKPOINT / file)
    (work / description.CHECKPOINT / VOCABULARY_FILE).write_text("\n".join(WORDS) + "\n")


def write_presets(work: Path, seed: int) -> None:
    folder = work / description.CHECKPOINT / VOICES_FOLDER
    folder.mkdir(exist_ok=True)
    for name in corpus.VOICES:
        samples = corpus.PiperSynthesizer(name, seed).say(_PRESET, corpus.MEAN_SLOWNESS).samples
        Speech(samples.numpy(), corpus.RATE).save(folder / f"{name}.wav")
        (folder / f"{name}.txt").write_text(written(_PRESET) + "\n")


def install(work: Path, out: Path) -> None:
    shutil.copytree(work / description.CHECKPOINT, out, dirs_exist_ok=True)


def _interleave(tensor: Tensor, head_dim: int) -> Tensor:
    """Undoes the converter's reordering of the first head."""
    return torch.cat([torch.stack(tensor[:head_dim].chunk(2), 1).flatten(0, 1), tensor[head_dim:]])
