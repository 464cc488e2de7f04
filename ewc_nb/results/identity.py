"""Which of a file's runs were made by the code at hand. It is those whose hashes are equal, and no others."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NoReturn

import pandas as pd

from ewc_nb.experiments.hashing import CodeHash
from ewc_nb.results.probes import with_one_text_for_each_probe
from ewc_nb.results.schema import Row

USERS_CODE = re.compile(r" ?\b(code|tasks|probe|source|own|py):[-/0-9a-f]+")  # the last four are from formats 2 and 3
NO_CODE = CodeHash("", "")
NEW_FILE = "Sweep into a new file, or give the experiment another name."


def without_hashes(text: str) -> str:
    """What a row's settings or data say in words."""
    return USERS_CODE.sub("", text).strip()


def changed_names(saved: str, now: str) -> str:
    """The variables whose short hashes differ between two texts of the column `reached`, in words."""
    before = {part.partition("=")[0] for part in saved.split()}
    changed = [part.partition("=")[0] for part in now.split() if part not in saved.split()]
    names = [name for name in changed if name in before] or changed
    return ", ".join(f"`{name}`" for name in dict.fromkeys(names)) or "the code, or a file that it reads"


@dataclass(frozen=True)
class Identity:
    """What a sweep's runs are made with."""

    preset: str
    settings: str
    data: str | None  # None while a preset's images are not loaded
    code: CodeHash = NO_CODE  # of a user's experiment or loop. Its hash is also a part of `settings`.
    functions: Mapping[str, CodeHash] = field(default_factory=dict)  # a user's estimators, by name

    def stamp(self, row: Row) -> Row:
        """The row, marked as made with this."""
        function = self.functions.get(row["estimator"], NO_CODE)
        code = function.whole or row["code"]
        reached = " ".join(dict.fromkeys([*function.reached.split(), *self.code.reached.split()]))
        return row | {"settings": self.settings, "data": self.data, "code": code, "reached": reached}

    def same_experiment(self, rows: pd.DataFrame) -> pd.DataFrame:
        rows = rows[(rows.preset == self.preset) & (rows.settings == self.settings)]
        return rows[rows.data.isin(rows.data[-1:] if self.data is None else [self.data])]

    def own_runs(self, rows: pd.DataFrame) -> pd.DataFrame:
        """The rows of this experiment, but for those of its functions as they were before an edit."""
        rows = self.same_experiment(rows)
        codes = rows.estimator.map({name: function.whole for name, function in self.functions.items()})
        return rows[codes.isna() | (codes == rows.code)]

    def edited_experiment(self, rows: pd.DataFrame, file: object) -> pd.DataFrame:
        """If no row is this experiment's, those that have its name. Raises if they differ in more than their hashes."""
        named = rows[rows.preset == self.preset]
        if named.empty or len(self.same_experiment(rows)):
            return rows[:0]
        for what, now in (("settings", without_hashes(self.settings)), ("data", without_hashes(self.data or ""))):
            saved = named[what].map(without_hashes)
            if not (saved == now).any():
                raise ValueError(
                    f"{file} holds {self.preset} runs with other {what} ({saved.iloc[-1] or 'your own'}) "
                    f"than this sweep's ({now or 'your own'}). {NEW_FILE}"
                )
            named = named[saved == now]
        return named

    def edited_functions(self, rows: pd.DataFrame) -> dict[str, pd.DataFrame]:
        """For each function that has no rows as it is now, the rows that have its name."""
        rows = self.same_experiment(rows)
        edited = set(rows.estimator) & (set(self.functions) - set(self.own_runs(rows).estimator))
        return {name: rows[rows.estimator == name] for name in sorted(edited)}

    def check(self, rows: pd.DataFrame, file: object) -> list[str]:
        """Raise if the file's runs of this name may be of other code. Returns a note for each edited function."""

        def refuse(cause: str) -> NoReturn:
            way_on = "If the code as it is now would give those same runs, pass assume_unchanged=True once."
            raise ValueError(f"{file} holds {self.preset} runs {cause}. {NEW_FILE} {way_on}")

        for last in self.edited_experiment(rows, file)[-1:].to_dict("records"):
            if "code:" not in last["settings"]:
                refuse("that an earlier release saved, with no hash of your code")
            if last["settings"] == self.settings:
                refuse("on other data: the tasks have changed")
            refuse(f"of other code. This has changed since: {changed_names(last['reached'], self.code.reached)}")
        notes = []
        for name, earlier in self.edited_functions(rows).items():
            if not earlier.code.iloc[-1].startswith("code:"):
                refuse(f"of {name} that an earlier release saved, with no hash of your code")
            changed = changed_names(earlier.reached.iloc[-1], self.functions[name].reached)
            notes.append(
                f"The runs of {name} in {file} are kept apart, and trained again. This has changed: {changed}."
            )
        return notes

    def adopted(self, rows: pd.DataFrame, file: object) -> list[Row]:
        """All the rows, with today's hashes in those that `check` doubts: the user's word that nothing has changed."""
        rows = with_one_text_for_each_probe(rows)
        several = f"has runs of several versions in {file}, and only one can be unchanged. {NEW_FILE}"
        earlier = self.edited_experiment(rows, file)
        if len(earlier[["settings", "data"]].drop_duplicates()) > 1:
            raise ValueError(f"{self.preset} {several}")
        rows.loc[earlier.index, ["settings", "data"]] = self.settings, self.data
        for name, earlier in self.edited_functions(rows).items():
            if len(set(earlier.code) - {""}) > 1:  # format 1 has no such column
                raise ValueError(f"{name} {several}")
            rows.loc[earlier.index, "code"] = self.functions[name].whole
        own = set(self.own_runs(rows).index)
        return [self.stamp(row) if i in own else row for i, row in rows.to_dict("index").items()]
