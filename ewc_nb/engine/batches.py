"""The one place where a batch becomes inputs and labels. Names, types and shapes say which field is which."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import is_dataclass
from numbers import Number
from os import PathLike
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence
from torch.utils import _pytree as pytree

from ewc_nb.engine.classifier import Classifier
from ewc_nb.engine.inputs import Chunk, Column, Fields, Inputs, as_given, has_rows
from ewc_nb.engine.matching import LABEL_KEYS, arguments_of, check_spare, matched_to, possible_inputs, stacked
from ewc_nb.engine.positions import SAY_WHICH


def chunks_of(batches: Iterable[Any], classifier: Classifier) -> Iterator[Chunk]:
    """The batches as chunks. Those that a collate_fn has emptied are skipped."""
    columns: set[str] = set()
    for batch in batches:
        if batch is None or (isinstance(batch, Mapping | list | tuple) and not batch):
            continue
        x, y = inputs_and_labels(batch, classifier)
        if x is None or length_of((y, x)) == 0:
            continue
        chunk = as_chunk(x, y, classifier.dtype, columns)
        if classifier.unpack is None and isinstance(batch, list | tuple) and len(batch) > 2:
            check_further_fields(batch, classifier)
        yield chunk if classifier.forward else Chunk(matched_to(classifier.model, chunk.x), chunk.y)


def as_chunk(x: Any, y: Any, dtype: torch.dtype | None, columns: set[str]) -> Chunk:
    """Inputs and labels of any type, with one row for each example. See `as_inputs` for the other arguments."""
    count = length_of((y, x))
    inputs = as_inputs(x, "x", count, dtype, columns)
    if not any(map(has_rows, pytree.tree_leaves(inputs))):
        raise TypeError(
            "The data must be tensors (x, y), x alone, or a Dataset or DataLoader of them, "
            f"but its inputs are a {type(as_given(inputs)).__name__} with no batch of tensors."
        )
    return Chunk(inputs, as_labels(y, count))


def label_key(batch: Any) -> Any:
    """Where a batch has its labels: second in a tuple, or under a label's name. None if it has none."""
    keys = [1] if isinstance(batch, list | tuple) else LABEL_KEYS
    return next((key for key in keys if key in fields_of(batch)), None)


def inputs_and_labels(batch: Any, classifier: Classifier) -> tuple[Any, Any]:
    """A batch as (x, y): by the user's `unpack`, or by the usual forms."""
    if classifier.unpack is not None:
        pair = classifier.unpack(batch)
        if not isinstance(pair, list | tuple) or len(pair) != 2:
            raise TypeError(f"unpack must return a pair (x, y) or (x, None), not {type(pair).__name__}.")
        return pair[0], pair[1]
    fields = fields_of(batch)
    key = label_key(batch)
    y = fields.pop(key, None)
    if isinstance(batch, list | tuple) and not isinstance(batch, PackedSequence):
        return batch[0], y
    needs_labels = key == "labels" and classifier.positions and classifier.has_decoder  # as its decoder's inputs
    if isinstance(batch, Mapping) and not needs_labels:
        return Fields(type(batch), fields), y
    return batch, y  # an object cannot lose an attribute


def check_further_fields(batch: Sequence[Any], classifier: Classifier) -> None:
    """Of a tuple, only the first two fields are used. No other may be an input, or have an entry for each position."""
    arguments = arguments_of(classifier.model)
    given = [*arguments.names[:1], *fields_of(batch[0])]
    check_spare(possible_inputs(dict(enumerate(batch[2:], 2))), arguments, given)
    if classifier.positions:
        labels, *further = (getattr(stacked(field), "shape", ()) for field in batch[1:])
        if sum(labels[1:]) > 1 and labels in further:
            raise ValueError(f"The field batch[{2 + further.index(labels)}] may say which positions count. {SAY_WHICH}")


