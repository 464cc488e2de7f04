"""Run the lessons and save them as they are committed: python scripts/refresh_notebooks.py [NOTEBOOK ...]"""

import sys
import tempfile
from pathlib import Path

import nbformat
import papermill

from ewc_nb.publish.handout import lessons

WIDGET_VIEW = "application/vnd.jupyter.widget-view+json"
FOLDED = {"jupyter": {"source_hidden": True}, "cellView": "form"}  # for JupyterLab, and for Colab


def refresh(path: Path) -> None:
    """Without widget state, which GitHub refuses. Each widget's still picture stays."""
    with tempfile.TemporaryDirectory() as folder:  # which holds no earlier live runs
        notebook = papermill.execute_notebook(
            path.resolve(), None, execution_timeout=600, progress_bar=False, cwd=folder
        )
    notebook.metadata = {"kernelspec": notebook.metadata.kernelspec, "language_info": {"name": "python"}}
    for cell in notebook.cells:
        cell.metadata = {"tags": tags} if (tags := cell.metadata.get("tags")) else {}
        if "folded" in (tags or ()):
            cell.metadata.update(FOLDED)
        for output in cell.get("outputs", []):
            output.get("data", {}).pop(WIDGET_VIEW, None)
            if output.get("name") == "stderr":
                sys.exit(f"{path.name} is not saved, because a cell warned:\n{output.text}")
    nbformat.write(notebook, path)
    print(f"{path.name}: {path.stat().st_size / 1e6:.2f} MB")


if __name__ == "__main__":
    for lesson in map(Path, sys.argv[1:] or lessons()):
        refresh(lesson)
