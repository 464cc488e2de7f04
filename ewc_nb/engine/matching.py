"""Which of a batch's fields the model gets. Their names and shapes are matched to the arguments of its forward."""

import inspect
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from ewc_nb.engine.calling import call, logits_in, unwrapped
from ewc_nb.engine.inputs import Fields, Passing, as_given, has_rows

LABEL_KEYS = ("labels", "label", "targets", "target", "y")
INDEX_KEYS = ("idx", "index", "indices", "id", "image_id", "sample_id", "example_id")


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


def stacked(value: Any) -> Any:
    """A list or an array as one tensor, if its rows are numbers of one shape. Anything else as it is."""
    if isinstance(value, list | tuple) or (has_rows(value) and not isinstance(value, Tensor)):
        with suppress(TypeError, ValueError, RuntimeError):  # such as the names of classes
            return torch.stack([torch.as_tensor(row, device="cpu") for row in value])
    return value


def possible_inputs(fields: Mapping[Any, Any]) -> dict[Any, Any]:
    """The fields, stacked, that have numbers for each example, as a path has not, and are no index by their name."""
    found = {}
    for key, field in fields.items():
        numbers = stacked(field)
        if key not in INDEX_KEYS and any(isinstance(t, Tensor) and t.ndim for t in pytree.tree_leaves(numbers)):
            found[key] = numbers
    return found


def may_be_mask(key: Any, field: Any) -> bool:
    """Whether a field has several numbers for each example, and by its name does not number the tokens."""
    return getattr(field, "ndim", 0) > 1 and not str(key).endswith(("_ids", "_idx"))


def check_spare(spare: Mapping[Any, Any], arguments: Arguments, given: Iterable[Any]) -> None:
    """A possible input that the model does not get must not be one that it has an optional argument for."""
    unfilled = [name for name in arguments.optional if name not in (*given, *LABEL_KEYS)]
    for key, t in spare.items():
        like_index = isinstance(t, Tensor) and t.ndim == 1 and not t.is_floating_point() and t.dtype != torch.bool
        takers = [name for name in unfilled if not (like_index and "mask" in name)]
        if takers:
            raise ValueError(
                f"The model would not get batch[{key!r}], which may be meant for its argument {takers[0]!r}. Give each "
                f"input its argument's name, as in unpack=lambda batch: ({{..., {takers[0]!r}: batch[{key!r}]}}, "
                "batch[LABELS]). If the model does not need that field, pass unpack=lambda batch: (x, y) without it."
            )


def matched_to(model: nn.Module, x: Any) -> Any:
    """The inputs, with the choice of the fields that the model gets. Named ones go by keyword, all that it accepts."""
    if isinstance(x, Mapping):
        x = Fields(type(x), dict(x))
    if not isinstance(x, Fields) or issubclass(x.kind, list | tuple):
        return x
    is_mapping = issubclass(x.kind, Mapping)
    fields = {key: as_given(field) for key, field in x.by_key.items() if is_mapping or key not in LABEL_KEYS}
    arguments = arguments_of(model)
    given = tuple(key for key in fields if arguments.takes_any or key in arguments.names)
    spare = possible_inputs({key: field for key, field in fields.items() if key not in arguments.names})
    if not given:
        return replace(x, passing=Passing(only=next(iter(spare)))) if len(spare) == 1 and is_mapping else x
    dispensable = tuple(key for key in given if key not in arguments.names and key not in spare)
    if arguments.takes_any:  # then only a mask can get lost: under another name than the argument that it is for
        masks = {name for name in arguments.names if "mask" in name}
        lacks_its_mask = masks and masks.isdisjoint(given)
        spare = {key: field for key, field in spare.items() if lacks_its_mask and may_be_mask(key, field)}
    check_spare(spare, arguments, given)
    return replace(x, passing=Passing(given, dispensable))


def logits_of(model: nn.Module, x: Any) -> Tensor:
    """The model's logits for x, unchecked. A dict goes by keyword."""
    return logits_in(call(model, matched_to(model, x)))
