"""A user's own loop gets all that a sweep has."""

import math
import threading
import traceback
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from pytest import approx

from ewc_nb import Exact, Signs, TrainingLoop, load_results, sweep
from ewc_nb.course import ForgettingWall, SweepWidget, best, methods_paragraph, paired, plot_sweeps

OPTIONS = {"seeds": 2, "estimators": "exact", "lambdas": [1, 10], "progress": False}


def run(estimator, lam, seed):
    return [[0.9], [0.5 + lam / 100 + seed / 1000, 0.8]]


def kfac():
    raise AssertionError("only the user's loop may call this")


def study(function=run, **options):
    return TrainingLoop("my study", function, **options)


def test_the_loop_gets_what_it_was_promised_and_nothing_is_made_up():
    def noting(estimator, lam, seed):
        calls.append((estimator, lam, seed))
        return run(estimator, lam, seed)

    calls = []
    runs = sweep(study(noting), seeds=[3], estimators=["signs", kfac], lambdas=10, progress=False)
    assert calls == [(None, 0, 3), (Signs(), 10, 3), (kfac, 10, 3)]
    columns = ["estimator", "accuracy", "accuracy_1", "accuracy_2", "learned_1", "learned_2", "device", "data"]
    assert runs.loc[2, columns].tolist() == ["kfac", 0.7015, 0.603, 0.8, 0.9, 0.8, "", ""]
    assert runs.filter(regex="trace|test").isna().all(axis=None)
    assert paired(runs, "no ewc").difference["kfac"] == approx(5)
    assert plot_sweeps(runs).axes[0].get_ylabel() == "mean accuracy (%)"
    assert not any(word in methods_paragraph(runs) for word in ("Adam", "online", "test", "cpu"))


@pytest.mark.parametrize("form", [np.array, torch.tensor, pd.DataFrame, lambda rows: list(map(torch.tensor, rows))])
def test_any_table_of_numbers_will_do(form):
    runs = sweep(study(lambda *_: form([[0.75, math.nan], [0.5, 1.0]])), **OPTIONS)
    assert runs.accuracy.tolist() == [0.75] * 6


def test_held_out_scores_choose_and_test_scores_are_reported():
    def both(estimator, lam, seed):
        return {"held_out": [[lam / 20]], "test": [[1 - lam / 40]]}

    assert best(sweep(study(both), **OPTIONS)).loc["EXACT", ["lam", "percent", "test_percent"]].tolist() == [10, 50, 75]


def test_unseeded_draws_follow_the_seed_alone():
    before = torch.get_rng_state()
    runs = sweep(study(lambda *_: [[(torch.rand(()) + np.random.rand()) / 2]]), **OPTIONS)
    assert runs.groupby("seed").accuracy.nunique().tolist() == [1, 1]
    assert runs.accuracy.nunique() == 2
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize(
    ("result", "message"),
    [
        (None, "returned None"),
        ([0.9, 0.8], "no table of numbers"),
        ({"accuracy": 0.9}, "no table of numbers"),
        ([], "0 rows"),
        ([[0.9, 0.8]], "row 0 has 2 entries"),
        ([[0.9], [0.8]], "row 1 has 1 entries"),
        ([[90.0], [50.0, 80.0]], "divide by 100"),
    ],
)
def test_a_wrong_result_is_named_at_the_first_run(result, message):
    calls = []
    with pytest.raises(ValueError, match=message):
        sweep(study(lambda *_: calls.append(1) or result), **OPTIONS)
    assert (calls, list(Path().iterdir())) == ([1], [])


def test_what_a_loop_cannot_honour_is_named():
    for options, message in [({"normalize": True}, "inside its `run`"), ({"estimators": "uniform"}, "need an Exp")]:
        with pytest.raises(ValueError, match=message):
            sweep(study(), **OPTIONS | options)
    with pytest.warns(UserWarning, match="chooses its own device"):
        sweep(study(), device="cpu", **OPTIONS)
    with pytest.raises(TypeError, match=r"takes \(estimator, lam, seed\)"):
        study(lambda seed: 0)
    with pytest.raises(TypeError, match="pass an Experiment"):
        ForgettingWall(study())


def test_a_run_that_raises_loses_no_other_and_the_resume_trains_only_it(capsys):
    def fragile(estimator, lam, seed):
        calls.append((lam, seed))
        if not Path("mended").exists() and (lam, seed) == (1, 0):
            raise KeyError("my own fault")
        return run(estimator, lam, seed)

    calls = []
    with pytest.raises(KeyError, match="my own fault") as caught:
        sweep(study(fragile), out="runs.csv", **OPTIONS)
    shown = "".join(traceback.format_exception(caught.value))
    assert all(part in shown for part in ("in fragile", "1 of 6 runs raised, first EXACT at lambda = 1 on seed 0"))
    assert len(load_results("runs.csv")) == 5
    calls.clear()
    Path("mended").touch()
    assert len(sweep(study(fragile), out="runs.csv", **OPTIONS | {"progress": True})) == 6
    assert calls == [(1, 0)]
    assert "5 of them already saved" in capsys.readouterr().err


def test_divergence_is_recorded():
    def unstable(estimator, lam, seed):
        if lam == 10:
            raise FloatingPointError
        return [[1.0], [math.nan if lam else 0.5, 1.0]]

    assert sweep(study(unstable), **OPTIONS).status.tolist() == ["ok", "diverged", "diverged"] * 2


def test_the_widget_cancels_between_runs_and_goes_on():
    def waiting(estimator, lam, seed):
        if lam == 1:
            started.set()
            assert release.wait(60)
        return run(estimator, lam, seed)

    started, release = threading.Event(), threading.Event()
    loop = study(waiting, estimators=[Exact(), kfac], lambdas=[1, 10])
    widget = SweepWidget(loop)
    assert [tick.description for tick in widget.ticks if tick.layout.display != "none"] == ["EXACT", "kfac"]
    assert widget.controls["device"].layout.display == "none"
    widget.run_button.click()
    assert started.wait(60)
    widget.cancel_button.click()
    release.set()
    assert len(widget.wait()) == 2
    again = SweepWidget(loop)
    assert len(again.live) == 2
    again.run_button.click()
    assert len(again.wait()) == 5
    assert again.status.value.startswith("Done: 3 of 3")
    again.controls["lam"].value = 10
    assert "kfac <b>70.0%" in again.readout.value


@pytest.mark.slow
def test_workers_and_a_cluster_give_the_local_rows_and_the_users_traceback():
    from distributed import LocalCluster

    def drawing(estimator, lam, seed):  # as a notebook's functions do, it travels by value
        return [[torch.rand(()) / (1 + 1 / (lam - 5) ** 2)]]

    def rows(loop, **options):
        return sweep(loop, **OPTIONS | options).drop(columns="seconds")

    parallel = study(drawing, workers=2)
    local = rows(replace(parallel, workers=1))
    pd.testing.assert_frame_equal(rows(parallel), local)
    with pytest.raises(RuntimeError, match=r"(?s)ZeroDivisionError in a worker.*in drawing"):
        rows(parallel, lambdas=5)
    with LocalCluster(n_workers=1, threads_per_worker=1, host="127.0.0.1", dashboard_address=None) as cluster:
        pd.testing.assert_frame_equal(rows(parallel, scheduler=cluster.scheduler_address), local)
