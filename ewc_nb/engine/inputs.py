"""What the engine sees of a batch: inputs and labels, which can be counted and cut as a tensor can."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.utils import _pytree as pytree

Unpack = Callable[[Any], tuple[Any, Any]]  # the user's own way from a batch to (x, y)
Rows = slice | list[int]  # a slice gives views, and a list of row numbers gives copies


class Column(list[Any]):
    """A list with one entry for each example, as opposed to a list of fields. pytree does not look into it."""

    def __getitem__(self, rows: Any) -> "Column":  # type: ignore[override]
        entry = super().__getitem__
        return Column(entry(rows) if isinstance(rows, slice) else map(entry, rows))


@dataclass(frozen=True)
class Passing:
    """Which fields the model gets. With none of these set, it gets the whole container."""

    keywords: tuple[str, ...] = ()  # by name
    dispensable: tuple[str, ...] = ()  # those of the keywords that are no input, such as an index or a path
    only: Any = None  # the key of its single argument


@dataclass(frozen=True)
class Fields:
    """A user's container of any type, as that type and what it holds by key, place or attribute."""

    kind: type
    by_key: dict[Any, Any]
    passing: Passing = Passing()

    def __len__(self) -> int:
        return count_rows(self)

    def __getitem__(self, rows: Rows) -> "Fields":
        return take(self, rows)


pytree.register_pytree_node(
    Fields,
    flatten_fn=lambda x: ([x.by_key], (x.kind, x.passing)),
    unflatten_fn=lambda inside, rest: Fields(kind=rest[0], by_key=dict(*inside), passing=rest[1]),
)

Inputs = Tensor | Column | Fields


@dataclass(frozen=True)
class Chunk:
    """Examples that can go through the model together: their inputs, and their labels if they have any."""

    x: Inputs
    y: Inputs | None

    def __len__(self) -> int:
        return len(self.x)

    def __getitem__(self, rows: Rows) -> "Chunk":
        return Chunk(self.x[rows], None if self.y is None else self.y[rows])


def has_rows(value: Any) -> bool:
    """Whether it is a tensor, an array or a Column. The examples share any other field."""
    return isinstance(value, Column) or (not isinstance(value, Mapping) and getattr(value, "ndim", 0) > 0)


def count_rows(x: Any) -> int:
    """The number of examples in a tensor, or in containers of them."""
    return len(next(filter(has_rows, pytree.tree_leaves(x))))


def take(x: Any, rows: Rows) -> Any:
    """These rows of a tensor, or of every field in containers."""
    return pytree.tree_map(lambda field: field[rows] if has_rows(field) else field, x)


def map_tensors(function: Callable[[Tensor], Any], x: Any) -> Any:
    """The same containers, with the function applied to each tensor in them."""
    return pytree.tree_map_only(Tensor, function, x)


def tensors_in(x: Any) -> list[Tensor]:
    """The tensors that `map_tensors` reaches."""
    return [value for value in pytree.tree_leaves(x) if isinstance(value, Tensor)]


def rebuilt(kind: Any, fields: dict[Any, Any]) -> Any:
    """A container of this type that holds these fields."""
    if issubclass(kind, Mapping):
        with suppress(TypeError):
            return kind(fields)
        return fields
    if issubclass(kind, list | tuple):
        return getattr(kind, "_make", kind)(fields.values())
    container = kind.__new__(kind)
    for name, value in fields.items():
        object.__setattr__(container, name, value)  # also for a frozen dataclass
    return container


def as_given(x: Any) -> Any:
    """The inputs in the user's own containers."""
    if isinstance(x, Fields):
        return rebuilt(x.kind, {key: as_given(field) for key, field in x.by_key.items()})
    return list(x) if isinstance(x, Column) else x
