"""Refuse the models and labels that would make the Fisher wrong without an error of their own."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace

import torch
from torch import Tensor

from ewc_nb.engine.classifier import Classifier, ForwardWatcher
from ewc_nb.engine.graphs import LINEAR, kind, last_steps, leaves, nodes_of
from ewc_nb.engine.inputs import Chunk, Fields, Inputs, tensors_in
from ewc_nb.engine.matching import LABEL_KEYS, arguments_of, check_spare, matched_to
from ewc_nb.engine.positions import check_class_axis


def tried_on(classifier: Classifier, chunk: Chunk) -> Classifier:
    """The classifier, with what these examples show. It raises unless its outputs are logits."""
    x, y = chunk.x, chunk.y
    sources = leaves(node for t in tensors_in(x) for node in nodes_of(t))
    for name, p in classifier.parameters.items():
        if id(p) in sources:
            raise ValueError(
                f"The inputs were computed from the parameter {name}. Pass the raw inputs, "
                "and do that step in forward=lambda model, x: ..."
            )
    try:
        with ForwardWatcher(classifier.device, classifier.precision) as watcher:
            output = classifier.output(x)
    except (TypeError, AttributeError, IndexError, KeyError) as error:
        container = x.kind if isinstance(x, Fields) else type(x)
        error.add_note(
            f"x was a {container.__name__}. To say which part of a batch is x and which the labels, pass "
            "unpack=lambda batch: (x, y). To say how the model takes x, pass forward=lambda model, x: ..."
        )
        raise
    classifier.checked(output, x)
    if any(kind(node) == "CheckpointFunction" for node in nodes_of(output)):
        raise ValueError("Re-entrant checkpointing hides its parameters' gradients. Pass use_reentrant=False to it.")
    check_logits(output)
    if output.ndim > 2:
        check_class_axis(classifier, chunk, output)
    hidden = any(isinstance(module, torch.jit.ScriptModule) for module in classifier.model.modules())
    tried = replace(classifier, shape=output.shape[1:], autocasts=watcher.autocasts, selects=watcher.selects or hidden)
    if output.ndim > 2 and isinstance(y, Tensor) and classifier.forward is None:
        check_labels_unused(tried, x, y, output)
    return tried


def are_probabilities(t: Tensor, slack: float) -> bool:
    """Whether no entry is negative, and those along the last axis sum to 1."""
    sums = t.detach().float().sum(-1)
    return bool((t >= 0).all()) and bool(((sums - 1).abs() < slack).all())


def check_logits(output: Tensor) -> None:
    """Raise for probabilities. A linear layer's logits may look like them by chance."""
    last = last_steps(output)[-1]
    squashed = last in ("Softmax", "Sigmoid") and bool(output.min() >= 0) and bool(output.max() <= 1)
    normalized = are_probabilities(output, slack=8 * torch.finfo(output.dtype).eps + 1e-6)
    if squashed or (normalized and last not in (*LINEAR, "Convolution", "AccumulateGrad")):
        raise ValueError(
            "The model's outputs are probabilities, and the Fisher needs logits. Leave out the final softmax or "
            "sigmoid. Or pass forward=lambda model, x: model(x).log() after a softmax, and forward=lambda model, x: "
            "F.pad(model(x).logit(), (1, 0)) after the sigmoid of a binary classifier."
        )


def check_labels_unused(classifier: Classifier, x: Inputs, y: Tensor, output: Tensor) -> None:
    """A model that predicts a sequence may need the labels as an input, and yet run without them."""
    names = arguments_of(classifier.model).names
    given = x.by_key if isinstance(x, Fields) else dict.fromkeys(names[:1], x)
    is_mapping = isinstance(x, Fields) and issubclass(x.kind, Mapping)  # an object's labels are never passed
    classes = y.long().clamp(0, output.shape[-1] - 1)  # its own loss may know no void label
    for key in set(LABEL_KEYS).intersection(names).difference(given if is_mapping else ()):
        differs = False
        with suppress(Exception):  # with labels it may return only its loss, or want them in another form
            other = classifier.output(matched_to(classifier.model, given | {key: classes}))
            differs = other.ndim == output.ndim and not torch.allclose(other, output, rtol=0.01, atol=1e-4)
        if differs:
            raise ValueError(
                f"The model's logits depend on its argument {key!r}, which it would not get. "
                f"Pass unpack=lambda batch: (x, y), where x is a dict of its arguments that holds {key!r} too."
            )


def check_labels(classifier: Classifier, y: Inputs | None) -> None:
    """Also where the estimator needs no labels, they show whether the model was trained as a classifier."""
    if y is None or len(classifier.shape) != 1:
        return
    if not isinstance(y, Tensor):
        fine = classifier.forward is not None  # which may pick one head, of several with a label each
    elif y.numel() == len(y):
        fine = not y.is_floating_point() or bool((y == y.round()).all())
    else:
        of_other_heads = not y.is_floating_point() and y.shape[1:] != classifier.shape
        fine = (of_other_heads and classifier.forward is not None) or (y.ndim == 2 and are_probabilities(y, slack=0.02))
    if not fine:
        raise ValueError(
            "The labels are not one class for each example, and this is the Fisher of a softmax over classes. It "
            "does not apply to a regression. For several yes-or-no labels at once, pass Signs() and forward=lambda "
            "model, x: F.pad(model(x)[..., None], (1, 0)). If that field is not this softmax's label, say what is: "
            "unpack=lambda batch: (x, y), with None for y if there is none."
        )


def check_second_field(classifier: Classifier, chunk: Chunk) -> None:
    """A pair's second field is its labels. Raise if it may as well be an input that the model has an argument for."""
    x, y = chunk.x, chunk.y
    if classifier.unpack is not None or not isinstance(x, Tensor) or not isinstance(y, Tensor):
        return
    if y.ndim == 1:
        doubtful = classifier.forward is None and bool((y.long() >= classifier.shape[-1]).any())  # such as lengths
    elif y.shape[1:] in ((1,), classifier.shape):
        doubtful = False
    else:
        doubtful = y.dtype == torch.bool or (y.shape == x.shape[:2] and bool(((y == 0) | (y == 1)).all()))
    if doubtful:
        arguments = arguments_of(classifier.model)
        check_spare({1: y}, arguments, given=arguments.names[:1])
