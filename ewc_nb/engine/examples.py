"""Read data in any of its forms, and choose how an estimator draws its examples from it."""

from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from typing import Any, Literal

import torch
from torch import Generator, Tensor
from torch.utils import data as torch_data
from torch.utils.data import DataLoader, Dataset, IterableDataset, StackDataset, TensorDataset, default_collate

from ewc_nb.engine.batches import as_inputs, chunks_of, fields_of, length_of
from ewc_nb.engine.classifier import Classifier
from ewc_nb.engine.drawing import in_batches, in_random_batches, subset
from ewc_nb.engine.estimators import Batched, Estimator, PerExample
from ewc_nb.engine.inputs import Chunk, Column

EMPTY = "The data is empty, or shorter than the batch of a loader with drop_last=True."
COLLATED = 64  # examples at a time, of a Dataset that comes without a loader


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
        by_name: dict[str, Any] = {key: list(f) if isinstance(f, Column) else f for key, f in fields.items()}
        return StackDataset(**by_name)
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
