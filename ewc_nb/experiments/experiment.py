"""What a sweep is given: an `Experiment`, which we train, or a `TrainingLoop`, which trains itself."""

import inspect
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import KW_ONLY, dataclass
from numbers import Real
from typing import Any, ClassVar, Literal

from torch import nn

from ewc_nb.engine.estimators import Batched, Empirical, Estimator, Exact, Sample, check_count

PAPER_LAMBDAS = tuple(10.0**k for k in range(14))
MAX_STEPS = 1_000_000  # for each task
MAX_EXAMPLES = 100_000_000  # steps × batch, since a task's batches are drawn before it starts
SIZE = 32  # n and b, unless an estimator names its own


def check_name(name: str) -> None:
    """Raise unless the name survives a results file, whose reader tidies white space since spreadsheets change it."""
    if not isinstance(name, str) or not name or not name.isprintable() or name != " ".join(name.split()):
        raise ValueError(f"A results file cannot hold the name {name!r}. Use words with single spaces between them.")


def five_estimators(n: int, b: int) -> tuple[Estimator, ...]:
    """The paper's five, with these sizes for EXACT (n) and BATCHED."""
    return Exact(), Exact(n), Sample(), Empirical(), Batched(b)


@dataclass(frozen=True)
class Experiment:
    """Your own model and tasks, for use wherever a preset's name goes. Adam trains it, and keeps its state throughout.

    name: its runs are saved under this.
    model: model() returns a fresh classifier. It is called under the run's seed. A part that it returns in eval
        mode, while the whole is not, stays in eval mode. So do the running statistics of a frozen part.
    tasks: tasks(seed) returns a list of (train, test, classes): two (x, y) pairs, and the task's output columns.
        x is a tensor, or a dict of tensors that the model takes by keyword.
        Labels are column numbers of the full output. Tasks may share their columns. If a later task's classes include
        an earlier one's, as in class-incremental learning, the earlier task is then scored among them all.
    steps, batch, lr: the number of steps on each task, the size of a batch, and Adam's learning rate.
    hold_out: the share of each task's training data that is not trained on, and is scored in place of its test set.
        The mean test accuracy is kept beside it.
    n, b: for EXACT (n) and BATCHED among the default five. None takes the size of a training batch.
    lambdas: what a sweep tries by default.
    about: a few words on it, which the λ slider shows.
    """

    name: str
    model: Callable[[], nn.Module]
    tasks: Callable[[int], Sequence[Any]]
    steps: int = 200
    batch: int = 32
    lr: float = 0.001
    _: KW_ONLY
    hold_out: float = 0.0
    n: int | None = None
    b: int | None = None
    lambdas: tuple[float, ...] = PAPER_LAMBDAS
    about: str = "Your own experiment"

    def __post_init__(self) -> None:
        check_name(self.name)
        if isinstance(self.model, nn.Module) or not callable(self.model):
            raise TypeError("model must be a function that returns a fresh classifier, as in model=lambda: Net().")
        if not callable(self.tasks):
            raise TypeError("tasks must be a function of the seed, as in tasks=lambda seed: [(train, test, classes)].")
        for key in ("steps", "batch"):
            check_count(key, getattr(self, key))
        if self.steps > MAX_STEPS or int(self.steps) * int(self.batch) > MAX_EXAMPLES:
            raise ValueError(
                f"A task may have {MAX_STEPS:,} steps, with steps × batch up to {MAX_EXAMPLES:,}. This has "
                f"{self.steps:,} steps of {self.batch:,}. For longer training, write a TrainingLoop."
            )
        if not isinstance(self.lr, Real) or not 0 < self.lr < math.inf:
            raise ValueError(f"lr must be a positive number, not {self.lr!r}.")
        if not isinstance(self.hold_out, Real) or not 0 <= self.hold_out < 1:
            raise ValueError(f"hold_out must be a share below 1, such as 0.2, not {self.hold_out!r}.")
        object.__setattr__(self, "lambdas", tuple(self.lambdas))  # an experiment is a key in caches

    @property
    def sizes(self) -> tuple[int, int]:
        """The n of EXACT (n) and the b of BATCHED."""
        return self.batch if self.n is None else self.n, self.batch if self.b is None else self.b

    @property
    def estimators(self) -> tuple[Estimator, ...]:
        """The paper's five estimators, with this experiment's n and b."""
        return five_estimators(*self.sizes)

    @property
    def code(self) -> dict[str, Any]:
        """The user's code, which decides whether a saved run is this experiment's. Ours goes by its settings."""
        parts = {"model": self.model, "tasks": self.tasks}
        return {name: part for name, part in parts.items() if not type(part).__module__.startswith("ewc_nb.")}

    @property
    def dataset(self) -> str:
        """Which of our data sets it learns. Empty for a user's own tasks."""
        return getattr(self.tasks, "dataset_name", "")


@dataclass(frozen=True)
class TrainingLoop:
    """Your own function trains and scores one run. A sweep adds the seeds, the saving, the slider and the intervals.

    name: its runs are saved under this.
    run: run(estimator, lam, seed) returns the accuracies, from 0 to 1. Entry [t][k] is that on task k after training
        on task t, and a row may stop at k = t. Or it returns {"held_out": accuracies, "test": accuracies}, so that
        tables choose λ on the first and report the second.
        `estimator` is one of the sweep's, or None with lam=0 for the run without EWC. A function of yours is passed
        on as it is. torch, NumPy and `random` are seeded for each run. `run` chooses its own device.
    estimators, lambdas: what a sweep tries by default.
    workers: how many runs train at once. With more than 1, each is a process with its own copy of what `run` uses.
    about: a few words on it, which the λ slider shows.
    """

    name: str
    run: Callable[[Any, float, int], Any]
    _: KW_ONLY
    estimators: tuple[Any, ...] = five_estimators(SIZE, SIZE)
    lambdas: tuple[float, ...] = PAPER_LAMBDAS
    workers: int = 1
    about: str = "Your own training loop"

    dataset: ClassVar[str] = ""
    sizes: ClassVar[tuple[int, int]] = (SIZE, SIZE)

    def __post_init__(self) -> None:
        check_name(self.name)
        check_count("workers", self.workers)
        try:
            inspect.signature(self.run).bind(None, 0.0, 0)
        except (TypeError, ValueError) as error:
            raise TypeError(f"run must be a function that takes (estimator, lam, seed): {error}.") from None
        for key in ("estimators", "lambdas"):
            values = getattr(self, key)
            several = isinstance(values, Iterable) and not isinstance(values, str)
            object.__setattr__(self, key, tuple(values) if several else (values,))

    @property
    def code(self) -> dict[str, Any]:
        """The user's code, which decides whether a saved run is this loop's."""
        return {"run": self.run}

    def __hash__(self) -> int:
        return hash(self.name)  # it is a key in caches, and a callable object may have no hash


ExperimentOrLoop = Experiment | TrainingLoop  # what a sweep takes, beside a preset's name


@dataclass(frozen=True)
class ControlFisher:
    """A control with EXACT's scale but not its shape: UNIFORM spreads the trace evenly, and SHUFFLED at random."""

    family: Literal["UNIFORM", "SHUFFLED"]

    def __str__(self) -> str:
        return self.family


UNIFORM = ControlFisher("UNIFORM")
SHUFFLED = ControlFisher("SHUFFLED")
CONTROL_FISHERS = UNIFORM, SHUFFLED
