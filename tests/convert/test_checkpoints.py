"""Strict loading, and the spellings that users' checkpoints come in."""

import json
import shutil

import pytest
import torch

from speechrt import ModelError
from speechrt.models.cosyvoice.config import Config
from speechrt_app.loading import converted
from speechrt_convert.cosyvoice.read_config import read_config
from speechrt_convert.cosyvoice.seeded import FULL_V2, Sizes, published_shapes, write_configs

Q = "decoder.estimator.transformer_blocks.1.attn.to_q.weight"


def edit(path, change):
    tensors = torch.load(path)
    torch.save(change(tensors) or tensors, path)


def convert(checkpoint, rl=False):
    return converted(checkpoint, rl=rl, out=checkpoint.parent / "out")


def test_the_full_size_layout_is_exactly_the_published_one(reference, tmp_path):
    manifest = json.loads((reference / "manifest.json").read_bytes())
    expected = {file: {key: tuple(shape) for key, (shape, _) in keys.items()} for file, keys in manifest.items()}
    assert published_shapes(write_configs(tmp_path, FULL_V2 if reference.name == "cosyvoice2" else Sizes())) == expected


@pytest.mark.parametrize(
    ("file", "change", "message"),
    [
        ("flow.pt", lambda t: t.__delitem__(Q), f"lacks the tensor {Q}"),
        ("flow.pt", lambda t: t.update({Q: t[Q][:, 1:]}), rf"{Q} has shape \[64, 63\], not \[64, 64\]"),
        ("flow.pt", lambda t: t.update({Q: t[Q] * torch.nan}), f"{Q} holds NaN"),
        ("llm.pt", lambda t: t.update({"llm_decoder.bias": torch.zeros(6761)}), "extra tensor llm_decoder.bias"),
        ("llm.pt", lambda t: {"model": t}, "model is not a tensor"),
        ("hift.pt", lambda t: t.__delitem__("ups.0.parametrizations.weight.original0"), "lacks the tensor ups.0.param"),
        (
            "hift.pt",
            lambda t: t.update({"ups.0.parametrizations.weight.original0": torch.ones(3)}),
            "ups.0.*do not match",
        ),
    ],
)
def test_a_wrong_tensor_is_named_and_nothing_is_written(checkpoint, file, change, message):
    edit(checkpoint / file, change)
    with pytest.raises(ModelError, match=f"{file}.*{message}"):
        convert(checkpoint)
    assert not (checkpoint.parent / "out").exists()


@pytest.mark.parametrize(
    "file",
    [
        "llm.pt",
        "hift.pt",
        "campplus.onnx",
        "cosyvoice3.yaml",
        "CosyVoice-BlankEN/config.json",
        "CosyVoice-BlankEN/vocab.json",
    ],
)
@pytest.mark.parametrize("damage", ["cut", "missing"])
def test_a_damaged_file_is_named(checkpoint, file, damage):
    content = (checkpoint / file).read_bytes()
    (checkpoint / file).unlink()
    if damage == "cut":
        (checkpoint / file).write_bytes(content[: len(content) // 2])
    with pytest.raises(ModelError, match=file.rpartition("/")[2]):
        convert(checkpoint)


@pytest.mark.parametrize("prefix", ["", "generator."])
@pytest.mark.parametrize("old_spelling", [False, True])
def test_every_spelling_gives_the_same_model(checkpoint, seeded_model, prefix, old_spelling):
    def respell(tensors):
        names = {"parametrizations.weight.original0": "weight_g", "parametrizations.weight.original1": "weight_v"}
        for new, old in names.items() if old_spelling else ():
            tensors = {name.replace(new, old): tensor for name, tensor in tensors.items()}
        training = {"epoch": 3, "step": 9000} | ({"discriminator.mpd.weight": torch.ones(1)} if prefix else {})
        return {prefix + name: tensor for name, tensor in tensors.items()} | training

    edit(checkpoint / "hift.pt", respell)
    edit(checkpoint / "llm.pt", lambda tensors: tensors.update(epoch=0, step=-1))
    assert convert(checkpoint).weights_hash == seeded_model.weights_hash


def test_the_rl_llm_is_taken_on_request_only(checkpoint):
    with pytest.raises(ModelError, match=r"has no llm\.rl\.pt"):
        convert(checkpoint, rl=True)
    shutil.copy(checkpoint / "llm.pt", checkpoint / "llm.rl.pt")
    edit(
        checkpoint / "llm.rl.pt", lambda t: t.update({"llm_decoder.weight": torch.ones(6761, 64, dtype=torch.bfloat16)})
    )
    for rl in (True, False):
        head = convert(checkpoint, rl).tensors("llm.safetensors", "decoder.head.")["weight"]
        assert (head.dtype, bool((head == 1).all())) == (torch.float32, rl)


class MakesAFile:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def test_a_checkpoint_cannot_run_code(checkpoint, tmp_path):
    edit(checkpoint / "flow.pt", lambda tensors: tensors.update(hook=MakesAFile(tmp_path / "ran")))
    with pytest.raises(ModelError, match=r"flow\.pt holds .*open"):
        convert(checkpoint)
    assert not (tmp_path / "ran").exists()


def test_yaml_is_data_whatever_its_tags_and_line_ends(checkpoint, seeded_model, tmp_path):
    path = checkpoint / "cosyvoice3.yaml"
    text = path.read_text().replace("static_chunk_size: 50", "static_chunk_size: !ref <chunk> * <flow.token_mel_ratio>")
    text = text.replace("\nhift:", "\nhift: !new:some.Generator").replace("nsf_sigma: 0.003", "nsf_sigma: 3e-3")
    text += f"""chunk: 25
a: !apply:os.mkdir [{tmp_path}/ran]
b: !!python/object/apply:os.mkdir [{tmp_path}/ran]
training: [!ref <a>, !ref <nowhere>/file, !name:some.function ]
"""
    path.write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    expected = Config.from_dict(seeded_model.config)
    assert read_config(checkpoint, expected.llm.end_of_prompt_id) == expected
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("depth: 2", "depth: 3", "lacks the tensor decoder.estimator.transformer_blocks.2"),
        ("depth: 2", "depth: two", "depth is 'two'"),
        ("depth: 2", "depth: !ref <flow.decoder.estimator.depth>", "cannot work out"),
        ("cosine", "linear", "t_scheduler is cosine"),
    ],
)
def test_a_wrong_yaml_value_is_named(checkpoint, old, new, message):
    path = checkpoint / "cosyvoice3.yaml"
    path.write_text(path.read_text().replace(old, new))
    with pytest.raises(ModelError, match=message):
        convert(checkpoint)


def test_special_ids_follow_a_resized_checkpoint(odd_model):
    llm = Config.from_dict(odd_model.config).llm
    assert (llm.start_id, llm.task_id, llm.speech_vocab, llm.end_of_prompt_id) == (2500, 2502, 2700, 259)
