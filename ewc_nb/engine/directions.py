"""What sets the estimators apart: the vectors that are sent back through the network.

With J the Jacobian of the logits, g(x, y) = Jᵀ(onehot(y) − p). So every per-example estimator is a mean of
Σ_k (s_k Jᵀ u_k)², for its own directions u_k and sizes s_k. Each u has entries between −1 and 1, and s carries
the scale, so that the tiny gradients of a confident model neither round to zero nor underflow on the way.
"""

import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

Direction = tuple[Tensor, Tensor]  # u: examples × classes; s: examples. A stack of runs is one more axis in front.


def toward_class(p: Tensor, chosen: Tensor, others: Tensor) -> Direction:
    """u = chosen − p(others) / s, with s the others' total probability. `chosen` and `others` are masks of classes."""
    p_others = p * others
    total = p_others.sum(-1)  # for all the others this is 1 − p(chosen), without the cancellation
    return chosen.to(p.dtype) - p_others / total.where(total > 0, 1.0)[..., None], total


def one_label(p: Tensor, y: Tensor) -> Direction:
    """s · u = onehot(y) − p."""
    chosen = torch.arange(p.shape[-1], device=p.device) == y[..., None]
    return toward_class(p, chosen, ~chosen)


def all_labels(p: Tensor) -> Iterator[Direction]:
    """C − 1 directions with Σ s² u uᵀ = diag(p) − p pᵀ: its Cholesky factor, each class against the later ones."""
    columns = torch.arange(p.shape[-1], device=p.device)
    for k in range(p.shape[-1] - 1):
        u, later = toward_class(p, columns == k, columns > k)
        both = p[..., k] + later
        yield u, (p[..., k] * (later / both.where(both > 0, 1.0))).sqrt()


def signed_labels(p: Tensor, signs: Tensor) -> Direction:
    """s · u = Σ_y √p(y) · sign(y) · (onehot(y) − p): every class at once."""
    v = p.sqrt().mul_(signs)
    v.addcmul_(p, v.sum(-1, keepdim=True), value=-1)
    top = p.argmax(-1, keepdim=True)  # its entry has cancelled where p is close to 1, but all of them sum to zero
    v.scatter_(-1, top, 0).scatter_(-1, top, -v.sum(-1, keepdim=True))
    size = torch.linalg.vector_norm(v, 1, -1)
    return v.div_(size.where(size > 0, 1.0)[..., None]), size


def rescaled(directions: Sequence[Direction]) -> tuple[list[Tensor], Tensor]:
    """Each s · u divided by the largest s, and that s. In a stack, each run has its own."""
    sizes = torch.stack([s for _, s in directions])
    largest = sizes.amax((0, -1)).clamp(min=torch.finfo(sizes.dtype).tiny)
    return [u * (s / largest[..., None])[..., None] for u, s in directions], largest


def draw_labels(p: Tensor, generator: torch.Generator | None) -> Tensor:
    """One class an example. Drawn on the CPU, one number an example, so neither device nor chunk size matters."""
    u = torch.rand(p.shape[-2], 1, dtype=torch.float64, generator=generator, device="cpu")
    cumulative = p.cpu().double().cumsum(-1)
    return (cumulative[..., :-1] <= u * cumulative[..., -1:]).sum(-1).to(p.device)


def draw_signs(p: Tensor, generator: torch.Generator | None) -> Tensor:
    """±1 for each example and class. Drawn on the CPU as above, but 32 to a number: a vocabulary needs many."""
    examples, classes = p.shape[-2:]
    words = torch.randint(-(2**31), 2**31, (examples, math.ceil(classes / 32)), generator=generator, device="cpu")
    octets = words.int().to(p.device).view(torch.uint8)
    bits = (octets[..., None] >> torch.arange(8, dtype=torch.uint8, device=p.device)) & 1
    return bits.flatten(1)[:, :classes].to(p.dtype).mul_(2).sub_(1)
