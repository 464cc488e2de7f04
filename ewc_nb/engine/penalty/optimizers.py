"""Add the penalty's gradient inside an optimizer's step: the one place where the loss scale is always known.

A GradScaler unscales the gradients before it calls `step`. A fused optimizer may get them still scaled, and then
the scaler has set its attribute `grad_scale`.
"""

from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

# For each optimizer, the handles of our hooks, by the model's id.
HANDLES: WeakKeyDictionary[Any, dict[int, list[Any]]] = WeakKeyDictionary()


def parameters_in(optimizer: Any) -> set[Tensor]:
    return {parameter for group in optimizer.param_groups for parameter in group["params"]}


def before_each_step(
    optimizer: Any, model: nn.Module, add_to_gradients: Callable[..., None], penalty: Callable[[], Tensor]
) -> None:
    """Hook the penalty into the optimizer. It replaces an earlier one for the same model, so none counts twice."""
    while hasattr(optimizer, "optimizer"):  # Accelerate and Lightning wrap the one that takes the steps
        optimizer = optimizer.optimizer
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise TypeError(f"attach takes a torch.optim.Optimizer, not a {type(optimizer).__name__}.")
    if parameters_in(optimizer).isdisjoint(model.parameters()):
        raise ValueError(
            "This optimizer holds none of the model's parameters. If it works on copies of them, "
            "add ewc.penalty() to the loss in place of ewc.attach(optimizer)."
        )
    added = False  # torch runs the hooks again when a subclass's step calls super().step()

    def add() -> None:
        scale = getattr(optimizer, "grad_scale", None)
        add_to_gradients(scale=1.0 if scale is None else float(scale), only=parameters_in(optimizer))

    def before(_: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        nonlocal added
        if added:
            return None
        closure = args[1] if len(args) > 1 else kwargs.get("closure")  # args[0] is the optimizer

        def with_penalty() -> Any:
            loss = closure()  # type: ignore[misc]
            add()
            if loss is None or not isinstance(optimizer, torch.optim.LBFGS):
                return loss
            return loss + penalty().detach()  # its line search compares values

        if closure is None:
            add()
        elif len(args) > 1:  # the closure computes the gradients, so ours must come after it
            args = (args[0], with_penalty, *args[2:])
        else:
            kwargs = kwargs | {"closure": with_penalty}
        added = True
        return args, kwargs

    def after(*_: Any) -> None:
        nonlocal added
        added = False

    handles = HANDLES.setdefault(optimizer, {})
    for handle in handles.get(id(model), []):
        handle.remove()
    handles[id(model)] = [optimizer.register_step_pre_hook(before), optimizer.register_step_post_hook(after)]
