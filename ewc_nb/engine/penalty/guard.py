"""The rule: when an optimizer steps an anchored parameter, its gradient holds the penalty's, exactly once.

The penalty gets there by a backward pass through `penalty()`, or by `attach`. Both at once are an error in that step.
A step with neither is only counted, because the EWC object may have been put aside, or the weights may be restored.
The next `consolidate` shows that it is still in use, and raises.
"""

import itertools
import weakref
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle, unserializable_hook

from ewc_nb.core.penalty import Anchor
from ewc_nb.engine.penalty.optimizers import around_every_step, parameters_in
from ewc_nb.engine.penalty.parameters import fits_into, old_part, plain_parameters

GUARDS: weakref.WeakValueDictionary[int, "Guard"] = weakref.WeakValueDictionary()


class Guarded(Protocol):
    """What a guard reads of its `EWC`."""

    model: nn.Module
    lam: float
    total: Anchor

    @property
    def anchors(self) -> tuple[Anchor, ...]: ...


@dataclass(frozen=True)
class Stamp:
    """Tells a gradient that holds the penalty's from any later one."""

    grad: weakref.ref[Tensor]
    version: int
    used_by: int | None  # the id of the optimizer that last finished a step with it


def version_of(grad: Tensor) -> int:
    """torch counts the changes to a tensor, except to one that was made in inference mode."""
    return 0 if grad.is_inference() else grad._version


def has_gradient(theta: Tensor) -> bool:
    return theta.grad is not None and bool(theta.grad.any())


