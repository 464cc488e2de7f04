"""The course as pages that open from disk. Each lesson is run once, and its widgets draw their frames."""

import base64
import hashlib
import os
import re
import sys
import tempfile
import zipfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from html import escape
from importlib import metadata
from io import BytesIO
from pathlib import Path
from string import Template
from typing import Any
from urllib.parse import quote

import nbformat
from nbclient import NotebookClient
from nbclient.exceptions import CellExecutionError, CellTimeoutError, DeadKernelError
from pygments.formatters import HtmlFormatter
from tqdm import tqdm

from ewc_nb.experiments.devices import cores
from ewc_nb.lessons.widgets.panel import FOLDER_VARIABLE
from ewc_nb.publish.course_files import PACKAGE, files_below, number_of
from ewc_nb.publish.folders import write_whole
from ewc_nb.publish.typesetting import cell_html, deck_page, is_lecture, resource, tags
from ewc_nb.version import __version__

COURSE = "The Fisher Information in Elastic Weight Consolidation"
ARCHIVE = "ewc-course"  # the name of the zip file, and of the folder in it
NOT_ON_A_PAGE = {"setup", "live", "notebook-only"}  # tags of cells about what only a kernel can do
MOST_KERNELS = 4  # each needs about a gigabyte
TO_THE_NOTEBOOK = '<p class="aside">To write your answer and have it checked, <a href="#run">run the notebook</a>.</p>'
WHEEL = f"ewc_nb-{__version__}-py3-none-any.whl"
DIST_INFO = f"ewc_nb-{__version__}.dist-info"
WHEEL_FIELDS = b"Wheel-Version: 1.0\nGenerator: ewc-nb\nRoot-Is-Purelib: true\nTag: py3-none-any\n"


@dataclass(frozen=True)
class Page:
    short_title: str  # for the bar of links
    title: str
    body: str  # HTML


def run_for_page(path: Path, notebook: Any, others: dict[str, bytes], frames: str) -> None:
    """Execute the cells that a page shows, beside a copy of the course's other files. Drops the remaining cells.

    frames: the folder that gets the widgets' pictures.
    """
    notebook.cells = [cell for cell in notebook.cells if cell.source.strip() and not tags(cell) & NOT_ON_A_PAGE]
    env = os.environ | {FOLDER_VARIABLE: frames, "OMP_NUM_THREADS": "1"}
    try:
        with tempfile.TemporaryDirectory() as folder:
            for name, content in others.items():
                write_whole(Path(folder, name), content)
            client = NotebookClient(notebook, timeout=1800, kernel_name="python3", store_widget_state=False)
            client.extra_arguments = ["--log-level=ERROR"]  # or each kernel prints its start-up notes
            client.execute(cwd=folder, env=env)
    except (CellExecutionError, CellTimeoutError, DeadKernelError) as error:
        cause = f"{error.ename}: {error.evalue}" if isinstance(error, CellExecutionError) else error
        raise ValueError(f"{path.name} does not run, so no page was written. {cause}") from None


def run_for_pages(notebooks: dict[Path, Any], others: dict[str, bytes]) -> dict[str, bytes]:
    """Execute the notebooks in place, a few at a time. Returns their widgets' pictures, by their names on the site."""
    with tempfile.TemporaryDirectory() as frames, ThreadPoolExecutor(min(cores(), MOST_KERNELS)) as pool:
        done = pool.map(lambda path: run_for_page(path, notebooks[path], others, frames), notebooks)
        list(tqdm(done, "Running the lessons", len(notebooks), leave=False, file=sys.stderr, disable=None))
        return {f"frames/{path.name}": path.read_bytes() for path in Path(frames).iterdir()}


def title_of(path: Path, notebook: Any) -> str:
    """The notebook's first heading, or else its file's name."""
    text = "\n".join(cell.source for cell in notebook.cells if cell.cell_type == "markdown")
    heading = re.search(r"^# +(.+)", text, re.MULTILINE)
    return heading[1] if heading else path.stem


def links_to_copies(path: Path, files: dict[str, bytes], source: str | None) -> list[str]:
    """Links to a lesson's notebook, and where they exist to its slides and to Colab."""
    # Opened from disk, a browser would show a linked notebook as text. It does save one that the link itself holds.
    content = base64.b64encode(files[f"notebooks/{path.name}"]).decode()
    address = f"data:application/x-ipynb+json;base64,{content}"
    links = [f'<a download="{escape(path.name)}" href="{address}">Download the notebook</a>']
    # Colab opens notebooks from GitHub only. The site's workflow puts them on the branch gh-pages.
    repository = re.match(r"git\+https://github\.com/([\w.-]+/[\w.-]+?)(\.git)?(@.*)?$", source or "")
    if repository:
        address = f"https://colab.research.google.com/github/{repository[1]}/blob/gh-pages/notebooks/{quote(path.name)}"
        links.append(f'<a href="{address}">Open in Colab</a>')
    if f"{path.stem}-slides.html" in files:
        links.append(f'<a href="{quote(path.stem)}-slides.html">Slides</a>')
    return links


