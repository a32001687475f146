"""PyTorch's private names stay in one package, and our public names are deliberate."""

import ast
import pkgutil

import planner
from tests.support.corpus import ROOT

SOURCES = sorted((ROOT / "planner").rglob("*.py"))
# Of the standard library and of transformers.
OTHERS = {"_asdict", "_replace", "_fields", "_make", "_getframe", "_native"}
OTHERS |= {"_from_config", "_get_dtype_plan"}


def is_private(name):
    return name.startswith("_") and not name.startswith("__")


def foreign_private_names(source):
    """Those that it takes from another module, or from an object, and does not define itself."""
    nodes = list(ast.walk(ast.parse(source)))
    own = {node.name for node in nodes if isinstance(node, ast.FunctionDef | ast.ClassDef)}
    for node in nodes:
        if isinstance(node, ast.Attribute) and ast.unparse(node.value) not in (
            "self",
            "cls",
            "super()",
        ):
            names = [node.attr]
        elif isinstance(node, ast.Import | ast.ImportFrom):
            paths = [f"{getattr(node, 'module', '')}.{alias.name}" for alias in node.names]
            names = [part for path in paths if "planner" not in path for part in path.split(".")]
        else:
            continue
        yield from (name for name in names if is_private(name) and name not in own | OTHERS)


def test_private_names_are_recognised():
    source = "import torch._dynamo\nfrom torch._C import x\ntensor._base\nself._mine"
    assert sorted(foreign_private_names(source)) == ["_C", "_base", "_dynamo"]


def test_pytorchs_private_names_are_in_one_package():
    found = {
        str(path.relative_to(ROOT)): names
        for path in SOURCES
        if "pytorch_internals" not in path.parts
        and "torch" in (source := path.read_text())
        and (names := set(foreign_private_names(source)))
    }
    assert found == {}


def test_no_public_name_is_also_a_submodule():
    submodules = {found.name for found in pkgutil.iter_modules(planner.__path__)}
    assert submodules.isdisjoint(planner.__all__)


def test_every_public_name_is_there_and_listed():
    assert all(callable(getattr(planner, name)) for name in planner.__all__)
    assert set(planner.__all__) <= set(dir(planner))
    assert not hasattr(planner, "explian")


def test_every_public_name_is_documented():
    manual = (ROOT / "docs/api.md").read_text()
    assert [name for name in planner.__all__ if f"`{name}" not in manual] == []
