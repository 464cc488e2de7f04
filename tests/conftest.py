import os
import shutil
from contextlib import nullcontext

import pytest
import torch

import standin
from ewc_nb.engine.isolation import full_precision
from ewc_nb.experiments.devices import available_devices
from ewc_nb.experiments.downloads import data_folder

NEEDS = {
    "data": (
        lambda: (data_folder() / "MNIST").is_dir() and any(data_folder().glob("cifar*")),
        "MNIST and CIFAR-10 are missing: run `make data`",
    ),
    "browser": (lambda: shutil.which("chromium"), "chromium is not on PATH"),
    "conda": (lambda: shutil.which("micromamba"), "micromamba is not on PATH"),
}
QUIET = [
    *("--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"),
    *("--no-first-run", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"),
]


def pytest_addoption(parser):
    parser.addoption("--device", help="for the tests marked gpu: cuda, mps, standin and so on")


def pytest_configure(config):
    if not (config.option.device or "").startswith("cuda"):
        os.environ["CUDA_VISIBLE_DEVICES"] = "-1"  # so that the tests are the same on a machine with a card
    if config.option.device == "standin" and standin.COMPILER:
        standin.register()


def pytest_generate_tests(metafunc):
    if "device" in metafunc.fixturenames:
        name = metafunc.config.option.device or "none"
        metafunc.parametrize(
            "device", [name, "standin-without-float64"] if name == "standin" else [name], indirect=True
        )


def pytest_collection_modifyitems(items):
    """The installs take minutes each. At the end of the queue they would leave the other core idle."""
    items.sort(key=lambda item: item.get_closest_marker("install") is None)


def missing(reason, required):
    """The full CI run brings the data, the browser and the compiler, so a skip there would hide a broken set-up."""
    (pytest.fail if required and os.environ.get("EWC_NB_NO_SKIPS") else pytest.skip)(reason)


def pytest_runtest_setup(item):
    for marker, (present, reason) in NEEDS.items():
        if item.get_closest_marker(marker) and not present():
            missing(reason, required=marker != "conda")
    name = item.config.option.device
    if item.get_closest_marker("gpu") and name is None:
        pytest.skip("needs a second device: run `make gpu`")
    if item.get_closest_marker("gpu") and name not in available_devices():
        missing("the stand-in device needs g++" if name == "standin" else f"there is no {name} device", required=True)


@pytest.fixture
def device(request, monkeypatch):
    name, _, lacks = request.param.partition("-")
    if name == "standin":
        standin.configure(float64=not lacks)
    # By default cuDNN keeps three digits, and may add in any order. Training amplifies both past the tests' tolerances.
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)
    with full_precision if name == "cuda" else nullcontext():
        yield name


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def scratch_folder(tmp_path_factory, monkeypatch):
    """Widgets save their runs in the working folder."""
    monkeypatch.chdir(tmp_path_factory.mktemp("cwd"))


@pytest.fixture
def page():
    """A projector's screen in Chromium, which can reach loopback alone."""
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=QUIET)
        page = browser.new_page(viewport={"width": 1280, "height": 720})
        page.set_default_timeout(180_000)
        yield page
        browser.close()
