"""Elastic Weight Consolidation: the penalty λ/2 · Σ F (θ − θ*)², and the anchors θ* that it pulls toward."""

import math
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import reduce
from typing import Any, Literal

import torch
from torch import Tensor, nn

from ewc_nb.engine.classifier import Forward
from ewc_nb.engine.diagonal import fisher_and_count
from ewc_nb.engine.estimators import EstimatorLike, Exact, Fisher, check_count, check_estimator, normalized, trace
from ewc_nb.engine.inputs import Unpack
from ewc_nb.engine.isolation import derive_seed
from ewc_nb.engine.penalty.optimizers import before_each_step
from ewc_nb.engine.penalty.parameters import (
    SparseGradient,
    by_plain_name,
    follow,
    gradient_of,
    old_part,
    padded,
    plain_parameters,
    sparse_parameters,
)
from ewc_nb.engine.penalty.records import SETTINGS, STATE_FORMAT, describe_tasks, read_state, recorded
from ewc_nb.engine.penalty.replicas import replicas_of


@dataclass(frozen=True)
class Anchor:
    """The quadratic Σ F (θ − θ*)² + constant. F and θ* map each parameter's name to a tensor of its shape."""

    fisher: Fisher
    theta: dict[str, Tensor]
    constant: float = 0.0  # zero for a single task


def merged(first: Anchor, second: Anchor) -> Anchor:
    """The sum of two anchors' quadratics, as one quadratic. For each weight, completing the square gives

    F₁ (θ − θ₁)² + F₂ (θ − θ₂)² = (F₁ + F₂) (θ − θ*)² + F₁ s (θ₂ − θ₁)²,

    where s = F₂ / (F₁ + F₂) is the second anchor's share, and θ* = θ₁ + s (θ₂ − θ₁).
    """
    fisher = first.fisher | second.fisher  # a parameter that only one of them holds stays as it is
    theta = first.theta | second.theta
    constant = first.constant + second.constant
    for name, f_2 in second.fisher.items():
        if name in first.fisher:
            f_1 = padded(name, first.fisher[name], like=f_2)
            theta_1 = padded(name, first.theta[name], like=f_2)
            theta_2 = second.theta[name].to(f_2.dtype)
            fisher[name] = f_1 + f_2
            share = torch.where(fisher[name] > 0, f_2 / fisher[name], 1.0)
            theta[name] = torch.lerp(theta_1, theta_2, share)
            constant += (f_1 * share * (theta_2 - theta_1).square()).sum().item()
    return Anchor(fisher, theta, constant)


def check_lambda(lam: Any) -> float:
    """λ as a float, or a ValueError if it is negative or no finite number."""
    try:
        value = float(lam)
    except (TypeError, ValueError):
        value = math.nan
    if not 0 <= value < math.inf:
        raise ValueError(f"λ must be a finite number, 0 or more, such as 1e3. Got {lam}.")
    return value


