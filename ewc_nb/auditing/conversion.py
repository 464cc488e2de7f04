"""Carry a λ over from one way of computing the Fisher to another."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from ewc_nb.engine.classifier import Forward, check_classes
from ewc_nb.engine.diagonal import fisher_diagonal
from ewc_nb.engine.estimators import EstimatorLike, name_of, normalized, trace
from ewc_nb.engine.inputs import Unpack
from ewc_nb.engine.penalty.ewc import check_lambda


@dataclass(frozen=True)
class Conversion:
    """What `convert_lambda` found."""

    lam: float  # for the target
    trace_ratio: float  # the source's trace over the target's
    shape_difference: float  # the share of the importance that lies on other parameters: 0 to 1

    def __str__(self) -> str:
        return (
            f"Use λ = {self.lam:.3g}: the source's trace is {self.trace_ratio:.3g} times the target's. After that, "
            f"{self.shape_difference:.0%} of the importance still lies on other parameters, which no λ can repair."
        )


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

    model: the classifier, after training on the task.
    data: for a function of your own, the loader that it trains with, since its batch size may set the scale.
    source, target: an estimator, or a function(model, loader).
    source_half, target_half: whether that side's penalty is λ/2 · Σ F (θ − θ*)², as ours is, or lacks the ½.
    classes, forward, unpack, seed: as for `fisher_diagonal`.
    """
    lam = check_lambda(lam)
    classes = check_classes(classes)
    if isinstance(data, Iterator):
        raise TypeError("convert_lambda reads the data twice, and an iterator can be read only once. Pass a loader.")
    fishers = []
    for estimator in (source, target):
        fisher = fisher_diagonal(model, data, estimator, classes=classes, forward=forward, unpack=unpack, seed=seed)
        if not trace(fisher):
            raise ValueError(f"{name_of(estimator)} is zero everywhere on this model, so no λ converts.")
        fishers.append(fisher)
    ratio = trace(fishers[0]) / trace(fishers[1])
    halves = (0.5 if source_half else 1) / (0.5 if target_half else 1)
    source_shape, target_shape = map(normalized, fishers)
    differences = {name: (source_shape[name] - target_shape[name]).abs() for name in source_shape}
    return Conversion(lam * ratio * halves, ratio, shape_difference=trace(differences) / 2)
