"""Run lessons for their pages and slides. The course's widgets draw their frames, and any other gives a still."""

import os
import sys
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from html import escape
from pathlib import Path
from typing import Any
from unittest.mock import patch

from nbclient import NotebookClient
from nbclient.exceptions import CellExecutionError, CellTimeoutError, DeadKernelError
from nbclient.output_widget import OutputWidget
from nbformat import from_dict
from nbformat.v4 import new_output
from tqdm import tqdm

from ewc_nb.experiments.devices import cores
from ewc_nb.lessons.widgets.panel import FOLDER_VARIABLE
from ewc_nb.publish.course_files import errors_at, tags
from ewc_nb.publish.folders import write_whole
from ewc_nb.publish.solutions import is_unsolved
from ewc_nb.publish.typesetting import cell_html

NOT_ON_A_PAGE = {"setup", "live", "notebook-only"}  # tags of cells about what only a kernel can do
MOST_KERNELS = 4  # each needs about a gigabyte
WIDGET = "application/vnd.jupyter.widget-view+json"


def still_of(model_id: str, client: NotebookClient) -> Iterator[Any]:
    """The outputs that show an ipywidget as it was left: its pictures and texts, and each control's value."""
    state = client.widget_state.get(model_id, {})
    for child in state.get("children", []):
        yield from still_of(child.removeprefix("IPY_MODEL_"), client)
    yield from with_stills(from_dict(state.get("outputs", [])), client)
    if state.get("_model_name") == "ImageModel":
        for buffer in client.widget_buffers.get(model_id, {}).values():
            yield new_output("display_data", {f"image/{state['format'].replace('jpg', 'jpeg')}": buffer["data"]})
    elif "value" in state or state.get("index") is not None:
        is_a_choice = isinstance(state.get("index"), int)
        value = str(state["_options_labels"][state["index"]] if is_a_choice else state.get("value", ""))
        text = value if state["_model_name"].startswith("HTML") else f"<b>{escape(value)}</b>"
        yield new_output("display_data", {"text/html": f"{escape(state.get('description', ''))} {text}"})


def with_stills(outputs: list[Any], client: NotebookClient) -> Iterator[Any]:
    for output in outputs:
        view = output.get("data", {}).get(WIDGET)
        yield from still_of(view["model_id"], client) if view else [output]


def run_cell(client: NotebookClient, cell: Any, index: int) -> None:
    """Run the cell, unless a page leaves it out. Raises ValueError if it fails."""
    if tags(cell) & NOT_ON_A_PAGE:
        cell.source = ""
    if is_unsolved(cell):  # a plain assert fails on the stub
        cell.metadata.tags = [*tags(cell) | {"raises-exception"}]
    try:
        client.execute_cell(cell, index)
    except CellExecutionError as error:
        hint = "Pages run without the solutions, so no cell may need one." if "NotImpl" in error.ename else ""
        raise ValueError(f"{error.ename}: {error.evalue or hint}") from None
    except (CellTimeoutError, DeadKernelError) as error:
        raise ValueError(str(error).partition("\n")[0]) from None
    for output in with_stills(cell.get("outputs", []), client):  # an error in a widget stops no cell
        if output.output_type == "error" and "raises-exception" not in tags(cell):
            raise ValueError(f"{output.ename}: {output.evalue}")


def run_for_page(path: Path, notebook: Any, others: dict[str, bytes], frames: str) -> None:
    """Execute the notebook beside a copy of the course's other files. The widgets' pictures go into `frames`."""
    saved_runs = {file.name: file.read_bytes() for file in path.parent.glob("live-runs*.csv")}  # need no new training
    env = os.environ | {FOLDER_VARIABLE: frames, "OMP_NUM_THREADS": "1"}
    client = NotebookClient(notebook, timeout=1800, kernel_name="python3", coalesce_streams=True)
    client.extra_arguments = ["--log-level=ERROR"]  # or each kernel prints its start-up notes
    with tempfile.TemporaryDirectory() as folder:
        for name, content in (others | saved_runs).items():
            write_whole(Path(folder, name), content)
        with client.setup_kernel(cwd=folder, env=env):
            for index, cell in enumerate(notebook.cells):
                with errors_at(path, index + 1, cell):
                    run_cell(client, cell, index)
    for cell in notebook.cells:
        if cell.cell_type == "code":
            cell.outputs = [] if is_unsolved(cell) else list(with_stills(cell.outputs, client))


# An Output widget's content would be sent back to the kernel, and the client could then miss the cell's reply.
@patch.object(OutputWidget, "send", lambda *args, **options: None)
def run_for_pages(notebooks: dict[Path, Any], others: dict[str, bytes]) -> dict[str, bytes]:
    """Execute the notebooks, and give each cell its `html`. Returns the widgets' pictures, by name."""
    with tempfile.TemporaryDirectory() as frames, ThreadPoolExecutor(min(cores(), MOST_KERNELS)) as pool:
        done = pool.map(lambda path: run_for_page(path, notebooks[path], others, frames), notebooks)
        list(tqdm(done, "Running the lessons", len(notebooks), leave=False, file=sys.stderr, disable=None))
        for path, notebook in notebooks.items():  # not in the threads, which would share nbconvert's exporter
            for number, cell in enumerate(notebook.cells, 1):
                with errors_at(path, number, cell):
                    cell.html = cell_html(cell)
        return {f"frames/{path.name}": path.read_bytes() for path in Path(frames).iterdir()}
