"""The run behind the map of the field: EWC and replay, when the network is told the task and when it is not."""

import math

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from ewc_nb.core.training import batches
from ewc_nb.engine.penalty.ewc import EWC
from ewc_nb.experiments.presets import get_preset
from ewc_nb.experiments.snapshots import setup

LAMBDA = 1000  # the best one for EXACT in the stored sweep of `digits`
STORED = 10  # training images of each digit, for replay


def final_accuracy(told: bool, lam: float, stored: int, seed: int, device: str | None) -> float:
    """Learn the five tasks of `digits`, and return the mean of their test accuracies at the end.

    told: whether the softmax is over the two digits of an image's own task, or over all the digits so far.
    lam: the strength of EWC's penalty, or 0 for none.
    stored: how many training images of each old digit join every mini-batch.
    """
    preset = get_preset("digits")
    model, tasks = setup(preset, seed, device)
    optimizer = torch.optim.Adam(model.parameters(), preset.lr)
    ewc = EWC(model, lam) if lam else None
    x, y = tasks[0].data.train  # of all the tasks
    competes = y.new_zeros((10, 10), dtype=torch.bool)  # for each true digit, the outputs in the softmax
    memory = y.new_zeros(0)  # indices into x
    seen: list[int] = []

    def logits(images: Tensor, digits: Tensor) -> Tensor:
        outputs: Tensor = model(images)
        return outputs.masked_fill(~competes[digits], -math.inf)

    for task in tasks:
        seen += task.classes
        classes = task.classes if told else seen
        for digit in classes:
            competes[digit, classes] = True
        for batch in batches(task, preset, seed):
            rows = torch.cat([batch, memory])
            loss = cross_entropy(logits(x[rows], y[rows]), y[rows])
            if ewc is not None:
                loss = loss + ewc.penalty()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        if ewc is not None:
            ewc.consolidate(task.train, classes=classes)
        for digit in task.classes:
            memory = torch.cat([memory, (y == digit).nonzero()[:stored, 0]])

    correct = [logits(*task.test).argmax(dim=1) == task.test[1] for task in tasks]
    return sum(answers.float().mean().item() for answers in correct) / len(tasks)


def compare_scenarios(seed: int = 0, device: str | None = None) -> dict[str, dict[str, float]]:
    """Train six networks on `digits`, and return their final mean accuracies, from 0 to 1.

    The result has the keys "task-incremental" and "class-incremental". Each holds an accuracy for "no protection",
    for "EWC" with EXACT at λ = 1000, and for "replay" of 10 stored images of each old digit.

    seed: chooses the initial weights, the tasks and the order of the batches.
    device: such as "cpu" or "cuda". None is CUDA where there is one.
    """
    scenarios = {"task-incremental": True, "class-incremental": False}
    methods = {"no protection": (0, 0), "EWC": (LAMBDA, 0), "replay": (0, STORED)}
    return {
        scenario: {method: final_accuracy(told, lam, stored, seed, device) for method, (lam, stored) in methods.items()}
        for scenario, told in scenarios.items()
    }
