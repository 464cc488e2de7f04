"""A step of `nbgrader autograde`. Lecturers' copies of nbgrader_config.py name this module, so it must not move."""

import uuid
from pathlib import Path
from typing import Any

from nbformat.v4 import new_markdown_cell
from nbgrader.coursedir import CourseDirectory
from nbgrader.preprocessors import NbGraderPreprocessor

from ewc_nb.publish.course_files import read_notebook

PUT_BACK = "**To the marker:** the cell `{}` was missing from the submission, and has been put back."
NO_ANSWER = "**To the marker:** the answer cell `{}` was missing from the submission. Look for the answer nearby."


def grade_id(cell: Any) -> str | None:
    """The name by which nbgrader knows the cell, if it does."""
    return cell.metadata.get("nbgrader", {}).get("grade_id")


class RestoreCells(NbGraderPreprocessor):
    """Puts back each cell of the assignment that a submission lacks, so that a deleted test still gives its points.

    nbgrader's own `add_missing_cells` raises a KeyError if the missing cell comes after a read-only one.
    """

    def preprocess(self, nb: Any, resources: Any) -> tuple[Any, Any]:
        about = resources["nbgrader"]
        course = CourseDirectory(config=self.config)
        folder = Path(course.format_path(course.release_directory, ".", about["assignment"]))
        released = read_notebook(folder / f"{about['notebook']}.ipynb")
        # From the end, so that a cell goes below any cells of the student's own that it may need.
        place = len(nb.cells)
        for cell in reversed(released.cells):
            name = grade_id(cell)
            if name is None:
                continue
            present = [grade_id(other) for other in nb.cells]
            if name in present:
                place = present.index(name)
                continue
            self.log.warning("The cell '%s' is missing from the submission of %s.", name, about["student"])
            restored = self.in_place_of(cell, name)
            nb.cells[place:place] = restored
            for new in restored:
                new.pop("id", None)
                if nb.nbformat_minor >= 5:
                    new.id = uuid.uuid4().hex  # the old one may still be in use
        return nb, resources

    @staticmethod
    def in_place_of(cell: Any, name: str) -> list[Any]:
        """The cells to insert for a missing cell of the released notebook."""
        if not cell.metadata.nbgrader.solution:
            return [new_markdown_cell(PUT_BACK.format(name)), cell] if cell.cell_type == "code" else [cell]
        # Not the stub, which would replace a function that the student wrote elsewhere.
        # A changed cell also makes Formgrader ask for a mark.
        cell.source = NO_ANSWER.format(name) if cell.cell_type == "markdown" else f"# {NO_ANSWER.format(name)}"
        return [cell]
