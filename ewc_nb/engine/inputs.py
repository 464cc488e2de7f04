"""A model's inputs: tensors with a row for each example, in the containers that they came in."""

import copy
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import is_dataclass
from typing import Any

import torch
from torch import Tensor

Chunk = tuple[Any, Any]  # x, and the labels or None, with one row for each example
Unpack = Callable[[Any], Chunk]

LABEL_KEYS = ("labels", "label", "targets", "target", "y")


class Column(list[Any]):
    """A list with one entry for each example, as opposed to a list of fields."""


def has_rows(value: Any) -> bool:
    """Whether it is a tensor, an array or a Column."""
    return isinstance(value, Column) or (not isinstance(value, Mapping) and getattr(value, "ndim", 0) > 0)


def fields_of(value: Any, objects: bool = True) -> dict[Any, Any]:
    """What a container holds, by key, place or attribute. Empty for anything else."""
    if isinstance(value, Tensor | str) or has_rows(value):
        return {}
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, list | tuple):
        return dict(enumerate(value))
    if not objects or callable(value):
        return {}
    names = [*getattr(value, "__dict__", ()), *getattr(value, "__slots__", ())]
    attributes = {name: getattr(value, name, None) for name in names}
    return attributes if is_dataclass(value) or any(map(has_rows, attributes.values())) else {}


def rebuilt(container: Any, fields: dict[Any, Any]) -> Any:
    """A container of the same kind that holds these fields."""
    if isinstance(container, Mapping):
        with suppress(TypeError):
            return type(container)(fields)  # type: ignore[call-arg]
        return fields
    if hasattr(container, "_make"):  # a named tuple
        return container._make(fields.values())
    if isinstance(container, list | tuple):
        return type(container)(fields.values())
    container = copy.copy(container)
    for name, value in fields.items():
        object.__setattr__(container, name, value)  # also for a frozen dataclass
    return container


def map_fields(function: Callable[[Any], Any], value: Any, objects: bool = True) -> Any:
    """The same containers, with the function applied to everything in them."""
    fields = {key: map_fields(function, field, objects) for key, field in fields_of(value, objects).items()}
    return rebuilt(value, fields) if fields else function(value)


def contents(value: Any, objects: bool = True) -> list[Any]:
    """Everything in the containers, in the order of `map_fields`."""
    fields = fields_of(value, objects).values()
    return [item for field in fields for item in contents(field, objects)] if fields else [value]


def map_tensors(function: Callable[[Tensor], Any], x: Any) -> Any:
    """The same dicts, lists and tuples, with the function applied to each tensor in them."""
    return map_fields(lambda value: function(value) if isinstance(value, Tensor) else value, x, objects=False)


def tensors_in(x: Any) -> list[Tensor]:
    """The tensors that `map_tensors` reaches."""
    return [value for value in contents(x, objects=False) if isinstance(value, Tensor)]


def has_columns(x: Any) -> bool:
    """Whether something may differ between the examples that `map_tensors` does not reach."""
    return not all(isinstance(value, Tensor | int | float | str | None) for value in contents(x, objects=False))


def copied_to(device: torch.device, value: Any) -> Any:
    """The same containers, with a copy of every tensor on the device."""
    if isinstance(value, Tensor):
        return value.to(device, copy=True)
    if isinstance(value, Column):
        return [copied_to(device, entry) for entry in value]
    fields = {key: copied_to(device, field) for key, field in fields_of(value).items()}
    return rebuilt(value, fields) if fields else value


def count_rows(x: Any) -> int:
    """The number of examples in a chunk, or in its x."""
    return len(next(value for value in contents(x) if has_rows(value)))


def take(x: Any, rows: slice | list[int]) -> Any:
    """These rows of every field. A slice gives views, and a list of row numbers gives copies."""

    def of_field(value: Any) -> Any:
        if not has_rows(value):
            return value  # the examples share it
        if isinstance(value, Column):
            return Column(value[rows] if isinstance(rows, slice) else [value[row] for row in rows])
        return getattr(value, "iloc", value)[rows]

    return map_fields(of_field, x)
