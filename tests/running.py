"""Run a notebook as `ewc-nb check` does. Our own lessons must also give no warning."""

import json
import os
import re
from pathlib import Path
from unittest.mock import patch

import nbformat

from ewc_nb.publish.course_files import tags
from ewc_nb.publish.executing import NOT_ON_A_PAGE
from ewc_nb.publish.running import run_notebook
from helpers import ROOT


def outputs_of(notebook, tag=None):
    cells = [cell for cell in notebook.cells if tag is None or tag in cell.metadata.get("tags", [])]
    return [output for cell in cells for output in cell.get("outputs", [])]


def verdicts(notebook):
    return {output.data["text/plain"][0] for output in outputs_of(notebook, "exercise") if is_verdict(output)}


def is_verdict(output):
    return "image/png" not in output.data


def assert_solved(notebook):
    """The lecture has questions in place of exercises."""
    assert verdicts(notebook) == (set() if outputs_of(notebook, "question") else {"✓"})


def assert_clean(notebook):
    assert [output.text for output in outputs_of(notebook) if output.get("name") == "stderr"] == []
    state = json.dumps(notebook.metadata.get("widgets", {}))
    assert not re.search(r'class=\\"ewc-(error|warning)', state)
    assert '"output_type": "error"' not in state


def assert_shows_its_live_sweep(notebook, outcome):
    said, *_, table = outputs_of(notebook, "live")
    assert outcome in said.text
    assert "EXACT" in table.data["text/html"]


def execute(notebook, folder, **parameters):
    """notebook: one in memory, or its path. EWC_NB_EXECUTED names a folder that keeps the executed notebooks."""
    if isinstance(notebook, Path):
        notebook = nbformat.read(notebook, 4)
    out = ROOT / (os.environ.get("EWC_NB_EXECUTED") or folder) / folder.name / "executed.ipynb"
    with patch.dict(os.environ, OMP_NUM_THREADS="1"):  # another test has the other core
        failures = run_notebook(notebook, folder, out, parameters, timeout=900)
    assert not failures, "\n".join([*failures, *tracebacks(out)])
    executed = nbformat.read(out, 4)
    assert_clean(executed)
    return executed


def use_saved_outputs(path, notebook, others, frames):
    """In place of `run_for_page`, which takes minutes for our lessons."""
    for cell, saved in zip(notebook.cells, nbformat.read(path, 4).cells, strict=True):
        cell.get("outputs", []).extend(saved.get("outputs", []))
        if tags(cell) & NOT_ON_A_PAGE:
            cell.source = ""


def tracebacks(path):
    lines = [line for output in outputs_of(nbformat.read(path, 4)) for line in output.get("traceback", [])]
    return [re.sub(r"\x1b\[[\d;]*m", "", line) for line in lines]
