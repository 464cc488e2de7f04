"""One run of continual learning, as a plain PyTorch loop. Sweeps train faster, and are tested against this."""

import math
from collections.abc import Callable, Iterable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.data import TensorDataset

from ewc_nb.engine.functions import make_loader
from ewc_nb.engine.isolation import generator_for
from ewc_nb.engine.penalty.ewc import EWC
from ewc_nb.experiments.experiment import Experiment
from ewc_nb.experiments.models import train_mode
from ewc_nb.experiments.tasks import Task, as_scored, class_positions


def train_run(model: nn.Module, tasks: Sequence[Task], preset: Experiment, seed: int, ewc: EWC | None = None) -> Tensor:
    """Train on the tasks one after the other, as the paper does.

    model, tasks: as `setup` returns them. The model is trained in place.
    preset: gives the number of steps, the batch size and the learning rate. See `get_preset`.
    seed: chooses the order of the batches.
    ewc: an `EWC` for this model, or None to train without a penalty.

    Returns a matrix of tasks × tasks. Its entry [t, k] is the accuracy on task k after training on task t.
    """
    optimizer = torch.optim.Adam(model.parameters(), lr=preset.lr)  # its state is kept across the tasks
    penalty = None if ewc is None else ewc.penalty
    accuracies = []
    for t, task in enumerate(tasks):
        train_task(model, optimizer, task, batches(task, preset, seed), penalty)
        if ewc is not None:
            consolidate(ewc, task, preset.batch)
        seen = tasks[: t + 1]
        accuracies.append([accuracy(model, as_scored(other, seen)) for other in tasks])
    return torch.tensor(accuracies, dtype=torch.float64, device="cpu")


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
        logits = model(x[batch])  # batch size × outputs
        loss = task_loss(logits, y[batch], task.classes)
        if penalty is not None:
            loss = loss + penalty()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()


def task_loss(logits: Tensor, y: Tensor, classes: Sequence[int]) -> Tensor:
    """The mean cross-entropy of logits (examples × outputs), with the softmax over the task's own outputs only."""
    own_logits = logits[:, classes]  # examples × the task's classes
    targets = class_positions(y, classes)  # for the classes [7, 2], the label 7 becomes 0 and the label 2 becomes 1
    return F.cross_entropy(own_logits, targets)


def consolidate(ewc: EWC, task: Task, batch_size: int) -> None:
    """Compute the Fisher on the task's training set, and make the present weights the anchor."""
    if callable(ewc.estimator):  # a function of your own gets a loader, as it would in your training script
        loader = make_loader(TensorDataset(*task.train), batch_size, shuffle=True)
        ewc.consolidate(loader, classes=task.classes)
    else:
        ewc.consolidate(task.train, classes=task.classes)


@torch.no_grad()
def accuracy(model: nn.Module, task: Task) -> float:
    """The share of the task's test set that the model classifies correctly, from 0 to 1.

    Only the task's own outputs compete. It leaves the model in eval mode.
    """
    model.eval()
    x, y = task.test
    logits = torch.cat([model(part) for part in x.split(500)])  # examples × outputs, in parts to save memory
    own_logits = logits[:, task.classes]
    if not own_logits.isfinite().all():
        raise FloatingPointError("The logits are not finite: training has diverged.")
    correct = own_logits.argmax(dim=1) == class_positions(y, task.classes)
    return int(correct.sum()) / len(y)


def batches(task: Task, preset: Experiment, seed: int) -> Tensor:
    """The indices of the task's training examples for each step: a tensor of steps × batch size.

    Each epoch goes through the examples in a new order, and leaves out a last batch that would be short.

    preset: gives the number of steps and the batch size. See `get_preset`.
    seed: chooses the orders.
    """
    count = len(task.train_indices)
    steps_per_epoch = count // preset.batch
    if steps_per_epoch == 0:
        raise ValueError(f"The task has {count} training examples, too few for a batch of {preset.batch}.")
    generator = generator_for(seed, "batches", *task.identity)
    epochs = []
    for _ in range(math.ceil(preset.steps / steps_per_epoch)):
        order = torch.randperm(count, generator=generator, device="cpu")
        epochs.append(order[: steps_per_epoch * preset.batch].view(steps_per_epoch, preset.batch))
    positions = torch.cat(epochs)[: preset.steps]
    return task.train_indices[positions.to(task.train_indices.device)]
