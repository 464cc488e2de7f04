"""The runs that the λ slider has trained."""

import threading
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import Any

import pandas as pd

from ewc_nb.results.saving import ResultsFile, key_in_a_file
from ewc_nb.results.schema import Row, to_frame


class LiveRuns:
    """A widget's finished runs, and those of its file, of any preset and any version of the code.

    Trouble with the file stops no sweep. It is told in `note`, and the next save tries those rows again.
    """

    def __init__(self, out: str | PathLike[str] | None) -> None:
        self.name = None if out is None else str(out)
        self.path = None if out is None else Path(out).expanduser().absolute()  # the notebook may change its folder
        self.rows: dict[tuple[Any, ...], Row] = {}
        self.unsaved: list[Row] = []
        self.note = ""
        self.lock = threading.RLock()

    @cached_property
    def file(self) -> ResultsFile | None:
        return None if self.path is None else ResultsFile(self.path)

    def all(self) -> pd.DataFrame:
        with self.lock:
            return to_frame(self.rows.values())

    def read_file(self) -> None:
        """Take in the runs that the file has, from before a restart or from another sweep."""
        with self.lock:
            try:
                saved = [] if self.file is None else self.file.saved_runs().to_dict("records")
                self.rows = {key_in_a_file(row): row for row in saved} | self.rows
            except (OSError, ValueError) as error:
                self.note = f"Live runs are not saved in {self.name}, nor read from it: {error}"

    def add(self, new: list[Row]) -> None:
        with self.lock:
            self.rows.update((key_in_a_file(row), row) for row in new)
            self.unsaved += new
            try:
                self.note = "" if self.file is None else self.file.add(self.unsaved)
                self.unsaved = []
            except (OSError, ValueError) as error:
                cause = str(error.__cause__ or error).rstrip(".")
                self.note = (
                    f"New live runs are not saved, and will be lost with the kernel: {cause}. "
                    'To keep them, run ewc_nb.save_results(W.live, "FILE.csv"), where W is this widget\'s variable.'
                )
