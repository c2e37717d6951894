import io
import json
import re
import sys

import pytest

from tests.support import ROOT, SEEDED, VOX

CASES = ROOT.parent / "shared/text-cases.jsonl"


@pytest.fixture
def jsonl(speechrt, monkeypatch):
    def run(content, *flags):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(content)))
        code, out, errors = speechrt("text", "--jsonl", *flags)
        return code, [json.loads(line)["segments"] for line in out.split("\n") if line], errors

    return run


def test_it_prints_one_segment_on_each_line_and_no_pause(speechrt, tmp_path):
    (tmp_path / "a.md").write_text("# SQL 101\n\nIt is $5. [pause:1s] Go, now.")
    (tmp_path / "words.csv").write_text("SQL,sequel")
    assert speechrt("text", "--file", "a.md", "--lexicon", "words.csv", "--language", "en", "--live", "clause") == (
        0,
        "sequel one hundred and one.\nIt is five dollars.\nGo,\nnow.\n",
        "",
    )
    assert speechrt("text", "Page 5", "--ref-text", "This is me.")[1] == "Page five.\n"


@pytest.mark.parametrize(("model", "read"), [(SEEDED, "<strong>[R][EH1][D]."), (VOX, "{R EH1 D}.")])
def test_a_model_gives_its_notation_and_gets_no_engines(speechrt, monkeypatch, tmp_path, model, read):
    monkeypatch.setenv("SPEECHRT_HOME", str(tmp_path))
    text = '<strong><phoneme alphabet="ipa" ph="ɹɛd">read</phoneme>'
    assert speechrt("text", text, "--model", model)[:2] == (0, read + "\n")
    assert not list(tmp_path.rglob("manifest.json"))


def test_json_lines(jsonl):
    lines = '\ufeff{"text": "Gate 7"}\r\n\n{"text": "Gate 7", "language": "de"}\n'
    lines += '{"text": "A cat. 好。", "live": "sentence"}\n{"text": "...", "live": null}'
    assert jsonl(lines.encode())[:2] == (0, [["Gate seven."], ["Gate 7."], ["A cat.", "好。"], []])


@pytest.mark.parametrize(
    "line", [b"[]", b'{"text": 1}', b'{"text": "a", "live": "word"}', b"\xff", b'{"text": "\\ud800"}']
)
def test_a_bad_line_is_named(jsonl, line):
    code, answers, errors = jsonl(b'{"text": "Hi"}\n' + line)
    assert (code, answers) == (2, [["Hi."]]) and errors.startswith("error: line 2")


def test_the_reported_cases_are_read_rightly(jsonl, reference):
    cases = [json.loads(line) for line in CASES.read_bytes().splitlines()]
    for case, segments in zip(cases, jsonl(CASES.read_bytes())[1], strict=True):
        read = re.sub("(?<=[a-z])-(?=[a-z])", " ", " | ".join(segments).lower())
        assert any(right in read for right in case["any_of"]), read
        assert not any(wrong in read for wrong in case["none_of"]), read


def test_the_manuals_readings_are_true(jsonl):
    section = (ROOT / "docs/text.md").read_text("utf-8").partition("| Kind | Written | Read |")[2].partition("\n\n")[0]
    rows = [row.strip("| ").split(" | ")[1:] for row in section.splitlines()[2:]]
    lines = [json.dumps({"text": written}) for written, _ in rows]
    answers = jsonl("\n".join(lines).encode(), "--ref-text", "This is English.")[1]
    assert rows and [read.rstrip(".") for _, read in rows] == [segment.rstrip(".。") for (segment,) in answers]
