"""From a user's batch to a chunk (x, y)."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from ewc_nb.engine.inputs import LABEL_KEYS, Chunk, Column, Unpack, contents, fields_of, has_rows, rebuilt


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


def marked(value: Any, count: int | None, before: Any) -> Any:
    """Turn each list that has an entry for every example into a Column. Every tensor must have a row for each.

    before: the same part of the previous chunk. A list of 3 images with 3 channels looks like 3 fields without it.
    """
    if isinstance(value, PackedSequence):
        raise TypeError(
            "A PackedSequence has no row for each example. Pass padded inputs and their lengths, "
            "and pack them in forward=lambda model, x: ..."
        )
    if has_rows(value) and len(value) != count:
        raise ValueError(
            f"The data's tensors need one row for each example, but their lengths are {count} and {len(value)}. "
            "Put the examples on the first axis, and do not pack several into one row."
        )
    if is_list(value) and len(value) == count:
        lengths = {count if is_list(entry) and len(entry) == count else length_of(entry) for entry in value}
        if isinstance(before, Column) or lengths - {None} != {count}:
            return Column(value)
    fields = {key: marked(field, count, fields_of(before).get(key)) for key, field in fields_of(value).items()}
    return rebuilt(value, fields) if fields else value


def labels_of(y: Any, count: int | None) -> Any:
    """A batch's labels as a tensor, if they are numbers."""
    is_single = isinstance(y, int) or getattr(y, "ndim", None) == 0
    if is_single and count != 1:
        raise ValueError("A batch has a single label, as one example has. Pass a DataLoader with a batch_size.")
    if is_single:
        y = Column([y])
    elif is_list(y) and all(isinstance(label, int | float) for label in y):
        y = Column(y)
    y = as_one_tensor(marked(y, count, before=None))
    if isinstance(y, Tensor) and y.dtype in (torch.uint16, torch.uint32):
        return y.long()  # torch 2.6 cannot index these types
    return y


def as_one_tensor(value: Any) -> Any:
    """An array or a Column as one tensor, if its rows are numbers of one shape. Anything else as it is."""
    if has_rows(value) and not isinstance(value, Tensor):
        with suppress(TypeError, ValueError, RuntimeError):  # such as the names of classes
            return torch.stack([torch.as_tensor(row, device="cpu") for row in value])
    return value


def chunks_of(batches: Iterable[Any], unpack: Unpack) -> Iterator[Chunk]:
    """The batches as chunks, with tensors for labels. Those that a collate_fn has emptied are skipped."""
    x = None
    for batch in batches:
        if batch is None or (isinstance(batch, Mapping | list | tuple) and not batch):
            continue
        pair = unpack(batch)
        if not isinstance(pair, list | tuple) or len(pair) != 2:
            raise TypeError(f"unpack must return a pair (x, y) or (x, None), not {type(pair).__name__}.")
        count = length_of(pair[::-1])
        if pair[0] is None or count == 0:
            continue
        x = marked(pair[0], count, before=x)
        y = labels_of(pair[1], count)
        if not any(map(has_rows, contents(x))):
            raise TypeError(
                "The data must be tensors (x, y), x alone, or a Dataset or DataLoader of them, "
                f"but it holds a {type(x).__name__} with no batch of tensors."
            )
        yield x, y


def inputs_and_labels(batch: Any) -> Chunk:
    """The first and second of a tuple's fields. Of named fields, the one under a label's key and all the others."""
    if isinstance(batch, list | tuple) and not isinstance(batch, PackedSequence):
        return batch[0], batch[1] if len(batch) > 1 else None
    fields = fields_of(batch)
    for key in LABEL_KEYS:
        if key in fields:
            y = fields.pop(key)
            return rebuilt(batch, fields) if isinstance(batch, Mapping) else batch, y
    return batch, None
