"""The implementation that a student examines in the homework's open task. Reading on spoils that task."""

import random
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from ewc_nb.engine.estimators import Fisher
from ewc_nb.lessons.exercises.mysteries import Loader


def unknown_fisher(seed: int) -> Callable[[nn.Module, Loader], Fisher]:
    """Returns a function (model, loader) that calls itself the Fisher. The homework asks what it computes.

    seed: chooses one of 36 such functions.
    """
    draw = random.Random(seed)
    label = draw.choice(["true", "most probable", "least probable"])
    group_size = draw.choice([2, 4, 8])
    reduction = draw.choice(["mean", "sum"])
    divide_by = draw.choice(["groups", "examples"])

    def their_fisher(model: nn.Module, loader: Loader) -> Fisher:
        model.eval()
        batches = list(loader)
        x = torch.cat([inputs for inputs, _ in batches])
        y = torch.cat([labels for _, labels in batches])
        groups = list(zip(x.split(group_size), y.split(group_size), strict=True))
        count = len(groups) if divide_by == "groups" else len(x)
        theta = dict(model.named_parameters())
        fisher = {name: torch.zeros_like(weight) for name, weight in theta.items()}
        for inputs, labels in groups:
            logits: Tensor = model(inputs)
            targets = {"true": labels, "most probable": logits.argmax(1), "least probable": logits.argmin(1)}
            loss = cross_entropy(logits, targets[label], reduction=reduction)
            gradients = torch.autograd.grad(loss, list(theta.values()), materialize_grads=True)
            for name, gradient in zip(theta, gradients, strict=True):
                fisher[name] += gradient**2 / count
        return fisher

    return their_fisher
