"""Small pairs of tasks for the first lessons: two for a model with two weights, and two made of digits."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.utils.data import TensorDataset

from ewc_nb.core.seeds import generator_for
from ewc_nb.experiments.data import Split
from ewc_nb.experiments.devices import get_device


def toy_tasks(seed: int = 0, aligned: bool = False) -> dict[str, tuple[Tensor, Tensor]]:
    """Tasks "A" and "B" for a logistic unit, each a pair: inputs of shape (200, 2), and 200 labels that are 0.0 or 1.0.

    Each task's inputs lie along a line of their own. One pair of weights made the labels of both.

    seed: chooses the inputs and the labels.
    aligned: A's line is the first axis, so that A depends on the first weight alone. Otherwise A's valley is tilted.
    """
    generator = torch.Generator().manual_seed(seed)
    truth = torch.tensor([2.0, -7.0] if aligned else [4.0, -4.0], dtype=torch.float64, device="cpu")
    angles = {"A": 0, "B": 35} if aligned else {"A": 25, "B": 65}  # of each line, in degrees
    width = 0.05 if aligned else 0.2  # the inputs' spread across their line
    tasks = {}
    for name, degrees in angles.items():
        cos = math.cos(math.radians(degrees))
        sin = math.sin(math.radians(degrees))
        axes = truth.new_tensor([[2 * cos, 2 * sin], [-width * sin, width * cos]])
        x = torch.randn(200, 2, generator=generator, dtype=torch.float64, device="cpu") @ axes
        tasks[name] = x, torch.bernoulli((x @ truth).sigmoid(), generator=generator)
    return tasks


@dataclass(frozen=True)
class DigitTask:
    """Two data sets of pairs (x, y): an image as 64 numbers from 0 to 1, and its digit."""

    train: TensorDataset
    test: TensorDataset


def permuted_digits(seed: int = 0, device: str | None = None) -> tuple[DigitTask, DigitTask]:
    """Returns task A, the 8×8 digits 0 to 4, and task B, the same images with their pixels in one other order.

    Each has the data sets `train`, with 320 pairs (x, y), and `test`, with 261. An x has the shape (64,).

    seed: chooses the order of B's pixels, and the training images.
    device: such as "cpu" or "cuda". None is CUDA where there is one.
    """
    data = Split("digits").load()
    place = get_device(device)
    generator = generator_for(seed, "permuted digits")
    pixel_order = torch.randperm(64, generator=generator, device="cpu")
    (x, y), (test_x, test_y) = [(images[labels < 5], labels[labels < 5]) for images, labels in (data.train, data.test)]
    indices = torch.randperm(len(x), generator=generator, device="cpu")[:320]

    def task(pixels: Tensor) -> DigitTask:
        train = TensorDataset(x[indices][:, pixels].to(place), y[indices].to(place))
        test = TensorDataset(test_x[:, pixels].to(place), test_y.to(place))
        return DigitTask(train, test)

    return task(torch.arange(64, device="cpu")), task(pixel_order)
