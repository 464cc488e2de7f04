"""A whole stack's Fishers and answers against `fisher_diagonal` and `accuracy`, one run at a time."""

import pytest
import torch

from ewc_nb import Batched, Empirical, Exact, Sample, fisher_diagonal
from ewc_nb.core.training import accuracy
from ewc_nb.experiments.tasks import split_tasks
from ewc_nb.sweeps import fishers
from ewc_nb.sweeps.runs import accuracies, first_task, model_for
from ewc_nb.sweeps.stack import load_run, right_answers
from helpers import CNN, TINY, assert_same, data_for

ESTIMATORS = [
    *(Exact(), Exact(7), Exact(999), Sample(), Sample(50), Empirical(), Empirical(9)),
    *(Batched(1), Batched(32), Batched(17), Batched(85, "sum"), Batched(100, shuffle=False), Batched(999)),
]


def differing_runs(preset, dtype):
    data = data_for(preset).to("cpu", dtype)
    stack = first_task(preset, data, 1).repeated(4)
    stack.weights.add_(0.05 * torch.randn_like(stack.weights))
    return model_for(preset, data, 1), stack, split_tasks(data, 1)[0]


def compare(model, stack, task, estimator, tolerance):
    found = fishers.stack_fishers(model, stack, [0, 2, 3], task, estimator, batch=8, seed=5, tick=lambda steps: None)
    for i, place in enumerate([0, 2, 3]):
        load_run(model, stack, place)
        expected = fisher_diagonal(model, task.train, estimator, classes=task.classes, seed=5)
        assert_same({name: f[i] for name, f in found.items()}, expected, tolerance)


@pytest.mark.filterwarnings("ignore:.*there are no more")
@pytest.mark.parametrize("chunk", [fishers.CHUNK_NUMBERS, 20_000], ids=["whole", "in chunks"])
@pytest.mark.parametrize("estimator", ESTIMATORS, ids=str)
def test_the_fishers(estimator, chunk, monkeypatch):
    monkeypatch.setattr(fishers, "CHUNK_NUMBERS", chunk)
    compare(*differing_runs(TINY, torch.float64), estimator, 1e-9)


@pytest.mark.parametrize("estimator", [Exact(), Empirical(), Batched(32)], ids=str)
def test_a_very_sure_run_keeps_its_digits_beside_an_unsure_one(estimator):
    model, stack, task = differing_runs(TINY, torch.float32)
    stack.theta["4.weight"][2] *= 12
    compare(model, stack, task, estimator, 1e-3)


@pytest.mark.parametrize("preset", [TINY, CNN], ids=["mlp", "cnn"])
def test_the_accuracies(preset):
    model, stack, task = differing_runs(preset, torch.float64)
    for place, found in enumerate(accuracies(right_answers(model, stack, task, lambda steps: None))):
        load_run(model, stack, place)
        assert found == accuracy(model, task)
