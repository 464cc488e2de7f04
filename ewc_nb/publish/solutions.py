"""Find a notebook's solutions and take them out. Any doubt is an error, since the alternative is to publish one."""

import re
import zipfile
from difflib import get_close_matches
from pathlib import Path
from typing import Any
from urllib.parse import unquote

MARKER = re.compile(r"(?P<indent>\s*)### +(?P<end>BEGIN|END) +SOLUTION\s*")
NBGRADERS_OWN = re.compile(r"\s*### (BEGIN|END) HIDDEN TESTS\s*|=== (BEGIN|END) MARK SCHEME ===\s*")
LIKE_A_MARKER = re.compile(
    r"""^\W*(?i:(begin|start|end)[\W_]*solution)     # in any letter case, at the start of a line
      | (BEGIN|END)[\W_]*SOLUTION                    # in capitals, anywhere
      | ^\s*(\#{3}|={3})[^a-z]*\b(BEGIN|START|END|SOLUTION)\b[^a-z]*$  # such as ### BEGIN CODE
      | \#\s*(SOLUTION|ANSWER|HIDDEN)\b | \b(BEGIN|END)\ (PROMPT|TESTS)\b  # Otter's comments and blocks
      | (?i:^\W*hidden\ tests?\W*$) | ^\s*\*\*SOLUTION                     # its tests and its written answers
      | (?i:^\s*(`{3,}|:{3,})\s*\{?\.?(solution|answer) | \bclass[:=]\W*solution)  # MyST, Quarto and HTML""",
    re.VERBOSE,
)
# Only in code, since in a text it is a heading: "# Solution", Colab's "#@title Solution" and "#| solution: true"
COMMENT_MARK = re.compile(r"#\W*(title|to_remove|tags)?\W*solutions?\W*(\d+|true|no prompt)?\W*$", re.IGNORECASE)
SECRET_TAG = re.compile(r"exercise$|solution|soln|answer|instructor|teacher|remove.(cell|input)", re.IGNORECASE)
CODE_STUB = ["# Your code here, in place of the next line.", "raise NotImplementedError"]
TEXT_STUB = ["*Your answer here.*"]
TEXT_FILES = {".ipynb", ".html", ".py", ".md", ".txt", ".tex", ".bak", ".orig"}


def is_like_a_marker(line: str) -> bool:
    """Whether the line may be meant as a marker: also with a spelling mistake, another word or another order."""
    if LIKE_A_MARKER.search(line):
        return True
    words = re.findall("[a-z]+", line.lower())
    if not line.lstrip().startswith(("#", "<!--", "==")) or len(words) > 3:
        return False
    has_an_end = any(get_close_matches(word, ["begin", "start", "end", "stop"], cutoff=0.75) for word in words[:2])
    has_a_noun = any(get_close_matches(word, ["solution", "answer"], cutoff=0.75) for word in words[:2])
    return has_an_end and has_a_noun


def is_an_answer_cell(cell: Any) -> bool:
    """Whether nbgrader takes the cell for one that holds a solution."""
    return bool(cell.metadata.get("nbgrader", {}).get("solution"))


def without_solutions(cell: Any, for_nbgrader: bool = False) -> str:
    """The cell's source, with a stub in place of each solution. Raises ValueError if a marker is in doubt.

    for_nbgrader: allow what nbgrader takes out itself, which is hidden tests, mark schemes and whole answer cells.
    """
    lines: list[str] = []
    inside = False
    found = False
    for line in cell.source.splitlines():
        marker = MARKER.fullmatch(line)
        if marker is None:
            is_a_comment_mark = cell.cell_type == "code" and not inside and COMMENT_MARK.search(line)
            if (is_like_a_marker(line) or is_a_comment_mark) and not (for_nbgrader and NBGRADERS_OWN.fullmatch(line)):
                raise ValueError(f"{line.strip()!r} is not understood. Write ### BEGIN SOLUTION or ### END SOLUTION.")
            if not inside:
                lines.append(line)
            continue
        begins = marker["end"] == "BEGIN"
        if begins == inside:
            raise ValueError(f"{line.strip()} has no partner.")
        if begins:
            stub = CODE_STUB if cell.cell_type == "code" else TEXT_STUB
            lines += [marker["indent"] + text for text in stub]
        inside = begins
        found = True
    if inside:
        raise ValueError("### BEGIN SOLUTION has no partner.")
    if for_nbgrader and is_an_answer_cell(cell):
        return ""
    if found:
        return "\n".join(lines)
    # The keys of the metadata are where nbgrader and Jupyter's extensions for exercises put their marks.
    marks = [*cell.metadata.get("tags", []), *cell.metadata, *(["solution"] if is_an_answer_cell(cell) else [])]
    for mark in filter(SECRET_TAG.search, marks):
        raise ValueError(f"it is marked as {mark!r}, but has no ### BEGIN SOLUTION. Add the markers, or unmark it.")
    return str(cell.source)


def is_unsolved(cell: Any) -> bool:
    """Whether the cell holds the stub that stands for a solution."""
    return CODE_STUB[0] in cell.source


def take_out_solutions(cell: Any, for_nbgrader: bool = False) -> None:
    """Change the cell into the students' version. An attached image goes unless the remaining text shows it."""
    cell.source = without_solutions(cell, for_nbgrader)
    for name in list(cell.get("attachments", {})):
        if not re.search(rf"attachment:{re.escape(unquote(name))}(?![\w.-])", unquote(cell.source)):
            del cell.attachments[name]


def holds_solutions(path: Path) -> bool:
    """Whether this notebook, page, script or text, or a notebook in this zip file, has a solution's marker."""
    texts = []
    if path.suffix.lower() in TEXT_FILES and path.is_file():
        texts = [path.read_bytes()]
    elif path.suffix.lower() == ".zip" and zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            readable = [part for part in archive.infolist() if not part.flag_bits & 1]  # the others need a password
            texts = [archive.read(part) for part in readable if part.filename.endswith(".ipynb")]
    return any(re.search(rb"(BEGIN|END)\W+SOLUTION|#\s*SOLUTION\b", text) for text in texts)
