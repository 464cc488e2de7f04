"""An experiment's data, and the tasks that a seed makes of it. A user's tasks are checked here."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, Self

import torch
from torch import Tensor

from ewc_nb.engine.classifier import check_classes
from ewc_nb.engine.isolation import derive_seed, generator_for, seeded
from ewc_nb.engine.rounding import all_finite
from ewc_nb.experiments.fingerprints import agree, as_probe, sketch

Pair = tuple[Tensor, Tensor]
MAX_TASKS = 200  # each has three columns in a results file


@dataclass(frozen=True, eq=False)
class Data:
    """One of our data sets, whose tasks are pairs of classes. With `own`, just the first task of a user's seed 0."""

    train: Pair
    test: Pair
    fingerprint: str  # the source and a hash of every input and label, or a probe of a user's tasks
    own: Callable[[int], list["Task"]] | None = None  # a user's tasks for a seed, on the CPU
    hold_out: float = 0.0
    dtype: torch.dtype = torch.float32  # of the model, and of the inputs unless they are whole numbers

    @property
    def device(self) -> torch.device:
        return self.train[0].device

    def to(self, device: torch.device | str, dtype: torch.dtype = torch.float32) -> Self:
        train, test = (
            (x.to(device, dtype if x.is_floating_point() else x.dtype), y.to(device))
            for x, y in (self.train, self.test)
        )
        return replace(self, train=train, test=test, dtype=dtype)


@dataclass(frozen=True, eq=False)
class Task:
    """One task: `train` and `test` are pairs (x, y), and `classes` are the network's outputs that belong to it.

    It holds only indices into `data`, so that many seeds can share one copy of the images.
    """

    classes: list[int]
    data: Data
    train_indices: Tensor
    test_indices: Tensor
    repeat: int = 0  # how many earlier tasks have the same classes
    original: "Task | None" = None  # where held-out examples stand in for the test set, the task with the real one

    @property
    def identity(self) -> list[int | str]:
        """What tells it from the other tasks of its seed, and so gives it its own order of batches."""
        return [*self.classes, f"repeat {self.repeat}"] if self.repeat else [*self.classes]

    @property
    def train(self) -> Pair:
        return self.data.train[0][self.train_indices], self.data.train[1][self.train_indices]

    @property
    def test(self) -> Pair:
        return self.data.test[0][self.test_indices], self.data.test[1][self.test_indices]

    def to(self, device: torch.device, dtype: torch.dtype) -> "Task":
        return replace(
            self,
            data=self.data.to(device, dtype),
            train_indices=self.train_indices.to(device),
            test_indices=self.test_indices.to(device),
            original=self.original and self.original.to(device, dtype),
        )


def class_positions(y: Tensor, classes: Sequence[int]) -> Tensor:
    """Where each label stands among the task's classes."""
    return (y[:, None] == y.new_tensor(classes)).int().argmax(1)


def as_scored(task: Task, seen: Sequence[Task]) -> Task:
    """The task as it is scored after training on `seen`: also among the classes of any that include all of its own.

    So class-incremental tasks are scored over all the classes so far, and tasks with heads of their own are not.
    """
    wider = [other.classes for other in seen if set(task.classes) <= set(other.classes)]
    classes = dict.fromkeys(c for classes in [task.classes, *wider] for c in classes)
    return replace(task, classes=list(classes))


def with_test_set(task: Task) -> Task:
    """A task from `held_out`, to be scored among the same classes on its real test set."""
    assert task.original is not None
    return replace(task.original, classes=task.classes)


def pairs_of_classes(data: Data, seed: int) -> list[Task]:
    """Split ten classes into five tasks. The seed decides which go together."""
    order = torch.randperm(10, generator=generator_for(seed, "classes"), device="cpu")
    tasks = []
    for a, b in order.view(-1, 2).tolist():
        train_indices, test_indices = (((y == a) | (y == b)).nonzero()[:, 0] for _, y in (data.train, data.test))
        tasks.append(Task([a, b], data, train_indices, test_indices))
    return tasks


