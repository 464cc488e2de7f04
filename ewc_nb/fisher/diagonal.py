"""`fisher_diagonal`: stream the data through the model, and add up squared gradients."""

import math
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from tqdm import tqdm

from ewc_nb.fisher.classifier import Classifier, Forward, all_finite, check_classes, wide
from ewc_nb.fisher.directions import all_labels, draw_labels, one_label, rescaled
from ewc_nb.fisher.estimators import (
    Batched,
    Estimator,
    Exact,
    Fisher,
    PerExample,
    Recipe,
    Sample,
    check_count,
    check_recipe,
)
from ewc_nb.fisher.examples import Chunk, Examples, count_rows, examples_of, take, tensors_in
from ewc_nb.fisher.functions import run_function
from ewc_nb.fisher.isolation import differentiable, evaluating, generator_for, seeded
from ewc_nb.fisher.paths import budget, by_func, by_loop, by_rules, gradients
from ewc_nb.fisher.planning import PROBE, Plan, make_plan
from ewc_nb.fisher.tracing import record

SECONDS_BEFORE_PROGRESS = 5.0
Progress = Callable[[float], object]  # told how many more examples are done


def fisher_diagonal(
    model: nn.Module,
    data: Any,
    estimator: Recipe = Exact(),  # noqa: B008 (frozen)
    *,
    classes: Iterable[int] | Tensor | None = None,
    forward: Forward | None = None,
    seed: int | None = None,
) -> Fisher:
    """The Fisher's diagonal in eval mode: for each trainable parameter's name, a tensor of its shape.

    data: an (x, y) pair of tensors, a Dataset or a DataLoader; x alone where no labels are needed.
        A loader's batch size, shuffling and drop_last do not matter.
    estimator: Exact(), Sample(), Empirical(), Batched(), or your own function(model, loader).
    classes: the output columns that enter the softmax. Labels stay column numbers of the full output.
    forward: forward(model, x) returns the logits, where model(x) does not.
    seed: None draws from torch's global generator. A number leaves that generator alone.
    """
    return fisher_and_count(model, data, estimator, classes, forward, seed)[0]


def fisher_and_count(
    model: nn.Module, data: Any, estimator: Recipe, classes: Any, forward: Forward | None, seed: int | None
) -> tuple[Fisher, int | None]:
    """With the number of examples used, which only a user's own function keeps to itself."""
    check_recipe(estimator)
    seed = None if seed is None else check_count("seed", seed, least=0)
    classifier = Classifier(model, check_classes(classes), forward)
    with differentiable(classifier.device), seeded(seed):
        if not isinstance(estimator, Estimator):
            return run_function(estimator, classifier, data), None
        examples = examples_of(data, any_order=draws_order(estimator))
        n = getattr(estimator, "n", None)
        if n and examples.count and n > examples.count:
            warnings.warn(f"{estimator} uses all {examples.count} examples: there are no more.", stacklevel=3)
        total = min(n, examples.count or 0) if n else examples.count
        shape = "{desc}: {n:.0f} examples [{elapsed}]" if total is None else "{l_bar}{bar}| {elapsed}<{remaining}"
        bar = tqdm(desc=str(estimator), total=total, delay=SECONDS_BEFORE_PROGRESS, leave=False, bar_format=shape)
        with evaluating(model), bar:
            generator = None if seed is None else generator_for(seed, "fisher")
            fisher, count = estimate(classifier, examples, estimator, generator, progress=bar.update)
    if not any(f.any() for f in fisher.values()):
        warnings.warn(
            "The Fisher is zero everywhere, so EWC will protect nothing. Either the model is so confident that "
            "the gradients underflow, or they cancel within each batch.",
            stacklevel=3,
        )
    return fisher, count


def trace(fisher: Fisher) -> float:
    """The sum of all entries: a Fisher's overall scale."""
    return sum(f.sum().item() for f in fisher.values())


def draws_order(estimator: Estimator) -> bool:
    return estimator.shuffle if isinstance(estimator, Batched) else estimator.n is not None


