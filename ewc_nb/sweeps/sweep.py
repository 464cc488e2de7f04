"""`sweep`: train the runs that a results file lacks."""

import os
import sys
import tempfile
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from os import PathLike
from pathlib import Path
from typing import Any

import pandas as pd
import torch
from tqdm import tqdm

from ewc_nb.experiments.experiment import ExperimentOrLoop
from ewc_nb.experiments.presets import resolve_preset
from ewc_nb.results.saving import ResultsFile, lock_of, spare_of
from ewc_nb.results.schema import (
    Row,
    count_tasks,
    from_text,
    header_for,
    key_of,
    tasks_in,
    to_lines,
    trimmed,
    with_one_spelling_of_lambda,
)
from ewc_nb.results.summary import quantity
from ewc_nb.sweeps.choosing import choose_runs
from ewc_nb.sweeps.cluster import connect
from ewc_nb.sweeps.runs import Listener, Run, blank_row
from ewc_nb.sweeps.schedule import time_warning
from ewc_nb.sweeps.trainers import Ready, Trainer, missing, trainer_for

BYTES_A_TASK = 3 * len("1.23457e-05,")  # at most, in a row of a results file
BYTES_FOR_THE_REST = 100  # the device's name, the means and the seconds


def as_saved(rows: Sequence[Row]) -> pd.DataFrame:
    """The rows, rounded as in a file, so that a resumed sweep returns what an unbroken one does."""
    task_count = tasks_in(rows)
    runs, _ = from_text(header_for(task_count) + to_lines(rows, task_count), "The sweep")
    return with_one_spelling_of_lambda(trimmed(runs))


def bytes_needed(ready: Ready, runs: Sequence[Run], task_count: int) -> int:
    """The most bytes that these runs can take, in a file that has columns for this many tasks."""
    kinds = {run.name: run for run in runs}.values()
    blank = [ready.identity.stamp(blank_row(ready.identity.preset, run, task_count, "")) for run in kinds]
    longest = max(len(to_lines([row], task_count).encode()) for row in blank)
    return len(runs) * (longest + ready.sizes.count * BYTES_A_TASK + BYTES_FOR_THE_REST)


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
    file: ResultsFile, trainer: Trainer, runs: list[Run], assume_unchanged: bool, progress: bool
) -> pd.DataFrame:
    """Train the runs that the file lacks, and return the rows of them all."""

    def say(text: str) -> None:
        if progress:
            tqdm.write(text, file=sys.stderr)

    def store(new: list[Row]) -> None:
        note = file.add(new)
        if note:
            warnings.warn(note, stacklevel=1)

    if trainer.client is not None and not trainer.client.nthreads():
        say("Waiting for a worker to join the cluster.")
    ready = trainer.get_ready(runs)
    identity = ready.identity
    if assume_unchanged and len(file.saved_runs()):
        file.edit(lambda rows: identity.adopted(rows, file.path))
    saved = file.saved_runs()
    for note in identity.check(saved, file.path):
        say(note)
    todo = missing(runs, saved, identity)
    if todo:
        task_count = max(ready.sizes.count, count_tasks(saved.columns))
        file.check_room(len(file.content()) + bytes_needed(ready, todo, task_count))
    if todo or spare_of(file.path).exists():
        store([])  # find out now, not after the first run, if it cannot be written
    rows = trimmed(identity.own_runs(saved)).to_dict("records")
    finished = len(runs) - len(todo)
    already = f", {finished} of them already saved" if finished else ""
    say(f"{identity.preset} {ready.place}: {len(runs)} runs{already} ({announce(runs)}).")
    shape = "{percentage:3.0f}%|{bar}| {desc}{elapsed} gone, {remaining} left"
    steps = trainer.count_steps(ready, todo)
    with tqdm(total=steps, bar_format=shape, smoothing=0, disable=not progress or not todo, mininterval=1) as bar:

        def keep(new: list[Row]) -> None:
            nonlocal finished
            new = list(map(identity.stamp, new))
            store(new)
            rows.extend(new)
            finished += len(new)
            bar.set_description_str(f"{finished}/{len(runs)} runs, ", refresh=False)

        def warn(seconds: float) -> None:
            warning = time_warning(seconds, trainer.subject)
            if warning:
                say(warning)

        if todo:
            trainer.train(ready, todo, Listener(keep, bar.update, warn))
    by_key = {key_of(row | {"code": ""}): row for row in reversed(rows)}  # of a repeat, the first counts
    return as_saved([by_key[run.key] for run in runs])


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
    assume_unchanged: bool = False,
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
    assume_unchanged: your word that the runs in `out` were made by the code as it is now. They are marked so in the
        file. Without it, a sweep stops if your model, tasks or loop, or anything that they use, has changed.
    """
    subject = resolve_preset(preset)
    runs = choose_runs(subject, seeds, estimators, lambdas, normalize)
    kind = trainer_for(subject)
    if device is not None and "device" not in kind.options:
        warnings.warn(f"{subject.name} chooses its own device, so device={device!r} has no effect.", stacklevel=2)
    with (
        file_until_finished() if out is None else nullcontext(ResultsFile(out)) as file,
        nullcontext() if scheduler is None else connect(scheduler) as client,
        kind(subject, [run.estimator for run in runs], device, client) as trainer,
    ):
        return train_into(file, trainer, runs, assume_unchanged, progress)
