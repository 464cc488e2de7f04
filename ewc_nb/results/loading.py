"""Load results: the stored sweeps, the paper's numbers, and users' files, which are pooled."""

import warnings
from collections.abc import Iterable
from functools import cache
from os import PathLike
from pathlib import Path

import pandas as pd

from ewc_nb.engine.estimators import Signs
from ewc_nb.experiments.experiment import CONTROL_FISHERS, Experiment, ExperimentOrLoop, TrainingLoop
from ewc_nb.experiments.hashing import hash_code
from ewc_nb.experiments.presets import PRESETS, resolve_preset
from ewc_nb.results.identity import without_hashes
from ewc_nb.results.probes import with_one_text_for_each_probe
from ewc_nb.results.saving import spare_of
from ewc_nb.results.schema import (
    EXPERIMENT,
    LOOP,
    NO_EWC,
    RUN,
    looks_like_results,
    read_file,
    to_frame,
    trimmed,
    with_one_spelling_of_lambda,
)
from ewc_nb.results.summary import quantity

Place = str | PathLike[str] | Experiment
Found = list[tuple[str, pd.DataFrame]]  # each file's name and runs

STORED = Path(__file__).parent / "stored"
SUCCESSORS = STORED / "digits-successors.csv"
PERMUTED_DIGITS = "permuted-digits"  # the name of lesson 9's TrainingLoop


# The stored sweeps


def stored_presets() -> list[str]:
    return [name for name in PRESETS if (STORED / f"{name}.csv").exists()]


def select(
    runs: pd.DataFrame, normalize: bool | None, controls: bool | None, signs: bool | None = None
) -> pd.DataFrame:
    """Narrow the runs as `load_results` does. None keeps all, and the runs without EWC belong to every selection."""
    if normalize is not None:
        runs = runs[(runs["normalize"] == normalize) | (runs.estimator == NO_EWC)]
    if controls is not None and not controls:
        runs = runs[~runs.family.isin([str(control) for control in CONTROL_FISHERS])]
    if signs is not None and not signs:
        runs = runs[runs.family != Signs.family]
    return runs


def whole_seeds(stored: pd.DataFrame) -> pd.DataFrame:
    """The seeds that are stored for all these estimators. Some choices were run on fewer seeds than others."""
    estimators = stored.groupby("seed").estimator.transform("nunique")
    return stored[estimators == estimators.max()]


def stored_runs(study: ExperimentOrLoop, normalize: bool) -> pd.DataFrame:
    """The study's stored runs, which must not be modified. Empty if there are none, as for a changed preset."""
    if study.name == PERMUTED_DIGITS and isinstance(study, TrainingLoop):
        runs = read_stored(PERMUTED_DIGITS)
        return runs[runs.settings == LOOP + hash_code(study.code).whole]
    if study.name not in stored_presets() or study != PRESETS[study.name]:
        return to_frame([])
    return select(read_stored(study.name), normalize, None)


@cache
def read_stored(name: str) -> pd.DataFrame:
    return read_file(STORED / f"{name}.csv")[0]


def stored_successors(normalize: bool = False) -> pd.DataFrame:
    """The stored runs of lesson 8, one row for each: the digits sweep with SIGNS, and the lesson's functions.

    normalize: take the runs in which each Fisher was scaled to sum to 1.
    """
    digits = load_results(PRESETS["digits"], normalize=normalize, signs=True)
    successors = load_results(SUCCESSORS, normalize=normalize)
    return pd.concat([digits, successors[successors.estimator != NO_EWC]], ignore_index=True)


def stored_permuted_digits() -> pd.DataFrame:
    """The stored runs of lesson 9's training loop, one row for each."""
    return load_results(STORED / f"{PERMUTED_DIGITS}.csv")


# The paper's numbers, from van de Ven (ICLR Blogposts 2025, arXiv:2502.11756), 30 seeds. None was computed here.


@cache
def read_quoted(file: str) -> pd.DataFrame:
    return pd.read_csv(Path(__file__).parent / "paper" / file)


