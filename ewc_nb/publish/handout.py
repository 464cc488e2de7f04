"""Copies of a course: for its lecturer to edit, and for students as notebooks, a site, slides or graded homework."""

import json
import re
from collections.abc import Collection
from pathlib import Path
from typing import Any

import nbformat

from ewc_nb.publish.course_files import LESSONS, errors_at, files_below, is_copy, lessons, read_notebook, tags
from ewc_nb.publish.folders import Outcome, Purpose, check_folder, purpose_of, read_manifest, write_files, write_whole
from ewc_nb.publish.links import files_used, mend_links, shown_in
from ewc_nb.publish.site import make_site
from ewc_nb.publish.slides import is_lecture, slides_as_one_file
from ewc_nb.publish.solutions import holds_solutions, is_an_answer_cell, take_out_solutions
from ewc_nb.publish.wheel import WHEEL

STAY_BEHIND = "homework", "private"  # folders of a course that no handout copies
NBGRADER_CONFIG = b"""c = get_config()
c.CourseDirectory.course_id = "ewc"
c.Execute.timeout = 300  # seconds for a cell: the sweep takes a minute on a slow laptop

# Not `raise NotImplementedError`, at which Run All would stop.
c.ClearSolutions.code_stub = {"python": "# YOUR CODE HERE\\npass"}

# Otherwise a right answer gets no points if it causes a warning.
c.IgnorePattern.enabled = True
c.IgnorePattern.pattern = "(?s)."

# Grade around cells that are deleted or copied, or that hang or crash, and tell the marker.
c.Autograde.sanitize_preprocessors.prepend(["ewc_nb.teaching.grading.RestoreCells"])

# Leave hidden tests out of the feedback, and start it with a table of the tasks.
c.GenerateFeedback.preprocessors = [
    "nbgrader.preprocessors.GetGrades",
    "nbgrader.preprocessors.ClearHiddenTests",
    "ewc_nb.teaching.feedback.ListTasks",
    "nbconvert.preprocessors.CSSHTMLHeaderPreprocessor",
]
"""


def read_lesson(path: Path, solutions: bool, source: str | None = None, for_nbgrader: bool = False) -> Any:
    """The notebook without its outputs, and with or without its solutions.

    source: the URL or file from which its set-up cell installs the package, unless the cell names one already.
    """
    notebook = read_notebook(path)
    notebook.metadata.pop("widgets", None)
    for number, cell in enumerate(notebook.cells, 1):
        if cell.cell_type == "code":
            cell.outputs = []
            cell.execution_count = None
        with errors_at(path, number, cell):
            if not solutions:
                take_out_solutions(cell, for_nbgrader)
        if source and "setup" in tags(cell):
            cell.source = cell.source.replace('SOURCE = ""', f"SOURCE = {json.dumps(source, ensure_ascii=False)}", 1)
    return notebook


def other_files(
    course: Path, out: Path, notebooks: dict[Path, Any], solutions: bool
) -> tuple[dict[str, bytes], list[str]]:
    """The files that go with these notebooks, by their path from the notebooks' folder, and notes for the lecturer.

    course: that folder, which brings all its files, or one notebook, which brings only those that it uses.
    """
    folder = next(iter(notebooks)).parent
    skip = tuple(path.resolve() for path in (out, *(folder / name for name in STAY_BEHIND)))
    all_lessons = {*notebooks, *lessons(folder)}
    paths = {path.relative_to(folder).as_posix(): path for path in files_below(folder, skip) if path not in all_lessons}
    notes = []
    if course.is_file():
        paths = files_used(notebooks[course], paths)
        notes.append('Only the files that the notebook names go with it. A string such as "data/" names a folder.')
    secret = shown_in(map(read_notebook, notebooks)) - shown_in(notebooks.values())
    files = {}
    for name, path in paths.items():
        if is_copy(path):
            notes.append(f"Left out {name}, which is a copy that Jupyter made. Rename it to hand it out.")
        elif path.suffix == ".ipynb":
            notes.append(f"Left out {name}. A lesson lies in the course's own folder, and starts with a number.")
        elif name in secret:
            notes.append(f"Left out {name}, which only a solution shows.")
        elif not solutions and holds_solutions(path):
            notes.append(f"Left out {name}, which holds solutions.")
        else:
            files[name] = path.read_bytes()
    if files:
        notes.append(f"Also copied: {', '.join(files)}. A file that students must not see belongs in private/.")
    return files, notes


def mend_all_links(notebooks: dict[Path, Any], others: Collection[str], earlier: Collection[str] = ()) -> list[str]:
    """Apply `mend_links` to every text cell. `earlier` are the lessons that stay in the handout."""
    changes = []
    for path, notebook in notebooks.items():
        for number, cell in enumerate(notebook.cells, 1):
            with errors_at(path, number, cell):
                if cell.cell_type == "markdown":
                    changes += mend_links(cell, {*(lesson.name for lesson in notebooks), *earlier}, others)
    return list(dict.fromkeys(changes))


