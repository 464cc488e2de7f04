"""Importing the package is light, and each public name explains itself. import-linter holds the layers."""

import inspect
import re
import sys

import pytest

import ewc_nb
from ewc_nb import course
from helpers import ROOT, run

PUBLIC = {name: value for name, value in vars(course).items() if not name.startswith("_")}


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
    assert text
    assert not text.startswith(f"{name}(")  # what a dataclass gets for lack of one
    arguments = inspect.signature(value).parameters if callable(value) else []
    assert [argument for argument in arguments if not re.search(rf"\b{argument}\b", text)] == []
