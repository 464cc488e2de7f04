"""Download MNIST and CIFAR-10 ahead of time, and verify them."""

import os
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from platformdirs import user_cache_path

OnBytes = Callable[[str, int, int], None]  # told a file's name, its bytes so far and its size; may raise to stop

DATASETS = ("mnist", "cifar10")
MEGABYTES = {"mnist": 12, "cifar10": 170}
TIMEOUT = 30.0  # seconds of silence
MNIST_FILES = {  # unpacked, in MNIST/raw
    "train-images-idx3-ubyte": "6bbc9ace898e44ae57da46a324031adb",
    "train-labels-idx1-ubyte": "a25bea736e30d166cdddb491f175f624",
    "t10k-images-idx3-ubyte": "2646ac647ad5339dbf082846283269ea",
    "t10k-labels-idx1-ubyte": "27ae3e4e09519cfbb04c329615203637",
}


class MissingData(FileNotFoundError):
    """A data set is missing or damaged. A widget offers to download it, and the message tells anyone else how."""

    def __init__(self, dataset: str, state: str, paths: list[Path]) -> None:
        self.dataset = dataset
        self.state = state
        self.paths = paths
        # Not the command `ewc-nb`, which is only found while its environment is active.
        python = f'"{sys.executable}"' if " " in sys.executable else sys.executable
        super().__init__(self.advice(f"Run `{python} -m ewc_nb download {dataset}`"))

    def __reduce__(self) -> tuple[Any, ...]:  # for the way back from a cluster's worker
        return type(self), (self.dataset, self.state, self.paths)

    def advice(self, remedy: str) -> str:
        return (
            f"The {self.dataset} data is {self.state}. {remedy}, or put {', '.join(p.name for p in self.paths)} in "
            f"{self.paths[0].parent}. EWC_NB_DATA names another data folder."
        )


@dataclass(frozen=True)
class Archive:
    """One file to download."""

    urls: tuple[str, ...]
    md5: str
    path: Path
    contents: dict[Path, str]  # the checksum of each unpacked file


def data_folder() -> Path:
    return Path(os.environ.get("EWC_NB_DATA") or user_cache_path("ewc-nb")).expanduser()


def archives(dataset: str) -> list[Archive]:
    """Where torchvision gets the data and keeps it. Its own downloader has no time-out."""
    from torchvision.datasets import CIFAR10, MNIST

    if dataset == "mnist":
        raw = data_folder() / "MNIST" / "raw"
        return [
            Archive(
                tuple(m + name for m in MNIST.mirrors),
                md5,
                raw / name,
                {raw / name[:-3]: MNIST_FILES[name[:-3]]},
            )
            for name, md5 in MNIST.resources
        ]
    files = [*CIFAR10.train_list, *CIFAR10.test_list, (CIFAR10.meta["filename"], CIFAR10.meta["md5"])]
    contents = {data_folder() / CIFAR10.base_folder / name: md5 for name, md5 in files}
    return [Archive((CIFAR10.url,), CIFAR10.tgz_md5, data_folder() / CIFAR10.filename, contents)]


def unpacked(archive: Archive) -> bool:
    """Whether the files are there and right, after unpacking an archive that someone put in place."""
    from torchvision.datasets.utils import check_integrity, extract_archive

    if all(check_integrity(path, md5) for path, md5 in archive.contents.items()):
        return True
    if not check_integrity(archive.path, archive.md5):
        return False
    extract_archive(archive.path)
    return all(check_integrity(path, md5) for path, md5 in archive.contents.items())


def require_data(dataset: str) -> None:
    """Raise MissingData unless the data set is in the data folder, and intact."""
    lacking = [archive for archive in archives(dataset) if not unpacked(archive)]
    if lacking:
        damaged = any(path.exists() for archive in lacking for path in [archive.path, *archive.contents])
        raise MissingData(dataset, "damaged" if damaged else "missing", [archive.path for archive in lacking])


@dataclass
class ReportedProgress:
    """What pooch takes for a progress bar. It passes each step on to `on_bytes`."""

    name: str
    on_bytes: OnBytes
    total: int = 0  # pooch sets it
    done: int = 0

    def update(self, count: int) -> None:
        self.done = min(self.done + count, self.total)
        self.on_bytes(self.name, self.done, self.total)

    def reset(self) -> None:
        pass

    def close(self) -> None:
        pass


def fetch(url: str, archive: Archive, on_bytes: OnBytes | None) -> None:
    """Download one archive. It gets its name only once it is whole and its checksum is right."""
    import pooch

    pooch.get_logger().setLevel("WARNING")  # or it would also print a line under the widget
    name = archive.path.name
    progress = True if on_bytes is None else ReportedProgress(name, on_bytes)
    downloader = pooch.HTTPDownloader(progress, timeout=TIMEOUT)
    pooch.retrieve(url, f"md5:{archive.md5}", name, archive.path.parent, downloader=downloader)


def download(dataset: str, on_bytes: OnBytes | None = None) -> None:
    """Get what is missing or damaged, and verify the rest. `on_bytes` takes the place of the progress bar."""
    for archive in archives(dataset):
        if unpacked(archive):
            continue
        causes = []
        for url in archive.urls:
            try:
                fetch(url, archive, on_bytes)
                break
            except (OSError, ValueError) as error:  # the ValueError is for a wrong checksum
                causes.append(f"{url}: {error}")
        if not unpacked(archive):
            raise OSError(
                f"Could not download {archive.path.name} ({'; '.join(causes)}).\n"
                f"Get that file another way (MD5 {archive.md5}), put it at {archive.path}, and try again."
            )
