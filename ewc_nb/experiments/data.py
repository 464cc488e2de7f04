"""The presets' images: read them from the data folder."""

import hashlib
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from ewc_nb.core.tasks import Pair
from ewc_nb.experiments.downloads import data_folder, require_data
from ewc_nb.experiments.experiment import Experiment
from ewc_nb.experiments.tasks import Data, split_tasks, users_data

CLASSES = 10  # in each of the three data sets
CIFAR_MEANS = (0.4914, 0.4822, 0.4465)  # of red, green and blue, as the paper's code has them
CIFAR_DEVIATIONS = (0.2470, 0.2435, 0.2616)
PARTS = ("train", "test")
DIGITS_PER_CLASS = 128  # so that BATCHED has no short last batch, which would dominate with so few examples


@dataclass(frozen=True)
class Split:
    """An experiment's `tasks`: digits, mnist or cifar10 in five pairs of classes. None takes all the images."""

    dataset_name: str
    train_per_class: int | None = None
    test_per_class: int | None = None
    standardise: bool = False  # each of CIFAR-10's channels. Otherwise the pixels lie between 0 and 1.

    def __post_init__(self) -> None:
        if self.dataset_name not in ("digits", "mnist", "cifar10"):
            raise ValueError(f"There is no data set {self.dataset_name!r}. Choose digits, mnist or cifar10.")

    def load(self) -> Data:
        """The images, which are flat for the dense networks. It never downloads."""
        with torch.device("cpu"):  # whatever the default device is
            per_class = self.train_per_class, self.test_per_class
            return read_images(self.dataset_name, per_class, self.standardise, data_folder())

    def __call__(self, seed: int) -> list[tuple[Pair, Pair, list[int]]]:
        return [(task.train, task.test, task.classes) for task in split_tasks(self.load(), seed)]


def first_of_each_class(y: Tensor, count: int | None) -> Tensor:
    """True for the first `count` labels of each class. None keeps them all."""
    place = (y[:, None] == torch.arange(CLASSES)).cumsum(0).gather(1, y[:, None])[:, 0]
    return place <= (count or len(y))


def read_digits() -> list[Pair]:
    """The training and test sets of scikit-learn's 8×8 digits, with pixels from 0 to 16."""
    from sklearn.datasets import load_digits

    images, labels = load_digits(return_X_y=True)
    order = np.random.RandomState(0).permutation(len(labels))  # they come sorted by writer
    x = torch.tensor(images[order], dtype=torch.uint8)
    y = torch.tensor(labels[order], dtype=torch.long)
    train = first_of_each_class(y, DIGITS_PER_CLASS)
    return [(x[train], y[train]), (x[~train], y[~train])]


def read_mnist(folder: Path) -> list[Pair]:
    from torchvision.datasets import MNIST

    require_data("mnist")
    parts = (MNIST(folder, train) for train in (True, False))
    return [(part.data.flatten(1), part.targets) for part in parts]


def read_cifar10(folder: Path) -> list[Pair]:
    from torchvision.datasets import CIFAR10

    require_data("cifar10")
    parts = (CIFAR10(folder, train) for train in (True, False))
    return [(torch.tensor(part.data).permute(0, 3, 1, 2), torch.tensor(part.targets)) for part in parts]


def read_image_folder(folder: Path, per_class: int | None) -> Pair:
    """The first images of each class, from a folder that has a subfolder for each."""
    from torchvision.datasets import ImageFolder

    found = ImageFolder(folder)
    if len(found.classes) != CLASSES:
        raise ValueError(f"{folder} must hold a folder for each of {CLASSES} classes, but has {len(found.classes)}.")
    y = torch.tensor(found.targets)
    indices = first_of_each_class(y, per_class).nonzero()[:, 0]
    images = [np.asarray(found[i][0]) for i in indices.tolist()]
    if any(image.shape != (32, 32, 3) for image in images):
        raise ValueError(f"The images in {folder} must all be 32×32.")
    return torch.tensor(np.stack(images)).permute(0, 3, 1, 2), y[indices]


@lru_cache(maxsize=3)
def read_images(dataset: str, per_class: tuple[int | None, int | None], standardise: bool, folder: Path) -> Data:
    """A data set, as `Split` describes it. per_class: the most training and test images of each class."""
    official = any((folder / name).exists() for name in ("cifar-10-batches-py", "cifar-10-python.tar.gz"))
    if dataset == "digits":
        source = "digits"
        parts = read_digits()
    elif dataset == "mnist":
        source = "mnist"
        parts = read_mnist(folder)
    elif official or not (folder / "cifar10").is_dir():
        source = "cifar10-official"
        parts = read_cifar10(folder)
    else:
        source = "cifar10-image-folders"
        parts = [read_image_folder(folder / "cifar10" / part, n) for part, n in zip(PARTS, per_class, strict=True)]
    digest = hashlib.sha256()
    scaled = []
    for (x, y), count in zip(parts, per_class, strict=True):
        keep = first_of_each_class(y, count)
        x = x[keep]
        y = y[keep].long()
        digest.update(x.numpy().tobytes() + y.numpy().tobytes())
        x = x.float().div_(16 if dataset == "digits" else 255)
        if standardise:
            x.sub_(torch.tensor(CIFAR_MEANS)[:, None, None]).div_(torch.tensor(CIFAR_DEVIATIONS)[:, None, None])
        scaled.append((x, y))
    return Data(scaled[0], scaled[1], f"{source}:{digest.hexdigest()[:12]}")


def load_data(experiment: Experiment) -> Data:
    """The experiment's data, on the CPU. The seeds of a `Split` share one copy of its images."""
    data = experiment.tasks.load() if isinstance(experiment.tasks, Split) else users_data(experiment.tasks)
    return replace(data, hold_out=experiment.hold_out) if experiment.hold_out else data
