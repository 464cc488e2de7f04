"""Call a user's model on inputs, and find the logits in what it returns."""

import inspect
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn

from ewc_nb.engine.inputs import LABEL_KEYS, Column, fields_of, tensors_in

INDEX_KEYS = ("idx", "index", "indices", "id", "image_id", "sample_id", "example_id")
WRAPPERS = nn.DataParallel, nn.parallel.DistributedDataParallel


def unwrapped(model: nn.Module) -> nn.Module:
    """The model without the wrappers of data parallelism and torch.compile."""
    inner = model.module if isinstance(model, WRAPPERS) else getattr(model, "_orig_mod", None)
    return model if inner is None else unwrapped(inner)


def arguments_of(model: nn.Module) -> tuple[list[str], list[str], bool]:
    """The names that its forward takes, those that are optional inputs, and whether it takes any other name."""
    forward: Any = unwrapped(model).forward
    if hasattr(forward, "schema"):  # TorchScript
        arguments = forward.schema.arguments
        return [a.name for a in arguments], [a.name for a in arguments if "Optional" in str(a.type)], False
    arguments = inspect.signature(forward).parameters.values()
    names = [a.name for a in arguments if a.kind not in (a.VAR_KEYWORD, a.VAR_POSITIONAL)]
    optional = [
        a.name
        for a in arguments
        if (a.default is None or type(a.default) is int) and "bool" not in str(a.annotation)  # and not a switch
    ]
    return names, optional, any(a.kind is a.VAR_KEYWORD for a in arguments)


def numbers_of(value: Any) -> Tensor | None:
    """A field as a tensor. None if it has no numbers for each example, as a path has not."""
    with suppress(TypeError, ValueError, RuntimeError):
        numbers = torch.as_tensor(value)
        return numbers if numbers.ndim else None
    tensors = tensors_in(list(value) if isinstance(value, Column) else value)
    return tensors[0][None] if tensors else None  # the first stands for several


def is_binary(value: Any) -> bool:
    """Whether it has a row of numbers for each example, and all are 0 or 1."""
    numbers = numbers_of(value)
    return numbers is not None and numbers.ndim > 1 and bool(((numbers == 0) | (numbers == 1)).all())


def is_padding(value: Any) -> bool:
    """Whether each row is ones and then only zeros, as a mask of padding is. One-hot rows are not."""
    if not isinstance(value, Tensor) or value.ndim != 2 or not is_binary(value):
        return False
    return bool(value[:, 0].all()) and bool(value[:, 1:].any()) and bool((value.int().diff() <= 0).all())


def check_spare(model: nn.Module, spare: Mapping[Any, Any], given: Iterable[str]) -> None:
    """A field that the model does not get must not be one that it has an optional argument for."""
    unfilled = [name for name in arguments_of(model)[1] if name not in (*given, *LABEL_KEYS)]
    for key, value in spare.items():
        numbers = numbers_of(value)
        if numbers is None or key in INDEX_KEYS:
            continue
        like_index = numbers.ndim == 1 and not numbers.is_floating_point() and numbers.dtype != torch.bool
        takers = [name for name in unfilled if not (like_index and "mask" in name)]
        if takers:
            raise ValueError(
                f"The model would not get batch[{key!r}], which may be meant for its argument {takers[0]!r}. Give each "
                f"input its argument's name, as in unpack=lambda batch: ({{..., {takers[0]!r}: batch[{key!r}]}}, "
                "batch[LABELS]). If the model does not need that field, pass unpack=lambda batch: (x, y) without it."
            )


def check_tuple(model: nn.Module, batch: Sequence[Any]) -> None:
    """Of a tuple, the model gets only the first field. The second is the label, unless it looks like a mask."""
    spare = dict(enumerate(batch[2:], 2))
    second = numbers_of(batch[1])
    if second is not None and (second.dtype == torch.bool or len(batch) > 2) and is_binary(second):
        spare = {1: second} | spare
    if spare:
        check_spare(model, spare, given=[*arguments_of(model)[0][:1], *fields_of(batch[0])])


def call(model: nn.Module, x: Any) -> Any:
    """model(x). Named fields go by keyword, all that the model accepts."""
    fields = {} if isinstance(x, list | tuple) else fields_of(x)
    if not fields:
        return model(x)
    if not isinstance(x, Mapping):
        fields = {key: value for key, value in fields.items() if key not in LABEL_KEYS}
    names, _, takes_any = arguments_of(model)
    given = {key: value for key, value in fields.items() if takes_any or key in names}
    if not given:
        inputs = [value for key, value in fields.items() if key not in INDEX_KEYS and numbers_of(value) is not None]
        return model(inputs[0] if len(inputs) == 1 and isinstance(x, Mapping) else x)
    masks = [name for name in names if "mask" in name]
    lacks_its_mask = masks and not given.keys() & masks  # then **kwargs may swallow one under another name
    unnamed = [key for key in given if key not in names]
    swallowed = [key for key in unnamed if lacks_its_mask and ("mask" in key or is_padding(given[key]))]
    while True:
        check_spare(model, {key: fields[key] for key in fields if key not in given or key in swallowed}, given)
        try:
            return model(**given)
        except TypeError as error:  # it hands its keywords on, to a model that does not take them all
            refused = [key for key in given if f"unexpected keyword argument {key!r}" in str(error)]
            if not refused or len(given) == 1:
                raise
            del given[refused[0]]


def logits_in(output: Any) -> Any:
    """The field `logits` of a model's output, or else all of it."""
    return output.get("logits", output) if isinstance(output, Mapping) else getattr(output, "logits", output)


def logits_of(model: nn.Module, x: Any) -> Tensor:
    """The model's logits for x, unchecked. A dict goes by keyword."""
    return logits_in(call(model, x))
