"""A network for a lesson to study: untrained, after its first task, or at a few steps of that task."""

import copy
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor, nn

from ewc_nb.core.penalty import Anchor, penalty
from ewc_nb.core.tasks import Task
from ewc_nb.core.training import accuracy, batches, train_task
from ewc_nb.engine.diagonal import fisher_diagonal
from ewc_nb.engine.estimators import Fisher, check_count
from ewc_nb.experiments.data import load_data
from ewc_nb.experiments.devices import get_device
from ewc_nb.experiments.experiment import Experiment
from ewc_nb.experiments.models import make_model
from ewc_nb.experiments.presets import get_preset
from ewc_nb.experiments.tasks import split_tasks

DRIFT_STEPS = 200  # at most, so that a widget answers soon on any preset


def setup(
    preset: str | Experiment = "digits", seed: int = 0, device: str | None = None
) -> tuple[nn.Module, list[Task]]:
    """Returns an untrained network and the list of its tasks, on one device.

    Each task has `train` and `test`, which are pairs (x, y) of inputs (examples, ...) and labels (examples,). Its
    `classes` are the network's outputs that belong to it.

    preset: a preset's name, or an Experiment.
    seed: chooses the initial weights, the tasks and the order of the batches.
    device: such as "cpu" or "cuda". None is CUDA where there is one.
    """
    preset = get_preset(preset)
    place = get_device(device)
    return make_model(preset, seed).to(place), split_tasks(load_data(preset).to(place), seed)


def trained(
    preset: str | Experiment = "digits", seed: int = 0, device: str | None = None, steps: int | None = None
) -> tuple[nn.Module, Task]:
    """Returns the network in eval mode after training on the first task, and that task. `setup` describes a task.

    preset: a preset's name, or an Experiment.
    seed: chooses the initial weights, the tasks and the order of the batches.
    device: such as "cpu" or "cuda". None is CUDA where there is one.
    steps: stop after so many steps. None takes all of the preset's.
    """
    preset = get_preset(preset)
    if steps is not None:
        preset = replace(preset, steps=max(1, check_count("steps", steps, least=0)))
    model, (task, *_) = setup(preset, seed, device)
    train_task(model, torch.optim.Adam(model.parameters(), preset.lr), task, batches(task, preset, seed)[:steps])
    return model.eval(), task


@dataclass(frozen=True)
class Snapshots:
    """A network at a few steps of its first task, and its Fishers at each of them."""

    model: nn.Module  # after the last step
    task: Task
    fishers: dict[int, dict[str, Fisher]]  # by step and estimator, on the CPU
    states: dict[int, tuple[nn.Module, torch.optim.Adam]]  # by step, to train on from
    next_task: Task
    preset: Experiment
    seed: int


def take_snapshots(preset: str | Experiment = "digits", seed: int = 0, device: str | None = None) -> Snapshots:
    """Train the first task, and compute the preset's five Fishers before, twice during, and after training.

    In the result, `fishers[step][estimator's name]` is a Fisher on the CPU, `model` is the trained network, and `task`
    is the first task.

    preset: a preset's name, or an Experiment.
    seed: chooses the initial weights, the tasks and the order of the batches.
    device: such as "cpu" or "cuda". None is CUDA where there is one.
    """
    preset = get_preset(preset)
    model, (task, next_task, *_) = setup(preset, seed, device)
    optimizer = torch.optim.Adam(model.parameters(), preset.lr)
    indices = batches(task, preset, seed)
    fishers: dict[int, dict[str, Fisher]] = {}
    states = {}
    for step in sorted({0, preset.steps // 20, preset.steps // 4, preset.steps}):
        train_task(model, optimizer, task, indices[max(fishers, default=0) : step])
        found = {
            str(e): fisher_diagonal(model, task.train, e, classes=task.classes, seed=seed) for e in preset.estimators
        }
        fishers[step] = {name: {key: f.cpu() for key, f in fisher.items()} for name, fisher in found.items()}
        states[step] = copy.deepcopy((model, optimizer))
    return Snapshots(model.eval(), task, fishers, states, next_task, preset, seed)


@dataclass(frozen=True)
class Drift:
    """How far the weights moved on the next task."""

    moved: dict[str, Tensor]  # θ − θ*, on the CPU
    old_accuracy: float  # on the first task, afterwards
    steps: int


def drift_on_next_task(snapshots: Snapshots, step: int, fisher: Fisher | None, lam: float) -> Drift:
    """Train a copy of a snapshot on the next task, with Adam's state kept. Without a Fisher there is no penalty."""
    model, optimizer = copy.deepcopy(snapshots.states[step])
    theta = dict(model.named_parameters())
    importance = {name: f.to(theta[name].device) for name, f in (fisher or {}).items()}
    anchor = Anchor(importance, {name: p.detach().clone() for name, p in theta.items()})
    held: dict[str, Tensor] = {name: theta[name] for name in importance}
    extra_loss = partial(penalty, held, anchor, lam) if held else None
    rows = batches(snapshots.next_task, snapshots.preset, snapshots.seed)[:DRIFT_STEPS]
    train_task(model, optimizer, snapshots.next_task, rows, extra_loss)
    moved = {name: (p.detach() - anchor.theta[name]).cpu() for name, p in theta.items()}
    return Drift(moved, accuracy(model, snapshots.task), len(rows))
