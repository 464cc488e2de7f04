"""One run of continual learning, as a plain PyTorch loop.

A sweep trains every model through this loop, unless it can train many runs side by side, which is tested against it.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ewc_nb.core.loaders import loader_of
from ewc_nb.core.modes import train_mode
from ewc_nb.core.seeds import generator_for
from ewc_nb.core.tasks import Task, as_scored, class_positions, rows_of


class Preset(Protocol):
    """What training needs of an Experiment: the steps on each task, the size of a batch, and the learning rate."""

    @property
    def steps(self) -> int: ...
    @property
    def batch(self) -> int: ...
    @property
    def lr(self) -> float: ...


def train_run(model: nn.Module, tasks: Sequence[Task], preset: Preset, seed: int, ewc: Any = None) -> Tensor:
    """Train on the tasks one after the other, as the paper does.

    model, tasks: as `setup` returns them. The model is trained in place.
    preset: gives the number of steps, the batch size and the learning rate. See `get_preset`.
    seed: chooses the order of the batches.
    ewc: an `EWC` for this model, or None to train without a penalty.

    Returns a matrix of tasks × tasks. Its entry [t, k] is the accuracy on task k after training on task t.
    """
    optimizer = torch.optim.Adam(model.parameters(), lr=preset.lr)  # its state is kept across the tasks
    accuracies = []
    for seen in task_by_task(model, optimizer, tasks, preset, seed, ewc):
        accuracies.append([accuracy(model, as_scored(task, seen)) for task in tasks])
    return torch.tensor(accuracies, dtype=torch.float64, device="cpu")


def task_by_task(
    model: nn.Module,
    optimizer: torch.optim.Optimizer,
    tasks: Sequence[Task],
    preset: Preset,
    seed: int,
    ewc: Any = None,
    already_trained: int = 0,
) -> Iterator[Sequence[Task]]:
    """Train on each task and consolidate it. After each, yield the tasks so far, so that the caller can score them.

    already_trained: how many tasks the model has learned before. The first has no penalty, so runs can share it.
    """
    penalty = None if ewc is None else ewc.penalty
    for t, task in enumerate(tasks):
        if t >= already_trained:
            train_task(model, optimizer, task, batches(task, preset, seed), penalty)
        if ewc is not None:
            # An estimator that is a function of your own gets a loader, as it would in your training script.
            data = loader_of(task.train, preset.batch) if callable(ewc.estimator) else task.train
            ewc.consolidate(data, classes=task.classes)  # computes the Fisher, and makes the weights the anchor
        yield tasks[: t + 1]


def train_task(
    model: nn.Module,
    optimizer: torch.optim.Optimizer,
    task: Task,
    rows: Iterable[Tensor],
    penalty: Callable[[], Tensor] | None = None,
) -> None:
    """Train the model on one task, with one step of the optimizer for each batch.

    rows: steps × batch size, the indices of each step's training examples, as `batches` gives them.
    penalty: a function without arguments, whose result is added to the loss.
    """
    train_mode(model)  # model.train(), except that frozen layers stay in eval mode
    x, y = task.data.train
    for batch in rows:
        logits = task.logits(model, rows_of(x, batch))  # batch size × outputs
        loss = task_loss(logits, y[batch], task.classes)
        if penalty is not None:
            loss = loss + penalty()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()


def task_loss(logits: Tensor, y: Tensor, classes: Sequence[int]) -> Tensor:
    """The mean cross-entropy of logits (examples × outputs), with the softmax over the task's own outputs only."""
    own_logits = logits[:, classes]  # examples × the task's classes
    targets = class_positions(y, classes)
    return F.cross_entropy(own_logits, targets)


@torch.no_grad()
def accuracy(model: nn.Module, task: Task) -> float:
    """The share of the task's test set that the model classifies correctly, from 0 to 1.

    Only the task's own outputs compete. It leaves the model in eval mode.
    """
    model.eval()
    x, y = task.test
    parts = [rows_of(x, slice(start, start + 500)) for start in range(0, len(y), 500)]  # to save memory
    logits = torch.cat([task.logits(model, part) for part in parts])  # examples × outputs
    own_logits = logits[:, task.classes]
    if not own_logits.isfinite().all():
        raise FloatingPointError("The logits are not finite: training has diverged.")
    correct = own_logits.argmax(dim=1) == class_positions(y, task.classes)
    return int(correct.sum()) / len(y)


def batches(task: Task, preset: Preset, seed: int) -> Tensor:
    """The indices of the task's training examples for each step: a tensor of steps × batch size.

    Each epoch goes through the examples in a new order, and leaves out a last batch that would be short.

    preset: gives the number of steps and the batch size. See `get_preset`.
    seed: chooses the orders.
    """
    count = len(task.train_indices)
    steps_per_epoch = count // preset.batch
    if steps_per_epoch == 0:
        raise ValueError(f"The task has {count} training examples, too few for a batch of {preset.batch}.")
    repeat = [f"repeat {task.repeat}"] if task.repeat else []  # so that every task has an order of its own
    generator = generator_for(seed, "batches", *task.classes, *repeat)
    epochs = []
    for _ in range(math.ceil(preset.steps / steps_per_epoch)):
        order = torch.randperm(count, generator=generator, device="cpu")
        epochs.append(order[: steps_per_epoch * preset.batch].view(steps_per_epoch, preset.batch))
    positions = torch.cat(epochs)[: preset.steps]
    return task.train_indices[positions.to(task.train_indices.device)]
