"""What the lessons' prose says, checked on the lessons' own variables. The seeds are the first few, not a selection."""

import contextlib
import io
import math

import nbformat
import numpy as np
import pandas as pd
import pytest
import torch
from pytest import approx

from ewc_nb import Exact, fisher_diagonal
from ewc_nb.experiments.models import make_model
from ewc_nb.experiments.paper import paper_table
from ewc_nb.experiments.presets import PRESETS
from ewc_nb.experiments.snapshots import agreement, entries, layers
from ewc_nb.experiments.summary import best, curves, paired
from ewc_nb.teaching.handout import lessons

pytestmark = pytest.mark.slow


def variables(number, seeds=3):
    """Run a lesson's plain cells for each seed. Figures are made but not drawn."""
    found = []
    for seed in range(seeds):
        names = {}
        for cell in nbformat.read(lessons()[number - 1], 4).cells:
            tags = set(cell.metadata.get("tags", []))
            if cell.cell_type == "code" and tags <= {"parameters"}:
                with contextlib.redirect_stdout(io.StringIO()):
                    exec(cell.source, names)
                names |= {"seed": seed, "device": "cpu"} if tags else {}
        found.append(names)
    return found


def mean(values):
    return torch.tensor([float(value) for value in values]).mean().item()


def median(values):
    return torch.tensor([float(value) for value in values]).median().item()


def test_forgetting():
    runs = variables(1)
    for v in runs:

        def right(task, theta, v=v):
            x, y = v["toy"][task]
            return ((x @ theta > 0) == y).double().mean()

        assert right("A", v["path"][40]) - right("A", v["path"][80]) > 0.25
        assert min(right(task, torch.tensor([4.0, -4.0]).double()) for task in "AB") > 0.8
        assert v["matrix"].diag().min() > 0.93
        assert v["joint_accuracy"].mean() > 0.98
    assert mean(v["matrix"].diag().mean() - v["matrix"][-1].mean() for v in runs) > 0.05
    gain = torch.stack([v["final"][-1] - v["final"][0] for v in runs]).mean(0)
    assert gain[0] > 10
    assert gain[-1] < -5


def test_the_definition():
    runs = variables(2, seeds=5)
    for v in runs:
        stiff, slack = v["stiffness"].values()
        assert stiff > 10 * slack
        assert len(v["ranked"]) < len(v["effects"])
        for name, i in v["chosen"].items():
            assert v["kl"](i, 0.01).item() == approx(v["stiffness"][name] * 0.01**2 / 2, rel=0.02)
            assert v["last_layer"][v["row"], i].item() == approx(v["stiffness"][name])
        values, directions = torch.linalg.eigh(v["matrix"])
        free = directions[:, 0] * (2 * 0.005 / values[0]).sqrt()  # the tip of the full ellipse
        assert v["toy_kl"](v["best"] + free).item() == approx(0.005, rel=0.25)
        assert (v["matrix"].diag() * free**2).sum() / 2 > 3 * 0.005
    assert mean(v["scores"]["EXACT, λ = 1000"] - v["scores"]["no EWC"] for v in runs) > 5


def test_five_estimators():
    runs = variables(3, seeds=5)
    for v in runs:
        exact, empirical = v["traces"].values()
        assert exact[0] == approx(empirical[0], rel=0.1)
        assert exact[-1] > 10 * empirical[-1]
        assert v["draws"][-1] > 2 * exact[-1]
        for reduction, slope in (("mean", -1), ("sum", 1)):
            predicted, measured = v["batched"][reduction].values()
            assert measured[:5] == approx(predicted[:5], rel=0.3)
            assert measured == approx(predicted, rel=1.0)
            assert measured[0] == approx(v["empirical"], rel=1e-3)
            assert math.log2(measured[1] / measured[0]) == approx(slope, abs=0.25)
        assert v["batched"]["mean"]["BATCHED, measured"][-1] == approx(v["mu_squared"], rel=1e-2)
    assert median(v["same"] for v in runs) > 150
    assert mean(v["draws"].mean() / v["traces"]["EXACT"][-1] for v in runs) == approx(1, abs=0.3)


def test_per_parameter():
    runs = variables(4, seeds=7)
    for v in runs:
        fishers, ratios, start = v["fishers"], list(v["ratios"].values()), v["snapshots"].fishers[0]
        assert 10 < ratios[3] < ratios[4] / 10
        assert v["trace"](start["EXACT"]) == approx(v["trace"](start["EMPIRICAL"]), rel=0.1)
        assert max(v["moved"].values()) < 0.5
        assert list(v["moved"].values())[1] > 0.1
        exact, subset = (entries(f) for f in list(fishers.values())[:2])
        assert (exact == 0).double().mean() > 0.3
        assert (subset == 0).sum() > (exact == 0).sum()
        assert exact.max() > 1e4 * exact[exact > 0].quantile(0.01)
        pairs = zip(layers(fishers["EXACT"]).values(), layers(fishers["EMPIRICAL"]).values(), strict=True)
        shifts = [(b / a)[a > 0].median() for a, b in pairs]
        assert max(shifts) < 3 * min(shifts)
        ranks, overlap = agreement(fishers)
        assert overlap.EXACT["EMPIRICAL"] < ranks.EXACT["EMPIRICAL"] > 0.9
        for name, share in v["shares"].items():
            assert share.mean().item() == approx(v["trace"](fishers[name]), rel=1e-3)
        top = {name: share.topk(6).values.sum() / share.sum() for name, share in v["shares"].items()}
        assert 0.25 < top["EXACT"] < top["EMPIRICAL"]
    assert median(v["ratios"]["SAMPLE"] / v["ratios"]["EMPIRICAL"] for v in runs) == approx(1)


