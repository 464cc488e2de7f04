"""The results format: its columns, and their CSV text. docs/reference.md says what each column means.

The text is written in one way, and is also read after it has been through a spreadsheet.
"""

import csv
import io
import re
from collections.abc import Callable, Container, Iterable, Mapping
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from ewc_nb.engine.estimators import FAMILIES
from ewc_nb.experiments.experiment import CONTROL_FISHERS

Row = dict[Any, Any]  # by column
Check = Callable[[Any, str], None]  # (which rows are wrong, why): raises for the first

FORMAT = 4  # the one that is written
ADDED_IN = {"code": 2, "test_accuracy": 3, "reached": 4}  # the columns that older formats lack
NO_EWC = "NO EWC"
LOOP = "loop:"  # starts the settings of a TrainingLoop
OUR_FAMILIES = (NO_EWC, *FAMILIES, *map(str, CONTROL_FISHERS))  # any other name is a user's function
OUR_NAME = re.compile(rf"({'|'.join(OUR_FAMILIES)})(| \(.*\))", re.IGNORECASE)
EXPERIMENT = ["preset", "settings", "data"]  # rows are comparable if these agree
RUN = ["estimator", "code", "normalize", "lam", "seed"]  # and the same run if these do too
MAX_BYTES = 50_000_000
TITLE_ROWS = 50  # at most, above the header
FORMULA_STARTS = tuple("=+-@\t\r'")
TRUTH = {"true": True, "1": True, "false": False, "0": False}
REQUIRED = ("format", "preset", "estimator", "family", "normalize", "lam", "seed", "status", "settings", "versions")


# The columns


def by_task(measure: str, task_count: int) -> list[str]:
    """A measure's column for each task, such as accuracy_1 and accuracy_2."""
    return [f"{measure}_{t}" for t in range(1, task_count + 1)]


def count_tasks(names: Container[Any]) -> int:
    """The number of accuracy_k columns."""
    task_count = 0
    while f"accuracy_{task_count + 1}" in names:
        task_count += 1
    return task_count


def tasks_scored(runs: pd.DataFrame) -> pd.Series:
    """How many tasks each run has that did not diverge. A file may have columns for more."""
    return runs.loc[runs.status == "ok", by_task("accuracy", count_tasks(runs.columns))].notna().sum(axis=1)


def columns(task_count: int) -> dict[str, str]:
    """The columns for this many tasks, in their order, each with its type."""
    measured = [column for measure in ("accuracy", "learned", "trace") for column in by_task(measure, task_count)]
    return {
        "format": "int64",
        **dict.fromkeys(["preset", "estimator", "family"], "str"),
        **dict.fromkeys(["n", "b"], "Int64"),
        "normalize": "bool",
        "lam": "float64",
        "seed": "int64",
        "status": "str",
        **dict.fromkeys(["accuracy", *measured, "test_accuracy", "seconds"], "float64"),
        **dict.fromkeys(["settings", "data", "device", "versions", "code", "reached"], "str"),
    }


def lambda_key(lam: float) -> float:
    """λ to six digits, which is as many as a spreadsheet may keep. Values with the same key count as one."""
    return float(f"{lam:.6g}")


def with_one_spelling_of_lambda(runs: pd.DataFrame) -> pd.DataFrame:
    """Replace values of λ that count as one by the one among them with the most digits."""
    values = sorted(runs.lam.unique(), key=lambda lam: len(f"{lam:.12g}"))
    longest = {lambda_key(lam): lam for lam in values}
    return runs.assign(lam=runs.lam.map({lam: longest[lambda_key(lam)] for lam in values}).astype(float))


def key_of(row: Mapping[Any, Any]) -> tuple[Any, ...]:
    """What makes two rows of one experiment the same run."""
    return tuple(lambda_key(row[column]) if column == "lam" else row[column] for column in RUN)


# The text


class NotResults(ValueError):
    """The file is something else altogether, not a damaged results file."""


def to_cell(column: str, kind: str, value: Any) -> str:
    """A value as it is written in the file."""
    if isinstance(value, str):
        return "'" + value if value.startswith(FORMULA_STARTS) else value  # text, never a formula
    if pd.isna(value):
        return ""
    if kind == "float64":
        return f"{value:.{12 if column == 'lam' else 6}g}"
    return str(value)


def tasks_in(rows: Iterable[Mapping[Any, Any]]) -> int:
    """The most tasks that a row has columns for."""
    return max(map(count_tasks, rows), default=1)


def written_columns(task_count: int) -> list[str]:
    """The columns in a file. `status` comes last, so that a row that was cut short can be told from a whole one."""
    return [*(column for column in columns(task_count) if column != "status"), "status"]


