"""LoRA adapters, from the merge of one layer to a converted model.

tests/data/peft.safetensors has a toy model, and for each case the adapter that peft 0.22.0 saved and the weights that
its `merge_and_unload` gave. The file's metadata has each adapter's config.
"""

import json

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from speechrt import ModelError
from speechrt_app.loading import converted
from speechrt_convert.lora import merge_lora
from speechrt_convert.voxcpm.seeded import write_named
from tests.support import ROOT, SEEDED, VIBE, VOX

RECORDING = ROOT / "tests/data/peft.safetensors"
CONFIGS = {case: json.loads(text) for case, text in safe_open(RECORDING, "pt").metadata().items()}
Q = "base_model.model.block.q"


def recorded(prefix):
    return {name.removeprefix(prefix): t for name, t in load_file(RECORDING).items() if name.startswith(prefix)}


def write_adapter(folder, tensors, config):
    folder.mkdir(exist_ok=True)
    (folder / "adapter_config.json").write_text(json.dumps(config))
    save_file(tensors, folder / "adapter_model.safetensors")
    return folder / "adapter_model.safetensors"


def factors(weight):
    """Returns matrices of rank 2 for a weight. They hold small whole numbers, so that their product is exact."""
    random = torch.Generator().manual_seed(0)
    shapes = (2, weight.shape[1]), (weight.shape[0], 2)
    return [torch.randint(-3, 4, shape, generator=random) / 1024 for shape in shapes]


@pytest.mark.parametrize("case", sorted(CONFIGS))
def test_the_merge_is_pefts(tmp_path, case):
    adapter = write_adapter(tmp_path, recorded(f"{case}/adapter/"), CONFIGS[case])
    torch.testing.assert_close(merge_lora(adapter, recorded("base/")), recorded(f"{case}/merged/"))


@pytest.mark.parametrize(
    ("tensors", "config", "message"),
    [
        ({}, {"init_lora_weights": "pissa"}, "init_lora_weights is 'pissa'"),
        ({}, {"alora_invocation_tokens": [1]}, "alora_invocation_tokens"),
        ({}, {"peft_type": "IA3"}, "peft_type is 'IA3'"),
        ({}, {"r": 8}, "has rank 2, but its config says 8"),
        ({}, {"lora_alpha": "high"}, "lora_alpha is 'high'"),
        ({}, {"rank_pattern": {"(": 2}}, "rank_pattern must map"),
        ({f"{Q}.lora_B.weight": None}, {}, "one lora_A and one lora_B for block.q"),
        ({f"{Q}.lora_B.weight": torch.ones(9, 2)}, {}, r"has shape \[9, 2\], not \[6, 2\]"),
        ({f"{Q}.lora_B.weight": torch.full((6, 2), torch.nan)}, {}, "holds NaN"),
        ({f"{Q}2.lora_A.weight": torch.ones(2, 4)}, {}, "block.q2.weight, which the model does not have"),
        ({f"{Q}.lora_E": torch.ones(2, 1)}, {}, "block.q.lora_E, which the model does not have"),
    ],
)
def test_an_adapter_that_cannot_be_merged_whole_is_refused(tmp_path, tensors, config, message):
    tensors = {name: t for name, t in (recorded("plain/adapter/") | tensors).items() if t is not None}
    with pytest.raises(ModelError, match=message):
        merge_lora(write_adapter(tmp_path, tensors, CONFIGS["plain"] | config), recorded("base/"))


def test_an_adapter_needs_its_config(tmp_path):
    adapter = write_adapter(tmp_path, recorded("plain/adapter/"), {})
    (tmp_path / "adapter_config.json").unlink()
    with pytest.raises(ModelError, match=r"has no adapter_config\.json"):
        merge_lora(adapter, recorded("base/"))


@pytest.mark.parametrize("wrapped", ["", "llm.model."])
def test_cosyvoice_with_an_adapter_is_the_model_with_merged_weights(checkpoint, seeded_model, tmp_path, wrapped):
    tensors, layer = torch.load(checkpoint / "llm.pt"), "llm.model.model.layers.1.mlp.up_proj"
    down, up = factors(tensors[f"{layer}.weight"])
    name = f"base_model.model.{layer.removeprefix(wrapped)}"
    adapter = {f"{name}.lora_A.weight": down, f"{name}.lora_B.weight": up}
    hashes = []
    for alpha in (2, 8):  # Only the config changes, and that must convert the model again.
        if not hashes:
            write_adapter(tmp_path / "adapter", adapter, {})
        (tmp_path / "adapter/adapter_config.json").write_text(json.dumps({"r": 2, "lora_alpha": alpha}))
        hashes.append(converted(checkpoint, fine_tune={"lora": tmp_path / "adapter"}).weights_hash)
    tensors[f"{layer}.weight"] = tensors[f"{layer}.weight"] + 4 * up @ down
    torch.save(tensors, checkpoint / "llm.pt")
    assert hashes[1] == converted(checkpoint).weights_hash
    assert len({*hashes, seeded_model.weights_hash}) == 3


def test_voxcpms_own_adapter_is_merged_without_rounding_to_16_bits(tmp_path):
    write_named(VOX, tmp_path)
    weight = load_file(tmp_path / "model.safetensors")["base_lm.layers.0.self_attn.o_proj.weight"]
    down, up = factors(weight)
    adapter = {"base_lm.layers.0.self_attn.o_proj.lora_A": down, "base_lm.layers.0.self_attn.o_proj.lora_B": up}
    (folder := tmp_path / "latest").mkdir()
    torch.save({"state_dict": adapter}, folder / "lora_weights.ckpt")
    (folder / "lora_config.json").write_text(json.dumps({"base_model": None, "lora_config": {"r": 2, "alpha": 4}}))
    merged = converted(VOX, fine_tune={"lora": folder}).tensors("weights.safetensors", "llm_base.0.out.")["weight"]
    assert weight.dtype == torch.bfloat16 and torch.equal(merged, weight.float() + 2 * up @ down)
    with pytest.raises(ModelError, match="which the model does not have"):
        converted(SEEDED, fine_tune={"lora": folder})
    with pytest.raises(ModelError, match="takes no --lora; it takes --llm"):
        converted(VIBE, fine_tune={"lora": folder})
