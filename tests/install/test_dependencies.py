"""Checks pyproject.toml against what the source imports and subclasses."""

import ast
import importlib.metadata
import sys

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tests.support import ROOT

PROJECT = pytest.importorskip("tomllib").loads((ROOT / "pyproject.toml").read_text())
PACKAGES = [ROOT / folder for folder in PROJECT["tool"]["hatch"]["build"]["targets"]["wheel"]["packages"]]
EXTRAS = PROJECT["project"]["optional-dependencies"]
DEPENDENCIES = PROJECT["tool"]["hatch"]["metadata"]["hooks"]["custom"]["dependencies"]
#: These modules come with a program or a build, and not with a package that we could require.
PROVIDED = {
    "triton_python_backend_utils",  # Triton's Python backend has it.
    "triton",  # A CUDA build of torch brings the one release that fits it.
}


@pytest.fixture(scope="module")
def trees():
    return [ast.parse(file.read_text("utf-8")) for package in PACKAGES for file in package.rglob("*.py")]


@pytest.fixture(scope="module")
def requirement_of():
    """Returns a function that gives the requirement through which users get a module, or None if there is none."""
    lines = [*DEPENDENCIES, *(line for extra, lines in EXTRAS.items() if extra != "dev" for line in lines)]
    declared = {canonicalize_name(requirement.name): requirement for requirement in map(Requirement, lines)}
    providers = importlib.metadata.packages_distributions()

    def find(module):
        names = map(canonicalize_name, [module, *providers.get(module, [])])
        return next((declared[name] for name in names if name in declared), None)

    return find


def foreign_imports(tree):
    """Returns each name that a file imports from another project, with the top-level module that it comes from."""
    pairs = []
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            pairs += [(alias.asname or alias.name.partition(".")[0], alias.name) for alias in node.names]
        elif isinstance(node, ast.ImportFrom) and not node.level:
            pairs += [(alias.asname or alias.name, node.module) for alias in node.names]
    known = {*sys.stdlib_module_names, *PROVIDED, *(package.name for package in PACKAGES)}
    return {(name, module) for name, path in pairs if (module := path.partition(".")[0]) not in known}


def test_every_import_is_declared(trees, requirement_of):
    modules = {module for tree in trees for _, module in foreign_imports(tree)}
    assert {"torch", "grpc", "yaml"} <= modules
    assert {module for module in modules if requirement_of(module) is None} == set()


def test_every_library_that_we_subclass_has_an_upper_bound(trees, requirement_of):
    modules = set()
    for tree in trees:
        bases = (base for node in ast.walk(tree) if isinstance(node, ast.ClassDef) for base in node.bases)
        names = {ast.unparse(base).partition(".")[0] for base in bases}
        modules |= {module for name, module in foreign_imports(tree) if name in names}
    assert {"uvicorn", "h11"} <= modules
    operators = {module: {clause.operator for clause in requirement_of(module).specifier} for module in modules}
    assert [module for module in modules if not operators[module] & {"<", "=="}] == []
