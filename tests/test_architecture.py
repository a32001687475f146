"""Imports run one way, and the public names are deliberate."""

import ast
import pkgutil

import pytest

import planner
from tests.support.corpus import ROOT

# Each layer may import only those before it.
LAYERS = [
    "_native",
    "pytorch_internals",
    "core",
    "formats",
    "passes",
    "strategies",
    "allocators",
    "recording",
    "execution",
    "diagnosis",
    "report",
    "cli",
]


def imported_layers(path):
    for node in ast.walk(ast.parse(path.read_text())):
        names = [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
        if isinstance(node, ast.ImportFrom):
            names = [f"{node.module}.{alias.name}" for alias in node.names]
        yield from ([*name.split("."), ""][1] for name in names if name.split(".")[0] == "planner")


@pytest.mark.parametrize("layer", LAYERS)
def test_imports_run_one_way(layer):
    allowed = set(LAYERS[: LAYERS.index(layer) + 1])
    for path in (ROOT / "planner" / layer).rglob("*.py"):
        assert set(imported_layers(path)) <= allowed, path


def test_no_public_name_is_also_a_submodule():
    submodules = {found.name for found in pkgutil.iter_modules(planner.__path__)}
    assert submodules.isdisjoint(planner.__all__)


def test_every_public_name_is_documented():
    manual = (ROOT / "docs/api.md").read_text()
    assert [name for name in planner.__all__ if f"`{name}" not in manual] == []
