"""Downloads from a server on loopback that misbehaves, and the two forms of CIFAR-10."""

import gzip
import hashlib
import io
import pickle
import tarfile
import threading
import time
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest
import sklearn.datasets
import torch
from PIL import Image
from torchvision.datasets import CIFAR10, MNIST

from ewc_nb.cli import main
from ewc_nb.experiments import downloads
from ewc_nb.experiments.data import Split, load_data, read_digits
from ewc_nb.experiments.presets import PRESETS
from ewc_nb.lessons.widgets.sweep import SweepWidget

PIXELS = np.random.default_rng(0).integers(256, size=(20, 3, 32, 32), dtype=np.uint8)
LABELS = sorted(list(range(10)) * 2)
BATCH = pickle.dumps({"data": PIXELS.reshape(20, -1), "labels": LABELS, "label_names": list("abcdefghij")})


def md5(content):
    return hashlib.md5(content).hexdigest()


def made_up_archive():
    with tarfile.open(fileobj=(file := io.BytesIO()), mode="w:gz") as tar:
        member = tarfile.TarInfo(f"{CIFAR10.base_folder}/batch")
        member.size = len(BATCH)
        tar.addfile(member, io.BytesIO(BATCH))
    return file.getvalue()


FILES = {"/cifar": made_up_archive(), "/digits.gz": gzip.compress(b"made-up digits" * 99)}


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        fault, content = self.server.fault, FILES.get(self.path)
        self.server.asked.append(self.path)
        if content is None or fault == "missing":
            return self.send_error(404)
        self.send_response(200)
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write({None: content, "wrong": content[::-1]}.get(fault, content[:1024]))
        if fault == "stall":
            self.server.over.wait(60)

    def log_message(self, *args):
        pass


@pytest.fixture
def server(tmp_path, monkeypatch):
    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.fault, server.asked, server.over = None, [], threading.Event()
    url, sums = f"http://127.0.0.1:{server.server_port}/", [["batch", md5(BATCH)]]
    monkeypatch.setenv("EWC_NB_DATA", str(tmp_path))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    meta = {"filename": "batch", "key": "label_names", "md5": md5(BATCH)}
    for owner, changes in (
        (
            CIFAR10,
            {
                "url": url + "cifar",
                "tgz_md5": md5(FILES["/cifar"]),
                "train_list": sums,
                "test_list": sums,
                "meta": meta,
            },
        ),
        (MNIST, {"mirrors": [url + "gone/", url], "resources": [("digits.gz", md5(FILES["/digits.gz"]))]}),
        (downloads, {"MNIST_FILES": {"digits": md5(gzip.decompress(FILES["/digits.gz"]))}}),
    ):
        for key, value in changes.items():
            monkeypatch.setattr(owner, key, value)
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    yield server
    server.over.set()
    server.shutdown()
    server.server_close()


def test_one_command_gets_both_then_only_what_is_damaged(server, tmp_path, capsys):
    assert main(["download"]) == 0
    assert server.asked == ["/gone/digits.gz", "/digits.gz", "/cifar"]
    assert "100%" in capsys.readouterr().err
    server.asked.clear()
    for path in (tmp_path / "MNIST/raw").iterdir():
        path.write_text("damaged")
    assert main(["download"]) == 0
    assert server.asked == ["/gone/digits.gz", "/digits.gz"]


@pytest.mark.parametrize(
    ("fault", "cause"),
    [("stall", "timed out"), ("short", "IncompleteRead"), ("wrong", "MD5 hash of downloaded file"), ("missing", "404")],
)
def test_a_failure_says_which_file_to_put_where(server, tmp_path, capsys, monkeypatch, fault, cause):
    server.fault = fault
    if fault == "stall":
        monkeypatch.setattr(downloads, "TIMEOUT", 0.3)
    assert main(["download", "cifar10"]) == 1
    said, place = capsys.readouterr().err, tmp_path / "cifar-10-python.tar.gz"
    assert cause in said
    assert f"put it at {place}" in said
    assert list(tmp_path.iterdir()) == []
    place.write_bytes(FILES["/cifar"])
    assert main(["download", "cifar10"]) == 0


def test_both_forms_of_cifar_give_the_same_images_and_say_which_they_are(server, tmp_path, monkeypatch):
    preset = replace(PRESETS["cifar10"], tasks=Split("cifar10", 1, 1))
    (tmp_path / "cifar-10-python.tar.gz").write_bytes(FILES["/cifar"])
    official = load_data(preset)
    for part in ("train", "test"):
        for i, (image, label) in enumerate(zip(PIXELS, LABELS, strict=True)):
            (folder := tmp_path / f"other/cifar10/{part}/{label}").mkdir(parents=True, exist_ok=True)
            Image.fromarray(image.transpose(1, 2, 0)).save(folder / f"{i:02}.png")
    monkeypatch.setenv("EWC_NB_DATA", str(tmp_path / "other"))
    folders = load_data(preset)
    assert official.fingerprint == folders.fingerprint.replace("image-folders", "official") != folders.fingerprint
    assert torch.equal(folders.train[0], torch.tensor(PIXELS[::2]) / 255)
    assert server.asked == []


def test_digits_load_with_the_int32_labels_of_windows(monkeypatch):
    images, labels = sklearn.datasets.load_digits(return_X_y=True)
    monkeypatch.setattr(sklearn.datasets, "load_digits", lambda return_X_y: (images, labels.astype("int32")))
    assert [y.dtype for _, y in read_digits()] == [torch.long] * 2


def test_a_widget_downloads_with_progress_and_can_be_cancelled(server, tmp_path):
    server.fault = "stall"
    widget = SweepWidget("cifar10")
    widget.download_button.click()
    while widget.busy and not widget.worker.done:
        time.sleep(0.01)
    widget.show_progress()
    assert widget.status.value.startswith("Downloading cifar-10-python.tar.gz")
    assert widget.progress.value == 1024 / len(FILES["/cifar"])
    widget.cancel_button.click()
    widget.wait()
    assert widget.status.value.startswith("Cancelled")