def fields_of(value: Any) -> dict[Any, Any]:
    """What a container holds, by key, place or attribute. Empty for anything else."""
    if isinstance(value, Fields):
        return dict(value.by_key)
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, list | tuple):
        return dict(enumerate(value))
    if hasattr(value, "ndim") or callable(value):
        return {}
    state: Any = object.__getstate__(value) or {}
    attributes = (state[0] or {}) | state[1] if isinstance(state, tuple) else state  # a pair if it has slots
    return dict(attributes) if is_dataclass(value) or any(map(has_rows, attributes.values())) else {}


def is_list(value: Any) -> bool:
    return isinstance(value, Sequence) and not isinstance(value, str | bytes) and not hasattr(value, "_fields")


def length_of(value: Any) -> int | None:
    """How many examples a part of a batch seems to hold. Its tensors and arrays are believed before its lists."""
    if has_rows(value):
        return len(value)
    for field in sorted(fields_of(value).values(), key=has_rows, reverse=True):
        length = length_of(field)
        if length is not None:
            return length
    return len(value) if is_list(value) else None


def could_be_fields(entries: Iterable[Any], count: int | None) -> bool:
    """Whether each of a list's entries holds `count` examples itself, or nothing that has a length."""
    lengths = {count if is_list(entry) and len(entry) == count else length_of(entry) for entry in entries}
    return lengths - {None} == {count}


def as_inputs(value: Any, name: str, count: int | None, dtype: torch.dtype | None, columns: set[str]) -> Any:
    """A part of a batch as `Inputs`. Every tensor, array and list of numbers must have a row for each example.

    dtype: for arrays of floats, since NumPy's usual type is not torch's. None keeps their own.
    columns: the names of the lists that held examples in earlier batches, which this adds to. Without it, a list of 3
        images with 3 channels looks like 3 fields.
    """
    if isinstance(value, PackedSequence):
        raise TypeError(
            "A PackedSequence has no row for each example. Pass padded inputs and their lengths, "
            "and pack them in forward=lambda model, x: ..."
        )
    if is_list(value) and len(value) == count and (name in columns or not could_be_fields(value, count)):
        columns.add(name)
        return Column(value)
    are_numbers = isinstance(value, list | range) and value and all(isinstance(entry, Number) for entry in value)
    if (has_rows(value) or are_numbers) and len(value) != count:
        raise ValueError(
            f"Each field needs one row for each example, but {name} has {len(value)} and another has {count}. Put the "
            "examples on the first axis, and do not pack several into one row. Leave out a field that the examples "
            "share, with unpack=lambda batch: (x, y). If the model needs it, pass it in forward=lambda model, x: ..."
        )
    if has_rows(value) and not isinstance(value, Tensor):
        array = np.require(value, requirements=["C_CONTIGUOUS", "WRITEABLE"])
        if array.dtype.kind not in "biuf":  # such as the names of classes
            return Column(array)
        return torch.as_tensor(array, dtype=dtype if array.dtype.kind == "f" else None, device="cpu")
    fields = {key: as_inputs(f, f"{name}[{key!r}]", count, dtype, columns) for key, f in fields_of(value).items()}
    return Fields(value.kind if isinstance(value, Fields) else type(value), fields) if fields else value


def as_labels(y: Any, count: int | None) -> Inputs | None:
    """A batch's labels: one tensor if they are numbers of one shape, and None if they are names."""
    if y is not None and length_of(y) is None:
        if count != 1:
            raise ValueError("A batch has a single label, as one example has. Pass a DataLoader with a batch_size.")
        y = [y]
    labels = as_inputs(y, "y", count, torch.float64, columns=set())
    if isinstance(labels, Column):
        labels = None if all(isinstance(label, str | bytes | PathLike | None) for label in labels) else stacked(labels)
    if isinstance(labels, Tensor) and labels.dtype in (torch.uint16, torch.uint32):
        return labels.long()  # torch 2.6 cannot index these types
    return labels
