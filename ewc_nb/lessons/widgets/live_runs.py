"""The runs that the λ slider has trained."""

import threading
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import Any

import pandas as pd

from ewc_nb.results.loading import functions_apart
from ewc_nb.results.saving import Identity, ResultsFile
from ewc_nb.results.schema import Row, key_of, to_frame


class LiveRuns:
    """A widget's finished runs, by preset.

    Trouble with the file stops no sweep. It is told in `note`, and the next save tries those rows again.
    """

    def __init__(self, out: str | PathLike[str] | None) -> None:
        self.name = None if out is None else str(out)
        self.path = None if out is None else Path(out).expanduser().absolute()  # the notebook may change its folder
        self.rows: dict[str, dict[tuple[Any, ...], Row]] = defaultdict(dict)  # by preset and run
        self.unsaved: dict[str, list[Row]] = defaultdict(list)
        self.identities: dict[str, Identity] = {}
        self.note = ""
        self.lock = threading.RLock()

    @cached_property
    def file(self) -> ResultsFile | None:
        return None if self.path is None else ResultsFile(self.path)

    def of(self, preset: str) -> pd.DataFrame:
        """This preset's runs, but not those of a function as it was before an edit."""
        with self.lock:
            codes = self.identities.get(preset, Identity(preset)).codes
            rows = [row for row in self.rows[preset].values() if codes.get(row["estimator"]) in (None, row["code"])]
        return functions_apart(to_frame(rows))[0]

    def look(self, preset: str, identify: Callable[[], Identity]) -> None:
        """Take in the file's runs of this preset. `identify` may be slow, so it is only called if there are some."""
        with self.lock:
            try:
                if preset not in self.identities:
                    if self.file is None or not (self.file.read().preset == preset).any():
                        return
                    self.identities[preset] = identify()
            except Exception as error:  # also of a user's function, which Run will show in full
                self.note = f"Live runs are not saved in {self.name}, nor read from it: {error}"
                return
            self.load(self.identities[preset])

    def load(self, identity: Identity, pin: bool = False) -> None:
        """Take in the file's runs with this identity, and drop those in memory of the experiment before an edit."""
        preset = identity.preset
        with self.lock:
            before = self.identities.get(preset, identity)
            identity = replace(identity, codes={**before.codes, **identity.codes})
            self.identities[preset] = identity
            found: list[Row] = []
            try:
                if self.file is not None:
                    saved, trusted = self.file.saved_runs(identity)
                    found = saved.to_dict("records")
                    if pin and trusted:
                        self.file.pin(identity)
            except (OSError, ValueError) as error:
                self.note = f"Live runs are not saved in {self.name}, nor read from it: {error}"

            def current(rows: Any) -> list[Row]:
                return [row for row in rows if not identity.conflict(row["settings"], row["data"])]

            known = identity.claim(to_frame(current(self.rows[preset].values())), "The widget")[0]
            self.rows[preset] = {key_of(row): row for row in [*found, *known.to_dict("records")]}
            self.unsaved[preset] = current(self.unsaved[preset])

    def add(self, preset: str, new: list[Row]) -> None:
        with self.lock:
            self.rows[preset].update((key_of(row), row) for row in new)
            self.unsaved[preset] += new
            try:
                self.note = "" if self.file is None else self.file.add(self.unsaved[preset])
                self.unsaved[preset] = []
            except (OSError, ValueError) as error:
                cause = str(error.__cause__ or error).rstrip(".")
                self.note = (
                    f"New live runs are not saved, and will be lost with the kernel: {cause}. "
                    'To keep them, run ewc_nb.save_results(W.live, "FILE.csv"), where W is this widget\'s variable.'
                )
