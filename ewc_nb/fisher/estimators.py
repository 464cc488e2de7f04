"""The estimators, as the paper names them. g(x, y) is the gradient of log p(y|x); squares are element-wise."""

from collections.abc import Callable
from dataclasses import dataclass
from numbers import Integral
from typing import Any, ClassVar, Literal

from torch import Tensor

Fisher = dict[str, Tensor]


def check_count(name: str, value: Any, least: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise ValueError(f"{name} must be a whole number of at least {least}, not {value!r}.")
    return int(value)


@dataclass(frozen=True)
class PerExample:
    """Squares each example's gradient, over all the data or over n examples drawn without replacement."""

    n: int | None = None
    family: ClassVar[str]

    def __post_init__(self) -> None:
        if self.n is not None:
            object.__setattr__(self, "n", check_count("n", self.n))

    def __str__(self) -> str:
        return self.family if self.n is None else f"{self.family} (n={self.n})"


@dataclass(frozen=True)
class Exact(PerExample):
    """The mean over x of Σ_y p(y|x) g(x, y)²: the definition."""

    family = "EXACT"


@dataclass(frozen=True)
class Sample(PerExample):
    """The mean over x of g(x, c)², with one c drawn from p(·|x) for each x."""

    family = "SAMPLE"


@dataclass(frozen=True)
class Empirical(PerExample):
    """The mean over (x, y) of g(x, y)², with y the true label."""

    family = "EMPIRICAL"


@dataclass(frozen=True)
class Batched:
    """The mean over mini-batches of the squared mean (or sum) of g(x, y). A short last batch counts as one.

    The paper prints the sum. Its code and its curves use the mean, which is smaller by b².
    """

    b: int = 128
    reduction: Literal["mean", "sum"] = "mean"
    shuffle: bool = True
    family: ClassVar[str] = "BATCHED"

    def __post_init__(self) -> None:
        object.__setattr__(self, "b", check_count("b", self.b))
        if self.reduction not in ("mean", "sum"):
            raise ValueError(f"reduction must be 'mean' or 'sum', not {self.reduction!r}.")

    def __str__(self) -> str:
        details = [f"b={self.b}"] + ["sum"] * (self.reduction == "sum") + ["unshuffled"] * (not self.shuffle)
        return f"{self.family} ({', '.join(details)})"


Estimator = PerExample | Batched
Recipe = Estimator | Callable[..., Any]  # or a user's function(model, loader)


def check_recipe(recipe: object) -> None:
    if isinstance(recipe, type) and issubclass(recipe, Estimator):
        raise TypeError(f"Pass {recipe.__name__}(), with the brackets, as the estimator.")
    if not isinstance(recipe, Estimator) and not callable(recipe):
        raise TypeError(
            "The estimator must be Exact(), Sample(), Empirical(), Batched() or a function(model, loader), "
            f"not {recipe!r}."
        )


def name_of(recipe: object) -> str:
    """The paper's name for an estimator, and a function's own."""
    if callable(recipe):
        return getattr(getattr(recipe, "func", recipe), "__name__", type(recipe).__name__)
    return str(recipe)
