"""Pins what users' programs rely on: the Python API, flags, routes, Triton's names and the metrics.

tests/data/public_surface.txt has one line for each fact. A released line may never change or go. When you add to the
surface, add its line.
"""

import argparse
import importlib
import inspect
import re
from types import SimpleNamespace

from speechrt.request import Options
from speechrt_app import cli
from speechrt_app.gateway.app import create_app
from speechrt_app.gateway.websocket import session
from speechrt_app.serving.metrics import Metrics
from speechrt_client import stream_script
from speechrt_triton.repository import Layout, write_models
from tests.support import ROOT

PACKAGES = ("speechrt", "speechrt_app", "speechrt_app.bench", "speechrt_client")
FAMILIES = ("cosyvoice3", "cosyvoice2", "voxcpm2", "vibevoice")


def arguments(name, function):
    """Yields a line for each parameter, with the position of one that can be passed by position."""
    yield name
    for position, parameter in enumerate(inspect.signature(function).parameters.values()):
        place = position if parameter.kind is parameter.POSITIONAL_OR_KEYWORD else parameter.kind.name.lower()
        default = "" if parameter.default is parameter.empty else f"={parameter.default!r}"
        yield f"{name} {place} {parameter.name}{default}"


def python_api():
    for package in map(importlib.import_module, PACKAGES):
        for name in package.__all__:
            member, path = getattr(package, name), f"python {package.__name__}.{name}"
            if inspect.isclass(member) and issubclass(member, Exception):
                yield f"{path} extends {member.__base__.__name__}"
                continue
            yield from arguments(path, member)
            for attribute in vars(member) if inspect.isclass(member) else ():
                value = getattr(member, attribute)
                if re.fullmatch(r"[a-z]\w*|__a?(enter|exit|iter|next)__", attribute):
                    yield from arguments(f"{path}.{attribute}", value) if callable(value) else [f"{path}.{attribute}"]
    yield from (f"python option {name}" for name in Options.__annotations__)


def flags(parser):
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for command in action.choices.values():
                yield from flags(command)
        elif not isinstance(action, argparse._HelpAction):
            for name in action.option_strings or [action.dest]:
                yield f"flag {parser.prog} {name} default={action.default}"
                yield from (f"flag {parser.prog} {name} takes {choice}" for choice in action.choices or ())


def command_lines(monkeypatch):
    parsers = []

    def keep_parser(parser, *_):
        parsers.append(parser)
        raise KeyboardInterrupt

    monkeypatch.setattr(argparse.ArgumentParser, "parse_args", keep_parser)
    cli.main([])
    stream_script.main([])
    return [line for parser in parsers for line in flags(parser)]


def routes():
    schema = create_app(None, "", "").openapi()
    for path, methods in schema["paths"].items():
        yield from (f"route {method.upper()} {path}" for method in methods)
    yield from (f"route WEBSOCKET {route.path}" for route in session.router.routes)
    for name in ("SpeechBody", "ConversionForm"):
        yield from (f"route field {name} {field}" for field in schema["components"]["schemas"][name]["properties"])


def triton_names(folder):
    for family in FAMILIES:
        for flag in ("default", "--offline", "--one-process"):
            layout = Layout(family, family, flag == "--offline", flag == "--one-process")
            write_models(layout, folder / family / flag, {}, {})
            yield from (f"triton {flag} {model.name}" for model in (folder / family / flag).iterdir())
    config = (folder / "cosyvoice3/default/cosyvoice3/config.pbtxt").read_text()
    for tensor in re.findall(r'^(input|output) \{ name: "(\w+)" data_type: (\w+) dims: (\S+)', config, re.MULTILINE):
        yield "triton " + " ".join(tensor)


def metrics(stage_gauges):
    status = SimpleNamespace(phase="ready", responses={})
    text = Metrics(status, SimpleNamespace(get=lambda *_: b"")).text().decode()
    yield from (f"metric {name} {kind}" for name, kind in re.findall(r"# TYPE (\S+) (\w+)", text))
    yield from (f"metric speechrt_stage_{name} {stage}" for stage, gauges in stage_gauges.items() for name in gauges)


def test_the_public_surface_is_the_pinned_one(engine, monkeypatch, tmp_path):
    pinned = set((ROOT / "tests/data/public_surface.txt").read_text().splitlines())
    actual = {*python_api(), *command_lines(monkeypatch), *routes(), *triton_names(tmp_path)}
    actual |= set(metrics(engine._core.gauges()))
    assert sorted(pinned - actual) == [], "these were released, and must keep working"
    assert sorted(actual - pinned) == [], "add these to tests/data/public_surface.txt, if they are meant to be public"