class EWC:
    """Call `consolidate` after each task. While the next tasks train, use one of three ways to apply the penalty:

    add `penalty()` to the loss, call `add_to_gradients()` before each optimizer step, or `attach` the optimizer once.

    model: the classifier whose weights are to be held.
    lam: λ. It has no default, since a good value depends on the estimator by orders of magnitude.
    estimator: how F is computed (see `fisher_diagonal`).
    combine: "online" keeps F ← γF + F_new and the latest anchor. "separate" keeps a penalty for each task.
    gamma: γ, from 0 to 1.
    normalize: scale each task's Fisher to sum to 1.
    seed: makes the estimator's draws repeatable. Each task gets different ones.
    """

    def __init__(
        self,
        model: nn.Module,
        lam: float,
        *,
        estimator: EstimatorLike = Exact(),  # noqa: B008 (frozen)
        combine: Literal["online", "separate"] = "online",
        gamma: float = 1.0,
        normalize: bool = False,
        seed: int | None = None,
    ) -> None:
        check_estimator(estimator)
        if combine not in ("online", "separate"):
            raise ValueError(f"combine must be 'online' or 'separate', not {combine!r}.")
        if not 0 <= gamma <= 1:
            raise ValueError(f"gamma must lie between 0 and 1, not {gamma}.")
        if combine == "separate" and gamma != 1:
            raise ValueError("gamma decays the online Fisher. With combine='separate', leave it at 1.")
        self.model = model
        self.lam = check_lambda(lam)
        self.estimator = estimator
        self.combine = combine
        self.gamma = float(gamma)
        self.normalize = bool(normalize)
        self.seed = None if seed is None else check_count("seed", seed, least=0)
        self._anchors: tuple[Anchor, ...] = ()
        self.total = Anchor({}, {})  # their sum, so that a step takes the same time after any number of tasks
        self.traces: list[float] = []  # each task's, before normalising
        self.counts: list[int | None] = []  # the examples that each task's Fisher used
        self.recipes: list[dict[str, Any]] = []  # how each was computed, since the settings may change between tasks

    @property
    def anchors(self) -> tuple[Anchor, ...]:
        """The latest anchor for "online", and each task's for "separate". They are only to be read."""
        return self._anchors

    @torch.inference_mode(False)  # or the anchors could not take part in a backward pass
    def consolidate(
        self,
        data: Any,
        *,
        classes: Iterable[int] | Tensor | None = None,
        forward: Forward | None = None,
        unpack: Unpack | None = None,
        distributed: bool = True,
    ) -> None:
        """Anchor the weights as they are now, with the Fisher on this task's data (see `fisher_diagonal`).

        distributed: under torch.distributed, every process calls this, and all get the mean of their Fishers.
            Pass False where a process trains a model of its own.
        """
        replicas = replicas_of(self.model, distributed)
        seed = None if self.seed is None else derive_seed(self.seed, "task", len(self.traces))
        fisher, count = fisher_and_count(self.model, data, self.estimator, classes, forward, seed, unpack)
        fisher, count = replicas.mean(by_plain_name(self.model, fisher), count, self.estimator)
        size = trace(fisher)
        if self.normalize:
            fisher = normalized(fisher)

        if self.combine == "online":
            for name, theta, old_f, _ in self.terms():
                new_f = fisher.get(name, torch.zeros_like(theta, dtype=old_f.dtype))  # zeros if it is frozen now
                fisher[name] = self.gamma * padded(name, old_f, like=new_f) + new_f
        parameters = plain_parameters(self.model)
        anchor = Anchor(fisher, {name: parameters[name].detach().clone() for name in fisher})
        if self.combine == "online":
            self.total = anchor
            self._anchors = (anchor,)
        else:
            self.total = merged(self.total, anchor)
            self._anchors = (*self.anchors, anchor)

        self.traces = [*self.traces, size]
        self.counts = [*self.counts, count]
        self.recipes = [*self.recipes, self.recipe(replicas.count)]

    def terms(self) -> Iterator[tuple[str, Tensor, Tensor, Tensor]]:
        """For each anchored parameter: its name, θ, F and θ*, all on one device. θ is larger if it has grown."""
        parameters = plain_parameters(self.model)
        for name, f in self.total.fisher.items():
            if name in parameters:
                follow(parameters[name], name, self.total.fisher, self.total.theta)
                yield name, parameters[name], self.total.fisher[name], self.total.theta[name]
            elif f.any():  # a parameter whose Fisher is zero, such as a spare head, may be deleted
                raise ValueError(f"The anchored parameter {name} is not in the model.")

    def penalty(self) -> Tensor:
        """λ/2 · Σ F (θ − θ*)², summed over the anchors: a scalar. Zero before the first task is consolidated."""
        device = next(self.model.parameters()).device
        sparse = sparse_parameters(self.model)
        total = torch.zeros((), device=device)
        for name, theta, f, theta_star in self.terms():
            if theta in sparse:
                theta = SparseGradient.apply(theta)
            distance = old_part(name, theta, f).to(f.dtype) - theta_star
            total = total + (f * distance.square()).sum().to(device)
        return check_lambda(self.lam) / 2 * (total + self.total.constant)

    @torch.no_grad()
    def add_to_gradients(self, *, scale: float = 1.0, only: Collection[Tensor] | None = None) -> None:
        """Add the penalty's gradient, λ F (θ − θ*), to each `.grad`. It is quicker than `penalty()`, and replaces it.

        Call it once before each optimizer step: after the last backward pass, and after a GradScaler's `unscale_`.

        scale: what the gradients have been multiplied by, if they are not unscaled yet.
        only: the parameters to add to, if not all.
        """
        lam = scale * check_lambda(self.lam)
        sparse = sparse_parameters(self.model)
        wanted = set(self.model.parameters() if only is None else only)
        for name, theta, f, theta_star in self.terms():
            if theta.requires_grad and theta in wanted:
                distance = old_part(name, theta, f).to(f.dtype) - theta_star
                with gradient_of(theta, theta in sparse) as grad:
                    old_part(name, grad, f).addcmul_(f, distance, value=lam)

    def attach(self, optimizer: torch.optim.Optimizer) -> None:
        """From now on, each step of this optimizer first adds the penalty's gradient for its own parameters.

        It replaces `penalty()` and `add_to_gradients()`, and is right with any loss scale and any accumulation.
        """
        before_each_step(optimizer, self.model, self.add_to_gradients, self.penalty)

    def recipe(self, processes: int = 1) -> dict[str, Any]:
        """How the next task's Fisher will be computed, as plain values."""
        return {
            "estimator": recorded(self.estimator),
            "normalize": self.normalize,
            "gamma": self.gamma,
            "processes": processes,
        }

    def describe(self) -> str:
        """One sentence for a methods section."""
        return describe_tasks(self.lam, self.combine, self.recipes or [self.recipe()], self.counts or [None])

    def __str__(self) -> str:
        return self.describe()

    def state_dict(self) -> dict[str, Any]:
        """Settings and anchors as plain values and tensors, which torch.load accepts with weights_only=True."""
        return {
            "format": STATE_FORMAT,
            **{key: getattr(self, key) for key in SETTINGS},
            "lam": float(self.lam),
            "estimator": recorded(self.estimator),
            "anchors": [{"fisher": dict(a.fisher), "theta": dict(a.theta)} for a in self.anchors],
            "traces": list(self.traces),
            "counts": list(self.counts),
            "recipes": list(self.recipes),
        }

    @torch.inference_mode(False)
    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Take over the saved settings and anchors, as an optimizer does. On an error nothing changes."""
        state = read_state(state, self.model, self.estimator)
        loaded = EWC(self.model, estimator=state["estimator"], **{key: state[key] for key in SETTINGS})
        loaded._anchors = tuple(Anchor(anchor["fisher"], anchor["theta"]) for anchor in state["anchors"])
        if loaded.anchors:
            loaded.total = reduce(merged, loaded.anchors)
        for name, theta, f, _ in loaded.terms():
            old_part(name, theta, f)  # raises if the parameter has shrunk
        loaded.traces = list(state["traces"])
        loaded.counts = list(state["counts"])
        loaded.recipes = list(state["recipes"])
        vars(self).update(vars(loaded))
