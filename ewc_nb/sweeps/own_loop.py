"""Call a TrainingLoop's function for each run, and check what it returns."""

import math
import sys
import time
import traceback
from collections.abc import Generator, Mapping, Sequence
from contextlib import closing
from typing import Any

import joblib

from ewc_nb.core.seeds import derive_seed
from ewc_nb.engine.isolation import seeded
from ewc_nb.experiments.experiment import TrainingLoop
from ewc_nb.experiments.tasks import MAX_TASKS
from ewc_nb.results.schema import Row, count_tasks
from ewc_nb.sweeps.runs import Listener, Run, blank_row

WANTED = "It must return accuracies[t][k]: from 0 to 1, on task k after training on task t. A row may stop at k = t."


class WrongResult(ValueError):
    """`run` returned something else than accuracies, so every other run would too."""


def as_list(values: Any) -> list[Any]:
    if isinstance(values, str | Mapping):
        raise TypeError
    return list(values.to_numpy() if hasattr(values, "to_numpy") else values)


def checked_accuracies(result: Any) -> list[list[float]]:
    """What `run` returned, as a table whose row t has the tasks up to t. Any later entries are ignored."""
    try:
        rows = [as_list(row) for row in as_list(result)]
        table = [[float(value) for value in row[: t + 1]] for t, row in enumerate(rows)]
    except (TypeError, ValueError, RuntimeError):
        raise WrongResult(f"run returned {result!r:.80}, which is no table of numbers. {WANTED}") from None
    if not 0 < len(rows) <= MAX_TASKS:
        raise WrongResult(f"run returned {len(rows)} rows, but there may be 1 to {MAX_TASKS} tasks. {WANTED}")
    for t, row in enumerate(rows):
        if not t < len(row) <= len(rows):
            raise WrongResult(f"run returned {len(rows)} rows, and row {t} has {len(row)} entries. {WANTED}")
        for k, value in enumerate(table[t]):
            if value < 0 or value > 1 + 1e-6:  # a mean in float32 may round up
                hint = " If that is a percentage, divide by 100." if 1 < value <= 100 else ""
                raise WrongResult(f"run returned {value:g} as accuracies[{t}][{k}].{hint} {WANTED}")
    return [[min(value, 1.0) for value in row] for row in table]


def row_from(name: str, run: Run, result: Any) -> Row:
    """The row for what `run` returned. An accuracy that is NaN marks the run as diverged."""
    test = None
    if isinstance(result, Mapping) and set(result) == {"held_out", "test"}:
        test = checked_accuracies(result["test"])[-1]
        result = result["held_out"]
    table = checked_accuracies(result)
    if test is not None and len(test) != len(table):
        raise WrongResult(f"run returned {len(table)} rows of held-out accuracies, but {len(test)} of test accuracies.")
    row = blank_row(name, run, len(table), device="")
    if any(math.isnan(value) for value in table[-1] + (test or [])):
        return row | {"status": "diverged"}
    for t, accuracies in enumerate(table):
        row[f"learned_{t + 1}"] = accuracies[t]
        row[f"accuracy_{t + 1}"] = table[-1][t]
    row["accuracy"] = sum(table[-1]) / len(table)
    if test is not None:
        row["test_accuracy"] = sum(test) / len(test)
    return row


def train_one(loop: TrainingLoop, run: Run) -> Row:
    """Call the loop for one run. The global generators are seeded alike for all the runs of a seed."""
    start = time.perf_counter()
    try:
        with seeded(derive_seed(run.seed, "loop")):
            result = loop.run(run.estimator, run.lam, run.seed)
    except FloatingPointError:  # as EWC raises for weights that are not finite
        row = blank_row(loop.name, run, 1, device="") | {"status": "diverged"}
    else:
        row = row_from(loop.name, run, result)
    return row | {"seconds": time.perf_counter() - start}


def row_or_error(loop: TrainingLoop, run: Run, place: int, elsewhere: bool) -> tuple[int, Row | Exception]:
    """The run's place, with its row or its error. A traceback leaves another process as text."""
    try:
        return place, train_one(loop, run)
    except WrongResult as error:
        return place, error
    except Exception as error:
        if not elsewhere:
            traceback.clear_frames(error.__traceback__)  # so that its tensors do not crowd out the later runs
            return place, error
        return place, RuntimeError(f"{type(error).__name__} in a worker:\n\n{traceback.format_exc().rstrip()}")


def outcomes(loop: TrainingLoop, runs: Sequence[Run], client: Any) -> Generator[tuple[int, Any], None, None]:
    """Each run's `row_or_error`, as it ends. Workers are processes, since loops seed the global generators."""
    if client is not None:
        from distributed import as_completed  # from the extra `cluster`

        jobs = [client.submit(row_or_error, loop, run, i, True, pure=False, priority=-i) for i, run in enumerate(runs)]
        for job in as_completed(jobs, loop=client.loop):
            yield job.result()
    elif loop.workers > 1:
        pool = joblib.Parallel(loop.workers, return_as="generator_unordered", batch_size=1, max_nbytes=None)
        yield from pool(joblib.delayed(row_or_error)(loop, run, i, True) for i, run in enumerate(runs))
    else:
        for i, run in enumerate(runs):
            yield row_or_error(loop, run, i, False)


def train_loop(loop: TrainingLoop, runs: Sequence[Run], listener: Listener, client: Any = None) -> None:
    """A run that raises stops no other, and the first such error is raised at the end.

    But if the very first run fails, and has no EWC, then the fault is in the loop itself and is raised at once.
    """
    failures: list[tuple[Run, Exception]] = []
    task_count = None
    listener.on_estimate(0)
    listener.on_steps(0)
    with closing(outcomes(loop, runs, client)) as ended:
        for place, outcome in ended:
            run = runs[place]
            if isinstance(outcome, Exception):
                if isinstance(outcome, WrongResult) or (place == 0 and run.estimator is None):
                    raise outcome
                if not failures:
                    print(f"{run} raised {outcome!r:.200}. The other runs go on.", file=sys.stderr)
                failures.append((run, outcome))
            else:
                if outcome["status"] == "ok":
                    task_count = task_count or count_tasks(outcome)
                    if count_tasks(outcome) != task_count:
                        raise WrongResult(
                            f"run returned {count_tasks(outcome)} rows for {run}, but {task_count} before."
                        )
                listener.on_rows([outcome])
            listener.on_steps(1)
    if failures:
        run, error = failures[0]
        error.add_note(f"{len(failures)} of {len(runs)} runs raised, first {run}. All the others have finished.")
        raise error
