"""A step of `nbgrader generate_feedback`, whose own list calls every task "Test cell" or "Written response"."""

from html import escape
from typing import Any

from nbconvert.filters import strip_ansi
from nbformat.v4 import new_markdown_cell
from nbgrader.preprocessors import NbGraderPreprocessor
from nbgrader.utils import is_grade, is_solution, is_task

STYLE = "<style>#toc li:not(.late-penalty) { display: none } #tasks td:not(:last-child) { white-space: nowrap }</style>"


def row_for(cell: Any, comment: str) -> str:
    """A graded cell's name and points, with the marker's comment and the message of a test that failed."""
    about = cell.metadata.nbgrader
    errors = [strip_ansi(output.traceback[-1]) for output in cell.get("outputs", []) if output.get("traceback")]
    lines = "\n".join([comment, *errors]).strip().splitlines()
    remarks = "<br>".join(map(escape, lines))
    link = f'<a href="#{escape(about.grade_id)}">{escape(about.grade_id.replace("-", " "))}</a>'
    return f"<tr><td>{link}</td><td>{about.score:g} / {about.points:g}</td><td>{remarks}</td></tr>"


class ListTasks(NbGraderPreprocessor):
    """Starts the feedback with a table of the tasks. A task's name is the ID of its graded cell."""

    def preprocess(self, nb: Any, resources: Any) -> tuple[Any, Any]:
        rows = ["<tr><th>Task</th><th>Points</th><th>Remarks</th></tr>"]
        comment = ""
        for cell in nb.cells:
            if is_solution(cell) or is_task(cell):  # a test has no comment, and takes that of the answer above it
                comment = cell.metadata.nbgrader.comment or ""
            if is_grade(cell) or is_task(cell):
                rows.append(row_for(cell, comment))
                comment = ""
        nb.cells.insert(0, new_markdown_cell(f'{STYLE}\n\n<table id="tasks" class="table">{"".join(rows)}</table>'))
        return nb, resources
