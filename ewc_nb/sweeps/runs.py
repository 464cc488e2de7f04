"""Take the runs of one seed through the tasks: as a stack where the model allows it, and otherwise one by one.

A run is one estimator, λ and seed. What it measures goes into a row of results.
"""

import copy
import math
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor, nn

from ewc_nb.core.modes import train_mode
from ewc_nb.core.seeds import derive_seed, generator_for
from ewc_nb.core.tasks import Task, as_scored, rows_of
from ewc_nb.core.training import accuracy, batches, task_by_task
from ewc_nb.engine.classifier import Classifier
from ewc_nb.engine.diagonal import fisher_diagonal
from ewc_nb.engine.estimators import EstimatorLike, Fisher, name_of
from ewc_nb.engine.inputs import map_tensors
from ewc_nb.engine.isolation import evaluating, seeded
from ewc_nb.engine.matching import matched_to
from ewc_nb.engine.penalty.ewc import EWC
from ewc_nb.experiments.devices import describe_device
from ewc_nb.experiments.experiment import ControlFisher, Experiment
from ewc_nb.experiments.models import Network, SmallCNN, make_model
from ewc_nb.experiments.tasks import Data, TaskSizes, split_tasks
from ewc_nb.results.schema import FORMAT, NO_EWC, Row, by_task, key_of
from ewc_nb.sweeps.fishers import by_run, held_in_any_model, scramble, stack_fishers, with_second_moment
from ewc_nb.sweeps.stack import Stack, Tick, is_mlp, right_answers, stack_of, swap_layout, train_stack
from ewc_nb.version import __version__


@dataclass(frozen=True)
class Run:
    """One estimator at one λ on one seed."""

    estimator: EstimatorLike | ControlFisher | None  # None: no EWC
    lam: float
    seed: int
    normalize: bool = False
    code: str = ""  # the hash of a user's function, where runs of several versions of it are kept side by side

    @property
    def name(self) -> str:
        return NO_EWC if self.estimator is None else name_of(self.estimator)

    @property
    def key(self) -> tuple[Any, ...]:
        return key_of(vars(self) | {"estimator": self.name})

    def __str__(self) -> str:
        return f"{self.name} at lambda = {self.lam:g} on seed {self.seed}"


@dataclass(frozen=True)
class Listener:
    """What a sweep tells as it trains. Each gets one call at a time, and `on_steps` may raise to stop."""

    on_rows: Callable[[list[Row]], object]
    on_steps: Tick = lambda steps: None
    on_estimate: Callable[[float], object] = lambda seconds: None  # first. It is 0 if the time is unknown.


def fisher_steps(experiment: Experiment, sizes: TaskSizes, run: Run) -> int:
    """How many training steps one of this run's Fishers counts for: as many as go through its examples once."""
    if run.estimator is None:
        return 0
    return math.ceil(min(getattr(run.estimator, "n", None) or sizes.examples, sizes.examples) / experiment.batch)


def count_steps(experiment: Experiment, sizes: TaskSizes, runs: Sequence[Run]) -> int:
    """The steps that these runs and their Fishers take, with each seed's first task counted once."""
    training = experiment.steps * (len({run.seed for run in runs}) + (sizes.count - 1) * len(runs))
    return training + sizes.count * sum(fisher_steps(experiment, sizes, run) for run in runs)


def blank_row(name: str, run: Run, task_count: int, device: str) -> Row:
    """A run's row, before anything is measured, and before an `Identity` stamps it."""
    measured = [column for measure in ("accuracy", "learned", "trace") for column in by_task(measure, task_count)]
    ours = None if callable(run.estimator) else run.estimator
    return dict.fromkeys(["accuracy", *measured, "test_accuracy", "seconds"], math.nan) | {
        "format": FORMAT,
        "preset": name,
        "estimator": run.name,
        "family": getattr(ours, "family", run.name),
        "n": getattr(ours, "n", None),
        "b": getattr(ours, "b", None),
        "normalize": run.normalize,
        "lam": run.lam,
        "seed": run.seed,
        "status": "ok",
        "settings": "",
        "data": "",
        "device": device,
        "versions": f"ewc-nb {__version__} torch {torch.__version__}",
        "code": run.code,
        "reached": "",
    }


def finish_row(row: Row, task_count: int, seconds: float) -> None:
    """Add the last task's final accuracy, which is the one just after its training, the mean and the seconds."""
    row[f"accuracy_{task_count}"] = row[f"learned_{task_count}"] if row["status"] == "ok" else math.nan
    row["accuracy"] = sum(row[column] for column in by_task("accuracy", task_count)) / task_count
    if row["status"] != "ok":
        row["test_accuracy"] = math.nan
    row["seconds"] = seconds


# One run at a time, in the plain loop


@dataclass(frozen=True)
class Checkpoint:
    """The state dicts after the first task."""

    model: dict[str, Any]
    optimizer: dict[str, Any]

    def to(self, device: torch.device | str) -> Self:
        return type(self)(map_tensors(lambda t: t.to(device), self.model), map_tensors(Tensor.cpu, self.optimizer))


