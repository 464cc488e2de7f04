"""From a user's data to a call of the model.

Each batch is read as it comes, and unpacked into a chunk (x, y). A chunk may be cut into smaller ones, but two are
never joined: a collate_fn may have padded or sorted each in its own way. x keeps the containers that it came in.
"""

import copy
import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from contextlib import suppress
from dataclasses import is_dataclass
from itertools import groupby
from typing import Any

import torch
from torch import Generator, Tensor, nn
from torch.nn.utils.rnn import PackedSequence
from torch.utils import data as torch_data
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

from ewc_nb.engine.estimators import Batched, Estimator, PerExample

Chunk = tuple[Any, Any]  # x, and the labels or None, with one row for each example
Unpack = Callable[[Any], Chunk]

LABEL_KEYS = ("labels", "label", "targets", "target", "y")
INDEX_KEYS = ("idx", "index", "indices", "id", "image_id", "sample_id", "example_id")
WRAPPERS = nn.DataParallel, nn.parallel.DistributedDataParallel
COLLATED = 64  # examples at a time, of a Dataset that comes without a loader
MOST_BYTES_HELD = 2**31  # to shuffle a loader that does not shuffle


# The containers of a batch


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


# From a batch to a chunk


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


# Which examples, in which groups


def is_dataset(data: Any) -> bool:
    """Whether it gives single examples by number, as a Dataset does, or a Hugging Face data set."""
    is_batch = isinstance(data, Mapping | Sequence) or hasattr(data, "ndim")
    return not is_batch and hasattr(data, "__getitem__") and isinstance(data, Sized)


def is_loader(data: Any) -> bool:
    """Whether `for batch in data` gives batches."""
    gives_examples = isinstance(data, Mapping | Sequence | IterableDataset) or hasattr(data, "ndim") or is_dataset(data)
    return isinstance(data, Iterable) and not gives_examples


def is_shuffled(loader: Any) -> bool:
    """Whether its sampler is one of torch's that give the examples in a random order."""
    if getattr(loader, "batch_size", 1) is None:
        return False  # its data set holds whole batches, whose examples stay together
    sampler = getattr(loader, "sampler", None)
    if isinstance(sampler, torch_data.DistributedSampler):
        return sampler.shuffle
    if isinstance(sampler, torch_data.WeightedRandomSampler):
        return sampler.replacement  # or else the heavier examples come first
    return isinstance(sampler, torch_data.RandomSampler | torch_data.SubsetRandomSampler)


def expected_count(data: Any) -> int | None:
    """About how many examples there are, for a progress bar. None for a stream."""
    if not is_loader(data):
        return len(data) if is_dataset(data) else length_of(data)
    sampler = getattr(data, "sampler", None)
    return len(sampler) if isinstance(sampler, Sized) and getattr(data, "batch_size", None) else None


def draw_order(estimator: Estimator, count: int, generator: Generator | None) -> Tensor | None:
    """The row numbers that the estimator uses, on the CPU. None is all of them, as they come."""
    return torch.randperm(count, generator=generator, device="cpu")[: estimator.n] if estimator.shuffle else None


def read_examples(
    data: Any, unpack: Unpack, estimator: Estimator, generator: Generator | None
) -> Iterator[list[Chunk]]:
    """The examples that the estimator uses. Each list is one of its batches of b, or if it has none, one chunk."""
    if type(data) is TensorDataset:
        data = data.tensors  # slicing is far quicker than collating
    elif isinstance(data, list) and len(data) > 2:
        raise TypeError("A list could hold examples or batches. Pass DataLoader(examples), or iter(batches).")
    chunks: Iterable[Chunk]
    if isinstance(data, IterableDataset):
        return read_examples(DataLoader(data, COLLATED), unpack, estimator, generator)
    if is_loader(data):
        chunks = chunks_of(data, unpack)
        shuffles = is_shuffled(data)
        if estimator.n:
            chunks = subset(chunks, estimator.n, shuffles, generator)
        elif isinstance(estimator, Batched) and estimator.shuffle:
            if shuffles:
                return in_batches(chunks, estimator.b, generator, shuffle=True)
            return in_random_batches(chunks, estimator.b, generator)
    elif is_dataset(data):
        order = draw_order(estimator, len(data), generator)
        size = COLLATED if isinstance(estimator, PerExample) else min(estimator.b, 2 * COLLATED)
        chunks = chunks_of(DataLoader(data, size, sampler=None if order is None else order.tolist()), unpack)
    else:
        chunks = list(chunks_of([data], unpack))
        order = draw_order(estimator, count_rows(chunks[0]), generator) if chunks else None
        if order is not None:
            whole = chunks[0]
            size = len(order) if isinstance(estimator, PerExample) else estimator.b
            chunks = (take(whole, rows.tolist()) for rows in order.split(size))
    if isinstance(estimator, PerExample):
        return ([chunk] for chunk in chunks)
    return in_batches(chunks, estimator.b, generator, shuffle=False)


