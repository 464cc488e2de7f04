"""`sweep`: turn what a user asks for into runs, and train those that are not saved yet."""

import os
import sys
import tempfile
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from itertools import islice
from numbers import Number
from os import PathLike
from pathlib import Path
from typing import Any

import pandas as pd
import torch
from tqdm import tqdm

from ewc_nb.engine.estimators import (
    FAMILIES,
    Batched,
    EstimatorLike,
    Exact,
    check_count,
    check_estimator,
    from_name,
    name_of,
)
from ewc_nb.engine.penalty.ewc import check_lambda
from ewc_nb.experiments.experiment import CONTROL_FISHERS, ControlFisher, ExperimentOrLoop, check_name
from ewc_nb.experiments.presets import resolve_preset
from ewc_nb.results.saving import ResultsFile, lock_of, spare_of
from ewc_nb.results.schema import (
    OUR_NAME,
    Row,
    from_text,
    header_for,
    key_of,
    lambda_key,
    tasks_in,
    to_lines,
    trimmed,
    with_one_spelling_of_lambda,
)
from ewc_nb.results.summary import quantity
from ewc_nb.sweeps.runs import Run, blank_row
from ewc_nb.sweeps.schedule import time_warning
from ewc_nb.sweeps.sources import Listener, Source, Survey, source_of
from ewc_nb.sweeps.workers import connect

MAX_RUNS = 100_000  # about what a results file can hold
TOO_MANY = f"That is more than {MAX_RUNS:,} runs. Sweep fewer seeds at a time."
BYTES_A_TASK = 3 * len("1.23457e-05,")  # at most, in a row of a results file
BYTES_FOR_THE_REST = 100  # the device's name, the means and the seconds


# Choosing the runs


def parse_estimator(text: str, study: ExperimentOrLoop) -> EstimatorLike | ControlFisher:
    """The estimator of this name, in any letter case. `exact-n` and a bare `batched` take the study's n and b."""
    name = "".join(text.split()).upper()
    short: dict[str, EstimatorLike | ControlFisher] = {str(control): control for control in CONTROL_FISHERS}
    n, b = study.sizes
    short |= {"EXACT-N": Exact(n), "EXACT(N)": Exact(n), "BATCHED": Batched(b), "BATCHED-SUM": Batched(b, "sum")}
    if name in short:
        return short[name]
    estimator = from_name(text)
    if estimator is None:
        names = ", ".join(sorted({*FAMILIES, *short} - {"EXACT(N)"})).lower()
        raise ValueError(
            f"There is no estimator {text!r}. Choose from {names}, "
            "or give a size as in 'exact(n=100)' or 'batched(b=64)'."
        )
    return estimator


def listed(values: Any, what: str) -> list[Any]:
    """One value or several as a list, which must be neither empty nor too long."""
    several = isinstance(values, Iterable) and not isinstance(values, str)
    found = list(islice(values, MAX_RUNS + 1)) if several else [values]  # it may have no end
    if len(found) > MAX_RUNS:
        raise ValueError(TOO_MANY)
    if not found:
        raise ValueError(f"Choose at least one {what}.")
    return found


def choose_estimators(estimators: Any, study: ExperimentOrLoop) -> list[EstimatorLike | ControlFisher]:
    """The user's `estimators=` as a list of estimators and functions, each with a name of its own."""
    chosen: dict[str, Any] = {}
    for estimator in listed(study.estimators if estimators is None else estimators, "estimator"):
        if isinstance(estimator, str):
            estimator = parse_estimator(estimator, study)
        elif not isinstance(estimator, ControlFisher):
            check_estimator(estimator)
        name = name_of(estimator)
        check_name(name)
        if callable(estimator) and OUR_NAME.fullmatch(name):
            raise ValueError(f"The name {name!r} is taken. Results go by name, so rename your function.")
        if chosen.setdefault(name, estimator) != estimator:
            raise ValueError(f"Two estimators are called {name!r}. Results go by name, so rename your function.")
    return list(chosen.values())


def check_seed(seed: Any) -> int:
    if check_count("A seed", seed, least=0) >= 2**63:
        raise ValueError(f"A seed must be below 2⁶³, which {seed} is not.")
    return int(seed)


def choose_runs(study: ExperimentOrLoop, seeds: Any, estimators: Any, lambdas: Any, normalize: bool) -> list[Run]:
    """For each seed, a run without EWC and then every estimator at every λ. A number of seeds counts from 0."""
    if isinstance(seeds, Number):
        seeds = range(check_count("The number of seeds", seeds))
    chosen = choose_estimators(estimators, study)
    values = map(check_lambda, listed(study.lambdas if lambdas is None else lambdas, "λ"))
    lams = {lambda_key(lam): lam for lam in values}.values()
    seeds = listed(seeds, "seed")
    if len(seeds) * (1 + len(chosen) * len(lams)) > MAX_RUNS:
        raise ValueError(TOO_MANY)
    runs = []
    for seed in dict.fromkeys(map(check_seed, seeds)):
        runs.append(Run(None, 0.0, seed))
        runs += [Run(estimator, lam, seed, bool(normalize)) for estimator in chosen for lam in lams]
    return runs


# Training them into a file


def as_saved(rows: Sequence[Row]) -> pd.DataFrame:
    """The rows, rounded as in a file, so that a resumed sweep returns what an unbroken one does."""
    task_count = tasks_in(rows)
    runs, _ = from_text(header_for(task_count) + to_lines(rows, task_count), "The sweep")
    return with_one_spelling_of_lambda(trimmed(runs))


