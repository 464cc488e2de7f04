"""The self-test: try the fast paths on a few examples, and keep each where it agrees with the loop of `core.loops`.

That shows whether a rule fits its layer, and whether torch.func reaches a weight that a closure holds. What can
differ from one chunk to the next is tried on each: see the layouts in `paths`.
"""

from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ewc_nb.engine.classifier import Classifier
from ewc_nb.engine.directions import Direction
from ewc_nb.engine.estimators import Fisher
from ewc_nb.engine.fast.heads import find_head
from ewc_nb.engine.fast.paths import Directions, by_func, by_loop, by_rules, random_direction, route_from_logits
from ewc_nb.engine.fast.tracing import RecordedPass, record
from ewc_nb.engine.inputs import count_rows, take
from ewc_nb.engine.rounding import tolerance

TRIAL_EXAMPLES = 3
MIXED_ROWS = "its layer's rows are not the examples"
NOT_BORNE_OUT = "its layer rule was not borne out on the first examples"
LOGIT_COPIES = 6  # on their way to a gradient. With many classes or positions they outweigh the activations.
LEAST_BYTES = 2**12  # for an example: a small model gains nothing from chunks of many thousands


@dataclass(frozen=True)
class ChosenPaths:
    """Which parameters take which fast path. The others take the loop."""

    rules: frozenset[str]
    func: frozenset[str]
    example_bytes: int
    classes: int
    reasons: dict[str, str] = field(default_factory=dict)  # why a parameter is not among the rules
    trusted: bool = False  # for our own networks, whose examples are known to be independent
    most_directions: int | None = None  # that EXACT takes, where the model has a head: see `heads`
    channels_last: bool = False  # for the inputs of convolutions: see `record`


class LargestFrozen(TorchFunctionMode):
    """Finds the size of the largest activation that needs no gradient, as in a frozen backbone."""

    def __init__(self, examples: int) -> None:
        super().__init__()
        self.examples = examples
        self.bytes = 0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        t = func(*args, **(kwargs or {}))
        is_dense = isinstance(t, Tensor) and t.layout is torch.strided and not t.is_nested
        if is_dense and not t.requires_grad and t.shape[:1] == (self.examples,):
            self.bytes = max(self.bytes, t.nbytes)
        return t


def measure(classifier: Classifier, x: Any) -> tuple[Tensor, int]:
    """The logits of x, and the bytes that one example needs: what autograd keeps, or a frozen layer's two ends."""
    weights = {p.untyped_storage().data_ptr() for p in classifier.model.parameters()}
    kept: dict[int, int] = {}

    def note(t: Tensor) -> Tensor:
        if t.layout is torch.strided and t.untyped_storage().data_ptr() not in weights:
            kept[t.untyped_storage().data_ptr()] = t.nbytes
        return t.detach()

    with torch.autograd.graph.saved_tensors_hooks(note, lambda t: t), LargestFrozen(count_rows(x)) as frozen:
        logits = classifier.logits(x)
    logits = logits.detach()
    total = max(sum(kept.values()), 2 * frozen.bytes) + LOGIT_COPIES * logits.nbytes
    return logits, max(1, total // len(logits))


def agreeing(fast: Fisher, loop: Fisher, dtype: torch.dtype) -> frozenset[str]:
    """The parameters for which a fast path's result equals the loop's, but for rounding."""
    largest = {name: float(f.max()) if f.numel() else 0.0 for name, f in loop.items()}
    # A gradient that is zero in theory, such as that of attention's key bias, is rounding noise on every path.
    noise = torch.finfo(dtype).eps ** 1.5 * max(largest.values())
    return frozenset(
        name
        for name, f in fast.items()
        if largest[name] > 0  # to agree on zeros shows nothing
        and (f - loop[name]).abs_().max() <= tolerance(dtype) * largest[name] + noise
    )


def try_rules(
    classifier: Classifier, x: Any, directions: Directions, loop: Fisher, channels_last: bool
) -> tuple[RecordedPass, frozenset[str], dict[str, str]]:
    """The recorded pass, the parameters whose rule agrees with the loop, and the reason for each of the others."""
    fast = classifier.zeros()
    forward = record(classifier, x, list(loop), channels_last)
    failed = by_rules(fast, route_from_logits(forward, directions, 1))
    covered = [name for call in forward.calls for name in call.names.values() if name not in failed]
    rules = agreeing({name: fast[name] for name in covered}, loop, forward.logits.dtype)
    reasons = {name: NOT_BORNE_OUT for name in covered if name not in rules}
    return forward, rules, reasons | forward.uncovered | dict.fromkeys(failed, MIXED_ROWS)


def choose_format(
    classifier: Classifier, x: Any, directions: Directions, loop: Fisher, logits: Tensor
) -> tuple[RecordedPass, frozenset[str], dict[str, str]]:
    """As `try_rules`, with the channels last if that is on a CPU and changes neither the logits nor a gradient."""
    if classifier.device.type == "cpu":
        with suppress(RuntimeError):  # a backward pass of the user's own may need the usual memory format
            forward, rules, reasons = try_rules(classifier, x, directions, loop, channels_last=True)
            difference = (forward.logits.detach() - logits).abs().max()
            same_logits = difference <= tolerance(logits.dtype) * logits.abs().max()
            same_gradients = not any(why == NOT_BORNE_OUT and loop[name].any() for name, why in reasons.items())
            if not forward.channels_last or (same_logits and same_gradients):
                return forward, rules, reasons
    return try_rules(classifier, x, directions, loop, channels_last=False)


def choose_paths(classifier: Classifier, x: Any, per_example: bool = True) -> ChosenPaths:
    """Try the paths on the first examples of x. An estimator that is not per example needs only their memory."""
    x = x[:TRIAL_EXAMPLES]
    logits, example_bytes = measure(classifier, x)
    example_bytes = max(example_bytes, LEAST_BYTES)
    if not per_example:
        classifier.check_independent(x, logits, range(len(logits)))
        return ChosenPaths(frozenset(), frozenset(), example_bytes, logits.shape[1])

    u = random_direction(logits)

    def directions(rows: slice) -> list[Direction]:
        return [(u[rows], u.new_ones(len(x))[rows])]

    loop = classifier.zeros()
    by_loop(loop, classifier, list(loop), x, directions, logits)  # it also checks that the examples are independent
    forward, rules, reasons = choose_format(classifier, x, directions, loop, logits)
    func: frozenset[str] = frozenset()
    if reasons:
        with suppress(Exception):  # torch.func refuses in many ways, and the loop has just run the model
            func = agreeing(by_func(classifier, list(reasons), x, directions, 1), loop, logits.dtype)
    reasons = {name: reasons.get(name, NOT_BORNE_OUT) for name in loop if name not in rules}
    head = find_head(forward)
    most = head.directions if head else None
    classes = logits.shape[1]
    return ChosenPaths(
        rules, func, example_bytes, classes, reasons, most_directions=most, channels_last=forward.channels_last
    )


def rules_throughout(classifier: Classifier, x: Any) -> ChosenPaths:
    """The choice without a trial, for a model that is known to take the rules throughout."""
    logits, example_bytes = measure(classifier, take(x, slice(TRIAL_EXAMPLES)))
    return ChosenPaths(frozenset(classifier.parameters), frozenset(), example_bytes, logits.shape[1], trusted=True)