def how_to_run() -> str:
    """The section that ends each page."""
    return Template(resource("how-to-run.html")).substitute(archive=ARCHIVE, wheel=WHEEL)


def lesson_page(path: Path, notebook: Any, links: list[str], solutions: bool) -> Page:
    """The page of an executed notebook, with the links to its copies at the top."""
    links = [*links, '<a href="#run">How to run it</a>']
    parts = [f'<p class="aside">{" · ".join(links)}</p>']
    for cell in notebook.cells:
        parts.append(cell_html(cell, solutions))
        if "exercise" in tags(cell) and not solutions:
            parts.append(TO_THE_NOTEBOOK)
    number = number_of(path.name) or path.stem
    return Page("Lecture" if number == "0" else number, title_of(path, notebook), "".join(parts))


def contents_page(titles: dict[Path, str], links: dict[Path, list[str]]) -> Page:
    """The list of the lessons, each with the links to its copies."""
    items = "".join(
        f'<li><a href="{quote(path.stem)}.html">{escape(title)}</a><p class="aside">{" · ".join(links[path])}</p></li>'
        for path, title in titles.items()
    )
    about = (
        "<p>You can read every lesson here, and move the controls of its figures, with no install and no network. "
        'To solve the exercises and to train your own networks, <a href="#run">run the notebooks</a>.</p>'
    )
    return Page("Contents", COURSE, f'<h1>{COURSE}</h1>{about}<ul class="lessons">{items}</ul>')


def as_files(pages: dict[str, Page]) -> dict[str, bytes]:
    """Each page as a whole HTML file, with links to all the others. The keys of `pages` lack the `.html`."""
    template = Template(resource("page.html"))
    styles = HtmlFormatter().get_style_defs(".highlight") + resource("widget.css")
    files = {}
    for name, page in pages.items():
        bar = ""
        for other, target in pages.items():
            current = ' aria-current="page"' if other == name else ""
            text = escape(target.short_title)
            bar += f'<a href="{quote(other)}.html" title="{escape(target.title)}"{current}>{text}</a>'
        html = template.substitute(
            title=escape(page.title),
            links=bar,
            body=page.body + how_to_run(),
            styles=styles,
            script=resource("widget.js"),
        )
        files[f"{name}.html"] = html.encode()
    return files


def make_pages(
    notebooks: dict[Path, Any], others: dict[str, bytes], solutions: bool, source: str | None
) -> dict[str, bytes]:
    """All the files of the site, by name. It executes the notebooks in place.

    others: the files that go with the lessons, by their path from the lessons' folder.
    source: where the notebooks install the package from. A repository on GitHub adds the links to Colab.
    """
    copies = others | {path.name: nbformat.writes(notebook).encode() for path, notebook in notebooks.items()}
    copies[WHEEL] = make_wheel()
    files = {f"notebooks/{name}": content for name, content in copies.items()}
    files[f"{ARCHIVE}.zip"] = zipped({f"{ARCHIVE}/{name}": content for name, content in copies.items()})
    files |= run_for_pages(notebooks, others)
    for path, notebook in notebooks.items():
        if is_lecture(notebook):
            files[f"{path.stem}-slides.html"] = deck_page(title_of(path, notebook), notebook).encode()

    links = {path: links_to_copies(path, files, source) for path in notebooks}
    pages = {"index": contents_page({path: title_of(path, notebook) for path, notebook in notebooks.items()}, links)}
    for path, notebook in notebooks.items():
        pages[path.stem] = lesson_page(path, notebook, links[path], solutions)
    return as_files(pages) | files


# The installed package as a wheel, for the site to ship. It leaves out the lessons, since they hold the solutions.


def zipped(files: dict[str, bytes]) -> bytes:
    """A zip file of these files. It holds no dates, so that the same files give the same bytes."""
    buffer = BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, content in files.items():
            entry = zipfile.ZipInfo(name)
            entry.external_attr = 0o100644 << 16  # a plain file that everyone may read
            archive.writestr(entry, content, zipfile.ZIP_DEFLATED)
    return buffer.getvalue()


def make_wheel() -> bytes:
    """The content of the file `WHEEL`. Building one would need the package's repository and the network."""
    paths = files_below(PACKAGE, skip=((PACKAGE / "notebooks").resolve(),))
    files = {path.relative_to(PACKAGE.parent).as_posix(): path.read_bytes() for path in paths}
    try:
        installed = metadata.distribution("ewc-nb")
    except metadata.PackageNotFoundError:
        raise ValueError("A site ships the package, so install ewc-nb with pip first.") from None
    for name in ("METADATA", "entry_points.txt", "licenses/LICENSE"):
        files[f"{DIST_INFO}/{name}"] = (installed.read_text(name) or "").encode()
    files[f"{DIST_INFO}/WHEEL"] = WHEEL_FIELDS
    record = ""
    for name, content in files.items():
        checksum = base64.urlsafe_b64encode(hashlib.sha256(content).digest()).decode().rstrip("=")
        record += f"{name},sha256={checksum},{len(content)}\n"
    files[f"{DIST_INFO}/RECORD"] = f"{record}{DIST_INFO}/RECORD,,\n".encode()
    return zipped(files)
