"""An executed notebook as HTML: cell by cell for a page, or as slides. The maths becomes MathML, which needs no script.

web/reveal/ holds dist/reveal.js and dist/reveal.css of reveal.js 6.0.2, unchanged.
"""

import copy
import re
from functools import cache
from html import escape
from pathlib import Path
from string import Template
from typing import Any
from urllib.parse import quote

import nbformat
from bs4 import BeautifulSoup, Tag
from latex2mathml.converter import convert
from nbconvert import HTMLExporter
from nbconvert.filters.markdown_mistune import IPythonRenderer, MarkdownWithMath
from pygments import highlight
from pygments.formatters import HtmlFormatter
from pygments.lexers import PythonLexer

from ewc_nb.publish.course_files import local_file

TOKEN = re.compile(r"\\[a-zA-Z]+|\\.|.", re.DOTALL)
DECK_FILES = {  # of deck.html, which holds them all, so that it needs no other file but its pictures
    "licence": "reveal/LICENSE",
    "reveal_css": "reveal/reveal.css",
    "reveal_js": "reveal/reveal.js",
    "widget_css": "widget.css",
    "widget_js": "widget.js",
    "deck_js": "deck.js",
}


def resource(name: str) -> str:
    """The text of a file in the folder web/."""
    return (Path(__file__).parent / "web" / name).read_text("utf-8")


def to_mathml(latex: str, display: str) -> str:
    """The formula as MathML, with spaces after log and Σ, and with brackets that do not stretch."""
    latex = re.sub(r"\\log(?= [a-zA-Z])", r"\\log\\,", latex)
    mathml = re.sub(
        r"<mo>(&#x0002[89];|&#x0005[BD];)</mo>", r'<mo stretchy="false">\1</mo>', convert(latex, display=display)
    )
    return mathml.replace("<mo>&#x02211;</mo>", '<mo lspace="0.17em" rspace="0.25em">&#x02211;</mo>')


def breakable(latex: str) -> list[str]:
    """The formula in parts, cut where a line may break: before a sign or a wide space outside all brackets."""
    parts = [""]
    depth = 0
    for token in TOKEN.findall(latex):
        if token in ("{", "(", "[", r"\begin", r"\left"):
            depth += 1
        elif token in ("}", ")", "]", r"\end", r"\right"):
            depth -= 1
        stands_alone = len(parts[-1].strip()) > 12 and not (token == "=" and r"\qquad" in parts[-1])
        if not depth and token in ("=", "+", r"\approx", r"\qquad", r"\underbrace") and stands_alone:
            parts.append("{}")
        parts[-1] += token
    return parts


class MathRenderer(IPythonRenderer):
    """Writes the maths in a text cell as MathML."""

    def inline_math(self, body: str) -> str:
        return to_mathml(body, "inline")

    def block_math(self, body: str) -> str:
        return f'<span class="formula">{"".join(to_mathml(part, "block") for part in breakable(body))}</span>'


def markdown(source: str) -> str:
    """The text as HTML. A link to a lesson leads to its page, and other local files are those under notebooks/."""
    html = str(MarkdownWithMath(renderer=MathRenderer(escape=False, anchor_link_text="#")).render(source))

    def on_the_site(found: re.Match[str]) -> str:
        address = found["address"]
        if local_file(address).endswith(".ipynb"):
            address = address.replace(".ipynb", ".html")
        elif local_file(address):
            address = f"notebooks/{address}"
        return f"{found['before']}{address}"

    return re.sub(r"""(?P<before><\w+\s[^>]*?\b(href|src)=["'])(?P<address>[^"']*)""", on_the_site, html)


def tags(cell: Any) -> set[str]:
    return set(cell.metadata.get("tags", []))


def fold(cell: Any) -> None:
    """Put the cell's code behind its first line, above its outputs."""
    summary = escape(cell.source.partition("\n")[0].lstrip("# "))
    code = highlight(cell.source, PythonLexer(), HtmlFormatter())
    html = f"<details><summary>Code: {summary}</summary>{code}</details>"
    cell.outputs.insert(0, nbformat.v4.new_output("display_data", {"text/html": html}))
    cell.metadata["transient"] = {"remove_source": True}


