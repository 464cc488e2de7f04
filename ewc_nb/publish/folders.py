"""Write files into someone's folder, without overwriting their work, leaving half a file or giving away a solution."""

import hashlib
import json
import os
from collections.abc import Collection
from enum import StrEnum
from pathlib import Path

from ewc_nb.publish.solutions import holds_solutions

MANIFEST = ".ewc-nb-handout.json"  # a hash of each file as we wrote it, to tell ours from edited ones
PURPOSE_KEY = "/purpose"  # in the manifest, where no file can have this name


class Purpose(StrEnum):
    """What a folder is for. The first command that writes there decides, and it never changes."""

    SOURCE = "your own copy of the course"
    HANDOUT = "the students' notebooks"
    SITE = "the students' site"
    SOLVED_HANDOUT = "notebooks with solutions"
    SOLVED_SITE = "a site with solutions"
    GRADING = "the homework's grading"


FOR_STUDENTS = Purpose.HANDOUT, Purpose.SITE
Outcome = dict[str, list[Path]]  # the files "written", "removed", and "kept" since they are not as we wrote them


def read_manifest(folder: Path) -> dict[str, str]:
    """The hash of each file that we wrote here. If it is lost, every file that differs from ours counts as edited."""
    try:
        return dict(json.loads((folder / MANIFEST).read_bytes()))
    except (OSError, ValueError, TypeError):
        return {}


def purpose_of(folder: Path) -> str | None:
    """One of the values of `Purpose`, or None for a folder that no command has written."""
    return read_manifest(folder).get(PURPOSE_KEY)


def check_folder(folder: Path, purpose: Purpose) -> None:
    """Raise ValueError unless the folder may be written for this purpose."""
    if folder.exists() and not folder.is_dir():
        raise ValueError(f"{folder} is a file. Name a folder.")
    earlier = purpose_of(folder)
    if earlier not in (None, purpose):
        raise ValueError(f"Nothing was written. {folder} is for {earlier}. Name another folder for {purpose}.")
    if purpose in FOR_STUDENTS:
        solved = [str(path) for path in folder.rglob("*") if holds_solutions(path)][:5]
        if solved:
            raise ValueError(
                f"Nothing was written. {folder} would be for students, but it holds solutions, such as in "
                f"{', '.join(solved)}. Name another folder, or move these files away."
            )
        return
    for parent in folder.resolve().parents:
        if purpose_of(parent) in FOR_STUDENTS:
            raise ValueError(
                f"Nothing was written. {parent} is for {purpose_of(parent)}, so no solutions may go inside it."
            )
    has_lessons = any(folder.glob("[0-9]*.ipynb")) or any(folder.glob("notebooks/[0-9]*.ipynb"))
    if earlier is None and has_lessons:  # a lecturer's or a student's, and neither is ours to change
        raise ValueError(f"Nothing was written. {folder} holds lessons already. Name another folder for {purpose}.")


def content_hash(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def write_whole(path: Path, content: bytes) -> None:
    """Write the whole file or none of it, and make its folder."""
    draft = path.with_name(f".{path.name}.draft")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        draft.write_bytes(content)
        draft.replace(path)
    except OSError as error:
        raise OSError(f"Could not write {path}: {error.strerror}. The same command goes on from here.") from error
    finally:
        if draft.exists():
            draft.unlink()


def write_files(folder: Path, files: dict[str, bytes], purpose: Purpose, staying: Collection[str] = ()) -> Outcome:
    """Write the files by their names, and remove our earlier ones that are neither among them nor `staying`."""
    check_folder(folder, purpose)
    ours = read_manifest(folder)
    ours.pop(PURPOSE_KEY, None)

    def is_one_of(path: Path, *digests: str | None) -> bool:
        return path.is_file() and not path.is_symlink() and content_hash(path.read_bytes()) in digests

    def is_inside(path: Path) -> bool:
        return path.resolve().is_relative_to(folder.resolve())  # a link could lead back to the lessons

    outcome: Outcome = {"written": [], "removed": [], "kept": []}
    for name in sorted(ours.keys() - files.keys() - set(staying)):
        path = folder / name
        if is_inside(path) and is_one_of(path, ours[name]):
            path.unlink()
            outcome["removed"].append(path)
        if path.exists():
            outcome["kept"].append(path)
        else:
            del ours[name]
    try:
        for name, content in files.items():
            path = folder / name
            if is_inside(path) and (
                not os.path.lexists(path) or is_one_of(path, ours.get(name), content_hash(content))
            ):
                write_whole(path, content)
                ours[name] = content_hash(content)
                outcome["written"].append(path)
            else:
                outcome["kept"].append(path)
    finally:
        write_whole(folder / MANIFEST, json.dumps({PURPOSE_KEY: purpose, **ours}, indent=1).encode())
    return outcome
