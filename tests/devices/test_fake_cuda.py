"""CUDA tensors without a card. They hold no values, but they take cuDNN's branches, which the stand-in does not."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torchvision
from PIL import Image
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode

from ewc_nb.core.training import batches
from ewc_nb.engine.isolation import evaluating
from ewc_nb.experiments import data as data_module
from ewc_nb.experiments.data import load_data
from ewc_nb.experiments.models import make_model
from ewc_nb.experiments.presets import PRESETS
from ewc_nb.experiments.tasks import split_tasks
from ewc_nb.sweeps.stack import right_answers, stack_of, train_stack

pytestmark = pytest.mark.skipif(not torch.backends.cudnn.is_available(), reason="this torch was built without CUDA")
LABELS = list(range(10)) * 2


@pytest.fixture
def made_up_images(tmp_path, monkeypatch, request):
    """Our own readers on made-up pixels, so that the tensors have the strides that real ones have."""
    monkeypatch.setenv("EWC_NB_DATA", str(tmp_path))
    monkeypatch.setattr(data_module, "require_data", lambda dataset: None)
    mnist = SimpleNamespace(data=torch.zeros(20, 28, 28, dtype=torch.uint8), targets=torch.tensor(LABELS))
    # torchvision keeps CIFAR-10 as a transposed view of the archive's rows.
    cifar = SimpleNamespace(data=np.zeros((20, 3, 32, 32), np.uint8).transpose(0, 2, 3, 1), targets=LABELS)
    monkeypatch.setattr(torchvision.datasets, "MNIST", lambda folder, train: mnist)
    monkeypatch.setattr(torchvision.datasets, "CIFAR10", lambda folder, train: cifar)
    if request.param == "image folders":
        for part in ("train", "test"):
            for number, label in enumerate(LABELS):
                folder = tmp_path / "cifar10" / part / str(label)
                folder.mkdir(parents=True, exist_ok=True)
                Image.new("RGB", (32, 32)).save(folder / f"{number}.png")


def fake(tensor):
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="cuda:0")


def move_to_fake_cuda(model):
    for module in model.modules():
        for name, p in module.named_parameters(recurse=False):
            module._parameters[name] = nn.Parameter(fake(p))
        for name, b in module.named_buffers(recurse=False):
            module._buffers[name] = fake(b)


CASES = [(name, "torchvision") for name in PRESETS] + [(name, "image folders") for name in PRESETS if "cifar" in name]


@pytest.mark.parametrize("runs", [1, 2])
@pytest.mark.parametrize(("name", "made_up_images"), CASES, indirect=["made_up_images"])
def test_a_presets_training_step_and_accuracy(name, made_up_images, runs, monkeypatch):
    # autograd's engine needs a real card, so a convolutional network's backward pass is left out.
    monkeypatch.setattr(torch.autograd, "grad", lambda loss, leaves: list(map(torch.zeros_like, leaves)))
    preset = replace(PRESETS[name], steps=1, batch=4)
    model = make_model(preset, 0)
    task = split_tasks(load_data(preset), 0)[0]
    rows = batches(task, preset, 0)
    with FakeTensorMode():
        move_to_fake_cuda(model)
        data = replace(task.data, train=tuple(map(fake, task.data.train)), test=tuple(map(fake, task.data.test)))
        task = replace(task, data=data, train_indices=fake(task.train_indices), test_indices=fake(task.test_indices))
        stack, steps = stack_of(model).repeated(runs), []
        train_stack(model, stack, task, fake(rows), preset.lr, steps.append)
        right = right_answers(model, stack, task, lambda steps: None)
    assert stack.weights.is_cuda
    assert steps == [runs]
    assert right.shape == (runs, len(task.test_indices))


def test_adams_count_of_steps_is_the_float32_that_cudas_kernel_reads():
    torch.set_default_dtype(torch.float64)
    try:
        assert stack_of(nn.Linear(2, 2)).repeated(2).step.dtype == torch.float32
    finally:
        torch.set_default_dtype(torch.float32)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("form", ["plain", "scripted", "traced"])
def test_cudnn_is_off_for_a_recurrent_layer_in_any_form(form, monkeypatch):
    forms = {
        "plain": lambda m: m,
        "scripted": torch.jit.script,
        "traced": lambda m: torch.jit.trace(m, torch.ones(1, 2)),
    }
    recurrent, dense = (nn.Sequential(forms[form](layer)) for layer in (nn.LSTM(2, 2), nn.Linear(2, 2)))
    monkeypatch.setattr(torch.Tensor, "is_cuda", True)
    with evaluating(recurrent):
        assert not torch.backends.cudnn.enabled
    with evaluating(dense):
        assert torch.backends.cudnn.enabled
