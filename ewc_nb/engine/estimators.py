"""The estimators of F, the diagonal of the Fisher Information. Read `core/loops.py` first, for their plain loops.

Notation: x is an input, y a class, and p(y|x) the model's probability for that class. g(x, y) is the gradient of
log p(y|x) with respect to the weights, and it is squared entry by entry. There are N examples and C classes.

An estimator only describes the computation, which `fisher_diagonal` carries out. It answers three questions:

1. Which examples? All of them, or a random subset of `n`.
2. Which label for each example? See its method `labels`.
3. When to square? A `PerExample` estimator squares each example's gradient. A `PerBatch` estimator first adds up
   the gradients of `b` examples, and squares the sum.

The method `directions` turns the labels into gradients at the logits. For a label y, that is onehot(y) − p, and a
backward pass from it gives g(x, y). docs/contributing.md shows how to add an estimator.
"""

import math
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import dataclass, fields
from numbers import Integral
from typing import Any, ClassVar, Literal

from torch import Generator, Tensor

from ewc_nb.engine.directions import Direction, all_labels, draw_labels, draw_signs, one_label, signed_labels

Fisher = dict[str, Tensor]  # for each parameter's name, a tensor of that parameter's shape
TrueLabels = Callable[[], Tensor]  # a function, so that data without labels is fine until they are asked for

NAME = re.compile(r"(?P<family>[a-z]+)(\(((?P<field>[a-z])=)?(?P<size>-?\d+)(?P<flags>(,[a-z]+)*)\))?")


def check_count(name: str, value: Any, least: int = 1) -> int:
    """Return the value as an int. Raise an error that names it, unless it is a whole number of at least `least`."""
    is_whole = isinstance(value, Integral) and not isinstance(value, bool)
    if not is_whole or value < least:
        raise ValueError(f"{name} must be a whole number of at least {least}, not {value!r}.")
    return int(value)


@dataclass(frozen=True)
class PerExample(ABC):
    """Squares each example's gradient, and takes the mean over the examples.

    n: how many examples to use, drawn without replacement. None uses all of them.
    """

    n: int | None = None
    family: ClassVar[str]  # its name in the paper

    def __post_init__(self) -> None:
        if self.n is not None:
            object.__setattr__(self, "n", check_count("n", self.n))  # a frozen dataclass forbids self.n = ...

    def __str__(self) -> str:
        return self.family if self.n is None else f"{self.family} (n={self.n})"

    @property
    def shuffle(self) -> bool:
        """Whether it needs the examples in a random order."""
        return self.n is not None

    @abstractmethod
    def labels(self, p: Tensor, true_labels: TrueLabels, generator: Generator | None) -> Tensor | None:
        """For probabilities p of shape (examples, C): one class for each example, or None to use every class."""

    def directions(self, p: Tensor, labels: Tensor | None) -> Iterable[Direction]:
        """The gradients at the logits. Each costs one backward pass."""
        if labels is None:
            return all_labels(p)
        return [one_label(p, labels)]

    def passes(self, classes: int) -> int:
        """How many backward passes an example costs."""
        return 1

    @abstractmethod
    def describe(self) -> str:
        """What is squared, in words for `EWC.describe`."""


@dataclass(frozen=True)
class Exact(PerExample):
    """The definition of the Fisher's diagonal: F = (1/N) Σ_x Σ_y p(y|x) g(x, y)².

    g(x, y) is the gradient of log p(y|x), and there are N examples x. It needs no labels.

    n: how many examples to use, drawn without replacement. None uses all of them.
    """

    family = "EXACT"

    def labels(self, p: Tensor, true_labels: TrueLabels, generator: Generator | None) -> None:
        return None  # every class counts, with its probability

    def passes(self, classes: int) -> int:
        return classes - 1  # Σ_y p(y|x) g(x, y) = 0, so the last class follows from the others

    def describe(self) -> str:
        return "per-example squared gradients, with every class weighted by its predicted probability"


@dataclass(frozen=True)
class Sample(PerExample):
    """F = (1/N) Σ_x g(x, y)², with one y drawn from p(y|x) for each x. Its mean over the draws is EXACT.

    g(x, y) is the gradient of log p(y|x), and there are N examples x. It needs no labels.

    n: how many examples to use, drawn without replacement. None uses all of them.
    """

    family = "SAMPLE"

    def labels(self, p: Tensor, true_labels: TrueLabels, generator: Generator | None) -> Tensor:
        return draw_labels(p, generator)

    def describe(self) -> str:
        return "per-example squared gradients, with one label drawn from the model's prediction"


@dataclass(frozen=True)
class Empirical(PerExample):
    """F = (1/N) Σ_x g(x, y)², with y the true label of x.

    g(x, y) is the gradient of log p(y|x), and there are N examples x.

    n: how many examples to use, drawn without replacement. None uses all of them.
    """

    family = "EMPIRICAL"

    def labels(self, p: Tensor, true_labels: TrueLabels, generator: Generator | None) -> Tensor:
        return true_labels().to(p.device)

    def describe(self) -> str:
        return "per-example squared gradients, with the true labels"


@dataclass(frozen=True)
class PerBatch:
    """Adds up the gradients of a batch of b examples, and then squares. One ordinary backward pass gives that sum.

    F = Σ_batches weight(the batch's size) · (the batch's summed gradient)² / terms(N).
    """

    b: int
    n: ClassVar[None] = None  # it uses all the examples
    family: ClassVar[str]

    def __post_init__(self) -> None:
        object.__setattr__(self, "b", check_count("b", self.b))


