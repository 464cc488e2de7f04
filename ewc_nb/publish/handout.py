"""Copies of a course: for its lecturer to edit, and for students as notebooks, a site, slides or graded homework."""

import base64
import json
import mimetypes
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import quote

import nbformat

from ewc_nb.publish.course_files import (
    LESSONS,
    STAY_BEHIND,
    errors_at,
    files_below,
    files_named,
    holds_the_course,
    is_copy,
    lessons,
    mend_links,
    read_notebook,
)
from ewc_nb.publish.folders import Purpose, check_folder, purpose_of, write_files, write_whole
from ewc_nb.publish.site import WHEEL, make_pages, run_for_pages, title_of
from ewc_nb.publish.solutions import holds_solutions, is_an_answer_cell, take_out_solutions, without_solutions
from ewc_nb.publish.typesetting import deck_page, is_lecture

NBGRADER_CONFIG = b"""c = get_config()
c.CourseDirectory.course_id = "ewc"
c.Execute.timeout = 900  # for a cell: the sweep takes a minute on a slow laptop

# Otherwise a right answer gets no points if it causes a warning.
c.IgnorePattern.enabled = True
c.IgnorePattern.pattern = "(?s)."

# Put back the cells that a student has deleted, and tell the marker.
c.Autograde.sanitize_preprocessors.prepend(["ewc_nb.teaching.grading.RestoreCells"])
"""
OUR_MARK = b'<meta name="generator" content="ewc-nb slides">'  # as deck.html has it


@dataclass(frozen=True)
class Outcome:
    """What a handout did."""

    written: list[Path]
    kept: list[Path]  # left as they are, since they are not as we wrote them
    notes: list[str]  # sentences for the lecturer, about what was copied, left out or changed


def set_source(notebook: Any, source: str) -> None:
    """Make the notebook's set-up cell install the package from this URL or file, unless it names one already."""
    for cell in notebook.cells:
        if "setup" in cell.metadata.get("tags", []):
            cell.source = cell.source.replace('SOURCE = ""', f"SOURCE = {json.dumps(source, ensure_ascii=False)}", 1)


def read_lesson(path: Path, solutions: bool, source: str | None = None) -> Any:
    """The notebook without its outputs, and with or without its solutions. `source` is as in `set_source`."""
    notebook = read_notebook(path)
    notebook.metadata.pop("widgets", None)
    for number, cell in enumerate(notebook.cells, 1):
        if cell.cell_type == "code":
            cell.outputs = []
            cell.execution_count = None
        with errors_at(path, number, cell):
            if not solutions:
                take_out_solutions(cell)
    if source:
        set_source(notebook, source)
    return notebook


def check_apart(folder: Path, course: Path) -> None:
    """Raise ValueError if the course does not exist, or if writing to the folder could change it."""
    if not course.exists():
        raise ValueError(f"There is no {course}. After --from, name the folder of your lessons.")
    if course.resolve().is_relative_to(folder.resolve()):
        raise ValueError(f"Nothing was written. {folder} holds the lessons themselves. Name another folder.")


def named_in(notebooks: Iterable[Any]) -> set[str]:
    """The local files that the notebooks' text cells show or link to."""
    cells = (cell for notebook in notebooks for cell in notebook.cells if cell.cell_type == "markdown")
    return {name for cell in cells for name in files_named(cell.source)}


def other_files(
    course: Path, out: Path, notebooks: dict[Path, Any], solutions: bool
) -> tuple[dict[str, bytes], list[str]]:
    """The files that go with these notebooks, by their path from the folder `course`, and notes about them."""
    solved = [read_notebook(path) for path in notebooks]
    secret = named_in(solved) - named_in(notebooks.values())
    files = {}
    notes = []
    numbered = lessons(course)
    skip = tuple(path.resolve() for path in (out, *(course / name for name in STAY_BEHIND)))
    for path in files_below(course, skip):
        name = path.relative_to(course).as_posix()
        if path in notebooks or path in numbered:
            continue
        if is_copy(path):
            notes.append(f"Left out {name}, which is a copy that Jupyter made. Rename it to hand it out.")
        elif path.suffix == ".ipynb":
            notes.append(f"Left out {name}. A lesson lies in the course's own folder, and starts with a number.")
        elif name in secret:
            notes.append(f"Left out {name}, which only a solution shows.")
        elif not solutions and holds_solutions(name, path.read_bytes()):
            notes.append(f"Left out {name}, which holds solutions.")
        else:
            files[name] = path.read_bytes()
    if files:
        notes.append(f"Also copied: {', '.join(files)}. A file that students must not see belongs in private/.")
    return files, notes


def mend_all_links(notebooks: dict[Path, Any], others: dict[str, bytes]) -> list[str]:
    """Apply `mend_links` to every text cell. Returns a sentence for each change."""
    changes = []
    for path, notebook in notebooks.items():
        for number, cell in enumerate(notebook.cells, 1):
            with errors_at(path, number, cell):
                if cell.cell_type == "markdown":
                    changes += mend_links(cell, [lesson.name for lesson in notebooks], others)
    return list(dict.fromkeys(changes))


