"""Read a course: its lessons, the other files that go with them, and the links between those."""

import posixpath
import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote

import nbformat
from bs4 import BeautifulSoup
from nbconvert.filters.markdown_mistune import markdown2html_mistune

from ewc_nb.publish.folders import MANIFEST

PACKAGE = Path(__file__).parents[1]
INSTALLED = not (PACKAGE.parent / "notebooks" / "homework").is_dir()  # a checkout has the lessons beside the package
LESSONS = (PACKAGE if INSTALLED else PACKAGE.parent) / "notebooks"
STAY_BEHIND = "homework", "private"  # folders of a course that no handout copies


def read_notebook(path: Path) -> Any:
    """The notebook in format 4. Raises ValueError if the file is none."""
    try:
        return nbformat.read(path, as_version=4)
    except (ValueError, AttributeError, nbformat.ValidationError) as error:
        raise ValueError(f"{path.name} is not a notebook that Jupyter could open: {error}") from None


def name_cell(number: int, cell: Any) -> str:
    """The cell's number and the start of its first line, for a message."""
    first_line = cell.source.strip().partition("\n")[0]
    return f"cell {number} ({first_line[:50]!r})"


@contextmanager
def errors_at(path: Path, number: int, cell: Any) -> Iterator[None]:
    """Name this cell in any ValueError. `number` counts from 1, with the text cells."""
    try:
        yield
    except ValueError as error:
        raise ValueError(f"Nothing was written. {path.name}, {name_cell(number, cell)}: {error}") from None


def number_of(name: str) -> str:
    """A lesson's number, such as "2b" for 02b_ewc_from_scratch.ipynb. Empty for a name that has none."""
    found = re.match(r"0*(\d+([a-z](?![a-z]))?)", name)
    return found[1] if found else ""


def is_copy(path: Path) -> bool:
    """Whether it has a name that Jupyter's Duplicate gives."""
    return re.search(r"-Copy\d+$", path.stem) is not None


def lessons(course: Path = LESSONS) -> list[Path]:
    """The folder's notebooks whose names start with a number, in order, but for Jupyter's copies."""

    def order(path: Path) -> tuple[int, str, str]:
        number = number_of(path.name)
        return int(re.sub(r"\D", "", number)), number, path.name

    return sorted((path for path in course.glob("[0-9]*.ipynb") if not is_copy(path)), key=order)


def holds_the_course(folder: Path) -> bool:
    """Whether the folder has lessons that use this package, with or without their solutions."""
    return any(path.is_file() and b"ewc_nb" in path.read_bytes() for path in lessons(folder))


def is_a_tools_folder(folder: Path) -> bool:
    """Whether it is an earlier handout, a folder of nbgrader's or a Python environment."""
    return any((folder / name).exists() for name in (MANIFEST, "nbgrader_config.py", "pyvenv.cfg", "conda-meta"))


def files_below(folder: Path, skip: tuple[Path, ...] = ()) -> Iterator[Path]:
    """The files in and below a folder, but for hidden ones, live runs, and what tools wrote there.

    skip: folders not to enter, as resolved paths.
    """
    for path in sorted(folder.iterdir()):
        if path.name.startswith((".", "__pycache__", "live-runs")):
            continue
        if path.is_file():
            yield path
        elif path.is_dir() and path.resolve() not in skip and not is_a_tools_folder(path):
            yield from files_below(path, (*skip, folder.resolve(), path.resolve()))  # a link may lead back up


# Links must stay alive in a handout, whose lessons may have been renamed or left out


def local_file(address: str) -> str:
    """The file that an address names, from the lesson's folder. Empty for a URL, an attachment or an anchor."""
    if re.match(r"[a-zA-Z][\w+.-]+:|//", address):
        return ""
    path = unquote(re.split("[#?]", address)[0])
    return posixpath.normpath(path) if path else ""


@cache
def files_named(markdown: str) -> dict[str, str]:
    """The local files that the text names, each with its tag: "img" for an image, and "a" for a link."""
    html = markdown2html_mistune(markdown.replace("attachment:", "data:"))  # it would look the attachments up
    page = BeautifulSoup(html, "html.parser")
    found = {local_file(str(tag.get("src") or tag.get("href", ""))): tag.name for tag in page.select("img, a")}
    found.pop("", None)
    return found


def mend_links(cell: Any, lessons: Collection[str], others: Collection[str]) -> list[str]:
    """Lead a text cell's dead links to the lesson with the same number, or else leave only their text.

    lessons, others: the names of the handout's files.
    Returns a sentence for each change. Raises ValueError for a missing image, or a link that cannot be mended.
    """

    def dead(tag: str) -> list[str]:
        named = [name for name, its_tag in files_named(cell.source).items() if its_tag == tag]
        return [name for name in named if name not in lessons and name not in others]

    for name in dead("img"):
        raise ValueError(f"it shows the image {name}, which is not among the files of the handout.")
    changes = []
    for name in dead("a"):
        written = rf"(?:\./)?(?:{re.escape(name)}|{re.escape(quote(name))})"
        number = number_of(name) if name.endswith(".ipynb") else ""
        renamed = [lesson for lesson in lessons if number and number_of(lesson) == number]
        if len(renamed) == 1:
            cell.source = re.sub(rf"(?<![\w/]){written}", quote(renamed[0]), cell.source)
            changes.append(f"Links to {name} now lead to {renamed[0]}.")
        else:
            cell.source = re.sub(rf"\[([^\[\]]*)\]\(<?{written}[^)]*\)", r"\1", cell.source)
            changes.append(f"Links to {name} are now plain text, since it is not handed out.")
    for name in dead("a"):
        raise ValueError(f"it links to {name}, which is not among the files of the handout.")
    return changes