def subset(chunks: Iterable[Chunk], n: int, shuffled: bool, generator: Generator | None) -> list[Chunk]:
    """n examples drawn without replacement: each example gets a random key, and the n smallest keys are kept."""
    kept: list[tuple[list[float], Chunk]] = []
    smallest: list[float] = []
    for chunk in chunks:
        new = torch.rand(count_rows(chunk), dtype=torch.float64, generator=generator, device="cpu").tolist()
        smallest = sorted(smallest + new)[:n]
        candidates = [*kept, (new, chunk)]
        kept = []
        for keys, held in candidates:
            if keys is new or max(keys) > smallest[-1]:
                rows = [row for row, key in enumerate(keys) if key <= smallest[-1]]
                keys = [keys[row] for row in rows]
                held = take(held, rows)
            if keys:
                kept.append((keys, held))
        if shuffled and len(smallest) == n:
            break  # the batches so far are a random subset already
    return [chunk for _, chunk in kept]


def in_batches(chunks: Iterable[Chunk], b: int, generator: Generator | None, shuffle: bool) -> Iterator[list[Chunk]]:
    """b examples at a time, chunk by chunk. shuffle: share out a chunk's rows at random, in case it was sorted."""
    batch: list[Chunk] = []
    room = b
    for chunk in chunks:
        count = count_rows(chunk)
        order = torch.randperm(count, generator=generator, device="cpu").tolist() if shuffle else range(count)
        start = 0
        while start < count:
            stop = min(count, start + room)
            room -= stop - start
            # Rows that wait for the next chunk are copied, since a loader may write that into the same memory.
            batch.append(take(chunk, sorted(order[start:stop]) if shuffle or room else slice(start, stop)))
            if not room:
                yield batch
                batch = []
                room = b
            start = stop
    if batch:
        yield batch


def in_random_batches(chunks: Iterable[Chunk], b: int, generator: Generator | None) -> Iterator[list[Chunk]]:
    """b examples at a time, from anywhere: all the chunks are held in memory."""
    held = []
    size = 0
    for chunk in chunks:
        held.append(take(chunk, list(range(count_rows(chunk)))))
        size += sum(getattr(value, "nbytes", 0) for value in contents(chunk))
        if size > MOST_BYTES_HELD:
            raise ValueError(
                "BATCHED needs the examples in a random order, and these are too many to shuffle in memory. Pass a "
                f"DataLoader with shuffle=True, or Batched({b}, shuffle=False) if their order is random already."
            )
    places = [(k, row) for k, chunk in enumerate(held) for row in range(count_rows(chunk))]
    order = torch.randperm(len(places), generator=generator, device="cpu").tolist()
    for start in range(0, len(order), b):
        by_chunk = groupby(sorted(places[i] for i in order[start : start + b]), key=lambda place: place[0])
        yield [take(held[k], [row for _, row in rows]) for k, rows in by_chunk]


# Into the model


def bare(model: nn.Module) -> nn.Module:
    """The model without the wrappers of data parallelism and torch.compile."""
    inner = model.module if isinstance(model, WRAPPERS) else getattr(model, "_orig_mod", None)
    return model if inner is None else bare(inner)


def arguments_of(model: nn.Module) -> tuple[list[str], list[str], bool]:
    """The names that its forward takes, those that are optional inputs, and whether it takes any other name."""
    forward: Any = bare(model).forward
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
