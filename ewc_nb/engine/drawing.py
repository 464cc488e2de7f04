"""Draw a subset of a stream of chunks, or batches of b.

The chunks of a batch go through the model one by one, since a collate_fn may have padded or sorted each in its own way.
"""

from collections.abc import Iterable, Iterator
from itertools import chain, groupby
from typing import Any

import torch
from torch import Generator, Tensor
from torch.utils import _pytree as pytree

from ewc_nb.engine.inputs import Chunk, Column, tensors_in

MOST_BYTES_HELD = 2**31  # to shuffle a loader that does not shuffle
MOST_BYTES_JOINED = 2**28  # at a time, since they are held twice meanwhile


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
