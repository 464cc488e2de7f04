"""Which examples an estimator uses, and in which groups.

The chunks of a group go through the model one by one, since a collate_fn may have padded or sorted each in its own way.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from itertools import chain, groupby
from typing import Any, Literal

import torch
from torch import Generator, Tensor
from torch.utils import _pytree as pytree
from torch.utils import data as torch_data
from torch.utils.data import DataLoader, Dataset, IterableDataset, StackDataset, TensorDataset, default_collate

from ewc_nb.engine.batches import as_inputs, chunks_of, fields_of, length_of
from ewc_nb.engine.classifier import Classifier
from ewc_nb.engine.estimators import Batched, Estimator, PerExample
from ewc_nb.engine.inputs import Chunk, Column, tensors_in

EMPTY = "The data is empty, or shorter than the batch of a loader with drop_last=True."
COLLATED = 64  # examples at a time, of a Dataset that comes without a loader
MOST_BYTES_HELD = 2**31  # to shuffle a loader that does not shuffle
MOST_BYTES_JOINED = 2**28  # at a time, since they are held twice meanwhile


def form_of(data: Any) -> Literal["batch", "dataset", "stream", "loader"]:
    """A data set gives single examples by number, and a stream one after another. A loader gives batches."""
    if isinstance(data, list) and could_be_several(data):
        raise TypeError(
            "A list could hold examples, batches, or the fields of one batch. "
            "Pass DataLoader(examples), iter(batches), or the tuple (x, y)."
        )
    if isinstance(data, Mapping | Sequence) or hasattr(data, "ndim"):
        return "batch"
    if isinstance(data, IterableDataset):
        return "stream"
    if hasattr(data, "__getitem__") and isinstance(data, Sized):
        return "dataset"
    return "loader" if isinstance(data, Iterable) else "batch"


def could_be_several(entries: list[Any]) -> bool:
    """Whether a list is anything but [x] or [x, y], which is how a DataLoader gives a batch."""
    if len(entries) == 2 and all(hasattr(entry, "dtype") for entry in entries):
        x, y = entries
        return bool(x.dtype == y.dtype and x.ndim > 1 and x.shape[1:] == y.shape[1:])
    is_nested = len({type(entry) for entry in entries}) == 1 and isinstance(entries[0], list | tuple | Mapping)
    return is_nested or len(entries) > 2


def as_dataset(batch: Any, dtype: torch.dtype) -> Dataset[Any]:
    """A data set of one batch's examples, which a loader collates into the same fields."""
    whole = as_inputs(batch if fields_of(batch) else [batch], "data", length_of(batch), dtype, columns=set())
    fields = {key: field for key, field in fields_of(whole).items() if field is not None}
    for key, field in fields.items():
        if not isinstance(field, Tensor | Column) or length_of(field) is None:
            raise ValueError(f"data[{key!r}] has no row for each example. Leave it out, or give the function a loader.")
    if isinstance(batch, Mapping):
        return StackDataset(**{key: list(f) if isinstance(f, Column) else f for key, f in fields.items()})
    return TensorDataset(*(torch.as_tensor(list(f)) if isinstance(f, Column) else f for f in fields.values()))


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


def only_stacks(loader: Any) -> bool:
    """Whether it does no more than stack its examples, so that those of two batches may go through a model together."""
    is_plain = type(loader) is DataLoader and loader.batch_size is not None
    return is_plain and loader.collate_fn is default_collate


def draw_order(estimator: Estimator, count: int, generator: Generator | None) -> Tensor | None:
    """The row numbers that the estimator uses, on the CPU. None is all of them, as they come."""
    return torch.randperm(count, generator=generator, device="cpu")[: estimator.n] if estimator.shuffle else None