def bytes_needed(survey: Survey, runs: Sequence[Run], task_count: int) -> int:
    """The most bytes that these runs can take, in a file that has columns for this many tasks."""
    kinds = {run.name: run for run in runs}.values()
    blank = [survey.identity.stamp(blank_row(survey.identity.preset, run, task_count, "")) for run in kinds]
    longest = max(len(to_lines([row], task_count).encode()) for row in blank)
    return len(runs) * (longest + survey.task_count * BYTES_A_TASK + BYTES_FOR_THE_REST)


def announce(runs: list[Run]) -> str:
    """What will be trained, in ASCII for any console."""
    seeds = sorted({run.seed for run in runs})
    names = dict.fromkeys(run.name for run in runs if run.estimator)
    lambdas = ", ".join(dict.fromkeys(f"{run.lam:g}" for run in runs if run.estimator))
    return f"{', '.join(names)} at lambda = {lambdas}; {quantity(len(seeds), 'seed')} from {seeds[0]}"


@contextmanager
def file_until_finished() -> Iterator[ResultsFile]:
    """For a sweep without `out`: a new file, which is deleted unless the sweep stops early with some runs finished."""
    try:
        handle, name = tempfile.mkstemp(".csv", "unfinished-sweep-", Path.cwd())
    except OSError:  # the working folder cannot be written
        handle, name = tempfile.mkstemp(".csv", "unfinished-sweep-")
    os.close(handle)
    file = ResultsFile(name)
    finished = False
    try:
        yield file
        finished = True
    finally:
        lock_of(file.path).unlink(missing_ok=True)
        saved = 0 if finished else len(file.read())
        if not saved:
            file.path.unlink(missing_ok=True)
        else:
            kept = f"{quantity(saved, 'finished run')} in {name}"
            print(f"Stopped early. Kept {kept}. To go on, repeat the call with out={name!r}.", file=sys.stderr)


def train_into(
    file: ResultsFile, study: ExperimentOrLoop, source: Source, runs: list[Run], client: Any, progress: bool
) -> pd.DataFrame:
    """Train the runs that the file lacks, and return the rows of them all."""

    def say(text: str) -> None:
        if progress:
            tqdm.write(text, file=sys.stderr)

    def store(new: list[Row]) -> None:
        note = file.add(new)
        if note:
            warnings.warn(note, stacklevel=1)

    if client is not None and not client.nthreads():
        say("Waiting for a worker to join the cluster.")
    survey = source.survey(runs) if client is None else source.survey_on(client, runs)
    runs = survey.with_codes(runs)
    saved, trusted = file.saved_runs(survey.identity)
    if trusted:
        file.pin(survey.identity)
        say(f"Taken to be yours by name alone, as an earlier release saved them: {quantity(trusted, 'run')}.")
    rows = {key_of(row): row for row in reversed(saved.to_dict("records"))}  # of a repeat, the first counts
    todo = [run for run in runs if run.key not in rows]
    if todo:
        file.check_room(bytes_needed(survey, todo, max(survey.task_count, file.task_count)))
    if todo or spare_of(file.path).exists():
        store([])  # find out now, not after the first run, if it cannot be written
    finished = len(runs) - len(todo)
    already = f", {finished} of them already saved" if finished else ""
    say(f"{study.name} {survey.place}: {len(runs)} runs{already} ({announce(runs)}).")
    shape = "{percentage:3.0f}%|{bar}| {desc}{elapsed} gone, {remaining} left"
    steps = source.count_steps(survey, todo)
    with tqdm(total=steps, bar_format=shape, smoothing=0, disable=not progress or not todo, mininterval=1) as bar:

        def keep(new: list[Row]) -> None:
            nonlocal finished
            store(new)
            rows.update((key_of(row), row) for row in new)
            finished += len(new)
            bar.set_description_str(f"{finished}/{len(runs)} runs, ", refresh=False)

        def warn(seconds: float) -> None:
            warning = time_warning(seconds, study)
            if warning:
                say(warning)

        if todo:
            source.train(survey, todo, Listener(warn, bar.update, keep), client)
    return as_saved([rows[run.key] for run in runs])


def sweep(
    preset: str | ExperimentOrLoop = "digits",
    *,
    seeds: int | Iterable[int] = range(3),
    estimators: Any = None,
    lambdas: Any = None,
    normalize: bool = False,
    device: str | torch.device | None = None,
    out: str | PathLike[str] | None = None,
    scheduler: str | None = None,
    progress: bool = True,
) -> pd.DataFrame:
    """Train each estimator at each λ, and once without EWC, for each seed. Returns one row a run.

    preset: a preset's name, an Experiment or a TrainingLoop.
    seeds: how many, counted from 0, or the seeds themselves.
    estimators: estimators, their names or your own functions(model, loader). The default is the paper's five.
    lambdas: the values of λ. The default is the preset's.
    normalize: scale each task's Fisher to sum to 1.
    device: CUDA where there is one, else the CPU, unless you name one.
    out: a CSV file that gets each run as it ends. Runs that it already holds are not trained again. Without it, a
        sweep that stops early leaves its finished runs in the working folder, in unfinished-sweep-*.csv.
    scheduler: the address of a Dask cluster to train on.
    progress: whether to say what is trained, and to show a progress bar.
    """
    study = resolve_preset(preset)
    runs = choose_runs(study, seeds, estimators, lambdas, normalize)
    source = source_of(study, device)
    if device is not None and "device" not in source.options:
        warnings.warn(f"{study.name} chooses its own device, so device={device!r} has no effect.", stacklevel=2)
    with (
        file_until_finished() if out is None else nullcontext(ResultsFile(out)) as file,
        nullcontext() if scheduler is None else connect(scheduler) as client,
    ):
        return train_into(file, study, source, runs, client, progress)
