"""One function that can compute the Fisher in any of the ways that public code does, and its settings for ten."""

from functools import partial

import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader


def recipe(model, loader, labels="true", b=1, reduction="mean", train=False, first=None, cap=None, **odd):
    """b=None keeps the loader's batches. Like real code, it uses the global generator and leaves .grad set."""
    if not train:
        model.eval()
    if b is not None:
        loader = DataLoader(loader.dataset, b, shuffle=odd.get("shuffle", False))
    total, terms = [torch.zeros_like(p) for p in model.parameters()], 0
    for x, y in loader:
        if terms == first:
            break
        terms, logits = terms + 1, model(x)
        p = logits.detach().softmax(1)
        choices = {
            "all": lambda p=p, y=y: [(p[0, c], torch.full_like(y, c)) for c in range(p.shape[1])],
            "sampled": lambda p=p: [(1, torch.multinomial(p, 1)[:, 0])],
            "true": lambda y=y: [(1, y)],
            "argmax": lambda p=p: [(1, p.argmax(1))],
            "true-weighted": lambda p=p, y=y: [(p[0, y[0]], y)],
            "argmin": lambda p=p: [(1, p.argmin(1))],
            "uniform": lambda p=p, y=y: [(1, torch.randint_like(y, p.shape[1]))],
            "unweighted": lambda p=p, y=y: [(1, torch.full_like(y, c)) for c in range(p.shape[1])],
        }
        for weight, target in choices[labels]():
            model.zero_grad()
            F.cross_entropy(logits, target, reduction=reduction).backward(retain_graph=True)
            for f, theta in zip(total, model.parameters(), strict=True):
                f += weight * theta.grad.abs() ** odd.get("power", 2) * (len(x) if odd.get("times_b") else 1)
    total = [f * odd.get("factor", 1) / (terms - odd.get("less", 0)) for f in total]
    return [f.clamp(max=cap) if cap else f for f in total]


def square_once(model, loader):
    model.zero_grad()
    for x, y in loader:
        F.cross_entropy(model(x), y).backward()
    return {name: p.grad.square() for name, p in model.named_parameters()}


def like(**settings):
    return partial(recipe, **settings)


# Each with the labels, squares and eval mode that an audit must find.
IN_THE_WILD = {
    "Avalanche": (like(b=None), "true", "batch", True),
    "PyCIL": (like(b=128, train=True, cap=1e-4, shuffle=True), "true", "batch", False),
    "Mammoth": (like(labels="true-weighted", train=True), "true-weighted", "example", False),
    "FACIL": (like(labels="argmax", b=64, train=True), "argmax", "batch", False),
    "moskomule": (like(labels="argmax", first=200, shuffle=True), "argmax", "example", True),
    "kuc2477": (like(first=1024, train=True), "true", "example", False),
    "ariseff": (like(labels="sampled", first=200, shuffle=True), "sampled", "example", True),
    "ContinualAI": (square_once, "true", "dataset", False),
    "GT-RIPL": (like(labels="argmax", b=None, times_b=True), "argmax", "batch", True),
    "van de Ven": (like(labels="all", less=1), "all", "example", True),
}
