"""An executed notebook as slides. nbconvert arranges them by the cells' slide types, and reveal.js shows them."""

import base64
import mimetypes
import re
from html import escape
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from bs4 import BeautifulSoup
from nbconvert import SlidesExporter
from nbformat.v4 import new_notebook, new_raw_cell

from ewc_nb.publish.executing import run_for_pages
from ewc_nb.publish.typesetting import WEB, asks_a_question, assets, is_folded, title_of

DEFINES_A_MACRO = re.compile(r"\\((re)?newcommand|def|let|DeclareMathOperator)\b")


def slide_type(cell: Any) -> str:
    """What JupyterLab's Slide Type says. Empty for "-", its default."""
    return (cell.metadata.get("slideshow", {}).get("slide_type") or "").strip("-")


def is_lecture(notebook: Any) -> bool:
    return any(asks_a_question(cell) or slide_type(cell) == "slide" for cell in notebook.cells)


def steps_of(cell: Any, questions: int) -> list[tuple[str, str]]:
    """What the cell projects, as a class of deck.html and HTML. `questions` is how many were asked before it."""
    page = BeautifulSoup(cell.html, "html.parser")
    steps = []
    for number, question in enumerate(page.select(".output .question:has(> details)"), questions + 1):
        answer = question.extract().select("details")[0].extract()
        answer.select("summary")[0].decompose()
        steps += [("asks", f"<h2>Question {number}</h2>{question.decode_contents()}")]
        steps += [("answers shows", answer.decode_contents())]
    if cell.cell_type != "code" or (page.select(".input") and not is_folded(cell)):
        return [("tells", str(page)), *steps]
    outputs = [area for area in page.select(".output_subarea") if area.get_text().strip() or area.find(src=True)]
    if outputs:
        comment = re.match(r"#+(.*)", cell.source)
        heading = f"<h3>{escape(comment[1])}</h3>" if comment else ""
        steps.append(("shows", heading + "".join(area.decode_contents() for area in outputs)))
    return steps


def deck_page(path: Path, notebook: Any) -> str:
    """The HTML of the slides. Like a lesson's page, it names files under assets/, frames/ and notebooks/."""
    deck = new_notebook(metadata={"title": title_of(path, notebook)})
    questions = 0
    joins = False  # whether a cell without a slide type goes on the slide before it, as it does in Jupyter
    for cell in notebook.cells:
        chosen = slide_type(cell)
        if chosen == "skip" and cell.cell_type == "markdown" and DEFINES_A_MACRO.search(cell.source):
            chosen = "notes"  # which MathJax reads, although it is not projected
        for kind, html in steps_of(cell, questions) if cell.html else []:
            if chosen in ("skip", "notes"):
                its_type = chosen
            elif kind == "tells" or (kind == "shows" and chosen):
                its_type = chosen or ("-" if joins else "slide")
                joins = joins or chosen in ("slide", "subslide")
            else:  # a question, its answer and a folded cell's figure each fill a slide
                its_type = "slide"
                joins = False
                questions += kind == "asks"
            metadata = {"slideshow": {"slide_type": its_type}}
            deck.cells.append(new_raw_cell(f'<div class="{kind}">{html}</div>', metadata=metadata))
    if all(slide_type(cell) in ("skip", "notes") for cell in deck.cells):
        raise ValueError(f"Nothing was written. No cell of {path.name} gives a slide.")
    return SlidesExporter(template_file=str(WEB / "deck.html")).from_notebook_node(deck)[0]


def slides_as_one_file(path: Path, notebook: Any, others: dict[str, bytes]) -> bytes:
    """Run the notebook, and return its slides with the content of each file in place of its name."""
    files = assets() | {f"notebooks/{name}": content for name, content in others.items()}
    files |= run_for_pages({path: notebook}, others)

    def content_of(address: re.Match[str]) -> str:
        name = unquote(address[0])
        if name not in files:
            return address[0]
        kind = "image/webp" if name.endswith(".webp") else mimetypes.MimeTypes().guess_type(name)[0] or ""
        return f"data:{kind};base64,{base64.b64encode(files[name]).decode()}"

    addresses = r"""(?<=["';])(assets|frames|notebooks)/[\w%./~-]+"""  # a widget's frames come after &quot;
    return re.sub(addresses, content_of, deck_page(path, notebook)).encode()
