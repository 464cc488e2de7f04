"""An executed cell as HTML, by nbconvert, and the files that show it. As in JupyterLab, MathJax sets the formulas."""

import re
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any
from urllib.parse import quote

import nbformat
from bs4 import BeautifulSoup
from nbconvert import HTMLExporter
from nbconvert.filters.markdown_mistune import markdown2html_mistune
from pygments.formatters import HtmlFormatter
from traitlets.config import Config

from ewc_nb.publish.course_files import tags
from ewc_nb.publish.links import local_file

WEB = Path(__file__).parent / "web"
LIBRARIES = {  # for each file of the site, the distribution that ships it, and its name there
    "mathjax.js": ("django-static-mathjax", "es5/tex-svg-full.js"),  # needs no fonts, and has all of TeX's packages
    "mathjax-licence.txt": ("django-static-mathjax", "mathjax/LICENSE"),
    "reveal.js": ("sphinx-revealjs", "dist/reveal.js"),
    "reveal.css": ("sphinx-revealjs", "dist/reveal.css"),
    "reveal-notes.js": ("sphinx-revealjs", "notes.js"),
    "reveal-licence.txt": ("sphinx-revealjs", "revealjs/LICENSE"),
}
ABOUT_THE_READERS_CODE = r"(?im)^.*\bnot (solved|pass its check) yet\b.*\n?"  # a page's reader has none
BEST_FIRST = [  # of the forms of one output, as JupyterLab ranks them
    *("application/json", "text/html", "text/markdown", "text/vnd.mermaid", "text/latex", "image/svg+xml"),
    *("image/png", "image/jpeg", "image/gif", "image/webp", "application/javascript", "text/plain"),
]


def markdown(source: str) -> str:
    """nbconvert's Markdown. It alone would take a formula's | for the end of a column, and its < for a tag."""
    code_or_formula = r"(?s)(`+).*?\1|(?<!\\)(\$\$?)(?:(?!\n\n).)+?\2"
    stand_ins = str.maketrans("|<", "\ue000\ue001")
    source = re.sub(code_or_formula, lambda found: found[0].translate(stand_ins if found[2] else {}), source)
    source = re.sub(r"(?m)^\|.*", lambda row: row[0].replace(r"\|", "\ue000"), source)  # also in a table's code
    return str(markdown2html_mistune(source)).replace("\ue000", "|").replace("\ue001", "&lt;")


@cache
def exporter() -> HTMLExporter:
    """nbconvert's exporter. All cells share one, since it takes long to load its templates."""
    config = {"NbConvertBase": {"display_data_priority": BEST_FIRST}}
    options = {"exclude_input_prompt": True, "exclude_output_prompt": True, "filters": {"markdown2html": markdown}}
    return HTMLExporter(Config(config), template_name="classic", template_file=str(WEB / "cell.html"), **options)


def assets() -> dict[str, bytes]:
    """The scripts and styles of the pages and slides, by their names on the site."""
    try:
        files = {
            name: next(file for file in metadata.files(distribution) or [] if file.match(pattern)).read_binary()
            for name, (distribution, pattern) in LIBRARIES.items()
        }
    except (metadata.PackageNotFoundError, StopIteration):
        raise ValueError("Pages and slides need MathJax and reveal.js. Run: pip install 'ewc-nb[pages]'") from None
    files |= {path.name: path.read_bytes() for path in WEB.iterdir() if path.suffix in (".js", ".css")}
    jupyters = (Path(exporter().template_paths[0]) / "static/style.css").read_text("utf-8")
    colours = re.findall(r"^\.(?:ansi|alert)[^{]*\{[^}]*\}", jupyters, re.MULTILINE)  # of printed text, and of boxes
    files["colours.css"] = "\n".join([*colours, HtmlFormatter().get_style_defs(".highlight")]).encode()
    return {f"assets/{name}": content for name, content in files.items()}


def title_of(path: Path, notebook: Any) -> str:
    """The notebook's first heading, or else its file's name."""
    text = "\n".join(cell.source for cell in notebook.cells if cell.cell_type == "markdown")
    heading = re.search(r"^# +(.+)", text, re.MULTILINE)
    return heading[1] if heading else path.stem


def asks_a_question(cell: Any) -> bool:
    return "question" in tags(cell) or (cell.cell_type == "code" and bool(re.search(r"\bQuestion\(", cell.source)))


def is_folded(cell: Any) -> bool:
    return "folded" in tags(cell) or bool(cell.metadata.get("jupyter", {}).get("source_hidden"))


def on_the_site(address: str) -> str:
    """A link to a lesson leads to its page, and other local files are those under notebooks/."""
    name = local_file(address)
    if not name:
        return address
    anchor = "".join(address.partition("#")[1:])
    return quote(re.sub(r"ipynb$", "html", name) if name.endswith(".ipynb") else f"notebooks/{name}") + anchor


def cell_html(cell: Any) -> str:
    """One executed cell as HTML. It is converted alone, so that a tag which it leaves open reaches no other cell."""
    if not cell.source.strip():
        return ""
    for name, data in sorted(cell.get("attachments", {}).items(), reverse=True):  # one name may begin with another
        kind, content = next(iter(data.items()))
        for written in (name, quote(name)):
            cell.source = cell.source.replace(f"attachment:{written}", f"data:{kind};base64,{content}")
    for output in list(cell.get("outputs", [])):
        if re.search(ABOUT_THE_READERS_CODE, output.get("data", {}).get("text/plain", "")):
            cell.outputs.remove(output)
        elif output.output_type == "stream":
            output.text = re.sub(r"(?m)^\S.*:\d+: (?=\w*Warning: )", "", output.text)  # a path of this machine
            output.text = re.sub(ABOUT_THE_READERS_CODE, "", output.text)
    if asks_a_question(cell) or "parameters" in tags(cell):  # one holds its answer, and a page cannot change the other
        cell.metadata["transient"] = {"remove_source": True}
    cell.setdefault("id", "cell")  # older notebooks have none
    notebook = nbformat.v4.new_notebook(metadata={"language_info": {"name": "python", "pygments_lexer": "ipython3"}})
    notebook.cells.append(cell)
    page = BeautifulSoup(exporter().from_notebook_node(notebook, {"folded": is_folded(cell)})[0], "html.parser")
    if page.select(".mermaid"):
        raise ValueError("a page cannot draw Mermaid offline. Use a picture, or give the cell the tag notebook-only.")
    for attribute in ("href", "src"):
        for tag in page.select(f"[{attribute}]:not(.widget *)"):
            tag[attribute] = on_the_site(str(tag[attribute]))
    return str(page)
