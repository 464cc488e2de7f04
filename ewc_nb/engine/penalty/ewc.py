"""`EWC`: the penalty of `core/penalty.py` for anyone's model and training loop, with its state."""

import math
from collections.abc import Iterable, Iterator, Mapping
from functools import reduce
from typing import Any, Literal

import torch
from torch import Tensor, nn

from ewc_nb.core import penalty as core
from ewc_nb.core.penalty import Anchor
from ewc_nb.core.seeds import derive_seed
from ewc_nb.engine.calling import Forward
from ewc_nb.engine.diagonal import fisher_and_count
from ewc_nb.engine.estimators import EstimatorLike, Exact, check_count, check_estimator, normalized, trace
from ewc_nb.engine.inputs import Unpack
from ewc_nb.engine.penalty.guard import Guard
from ewc_nb.engine.penalty.optimizers import before_each_step, has_hook, parameters_in, with_hooks
from ewc_nb.engine.penalty.parameters import (
    SparseGradient,
    by_plain_name,
    follow,
    gradient_of,
    grown,
    old_part,
    padded,
    plain_parameters,
    sparse_parameters,
)
from ewc_nb.engine.penalty.records import SETTINGS, STATE_FORMAT, describe_tasks, read_state, recorded
from ewc_nb.engine.penalty.replicas import replicas_of


def add_anchor(total: Anchor, anchor: Anchor) -> Anchor:
    """The sum of separate penalties, where a parameter may have grown for the later one."""
    return core.separate(grown(total, like=anchor.fisher), anchor)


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
    """Call `consolidate` after each task. While the next tasks train, apply the penalty in one of two ways:

    add `penalty()` to the loss, or `attach` each optimizer. A step that gets both, or neither, leads to an error.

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
        self._guard = Guard(self)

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
        check_steps: bool = True,
    ) -> None:
        """Anchor the weights as they are now, with the Fisher on this task's data (see `fisher_diagonal`).

        distributed: under torch.distributed, every process calls this, and all get the mean of their Fishers.
            Pass False where a process trains a model of its own.
        check_steps: raise if an optimizer has trained the anchored weights without the penalty since the last call.
        """
        if check_steps:
            self._guard.check()
        replicas = replicas_of(self.model, distributed)
        seed = None if self.seed is None else derive_seed(self.seed, "task", len(self.traces))
        fisher, count = fisher_and_count(self.model, data, self.estimator, classes, forward, seed, unpack)
        fisher, count = replicas.mean(by_plain_name(self.model, fisher), count, self.estimator)
        size = trace(fisher)
        if self.normalize:
            fisher = normalized(fisher)

        parameters = plain_parameters(self.model)
        if self.combine == "online":
            earlier = {}
            for name, theta, f, _ in self.terms():
                if name not in fisher:  # it is frozen now, and keeps its earlier Fisher
                    fisher[name] = torch.zeros_like(theta, dtype=f.dtype)
                earlier[name] = padded(name, f, like=fisher[name])
            self.total = core.online(earlier, core.anchor_at(parameters, fisher), self.gamma)
            self._anchors = (self.total,)
        else:
            latest = core.anchor_at(parameters, fisher)
            self.total = add_anchor(self.total, latest)
            self._anchors = (*self.anchors, latest)
        self._guard.start(self.total, missed={})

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
        lam = check_lambda(self.lam)
        sparse = sparse_parameters(self.model)
        weights = {}
        for name, theta, f, _ in self.terms():
            if theta in sparse:
                theta = SparseGradient.apply(theta)
            weights[name] = old_part(name, theta, f).to(f.dtype)
        if not weights:
            return torch.zeros((), device=device)
        return self._guard.watched(core.penalty(weights, self.total, lam)).to(device)

    def attach(self, optimizer: torch.optim.Optimizer) -> None:
        """From now on, each step of this optimizer first adds the penalty's gradient for its own parameters.

        It replaces `penalty()` in the loss, and is right with any loss scale and any accumulation.
        Call it for each new optimizer, and again after a resume: a saved or copied optimizer has lost it.
        """
        optimizer = with_hooks(optimizer)
        holds_another = has_hook(optimizer, self.model) and optimizer not in self._guard.attached
        if holds_another and not self._guard.resumed:  # a resumed object takes the place of the one that was saved
            raise ValueError(
                "This optimizer is attached to another EWC object of this model, and can hold only one. To protect "
                "several tasks, keep one object and consolidate each task. To start afresh, make a new optimizer. "
                "To apply both objects, add this one's penalty() to the loss."
            )
        before_each_step(optimizer, self.model, self._add_gradient, self.penalty)
        self._guard.attached.add(optimizer)

    @torch.no_grad()
    def _add_gradient(self, optimizer: torch.optim.Optimizer, loss_scale: float) -> None:
        """Add λ F (θ − θ*) to the `.grad` of each of the optimizer's parameters."""
        lam = loss_scale * check_lambda(self.lam)
        sparse = sparse_parameters(self.model)
        stepped = parameters_in(optimizer)
        for name, theta, f, theta_star in self.terms():
            if theta.requires_grad and theta in stepped and self._guard.lacks_penalty(name, theta, optimizer):
                with gradient_of(theta, theta in sparse) as grad:
                    core.add_gradient(old_part(name, grad, f), old_part(name, theta, f).to(f.dtype), f, theta_star, lam)
                self._guard.stamp(name, theta)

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
            "missed_steps": dict(self._guard.missed),
        }

    @torch.inference_mode(False)
    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Take over the saved settings and anchors, as an optimizer does. On an error nothing changes."""
        state = read_state(state, self.model, self.estimator)
        loaded = EWC(self.model, estimator=state["estimator"], **{key: state[key] for key in SETTINGS})
        loaded._anchors = tuple(Anchor(anchor["fisher"], anchor["theta"]) for anchor in state["anchors"])
        if loaded.anchors:
            loaded.total = reduce(add_anchor, loaded.anchors)
        for name, theta, f, _ in loaded.terms():
            old_part(name, theta, f)  # raises if the parameter has shrunk
        loaded.traces = list(state["traces"])
        loaded.counts = list(state["counts"])
        loaded.recipes = list(state["recipes"])
        loaded._guard = self._guard  # which knows the optimizers that are attached
        vars(self).update(vars(loaded))
        self._guard.start(self.total, state.get("missed_steps", {}))
        self._guard.resumed = True

    def __getstate__(self) -> dict[str, Any]:
        """A pickled or copied object gets a guard of its own, since hooks are not copied."""
        return vars(self) | {"_guard": dict(self._guard.missed)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._guard = Guard(self)
        self._guard.start(self.total, missed=state["_guard"])
