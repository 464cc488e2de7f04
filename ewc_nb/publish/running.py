"""`ewc-nb check`: run notebooks under papermill, as tests that a broken solution or widget cannot pass."""

import ast
import copy
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any
from unittest.mock import patch

import nbformat
import papermill
from IPython.core.inputtransformer2 import TransformerManager
from nbclient.exceptions import CellTimeoutError, DeadKernelError
from nbclient.output_widget import OutputWidget

from ewc_nb.lessons.widgets.rehearsal import WidgetTester
from ewc_nb.publish.course_files import name_cell, read_notebook

WORDS = {"true": True, "false": False, "none": None}
# Without an import statement, so that the notebook's names stay as its author left them.
WATCH = f'__import__("importlib").import_module("{WidgetTester.__module__}").WidgetTester(get_ipython());'


def parameter_value(text: str) -> Any:
    """A Python literal, or true, false or none in any letter case. Anything else is text."""
    if text.lower() in WORDS:
        return WORDS[text.lower()]
    try:
        return ast.literal_eval(text)
    except (ValueError, SyntaxError):
        return text


def parameters_of(path: Path, notebook: Any) -> set[str]:
    """The names that its cell with the tag `parameters` sets."""
    names = set()
    for number, cell in enumerate(notebook.cells, 1):
        if cell.cell_type == "code" and "parameters" in cell.metadata.get("tags", []):
            try:
                tree = ast.parse(TransformerManager().transform_cell(cell.source))
            except SyntaxError as error:
                raise ValueError(f"{path}, cell {number}: SyntaxError: {error.msg}") from None
            names |= {n.id for n in ast.walk(tree) if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store)}
    return names


def failure_of(cell: Any) -> str:
    """Why a cell that was executed has failed, or "" if it has not."""
    if "raises-exception" in cell.metadata.get("tags", []):
        return ""
    for output in cell.get("outputs", []):
        if output.output_type == "error":
            return f"{output.ename}: {output.evalue}"
    return "It raised an error that it did not show." if cell.metadata.papermill.get("exception") else ""


# papermill's client sends an Output widget's content back to the kernel while a cell runs. That can make it miss the
# cell's reply, and wait until the time is up. The saved notebook gets that content without the message.
@patch.object(OutputWidget, "send", lambda *args, **options: None)
def run_notebook(notebook: Any, folder: Path, out: Path, parameters: Mapping[str, Any], timeout: int) -> list[str]:
    """Run a notebook with `folder` as its working folder, and save it with its outputs as the file `out`.

    Returns a line for each cell that failed. Cells are counted from 1, with the text cells.
    """
    places = {}
    notebook = copy.deepcopy(notebook)
    for number, cell in enumerate(notebook.cells, 1):
        cell.metadata["ewc_number"] = number
        places[number] = name_cell(number, cell)
    watcher = nbformat.v4.new_code_cell(WATCH, metadata={"jupyter": {"source_hidden": True}})
    notebook.cells.insert(0, watcher)
    out.parent.mkdir(parents=True, exist_ok=True)
    stopped = ""
    try:
        papermill.execute_notebook(
            notebook,
            out.resolve(),
            dict(parameters),
            kernel_name="python3",  # this environment's, whichever kernel the author had
            language="python",
            cwd=folder,
            execution_timeout=timeout,
            progress_bar=False,
        )
    except papermill.PapermillExecutionError:
        pass  # the saved notebook marks this cell, and any others that failed
    except CellTimeoutError:
        stopped = f"It did not end within {timeout} seconds."
    except DeadKernelError:
        stopped = "The kernel died."

    failures = []
    place = "before its first cell"
    for cell in read_notebook(out).cells:
        if cell.metadata.get("papermill", {}).get("start_time"):
            place = places.get(cell.metadata.get("ewc_number"), place)
            if failure_of(cell):
                failures.append(f"{place}: {failure_of(cell)}")
    if stopped:
        failures.append(f"{place}: {stopped}")  # the last cell that started
    return failures


def notebooks_in(place: Path, out: Path) -> list[Path]:
    """The notebooks in and below a folder, but for hidden ones and the executed copies in `out`."""
    if place.is_file():
        return [place]
    found = []
    for path in sorted(place.rglob("*.ipynb")):
        hidden = any(part.startswith(".") for part in path.relative_to(place).parts)
        if not hidden and not path.resolve().is_relative_to(out.resolve()):
            found.append(path)
    if not found:
        raise ValueError(f"There is no notebook in {place}.")
    return found


def check_notebooks(
    place: Path, out: Path, parameters: Mapping[str, Any], timeout: int
) -> Iterator[tuple[Path, list[str]]]:
    """Run each notebook of a folder, or one notebook, with those of the parameters that it has.

    Yields each notebook's path and its failures. The executed copies go into the folder `out`.
    """
    folder = place.parent if place.is_file() else place
    if folder.resolve().is_relative_to(out.resolve()):
        raise ValueError(f"The executed copies need a folder of their own, but {out} holds the notebooks.")
    notebooks = {path: read_notebook(path) for path in notebooks_in(place, out)}
    known = {path: parameters_of(path, notebook) for path, notebook in notebooks.items()}
    offered = set().union(*known.values())
    for name in parameters:
        if name not in offered:
            raise ValueError(
                f"No notebook in {place} has the parameter {name!r}. They have: {', '.join(sorted(offered)) or 'none'}."
            )
    copies = {path: out / path.relative_to(folder) for path in notebooks}
    for target in copies.values():
        if target.exists() and "papermill" not in read_notebook(target).metadata:
            raise ValueError(f"{target} is not an executed copy, and would be overwritten. Choose another --out.")
    for path, notebook in notebooks.items():
        its_own = {name: value for name, value in parameters.items() if name in known[path]}
        yield path, run_notebook(notebook, path.parent, copies[path], its_own, timeout)
