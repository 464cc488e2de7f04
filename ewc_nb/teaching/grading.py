"""The first step of `nbgrader autograde`, which gives a submission the cells of the assignment, each of them once."""

import uuid
from pathlib import Path
from typing import Any

from nbformat.v4 import new_markdown_cell
from nbgrader.coursedir import CourseDirectory
from nbgrader.preprocessors import Execute, NbGraderPreprocessor

from ewc_nb.publish.course_files import read_notebook
from ewc_nb.teaching.executing import NOTE, ExecuteToTheEnd

PUT_BACK = NOTE + "the cell `{}` was missing from the submission, and has been put back."
NO_ANSWER = NOTE + "the answer cell `{}` was missing from the submission. Look for the answer nearby."
COPIED = NOTE + "the next cell is a copy of the cell `{}`, and has no points of its own."
# Formgrader and the feedback leave no space between the columns of a table, such as the rubric.
TABLE_STYLE = "<style>.rendered_html th, .rendered_html td { padding: 0.3em 0.8em; vertical-align: top }</style>"


def grade_id(cell: Any) -> str | None:
    """The name by which nbgrader knows the cell, if it does."""
    return cell.metadata.get("nbgrader", {}).get("grade_id")


def copy_to_grade(copies: list[Any], original: Any) -> Any:
    """The last copy of an answer cell that was filled in, or the last copy of another cell that was left as it is."""
    changed = [cell for cell in copies if cell.source != original.source]
    unchanged = [cell for cell in copies if cell.source == original.source]
    preferred = changed if original.metadata.nbgrader.solution else unchanged
    return (preferred or copies)[-1]


def in_place_of(cell: Any, name: str) -> list[Any]:
    """The cells to insert for a missing cell of the released notebook."""
    if not cell.metadata.nbgrader.solution:
        return [new_markdown_cell(PUT_BACK.format(name)), cell] if cell.cell_type == "code" else [cell]
    # Not the stub, which would replace a function that the student wrote elsewhere.
    # A changed cell also makes Formgrader ask for a mark.
    cell.source = NO_ANSWER.format(name) if cell.cell_type == "markdown" else f"# {NO_ANSWER.format(name)}"
    return [cell]


class RestoreCells(NbGraderPreprocessor):
    """Puts back deleted cells, and takes all of nbgrader's metadata from the released notebook.

    nbgrader itself stops the whole class at a copied cell or at damaged metadata.
    Its `add_missing_cells` raises a KeyError if the missing cell comes after a read-only one.
    """

    def preprocess(self, nb: Any, resources: Any) -> tuple[Any, Any]:
        # Here and not in nbgrader_config.py, since a lecturer's edited copy of that names only this class.
        autograde: Any = self.parent.parent
        steps = autograde.autograde_preprocessors
        autograde.autograde_preprocessors = [ExecuteToTheEnd if step is Execute else step for step in steps]

        about = resources["nbgrader"]
        course = CourseDirectory(config=self.config)
        folder = Path(course.format_path(course.release_directory, ".", about["assignment"]))
        released = read_notebook(folder / f"{about['notebook']}.ipynb")

        copies_by_name: dict[str | None, list[Any]] = {}
        nb.nbformat_minor = max(nb.nbformat_minor, 5)  # which has cell ids
        for cell in nb.cells:
            cell.id = uuid.uuid4().hex  # so that no two cells are equal
            copies_by_name.setdefault(grade_id(cell), []).append(cell)
            cell.metadata.pop("nbgrader", None)

        # From the end, so that a restored cell goes below any cells of the student's own that it may need.
        place = len(nb.cells)
        for original in reversed(released.cells):
            name = grade_id(original)
            if name is None:
                continue
            copies = copies_by_name.get(name)
            if not copies:
                self.log.warning("The cell '%s' is missing from the submission of %s.", name, about["student"])
                original.id = uuid.uuid4().hex
                nb.cells[place:place] = in_place_of(original, name)
                continue
            graded = copy_to_grade(copies, original)
            graded.metadata = original.metadata
            copies.remove(graded)
            for cell in copies:
                self.log.warning("The cell '%s' has a copy in the submission of %s.", name, about["student"])
                nb.cells.insert(nb.cells.index(cell), new_markdown_cell(COPIED.format(name)))
            place = nb.cells.index(graded)
        nb.cells.append(new_markdown_cell(TABLE_STYLE))
        return nb, resources
