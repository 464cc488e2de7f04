"""Call a user's model on inputs, and find the logits in what it returns."""

from collections.abc import Callable, Mapping
from typing import Any

from torch import nn

from ewc_nb.engine.inputs import Fields, Passing, as_given

Forward = Callable[[Any, Any], Any]  # the user's own way from (model, x) to the logits

WRAPPERS = nn.DataParallel, nn.parallel.DistributedDataParallel


def unwrapped(model: nn.Module) -> nn.Module:
    """The model without the wrappers of data parallelism and torch.compile."""
    inner = model.module if isinstance(model, WRAPPERS) else getattr(model, "_orig_mod", None)
    return model if inner is None else unwrapped(inner)


def call(model: nn.Module, x: Any, forward: Forward | None = None) -> Any:
    """The model's output: by the user's `forward`, or with the fields that `matched_to` has chosen."""
    whole = as_given(x)
    if forward is not None:
        return forward(model, whole)
    passing = x.passing if isinstance(x, Fields) else Passing()
    if not passing.keywords:
        return model(whole if passing.only is None else whole[passing.only])
    given = {key: whole[key] if isinstance(whole, Mapping) else getattr(whole, key) for key in passing.keywords}
    while True:
        try:
            return model(**given)
        except TypeError as error:  # it may hand its keywords on, to a model that takes no index or path
            refused = [key for key in given if f"unexpected keyword argument {key!r}" in str(error)]
            if not refused or len(given) == 1 or refused[0] not in passing.dispensable:
                raise
            del given[refused[0]]


def logits_in(output: Any) -> Any:
    """The field `logits` of a model's output, or else all of it."""
    return output.get("logits", output) if isinstance(output, Mapping) else getattr(output, "logits", output)