def test_the_lambda_sweep():
    from ewc_nb.widgets import SweepWidget

    names = {"widget": SweepWidget(), "wait": False}
    for cell in nbformat.read(lessons()[4], 4).cells:
        if cell.cell_type == "code" and not cell.metadata.get("tags"):
            exec(cell.source, names)
    table, batched = names["table"], names["batched"]
    means = curves(names["runs"]).set_index(["estimator", "lam"])
    baseline = means.percent["NO EWC", 0]
    assert means.xs(1.0, level="lam").percent.tolist() == approx([baseline] * 5, abs=1)
    assert (table.lam["EXACT"], table.lam[batched]) == (1e3, 1e7)
    assert means.old["EXACT", 1e7] > means.old["NO EWC", 0] + 5
    assert means.new["EXACT", 1e7] < means.new["EXACT", 1e3] - 3
    assert means.xs(1e13, level="lam").percent.min() > baseline
    assert 1000 < names["traces"]["EXACT"] / names["traces"][batched] < 20_000
    none, exact, copied, repaired = names["scores"].values()
    assert copied == approx(none, abs=0.5)
    assert repaired - none > 0.85 * (exact - none)

    normalized = best(names["normalized"]).drop("NO EWC")
    assert set(normalized.lam) == {1e3}
    assert paired(names["runs"]).difference["EMPIRICAL"] == approx(-1, abs=0.5)
    assert (paired(names["normalized"]).pipe(lambda t: t.difference.abs() < t.margin)).all()
    controls = paired(names["controls"])
    assert (controls.difference + controls.margin < -1).all()
    assert (best(names["controls"]).percent[["UNIFORM", "SHUFFLED"]] > baseline + 3).all()


def test_reproducing_the_paper():
    runs = variables(6)
    v = runs[0]
    ours, paper = best(v["mnist"]), paper_table("mnist")
    five = paper.index.drop("NO EWC")
    assert ours.percent[five].tolist() == approx(paper.percent[five].tolist(), abs=1)
    assert ours.half_rise[five].tolist() == approx(paper.half_rise[five].tolist(), abs=1)
    assert (ours.half_rise[five[2:]] - ours.half_rise["EXACT"]).tolist() == approx([3, 3, 5], abs=0.6)
    without_one = [best(v["mnist"][v["mnist"].seed != seed]).half_rise for seed in v["mnist"].seed.unique()]
    assert min(abs(rises["SAMPLE"] - rises["EMPIRICAL"]) for rises in without_one) < 0.1
    assert 5 < ours.half_rise["BATCHED (b=128)"] - ours.half_rise["EXACT"] < 6
    assert np.ptp(best(v["normalised"]).half_rise[five]) < 1
    assert v["normalised"].query("lam == 1e4").groupby("estimator").accuracy.mean()[five].min() > 0.99
    sizes = [sum(p.numel() for p in make_model(PRESETS[name], 0).parameters()) for name in ("mnist", "digits")]
    assert sizes[0] / sizes[1] == approx(50, rel=0.1)
    small = best(v["cifar"])
    assert (small.percent.drop("NO EWC") > small.percent["NO EWC"] + 10).all()
    assert small.half_rise["BATCHED (b=32)"] > small.half_rise["EXACT"] + 1
    assert small.half_rise[["SAMPLE", "EMPIRICAL"]].tolist() == approx([small.half_rise["EXACT"]] * 2, abs=0.7)
    traces = v["cifar"].groupby("estimator").trace_1.median()
    assert traces["EMPIRICAL"] > traces["EXACT"] / 3
    assert ours["sem"]["NO EWC"] > 2 * ours["sem"][five].max()
    for name, behind in {"digits": {"SAMPLE", "EMPIRICAL"}, "mnist": set(), "cifar": {"EMPIRICAL"}}.items():
        gaps = paired(v[name])
        assert set(gaps.index[gaps.difference.abs() > gaps.margin]) == behind
        assert gaps.difference[list(behind)].between(-1.5, -0.5).all()
    assert (v["choices"].diff().dropna() >= 0).all(axis=None)
    assert mean(mean(v["own"]) - mean(v["foreign"]) for v in runs) > 1
    for v in runs:
        early, late = (pd.DataFrame(v["errors"][step]) for step in (10, 300))
        assert (early["EXACT (n)"] + 0.05 > early.SAMPLE).all()
        assert late.EMPIRICAL.min() > 0.9
        assert late["EXACT (n)"].iloc[-1] < 0.8 * late.SAMPLE.iloc[-1]


def test_your_own_code():
    runs = variables(7)
    reactions = {"a": [], "b": ["the labels", "the batch size"], "d": ["the labels"]}
    for v in runs:
        for name, first in v["first"].items():
            moved = [c for c in v["changes"] if not torch.equal(entries(first), entries(v["second"][name, c]))]
            assert moved == reactions.get(name, list(v["changes"]))
        exact = [entries(fisher_diagonal(v["model"], loader, Exact())) for loader in v["changes"].values()]
        assert all(torch.equal(exact[0], other) for other in exact)
        assert v["scores"]["online"] == approx(v["scores"]["separate"], abs=2)
        assert v["unknown"]["no EWC"] == approx(20, abs=2)
        assert max(v["unknown"].values()) < 30
    assert mean(v["scores"]["online"] - v["scores"]["no EWC"] for v in runs) > 1
