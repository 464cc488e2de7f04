"""Add up the squared gradients of a chunk of examples, each parameter on the fastest path that is right for it."""

import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial

import torch
from torch import Tensor

from ewc_nb.engine.classifier import Classifier
from ewc_nb.engine.directions import Direction
from ewc_nb.engine.estimators import (
    Exact,
    Fisher,
    PerExample,
)
from ewc_nb.engine.fast.heads import find_head, routes_from
from ewc_nb.engine.fast.paths import by_func, by_loop, by_rules, route_from_logits
from ewc_nb.engine.fast.self_test import MIXED_ROWS, ChosenPaths
from ewc_nb.engine.fast.tracing import record
from ewc_nb.engine.inputs import Chunk
from ewc_nb.engine.rounding import at_least_float32

Progress = Callable[[float], object]  # told how many more examples are done

SHARING = 3  # pieces this much smaller take this many times the directions: 9 at once, which is all of ten classes'
FACTOR_NUMBERS = 2**25  # of a piece's directions at the head, which may all be made at once


def add_chunk(
    total: Fisher,
    classifier: Classifier,
    chunk: Chunk,
    estimator: PerExample,
    generator: torch.Generator | None,
    paths: ChosenPaths,
    examples_that_fit: int,
    progress: Progress,
) -> tuple[float, str]:
    """`add_examples` for a chunk of any size, in pieces that fit the memory."""
    # Several directions share the work on a layer's input, and so they share the memory too.
    passes = min(estimator.passes(paths.classes), paths.most_directions or paths.classes)
    piece_size = max(examples_that_fit // min(passes, SHARING), min(examples_that_fit, 32))
    piece_size = max(1, min(piece_size, FACTOR_NUMBERS // min(passes, paths.most_directions or 1) ** 2))
    slow_seconds = 0.0
    why = ""
    for start in range(0, len(chunk), piece_size):
        piece = chunk[start : start + piece_size]
        at_once = SHARING * examples_that_fit // len(piece)
        seconds, why = add_examples(total, classifier, piece, estimator, generator, paths, at_once, progress)
        slow_seconds += seconds
    return slow_seconds, why


def probabilities(logits: Tensor) -> Tensor:
    """The softmax over the last axis, detached and in float32 or wider."""
    return logits.detach().to(at_least_float32(logits.dtype)).softmax(-1)


def add_examples(
    total: Fisher,
    classifier: Classifier,
    chunk: Chunk,
    estimator: PerExample,
    generator: torch.Generator | None,
    paths: ChosenPaths,
    directions_at_once: int,
    progress: Progress,
) -> tuple[float, str]:
    """Each parameter takes the fastest path that the self-test and this chunk allow.

    Returns the seconds spent outside the layer rules, and which parameter is to blame.
    """
    x, y = chunk.x, chunk.y
    forward = record(classifier, x, paths.rules, paths.channels_last)
    if not paths.trusted:
        classifier.check_outlier(x, forward.logits)
    p = probabilities(forward.logits)
    labels = estimator.labels(p, partial(classifier.columns, y, p.shape), generator)

    def directions(rows: slice) -> Iterator[Direction]:
        for direction in estimator.directions(p[rows], None if labels is None else labels[rows]):
            yield direction
            progress(0)  # with many classes a chunk is slow: keep the clock moving

    head = find_head(forward) if isinstance(estimator, Exact) else None
    if head:
        routes = list(routes_from(head, forward, p, directions_at_once))
    else:
        routes = [route_from_logits(forward, directions, directions_at_once)]
    failed = [name for route in routes for name in by_rules(total, route, partial(progress, 0))]
    slow = {name: paths.reasons.get(name, why) for name, why in forward.uncovered.items()}
    slow |= dict.fromkeys(failed, MIXED_ROWS)
    logits = forward.logits.detach()
    del forward, head, routes  # free the graph

    began = time.monotonic()
    sums = {}
    names = [name for name in slow if name in paths.func]
    if names:
        with suppress(RuntimeError):  # this chunk takes a branch that torch.func refuses
            sums = by_func(classifier, names, x, directions, directions_at_once)
    for name, f in sums.items():
        total[name] += f
    looped = [name for name in slow if name not in sums]
    if looped:
        by_loop(total, classifier, looped, x, directions, logits)
    progress(len(p))
    if not slow:
        return 0.0, ""
    name, *others = looped or list(slow)
    path = "one example at a time" if looped else "through torch.func"
    more = f" and {len(others)} more" if others else ""
    return time.monotonic() - began, f"the parameter {name}{more}, which goes {path} since {slow[name]}"
