"""Runs for the wall of digits, which keep every test answer after every task."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from ewc_nb.core.tasks import as_scored
from ewc_nb.experiments.experiment import Experiment
from ewc_nb.experiments.settings import settings_of
from ewc_nb.experiments.tasks import Data, split_tasks
from ewc_nb.results.identity import Identity
from ewc_nb.results.schema import Row
from ewc_nb.sweeps.runs import AfterFirstTask, Run, first_task, later_tasks, model_for
from ewc_nb.sweeps.schedule import useful_width
from ewc_nb.sweeps.stack import Stack, Tick, right_answers
from ewc_nb.sweeps.threads import worker_pool


@dataclass(frozen=True)
class History:
    """One run's row of results, and all of its test answers."""

    row: Row  # as a sweep gives it
    right: list[list[Tensor]]  # [t][k]: after task t, which of task k's test images are classified rightly; k ≤ t


def train_histories(
    experiment: Experiment, data: Data, runs: Sequence[Run], first: AfterFirstTask | None, tick: Tick
) -> tuple[AfterFirstTask, list[History]]:
    """Train runs of one seed. Also returns the state after their first task: pass that back as `first`."""
    seed = runs[0].seed
    tasks = split_tasks(data, seed)
    identity = Identity(experiment.name, settings_of(experiment), data.fingerprint)

    def follow(start: AfterFirstTask, stacked: Sequence[Run]) -> list[History]:
        answers: list[list[Tensor]] = []

        def test(model: nn.Module, stack: Stack) -> None:
            seen = tasks[: len(answers) + 1]
            answers.append([right_answers(model, stack, as_scored(task, seen), tick) == 1 for task in seen])

        rows = map(identity.stamp, later_tasks(experiment, data, start, stacked, tick, test))
        return [History(row, [[right[i] for right in seen] for seen in answers]) for i, row in enumerate(rows)]

    # Small networks are quickest in one stack, and large ones on a core each. One thread rounds as a sweep's does.
    large = data.device == torch.device("cpu") and useful_width(model_for(experiment, data, seed)) <= 2
    stacks = [[run] for run in runs] if large else [runs]
    with worker_pool(len(stacks), threads=1) as pool:
        start = first or pool.submit(first_task, experiment, data, seed, tick).result()
        return start, [history for found in pool.map(follow, [start] * len(stacks), stacks) for history in found]