def held_out(task: Task, share: float, seed: int) -> Task:
    """The task with a share of its training examples in place of its test set."""
    indices = task.train_indices
    count = round(share * len(indices))
    if not count:
        raise ValueError(f"hold_out={share:g} of a task's {len(indices)} training examples leaves none to score on.")
    indices = indices[
        torch.randperm(len(indices), generator=generator_for(seed, "held out"), device="cpu").to(indices.device)
    ]
    return Task(
        task.classes, replace(task.data, test=task.data.train), indices[count:], indices[:count], task.repeat, task
    )


def split_tasks(data: Data, seed: int) -> list[Task]:
    """The tasks of this seed, on the data's device."""
    tasks = [t.to(data.device, data.dtype) for t in data.own(seed)] if data.own else pairs_of_classes(data, seed)
    return [held_out(task, data.hold_out, seed) for task in tasks] if data.hold_out else tasks


def checked_pair(pair: Any, classes: list[int], what: str) -> Pair:
    """A user's training or test set as tensors on the CPU, or a ValueError that says what is wrong."""
    try:
        if not isinstance(pair, list | tuple):
            raise TypeError(f"it is a {type(pair).__name__}")
        x, y = (torch.as_tensor(getattr(t, "values", t) if hasattr(t, "iloc") else t).detach().cpu() for t in pair)
    except (TypeError, ValueError, RuntimeError) as error:
        raise ValueError(f"its {what} set must be a pair (x, y) of tensors or arrays: {error}.") from None
    if y.ndim != 1 or not x.ndim or len(x) != len(y) or not len(y):
        raise ValueError(
            f"its {what} set needs one or more examples, each with one class number, "
            f"but x has the shape {tuple(x.shape)} and y {tuple(y.shape)}."
        )
    if not all_finite(x):
        raise ValueError(f"its {what} inputs hold NaN or infinity.")
    strays = sorted(set(y.unique().tolist()) - set(classes))
    if strays:
        raise ValueError(
            f"its {what} labels hold {strays[0]}, which is not among its classes {classes}. "
            "Labels are column numbers of the full output."
        )
    return x, y.long()


def checked_task(item: Any) -> Task:
    """A user's (train, test, classes) as a Task."""
    if not isinstance(item, list | tuple) or len(item) != 3:
        raise ValueError("it must be (train, test, classes).")
    classes = check_classes(item[2])
    if classes is None:
        raise ValueError("its classes must list output columns, such as [0, 1].")
    train = checked_pair(item[0], classes, "training")
    test = checked_pair(item[1], classes, "test")
    return Task(classes, Data(train, test, ""), torch.arange(len(train[1])), torch.arange(len(test[1])))


def checked_tasks(make: Callable[[int], Sequence[Any]], seed: int) -> list[Task]:
    """Call a user's function for this seed's tasks, and check each."""
    with seeded(derive_seed(seed, "tasks")), torch.device("cpu"):
        found = make(seed)
        tasks: list[Task] = []
        if not isinstance(found, list | tuple) or not 0 < len(found) <= MAX_TASKS:
            raise ValueError(f"tasks({seed}) must return a list of 1 to {MAX_TASKS} tasks: (train, test, classes).")
        for number, item in enumerate(found, 1):
            try:
                task = checked_task(item)
            except (TypeError, ValueError) as error:
                raise ValueError(f"Task {number} of seed {seed}: {error}") from None
            tasks.append(replace(task, repeat=sum(other.classes == task.classes for other in tasks)))
    return tasks


def of_tasks(tasks: Sequence[Task]) -> str:
    """A probe of the tasks: the classes, shapes and labels must be equal, and the inputs equal but for rounding."""
    pairs = [pair for task in tasks for pair in (task.data.train, task.data.test)]
    exact = [task.classes for task in tasks], [(tuple(x.shape), y.tolist()) for x, y in pairs]
    return as_probe(exact, sketch(x for x, _ in pairs))


def own_data(make: Callable[[int], Sequence[Any]]) -> Data:
    """A user's tasks as Data. Its fingerprint covers two seeds, and so also how the tasks depend on the seed."""
    own = lru_cache(maxsize=4)(lambda seed: checked_tasks(make, seed))
    if not agree(of_tasks(own(0)), of_tasks(checked_tasks(make, 0))):
        raise ValueError(
            "tasks(0) gave other data the second time, so runs could not be compared. "
            "Seed every generator that it makes, as in np.random.default_rng(seed)."
        )
    return replace(own(0)[0].data, fingerprint=of_tasks([*own(0), *own(1)]), own=own)
