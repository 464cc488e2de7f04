"""A task of continual learning: its examples, and the outputs of the network that belong to it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor, nn

Inputs = Any  # a tensor with a row for each example, or a dict of such tensors
Pair = tuple[Inputs, Tensor]  # inputs and labels


def rows_of(x: Inputs, rows: Tensor | slice) -> Inputs:
    """x[rows], also for a dict of tensors."""
    if isinstance(x, dict):
        return {name: tensor[rows] for name, tensor in x.items()}
    return x[rows]


@dataclass(frozen=True, eq=False)
class Examples:
    """A training set and a test set."""

    train: Pair
    test: Pair


@dataclass(frozen=True, eq=False)
class Task:
    """One task: `train` and `test` are pairs (x, y), and `classes` are the network's outputs that belong to it.

    It holds only indices into `data`, so that many tasks and seeds can share one copy of the images.
    """

    classes: list[int]
    data: Examples
    train_indices: Tensor
    test_indices: Tensor
    logits: Callable[[nn.Module, Inputs], Tensor]  # logits(model, x). For most models, this is model(x).
    repeat: int = 0  # how many earlier tasks have the same classes

    @property
    def train(self) -> Pair:
        x, y = self.data.train
        return rows_of(x, self.train_indices), y[self.train_indices]

    @property
    def test(self) -> Pair:
        x, y = self.data.test
        return rows_of(x, self.test_indices), y[self.test_indices]


def class_positions(y: Tensor, classes: Sequence[int]) -> Tensor:
    """Where each label stands among the task's classes. For the classes [7, 2], 7 becomes 0, and 2 becomes 1."""
    return (y[:, None] == y.new_tensor(classes)).int().argmax(1)


def as_scored(task: Task, seen: Sequence[Task]) -> Task:
    """The task as it is scored after training on `seen`: also among the classes of any that include all of its own.

    So class-incremental tasks are scored over all the classes so far, and tasks with heads of their own are not.
    """
    wider = [other.classes for other in seen if set(task.classes) <= set(other.classes)]
    classes = dict.fromkeys(c for classes in [task.classes, *wider] for c in classes)
    return replace(task, classes=list(classes))
