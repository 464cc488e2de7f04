"""The course as pages that open from disk."""

import base64
import json
import re
from pathlib import Path
from typing import Any
from urllib.parse import quote

import nbformat
from jinja2 import Template

from ewc_nb.publish.course_files import in_order, number_of
from ewc_nb.publish.executing import run_for_pages
from ewc_nb.publish.slides import deck_page, is_lecture
from ewc_nb.publish.solutions import is_unsolved
from ewc_nb.publish.typesetting import WEB, assets, title_of
from ewc_nb.publish.wheel import WHEEL, make_wheel, zipped

ARCHIVE = "ewc-course"  # the name of the zip file, and of the folder in it


def about_lesson(path: Path, copy: bytes, has_slides: bool) -> dict[str, Any]:
    """What page.html needs for the links to a lesson. `copy` is its notebook as the site hands it out."""
    number = number_of(path.name) or path.stem
    # Colab opens notebooks from GitHub only. The site's workflow puts them on the branch gh-pages.
    repository = re.search(r'SOURCE = \\"git\+https://github\.com/([\w.-]+/[\w.-]+?)(\.git)?[@\\]', copy.decode())
    return {
        "name": path.name,
        "label": "Lecture" if number == "0" else number,
        "title": title_of(path, nbformat.reads(copy.decode(), 4)),
        "page": f"{quote(path.stem)}.html",
        "slides": has_slides and f"{quote(path.stem)}-slides.html",
        "repository": repository and repository[1],
        "content": base64.b64encode(copy).decode(),
    }


def make_site(notebooks: dict[Path, Any], others: dict[str, bytes], staying: dict[str, Path]) -> dict[str, bytes]:
    """The files of these lessons, and those that all lessons share, by name. It executes the notebooks in place.

    others: the files that go with the lessons, by their path from the lessons' folder.
    staying: the files of the site's other lessons, which the contents and the zip file must keep.
    """
    if any(path.stem.lower() == "index" for path in notebooks):
        raise ValueError("Nothing was written. index.html is the site's first page, so rename index.ipynb.")
    new = others | {path.name: nbformat.writes(notebook).encode() for path, notebook in notebooks.items()}
    new[WHEEL] = make_wheel()
    files = assets() | {f"notebooks/{name}": content for name, content in new.items()}
    earlier = {name: path.read_bytes() for name, path in sorted(staying.items()) if name.startswith("notebooks/")}
    copies = {name.removeprefix("notebooks/"): content for name, content in earlier.items()} | new
    files[f"{ARCHIVE}.zip"] = zipped({f"{ARCHIVE}/{name}": content for name, content in copies.items()})
    files |= run_for_pages(notebooks, others)
    for path, notebook in notebooks.items():
        if is_lecture(notebook):
            files[f"{path.stem}-slides.html"] = deck_page(path, notebook).encode()

    lessons = {
        path.name: about_lesson(path, copies[path.name], f"{path.stem}-slides.html" in files | staying)
        for path in in_order(Path(name) for name in copies if name.endswith(".ipynb"))
    }
    # All pages read their bar of links from this file, so that a new lesson changes no other page.
    bar = [[lesson["label"], lesson["title"], lesson["page"]] for lesson in lessons.values()]
    files["assets/lessons.js"] = f"const LESSONS = {json.dumps(bar)};".encode()
    template = Template((WEB / "page.html").read_text("utf-8"), autoescape=True)
    template.globals.update(archive=ARCHIVE, wheel=WHEEL)
    files["index.html"] = template.render(lessons=lessons.values()).encode()
    for path, notebook in notebooks.items():
        cells = [(cell.html, is_unsolved(cell)) for cell in notebook.cells]
        files[f"{path.stem}.html"] = template.render(lesson=lessons[path.name], cells=cells).encode()
    return files