def header_for(task_count: int) -> str:
    return ",".join(written_columns(task_count)) + "\n"


def to_lines(rows: Iterable[Mapping[Any, Any]], task_count: int) -> str:
    """The rows as the text that goes under `header_for`."""
    kinds = columns(task_count)
    names = written_columns(task_count)
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    for row in rows:
        values = {**row, "format": FORMAT}
        writer.writerow(to_cell(name, kinds[name], values.get(name)) for name in names)
    return text.getvalue()


def to_frame(rows: Iterable[Mapping[Any, Any]]) -> pd.DataFrame:
    """The rows as a table with the right columns and types, also if there are none."""
    rows = list(rows)
    kinds = columns(tasks_in(rows))
    return with_one_spelling_of_lambda(pd.DataFrame(rows, columns=list(kinds), dtype=object).astype(kinds))


def trimmed(runs: pd.DataFrame) -> pd.DataFrame:
    """The runs without the columns for tasks that only other experiments in the file have."""
    return runs[list(columns(max(tasks_scored(runs), default=count_tasks(runs.columns)) or 1))]


def find_header(lines: Iterable[str]) -> tuple[int, str] | None:
    """The number of lines above the header, and its delimiter."""
    for start, line in enumerate(islice(lines, TITLE_ROWS)):
        delimiter = max(",;\t|", key=line.count)
        names = {name.strip().strip('"').strip().lower() for name in line.split(delimiter)}
        if {"preset", "estimator", "lam"} <= names:
            return start, delimiter
    return None


def each(cells: pd.Series, convert: Callable[[str], Any]) -> pd.Series:
    """Convert every cell. Most cells repeat, so each different one is converted once."""
    return cells.map({cell: convert(cell) for cell in cells.unique()}).astype(object)


def read_text(column: str, cell: str) -> str:
    """A cell's text without the mark that kept it from being a formula, in the letter case that we write."""
    cell = cell.removeprefix("'")
    ours = OUR_NAME.fullmatch(cell) if column in ("estimator", "family") else None
    if ours:
        return ours[1].upper() + ours[2].lower()
    keeps_case = column in ("preset", "estimator", "family", "reached") or "(" in cell  # a user's names, or a GPU's
    return cell if keeps_case else cell.lower()


def read_numbers(column: str, kind: str, cells: pd.Series, decimal_comma: bool, check: Check) -> pd.Series:
    """A column of numbers. `check` raises for the first cell that is none, or is out of range."""
    if decimal_comma:
        check(cells.str.contains(".", regex=False), "this file's other numbers have a decimal comma")
        cells = cells.str.replace(",", ".")
    filled = cells != ""
    check(filled & pd.to_numeric(cells, errors="coerce").isna(), "it must be a plain number, with no separator or unit")
    values = cells.where(filled, "nan").astype(float)
    most = 1 if "accuracy" in column or column.startswith("learned") else np.inf
    check((values < 0) | (values > most), "it is out of range")
    if not column.startswith("trace"):  # which may overflow
        check(np.isinf(values), "it is out of range")
    if kind == "float64":
        return values
    check(values % 1 > 0, "it must be a whole number")
    check((values >= 1e15) & ~cells.str.isdecimal().astype(bool), "a spreadsheet has rounded it")
    exact = {cell: int(cell) if cell.isdecimal() else int(float(cell)) for cell in cells[filled].unique()}
    check(cells.isin([cell for cell, value in exact.items() if value >= 2**63]), "it must be below 2⁶³")
    return pd.Series([exact.get(cell) for cell in cells], cells.index, dtype=object)  # a float would round a seed


def read_column(table: pd.DataFrame, column: str, kind: str, decimal_comma: bool, source: object) -> pd.Series:
    """The values, or a ValueError that names the first wrong cell."""
    cells = table[column]

    def check(wrong: Any, why: str) -> None:
        if wrong.any():
            line = wrong.idxmax()
            raise ValueError(f"{source}, line {line}: {column} is {cells[line]!r}, but {why}.")

    if column in REQUIRED:
        check(cells == "", "it must not be empty")
    if kind == "bool":
        values = each(cells, lambda cell: TRUTH.get(cell.lower()))
        check(values.isna(), "it must be True or False")
    elif kind == "str":
        values = each(cells, lambda cell: read_text(column, cell))
    else:
        values = read_numbers(column, kind, cells, decimal_comma, check)
    if column == "status":
        check(~values.isin(["ok", "diverged"]), "it must be ok or diverged")
    return values.astype(kind)  # type: ignore[call-overload]


