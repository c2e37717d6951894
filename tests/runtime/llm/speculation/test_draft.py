import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from speechrt import ModelError
from speechrt.llm.speculation.draft import Draft
from speechrt_convert import hub
from speechrt_convert.drafting import converted_draft
from tests.helpers.drafts import IDS, OFFSET, SPEECH, VARIANTS, inputs, write_draft
from tests.support import CPU, ROOT, assert_close


@pytest.mark.parametrize("variant", VARIANTS)
def test_its_logits_are_those_of_speculators(seeded_model, tmp_path, variant):
    """The expected logits were recorded from speculators 0.9.0, at every seventh of the draft's speech ids."""
    expected, (states, ids, anchors) = load_file(ROOT / "tests/data/speculators.safetensors"), inputs()
    draft = Draft.load(converted_draft(write_draft(tmp_path / "draft", variant), seeded_model), CPU)
    context, known = draft.context(states, torch.arange(20)[None]), IDS[20:] - OFFSET
    logits = draft(ids[:, anchors], anchors[None], context, 4)[0]
    assert_close(logits[..., known[::7]], expected[variant], 1e-5)
    assert_close(draft.markov(ids[0, :2])[:, known[::7]], expected["markov"], 1e-6)
    assert (logits[0, 0] > -1e29).nonzero()[:, 0].tolist() == known.tolist() and logits.shape[2] == SPEECH
    first = int(variant != "from_anchor")
    two = draft.proposal_logits(ids[:, anchors], anchors[None], context, 2)[0]
    assert_close(two[..., known[::7]], expected[variant][:, first : first + 2], 1e-5)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda fields, _: fields.update(markov_head_type="rnn"), "vanilla Markov head"),
        (lambda fields, _: fields.update(speculators_model_type="eagle3"), "is DSpark"),
        (lambda fields, _: fields.update(aux_hidden_state_layer_ids=[2, 12]), "this LLM's 2 layers"),
        (lambda fields, _: fields.pop("mask_token_id"), "not a DSpark config"),
        (lambda fields, _: fields["transformer_layer_config"].update(hidden_size=896), "this LLM's width, 64"),
        (lambda fields, _: fields["transformer_layer_config"].update(vocab_size=7000), "another vocabulary"),
        (lambda _, tensors: tensors.pop("fc.weight"), "lacks the tensor fc.weight"),
        (lambda _, tensors: tensors.update(extra=torch.ones(1)), "has the extra tensor extra"),
        (lambda _, tensors: tensors.pop("embed_tokens.weight"), "none for its mask"),
        (lambda _, tensors: tensors["d2t"].zero_(), "proposes none"),
    ],
)
def test_a_draft_that_does_not_fit_is_named(seeded_model, tmp_path, change, cause):
    folder = write_draft(tmp_path / "draft")
    fields, tensors = json.loads((folder / "config.json").read_text()), load_file(folder / "model.safetensors")
    tensors = {name: tensor.clone() for name, tensor in tensors.items()}
    change(fields, tensors)
    (folder / "config.json").write_text(json.dumps(fields))
    save_file(tensors, folder / "model.safetensors")
    with pytest.raises(ModelError, match=cause):
        converted_draft(folder, seeded_model)


def test_build_converts_a_hub_draft_once_and_a_copy_of_the_folder_serves(speechrt, seeded_model, tmp_path, monkeypatch):
    source = write_draft(tmp_path / "download")
    monkeypatch.setattr(hub, "download", lambda name, patterns: {"someone/draft": source}[name])
    build = ("build", "--model", seeded_model.path, "--backend", "torch", "--draft", "someone/draft")
    first, second = speechrt(*build), speechrt(*build)
    assert first[0] == second[0] == 0 and ["converting the draft" in run[1] for run in (first, second)] == [True, False]
    name = converted_draft(source, seeded_model).name
    copy = shutil.copytree(seeded_model.path, tmp_path / "copy")
    assert speechrt("say", "Hi.", "--model", copy, "--draft", copy / "drafts" / name, "-o", "a.wav")[0] == 0
    assert "is not a folder" in speechrt("say", "Hi.", "--model", copy, "--draft", "nothing", "-o", "a.wav")[2]
