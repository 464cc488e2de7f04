"""Call a user's model on inputs, and find the logits in what it returns. Names, types and shapes decide how."""

import inspect
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ewc_nb.engine.inputs import Fields, as_given, stacked, tensors_in

LABEL_KEYS = ("labels", "label", "targets", "target", "y")
INDEX_KEYS = ("idx", "index", "indices", "id", "image_id", "sample_id", "example_id")
WRAPPERS = nn.DataParallel, nn.parallel.DistributedDataParallel


def unwrapped(model: nn.Module) -> nn.Module:
    """The model without the wrappers of data parallelism and torch.compile."""
    inner = model.module if isinstance(model, WRAPPERS) else getattr(model, "_orig_mod", None)
    return model if inner is None else unwrapped(inner)


@dataclass(frozen=True)
class Arguments:
    """What a model's forward takes."""

    names: list[str]
    optional: list[str]  # the inputs that it can do without, such as mask=None
    takes_any: bool  # as with **kwargs


def arguments_of(model: nn.Module) -> Arguments:
    forward: Any = unwrapped(model).forward
    if hasattr(forward, "schema"):  # TorchScript
        found = forward.schema.arguments
        return Arguments([a.name for a in found], [a.name for a in found if "Optional" in str(a.type)], False)
    found = inspect.signature(forward).parameters.values()
    names = [a.name for a in found if a.kind not in (a.VAR_KEYWORD, a.VAR_POSITIONAL)]
    optional = [
        a.name
        for a in found
        if (a.default is None or type(a.default) is int) and "bool" not in str(a.annotation)  # and not a switch
    ]
    return Arguments(names, optional, any(a.kind is a.VAR_KEYWORD for a in found))


def may_be_input(key: Any, field: Any) -> bool:
    """Whether a field has numbers for each example, as a path has not, and is no index by its name."""
    return key not in INDEX_KEYS and any(t.ndim for t in tensors_in(stacked(field)))


def may_be_mask(key: Any, field: Any) -> bool:
    """Whether a field has several numbers for each example, and by its name does not number the tokens."""
    return getattr(stacked(field), "ndim", 0) > 1 and not str(key).endswith(("_ids", "_idx"))


def check_spare(spare: Mapping[Any, Any], arguments: Arguments, given: Iterable[Any]) -> None:
    """A field that the model does not get must not be one that it has an optional argument for."""
    unfilled = [name for name in arguments.optional if name not in (*given, *LABEL_KEYS)]
    for key, field in spare.items():
        if not unfilled or not may_be_input(key, field):
            continue
        t = stacked(field)
        like_index = isinstance(t, Tensor) and t.ndim == 1 and not t.is_floating_point() and t.dtype != torch.bool
        takers = [name for name in unfilled if not (like_index and "mask" in name)]
        if takers:
            raise ValueError(
                f"The model would not get batch[{key!r}], which may be meant for its argument {takers[0]!r}. Give each "
                f"input its argument's name, as in unpack=lambda batch: ({{..., {takers[0]!r}: batch[{key!r}]}}, "
                "batch[LABELS]). If the model does not need that field, pass unpack=lambda batch: (x, y) without it."
            )


def call(model: nn.Module, x: Any) -> Any:
    """model(x). Named fields go by keyword, all that the model accepts."""
    whole = as_given(x)
    if isinstance(whole, Mapping):
        fields = dict(whole)
    elif isinstance(x, Fields) and not isinstance(whole, list | tuple):
        fields = {key: getattr(whole, key) for key in x.by_key if key not in LABEL_KEYS}
    else:
        return model(whole)
    arguments = arguments_of(model)
    given = {key: field for key, field in fields.items() if arguments.takes_any or key in arguments.names}
    if not given:
        inputs = [field for key, field in fields.items() if may_be_input(key, field)]
        return model(inputs[0] if len(inputs) == 1 and isinstance(whole, Mapping) else whole)
    spare = {key: field for key, field in fields.items() if key not in arguments.names}
    if arguments.takes_any:  # then only a mask can get lost: under another name than the argument that it is for
        masks = {name for name in arguments.names if "mask" in name}
        lacks_its_mask = masks and masks.isdisjoint(given)
        spare = {key: field for key, field in spare.items() if lacks_its_mask and may_be_mask(key, field)}
    check_spare(spare, arguments, given)
    try:
        return model(**given)
    except TypeError as error:  # it may hand its keywords on, to a model that takes no index or path
        refused = [key for key in given if f"unexpected keyword argument {key!r}" in str(error)]
        if not refused or len(given) == 1 or may_be_input(refused[0], given[refused[0]]):
            raise
    return call(model, {key: field for key, field in given.items() if key != refused[0]})


def logits_in(output: Any) -> Any:
    """The field `logits` of a model's output, or else all of it."""
    return output.get("logits", output) if isinstance(output, Mapping) else getattr(output, "logits", output)


def logits_of(model: nn.Module, x: Any) -> Tensor:
    """The model's logits for x, unchecked. A dict goes by keyword."""
    return logits_in(call(model, x))
