"""Add rows to a results file so that no crash, full disk or second sweep can damage it.

There is one way to save: under a lock, write a whole new file beside the old one, and swap it in.
"""

import os
import shutil
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import pandas as pd
from filelock import FileLock

from ewc_nb.results.schema import (
    ADDED_IN,
    EXPERIMENT,
    FORMAT,
    MAX_BYTES,
    columns,
    count_tasks,
    from_bytes,
    header_for,
    key_of,
    read_bytes,
    tasks_in,
    to_frame,
    to_lines,
    without_torn_row,
    written_columns,
)

Rows = Sequence[Mapping[Any, Any]]

SECONDS_HELD = 2.0  # a virus scanner lets go within this


def file_for(out: str | os.PathLike[str]) -> Path:
    path = Path(out).expanduser()
    if path.is_dir() or str(out).endswith(("/", os.sep)):
        raise ValueError(f"{out} is a folder. Add a file name, as in {path / 'runs.csv'}.")
    return path


def spare_of(path: Path) -> Path:
    """Where rows wait while another program holds the file."""
    return path.with_name(f"{path.stem}.waiting.csv")


def lock_of(path: Path) -> Path:
    return path.with_name(f"{path.name}.lock")


def headers_we_wrote(task_count: int) -> Iterator[str]:
    """The header of a file for this many tasks, in each format."""
    for version in range(1, FORMAT + 1):
        names = columns(task_count) if version < 3 else written_columns(task_count)
        yield ",".join(name for name in names if ADDED_IN.get(name, 1) <= version)


def key_in_a_file(row: Mapping[Any, Any]) -> tuple[Any, ...]:
    return *(row[column] for column in EXPERIMENT), *key_of(row)


class ResultsFile:
    """A results file to add to. It remembers what it wrote last, so that a save need not parse the file again."""

    def __init__(self, out: str | os.PathLike[str]) -> None:
        self.path = file_for(out).resolve()
        self.written: bytes | None = None
        self.keys: set[tuple[Any, ...]] = set()  # of the runs in it
        self.task_count = 0  # that it has columns for

    def content(self) -> bytes:
        return without_torn_row(read_bytes(self.path)) if self.path.exists() else b""

    def read(self) -> pd.DataFrame:
        """All the rows. A file that would lose something if we wrote it again is refused."""
        raw = self.content()
        if not raw:
            return to_frame([])
        runs, notes = from_bytes(raw, self.path)
        header = raw.partition(b"\n")[0].decode("utf-8-sig").strip()
        if notes or header not in headers_we_wrote(count_tasks(runs.columns)):
            raise ValueError(
                f"{self.path} was saved by another program. Sweep into a new file; load_results pools both."
            )
        return runs

    def saved_runs(self) -> pd.DataFrame:
        """All the rows, with those that wait beside the file."""
        return pd.concat([self.read(), ResultsFile(spare_of(self.path)).read()], ignore_index=True)

    def check_room(self, size: int) -> None:
        if size > MAX_BYTES:
            raise ValueError(
                f"{self.path} would grow past the limit of {MAX_BYTES / 1e6:.0f} MB a file. "
                "Sweep fewer seeds into each file; load_results pools them."
            )

    def swap_in(self, whole: bytes) -> None:
        """Make this the file's content: a reader sees the old file or the new one. The caller holds the lock."""
        self.check_room(len(whole))
        draft = self.path.with_name(f".{self.path.name}.draft")
        try:
            with draft.open("wb") as file:
                file.write(whole)
                file.flush()
                os.fsync(file.fileno())
            if self.path.exists():
                self.path.open("r+b").close()  # raises for a read-only file, which a swap would replace
                shutil.copymode(self.path, draft)
            draft.replace(self.path)
        finally:
            draft.unlink(missing_ok=True)

    def write(self, rows: Rows) -> None:
        """Save the rows that the file lacks, after its own. The caller holds the lock."""
        start = self.content()
        if start != self.written or tasks_in(rows) > self.task_count:
            saved = self.read().to_dict("records")
            self.written = None
            self.keys = set(map(key_in_a_file, saved))
            self.task_count = tasks_in([*saved[:1], *rows])
            start = (header_for(self.task_count) + to_lines(saved, self.task_count)).encode()
        new: dict[tuple[Any, ...], Mapping[Any, Any]] = {}
        for row in rows:
            if key_in_a_file(row) not in self.keys:
                new.setdefault(key_in_a_file(row), row)
        whole = start + to_lines(new.values(), self.task_count).encode()
        self.swap_in(whole)
        self.written = whole
        self.keys.update(new)

    @contextmanager
    def locked(self) -> Iterator[None]:
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with FileLock(lock_of(self.path)):
                yield
        except OSError as error:
            raise OSError(
                f"Could not save to {self.path}: {error.strerror or error}. Its earlier rows are safe, "
                "and the same command goes on from them."
            ) from error

    def add(self, rows: Rows) -> str:
        """Save the rows that the file lacks. Returns a note for the user if they had to go elsewhere, or else "".

        Windows cannot write to a file that a spreadsheet has open. The rows then wait beside it for the next save.
        """
        spare = ResultsFile(spare_of(self.path))
        deadline = time.monotonic() + SECONDS_HELD
        with self.locked():
            waiting = spare.read().to_dict("records") if spare.path.exists() else []
            while True:
                try:
                    self.write([*waiting, *rows])
                    break
                except PermissionError:
                    if waiting or time.monotonic() > deadline:
                        spare.write(rows)
                        held = f"Another program holds {self.path}."
                        return f"{held} New runs wait in {spare.path.name} until the next save."
                    time.sleep(0.1)
            with suppress(OSError):  # if it stays, its rows are only passed over next time
                spare.path.unlink()
        return ""

    def edit(self, change: Callable[[pd.DataFrame], Rows]) -> None:
        """Replace the rows by what `change` makes of them. If it raises, the file stays as it is."""
        self.add([])  # moves the waiting rows over
        with self.locked():
            rows = change(self.read())
            self.swap_in((header_for(tasks_in(rows)) + to_lines(rows, tasks_in(rows))).encode())


def save_results(runs: pd.DataFrame, out: str | os.PathLike[str]) -> None:
    """Add runs to a results file. A run that the file already holds stays as it is there.

    Unlike `to_csv`, this never lets a name become a spreadsheet's formula.

    runs: one row for each run, from `sweep`, `load_results` or a widget's `live`.
    out: the file, which may be new.
    """
    note = ResultsFile(out).add(runs.to_dict("records"))
    if note:
        raise OSError(note)
