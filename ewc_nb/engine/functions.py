"""Run a user's own function(model, loader) where an estimator would go."""

import copy
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from functools import cached_property
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset, IterableDataset, TensorDataset

from ewc_nb.engine.batches import fields_of, label_key
from ewc_nb.engine.classifier import Classifier
from ewc_nb.engine.estimators import Fisher, name_of
from ewc_nb.engine.examples import EMPTY, as_dataset, form_of
from ewc_nb.engine.inputs import rebuilt
from ewc_nb.engine.isolation import seeded
from ewc_nb.engine.matching import matched_to
from ewc_nb.engine.rounding import all_finite, at_least_float32

BATCH_SIZE = 128  # for data that comes without a loader, if the function's result does not depend on it


class TaskView(nn.Module):
    """The model under its own parameter names, returning only the task's logits."""

    def __init__(self, classifier: Classifier) -> None:
        super().__init__()
        self.classifier = classifier
        for key in ("_modules", "_parameters", "_buffers", "training"):
            vars(self)[key] = vars(classifier.model)[key]

    def train(self, mode: bool = True) -> Self:
        self.classifier.model.train(mode)
        return super().train(mode)

    def forward(self, x: Any) -> Tensor:
        inputs = x if self.classifier.forward else matched_to(self.classifier.model, x)
        return self.classifier.chosen(self.classifier.output(inputs))


class TaskLoader:
    """The user's loader, with each batch unpacked, and its labels counted from 0 within the task."""

    def __init__(self, data: Any, classifier: Classifier) -> None:
        self.data = data
        self.classifier = classifier

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "data"), name)

    def __len__(self) -> int:
        return len(self.data)

    def __iter__(self) -> Iterator[Any]:
        return map(self.adapted, self.data)

    @cached_property
    def dataset(self) -> Any:
        dataset = self.data.dataset
        if type(dataset) is TensorDataset and self.classifier.unpack is None:
            return TensorDataset(*self.adapted(dataset.tensors))
        if isinstance(dataset, IterableDataset):
            return list(map(self.adapted, dataset))
        return TaskExamples(dataset, self.adapted)

    def adapted(self, batch: Any) -> Any:
        if self.classifier.unpack is not None and batch is not None:
            batch = self.classifier.unpack(batch)
        fields = fields_of(batch)
        key = label_key(batch)
        if self.classifier.classes is None or fields.get(key) is None:
            return batch
        y = torch.as_tensor(fields[key])
        columns = self.classifier.columns(y, (y.numel(), 0)).view(y.shape).to(y.device)
        return rebuilt(type(batch), fields | {key: int(columns) if isinstance(fields[key], int) else columns})


class TaskExamples(Dataset[Any]):
    """A data set with a function applied to each example."""

    def __init__(self, dataset: Any, adapted: Callable[[Any], Any]) -> None:
        self.dataset = dataset
        self.adapted = adapted

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, i: int) -> Any:
        return self.adapted(self.dataset[i])


class OurLoader(DataLoader[Any]):
    """Notes whether its batch size is used, as it is by `for` and `len`."""

    size_used = False

    def __getattribute__(self, name: str) -> Any:
        if name in ("batch_size", "batch_sampler"):
            self.size_used = True
        return super().__getattribute__(name)


def by_name(result: Any, model: nn.Module, who: str) -> Fisher:
    """What a function returned, as tensors by name: from a mapping, a list in parameter order or a flat vector."""
    theta = {name: p for name, p in model.named_parameters() if p.requires_grad}
    if isinstance(result, Tensor) and result.shape == (sum(p.numel() for p in theta.values()),):
        parts = result.split([p.numel() for p in theta.values()])
        result = [part.view_as(p) for part, p in zip(parts, theta.values(), strict=True)]
    if not isinstance(result, Iterable) or isinstance(result, Tensor | str):
        raise TypeError(f"{who} returned {type(result).__name__}. It must return tensors by name, or in a list.")
    if not isinstance(result, Mapping):
        items = list(result)
        everything = dict(model.named_parameters())
        if all(isinstance(item, tuple) and len(item) == 2 for item in items):
            result = dict(items)
        elif len(items) in (len(theta), len(everything)):
            result = dict(zip(theta if len(items) == len(theta) else everything, items, strict=True))
        else:
            raise ValueError(f"{who} returned {len(items)} tensors for {len(theta)} parameters.")
    fisher = {}
    for name, p in theta.items():
        if not hasattr(result.get(name), "shape"):
            raise ValueError(f"{who} returned no tensor for the parameter {name}.")
        f = torch.as_tensor(result[name]).detach()
        if f.shape != p.shape:
            raise ValueError(f"{who} returned the shape {tuple(f.shape)} for {name}, which has {tuple(p.shape)}.")
        if not all_finite(f):
            raise FloatingPointError(f"{who} returned values for {name} that are not finite.")
        if (f < 0).any():
            raise ValueError(f"{who} returned negative values for {name}, but a Fisher is a mean of squares.")
        fisher[name] = f.to(p.device, at_least_float32(p.dtype), copy=True)
    return fisher


def run_function(function: Callable[..., Any], classifier: Classifier, data: Any, seed: int | None) -> Fisher:
    """The function gets a copy of the model, in the model's current mode, and may do with it what it likes."""

    def run(loader: Any) -> Fisher:
        model = copy.deepcopy(classifier.model)
        if classifier.classes is not None or classifier.forward is not None:
            model = TaskView(Classifier(model, classifier.classes, classifier.forward))
        if classifier.classes is not None or classifier.unpack is not None:
            loader = TaskLoader(loader, classifier)
        return by_name(function(model, loader), classifier.model, name_of(function))

    form = form_of(data)
    if form == "batch":
        data = as_dataset(data, classifier.dtype)
    is_counted = isinstance(data, Sized) and not isinstance(getattr(data, "dataset", data), IterableDataset)
    if is_counted and not len(data):
        raise ValueError(EMPTY)
    if form == "loader":
        return run(data)
    # Any batch size is our invention. If the function uses it, a second one must give the same result.
    seed = int(torch.randint(2**31, (), device="cpu")) if seed is None else seed
    loader = OurLoader(data, BATCH_SIZE)
    loader.size_used = False
    with seeded(seed):
        fisher = run(loader)
    if not loader.size_used:
        return fisher
    smaller = min(BATCH_SIZE, BATCH_SIZE if form == "stream" else len(data)) // 2
    with seeded(seed):
        other = run(DataLoader(data, max(1, smaller)))
    difference = sum(float((f - other[name]).abs().sum()) for name, f in fisher.items())
    if difference > 0.01 * sum(float(f.sum()) for f in fisher.values()):
        raise ValueError(
            f"What {name_of(function)} returns depends on the batch size, and the data has none. Pass a loader with "
            "the batch size that this code trains with, as in DataLoader(TensorDataset(x, y), batch_size=32)."
        )
    return fisher
