"""`fisher_diagonal`: read the data, check it, run the model, and add up the squared gradients."""

import math
import time
import warnings
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from tqdm import tqdm

from ewc_nb.core.seeds import generator_for
from ewc_nb.engine.calling import Forward
from ewc_nb.engine.classifier import Classifier, check_classes
from ewc_nb.engine.estimators import (
    Estimator,
    EstimatorLike,
    Exact,
    Fisher,
    PerExample,
    Signs,
    check_count,
    check_estimator,
)
from ewc_nb.engine.examples import EMPTY, read_examples
from ewc_nb.engine.fast.paths import budget, keep_freed_memory
from ewc_nb.engine.fast.per_batch import add_batch
from ewc_nb.engine.fast.per_example import Progress, add_chunk
from ewc_nb.engine.fast.self_test import TRIAL_EXAMPLES, ChosenPaths, choose_paths
from ewc_nb.engine.functions import run_function
from ewc_nb.engine.inputs import Chunk, Unpack, tensors_in
from ewc_nb.engine.isolation import differentiable, evaluating, seeded
from ewc_nb.engine.refusals import check_labels, check_second_field, tried_on
from ewc_nb.engine.rounding import all_finite

SECONDS_BEFORE_PROGRESS = 5.0
BATCH_BYTES = 2**28  # a batch of b is not cut below this, since each piece costs a gradient of all the weights


def fisher_diagonal(
    model: nn.Module,
    data: Any,
    estimator: EstimatorLike = Exact(),  # noqa: B008 (frozen)
    *,
    classes: Iterable[int] | Tensor | None = None,
    forward: Forward | None = None,
    unpack: Unpack | None = None,
    seed: int | None = None,
) -> Fisher:
    """The Fisher's diagonal in eval mode: for each trainable parameter's name, a tensor of its shape.

    model: a classifier that returns logits of shape (batch, classes). It is left as it was.
    data: an (x, y) pair of tensors, x alone where no labels are needed, a Dataset, or a loader.
        A loader's examples are what `for batch in loader` gives.
    estimator: Exact(), Sample(), Empirical(), Batched(), Signs(), or your own function(model, loader).
        Signs() also takes logits at many positions, as (batch, ..., classes), and sums over those.
    classes: the output columns that enter the softmax. Labels stay column numbers of the full output.
    forward: forward(model, x) returns the logits, where model(x) does not.
    unpack: unpack(batch) returns (x, y), where a batch is not that already. y may be None.
        With logits at many positions, y has the label of each, or -100 where the position does not count.
    seed: None draws from torch's global generator. A number leaves that generator alone.
    """
    return fisher_and_count(model, data, estimator, classes, forward, seed, unpack)[0]


def fisher_and_count(
    model: nn.Module,
    data: Any,
    estimator: EstimatorLike,
    classes: Any,
    forward: Forward | None,
    seed: int | None,
    unpack: Unpack | None = None,
) -> tuple[Fisher, int | None]:
    """Returns `fisher_diagonal`'s result, and the number of examples used: None for a user's own function."""
    check_estimator(estimator)
    seed = None if seed is None else check_count("seed", seed, least=0)
    classifier = Classifier(model, check_classes(classes), forward, unpack, positions=isinstance(estimator, Signs))
    with differentiable(classifier.device), seeded(seed):
        if not isinstance(estimator, Estimator):
            return run_function(estimator, classifier, data, seed), None
        with evaluating(model):
            generator = None if seed is None else generator_for(seed, "fisher")
            groups, expected = read_examples(data, classifier, estimator, generator)
            with progress_bar(str(estimator), estimator.n or expected) as bar:
                fisher, count = add_up(classifier, groups, estimator, generator, None, bar.update)
    if estimator.n and estimator.n > count:
        warnings.warn(f"{estimator} uses all {count} examples: there are no more.", stacklevel=3)
    if not any(f.any() for f in fisher.values()):
        warnings.warn(
            "The Fisher is zero everywhere, so EWC will protect nothing. Either the model is so confident that "
            "the gradients underflow, or they cancel within each batch.",
            stacklevel=3,
        )
    return fisher, count


