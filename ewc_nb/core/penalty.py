"""The penalty of Elastic Weight Consolidation, λ/2 · Σ F (θ − θ*)², and the anchors that it pulls toward.

    θ    the weights as they are now
    θ*   the weights as they were after an earlier task
    F    the diagonal of that task's Fisher: how much each weight mattered
    λ    the strength of the penalty

θ, θ* and F are dicts from a parameter's name to a tensor of that parameter's shape, and the sum runs over every weight.
The class `EWC` computes its penalty with these functions.
"""

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Anchor:
    """What is kept of earlier tasks. It stands for the quadratic Σ F (θ − θ*)² + constant."""

    fisher: dict[str, Tensor]  # F
    theta: dict[str, Tensor]  # θ*
    constant: float = 0.0  # zero, except in a sum of anchors


def anchor_at(theta: dict[str, Tensor], fisher: dict[str, Tensor]) -> Anchor:
    """Anchor the weights as they are now. θ* must be a copy, or it would move with θ and the penalty would stay 0."""
    theta_star = {name: theta[name].detach().clone() for name in fisher}
    return Anchor(fisher, theta_star)


def penalty(theta: dict[str, Tensor], anchor: Anchor, lam: float) -> Tensor:
    """λ/2 · Σ F (θ − θ*)² for the parameters in `theta`: one number, to add to the new task's loss."""
    terms = []
    for name in theta:
        distance = theta[name] - anchor.theta[name]
        terms.append((anchor.fisher[name] * distance.square()).sum())
    device = terms[0].device  # a large model may be split over several devices
    total = torch.stack([term.to(device) for term in terms]).sum()
    return lam / 2 * (total + anchor.constant)


def add_gradient(grad: Tensor, theta: Tensor, f: Tensor, theta_star: Tensor, lam: float) -> None:
    """Add the penalty's gradient for one parameter, λ F (θ − θ*), to `grad`. This needs no backward pass."""
    grad.addcmul_(f, theta - theta_star, value=lam)  # grad += lam * f * (theta - theta_star)


# Two ways to go on when a further task has been learned


def online(earlier_fisher: dict[str, Tensor], latest: Anchor, gamma: float) -> Anchor:
    """Online EWC keeps only the latest θ*, and adds up the Fishers: F ← γ F + F_new."""
    fisher = dict(latest.fisher)
    for name, f in earlier_fisher.items():
        fisher[name] = gamma * f + latest.fisher[name]
    return Anchor(fisher, latest.theta)


def separate(earlier: Anchor, latest: Anchor) -> Anchor:
    """The original EWC keeps a penalty for each task. Their sum is again one quadratic, so one anchor holds them all.

    For each weight, completing the square gives

        F₁ (θ − θ₁)² + F₂ (θ − θ₂)² = (F₁ + F₂) (θ − θ*)² + F₁ s (θ₂ − θ₁)²,

    where s = F₂ / (F₁ + F₂) is the latest task's share, and θ* = θ₁ + s (θ₂ − θ₁).
    """
    fisher = earlier.fisher | latest.fisher  # a parameter that only one of them holds stays as it is
    theta_star = earlier.theta | latest.theta
    constant = earlier.constant + latest.constant
    for name, f_2 in latest.fisher.items():
        if name in earlier.fisher:
            f_1 = earlier.fisher[name]
            theta_1 = earlier.theta[name].to(f_2.dtype)  # half-precision weights have a float32 Fisher
            theta_2 = latest.theta[name].to(f_2.dtype)
            fisher[name] = f_1 + f_2
            share = torch.where(fisher[name] > 0, f_2 / fisher[name], 1.0)
            theta_star[name] = torch.lerp(theta_1, theta_2, share)
            constant += (f_1 * share * (theta_2 - theta_1).square()).sum().item()
    return Anchor(fisher, theta_star, constant)
