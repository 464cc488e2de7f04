"""The files that a lesson names: those to hand out with it, and the links to keep alive."""

import ast
import posixpath
import re
from collections.abc import Collection, Iterable, Iterator
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote

from bs4 import BeautifulSoup
from IPython.core.inputtransformer2 import TransformerManager
from nbconvert.filters.markdown_mistune import markdown2html_mistune

from ewc_nb.publish.course_files import number_of


def local_file(address: str) -> str:
    """The file that an address names, from the lesson's folder. Empty for a URL, an attachment or an anchor."""
    if re.match(r"[a-zA-Z][\w+.-]+:|//", address):
        return ""
    path = unquote(re.split("[#?]", address)[0])
    return posixpath.normpath(path) if path else ""


def files_named(markdown: str) -> dict[str, str]:
    """The local files that the text names, each with its tag: "a" for a link, "img" for an image, and so on."""
    html = markdown2html_mistune(markdown.replace("attachment:", "data:"))  # it would look the attachments up
    page = BeautifulSoup(html, "html.parser")
    found = {local_file(str(tag.get("src") or tag.get("href", ""))): tag.name for tag in page.select("[src], a")}
    found.pop("", None)
    return found


def shown_in(notebooks: Iterable[Any]) -> set[str]:
    """The local files that the notebooks' text cells show or link to."""
    cells = (cell for notebook in notebooks for cell in notebook.cells if cell.cell_type == "markdown")
    return {name for cell in cells for name in files_named(cell.source)}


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


def names_in_code(code: str) -> Iterator[str]:
    """What may name a file in the code: its strings and its imports. * stands for a part that is computed."""
    try:
        tree = ast.parse(TransformerManager().transform_cell(code))
    except SyntaxError:
        return
    pieces = {part for node in ast.walk(tree) if isinstance(node, ast.JoinedStr) for part in node.values}
    for node in ast.walk(tree):
        if isinstance(node, ast.Constant) and isinstance(node.value, str) and node not in pieces:
            yield re.sub(r"/$", "/*", node.value)
        elif isinstance(node, ast.JoinedStr):
            yield "".join(str(part.value) if isinstance(part, ast.Constant) else "*" for part in node.values)
        elif isinstance(node, ast.Import | ast.ImportFrom):
            for module in [node.module] if isinstance(node, ast.ImportFrom) else [alias.name for alias in node.names]:
                package = str(module).partition(".")[0]
                yield from (f"{package}.py", f"{package}/*.py")


def files_used(notebook: Any, files: dict[str, Path]) -> dict[str, Path]:
    """Those of the files that the notebook names, or that a script names which it uses."""
    names: set[str] = set()
    for cell in notebook.cells:
        if cell.cell_type == "code":
            names.update(names_in_code(cell.source))
        else:
            names.update(files_named(cell.source), re.findall("`([^`]+)`", cell.source))
    used: dict[str, Path] = {}
    while True:
        names = set(map(posixpath.normpath, names))
        patterns = [name for name in names if re.match(r"[^*?\[]+/", name)]  # "*.csv" would take the marks too
        new = {
            name: path
            for name, path in files.items()
            if name in names or set(name.split("/")) <= names or any(fnmatchcase(name, each) for each in patterns)
        }
        if new == used:
            return used
        used = new
        for script in (path for path in used.values() if path.suffix == ".py"):
            names.update(names_in_code(script.read_text("utf-8", "replace")))
