"""`audit`: from what a function returned on made-up data to what it computes."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ewc_nb.auditing.readings import (
    CLASSES,
    EXAMPLES,
    LADDER,
    SMALL,
    STAND_INS,
    Reading,
    clear_before_each_backward,
    share_used,
    take_readings,
)
from ewc_nb.auditing.report import PILE_UP, UNKNOWN, Report
from ewc_nb.engine.diagonal import fisher_diagonal
from ewc_nb.engine.estimators import Estimator, EstimatorLike, check_count, check_estimator, name_of
from ewc_nb.engine.isolation import full_precision

TOLERANCE = 2e-3
SIGMAS = 4.5
MOST_EXAMPLES = 10**6  # a data set of this size takes 1 GB


@dataclass(frozen=True)
class Counts:
    """How one reading's examples were used. A plain mean over them would have total = 1."""

    total: float  # the weights of all the examples' squares, added up
    n: int  # examples used
    b: int  # of them in one square
    available: int
    loader_b: int

    @property
    def terms(self) -> int:
        return math.ceil(self.n / self.b)


# What the result is multiplied by, against a plain mean, and that habit in words.
NORMALISERS: dict[str | None, Callable[[Counts], float]] = {
    None: lambda c: 1,
    "divides by one less than the number of terms": lambda c: c.terms / max(c.terms - 1, 1e-9),
    "adds the terms up without dividing": lambda c: c.terms,
    "divides by the number of the loader's batches": lambda c: c.terms * c.loader_b / c.available,
    "multiplies by the loader's batch size": lambda c: c.loader_b,
    "divides by the size of the data set, not by the number of terms": lambda c: c.terms / c.available,
    "divides by the loader's batch size": lambda c: 1 / c.loader_b,
    "divides by the square of the loader's batch size": lambda c: c.loader_b**-2,
    "adds up the mean gradients of the loader's batches": lambda c: (c.n / c.loader_b) ** 2,
}
CONSTANT = list(NORMALISERS)[:2]  # these leave the scale alone, or as good as


def close(a: float, b: float) -> bool:
    return math.isclose(a, b, rel_tol=TOLERANCE / 4)


def used_examples(reading: Reading) -> Tensor:
    """True for each example that left a mark on the result."""
    return reading.own.any(1)


def label_weights(reading: Reading) -> Tensor:
    """Solve own[i] = Σ_y w[i, y] (onehot(y) − p[i])² for the weight that each label of each example got."""
    squares = (torch.eye(CLASSES) - reading.p[:, :, None]).square()
    return torch.linalg.solve(squares, reading.own)


def by_chance(observed: Tensor, chance: Tensor) -> bool:
    """Whether events with these chances could have happened this often."""
    return bool((observed.sum() - chance.sum()).abs() < SIGMAS * (chance * (1 - chance)).sum().sqrt())


def infer_labels(reading: Reading) -> str:
    """Which labels the function used: a key of `report.LABELS`, or UNKNOWN."""
    used = used_examples(reading)
    w = label_weights(reading)[used]  # examples × classes
    p = reading.p[used]
    y = reading.y[used]
    true = F.one_hot(y, CLASSES).double()
    ranks = p.argsort(1, descending=True)
    if not by_chance(true.gather(1, ranks[:, :1]), torch.full((len(y),), 1 / CLASSES)):
        return UNKNOWN  # it picks its examples by whether the model gets them right

    def fits(expected: Tensor) -> bool:
        # Up to a scale, which a short last batch or an example drawn twice may make larger for some.
        scale = w.sum(1) / expected.sum(1)
        has_pattern = (w / scale[:, None] - expected).abs().amax(1) < TOLERANCE
        relative = scale / scale.median()
        has_usual_scale = (relative - 1).abs() < 5 * TOLERANCE
        none_is_smaller = relative.min() > 1 - 5 * TOLERANCE
        return bool(has_pattern.double().mean() > 0.85 and has_usual_scale.double().mean() > 0.6 and none_is_smaller)

    argmax = F.one_hot(ranks[:, 0], CLASSES).double()
    for labels, expected in {"all": p, "true": true, "argmax": argmax, "true-weighted": true * p}.items():
        if fits(expected):
            return labels
    # Sampled labels are frequencies in some number of draws, and those follow p.
    shares = w / w.sum(1, keepdim=True)
    events = [*ranks.T, y, *(torch.full_like(y, c) for c in range(CLASSES))]
    follows_p = all(by_chance(shares.gather(1, e[:, None]), p.gather(1, e[:, None])) for e in events)
    drawn = any(fits((shares * draws).round() / draws) for draws in range(1, 101))
    return "sampled" if follows_p and drawn and shares.min() > -TOLERANCE else UNKNOWN


def group_size(reading: Reading) -> int | None:
    """How many examples' gradients meet in one square. Two that do leave a cross term at the feature they share."""
    own = reading.own
    if torch.allclose(reading.shared[0] / SMALL**2, own.sum(0), rtol=TOLERANCE, atol=0):
        return 1
    sizes = [1]
    for k, pair in enumerate(reading.pairs):
        cross = (pair - own - own[k]).abs()
        together = (cross > TOLERANCE * (own + own[k])).any(1)
        together[k] = False
        if (cross > 2 * (1 + TOLERANCE) * (own * own[k]).sqrt())[together].any():
            return None  # larger than any cross term: this is no square of a sum
        sizes.append(1 + int(together.sum()))
    return max(sizes) if max(sizes) > 1 else None


