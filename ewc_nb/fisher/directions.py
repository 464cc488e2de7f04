"""What sets the estimators apart: the vectors that are sent back through the network.

With J the Jacobian of the logits, g(x, y) = Jᵀ(onehot(y) − p). So every per-example estimator is a mean of
Σ_k (s_k Jᵀ u_k)², for its own directions u_k and sizes s_k. Each u has entries between −1 and 1, and s carries
the scale, so that the tiny gradients of a confident model neither round to zero nor underflow on the way.
"""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

Direction = tuple[Tensor, Tensor]  # u: examples × classes; s: examples


def against(p: Tensor, chosen: Tensor, others: Tensor) -> Direction:
    """From the other classes, in proportion to p, toward the chosen one; and the others' total probability."""
    p_others = p * others
    total = p_others.sum(1)  # for all the others this is 1 − p(chosen), without the cancellation
    return chosen.to(p.dtype) - p_others / total.where(total > 0, 1.0)[:, None], total


def one_label(p: Tensor, y: Tensor) -> Direction:
    """s · u = onehot(y) − p."""
    chosen = torch.arange(p.shape[1], device=p.device) == y[:, None]
    return against(p, chosen, ~chosen)


def all_labels(p: Tensor) -> Iterator[Direction]:
    """C − 1 directions with Σ s² u uᵀ = diag(p) − p pᵀ: its Cholesky factor, each class against the later ones."""
    columns = torch.arange(p.shape[1], device=p.device)
    for k in range(p.shape[1] - 1):
        u, later = against(p, columns == k, columns > k)
        both = p[:, k] + later
        yield u, (p[:, k] * (later / both.where(both > 0, 1.0))).sqrt()


def rescaled(directions: Sequence[Direction]) -> tuple[list[Tensor], Tensor]:
    """Each s · u, divided by the largest s, and that s."""
    sizes = torch.stack([s for _, s in directions])
    largest = sizes.max().clamp(min=torch.finfo(sizes.dtype).tiny)
    return [u * (s / largest)[:, None] for u, s in directions], largest


def draw_labels(p: Tensor, generator: torch.Generator | None) -> Tensor:
    """One class a row. Drawn on the CPU, one number an example, so neither device nor chunk size matters."""
    u = torch.rand(len(p), 1, dtype=torch.float64, generator=generator)
    cumulative = p.cpu().double().cumsum(1)
    return (cumulative[:, :-1] <= u * cumulative[:, -1:]).sum(1).to(p.device)
