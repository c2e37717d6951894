"""Checks the manual against the code: its reference, its links, and the paths, classes and messages it quotes."""

import argparse
import ast
import re
from functools import cache
from urllib.parse import unquote

import pytest

from speechrt_app import cli
from speechrt_client import stream_script
from speechrt_client.command_line import Parser
from tests.support import ROOT

DOCS = ROOT / "docs"
PAGES = [ROOT / "README.md", *sorted(DOCS.glob("*.md"))]
SOURCE_FOLDERS = ("app", "model_repo", "client", "build", "convert", "runtime")
FOLDERS = (*SOURCE_FOLDERS, "docker", "docs", "tests", "training", ".ci")
FLAG = r"(?<![\w-])--?[a-z][a-z0-9-]*"
VARIABLE = r"\bSPEECHRT_[A-Z_]+"
#: Pages name these files of upstream CosyVoice.
UPSTREAM_FILES = {"client_grpc.py", "client_http.py"}

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


@cache
def prose(page):
    """Returns a page without its fenced code blocks."""
    return re.sub(r"(?ms)^```.*?^```$", "", page.read_text("utf-8"))


def code_spans(text):
    return [span.strip() for _, span in re.findall(r"(?s)(?<!`)(`+)(?!`)(.+?)(?<!`)\1(?!`)", text)]


def anchor(heading):
    """Returns the anchor that GitHub gives a heading."""
    return re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-")


def sections(page):
    """Returns the text under each heading of a page, by heading."""
    _, *pieces = re.split(r"(?m)^#+ (.+)$", prose(page))
    return dict(zip(pieces[::2], pieces[1::2], strict=True))


def first_column(text):
    """Returns the first cell of every table row, one on each line."""
    return "\n".join(re.findall(r"(?m)^\|([^|]*)\|", text))


@cache
def python_sources(folders=SOURCE_FOLDERS):
    return [file.read_text("utf-8") for folder in folders for file in (ROOT / folder).rglob("*.py")]


@cache
def repository_paths():
    return [f"/{path.relative_to(ROOT)}" for folder in FOLDERS for path in (ROOT / folder, *(ROOT / folder).rglob("*"))]


def flags_by_command(parser):
    """Returns the flags of a command and of each of its subcommands, by the command's full name."""
    commands = {parser.prog: {flag for action in parser._actions for flag in action.option_strings} - {"-h", "--help"}}
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for subparser in action.choices.values():
                commands |= flags_by_command(subparser)
    return commands


@pytest.fixture
def commands(monkeypatch):
    """Returns the flags of every command, from the parsers that the two programs build."""
    found = {}

    def record_flags(parser, argv):
        found.update(flags_by_command(parser))
        raise SystemExit

    monkeypatch.setattr(Parser, "parse_args", record_flags)
    for main in (cli.main, stream_script.main):
        with pytest.raises(SystemExit):
            main([])
    return found


def test_the_reference_has_exactly_the_commands_and_flags_of_the_code(commands):
    """A command's flags are those in its table, and in the shared tables that its section links to."""
    reference = sections(DOCS / "reference.md")
    tables = {anchor(heading): first_column(text) for heading, text in reference.items()}
    documented = {}
    for heading, text in reference.items():
        if heading.startswith("`speechrt"):
            names = [anchor(heading), *re.findall(r"\]\(#([\w-]+)\)", text)]
            documented[heading.strip("`")] = {flag for name in names for flag in re.findall(FLAG, tables[name])}
    assert documented == commands


def test_the_reference_mentions_no_unknown_flag(commands):
    mentioned = re.findall(FLAG, " ".join(code_spans(prose(DOCS / "reference.md"))))
    assert set(mentioned) - {"-h", "--help"} <= set().union(*commands.values())


def test_the_reference_has_exactly_the_make_targets():
    targets = re.findall(r"(?m)^([a-z][\w-]*):", (ROOT / "Makefile").read_text("utf-8"))
    assert set(re.findall(r"`make ([\w-]+)`", first_column(prose(DOCS / "reference.md")))) == set(targets)


def test_the_reference_has_exactly_the_variables_of_the_code():
    reference = sections(DOCS / "reference.md")

    def listed(*headings):
        return {name for heading in headings for name in re.findall(VARIABLE, first_column(reference[heading]))}

    in_source = set(re.findall(VARIABLE, "\n".join(python_sources())))
    in_tests = set(re.findall(VARIABLE, "\n".join(python_sources(("tests",)))))
    assert listed("Environment variables", "Internal") == in_source
    assert listed("For the tests") <= in_tests - in_source
    mentioned = {name for page in PAGES for name in re.findall(VARIABLE, page.read_text("utf-8"))}
    assert mentioned <= in_source | listed("For the tests")


@each_page
def test_links_and_anchors_resolve(page):
    broken = []
    for link in re.findall(r"\]\((?!https?://)([^)\s]+)\)", prose(page)):
        name, _, fragment = unquote(link).partition("#")
        target = page.parent / name if name else page
        if not target.exists() or (fragment and fragment not in map(anchor, sections(target))):
            broken.append(link)
    assert broken == []


def test_the_readme_links_to_every_page():
    linked = re.findall(r"\]\(docs/([\w-]+\.md)", prose(ROOT / "README.md"))
    assert set(linked) == {page.name for page in DOCS.glob("*.md")}


@each_page
def test_quoted_paths_exist(page):
    """A path may leave out its leading folders. Words in capitals, such as FOLDER, are placeholders."""
    is_map = page.name == "architecture.md"  # Other pages also name folders of checkpoints and of built models.
    broken = []
    for word in " ".join(code_spans(prose(page))).split():
        if not re.fullmatch(r"[\w./-]+", word) or re.search(r"\b[A-Z]{2,}\b", word):
            continue
        first_folder = word.partition("/")[0] if "/" in word else ""
        if word in UPSTREAM_FILES or (page.name == "tensorrt-llm-api.md" and "speechrt" not in word):
            continue  # That page's other paths are in TensorRT-LLM's repository.
        if first_folder in FOLDERS:
            exists = (ROOT / word).exists()
        elif word.endswith(".py") or first_folder.startswith("speechrt") or (first_folder and is_map):
            exists = any(path.endswith(f"/{word.rstrip('/')}") for path in repository_paths())
        else:
            continue
        if not exists:
            broken.append(word)
    assert broken == []


def test_the_map_of_the_runtime_has_every_layer():
    layers = code_spans(first_column(sections(DOCS / "architecture.md")["The runtime"]))
    runtime = ROOT / "runtime/speechrt"
    packages = {f"{file.parent.name}/" for file in runtime.glob("*/__init__.py")}
    assert set(layers) == packages | {file.name for file in runtime.glob("[a-z]*.py")}


@pytest.mark.parametrize("name", ["architecture.md", "glossary.md"])
def test_quoted_classes_exist(name):
    quoted = {span for span in code_spans(prose(DOCS / name)) if re.fullmatch(r"(?:[A-Z][a-z0-9]+)+", span)}
    assert quoted - set(re.findall(r"(?m)^class (\w+)", "\n".join(python_sources()))) == set()


def test_troubleshooting_quotes_real_messages():
    """Each piece of a quote, between the ellipses that stand for its varying parts, is in a string of the source."""
    nodes = (node for source in python_sources() for node in ast.walk(ast.parse(source)))
    strings = [node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str)]
    messages = "\n".join([*strings, (ROOT / "install.sh").read_text("utf-8")])
    quotes = code_spans(first_column(prose(DOCS / "troubleshooting.md")))
    assert quotes
    assert [quote for quote in quotes if any(piece not in messages for piece in quote.split("…"))] == []
