"""An experiment's data, and the tasks that a seed makes of it. A user's tasks are checked here."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, Self, TypeVar

import torch
from torch import Tensor

from ewc_nb.core.seeds import derive_seed, generator_for
from ewc_nb.core.tasks import Examples, Pair, Task
from ewc_nb.engine.batches import as_chunk
from ewc_nb.engine.classifier import check_classes
from ewc_nb.engine.inputs import as_given, map_tensors, tensors_in
from ewc_nb.engine.isolation import seeded
from ewc_nb.engine.matching import logits_of, stacked
from ewc_nb.engine.rounding import all_finite
from ewc_nb.experiments.hashing import Walk

MAX_TASKS = 200  # each has three columns in a results file
PAIRS = 5  # of classes, in each of our data sets
E = TypeVar("E", bound=Examples)


def moved(examples: E, device: torch.device | str, dtype: torch.dtype) -> E:
    """The examples on this device. Inputs that are not whole numbers get this type."""

    def move(t: Tensor) -> Tensor:
        return t.to(device, dtype if t.is_floating_point() else t.dtype)

    train, test = ((map_tensors(move, x), y.to(device)) for x, y in (examples.train, examples.test))
    return replace(examples, train=train, test=test)


@dataclass(frozen=True)
class TaskSizes:
    """What a sweep's progress is counted in."""

    count: int  # of a seed's tasks
    examples: int  # for training, in a typical task


@dataclass(frozen=True, eq=False)
class Data(Examples):
    """One of our data sets, whose tasks are pairs of classes. With `users_tasks`, just the first task of seed 0."""

    fingerprint: str  # the source, and a hash of every input and label
    users_tasks: Callable[[int], list[Task]] | None = None  # for a seed, on the CPU
    task_count: int = PAIRS
    hold_out: float = 0.0
    dtype: torch.dtype = torch.float32  # of the model, and of the inputs unless they are whole numbers

    @property
    def device(self) -> torch.device:
        return self.train[1].device

    @property
    def sizes(self) -> TaskSizes:
        return TaskSizes(self.task_count, len(self.train[1]) // (1 if self.users_tasks else PAIRS))

    def to(self, device: torch.device | str, dtype: torch.dtype = torch.float32) -> Self:
        return replace(moved(self, device, dtype), dtype=dtype)


def pairs_of_classes(data: Data, seed: int) -> list[Task]:
    """Split ten classes into five tasks. The seed decides which go together."""
    order = torch.randperm(10, generator=generator_for(seed, "classes"), device="cpu")
    tasks = []
    for a, b in order.view(-1, 2).tolist():
        train_indices, test_indices = (((y == a) | (y == b)).nonzero()[:, 0] for _, y in (data.train, data.test))
        tasks.append(Task([a, b], data, train_indices, test_indices, logits_of))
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
    data = Examples(train=task.data.train, test=task.data.train)
    return replace(task, data=data, train_indices=indices[count:], test_indices=indices[:count])


def split_tasks(data: Data, seed: int) -> list[Task]:
    """The tasks of this seed, on the data's device."""

    def on_device(task: Task) -> Task:
        return replace(
            task,
            data=moved(task.data, data.device, data.dtype),
            train_indices=task.train_indices.to(data.device),
            test_indices=task.test_indices.to(data.device),
        )

    tasks = list(map(on_device, data.users_tasks(seed))) if data.users_tasks else pairs_of_classes(data, seed)
    return [held_out(task, data.hold_out, seed) for task in tasks] if data.hold_out else tasks


def checked_pair(pair: Any, classes: list[int], what: str) -> Pair:
    """A user's training or test set, read as `fisher_diagonal` reads a batch. Training needs tensors throughout."""
    form = f"its {what} set must be a pair (x, y) of tensors or arrays, where x may be a dict of them"
    if not isinstance(pair, list | tuple) or len(pair) != 2:
        raise ValueError(f"{form}, but it is a {type(pair).__name__}.")
    try:
        chunk = as_chunk(pair[0], pair[1], dtype=None, columns=set())
    except (TypeError, ValueError) as error:
        raise ValueError(f"{form}. {error}") from None
    x = as_given(chunk.x)
    x = {name: stacked(field) for name, field in x.items()} if isinstance(x, Mapping) else stacked(x)
    x, y = map_tensors(lambda t: t.detach().cpu(), (x, chunk.y))
    if not isinstance(y, Tensor) or y.ndim != 1 or not len(y):
        raise ValueError(f"its {what} set needs one or more examples, each with one class number.")
    for name, field in x.items() if isinstance(x, dict) else [("x", x)]:
        if not isinstance(field, Tensor) or field.shape[:1] != y.shape:
            raise ValueError(f"{form}, but {name} is not numbers of one shape for each example.")
    if not all(map(all_finite, tensors_in(x))):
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
    return Task(classes, Examples(train, test), torch.arange(len(train[1])), torch.arange(len(test[1])), logits_of)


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


def contents(tasks: Sequence[Task]) -> list[Any]:
    return [(task.classes, task.data.train, task.data.test) for task in tasks]


def users_data(make: Callable[[int], Sequence[Any]]) -> Data:
    """A user's tasks as Data. Its fingerprint covers the seeds 0 and 1."""
    tasks = lru_cache(maxsize=4)(lambda seed: checked_tasks(make, seed))
    try:  # features that a GPU has computed differ in their last digits
        torch.testing.assert_close(contents(checked_tasks(make, 0)), contents(tasks(0)), rtol=1e-3, atol=1e-3)
    except AssertionError:
        raise ValueError(
            "tasks(0) gave other data the second time, so runs could not be compared. "
            "Seed every generator that it makes, as in np.random.default_rng(seed)."
        ) from None
    fingerprint = f"tasks:{Walk().hash(contents([*tasks(0), *tasks(1)]))}"
    first = tasks(0)[0].data
    return Data(first.train, first.test, fingerprint, tasks, len(tasks(0)))
