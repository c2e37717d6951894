import numpy as np
import pytest

from speechrt import InputError, Speech
from speechrt_app.lists import Item, read_list


@pytest.fixture
def read(tmp_path):
    (tmp_path / "clips").mkdir()
    Speech(np.sin(np.arange(8000, dtype=np.float32)), 16_000).save(tmp_path / "clips/a b.wav")

    def run(text, name="list", **options):
        (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
        return read_list(tmp_path / name, **options)

    return run


def test_every_form_of_a_meta_line(read, tmp_path):
    clip = tmp_path / "clips/a b.wav"
    lines = f"a|One.\nb.wav|Two.|clips/a b.wav\nc|Said.|{clip}|三。\nd|Said.|clips/a b.wav|Four.|wavs/d.wav\n"
    assert read(lines) == [
        Item("a", "One."),
        Item("b", "Two.", ref_audio=clip),
        Item("c", "三。", ref_audio=clip, ref_text="Said."),
        Item("d", "Four.", ref_audio=clip, ref_text="Said."),
    ]


def test_json_lines(read, tmp_path, caplog):
    lines = (
        '{"text": "a | b\u2028c", "voice": "tom", "ref_audio": null, "duration": 3}\n\n'
        '{"id": 7, "text": "Ja.", "ref_audio": "clips/a b.wav", "ref_text": "", "instruct": "Slow.", "language": "de"}'
    )
    assert read(lines) == [
        Item("1", "a | b\u2028c", "tom"),
        Item("7", "Ja.", None, tmp_path / "clips/a b.wav", None, "Slow.", "de"),
    ]
    assert "ignoring 'duration'" in caplog.text
    assert len(read(lines + "\nnot read", limit=2)) == 2


@pytest.mark.parametrize("lines", [["a|One.", "b|Said.|clips/a b.wav|Two."], ['{"id": "a", "text": "One."}']])
def test_a_list_as_people_save_it_reads_like_a_clean_one(read, lines):
    clean = read("\n".join(lines))
    for text in (
        "\ufeff" + "\r\n".join(lines) + "\r\n\r\n",
        "\r".join(lines),
        "\n \n".join(f"  {line.replace('|', ' | ')}\t" for line in lines),
    ):
        assert read(text) == clean


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("\n\n", "lists nothing"),
        ("a|One.".encode("utf-16"), "not UTF-8"),
        ("a|One.\nJust a sentence.", r"line 2: expected ID\|TEXT"),
        ("a|Said.|clips/a b.wav|Yes | no.", r"a text with a \| in it"),
        ("a|One.\n\na|Two.", "line 3: the id 'a' is used twice"),
        ("a|One.|gone.wav", "line 1: cannot read the audio file .*gone.wav"),
        ("a|One.|list", "as audio"),
        ("a|...", "nothing to say"),
        ("x" * 300 + "|One.", "too long"),
        ('{"text": "a"}\n{"text": "b",}', "line 2: this is not JSON"),
        ('{"text": "a"}\n["b"]', "not a JSON object"),
        ('{"txt": "a"}', 'no "text"'),
        ('{"text": 5}', "not a string"),
        ('{"text": "\\ud800"}', "not valid Unicode"),
        ('{"text": "a", "ref_text": "b"}', 'add "ref_audio"'),
        ('{"text": "a", "voice": "b", "ref_audio": "c"}', "keep one"),
    ],
)
def test_a_bad_line_is_named(read, text, message):
    with pytest.raises(InputError, match=message):
        read(text)


def test_distinct_ids_name_distinct_files_in_one_folder():
    stems = [Item(name, "a").file_stem for name in ("../a", "..%2Fa", "a\0", "说 话")]
    assert stems == ["..%2Fa", "..%252Fa", "a%00", "说 话"]
