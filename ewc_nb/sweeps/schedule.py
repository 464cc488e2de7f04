"""How many runs go into a stack: as many as fit the memory and make it quicker, within a limit on its time."""

import math
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby, pairwise

import torch
from torch import nn

from ewc_nb.core.training import batches
from ewc_nb.engine.classifier import Classifier
from ewc_nb.engine.fast.self_test import measure
from ewc_nb.experiments.devices import cores, free_memory, out_of_memory
from ewc_nb.experiments.experiment import Experiment, ExperimentOrLoop
from ewc_nb.experiments.models import SmallCNN
from ewc_nb.experiments.tasks import Data, split_tasks
from ewc_nb.results.schema import Row
from ewc_nb.sweeps.fishers import CHUNK_NUMBERS
from ewc_nb.sweeps.runs import AfterFirstTask, Run, first_alone, later_tasks, model_for, stackable
from ewc_nb.sweeps.stack import Tick, is_mlp, stack_of, train_stack

CPU_STACK_PARAMETERS = 350_000  # beyond this a stack falls out of the cache, and only a pair still gains
WEIGHT_COPIES = 7  # of each weight: itself, two gradients, two moments, the anchor and the stiffness
STACK_SECONDS = 30.0  # nothing of a stack is drawn or saved until it ends
LONGEST_STACK_SECONDS = 600.0  # for a stack whose width makes the sweep clearly quicker, as on a GPU
COST_OF_A_RUN = 0.6  # at most, for each run that is added to such a stack, as a share of what one cost before


@dataclass(frozen=True)
class Pace:
    """How wide the stacks are, and how fast they train."""

    width: int  # runs in a stack
    step_seconds: float  # for one step of such a stack

    def seconds(self, steps: int, workers: int) -> float:
        """Roughly how long so many steps will take."""
        return steps * self.step_seconds / self.width / workers


def time_warning(seconds: float, subject: ExperimentOrLoop) -> str:
    """What to tell the user about a sweep that will take an hour or more. Empty for a shorter one."""
    if seconds < 3600:
        return ""
    return (
        f"This will take about {seconds / 3600:,.1f} hours. Each finished run is kept if you stop.{gpu_advice(subject)}"
    )


def gpu_advice(subject: ExperimentOrLoop) -> str:
    """A sentence to add to a warning about time, or nothing."""
    return " This preset needs a GPU; cifar10-fitted does not." if subject.name == "cifar10" else ""


def useful_width(model: nn.Module) -> int:
    """The most runs that gain from sharing a stack on a CPU."""
    if is_mlp(model):
        return max(2, CPU_STACK_PARAMETERS // sum(p.numel() for p in model.parameters()))
    return 12 if isinstance(model, SmallCNN) else 1


def capacity(experiment: Experiment, data: Data) -> tuple[int, int]:
    """How many stacks can train at once, and how many runs each can hold."""
    model = model_for(experiment, data, 0).eval()
    x = data.train[0]
    if not stackable(experiment, model):
        return 1, 1  # such runs take turns, since they borrow the global generator
    parameters = sum(p.numel() for p in model.parameters())
    with torch.enable_grad():
        activations = measure(Classifier(model), x[:2])[1] * experiment.batch
    bytes_a_run = (WEIGHT_COPIES * parameters + CHUNK_NUMBERS) * x.element_size() + 2 * activations
    runs_in_memory = max(1, free_memory(x.device) // 2 // bytes_a_run)
    if x.device.type != "cpu":
        return 1, runs_in_memory
    workers = min(cores(), runs_in_memory)
    return workers, max(1, min(runs_in_memory // workers, useful_width(model)))


def narrower(error: RuntimeError, width: int, experiment: Experiment) -> int:
    """Half the width, if the error is for lack of memory. Any other error is raised."""
    if not out_of_memory(error):
        raise error
    if width == 1:
        raise MemoryError(
            f"The device has too little free memory for even one {experiment.name} run. Close what else is using it, "
            'or use the CPU: device="cpu", or --device cpu.'
        ) from error
    return math.ceil(width / 2)


def time_step(experiment: Experiment, data: Data, width: int, tick: Tick) -> float:
    """The seconds for a step of a stack: the quickest of a few, after one that warms up."""
    model = model_for(experiment, data, 0)
    task = split_tasks(data, 0)[0]
    times = []
    short = replace(experiment, steps=4)

    def note(steps: int) -> None:
        task.train_indices[0].item()  # waits for the device
        times.append(time.perf_counter())
        tick(0)

    if stackable(experiment, model):
        train_stack(model, stack_of(model).repeated(width), task, batches(task, short, 0), experiment.lr, note)
    else:
        first_alone(model, task, short, 0, note)
    return min(end - start for start, end in pairwise(times))


def find_pace(experiment: Experiment, data: Data, most: int, tick: Tick) -> Pace:
    """Time ever wider stacks, of up to `most` runs. Starting narrow, no trial takes much more memory than is needed."""
    steps = experiment.steps * max(1, data.sizes.count - 1)
    pace = None
    width = 1
    while pace is None or pace.width < most:
        try:
            trial = Pace(width, time_step(experiment, data, width, tick))
        except RuntimeError as error:
            narrower(error, width, experiment)  # raises, unless a narrower stack has fitted
            break
        seconds = steps * trial.step_seconds
        if pace is not None and seconds > STACK_SECONDS:
            added = (trial.step_seconds - pace.step_seconds) / (width - pace.width)
            quicker = added < COST_OF_A_RUN * pace.step_seconds / pace.width
            if not quicker or seconds > LONGEST_STACK_SECONDS:
                break
        pace = trial
        width = min(most, max(2 * width, int(width * STACK_SECONDS / seconds)))
    assert pace is not None
    return pace


def stacks_of(runs: Sequence[Run], workers: int, width: int) -> list[list[list[Run]]]:
    """For each seed, its runs in stacks of nearly equal size, and enough of them to keep the workers busy."""
    seeds = [list(group) for _, group in groupby(runs, lambda run: run.seed)]
    multiple = workers // math.gcd(workers, len(seeds)) if len(seeds) < 2 * workers else 1
    found = []
    for group in seeds:
        count = min(len(group), math.ceil(len(group) / width / multiple) * multiple)
        found.append([group[i * len(group) // count : (i + 1) * len(group) // count] for i in range(count)])
    return found


def widest(runs: Sequence[Run], workers: int, width: int) -> int:
    return max(len(stack) for stacks in stacks_of(runs, workers, width) for stack in stacks)


def finish_runs(
    experiment: Experiment, data: Data, first: AfterFirstTask, runs: Sequence[Run], tick: Tick
) -> Iterator[list[Row]]:
    """The rows of one stack, or of several narrower ones if the memory runs out."""
    width = len(runs)
    steps = 0

    def count(more: int) -> None:
        nonlocal steps
        steps += more
        tick(more)

    while runs:
        steps = 0
        try:
            rows = later_tasks(experiment, data, first, runs[:width], count)
        except RuntimeError as error:
            width = narrower(error, min(width, len(runs)), experiment)
            tick(-steps)
        else:
            yield rows
            runs = runs[width:]
