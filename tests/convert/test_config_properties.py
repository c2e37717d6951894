"""Whatever a checkpoint's YAML and JSON hold, reading them gives a config or a `ModelError`."""

import json
import re
import shutil
from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from speechrt import ModelError
from speechrt_convert.cosyvoice.read_config import QWEN_FOLDER, V3, marker_file, read_config
from speechrt_convert.hyperyaml import HyperYaml
from tests.helpers.properties import cut

QWEN_FILE = f"{QWEN_FOLDER}/config.json"
ODD = [
    "0",
    "-1",
    "1e999",
    ".nan",
    ".inf",
    "null",
    "true",
    "[]",
    "[[1]]",
    "[1]",
    "{}",
    "{[]: 1}",
    "2026-13-45",
    "9" * 5000,
]
ODD += [
    "!ref <a>",
    "!ref <sample_rate> * <hift>",
    "!ref",
    "!!int x",
    "!!bool x",
    "!!timestamp x",
    "!!python/name:os.system",
    "*x",
    "&a [*a]",
    "[" * 3000,
]
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=3), st.lists, max_leaves=3
)


@pytest.fixture(scope="module")
def read(pristine_checkpoint, tmp_path_factory):
    folder = tmp_path_factory.mktemp("configs")
    (folder / QWEN_FOLDER).mkdir()

    def read(file, change):
        for name in (marker_file(V3), QWEN_FILE):
            shutil.copyfile(pristine_checkpoint / name, folder / name)
        (folder / file).write_text(change((folder / file).read_text()))
        with suppress(ModelError):
            config = read_config(folder, 1)
            assert type(config).from_dict(json.loads(json.dumps(config, default=vars, allow_nan=False))) == config

    return read


@given(st.sampled_from(ODD) | st.text(max_size=5), st.data())
def test_any_yaml_value(read, value, data):
    def change(text):
        start, stop = data.draw(st.sampled_from([match.span() for match in re.finditer(r"(?<=: ).+", text)]))
        return text[:start] + value + text[stop:]

    read(marker_file(V3), change)


@given(VALUES, st.data())
def test_any_json_value(read, value, data):
    def change(text):
        keys = [*json.loads(text), "rope_scaling", "rope_parameters", "head_dim"]
        return json.dumps(json.loads(text) | {data.draw(st.sampled_from(keys)): value})

    read(QWEN_FILE, change)


@given(st.sampled_from([marker_file(V3), QWEN_FILE]), st.data())
def test_a_file_with_pieces_missing(read, file, data):
    read(file, lambda text: "".join(cut(text, data)[::2]))


@pytest.mark.parametrize("line", ["a{1}: &a{1} [*a{0}, *a{0}, *a{0}]", "a{1}: &a{1} {{<<: [*a{0}, *a{0}, *a{0}]}}"])
def test_aliases_that_multiply_are_refused_at_once(tmp_path, line):
    (tmp_path / "a").write_text("\n".join(["a0: &a0 {b: 1}", *(line.format(n, n + 1) for n in range(40))]))
    with pytest.raises(ModelError, match=r"must be a number|over 10000 keys"):
        HyperYaml(tmp_path / "a").number("a40")


def test_references_that_multiply_are_refused_at_once(tmp_path):
    (tmp_path / "a").write_text(
        "\n".join(["a0: 1", *(f"a{n + 1}: !ref " + " * ".join([f"<a{n}>"] * 8) for n in range(15))])
    )
    with pytest.raises(ModelError, match="cannot work out"):
        HyperYaml(tmp_path / "a").size("a15")
