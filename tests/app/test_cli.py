import importlib.metadata

import pytest

from speechrt_app import cli, home


def printed_version(capsys):
    with pytest.raises(SystemExit) as stop:
        cli.main(["--version"])
    assert stop.value.code == 0
    return capsys.readouterr().out


def not_installed(name):
    raise importlib.metadata.PackageNotFoundError(name)


def test_a_source_tree_that_is_not_installed_gives_its_projects_version(capsys, monkeypatch):
    project = pytest.importorskip("tomllib").loads((home.CHECKOUT / "pyproject.toml").read_text())["project"]
    monkeypatch.setattr(importlib.metadata, "version", not_installed)
    assert printed_version(capsys) == f"speechrt {project['version']}\n"


@pytest.mark.parametrize(("lookup", "version"), [({"speechrt": "1.2.3"}.get, "1.2.3"), (not_installed, "unknown")])
def test_without_a_checkout_the_version_is_the_installed_one(capsys, monkeypatch, lookup, version):
    monkeypatch.setattr(home, "CHECKOUT", None)
    monkeypatch.setattr(importlib.metadata, "version", lookup)
    assert printed_version(capsys) == f"speechrt {version}\n"