def ticking_adam(model: nn.Module, experiment: Experiment, tick: Tick) -> torch.optim.Adam:
    optimizer = torch.optim.Adam(model.parameters(), experiment.lr)
    optimizer.register_step_post_hook(lambda *_: tick(1))
    return optimizer


def go_on(loop: Iterator[Sequence[Task]], seed: int, t: int) -> Sequence[Task]:
    """Take the loop through task t. The global generator is seeded, so that a seed's runs drop the same units."""
    with seeded(derive_seed(seed, "training", t)), torch.enable_grad():
        return next(loop)


def first_alone(model: nn.Module, task: Task, experiment: Experiment, seed: int, tick: Tick) -> Checkpoint:
    """Train the first task in the plain loop."""
    optimizer = ticking_adam(model, experiment, tick)
    go_on(task_by_task(model, optimizer, [task], experiment, seed), seed, 0)
    return Checkpoint(model.state_dict(), optimizer.state_dict())


def moment_in_optimizer(model: nn.Module, optimizer: torch.optim.Adam) -> Fisher:
    """Adam's second moment with its bias corrected, by parameter name."""
    moments = {}
    for name, p in model.named_parameters():
        state = optimizer.state.get(p)
        if p.requires_grad:
            moments[name] = state["exp_avg_sq"] / (1 - 0.999 ** float(state["step"])) if state else torch.zeros_like(p)
    return moments


def estimator_in_loop(run: Run, tasks: list[Task], model: nn.Module, optimizer: torch.optim.Adam) -> EstimatorLike:
    """The run's estimator as EWC takes it. A control becomes a function, which EWC calls once for each task."""
    numbered = iter(enumerate(tasks))

    def control(*_: Any, kind: ControlFisher) -> Fisher:
        t, task = next(numbered)
        exact = {name: f[None] for name, f in fisher_diagonal(model, task.train, classes=task.classes).items()}
        generator = generator_for(derive_seed(run.seed, "task", t), "fisher")
        held = held_in_any_model(model, rows_of(task.data.train[0], task.train_indices[:32]), task.classes)
        return {name: f[0] for name, f in scramble(exact, kind, held, generator).items()}

    if isinstance(run.estimator, ControlFisher):
        return partial(control, kind=run.estimator)
    assert run.estimator is not None
    return with_second_moment(run.estimator, partial(moment_in_optimizer, model, optimizer))


def with_test_sets(data: Data, seed: int) -> list[Task]:
    """The tasks with their real test sets, where held-out examples otherwise stand in for those, as last scored."""
    tasks = split_tasks(replace(data, hold_out=0), seed)
    return [as_scored(task, tasks) for task in tasks]


def finish_alone(experiment: Experiment, data: Data, first: Checkpoint, run: Run, tick: Tick) -> Row:
    """Take one run through the plain loop, from the first task's end, and measure it."""
    start = time.perf_counter()
    model = model_for(experiment, data, run.seed)
    tasks = split_tasks(data, run.seed)
    row = blank_row(experiment.name, run, len(tasks), describe_device(data.device))
    optimizer = ticking_adam(model, experiment, tick)
    train_mode(model).load_state_dict(first.model)
    optimizer.load_state_dict(copy.deepcopy(first.optimizer))  # or else it would train the checkpoint's moments
    ewc = None
    if run.estimator is not None:
        estimator = estimator_in_loop(run, tasks, model, optimizer)
        ewc = EWC(model, run.lam, estimator=estimator, normalize=run.normalize, seed=run.seed)
    loop = task_by_task(model, optimizer, tasks, experiment, run.seed, ewc, already_trained=1)
    try:
        for t, task in enumerate(tasks):
            seen = go_on(loop, run.seed, t)
            row[f"learned_{t + 1}"] = accuracy(model, as_scored(task, seen))
            row[f"trace_{t + 1}"] = math.nan if ewc is None else ewc.traces[-1]
            tick(fisher_steps(experiment, data.sizes, run))
        for t, task in enumerate(tasks[:-1]):
            row[f"accuracy_{t + 1}"] = accuracy(model, as_scored(task, tasks))
        if experiment.hold_out:
            row["test_accuracy"] = sum(accuracy(model, task) for task in with_test_sets(data, run.seed)) / len(tasks)
    except FloatingPointError:
        row["status"] = "diverged"
    finish_row(row, len(tasks), time.perf_counter() - start)
    return row


# A seed's runs together


AfterFirstTask = Stack | Checkpoint  # the state after the first task


def model_for(experiment: Experiment, data: Data, seed: int) -> nn.Module:
    return make_model(experiment, seed).to(data.device, data.dtype)


def stackable(experiment: Experiment, model: nn.Module) -> bool:
    return isinstance(experiment.model, Network) or is_mlp(model)


