"""The estimators of the Fisher's diagonal, as plain loops over the examples.

They are slow, and written to be read. `fisher_diagonal` squares with `add_squared_gradient` where it has no faster
way, and on the first examples of every call, to test its faster ways. The estimators' arguments are:

    model    a classifier that returns logits of shape (examples, outputs). Call model.eval() first.
    x        the inputs of N examples, of shape (N, ...)
    y        their true labels, of shape (N,)
    classes  the outputs that enter the softmax, or None for all of them

Each returns a dict from a parameter's name to a tensor of that parameter's shape.
Below, g(x, y) is the gradient of log p(y|x), and a gradient is squared entry by entry.
"""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor, nn

Fisher = dict[str, Tensor]
Classes = Sequence[int] | None


def widened(t: Tensor) -> Tensor:
    """In float32 or wider, since squares underflow and overflow in half precision."""
    return t.to(torch.promote_types(t.dtype, torch.float32))


def log_p(model: nn.Module, x: Tensor, classes: Classes) -> dict[int, Tensor]:
    """For one example x, a dict from each class y to the number log p(y|x)."""
    logits = model(x[None])[0]  # x[None] is a batch of one, so this has the shape (outputs,)
    if classes is None:
        classes = range(len(logits))
    logits = widened(logits[list(classes)])  # (C,), one for each of the C classes
    logits = logits - logits.max()  # p stays the same, but a tiny 1 − p no longer rounds to 0 in the gradient
    return dict(zip(classes, logits.log_softmax(0), strict=True))


def zeros(model: nn.Module) -> Fisher:
    """A zero for every trainable weight: the total before anything is added to it."""
    return {name: widened(torch.zeros_like(theta)) for name, theta in model.named_parameters() if theta.requires_grad}


def add_squared_gradient(total: Fisher, model: nn.Module, value: Tensor, factor: float = 1.0) -> None:
    """Add factor · (the gradient of the number `value`)² to the total. This is one backward pass."""
    parameters = {name: theta for name, theta in model.named_parameters() if name in total}
    # retain_graph allows another pass for the next class. materialize_grads gives an unused weight the gradient 0.
    gradients = torch.autograd.grad(value, list(parameters.values()), retain_graph=True, materialize_grads=True)
    for name, g in zip(parameters, gradients, strict=True):
        total[name] += factor * widened(g.to_dense()) ** 2  # an embedding's gradient may be sparse


def divide(total: Fisher, count: int) -> Fisher:
    """Turn a total of `count` terms into their mean."""
    return {name: entries / count for name, entries in total.items()}


def exact(model: nn.Module, x: Tensor, classes: Classes = None) -> Fisher:
    """EXACT: the mean over x of Σ_y p(y|x) g(x, y)². For EXACT (n), pass n examples chosen at random."""
    total = zeros(model)
    for x_i in x:
        for log_py in log_p(model, x_i, classes).values():
            p = log_py.exp().item()
            add_squared_gradient(total, model, log_py, factor=p)
    return divide(total, len(x))


def sample(model: nn.Module, x: Tensor, classes: Classes = None, generator: torch.Generator | None = None) -> Fisher:
    """SAMPLE: the mean over x of g(x, c)², where the class c is drawn from p(·|x). `generator` makes the draws."""
    total = zeros(model)
    for x_i in x:
        # To draw a class, add up the probabilities until they pass a random number between 0 and 1.
        threshold = torch.rand((), dtype=torch.float64, generator=generator).item()
        p_so_far = 0.0
        for log_py in log_p(model, x_i, classes).values():
            p_so_far += log_py.exp().item()
            if p_so_far > threshold:
                break
        add_squared_gradient(total, model, log_py)
    return divide(total, len(x))


def empirical(model: nn.Module, x: Tensor, y: Tensor, classes: Classes = None) -> Fisher:
    """EMPIRICAL: the mean over the examples of g(x, y)², where y is the true label."""
    total = zeros(model)
    for x_i, y_i in zip(x, y, strict=True):
        log_py = log_p(model, x_i, classes)[int(y_i)]
        add_squared_gradient(total, model, log_py)
    return divide(total, len(x))


def batched(model: nn.Module, x: Tensor, y: Tensor, b: int, reduction: str = "mean", classes: Classes = None) -> Fisher:
    """BATCHED: the mean over batches of (the batch's mean of g(x, y))², where y is the true label.

    A batch is b examples in a row, so shuffle x and y first. With reduction="sum", the batch's sum is squared.
    """
    total = zeros(model)
    batches = torch.arange(len(x)).split(b)  # the examples' numbers. The last batch may be short.
    for batch in batches:
        log_py = torch.stack([log_p(model, x[i], classes)[int(y[i])] for i in batch])  # (b,)
        value = log_py.mean() if reduction == "mean" else log_py.sum()
        add_squared_gradient(total, model, value)  # the gradient of a mean is the mean of the gradients
    return divide(total, len(batches))


def signs(model: nn.Module, x: Tensor, epsilon: Tensor, b: int, classes: Classes = None) -> Fisher:
    """SIGNS, from lesson 8: the sum over batches of (Σ_x Σ_y √p(y|x) ε(x, y) g(x, y))², divided by N.

    epsilon, of shape (N, C), holds a random sign ε, +1 or −1, for each example and class.
    """
    total = zeros(model)
    for batch in torch.arange(len(x)).split(b):
        terms = []
        for i in batch:
            log_py = torch.stack(list(log_p(model, x[i], classes).values()))  # (C,)
            root_p = log_py.detach().exp().sqrt()  # a constant: no gradient passes through it
            terms.append((root_p * epsilon[i] * log_py).sum())
        add_squared_gradient(total, model, torch.stack(terms).sum())
    return divide(total, len(x))


def mean_square(model: nn.Module, terms: Iterable[tuple[float, Tensor]], count: int) -> Fisher:
    """The pattern of all of the above, for an estimator of your own.

    Adds up factor · (the gradient of value)² over the pairs (factor, value) in `terms`, and divides by `count`.
    """
    total = zeros(model)
    for factor, value in terms:
        add_squared_gradient(total, model, value, factor)
    return divide(total, count)
