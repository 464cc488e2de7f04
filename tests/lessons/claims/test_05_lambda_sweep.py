"""What the prose of 05_lambda_sweep.ipynb says."""

import numpy as np
import pytest
import torch
from pytest import approx

from ewc_nb.course import Batched, best, curves, fisher_diagonal, load_results, paired, sweep, trained

BATCHED = "BATCHED (b=32)"


def live_claims(v):
    wall = v["wall"].wait()  # trained on this machine, which may round otherwise than the stored runs' did
    assert wall.accuracy_1[0] > 0.9 > 0.7 > wall.accuracy_1[1]
    assert wall.trace_1[0] > 2000 * wall.trace_1[1]
    assert (wall.learned_1 > 0.98).all()

    exact, copied, carried = v["finals"].values()
    assert [exact[0], copied[0]] == approx(wall.accuracy_1.tolist(), abs=0.03)
    assert carried[0] > 0.85
    assert v["one_run"](Batched(b=32), 1000, normalize=True)[0] > 0.9

    assert v["carried"] == 1e7
    none, exact, copied, carried = (scores.mean() for scores in v["scores"].values())
    assert copied == approx(none, abs=0.5)
    assert carried - none > 0.85 * (exact - none)


@pytest.fixture(scope="module")
def runs():
    return load_results("digits")


@pytest.fixture(scope="module")
def normalized():
    return load_results("digits", normalize=True, controls=True)


def test_the_numbers_that_the_wall_shows(runs):
    by_run = runs.set_index(["estimator", "lam", "seed"]).sort_index()
    story = [("EXACT", 1e3), (BATCHED, 1e3), (BATCHED, 1e7)]
    first_task = 100 * by_run.accuracy_1
    assert [round(first_task[name, lam, 0]) for name, lam in story] == [97, 53, 93]
    assert round(first_task["NO EWC", 0, 0]) == 53
    assert [round(first_task[name, lam].mean()) for name, lam in story] == [97, 71, 95]
    assert 1e7 * by_run.trace_1[BATCHED, 1e7, 0] == approx(1e3 * by_run.trace_1["EXACT", 1e3, 0], rel=0.2)
    assert first_task["EXACT", 1e7, 0] > 95
    assert round(100 * by_run.accuracy_5["EXACT", 1e7, 0]) == 75


def test_the_curves_reach_a_similar_height_at_different_lambdas(runs):
    means = curves(runs).set_index(["estimator", "lam"])
    none = means.loc["NO EWC", 0]
    weakest, strongest = (means.xs(lam, level="lam") for lam in (1, 1e13))
    assert set(means.seeds) == {30}
    assert weakest.old.tolist() == approx([none.old] * 5, abs=1)
    assert weakest.new.min() > 99
    assert means.percent[BATCHED, 1e3] == approx(none.percent, abs=0.5)
    assert means.old["EXACT", 1e7] > none.old + 10
    assert means.new["EXACT", 1e7] < means.new["EXACT", 1e3] - 5
    assert strongest.new.min() > 85

    five = best(runs).drop("NO EWC")
    assert (five.percent - strongest.percent).between(1, 5).all()
    assert np.ptp(five.percent) < 1.5
    assert five.lam["EXACT"] == five.lam.min() == 1e3
    assert five.lam[BATCHED] == five.lam.max() == 1e7
    assert np.round([none.percent, five.percent["EXACT"], five.half_rise["EXACT"]], 1).tolist() == [87.5, 97.5, 1.3]
    assert round(five.half_rise[BATCHED], 1) == 4.7