def check_tasks(experiment: Experiment, data: Data, seeds: Iterable[int]) -> None:
    """Raise now whatever would stop these seeds' training later."""
    if not experiment.code:
        return
    for seed in seeds:
        model = model_for(experiment, data, seed)
        tasks = split_tasks(data, seed)
        if len(tasks) != data.task_count:
            raise ValueError(f"Seed {seed} has {len(tasks)} tasks and seed 0 has {data.task_count}. All need as many.")
        for number, task in enumerate(tasks, 1):
            try:
                batches(task, replace(experiment, steps=1), seed)
                with seeded(0), evaluating(model), torch.enable_grad():
                    for x, _ in (task.data.train, task.data.test):
                        Classifier(model, task.classes).logits(matched_to(model, rows_of(x, slice(2))))
            except (TypeError, ValueError, RuntimeError, IndexError, FloatingPointError) as error:
                raise ValueError(f"Task {number} of seed {seed} cannot be trained: {error}") from error


def first_task(experiment: Experiment, data: Data, seed: int, tick: Tick = lambda steps: None) -> AfterFirstTask:
    """Train the first task. There is no penalty yet, so all the runs of a seed share the result."""
    model = model_for(experiment, data, seed)
    task = split_tasks(data, seed)[0]
    if not stackable(experiment, model):
        return first_alone(model, task, experiment, seed, tick)
    stack = stack_of(model)
    train_stack(model, stack, task, batches(task, experiment, seed), experiment.lr, tick)
    return stack


def add_stiffness(model: nn.Module, stack: Stack, runs: dict[int, Run], fishers: Fisher) -> list[float]:
    """Add λ · F for the runs at these places, and return each F's trace. `fishers` may hold one F for them all."""
    fishers = {name: swap_layout(model, f) for name, f in fishers.items()}
    traces = torch.stack([f.flatten(1).sum(1) for f in fishers.values()], 1).sum(1).expand(len(runs))
    lam, normalize = traces.new_tensor([(run.lam, run.normalize) for run in runs.values()]).T
    divisor = traces.where((normalize > 0) & (traces > 0), 1.0)  # a zero Fisher has no shape, and stays zero
    places = torch.tensor(list(runs), device=traces.device)
    for f, stiffness in zip(fishers.values(), stack.by_name(stack.stiffness).values(), strict=True):
        stiffness.index_add_(0, places, f / by_run(divisor, f) * by_run(lam, f))
    return traces.tolist()


def accuracies(right: Tensor) -> list[float]:
    """Each run's share of correct answers, from what `right_answers` returns."""
    return [count / right.shape[1] for count in right.sum(1).tolist()]


def later_tasks(
    experiment: Experiment,
    data: Data,
    first: AfterFirstTask,
    runs: Sequence[Run],
    tick: Tick = lambda steps: None,
    after_task: Callable[[nn.Module, Stack], object] = lambda model, stack: None,
) -> list[Row]:
    """Finish runs of one seed. A run that diverges is marked, and carried along without touching the others."""
    if isinstance(first, Checkpoint):
        return [finish_alone(experiment, data, first, run, tick) for run in runs]
    start = time.perf_counter()
    seed = runs[0].seed
    model = model_for(experiment, data, seed)
    tasks = split_tasks(data, seed)
    rows = [blank_row(experiment.name, run, len(tasks), describe_device(data.device)) for run in runs]
    if len(runs) == 1 and isinstance(model, SmallCNN):  # alone, it would take a kernel that rounds otherwise
        return later_tasks(experiment, data, first, [*runs, *runs], lambda steps: tick(steps // 2), after_task)[:1]
    stack = first.repeated(len(runs))

    def record(column: str, places: Iterable[int], values: list[float]) -> None:
        for place, value in zip(places, values, strict=True):
            if math.isnan(value):
                rows[place]["status"] = "diverged"
            elif rows[place]["status"] == "ok":
                rows[place][column] = value

    def test(column: str, task: Task) -> None:
        record(column, range(len(runs)), accuracies(right_answers(model, stack, task, tick)))

    for t, task in enumerate(tasks):
        if t:
            train_stack(model, stack, task, batches(task, experiment, seed), experiment.lr, tick)
        test(f"learned_{t + 1}", as_scored(task, tasks[: t + 1]))
        after_task(model, stack)
        draws = derive_seed(seed, "task", t)  # as EWC(seed=seed) makes them
        for name, estimator in {run.name: run.estimator for run in runs}.items():
            group = {i: run for i, run in enumerate(runs) if run.name == name and rows[i]["status"] == "ok"}
            if group and estimator is not None:
                places = list(group) if t else list(group)[:1]  # after the first task the runs' weights are still equal
                fishers = stack_fishers(
                    model, stack, places, task, estimator, batch=experiment.batch, seed=draws, tick=tick
                )
                record(f"trace_{t + 1}", group, add_stiffness(model, stack, group, fishers))
            tick(sum(fisher_steps(experiment, data.sizes, run) for run in runs if run.name == name))
    for t, task in enumerate(tasks[:-1]):
        test(f"accuracy_{t + 1}", as_scored(task, tasks))
    if experiment.hold_out:
        test_scores = [accuracies(right_answers(model, stack, task, tick)) for task in with_test_sets(data, seed)]
        record("test_accuracy", range(len(runs)), [sum(own) / len(own) for own in zip(*test_scores, strict=True)])
    seconds = (time.perf_counter() - start) / len(runs)
    for row in rows:
        finish_row(row, len(tasks), seconds)
    return rows
