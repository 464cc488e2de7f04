"""Loaders for a user's own estimator."""

from collections.abc import Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader, RandomSampler, StackDataset, TensorDataset

from ewc_nb.core.tasks import Pair


class Shuffled(RandomSampler):
    """RandomSampler's draws. It makes them on the default device with a CPU generator, which fails on a GPU."""

    def __iter__(self) -> Iterator[int]:
        with torch.device("cpu"):
            return iter(list(super().__iter__()))


def make_loader(dataset: Any, size: int, shuffle: bool) -> DataLoader[Any]:
    """A DataLoader that can also shuffle where the default device is a GPU."""
    return DataLoader(dataset, size, sampler=Shuffled(dataset) if shuffle else None)


def loader_of(pair: Pair, batch_size: int) -> DataLoader[Any]:
    """Shuffled batches (x, y) of these inputs and labels."""
    x, y = pair
    dataset: Any = StackDataset(StackDataset(**x), y) if isinstance(x, dict) else TensorDataset(x, y)  # type: ignore[arg-type]
    return make_loader(dataset, batch_size, shuffle=True)
