import os
import shutil

import pytest
import torch

from ewc_nb.experiments.download import data_folder

NEEDS = {
    "data": (
        lambda: (data_folder() / "MNIST").is_dir() and any(data_folder().glob("cifar*")),
        "MNIST and CIFAR-10 are missing: run `ewc-nb download`",
    ),
    "browser": (lambda: shutil.which("chromium"), "chromium is not on PATH"),
    "conda": (lambda: shutil.which("micromamba"), "micromamba is not on PATH"),
    "gpu": (torch.cuda.is_available, "there is no CUDA device"),
}


def pytest_runtest_setup(item):
    for marker, (present, reason) in NEEDS.items():
        if item.get_closest_marker(marker) and not present():
            # The full CI run brings the data and the browser, so a skip there would hide a broken set-up.
            required = os.environ.get("EWC_NB_NO_SKIPS") and marker in ("data", "browser")
            (pytest.fail if required else pytest.skip)(reason)


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)