class Guard:
    """Follows the penalty of one `EWC` into the gradients. All its tables go by a parameter's plain name."""

    def __init__(self, ewc: Guarded) -> None:
        self.ewc = weakref.ref(ewc)
        self.missed: Counter[str] = Counter()  # the steps without the penalty. Only this belongs in a checkpoint.
        self.due: set[str] = set()  # stepped since the last backward pass through the penalty
        self.stamps: dict[str, Stamp] = {}
        self.from_loss: dict[str, RemovableHandle] = {}  # where backward() has left the penalty's gradient
        self.attached: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self.resumed = False  # whether its EWC has loaded a state
        self.unrelated: weakref.WeakKeyDictionary[Optimizer, int] = weakref.WeakKeyDictionary()
        self.stepping: int | None = None  # an optimizer's id
        self.witness = torch.zeros((), device="cpu")

    def start(self, total: Anchor, missed: dict[str, int]) -> None:
        """Begin with new anchors."""
        self.missed = Counter(missed)
        self.due = set()
        self.stamps = {}
        for name in list(self.from_loss):
            self.from_loss.pop(name).remove()
        if total.fisher:
            self.place_witness(next(iter(total.fisher.values())).device)
            GUARDS[id(self)] = self
            around_every_step(before_any_step, after_any_step)

    def anchored(self) -> Iterator[tuple[str, Tensor]]:
        """The parameters on which the penalty has to act. It raises nothing, since it runs inside others' steps."""
        ewc = self.ewc()
        if ewc is not None and ewc.lam != 0:
            for name, theta in plain_parameters(ewc.model).items():
                if name in ewc.total.fisher and theta.requires_grad:
                    yield name, theta

    # The way through the loss

    @torch.inference_mode(False)
    def place_witness(self, device: torch.device) -> None:
        """A zero that is added to the penalty. It gets a gradient from backward(), also through compiled code."""
        self.witness = torch.zeros((), device=device, requires_grad=True)
        self.witness.register_hook(self.on_backward)

    def watched(self, penalty: Tensor) -> Tensor:
        """The same value, which now reports its backward passes. Merely reading it reports nothing."""
        if not penalty.requires_grad:
            return penalty
        if self.witness.device != penalty.device:
            self.place_witness(penalty.device)
        if not torch.compiler.is_compiling():
            penalty.register_hook(lambda _: self.due.clear())  # autograd.grad passes the witness by
        return penalty + self.witness

    def on_backward(self, factor: Tensor) -> None:
        self.due.clear()
        if self.attached and factor != 0:  # compiled code sends a zero back through a value that was only logged
            for name, theta in self.anchored():
                self.follow_until_zeroed(name, theta)

    def follow_until_zeroed(self, name: str, theta: Tensor) -> None:
        """The backward pass that is running leaves the penalty's gradient in `.grad`. A later one may find it gone."""
        earlier_passes = itertools.count()

        @unserializable_hook
        def on_gradient(_: Tensor) -> None:
            if next(earlier_passes) and not has_gradient(theta):
                self.from_loss.pop(name).remove()

        if name in self.from_loss:
            self.from_loss[name].remove()
        self.from_loss[name] = theta.register_hook(on_gradient)

    # The way through `attach`

    def stamp(self, name: str, theta: Tensor, used_by: int | None = None) -> None:
        """Note that this parameter's gradient, as it is now, holds the penalty's."""
        assert theta.grad is not None
        self.stamps[name] = Stamp(weakref.ref(theta.grad), version_of(theta.grad), used_by)
        self.due.discard(name)

    def is_stamped(self, name: str, theta: Tensor) -> bool:
        stamp = self.stamps.get(name)
        if stamp is None or theta.grad is None:
            return False
        return stamp.grad() is theta.grad and stamp.version == version_of(theta.grad)

    def lacks_penalty(self, name: str, theta: Tensor, optimizer: Optimizer) -> bool:
        """Whether `attach` has to add it. A step that raised, or another optimizer, may have done so already."""
        if name in self.from_loss and has_gradient(theta):
            raise RuntimeError(
                "The EWC penalty would count twice in this step: it is in the loss, and the optimizer is attached. "
                "Use either loss + ewc.penalty() or ewc.attach(optimizer), not both."
            )
        return not self.is_stamped(name, theta) or self.stamps[name].used_by == id(optimizer)

    # Every optimizer's steps

    def before_step(self, optimizer: Optimizer) -> None:
        ewc = self.ewc()
        groups = len(optimizer.param_groups)
        if ewc is None or self.unrelated.get(optimizer) == groups:
            return
        if parameters_in(optimizer).isdisjoint(plain_parameters(ewc.model).values()):
            self.unrelated[optimizer] = groups  # so that other models' steps do not pay for this one
        else:
            self.forget_harmless_steps()
            self.stepping = id(optimizer)

    def after_step(self, optimizer: Optimizer) -> None:
        if self.stepping != id(optimizer):  # of steps inside steps, as in Lookahead, only the innermost counts
            return
        self.stepping = None
        stepped = parameters_in(optimizer)
        for name, theta in self.anchored():
            if theta in stepped and theta.grad is not None:
                if name not in self.due or self.is_stamped(name, theta):
                    self.stamp(name, theta, used_by=id(optimizer))
                elif name in self.missed or has_gradient(theta):
                    self.missed[name] += 1
                self.due.add(name)

    @torch.no_grad()
    def forget_harmless_steps(self) -> None:
        """Missed steps did no harm if their weights have been restored since, or if they moved only where F is zero."""
        ewc = self.ewc()
        if ewc is None or not self.missed:
            return
        latest = {name: theta_star for anchor in ewc.anchors for name, theta_star in anchor.theta.items()}
        for name, theta in plain_parameters(ewc.model).items():
            if name in self.missed and name in latest and fits_into(latest[name], theta):
                moved = old_part(name, theta, latest[name]) != latest[name].to(theta)
                if (moved & (ewc.total.fisher[name].to(theta.device) > 0)).any():
                    return
        self.missed.clear()

    def check(self) -> None:
        """Raise if the weights were trained without the penalty since the last `consolidate`."""
        self.forget_harmless_steps()
        if self.missed:
            ((name, steps),) = self.missed.most_common(1)
            raise RuntimeError(
                f"The EWC penalty was missing from {steps:,} of the optimizer's steps on {name} since the last "
                "consolidate, so the earlier tasks were not protected. Add ewc.penalty() to the loss of every step, "
                "or call ewc.attach(optimizer) for every optimizer: also for a new one, and again after a resume or "
                "a copy. If you meant to leave the penalty out, or apply it yourself, pass check_steps=False."
            )


def guards() -> list[Guard]:
    """Taken from a copy of the table, since other threads add to it."""
    return [guard for ref in GUARDS.valuerefs() if (guard := ref()) is not None]


def before_any_step(optimizer: Optimizer, *_: Any) -> None:
    for guard in guards():
        guard.before_step(optimizer)


def after_any_step(optimizer: Optimizer, *_: Any) -> None:
    for guard in guards():
        guard.after_step(optimizer)