def progress_bar(name: str, total: int | None) -> Any:
    form = "{desc}: {n:.0f} examples [{elapsed}]" if total is None else "{l_bar}{bar}| {elapsed}<{remaining}"
    return tqdm(desc=name, total=total, delay=SECONDS_BEFORE_PROGRESS, leave=False, bar_format=form)


def estimate(
    classifier: Classifier,
    data: Any,
    estimator: Estimator,
    generator: torch.Generator | None,
    paths: ChosenPaths | None = None,
    progress: Progress = lambda examples: None,
) -> tuple[Fisher, int]:
    """The computation alone, for a model in eval mode. It touches no global state, so threads can share it."""
    groups, _ = read_examples(data, classifier, estimator, generator)
    return add_up(classifier, groups, estimator, generator, paths, progress)


def add_up(
    classifier: Classifier,
    groups: Iterator[list[Chunk]],
    estimator: Estimator,
    generator: torch.Generator | None,
    paths: ChosenPaths | None,
    progress: Progress,
) -> tuple[Fisher, int]:
    """The Fisher of these examples, and their number. Unless paths are given, the first few examples choose them."""
    first = next(groups, None)
    if first is None:
        raise ValueError(EMPTY)
    largest = max(first, key=len)
    trial = largest[:TRIAL_EXAMPLES]
    if paths is None:
        classifier = tried_on(classifier, trial)
        check_second_field(classifier, largest)
        paths = choose_paths(classifier, trial.x, per_example=isinstance(estimator, PerExample))
    trial_numbers = numbers_in(trial)

    def examples_in(memory: int, chunk: Chunk) -> int:
        """How many examples like these fit into so many bytes. Longer inputs than the first need more."""
        return max(1, int(memory / paths.example_bytes / max(1, numbers_in(chunk) / trial_numbers)))

    total = classifier.zeros()
    count = 0
    any_counted = False
    memory = budget(classifier.device)
    keep_freed_memory()
    began = time.monotonic()
    slow_seconds = 0.0
    for number, group in enumerate(chain([first], groups), 1):
        for chunk in group:
            check_labels(classifier, chunk.y)
        size = sum(map(len, group))
        count += size
        if isinstance(estimator, PerExample):
            fit = examples_in(memory, group[0])
            seconds, why = add_chunk(total, classifier, group[0], estimator, generator, paths, fit, progress)
            slow_seconds += seconds
            if slow_seconds > max(SECONDS_BEFORE_PROGRESS, (time.monotonic() - began) / 2):
                warnings.warn(f"{estimator} is slow because of {why}. Freeze that, or use Signs().", stacklevel=4)
                slow_seconds = -math.inf  # once is enough
        else:
            fit = min(examples_in(max(memory, BATCH_BYTES), chunk) for chunk in group)
            # Mixing that reaches every example shows in any batch, so batches 1, 2, 4, 8... are enough for it.
            check = classifier.selects or (not paths.trusted and number.bit_count() == 1)
            any_counted |= add_batch(total, classifier, group, estimator, generator, fit, check)
            progress(size)
    terms = count if isinstance(estimator, PerExample) else estimator.terms(count)
    for name, f in total.items():
        if not all_finite(f.div_(terms)):
            raise FloatingPointError(f"The squared gradients of {name} are not finite, although the logits are.")
    if len(classifier.shape) > 1 and not any_counted:
        raise ValueError("The labels and the mask leave no position that counts, in any example.")
    return total, count


def numbers_in(chunk: Chunk) -> float:
    """The mean number of elements in one example's tensors."""
    return max(1, sum(t.numel() for t in tensors_in(chunk.x)) / len(chunk))