def estimate(
    classifier: Classifier,
    examples: Examples,
    estimator: Estimator,
    generator: torch.Generator | None,
    plan: Plan | None = None,
    progress: Progress = lambda examples: None,
) -> tuple[Fisher, int]:
    """The computation alone, for a model in eval mode. It touches no global state, so threads can share it."""
    order = None
    if draws_order(estimator):
        order = torch.randperm(examples.count or 0, generator=generator)[: getattr(estimator, "n", None)]
    first = next(finite(examples.read(order, PROBE)), None)
    if first is None:
        raise ValueError("The data is empty.")
    plan = plan or make_plan(classifier, first[0], per_example=isinstance(estimator, PerExample))
    fitting = max(1, budget(classifier.device) // plan.example_bytes)
    total, count = classifier.zeros(), 0
    if isinstance(estimator, Batched):
        for x, y in finite(examples.read(order, estimator.b)):
            add_batch(total, classifier, x, y, estimator, fitting)
            count += count_rows(x)
            progress(count_rows(x))
    else:
        # Several directions share the work on a layer's input, and so they share the memory too.
        passes = plan.classes - 1 if isinstance(estimator, Exact) else 1
        size = max(fitting // passes, min(fitting, 32))
        for chunk in finite(examples.read(order, size)):
            together = max(1, 2 * fitting // count_rows(chunk[0]))
            add_examples(total, classifier, chunk, estimator, generator, plan, together, progress)
            count += count_rows(chunk[0])
    terms = math.ceil(count / estimator.b) if isinstance(estimator, Batched) else count
    for name, f in total.items():
        if not all_finite(f.div_(terms)):
            raise FloatingPointError(f"The squared gradients of {name} are not finite, although the logits are.")
    return total, count


def finite(chunks: Iterator[Chunk]) -> Iterator[Chunk]:
    for x, y in chunks:
        if not all(all_finite(t) for t in tensors_in(x)):
            raise ValueError("The inputs are not finite: they hold NaN or infinity.")
        yield x, y


def probabilities(logits: Tensor) -> Tensor:
    return logits.detach().to(wide(logits.dtype)).softmax(1)


def add_examples(
    total: Fisher,
    classifier: Classifier,
    chunk: Chunk,
    estimator: PerExample,
    generator: torch.Generator | None,
    plan: Plan,
    together: int,
    progress: Progress,
) -> None:
    """Each parameter takes the fastest path that the plan and this chunk's graph allow."""
    x, y = chunk
    forward = record(classifier, x, plan.rules)
    p = probabilities(forward.logits)
    if not isinstance(estimator, Exact):
        y = draw_labels(p, generator) if isinstance(estimator, Sample) else classifier.columns(y, p.shape)

    def directions(rows: slice) -> Iterator[tuple[Tensor, Tensor]]:
        for direction in all_labels(p[rows]) if isinstance(estimator, Exact) else [one_label(p[rows], y[rows])]:
            yield direction
            progress(0)  # with many classes a chunk is slow: keep the clock moving

    by_rules(total, forward, directions, together)
    slow = forward.uncovered
    del forward  # free the graph
    if names := [name for name in slow if name in plan.func]:
        try:
            sums = by_func(classifier, names, x, directions, together)
        except RuntimeError:  # this chunk takes a branch that torch.func refuses
            sums = {}
        for name, f in sums.items():
            total[name] += f
        slow = [name for name in slow if name not in sums]
    if slow:
        by_loop(total, classifier, slow, x, directions)
    progress(len(p))


def add_batch(total: Fisher, classifier: Classifier, x: Any, y: Any, estimator: Batched, fitting: int) -> None:
    """BATCHED needs no per-example gradient: one ordinary backward pass gives the batch's sum, layer by layer."""
    size = count_rows(x)
    sums: Fisher = {}
    for start in range(0, size, fitting):
        rows = slice(start, start + fitting)
        logits = classifier.logits(take(x, rows))
        labels = classifier.columns(y, (size, logits.shape[1]))[rows]
        (vector,), largest = rescaled([one_label(probabilities(logits), labels)])
        found = gradients(logits, list(classifier.parameters.values()), vector)
        for name, g in zip(total, found, strict=True):
            if g is not None:
                g = g.to_dense().to(total[name]) * largest.to(total[name])
                sums[name] = sums[name] + g if name in sums else g
    for name, g in sums.items():
        total[name].addcmul_(g, g, value=1 / size**2 if estimator.reduction == "mean" else 1)