def quoted(file: str, preset: str | ExperimentOrLoop) -> pd.DataFrame:
    rows = read_quoted(file)
    return rows[rows.preset == resolve_preset(preset).dataset].drop(columns="preset")


def paper_curves(preset: str | ExperimentOrLoop) -> pd.DataFrame:
    """The paper's curves, with a row for each `estimator` and `lam`, and the accuracy in `percent`.

    They are read off the published figures, to about ±0.2 points, and are empty where one line hides another.

    preset: chooses the data set. The paper has no curves for digits, so that gives an empty table.
    """
    return quoted("curves.csv", preset)


def paper_table(preset: str | ExperimentOrLoop) -> pd.DataFrame:
    """The paper's table, with a row for each estimator: `percent`, its standard error `sem`, and `half_rise`.

    The half-rises are taken from the paper's curves. The `seconds` are for one run on an RTX 2000 Ada.

    preset: chooses the data set. The paper has no table for digits, so that gives an empty one.
    """
    return quoted("table.csv", preset).set_index("estimator")


# Users' files


def files_in(folder: Path) -> list[Path]:
    """The files at any depth, but for hidden ones and sweeps' locks. A link to a folder is not followed."""
    paths = [path for path in sorted(folder.rglob("*")) if path.is_symlink() or not path.is_dir()]
    shown = [path for path in paths if not any(part.startswith(".") for part in path.relative_to(folder).parts)]
    return [path for path in shown if path.suffix != ".lock"]


def read_folder(folder: Path) -> tuple[Found, list[str]]:
    """A folder's results, and notes on what is left out. One damaged file must not stop a class's pool."""
    found: Found = []
    notes = []
    others = []
    for path in files_in(folder):
        try:
            if path.suffix.lower() == ".csv" or looks_like_results(path):
                runs, left_out = read_file(path)
                found.append((str(path), runs))
                notes += left_out
            else:
                others.append(str(path.relative_to(folder)))
        except (OSError, ValueError) as error:
            notes.append(f"{error} It is left out.")
    if others:
        names = ", ".join(others[:20]) + (f" and {len(others) - 20} more" if len(others) > 20 else "")
        notes.append(f"Left out of {folder}, as they are no results in 'CSV UTF-8': {names}.")
    if not found:
        raise FileNotFoundError("\n".join([f"The folder {folder} holds no results file.", *notes]))
    return found, notes


def read_place(path: Path) -> tuple[Found, list[str]]:
    """The results in a folder, or in a file and the one that waits beside it, with notes."""
    if not path.exists():
        raise FileNotFoundError(f"{path} is neither a file, a folder nor a preset ({', '.join(PRESETS)}).")
    if path.is_dir():
        return read_folder(path)
    found: Found = []
    notes = []
    for file in filter(Path.exists, (path, spare_of(path))):
        runs, left_out = read_file(file)
        found.append((str(file), runs))
        notes += left_out
    return found, notes


def stored_name(source: Place) -> str | None:
    """The preset whose stored sweep is meant, or None for a path."""
    if isinstance(source, str) and source in PRESETS:
        path = Path(source)
        if any(map(looks_like_results, path.rglob("*.csv") if path.is_dir() else [path])):
            raise ValueError(
                f'"{source}" is a preset, and also holds results here. Write load_results("./{source}") for yours, '
                f'and load_results(get_preset("{source}")) for the stored sweep. Or rename yours.'
            )
        source = PRESETS[source]
    if not isinstance(source, Experiment):
        return None
    if source != PRESETS.get(source.name):
        raise ValueError(f"Only presets have stored sweeps. Name the file that the runs of {source.name} are in.")
    if source.name not in stored_presets():
        command = f"ewc-nb sweep --preset {source.name} --out FILE.csv"
        raise ValueError(f"No {source.name} sweep is stored. Run `{command}`.")
    return source.name