def read_cells(text: str, source: object) -> pd.DataFrame:
    """The text of each cell, by line number and column, without empty rows and repeats of the header."""
    lines = io.StringIO(text, newline=None).readlines()
    header = find_header(lines)
    if header is None:
        raise NotResults(f"{source} is not a results file: it has no header with preset, estimator and lam.")
    start, delimiter = header
    options: Any = {"header": None, "dtype": object, "na_filter": False, "skip_blank_lines": False}
    try:
        body = io.StringIO("".join(lines[start:]))
        table = pd.read_csv(body, sep=delimiter, usecols=lambda column: True, skipinitialspace=True, **options)
    except ValueError as error:
        raise ValueError(f"{source} cannot be read as CSV: {error}") from None
    table = table.fillna("").apply(each, args=(lambda cell: " ".join(cell.split()),))
    table.columns = pd.Index([name.lower() for name in table.iloc[0]])
    table.index += start + 1
    is_header = table.iloc[:, list(table.columns).index("lam")].str.lower() == "lam"
    return table[~is_header & (table != "").any(axis=1)]


def from_text(text: str, source: object) -> tuple[pd.DataFrame, list[str]]:
    """The runs, and a note for each line that is no run, such as an average that someone has added."""
    table = read_cells(text, source)
    names = list(table.columns)
    if names.count("format") == 1:
        newest = pd.to_numeric(table["format"][table.iloc[:, names.index("preset")] != ""], errors="coerce").max()
        if newest > FORMAT:
            raise ValueError(f"{source} has results format {newest:g}. Upgrade ewc-nb to open it.")
    task_count = max(
        [1, *(int(name.removeprefix("learned_")) for name in names if re.fullmatch(r"learned_\d{1,3}", name))]
    )
    kinds = columns(task_count)
    table = table.assign(**{column: "" for column in ADDED_IN if column not in names})
    wrong = [column for column in kinds if list(table.columns).count(column) != 1]
    if wrong:
        raise ValueError(f"{source} must have each of these columns exactly once: {', '.join(wrong)}.")
    no_run = (table.status == "") & ((table.preset == "") | (table.estimator == ""))
    notes = [f"{source}, line {line} is no run, and is left out." for line in table.index[no_run]]
    table = table[~no_run]
    # One decimal mark for the whole file, so that 1.000 and 1,000 are never guessed at.
    fractions = table[[column for column in kinds if column.startswith(("accuracy", "learned", "seconds"))]]
    decimal_comma = "," in "".join(fractions.to_numpy().ravel())
    runs = pd.DataFrame({name: read_column(table, name, kind, decimal_comma, source) for name, kind in kinds.items()})
    unscored = runs.index[(runs.status == "ok") & runs.accuracy.isna()]
    if len(unscored):
        raise ValueError(f"{source}, line {unscored[0]}: the run has no accuracy, but is not marked as diverged.")
    recased = table.status != runs.status  # then the preset's letter case was changed too
    runs["preset"] = runs.preset.mask(recased, runs.preset.str.lower())
    return runs.reset_index(drop=True), notes


def without_torn_row(raw: bytes) -> bytes:
    """The content without the start of a row, which a killed sweep of format 3, or a broken copy, leaves."""
    header = raw[: raw.find(b"\n") + 1]
    is_ours = header.startswith(b"format,") and header.endswith(b",status\n")
    whole = raw.lower().endswith((b"\n", b",ok", b",diverged"))
    return raw[: raw.rfind(b"\n") + 1] if is_ours and not whole else raw


def from_bytes(raw: bytes, source: object) -> tuple[pd.DataFrame, list[str]]:
    """The runs and notes of `from_text`, from a file's content."""
    whole = without_torn_row(raw)
    try:
        text = whole.decode("utf-8-sig")
    except UnicodeDecodeError:
        raise ValueError(f"{source} is not UTF-8 text. In a spreadsheet, save it as 'CSV UTF-8'.") from None
    runs, notes = from_text(text, source)
    if len(whole) < len(raw):
        notes.append(f"The last line of {source} was cut short, and is left out.")
    return runs, notes


def read_bytes(path: Path) -> bytes:
    """The whole file, unless it is too large to be one of ours."""
    if not path.is_file():
        raise NotResults(f"{path} is not a results file: it is not a plain file.")
    size = path.stat().st_size
    if size > MAX_BYTES:
        raise ValueError(f"{path} has {size / 1e6:.0f} MB. The limit is {MAX_BYTES / 1e6:.0f} MB a file: split it.")
    return path.read_bytes()


def read_file(path: Path) -> tuple[pd.DataFrame, list[str]]:
    """The runs and notes of `from_text`, from a file."""
    return from_bytes(read_bytes(path), path)


def looks_like_results(path: Path) -> bool:
    """Whether it has a results file's header, whatever its name. Only its start is read."""
    if not path.is_file():
        return False
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        return find_header(file.read(100_000).splitlines()) is not None