def staying_in(folder: Path, course: Path) -> set[str]:
    """Our earlier files that stay. A whole course replaces a handout, but one notebook replaces only its own part."""
    if not course.is_file():
        return set()
    return {name for name in read_manifest(folder) if (folder / name).is_file()} - {f"{course.stem}-slides.html"}


def write_handout(
    folder: Path, course: Path = LESSONS, solutions: bool = False, html: bool = False, source: str | None = None
) -> tuple[Outcome, list[str]]:
    """Write the lessons of `course`, a folder or one notebook, as notebooks or with `html` as a site.

    Also returns sentences for the lecturer, about what was copied, left out or changed.
    """
    if html:
        purpose = Purpose.SOLVED_SITE if solutions else Purpose.SITE
        source = source or WHEEL
    else:
        purpose = Purpose.SOLVED_HANDOUT if solutions else Purpose.HANDOUT
    check_folder(folder, purpose)  # now, and not only after the minutes that a site takes
    paths = [course] if course.is_file() else lessons(course)
    if not paths:
        raise ValueError(f"There is no lesson in {course}. A lesson is a notebook whose name starts with a number.")
    notebooks = {path: read_lesson(path, solutions, source) for path in paths}
    others, notes = other_files(course, folder, notebooks, solutions)
    staying = staying_in(folder, course)
    notes += mend_all_links(notebooks, others, [Path(name).name for name in staying if name.endswith(".ipynb")])
    if html:
        files = make_site(notebooks, others, {name: folder / name for name in staying})
    else:
        files = others | {path.name: nbformat.writes(notebook).encode() for path, notebook in notebooks.items()}
    return write_files(folder, files, purpose, staying), notes


def write_homework(folder: Path, course: Path = LESSONS, source: str | None = None) -> tuple[Outcome, list[str]]:
    """Write a course folder for nbgrader, with an assignment for each notebook in the course's folder `homework`.

    It holds the solutions, and nbgrader makes the students' copy.
    """
    paths = [course] if course.is_file() else sorted(course.glob("homework/*.ipynb"))
    notebooks = {path: read_lesson(path, True, source) for path in paths if not is_copy(path)}
    if not notebooks:
        raise ValueError(f"There is no notebook in {course / 'homework'}. `ewc-nb new DIR` makes a copy of ours.")
    for path in notebooks:
        if not re.fullmatch(r"\w([\w .-]*\w)?\.ipynb", path.name):  # nbgrader takes other signs for a pattern
            raise ValueError(f"nbgrader would not find {path.name}. Name it with letters, digits, - and _ only.")
    # nbgrader would publish a solution whose markers are mistyped, and this refuses it.
    students_copies = {path: read_lesson(path, False, for_nbgrader=True) for path in notebooks}
    others, notes = other_files(course, folder, students_copies, solutions=False)
    files = {"nbgrader_config.py": NBGRADER_CONFIG}
    for path, notebook in notebooks.items():
        for cell in filter(is_an_answer_cell, notebook.cells):
            cell.pop("attachments", None)  # nbgrader would hand out the images of a model answer
        assignment = others | {path.name: nbformat.writes(notebook).encode()}
        files |= {f"source/{path.stem}/{name}": content for name, content in assignment.items()}
    return write_files(folder, files, Purpose.GRADING, staying_in(folder, course)), notes


def copy_lessons(folder: Path) -> bool:
    """Copy our course into the folder as it is, unless the folder has notebooks or another purpose.

    Returns whether it was copied.
    """
    has_notebooks = folder.is_dir() and any(path.suffix == ".ipynb" for path in files_below(folder))
    if has_notebooks or purpose_of(folder) not in (None, Purpose.SOURCE):
        return False
    if not lessons():
        raise ValueError("This install of ewc-nb has no lessons. Name the folder that holds your notebooks.")
    files = {path.relative_to(LESSONS).as_posix(): path.read_bytes() for path in files_below(LESSONS)}
    new = [folder / name for name in files if not (folder / name).exists()]
    try:
        write_files(folder, files, Purpose.SOURCE)
    except (OSError, KeyboardInterrupt):
        for path in new:  # or the next try would take a part of the course for all of it
            path.unlink(missing_ok=True)
        raise
    return True


def write_slides(file: Path, course: Path) -> Path:
    """Run the course's lecture, write its slides to `file`, and return the lecture. Replaces only slides of ours."""
    if file.suffix != ".html" or file.is_dir():
        raise ValueError(f"The slides are one file. Give it a name such as lecture.html, not {file}.")
    if file.exists() and b'content="ewc-nb slides"' not in file.read_bytes():
        raise ValueError(f"{file} exists, and holds no slides of ours. Choose another name.")
    lectures = (path for path in lessons(course) if is_lecture(read_notebook(path)))
    lecture = course if course.is_file() else next(lectures, None)
    if lecture is None:
        raise ValueError(f"No lesson in {course} has a Question or a slide type. After --from, name the notebook.")
    notebooks = {lecture: read_lesson(lecture, solutions=False)}
    others, _ = other_files(course, file, notebooks, solutions=False)
    mend_all_links(notebooks, others)  # the other lessons' pages are not here
    write_whole(file, slides_as_one_file(lecture, notebooks[lecture], others))
    return lecture
