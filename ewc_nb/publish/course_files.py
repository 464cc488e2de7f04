"""Read a course: its lessons, and the other files that go with them."""

import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import nbformat
from nbconvert.filters.markdown_mistune import InvalidNotebook

from ewc_nb.publish.folders import MANIFEST

PACKAGE = Path(__file__).parents[1]
INSTALLED = not (PACKAGE.parent / "notebooks" / "homework").is_dir()  # a checkout has the lessons beside the package
LESSONS = (PACKAGE if INSTALLED else PACKAGE.parent) / "notebooks"
TOOLS_FILES = MANIFEST, "nbgrader_config.py", "pyvenv.cfg", "conda-meta"  # in a handout, a grading or an environment


def read_notebook(path: Path) -> Any:
    """The notebook in format 4. Raises ValueError if the file is none."""
    try:
        return nbformat.read(path, as_version=4)
    except (ValueError, AttributeError, nbformat.ValidationError) as error:
        raise ValueError(f"{path.name} is not a notebook that Jupyter could open: {error}") from None


def tags(cell: Any) -> set[str]:
    return set(cell.metadata.get("tags", []))


def name_cell(number: int, cell: Any) -> str:
    """The cell's number and the start of its first line, for a message."""
    first_line = cell.source.strip().partition("\n")[0]
    return f"cell {number} ({first_line[:50]!r})"


@contextmanager
def errors_at(path: Path, number: int, cell: Any) -> Iterator[None]:
    """Name this cell in any ValueError. `number` counts from 1, with the text cells."""
    try:
        yield
    except (ValueError, InvalidNotebook) as error:
        raise ValueError(f"Nothing was written. {path.name}, {name_cell(number, cell)}: {error}") from None


def number_of(name: str) -> str:
    """A lesson's number, such as "2b" for 02b_ewc_from_scratch.ipynb. Empty for a name that has none."""
    found = re.match(r"0*(\d+([a-z](?![a-z]))?)", name)
    return found[1] if found else ""


def is_copy(path: Path) -> bool:
    """Whether it has a name that Jupyter's Duplicate gives."""
    return re.search(r"-Copy\d+$", path.stem) is not None


def in_order(paths: Iterable[Path]) -> list[Path]:
    """The lessons by their numbers, so that 10 comes after 9."""
    return sorted(paths, key=lambda path: (int(re.sub(r"\D.*", "", path.name) or 0), path.name.lstrip("0").lower()))


def lessons(course: Path = LESSONS) -> list[Path]:
    """The folder's notebooks whose names start with a number, in order, but for Jupyter's copies."""
    return in_order(path for path in course.glob("[0-9]*.ipynb") if not is_copy(path))


def holds_the_course(folder: Path) -> bool:
    """Whether the folder has lessons that use this package, with or without their solutions."""
    return any(path.is_file() and b"ewc_nb" in path.read_bytes() for path in lessons(folder))


def files_below(folder: Path, skip: tuple[Path, ...] = ()) -> Iterator[Path]:
    """The files in and below a folder, but for hidden ones, live runs, and what tools wrote there.

    skip: folders not to enter, as resolved paths.
    """
    for path in sorted(folder.iterdir()):
        if path.name.startswith((".", "__pycache__", "live-runs")):
            continue
        if path.is_file():
            yield path
        elif path.is_dir() and path.resolve() not in skip and not any((path / n).exists() for n in TOOLS_FILES):
            yield from files_below(path, (*skip, folder.resolve(), path.resolve()))  # a link may lead back up