def counts_of(reading: Reading, labels: str) -> Counts | None:
    """How the function used this reading's examples. None if what it squares fits nothing that we know."""
    b = group_size(reading) if used_examples(reading).any() else None
    if b is None:
        return None
    weights = label_weights(reading).sum(1)
    if labels == "true-weighted":
        weights = weights / reading.p.gather(1, reading.y[:, None])[:, 0]
    weights = weights[used_examples(reading)]
    # For batches take a full one's weight, which a short last batch does not sway.
    total = float(weights.sum() if b == 1 else weights.median() * b * math.ceil(len(weights) / b))
    return Counts(total, len(weights), b, len(reading.own), reading.batch_size)


def infer_scale(first: Counts, second: Counts) -> dict[str, Any]:
    """The simplest account of the result's size that holds for both readings."""
    reductions = {"mean": -1, "sum": 1} if first.b > 1 else {None: 0}
    accounts = []
    for words, normaliser in NORMALISERS.items():
        for reduction, exponent in reductions.items():
            factor, other_factor = (c.total / c.b**exponent / normaliser(c) for c in (first, second))
            if close(factor, other_factor):
                constant = 1.0 if close(factor, 1) else float(f"{factor:.4g}")
                accounts.append((reduction, words, constant))
    if not accounts:
        return {"normaliser": "rescales the result in a way that depends on the data"}
    without_a_constant = [account for account in accounts if account[2] == 1]
    reduction, words, constant = (without_a_constant or accounts)[0]
    if words in CONSTANT:
        return {"reduction": reduction, "factor": constant, "normaliser": words}
    return {"reduction": reduction, "normaliser": words if constant == 1 else f"{words}, times {constant:g}"}


def infer_squares(large: Counts, small: Counts) -> dict[str, Any]:
    """What the function squares, from the larger and the smaller reading. Also its batch size, if it has its own."""
    if large.b == 1:
        return {"squares": "example"}
    has_one_square = large.b == large.n and small.b == small.n
    if has_one_square and large.b > large.loader_b and large.n > small.n:
        return {"squares": "dataset"}
    follows_the_loader = large.b == large.loader_b and small.b == small.loader_b
    return {"squares": "batch", "batch_size": None if follows_the_loader else large.b}


def infer_limit(counts: Counts, share: float, examples: int) -> int | None:
    """How many examples it uses, if it leaves out more than a last batch. It used `share` of `examples`."""
    last_batch = max(counts.b, counts.loader_b)
    if counts.n < counts.available - last_batch:
        return counts.n
    if share < 1 - last_batch / examples - 1 / STAND_INS:
        return max(EXAMPLES, int(float(f"{share * examples:.2g}")))
    return None


def infer_cap(reading: Reading) -> tuple[float | None, bool]:
    """The cap, and whether the values otherwise grow as the square of the input."""
    expected = reading.shared[:1] * (LADDER[:, None] / LADDER[0]).double() ** 2
    cap = float(reading.shared.max())
    capped = cap < float(expected.max()) * (1 - TOLERANCE)
    squares = torch.allclose(reading.shared, expected.clamp(max=cap), rtol=5 * TOLERANCE, atol=0)
    return float(f"{cap:.4g}") if capped and squares else None, squares


def audit(function: EstimatorLike, examples: int = EXAMPLES) -> Report:
    """Work out which Fisher `function(model, loader)` computes, from its results on small made-up data sets.

    The function gets a classifier of three classes on flat inputs, on the CPU and in train mode, and returns
    tensors by name or in parameter order. Returns a report: print it, or read its fields. What those cannot
    settle is reported as "unknown" or None.

    examples: the size of the largest of them. Pass that of your data set, to see whether the function uses all of it.
    """
    check_estimator(function)
    if check_count("examples", examples) > MOST_EXAMPLES:
        raise ValueError(f"audit can try at most {MOST_EXAMPLES:,} examples, not {examples:,}.")
    with torch.device("cpu"), full_precision:  # whatever the caller has set
        report = infer(function, examples)
        if callable(function) and "leaves gradients in .grad" in report.changes and not recognised(report):

            def cleared(model: Any, loader: Any) -> Any:
                clear_before_each_backward(model)
                return function(model, loader)

            if recognised(infer(cleared, EXAMPLES)):
                return Report(report.name, changes=report.changes, problem=PILE_UP)
        return report


def recognised(report: Report) -> bool:
    return UNKNOWN not in (report.labels, report.squares)


def infer(estimator: EstimatorLike, examples: int) -> Report:
    """Take the readings, and report what they show."""

    def function(model: Any, loader: Any) -> Any:
        if isinstance(estimator, Estimator):
            return fisher_diagonal(model, loader.dataset, estimator)
        return estimator(model, loader)

    report = Report(name_of(estimator), probed=max(examples, EXAMPLES))
    try:
        readings = take_readings(function)
        share = share_used(function, examples) if examples > EXAMPLES else 1.0
    except Exception as error:
        ours = str(error).startswith("It returned")
        return replace(report, problem=str(error) if ours else f"It raised {type(error).__name__}: {error}")
    first, second, ladder = readings
    report = replace(report, changes=first.changes)
    if first.blank.any():
        return replace(report, problem="It gives importance to a weight whose gradient is always zero.")
    if not first.own.any():
        return replace(report, problem="It returned only zeros.")
    cap, squares = infer_cap(ladder)
    report = replace(report, eval_mode=first.eval_mode, cap=cap)
    if not squares:
        return replace(report, problem="Its values do not grow as the square of the gradient.")
    labels = infer_labels(first)
    large = counts_of(first, labels)
    small = counts_of(second, labels)
    report = replace(report, labels=labels)
    if large is None or small is None:
        return report
    report = replace(report, examples=infer_limit(large, share, examples), **infer_squares(large, small))
    return report if labels == UNKNOWN else replace(report, **infer_scale(large, small))