def write_handout(
    folder: Path, course: Path = LESSONS, solutions: bool = False, html: bool = False, source: str | None = None
) -> Outcome:
    """Write the lessons of `course`, a folder or one notebook, as notebooks or with `html` as a site."""
    if html:
        purpose = Purpose.SOLVED_SITE if solutions else Purpose.SITE
    else:
        purpose = Purpose.SOLVED_HANDOUT if solutions else Purpose.HANDOUT
    check_apart(folder, course)
    check_folder(folder, purpose)  # now, and not only after the minutes that a site takes
    paths = [course] if course.is_file() else lessons(course)
    if not paths:
        raise ValueError(f"There is no lesson in {course}. A lesson is a notebook whose name starts with a number.")
    notebooks = {path: read_lesson(path, solutions, source) for path in paths}
    others, notes = other_files(paths[0].parent, folder, notebooks, solutions)
    notes += mend_all_links(notebooks, others)
    if html:
        for notebook in notebooks.values():
            set_source(notebook, WHEEL)
        files = make_pages(notebooks, others, solutions, source)
    else:
        files = others | {path.name: nbformat.writes(notebook).encode() for path, notebook in notebooks.items()}
    return Outcome(*write_files(folder, files, purpose), notes)


def as_nbgrader_releases(path: Path) -> Any:
    """The homework without its answers, to check it: nbgrader would publish a solution whose markers are mistyped."""
    notebook = read_notebook(path)
    for number, cell in enumerate(notebook.cells, 1):
        with errors_at(path, number, cell):
            cell.source = without_solutions(cell, for_nbgrader=True)
        if is_an_answer_cell(cell):
            cell.source = ""
    return notebook


def write_homework(folder: Path, course: Path = LESSONS, source: str | None = None) -> Outcome:
    """Write a course folder for nbgrader, with an assignment for each notebook in the course's folder `homework`.

    It holds the solutions, and nbgrader makes the students' copy.
    """
    check_apart(folder, course)
    paths = [course] if course.is_file() else sorted(course.glob("homework/*.ipynb"))
    notebooks = {path: read_lesson(path, True, source) for path in paths if not is_copy(path)}
    if not notebooks:
        raise ValueError(
            f"There is no notebook in {course / 'homework'}. `ewc-nb lab NEW-FOLDER` makes a copy of ours."
        )
    students_copies = {path: as_nbgrader_releases(path) for path in notebooks}
    others, notes = other_files(paths[0].parent, folder, students_copies, solutions=False)
    files = {"nbgrader_config.py": NBGRADER_CONFIG}
    for path, notebook in notebooks.items():
        for cell in filter(is_an_answer_cell, notebook.cells):
            cell.pop("attachments", None)  # nbgrader would hand out the images of a model answer
        assignment = others | {path.name: nbformat.writes(notebook).encode()}
        files |= {f"source/{path.stem}/{name}": content for name, content in assignment.items()}
    return Outcome(*write_files(folder, files, Purpose.GRADING), notes)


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


def own_copies_near(folder: Path) -> list[Path]:
    """The copies of the course with solutions, other than handouts, that are this folder or lie directly in it."""
    places = [folder, *sorted({path.parent for path in folder.glob("*/[0-9]*.ipynb")})]
    return [
        place
        for place in places
        if place.resolve() != LESSONS.resolve()
        and purpose_of(place) in (None, Purpose.SOURCE)
        and holds_the_course(place)
        and any(holds_solutions(path.name, path.read_bytes()) for path in lessons(place))
    ]


# The lecture's slides, as one file that holds its own pictures


def find_lecture(course: Path) -> Path:
    """The notebook that `course` names, or else the first lesson in that folder that has a question."""
    if course.is_file():
        return course
    if not course.exists():
        raise ValueError(f"There is no {course}. After --from, name your lecture or the folder of your lessons.")
    for path in lessons(course):
        if is_lecture(read_notebook(path)):
            return path
    raise ValueError(f"No lesson in {course} has a cell with the tag `question`. After --from, name the notebook.")


def with_pictures_inside(page: str, files: dict[str, bytes]) -> str:
    """The page, with each picture's content in place of its name."""
    for name, content in files.items():
        kind = "image/webp" if name.endswith(".webp") else mimetypes.guess_type(name)[0] or ""
        if kind.startswith("image/"):
            address = f"data:{kind};base64,{base64.b64encode(content).decode()}"
            for written in (name, quote(name)):
                page = page.replace(written, address)
    return page


def write_slides(file: Path, lecture: Path) -> None:
    """Run the notebook `lecture`, and write its slides to `file`. Replaces only slides that we wrote."""
    if file.suffix != ".html" or file.is_dir():
        raise ValueError(f"The slides are one file. Give it a name such as lecture.html, not {file}.")
    if file.exists() and OUR_MARK not in file.read_bytes():
        raise ValueError(f"{file} exists, and holds no slides of ours. Choose another name.")
    notebooks = {lecture: read_lesson(lecture, solutions=False)}
    others, _ = other_files(lecture.parent, file, notebooks, solutions=False)
    mend_all_links(notebooks, others)  # the other lessons' pages are not here
    files = run_for_pages(notebooks, others) | {f"notebooks/{name}": content for name, content in others.items()}
    page = deck_page(title_of(lecture, notebooks[lecture]), notebooks[lecture])
    write_whole(file, with_pictures_inside(page, files).encode())
