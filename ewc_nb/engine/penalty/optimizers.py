"""Hook into optimizers' steps: to add the penalty's gradient, and to see every step that is taken.

Inside the step is the one place where the loss scale is always known. A GradScaler unscales the gradients before it
calls `step`. A fused optimizer may get them still scaled, and then the scaler has set its attribute `grad_scale`.
"""

import functools
import traceback
from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

# For each optimizer, the handle of our hook, by the model's id.
HANDLES: WeakKeyDictionary[Optimizer, dict[int, Any]] = WeakKeyDictionary()


def parameters_in(optimizer: Optimizer) -> set[Tensor]:
    return {parameter for group in optimizer.param_groups for parameter in group["params"]}


def with_hooks(optimizer: Any) -> Optimizer:
    """The optimizer, or else the one that it wraps, whose step runs hooks. Accelerate's and Lightning's do not."""
    step = getattr(type(optimizer), "step", None)
    if isinstance(optimizer, Optimizer) and getattr(step, "hooked", False):  # as Optimizer.__init__ marks it
        return optimizer
    wrapped = {value for value in getattr(optimizer, "__dict__", {}).values() if isinstance(value, Optimizer)}
    if len(wrapped) != 1:
        raise TypeError(
            f"attach takes a torch.optim.Optimizer or a wrapper around one, not a {type(optimizer).__name__}. "
            "If that holds several optimizers, attach each of them."
        )
    return with_hooks(wrapped.pop())


def is_inside_step(optimizer: Optimizer) -> bool:
    """torch runs the hooks again when a subclass calls super().step(). A flag would outlive a step that raises."""
    frames = (frame for frame, _ in traceback.walk_stack(None))
    return any(frame.f_code.co_name == "step" and frame.f_locals.get("self") is optimizer for frame in frames)


def has_hook(optimizer: Optimizer, model: nn.Module) -> bool:
    """Whether `before_each_step` has been called for these two."""
    return id(model) in HANDLES.get(optimizer, {})


def before_each_step(
    optimizer: Optimizer,
    model: nn.Module,
    add_gradient: Callable[[Optimizer, float], None],
    penalty: Callable[[], Tensor],
) -> None:
    """Call add_gradient(optimizer, loss scale) once a step's gradients are there. It replaces the model's last hook."""
    if parameters_in(optimizer).isdisjoint(model.parameters()):
        raise ValueError(
            "This optimizer holds none of the model's parameters. If it works on copies of them, "
            "add ewc.penalty() to the loss in place of ewc.attach(optimizer)."
        )

    @torch.compiler.disable
    def add(optimizer: Optimizer) -> None:
        scale = getattr(optimizer, "grad_scale", None)
        add_gradient(optimizer, 1.0 if scale is None else float(scale))

    @torch.compiler.disable
    def before(optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if is_inside_step(optimizer):
            return None
        closure = args[1] if len(args) > 1 else kwargs.get("closure")  # args[0] is the optimizer

        def with_penalty() -> Any:
            loss = closure()  # type: ignore[misc]
            add(optimizer)
            if loss is None or not isinstance(optimizer, torch.optim.LBFGS):
                return loss
            return loss + penalty().detach()  # its line search compares values

        if closure is None:
            add(optimizer)
        elif len(args) > 1:  # the closure computes the gradients, so ours must come after it
            args = (args[0], with_penalty, *args[2:])
        else:
            kwargs = kwargs | {"closure": with_penalty}
        return args, kwargs

    handles = HANDLES.setdefault(optimizer, {})
    if id(model) in handles:
        handles[id(model)].remove()
    handles[id(model)] = optimizer.register_step_pre_hook(before)


@functools.cache
def around_every_step(before: Callable[..., None], after: Callable[..., None]) -> None:
    """From now on, every optimizer in the process calls these two. Asking again changes nothing."""
    register_optimizer_step_pre_hook(torch.compiler.disable(before))
    register_optimizer_step_post_hook(torch.compiler.disable(after))