@cache
def exporter() -> HTMLExporter:
    """nbconvert's exporter. All cells share one, since it takes long to load its templates."""
    options = {"exclude_input_prompt": True, "exclude_output_prompt": True}
    return HTMLExporter(template_name="basic", filters={"markdown2html": markdown}, **options)


def cell_html(cell: Any, solutions: bool = False) -> str:
    """One executed cell as HTML. Without `solutions`, an exercise shows no output, since its check has not passed."""
    cell = copy.deepcopy(cell)
    for name, data in cell.get("attachments", {}).items():
        kind, content = next(iter(data.items()))
        for written in (name, quote(name)):
            cell.source = cell.source.replace(f"attachment:{written}", f"data:{kind};base64,{content}")
    if cell.cell_type == "code":
        # A warning names paths of the machine that ran it.
        cell.outputs = [output for output in cell.outputs if output.get("name") != "stderr"]
        if "exercise" in tags(cell) and not solutions:
            cell.outputs = []
        if tags(cell) & {"question", "parameters"}:  # one holds its answer, and a page cannot change the other
            cell.metadata["transient"] = {"remove_source": True}
        elif "folded" in tags(cell):
            fold(cell)
    cell.setdefault("id", "cell")  # older notebooks have none
    notebook = nbformat.v4.new_notebook(metadata={"language_info": {"name": "python", "pygments_lexer": "ipython3"}})
    notebook.cells.append(cell)
    page = BeautifulSoup(exporter().from_notebook_node(notebook)[0], "html.parser")
    for table in page.select("table"):
        table.wrap(page.new_tag("div", attrs={"class": "scrolls"}))
    return str(page)


# Slides: one for each cell that shows something, and two for each question


def is_lecture(notebook: Any) -> bool:
    """Whether the notebook has a question for a show of hands."""
    return any("question" in tags(cell) for cell in notebook.cells)


def slide(kind: str, body: str) -> str:
    return f'<section class="{kind}" tabindex="-1">{body}</section>'


def question_slides(question: Tag, number: int) -> list[str]:
    """From the HTML that a `Question` gives a page: a slide that asks, and then one that answers."""
    answer = question.select("details")[0].extract()
    answer.select("summary")[0].decompose()
    return [
        slide("asks", f"<h2>Question {number}</h2>{question.decode_contents()}"),
        slide("answers shows", answer.decode_contents()),
    ]


def without_code(cell: Any) -> BeautifulSoup:
    """The HTML of the cell's outputs alone."""
    cell = copy.deepcopy(cell)
    cell.metadata.tags = ["question"]  # a page shows no code of such a cell
    return BeautifulSoup(cell_html(cell), "html.parser")


def slides_of(notebook: Any) -> list[str]:
    """The HTML of each slide. Folded code is left out, and its first line becomes the heading of its output."""
    slides: list[str] = []
    questions = 0
    for cell in notebook.cells:
        if cell.cell_type == "raw":
            continue
        if cell.cell_type == "markdown" or not tags(cell) & {"folded", "question", "parameters"}:
            slides.append(slide("tells", cell_html(cell)))
            continue
        page = without_code(cell)
        for question in page.select(".question"):
            questions += 1
            slides += question_slides(question.extract(), questions)
        outputs = [area for area in page.select(".output_subarea") if area.get_text().strip() or area.select("img")]
        if outputs:
            heading = cell.source.partition("\n")[0].lstrip("# ")
            body = "".join(area.decode_contents() for area in outputs)
            slides.append(slide("shows", f"<h3>{escape(heading)}</h3>{body}"))
    return slides


def deck_page(title: str, notebook: Any) -> str:
    """The whole HTML file. Like a lesson's page, it names its pictures under frames/ and notebooks/."""
    parts = {name: resource(file) for name, file in DECK_FILES.items()}
    template = Template(resource("deck.html"))
    return template.substitute(parts, title=escape(title), slides="\n".join(slides_of(notebook)))
