"""Carry a λ over from one way of computing the Fisher to another."""

import math
import statistics
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from ewc_nb.core.seeds import derive_seed
from ewc_nb.engine.calling import Forward
from ewc_nb.engine.classifier import check_classes
from ewc_nb.engine.diagonal import fisher_diagonal
from ewc_nb.engine.estimators import Empirical, EstimatorLike, Exact, Fisher, name_of, normalized, trace
from ewc_nb.engine.inputs import Unpack
from ewc_nb.engine.penalty.ewc import check_lambda

PRECISION = 0.05  # a random estimator is drawn again until λ has this relative standard error
FEWEST_DRAWS = 5  # to estimate that error from
MOST_DRAWS = 100


@dataclass(frozen=True)
class Conversion:
    """What `convert_lambda` found."""

    lam: float  # for the target
    trace_ratio: float  # the source's trace over the target's
    shape_difference: float  # the share of the importance that lies on other parameters: 0 to 1
    standard_error: float = 0.0  # of `lam`, if an estimator is random

    def __str__(self) -> str:
        lam, ratio = f"{self.lam:.3g}", f"{self.trace_ratio:.3g}"
        if self.standard_error > 1e-4 * self.lam:
            error = f"± {100 * self.standard_error / self.lam:.2g}%, the standard error over random draws"
            lam, ratio = f"{self.lam:.2g} ({error})", f"{self.trace_ratio:.2g}"
        return (
            f"Use λ = {lam}: the source's trace is {ratio} times the target's. After that, "
            f"the two shapes still differ by {self.shape_difference:.0%}, which no λ can repair."
        )


def next_trace(estimator: EstimatorLike, traces: list[float], draw: Callable[[EstimatorLike, int], Fisher]) -> float:
    """The trace of a further draw. It is not computed if it is known, or was seen, to be always the same."""
    is_fixed = isinstance(estimator, Exact | Empirical) and estimator.n is None
    has_repeated = len(traces) > 1 and math.isclose(traces[0], traces[1], rel_tol=1e-5)
    if is_fixed or has_repeated:
        return traces[0]
    return trace(draw(estimator, len(traces)))


def relative_error(source_traces: list[float], target_traces: list[float]) -> float:
    """The relative standard error of the ratio of the two means. Draws with one seed are a pair, and may cancel."""
    source_mean, target_mean = statistics.fmean(source_traces), statistics.fmean(target_traces)
    deviations = [a / source_mean - b / target_mean for a, b in zip(source_traces, target_traces, strict=True)]
    return statistics.stdev(deviations) / math.sqrt(len(deviations))


def convert_lambda(
    lam: float,
    model: nn.Module,
    data: Any,
    source: EstimatorLike,
    target: EstimatorLike,
    *,
    source_half: bool = True,
    target_half: bool = True,
    classes: Iterable[int] | Tensor | None = None,
    forward: Forward | None = None,
    unpack: Unpack | None = None,
    seed: int | None = None,
) -> Conversion:
    """The λ for the `target` whose penalty has the same trace as the `source`'s has with `lam`, on this trained model.

    Returns that λ as `.lam`, with the `.trace_ratio` and the `.shape_difference` that no λ can repair.
    A random estimator, such as `Signs`, is computed 5 to 100 times, until the `.standard_error` of λ is below 5%.
    The traces are then means over those draws, and the shapes are those of the first.

    model: the classifier, after training on the task.
    data: for a function of your own, the loader that it trains with, since its batch size may set the scale.
    source, target: an estimator, or a function(model, loader).
    source_half, target_half: whether that side's penalty is λ/2 · Σ F (θ − θ*)², as ours is, or lacks the ½.
    classes, forward, unpack, seed: as for `fisher_diagonal`.
    """
    lam = check_lambda(lam)
    classes = check_classes(classes)
    if isinstance(data, Iterator):
        raise TypeError("convert_lambda reads the data again, and an iterator can be read only once. Pass a loader.")

    def draw(estimator: EstimatorLike, number: int) -> Fisher:
        own_seed = seed if seed is None or number == 0 else derive_seed(seed, "draw", number)
        return fisher_diagonal(model, data, estimator, classes=classes, forward=forward, unpack=unpack, seed=own_seed)

    shapes = []
    source_traces: list[float] = []
    target_traces: list[float] = []
    for estimator, traces in ((source, source_traces), (target, target_traces)):
        fisher = draw(estimator, 0)
        if not trace(fisher):
            raise ValueError(f"{name_of(estimator)} is zero everywhere on this model, so no λ converts.")
        shapes.append(normalized(fisher))
        traces.append(trace(fisher))
    shape_difference = sum(float((f - shapes[1][name]).abs().sum()) for name, f in shapes[0].items()) / 2

    for draws in range(2, MOST_DRAWS + 1):
        source_traces.append(next_trace(source, source_traces, draw))
        target_traces.append(next_trace(target, target_traces, draw))
        error = relative_error(source_traces, target_traces)
        if draws >= FEWEST_DRAWS and error <= PRECISION:
            break
    ratio = statistics.fmean(source_traces) / statistics.fmean(target_traces)
    halves = (0.5 if source_half else 1) / (0.5 if target_half else 1)
    converted = lam * ratio * halves
    return Conversion(converted, ratio, shape_difference, converted * error)
