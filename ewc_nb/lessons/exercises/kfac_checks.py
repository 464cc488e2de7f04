"""The checks of lesson 9's exercises on K-FAC. The right answers are sums over indices, unlike the lesson's."""

import torch
from torch import Tensor

from ewc_nb.lessons.exercises.marking import (
    Answer,
    Mistake,
    all_same,
    as_multiple,
    attempt,
    constant_factor,
    known_mistake,
    mark_penalty,
)

FACTOR_MISTAKES: dict[str, dict[str, Answer]] = {
    "A": {
        "You took the mean of a first. Take the mean of the products.": lambda a, d, p: a.mean(0).outer(a.mean(0)),
        "You added the examples up. Divide by N.": lambda a, d, p: a.T @ a,
    },
    "D": {
        "Multiply each class's term by its probability.": lambda a, d, p: mean_product(d, torch.ones_like(p)),
        "You gave all the classes the same weighting. Use p.": lambda a, d, p: mean_product(d, 0 * p + 1 / p.shape[1]),
        "You multiplied both copies of d by p. It belongs in the product once.": lambda a, d, p: mean_product(d, p**2),
        "You added the examples up. Divide by N.": lambda a, d, p: mean_product(d, p) * len(p),
        "You also divided by C. Divide by N alone.": lambda a, d, p: mean_product(d, p) / p.shape[1],
        "You kept only the last class's term. Add them all up.": lambda a, d, p: mean_product(d[:, -1:], p[:, -1:]),
    },
}


def mean_product(vectors: Tensor, weighting: Tensor) -> Tensor:
    """The mean over N examples of Σ weighting · v vᵀ, for vectors of shape (N, C, length) and a weighting (N, C)."""
    return torch.einsum("nc,nci,ncj->ij", weighting, vectors, vectors) / len(vectors)


def check_factors(answer: Answer) -> None:
    cases = []
    for count, classes, inputs, outputs in ((7, 3, 4, 2), (6, 4, 3, 5)):
        p = torch.randn(count, classes).softmax(1)
        cases.append((torch.randn(count, inputs), torch.randn(count, classes, outputs), p))
    results = [attempt(answer, *(tensor.clone() for tensor in case)) for case in cases]
    for result in results:
        if not isinstance(result, tuple | list) or [isinstance(part, Tensor) for part in result] != [True, True]:
            raise Mistake(f"You return a {type(result).__name__}, but the answer is a pair of tensors, (A, D).")

    right = {
        "A": [mean_product(a[:, None], torch.ones(len(a), 1)) for a, _, _ in cases],
        "D": [mean_product(d, p) for _, d, p in cases],
    }
    for place, (name, expected) in enumerate(right.items()):
        found = [result[place] for result in results]
        for (a, d, _), got, wanted in zip(cases, found, expected, strict=True):
            if got.shape != wanted.shape:
                raise Mistake(
                    f"For a of shape {tuple(a.shape)} and d of shape {tuple(d.shape)}, your {name} has the shape "
                    f"{tuple(got.shape)}, but it must be {tuple(wanted.shape)}."
                )
        if not all_same(found, expected):
            factor = constant_factor(found, expected)
            verdict = "is not right yet" if factor is None else f"is always {as_multiple(factor)} the right one"
            raise Mistake(f"Your {name} {verdict}. {known_mistake(found, cases, FACTOR_MISTAKES[name])}".strip())


def check_kfac_penalty(answer: Answer) -> None:
    def right(change: Tensor, A: Tensor, D: Tensor) -> Tensor:
        return torch.einsum("oi,oq,ij,qj->", change, D, A, change) / 2

    def symmetric(size: int) -> Tensor:
        root = torch.randn(size, size).round(decimals=1)
        return root @ root.T

    mistakes: dict[str, Answer] = {
        "Check the ½.": lambda change, A, D: 2 * right(change, A, D),
        "You took the mean of the entries. Take their sum.": lambda change, A, D: right(change, A, D) / change.numel(),
        "Multiply D Δ A by Δ, entry by entry, before you sum.": lambda change, A, D: (D @ change @ A).sum() / 2,
    }
    cases = []
    for outputs, inputs in ((2, 3), (4, 2), (3, 5)):
        change = torch.randn(outputs, inputs).round(decimals=1).requires_grad_()
        cases.append((change, symmetric(inputs), symmetric(outputs)))
    mark_penalty(answer, cases, right, mistakes)
