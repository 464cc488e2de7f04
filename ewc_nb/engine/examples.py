"""Which examples an estimator uses, and in which groups.

A chunk may be cut into smaller ones, but two are never joined: a collate_fn may have padded or sorted each in its own
way.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from itertools import groupby
from typing import Any

import torch
from torch import Generator, Tensor
from torch.utils import data as torch_data
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

from ewc_nb.engine.batches import chunks_of, length_of
from ewc_nb.engine.estimators import Batched, Estimator, PerExample
from ewc_nb.engine.inputs import Chunk, Unpack, contents, count_rows, take

COLLATED = 64  # examples at a time, of a Dataset that comes without a loader
MOST_BYTES_HELD = 2**31  # to shuffle a loader that does not shuffle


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
