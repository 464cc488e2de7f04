"""Add the square of a whole batch's gradient, as BATCHED and SIGNS do. No example's own gradient is needed."""

from collections.abc import Sequence
from functools import partial

import torch

from ewc_nb.engine.classifier import Classifier
from ewc_nb.engine.directions import rescaled
from ewc_nb.engine.estimators import Batched, Fisher, Signs
from ewc_nb.engine.fast.paths import gradients
from ewc_nb.engine.fast.per_example import probabilities
from ewc_nb.engine.inputs import Chunk
from ewc_nb.engine.positions import positions_that_count


def add_batch(
    total: Fisher,
    classifier: Classifier,
    chunks: Sequence[Chunk],
    estimator: Batched | Signs,
    generator: torch.Generator | None,
    examples_that_fit: int,
    check: bool,
) -> bool:
    """An ordinary backward pass for each part of the batch that fits the memory gives their sum.

    check: whether to test that the examples do not depend on each other.
    Returns whether the batch had any position that counts.
    """
    parts = [
        chunk[start : start + examples_that_fit]
        for chunk in chunks
        for start in range(0, len(chunk), examples_that_fit)
    ]
    sums: Fisher = {}
    scale = 0.0  # the batch's gradient is scale · sums
    for part in parts:
        output, logits = classifier.output_and_logits(part.x)
        if check:
            classifier.check_outlier(part.x, logits)
        if logits.ndim > 2:
            logits = logits[positions_that_count(classifier, part, output)]
        if not len(logits):
            continue
        p = probabilities(logits)
        labels = estimator.labels(p, partial(classifier.columns, part.y, p.shape), generator)
        (vector,), largest = rescaled(list(estimator.directions(p, labels)))
        found = gradients(logits, list(classifier.parameters.values()), vector)
        size = largest.item()
        del output, logits  # free the graph before the next is built
        if size > scale:
            sums = {name: g * (scale / size) for name, g in sums.items()}
            scale = size
        for name, g in zip(total, found, strict=True):
            if g is not None:
                g = g.to_dense().to(total[name])
                g = g * (size / scale) if size < scale else g
                sums[name] = sums[name] + g if name in sums else g
    if sums:
        weight = estimator.weight(sum(map(len, parts))) * scale**2
        squared = list(sums.values())
        torch._foreach_addcmul_([total[name] for name in sums], squared, squared, weight)
    return bool(sums)
