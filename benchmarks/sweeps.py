"""Sweeps against the usual way of writing them: python benchmarks/sweeps.py [digits] [mnist] [--shorten K]"""

import argparse
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader, Subset
from torchvision.datasets import MNIST
from torchvision.transforms import ToTensor

from ewc_nb import sweep
from ewc_nb.experiments.data import load_data
from ewc_nb.experiments.downloads import data_folder
from ewc_nb.experiments.models import make_model
from ewc_nb.experiments.presets import PRESETS
from ewc_nb.experiments.tasks import split_tasks
from ewc_nb.sweeps.choosing import choose_runs
from ewc_nb.sweeps.runs import Listener, Run, first_task, later_tasks
from ewc_nb.sweeps.threads import train_locally
from timing import fastest, header, report, seconds


def digits():
    """Both sides use the tuned trainer, so this measures stacking and sharing alone."""
    preset = PRESETS["digits"]
    data = load_data(preset)
    runs = [(e, lam) for e in preset.estimators for lam in preset.lambdas]

    def one_by_one():
        for estimator, lam in runs:
            later_tasks(preset, data, first_task(preset, data, 0), [Run(estimator, lam, 0)])

    def stacked():
        sweep(preset, seeds=1, device="cpu", progress=False)

    times = fastest({"one by one": one_by_one, "stacked": stacked}, repeats=2)
    print(f"digits, {len(runs)} runs: " + ", ".join(f"{name} {t:.1f} s" for name, t in times.items()))
    report("stacked against one by one", times["one by one"] / times["stacked"], at_least=6)


def usual_run(preset, lam, shorten):
    """A DataLoader over torchvision's MNIST, the penalty through autograd, the Fisher one example at a time."""
    train, test = (MNIST(data_folder(), part, ToTensor()) for part in (True, False))
    model = torch.nn.Sequential(torch.nn.Flatten(), make_model(preset, 0))
    theta, tasks = list(model.parameters()), [task.classes for task in split_tasks(load_data(preset), 0)]
    optimizer, fisher, anchor = torch.optim.Adam(theta, preset.lr), [torch.zeros_like(p) for p in theta], None

    def subset(data, classes):
        rows = torch.isin(data.targets, torch.tensor(classes)).nonzero()[:, 0]
        return Subset(data, rows[rows < len(data) // shorten].tolist())

    for classes in tasks:
        data, step = subset(train, classes), 0
        while step < preset.steps:
            for x, y in DataLoader(data, preset.batch, shuffle=True, drop_last=True):
                loss = F.cross_entropy(model(x)[:, classes], (y == classes[1]).long())
                if anchor:
                    terms = zip(fisher, theta, anchor, strict=True)
                    loss = loss + lam / 2 * sum((f * (p - old) ** 2).sum() for f, p, old in terms)
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
                if (step := step + 1) == preset.steps:
                    break
        for x, _ in DataLoader(data):
            for log_py in model(x)[0, classes].log_softmax(0):
                for f, g in zip(fisher, torch.autograd.grad(log_py, theta, retain_graph=True), strict=True):
                    f += log_py.exp().item() / len(data) * g**2
        anchor = [p.detach().clone() for p in theta]
    right = [
        (model(x)[:, classes].argmax(1) == (y == classes[1])).double().mean().item()
        for classes in tasks
        for x, y in DataLoader(subset(test, classes), len(test))
    ]
    return sum(right) / len(right)


def mnist(shorten):
    preset = replace(PRESETS["mnist"], steps=2000 // shorten)
    data = load_data(preset)
    data = replace(data, **{k: tuple(t[: len(t) // shorten] for t in getattr(data, k)) for k in ("train", "test")})
    scores = {}

    def ours(lambdas):
        rows, runs = [], choose_runs(preset, 1, "exact", lambdas, False)[1:]  # not the one without EWC
        train_locally(preset, data, runs, Listener(rows.extend))
        scores["ours"] = next(row["accuracy"] for row in rows if row["lam"] == 1e5)

    usual = seconds(lambda: scores.update(usual=usual_run(preset, 1e5, shorten)))
    one, each = seconds(lambda: ours(1e5)), seconds(lambda: ours(None)) / len(preset.lambdas)
    label = "mnist" if shorten == 1 else f"mnist, scaled down to 1/{shorten} of the steps and the data"
    print(f"{label}, EXACT: the usual way {usual:.1f} s, one run {one:.1f} s, in a sweep {each:.1f} s a run")
    print(f"  accuracy at λ = 1e5: the usual way {scores['usual']:.2%}, ours {scores['ours']:.2%}")
    report("one run", usual / one, at_least=5)
    report("a run in a sweep over λ", usual / each, at_least=12)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("presets", nargs="*", default=["digits", "mnist"])
    parser.add_argument("--shorten", type=int, default=1, help="divide mnist's steps and data by this")
    args = parser.parse_args()
    torch.manual_seed(0)
    header()
    for name in args.presets:
        {"digits": digits, "mnist": lambda: mnist(args.shorten)}[name]()