def functions_apart(runs: pd.DataFrame) -> tuple[pd.DataFrame, list[str]]:
    """Different functions of one name get a name each. Returns the runs, and the names that were shared."""
    codes = runs.groupby(["preset", "estimator"]).code
    variant = codes.transform(lambda own: pd.factorize(own)[0] + 1)
    shared = codes.transform("nunique") > 1
    names = runs.estimator.mask(shared, runs.estimator + " (variant " + variant.astype(str) + ")")
    return runs.assign(estimator=names), list(runs.estimator[shared].unique())


def experiments_apart(runs: pd.DataFrame) -> tuple[pd.DataFrame, list[str]]:
    """Where one preset's rows differ in settings or data, each variant gets a preset name of its own, and a note."""
    variants = runs[EXPERIMENT].drop_duplicates()
    variants = variants[variants.preset.duplicated(keep=False)]
    if variants.empty:
        return runs, []
    names = runs.preset.copy()
    lines = ["These runs differ in their code, settings or data, and are kept apart:"]
    for (_, variant), number in zip(variants.iterrows(), variants.groupby("preset").cumcount() + 1, strict=True):
        rows = (runs[EXPERIMENT] == variant).all(axis=1)
        name = f"{variant.preset} (variant {number})"
        names[rows] = name
        words = " ".join(map(without_hashes, [variant.settings, variant.data])).strip(": ")
        lines.append(f"{name}: {quantity(rows.sum(), 'run')} ({words}), first in {runs.file[rows].iloc[0]}")
    return runs.assign(preset=names), ["\n".join(lines)]


def without_repeats(runs: pd.DataFrame) -> tuple[pd.DataFrame, list[str]]:
    """A run counts once, as first seen. Repeats that ended at another accuracy get a note."""
    repeated = runs.duplicated(EXPERIMENT + RUN)
    scored = runs.assign(accuracy=runs.accuracy.round(5)).duplicated([*EXPERIMENT, *RUN, "accuracy"])
    notes = [
        f"{file} repeats {quantity(len(rows), 'run')} with other accuracies, "
        f"on the seeds {sorted(set(rows.seed.tolist()))}. Each counts once, as first seen. Train other seeds."
        for file, rows in runs[repeated & ~scored].groupby("file", sort=False)
    ]
    return runs[~repeated].reset_index(drop=True), notes


def load_results(
    *sources: Place | Iterable[Place],
    normalize: bool | None = None,
    controls: bool | None = None,
    signs: bool | None = None,
) -> pd.DataFrame:
    """Load runs, and pool them into one table with a row for each run. A run that occurs twice counts once.

    sources: presets' names, for their stored sweeps, and results files or folders of them.
    normalize: True takes the runs in which each Fisher sums to 1, and False the others.
    controls, signs: whether to include UNIFORM and SHUFFLED, and SIGNS.

    Without these three, a preset gives the paper's plain runs, and a file gives all of its runs. Whatever else is left
    out is named in a warning.
    """
    found: Found = []
    notes = []
    for item in sources:
        for source in [item] if isinstance(item, str | PathLike | Experiment) else item:
            name = stored_name(source)
            if name is None:
                files, left_out = read_place(Path(source).expanduser())  # type: ignore[arg-type]
                found += [(file, select(runs, normalize, controls, signs)) for file, runs in files]
                notes += left_out
            else:
                chosen = select(read_stored(name), bool(normalize), bool(controls), bool(signs))
                found.append((f"The stored {name} sweep", whole_seeds(chosen)))
    if not found:
        raise ValueError("Name a preset, a results file or a folder of them.")
    runs = with_one_spelling_of_lambda(pd.concat([runs.assign(file=file) for file, runs in found], ignore_index=True))
    runs = with_one_text_for_each_probe(runs)
    runs, repeats = without_repeats(runs)
    runs, variants = experiments_apart(runs)
    runs, shared = functions_apart(runs)
    if shared:
        variants.append(f"Different functions share the name {', '.join(shared)}, and are kept apart.")
    for note in [*notes, *repeats, *variants]:
        warnings.warn(note, stacklevel=2)
    return trimmed(runs)
