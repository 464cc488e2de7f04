"""Write the stored sweep of lesson 8's steps and of other measures of importance: python scripts/sweep_successors.py

It trains every run again, which takes about eight minutes on one core. Each function takes a model with two outputs
and a loader, and returns one tensor for each parameter.
"""

from collections.abc import Callable
from typing import Any

import nbformat
import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from ewc_nb import sweep
from ewc_nb.engine.estimators import Fisher
from ewc_nb.publish.handout import LESSONS
from ewc_nb.results.loading import SUCCESSORS

SEEDS = 30


def lessons_functions() -> dict[str, Any]:
    """What the cells of lesson 8 with the tag `successors` define, by name."""
    names = {"__name__": "__main__", "torch": torch, "cross_entropy": cross_entropy}
    for cell in nbformat.read(LESSONS / "08_random_signs.ipynb", 4).cells:
        if "successors" in cell.metadata.get("tags", []):
            exec(cell.source, names)
    return names


batched = lessons_functions()["batched"]


def times_b_only(model: nn.Module, loader: Any) -> Fisher:
    """Lesson 8's step 1."""
    return batched(model, loader, times_b=True)


def signs_only(model: nn.Module, loader: Any) -> Fisher:
    """Lesson 8's step 2."""
    return batched(model, loader, signs=True)


def signed_true_labels(model: nn.Module, loader: Any) -> Fisher:
    """Lesson 8's steps 1 and 2."""
    return batched(model, loader, times_b=True, signs=True)


def ewc_dr_uncapped(model: nn.Module, loader: Any) -> Fisher:
    """BATCHED on the negated logits: EWC-DR with its cap taken away."""
    with model.register_forward_hook(lambda module, inputs, logits: -logits):
        return batched(model, loader)


def ewc_dr(model: nn.Module, loader: Any) -> Fisher:
    """EWC-DR as in its authors' code, where no entry may exceed 1e-4."""
    return {name: values.clamp(max=1e-4) for name, values in ewc_dr_uncapped(model, loader).items()}


def per_example_gradients(model: nn.Module, loader: Any, value: Callable[[Tensor, Tensor], Tensor]) -> Fisher:
    """The gradient of value(logits, label) for each example. Each tensor is examples × the parameter's shape."""
    model.eval()
    inputs, labels = zip(*loader, strict=True)
    theta = {name: weight.detach() for name, weight in model.named_parameters()}

    def value_of_one(theta: Fisher, x: Tensor, y: Tensor) -> Tensor:
        logits = torch.func.functional_call(model, theta, x[None])[0]
        return value(logits, y)

    gradients = torch.func.vmap(torch.func.grad(value_of_one), in_dims=(None, 0, 0))
    return gradients(theta, torch.cat(inputs), torch.cat(labels))


def improved_empirical(model: nn.Module, loader: Any) -> Fisher:
    """Each squared gradient over its squared length at the logits. With two classes, that is the weighting ½."""
    gradients = per_example_gradients(model, loader, lambda logits, y: logits[1] - logits[0])
    return {name: d.square().mean(0) / 2 for name, d in gradients.items()}


def squisher(model: nn.Module, loader: Any, second_moment: Fisher) -> Fisher:
    """N times Adam's running mean of squared gradients, which `sweep` passes to an argument of this name."""
    return {name: len(loader.dataset) * moment for name, moment in second_moment.items()}


def mas(model: nn.Module, loader: Any) -> Fisher:
    """The mean absolute gradient of the logits' squared length."""
    gradients = per_example_gradients(model, loader, lambda logits, y: logits.square().sum())
    return {name: g.abs().mean(0) for name, g in gradients.items()}


def powers(first: int, last: int) -> list[float]:
    """The powers of ten from 10^first to 10^last."""
    return [10.0**k for k in range(first, last + 1)]


STEPS = [times_b_only, signs_only, signed_true_labels]
IMPORTANCES = {  # each has its own scale, and so its own range of λ
    improved_empirical: powers(-3, 3),
    ewc_dr_uncapped: powers(-2, 4),
    ewc_dr: powers(0, 6),
    squisher: powers(-2, 4),
    mas: powers(-5, 1),
}

if __name__ == "__main__":
    SUCCESSORS.unlink(missing_ok=True)  # rows of a function's earlier code would otherwise stay beside the new ones
    options: dict[str, Any] = {"seeds": SEEDS, "device": "cpu", "out": SUCCESSORS}
    sweep(estimators=STEPS, lambdas=powers(0, 9), **options)
    for function, lambdas in IMPORTANCES.items():
        sweep(estimators=function, lambdas=lambdas, **options)
    sweep(estimators=list(IMPORTANCES), lambdas=powers(0, 5), normalize=True, **options)