def read_examples(
    data: Any, classifier: Classifier, estimator: Estimator, generator: Generator | None
) -> tuple[Iterator[list[Chunk]], int | None]:
    """The examples that the estimator uses, and about how many the data has, if that can be known.

    Each list is one of the estimator's batches of b, or if it has none, one chunk.
    """
    if type(data) is TensorDataset:
        data = data.tensors  # slicing is far quicker than collating
    form = form_of(data)
    if form == "batch":
        batches: Any = [data]
    elif form == "dataset":
        order = draw_order(estimator, len(data), generator)
        size = COLLATED if isinstance(estimator, PerExample) else min(estimator.b, 2 * COLLATED)
        batches = DataLoader(data, size, sampler=None if order is None else order.tolist())
    else:
        batches = DataLoader(data, COLLATED) if form == "stream" else data
    sampler = getattr(batches, "sampler", None)
    count = len(sampler) if isinstance(sampler, Sized) and getattr(batches, "batch_size", None) else None
    comes_shuffled = is_shuffled(batches)
    may_join = only_stacks(batches)

    chunks: Iterable[Chunk] = chunks_of(batches, classifier)
    if form == "batch":
        chunks = list(chunks)
        count = sum(map(len, chunks))
        order = draw_order(estimator, count, generator)
        if count and order is not None:
            whole = chunks[0]
            size = len(order) if isinstance(estimator, PerExample) else estimator.b
            chunks = (whole[rows.tolist()] for rows in order.split(size))
    elif form != "dataset" and estimator.n:
        chunks = subset(chunks, estimator.n, comes_shuffled, generator)
    elif form != "dataset" and isinstance(estimator, Batched) and estimator.shuffle:
        if comes_shuffled:
            return in_batches(chunks, estimator.b, generator, shuffle=True), count
        return in_random_batches(chunks, estimator.b, generator, may_join), count
    if isinstance(estimator, PerExample):
        return ([chunk] for chunk in chunks), count
    return in_batches(chunks, estimator.b, generator, shuffle=False), count


def subset(chunks: Iterable[Chunk], n: int, shuffled: bool, generator: Generator | None) -> list[Chunk]:
    """n examples drawn without replacement: each example gets a random key, and the n smallest keys are kept."""
    kept: list[tuple[list[float], Chunk]] = []
    smallest: list[float] = []
    for chunk in chunks:
        new = torch.rand(len(chunk), dtype=torch.float64, generator=generator, device="cpu").tolist()
        smallest = sorted(smallest + new)[:n]
        candidates = [*kept, (new, chunk)]
        kept = []
        for keys, held in candidates:
            if keys is new or max(keys) > smallest[-1]:
                rows = [row for row, key in enumerate(keys) if key <= smallest[-1]]
                keys = [keys[row] for row in rows]
                held = held[rows]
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
        count = len(chunk)
        order = torch.randperm(count, generator=generator, device="cpu").tolist() if shuffle else range(count)
        start = 0
        while start < count:
            stop = min(count, start + room)
            room -= stop - start
            # Rows that wait for the next chunk are copied, since a loader may write that into the same memory.
            batch.append(chunk[sorted(order[start:stop]) if shuffle or room else slice(start, stop)])
            if not room:
                yield batch
                batch = []
                room = b
            start = stop
    if batch:
        yield batch


def outline(chunk: Chunk) -> object:
    """Equal for chunks that can be joined: their fields have the same places and shapes, and none is shared."""

    def of_field(field: Any) -> object:
        if isinstance(field, Tensor) and field.ndim:
            return field.shape[1:]
        return Column if isinstance(field, Column) else object()

    fields, places = pytree.tree_flatten((chunk.x, chunk.y))
    return places, list(map(of_field, fields))


def joined(chunks: list[Chunk]) -> Chunk:
    def of_field(*parts: Any) -> Any:
        return torch.cat(parts) if isinstance(parts[0], Tensor) else Column(chain(*parts))

    return Chunk(*pytree.tree_map(of_field, *((chunk.x, chunk.y) for chunk in chunks))) if chunks[1:] else chunks[0]


def in_random_batches(
    chunks: Iterable[Chunk], b: int, generator: Generator | None, may_join: bool
) -> Iterator[list[Chunk]]:
    """b examples at a time, from anywhere: all the chunks are held in memory.

    may_join: whether to join neighbouring chunks. A batch costs one pass for each chunk that it draws from.
    """

    def copies() -> Iterator[tuple[object, Chunk]]:
        size = 0
        for number, chunk in enumerate(chunks):
            size += sum(t.nbytes for t in tensors_in((chunk.x, chunk.y)))
            if size > MOST_BYTES_HELD:
                raise ValueError(
                    "BATCHED needs the examples in a random order, and these are too many to shuffle in memory. Pass a "
                    f"DataLoader with shuffle=True, or Batched({b}, shuffle=False) if their order is random already."
                )
            yield (outline(chunk), size // MOST_BYTES_JOINED) if may_join else number, chunk[list(range(len(chunk)))]

    held = [joined([chunk for _, chunk in run]) for _, run in groupby(copies(), key=lambda pair: pair[0])]
    places = [(k, row) for k, chunk in enumerate(held) for row in range(len(chunk))]
    order = torch.randperm(len(places), generator=generator, device="cpu").tolist()
    for start in range(0, len(order), b):
        by_chunk = groupby(sorted(places[i] for i in order[start : start + b]), key=lambda place: place[0])
        yield [held[k][[row for _, row in rows]] for k, rows in by_chunk]
