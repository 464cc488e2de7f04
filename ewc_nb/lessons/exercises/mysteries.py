"""Four functions that call themselves the Fisher, written for lesson 7 after recipes in public code.

Reading on spoils the lesson's first exercise.
"""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from ewc_nb.engine.estimators import Fisher

Loader = Iterable[tuple[Tensor, Tensor]]


def mean_squared_gradient(model: nn.Module, loader: Loader, choose: Callable[[Tensor, Tensor], Tensor]) -> Fisher:
    """The mean over the batches of the squared gradient of their loss. choose(logits, y) gives the loss's labels."""
    model.eval()
    batches = list(loader)
    theta = dict(model.named_parameters())
    fisher = {name: torch.zeros_like(weight) for name, weight in theta.items()}
    for x, y in batches:
        logits = model(x)
        loss = cross_entropy(logits, choose(logits.detach(), y))
        gradients = torch.autograd.grad(loss, list(theta.values()), materialize_grads=True)
        for name, gradient in zip(theta, gradients, strict=True):
            fisher[name] += gradient**2 / len(batches)
    return fisher


def one_at_a_time(loader: Loader) -> Loader:
    """The loader's examples, each as a batch of one."""
    for x, y in loader:
        yield from zip(x.split(1), y.split(1), strict=True)


def mystery_a(model: nn.Module, loader: Loader) -> Fisher:
    return mean_squared_gradient(model, one_at_a_time(loader), lambda logits, y: logits.argmax(1))


def mystery_b(model: nn.Module, loader: Loader) -> Fisher:
    return mean_squared_gradient(model, loader, lambda logits, y: y)


def mystery_c(model: nn.Module, loader: Loader) -> Fisher:
    return mean_squared_gradient(model, one_at_a_time(loader), lambda logits, y: logits.softmax(1).multinomial(1)[:, 0])


def mystery_d(model: nn.Module, loader: Loader) -> Fisher:
    return mean_squared_gradient(model, one_at_a_time(loader), lambda logits, y: y)


class Mysteries(dict[str, Callable[[nn.Module, Loader], Fisher]]):
    """Four functions that call themselves the Fisher, under the keys "a" to "d". Lesson 7 asks what each computes.

    Each takes a model and a loader, and returns a dict from each parameter's name to a tensor of its shape.
    """


# The functions have no docstrings, since help() would give the answer away.
MYSTERIES = Mysteries(a=mystery_a, b=mystery_b, c=mystery_c, d=mystery_d)
KINDS = {  # each with a hint
    "a": ("argmax", "It changes with none of the three."),
    "b": ("batch", "It changes with the loader's batch size."),
    "c": ("sampled", "It changes from one call to the next."),
    "d": ("true", "It changes with the labels, but not with the batch size."),
}
