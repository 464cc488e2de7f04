"""The sweeps behind the sample files. With a release on PYTHONPATH: python write.py FORMAT

format-1.csv is from 844510d, format-2.csv from 229d31a, and format-3.csv from 9eaf798. Never write them again with a
later release.
"""

import sys
from pathlib import Path

import torch
from torch import nn

import ewc_nb


def my_fisher(model, loader):
    return {name: p.detach().square() for name, p in model.named_parameters()}


def model():
    return nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 4))


def tasks(seed, growing=False):
    found = []
    for first in (0, 2):
        y = first + torch.arange(32) % 2
        x = torch.eye(4)[y] + torch.rand(32, 4)
        found.append(((x[:16], y[:16]), (x[16:], y[16:]), list(range(0 if growing else first, first + 2))))
    return found


def sweep_presets(out, estimators=("exact", "batched", my_fisher), **options):
    return ewc_nb.sweep("digits", seeds=1, estimators=list(estimators), lambdas=[10, 1e3], out=out, **options)


def sweep_experiment(out, model=model, seeds=1, **options):
    experiment = ewc_nb.Experiment("Mine", model, tasks, steps=5, batch=8, hold_out=0.25)
    return ewc_nb.sweep(experiment, seeds=seeds, estimators=["exact", my_fisher], lambdas=10, out=out, **options)


def sweep_growing(out, **options):
    experiment = ewc_nb.Experiment("Growing", model, lambda seed: tasks(seed, growing=True), steps=5, batch=8)
    return ewc_nb.sweep(experiment, seeds=1, estimators="exact", lambdas=10, out=out, **options)


def run(estimator, lam, seed):
    return [[0.9], [0.5 + lam / 100, 0.8]]


def sweep_loop(out, **options):
    return ewc_nb.sweep(ewc_nb.TrainingLoop("Loop", run), seeds=1, estimators=my_fisher, lambdas=10, out=out, **options)


if __name__ == "__main__":
    path = Path(__file__).with_name(f"format-{sys.argv[1]}.csv")
    sweep_presets(path)
    if sys.argv[1] != "1":
        sweep_experiment(path)
        sweep_growing(path)
    if sys.argv[1] == "3":
        sweep_loop(path)
