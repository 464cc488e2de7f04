"""Find a notebook's solutions and take them out. Any doubt is an error, since the alternative is to publish one."""

import re
import zipfile
from difflib import get_close_matches
from io import BytesIO
from pathlib import PurePath
from typing import Any
from urllib.parse import unquote

MARKER = re.compile(r"(?P<indent>\s*)### +(?P<end>BEGIN|END) +SOLUTION\s*")
NBGRADERS_OWN = re.compile(r"\s*### (BEGIN|END) HIDDEN TESTS\s*|=== (BEGIN|END) MARK SCHEME ===\s*")
LIKE_A_MARKER = re.compile(
    r"""^\W*(?i:(begin|start|end)[\W_]*solution)     # in any letter case, at the start of a line
      | (BEGIN|END)[\W_]*SOLUTION                    # in capitals, anywhere
      | ^\s*(\#{3}|={3})[^a-z]*\b(BEGIN|START|END|SOLUTION)\b[^a-z]*$  # such as ### BEGIN CODE""",
    re.VERBOSE,
)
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
            if is_like_a_marker(line) and not (for_nbgrader and NBGRADERS_OWN.fullmatch(line)):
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
    if found:
        return "\n".join(lines)
    is_tagged = bool({"exercise", "solution"} & set(cell.metadata.get("tags", [])))
    is_left_to_nbgrader = for_nbgrader and is_an_answer_cell(cell)
    if (is_tagged or is_an_answer_cell(cell)) and not is_left_to_nbgrader:
        raise ValueError("it is tagged as an exercise or a solution, but has no ### BEGIN SOLUTION.")
    return str(cell.source)


def take_out_solutions(cell: Any) -> None:
    """Change the cell into the students' version. An attached image goes unless the remaining text shows it."""
    cell.source = without_solutions(cell)
    for name in list(cell.get("attachments", {})):
        if not re.search(rf"attachment:{re.escape(unquote(name))}(?![\w.-])", unquote(cell.source)):
            del cell.attachments[name]


def can_hold_solutions(name: str) -> bool:
    """Whether `holds_solutions` looks into a file of this name."""
    return PurePath(name).suffix.lower() in {*TEXT_FILES, ".zip"}


def holds_solutions(name: str, content: bytes) -> bool:
    """Whether this notebook, page, script or text, or a notebook in this zip file, has a solution's marker."""
    if PurePath(name).suffix.lower() in TEXT_FILES:
        return re.search(rb"(BEGIN|END)\W+SOLUTION", content) is not None
    if not can_hold_solutions(name) or not zipfile.is_zipfile(BytesIO(content)):
        return False
    with zipfile.ZipFile(BytesIO(content)) as archive:
        notebooks = [part for part in archive.infolist() if part.filename.endswith(".ipynb")]
        readable = [part for part in notebooks if not part.flag_bits & 1]  # the others need a password
        return any(holds_solutions(part.filename, archive.read(part)) for part in readable)
