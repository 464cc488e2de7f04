"""Copies of the lessons for students, written without ever overwriting someone's work."""

import hashlib
import json
import re
from pathlib import Path
from typing import Any

import nbformat

PACKAGE = Path(__file__).parents[1]
INSTALLED = (PACKAGE / "notebooks").is_dir()  # a wheel holds the lessons; a checkout has them beside the package
LESSONS = (PACKAGE if INSTALLED else PACKAGE.parent) / "notebooks"
MANIFEST = ".ewc-nb-handout.json"  # a hash of each file as we wrote it, to tell ours from edited ones
SOLUTION = re.compile(r"^( *)### BEGIN SOLUTION\n.*?### END SOLUTION", re.MULTILINE | re.DOTALL)


def lessons() -> list[Path]:
    return sorted(LESSONS.glob("[0-9]*.ipynb"))


def read_lesson(path: Path, solutions: bool, outputs: bool, source: str | None = None) -> Any:
    notebook = nbformat.read(path, as_version=4)
    for cell in notebook.cells:
        if cell.cell_type != "code":
            continue
        tags = cell.metadata.get("tags", [])
        if not solutions:
            cell.source = SOLUTION.sub(
                r"\1# Your code here, in place of the next line.\n\1raise NotImplementedError", cell.source
            )
        if source and "setup" in tags:
            cell.source = cell.source.replace('SOURCE = ""', f"SOURCE = {json.dumps(source, ensure_ascii=False)}", 1)
        if not outputs or ("exercise" in tags and not solutions):
            cell.outputs, cell.execution_count = [], None
    return notebook


def digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def write_files(folder: Path, files: dict[str, bytes]) -> tuple[list[Path], list[Path]]:
    """Returns the files written, and those kept because they are not as we left them."""
    folder.mkdir(parents=True, exist_ok=True)
    try:
        ours = dict(json.loads((folder / MANIFEST).read_bytes()))
    except (FileNotFoundError, ValueError, TypeError):
        ours = {}  # then every file that differs counts as edited
    written, kept = [], []
    for name, content in files.items():
        path = folder / name
        if path.is_symlink() or (path.exists() and digest(path.read_bytes()) not in (ours.get(name), digest(content))):
            kept.append(path)
            continue
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(content)
        ours[name] = digest(content)
        written.append(path)
    (folder / MANIFEST).write_text(json.dumps(ours, indent=1))
    return written, kept


def write_handout(
    folder: Path, solutions: bool = False, html: bool = False, source: str | None = None
) -> tuple[list[Path], list[Path]]:
    notebooks = {path.stem: read_lesson(path, solutions, outputs=html, source=source) for path in lessons()}
    if html:
        from ewc_nb.teaching.pages import make_pages

        return write_files(folder, make_pages(notebooks))
    return write_files(folder, {f"{name}.ipynb": nbformat.writes(nb).encode() for name, nb in notebooks.items()})


def copy_lessons(folder: Path) -> None:
    """The lessons as they are, where the folder has none of that name."""
    if missing := {path.name: path.read_bytes() for path in lessons() if not (folder / path.name).exists()}:
        write_files(folder, missing)