def test_normalised_the_five_are_alike(runs, normalized):
    before = best(runs).drop("NO EWC")
    after = best(normalized).loc[before.index]
    assert (after.lam == 1e3).all()
    assert (after.half_rise.round(1) == 0.8).all()
    assert np.ptp(after.percent) < 0.5
    by_lambda = curves(normalized).pivot(index="lam", columns="estimator", values="percent")[before.index].dropna()
    spread = by_lambda.max(axis=1) - by_lambda.min(axis=1)
    assert spread.loc[:1e3].max() < 1.5  # up to the peak
    assert spread.max() < 2.5

    lead = paired(runs).loc[["SAMPLE", "EMPIRICAL"]]
    assert lead.difference.tolist() == approx([-1, -1], abs=0.5)
    assert (lead.difference + lead.margin < 0).all()
    lead = paired(normalized).loc[before.index.drop("EXACT")]
    assert (lead.difference.abs() < lead.margin).all()
    assert (after.percent - before.percent)[["SAMPLE", "EMPIRICAL", BATCHED]].min() > 1


@pytest.mark.parametrize(("estimator", "factor"), [("EXACT", 40), (BATCHED, 4000)])
def test_the_traces_of_a_runs_tasks_differ(runs, estimator, factor):
    at_its_best = runs[(runs.estimator == estimator) & (runs.lam == best(runs).lam[estimator])]
    traces = at_its_best[["trace_1", "trace_2", "trace_3", "trace_4"]]
    assert (traces.max(axis=1) / traces.min(axis=1)).median() == approx(factor, rel=0.2)


def test_the_traces_differ_from_seed_to_seed(runs):
    traces = runs.query("lam == 1").groupby("estimator").trace_1
    assert (traces.max() / traces.min()).min() > 10


def with_a_floor(model, loader):
    return {name: values + 1e-6 for name, values in fisher_diagonal(model, loader).items()}


@pytest.mark.slow
def test_a_huge_lambda_stops_all_learning_once_no_entry_is_zero():
    floored = sweep("digits", estimators=[with_a_floor], lambdas=1e13, seeds=3, device="cpu").query("lam > 0")
    assert floored.accuracy_1.min() > 0.95
    assert floored.loc[:, "accuracy_2":"accuracy_5"].to_numpy().mean() < 0.6


def test_the_controls_help_but_stay_below_exact(normalized):
    controls = ["UNIFORM", "SHUFFLED"]
    gain = paired(normalized, "NO EWC").loc[controls]
    assert (gain.difference - gain.margin > 0).all()
    loss = paired(normalized).loc[controls]
    assert (loss.difference < -2).all()
    assert (loss.difference + loss.margin < 0).all()

    means = curves(normalized).set_index(["estimator", "lam"]).sort_index()
    assert (means.percent["SHUFFLED"] > means.percent["EXACT"]).loc[1e6:].all()
    assert [round(means.new[name, 1e12]) for name in ("SHUFFLED", "EXACT")] == [98, 90]


def shuffled_with_zeros_in_place(model, loader):
    fisher = list(fisher_diagonal(model, loader).values())
    values = torch.cat([f.flatten() for f in fisher])
    places = values.nonzero()[:, 0]
    values[places] = values[places[torch.randperm(len(places))]]
    parts = values.split([f.numel() for f in fisher])
    return [part.view_as(f) for part, f in zip(parts, fisher, strict=True)]


@pytest.mark.slow
def test_shuffled_learns_the_newest_task_because_its_zeros_move(normalized):
    model, task = trained("digits", 0, "cpu")
    fisher = fisher_diagonal(model, task.train, classes=task.classes)
    assert 0.4 < torch.cat([f.flatten() == 0 for f in fisher.values()]).float().mean() < 0.5

    options = {"lambdas": [1e12], "seeds": 12, "normalize": True, "device": "cpu"}
    in_place = sweep("digits", estimators=[shuffled_with_zeros_in_place], **options).query("lam > 0").accuracy_5.mean()
    stored = normalized.query("lam == 1e12 and seed < 12").groupby("estimator").accuracy_5.mean()
    assert in_place == approx(stored["EXACT"], abs=0.02)
    assert in_place < stored["SHUFFLED"] - 0.04