@dataclass(frozen=True)
class Batched(PerBatch):
    """F = the mean over the batches of (the batch's mean of g(x, y))², with y the true label of x.

    b: the batch size. A short last batch counts as one batch.
    reduction: "sum" squares the batch's sum in place of its mean, which makes F larger by b².
        The paper prints the sum, but its code and its curves use the mean.
    shuffle: whether the batches are drawn at random, or are b examples in a row.
    """

    b: int = 128
    reduction: Literal["mean", "sum"] = "mean"
    shuffle: bool = True
    family = "BATCHED"

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.reduction not in ("mean", "sum"):
            raise ValueError(f"reduction must be 'mean' or 'sum', not {self.reduction!r}.")

    def __str__(self) -> str:
        settings = f"b={self.b}"
        if self.reduction == "sum":
            settings += ", sum"
        if not self.shuffle:
            settings += ", unshuffled"
        return f"{self.family} ({settings})"

    def labels(self, p: Tensor, true_labels: TrueLabels, generator: Generator | None) -> Tensor:
        return true_labels().to(p.device)

    def directions(self, p: Tensor, labels: Any) -> Iterable[Direction]:
        return [one_label(p, labels)]

    def weight(self, size: int) -> float:
        return 1 / size**2 if self.reduction == "mean" else 1  # the squared mean is the squared sum over size²

    def terms(self, examples: int) -> int:
        return math.ceil(examples / self.b)  # the number of batches

    def describe(self) -> str:
        order = "shuffled" if self.shuffle else "consecutive"
        return f"the squared {self.reduction} gradient of {order} batches of {self.b}, with the true labels"


@dataclass(frozen=True)
class Signs(PerBatch):
    """F = (1/N) Σ_batches (Σ_x Σ_y √p(y|x) · ε(x, y) · g(x, y))², where each ε(x, y) is +1 or −1 at random.

    In the square, a product of two different terms has a random sign, so its mean is zero. What is left is EXACT,
    for any batch size b. This is Hutchinson's trick, which Ke Sun applied to the Fisher (arXiv:2505.13614).
    With logits for each token or pixel, Σ_x also runs over the positions of each example.

    b: the batch size. Smaller batches give less noise, and take more backward passes.
    """

    b: int = 32
    shuffle: ClassVar[bool] = False  # the mean is the same in any order
    family = "SIGNS"

    def __str__(self) -> str:
        return f"{self.family} (b={self.b})"

    def labels(self, p: Tensor, true_labels: TrueLabels, generator: Generator | None) -> Tensor:
        return draw_signs(p, generator)  # in place of one label: ε for every class, of shape (examples, C)

    def directions(self, p: Tensor, labels: Any) -> Iterable[Direction]:
        return [signed_labels(p, labels)]

    def weight(self, size: int) -> float:
        return 1

    def terms(self, examples: int) -> int:
        return examples

    def describe(self) -> str:
        return (
            f"an unbiased estimate of the exact diagonal from the squared summed gradient of batches of {self.b}, "
            "with every class weighted by the root of its predicted probability and a random sign"
        )


Estimator = PerExample | Batched | Signs
EstimatorLike = Estimator | Callable[..., Any]  # an estimator, or a user's own function(model, loader)


def trace(fisher: Fisher) -> float:
    """The sum of all the entries of a Fisher, as one number. It measures the Fisher's overall scale.

    fisher: a dict from each parameter's name to a tensor, as `fisher_diagonal` returns.
    """
    return sum(f.sum().item() for f in fisher.values())


def normalized(fisher: Fisher) -> Fisher:
    """The Fisher's shape without its scale: it sums to 1. A zero Fisher has no shape, and stays zero."""
    total = trace(fisher) or 1.0
    return {name: f / total for name, f in fisher.items()}


# Estimators by name, for the command line, results files and saved state


FAMILIES: dict[str, Any] = {kind.family: kind for kind in (Exact, Sample, Empirical, Batched, Signs)}


def name_of(estimator: object) -> str:
    """The paper's name for an estimator, and a function's own."""
    if callable(estimator):
        return getattr(getattr(estimator, "func", estimator), "__name__", type(estimator).__name__)
    return str(estimator)


def from_name(text: str) -> Estimator | None:
    """The estimator that prints as `text`, in any case and spacing. None if there is none."""
    match = NAME.fullmatch("".join(text.lower().split()))
    if not match or match["family"].upper() not in FAMILIES:
        return None
    kind = FAMILIES[match["family"].upper()]
    if not match["size"]:
        return kind()
    flags = set(match["flags"].split(",")[1:])
    allowed = {"sum", "unshuffled"} if kind is Batched else set()
    if match["field"] not in (None, fields(kind)[0].name) or not flags <= allowed:
        return None
    if kind is Batched:
        return Batched(int(match["size"]), "sum" if "sum" in flags else "mean", "unshuffled" not in flags)
    return kind(int(match["size"]))


def check_estimator(estimator: object) -> None:
    """Raise unless this is an estimator or a function."""
    if isinstance(estimator, type) and issubclass(estimator, Estimator):
        raise TypeError(f"Pass {estimator.__name__}(), with the brackets, as the estimator.")
    if not isinstance(estimator, Estimator) and not callable(estimator):
        kinds = ", ".join(f"{kind.__name__}()" for kind in FAMILIES.values())
        raise TypeError(f"The estimator must be {kinds} or a function(model, loader), not {estimator!r}.")
