"""The package's shape: which way its imports run, and that each public name explains itself."""

import ast
import inspect
import re
import sys
from graphlib import TopologicalSorter

import pytest

import ewc_nb
from ewc_nb import course
from helpers import ROOT, run

PUBLIC = {name: value for name, value in vars(course).items() if not name.startswith("_")}


def imports():
    """For each of the package's files, those that it imports, also inside a function."""
    modules = {".".join(path.relative_to(ROOT).with_suffix("").parts): path for path in ROOT.glob("ewc_nb/**/*.py")}
    modules["ewc_nb"] = ROOT / "ewc_nb/__init__.py"
    found = {}
    for path in modules.values():
        names = set()
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            if isinstance(node, ast.Import):
                names |= {alias.name for alias in node.names}
            elif isinstance(node, ast.ImportFrom):
                assert node.level == 0, f"{path} has a relative import"
                names |= {node.module, *(f"{node.module}.{alias.name}" for alias in node.names)}
        found[path] = {modules[name] for name in names if name in modules}
    return found


def test_no_files_import_each_other_in_a_circle():
    graph = imports()
    assert len(list(TopologicalSorter(graph).static_order())) == len(graph)  # it raises for a circle


def test_importing_the_package_loads_torch_alone():
    heavy = "{'pandas', 'matplotlib', 'ipywidgets', 'sklearn', 'torchvision'}"
    assert run(sys.executable, "-c", f"import sys, ewc_nb; print({heavy} & set(sys.modules))") == "set()\n"


def test_the_reference_lists_every_public_name():
    code = " ".join(re.findall("`([^`\n]+)`", (ROOT / "docs/reference.md").read_text("utf-8")))
    assert set(ewc_nb.__all__) <= set(PUBLIC)
    assert [name for name in PUBLIC if not re.search(rf"\b{name}\b", code)] == []


@pytest.mark.parametrize("name", PUBLIC)
def test_a_public_name_has_a_docstring_that_names_each_of_its_arguments(name):
    value = PUBLIC[name]
    text = value.__doc__ or ""
    assert len(text) > 60
    assert not text.startswith(f"{name}(")  # what a dataclass gets for lack of one
    arguments = inspect.signature(value).parameters if callable(value) else []
    assert [argument for argument in arguments if not re.search(rf"\b{argument}\b", text)] == []
