"""The stacked trainer against the plain loop, and the presets against the paper's protocol."""

from dataclasses import replace

import pytest
import torch
from pytest import approx

from ewc_nb import EWC, Exact, Signs, fisher_diagonal, load_results, sweep
from ewc_nb.core.training import batches, train_run
from ewc_nb.engine.estimators import trace
from ewc_nb.experiments.data import load_data
from ewc_nb.experiments.experiment import CONTROL_FISHERS
from ewc_nb.experiments.models import make_model
from ewc_nb.experiments.presets import PRESETS
from ewc_nb.experiments.snapshots import trained
from ewc_nb.experiments.tasks import split_tasks
from ewc_nb.lessons.plots.parameters import entries
from ewc_nb.results.schema import by_task
from ewc_nb.sweeps.fishers import held_in_any_model, held_in_last_layer, scramble
from ewc_nb.sweeps.runs import Run, first_task, later_tasks, model_for
from helpers import CNN, TINY, data_for
from recipes import like


@pytest.mark.parametrize("preset", [TINY, CNN], ids=["mlp", "cnn"])
def test_a_stack_equals_its_runs_in_the_plain_loop(preset):
    data = data_for(preset).to("cpu", torch.float64)
    runs = [Run(None, 0.0, 3), Run(Exact(), 50.0, 3, normalize=True)]
    runs += [Run(estimator, 10.0**k, 3) for k, estimator in enumerate((Signs(5), *preset.estimators))]
    first = first_task(preset, data, 3)
    rows = later_tasks(preset, data, first, runs)
    rows += later_tasks(preset, data, first, runs[-1:])  # a stack of one takes another path
    for run, row in zip(runs + runs[-1:], rows, strict=True):
        model = model_for(preset, data, 3)
        ewc = run.estimator and EWC(model, run.lam, estimator=run.estimator, normalize=run.normalize, seed=3)
        accuracies = train_run(model, split_tasks(data, 3), preset, 3, ewc)
        assert [row[c] for c in by_task("accuracy", 5)] == accuracies[-1].tolist()
        assert [row[c] for c in by_task("learned", 5)] == accuracies.diag().tolist()
        if ewc:  # a trace depends on every weight, and is not rounded as an accuracy is
            assert [row[c] for c in by_task("trace", 5)] == approx(ewc.traces, rel=1e-7)


def test_a_run_does_not_depend_on_its_neighbours_or_the_users_generator():
    crowd = sweep(TINY, seeds=[0, 1], progress=False)
    torch.manual_seed(99)
    before = torch.get_rng_state()
    alone = sweep(TINY, seeds=[1], estimators="sample", lambdas=1e4, progress=False).iloc[-1]
    assert torch.equal(torch.get_rng_state(), before)
    same = crowd.query("seed == 1 and estimator == 'SAMPLE' and lam == 1e4").iloc[0]
    measured = by_task("accuracy", 5) + by_task("trace", 5)
    assert alone[measured].tolist() == approx(same[measured].tolist(), rel=1e-3)


def test_a_cnn_run_rounds_alike_alone_and_in_a_stack():
    data, runs = data_for(CNN), [Run(Exact(), 10.0**k, 0) for k in range(3)]
    first = first_task(CNN, data, 0)
    assert later_tasks(CNN, data, first, runs[:1])[0]["trace_5"] == approx(
        later_tasks(CNN, data, first, runs)[0]["trace_5"], rel=1e-5
    )


def test_a_users_function_is_swept_beside_the_estimators():
    runs = sweep(TINY, seeds=1, estimators=["empirical", like()], lambdas=10, progress=False)
    assert runs.estimator.tolist() == ["NO EWC", "EMPIRICAL", "recipe"]
    assert runs.trace_5[2] == approx(runs.trace_5[1], rel=1e-2)


def test_a_diverged_run_is_recorded_and_stops_no_other():
    runs = sweep(TINY, seeds=1, estimators=["exact", like()], lambdas=[1, 1e300], progress=False)
    assert runs.status.tolist() == ["ok", "ok", "diverged", "ok", "diverged"]
    assert runs.accuracy.isna().tolist() == [False, False, True, False, True]


@pytest.mark.parametrize("control", CONTROL_FISHERS, ids=str)
def test_controls_keep_exacts_trace_and_leave_later_heads_free(control):
    model, task = trained(TINY)
    exact = fisher_diagonal(model, task.train, classes=task.classes)
    stacked = {name: f[None] for name, f in exact.items()}
    held = held_in_last_layer(list(exact), task.classes)
    assert held == held_in_any_model(model, task.train[0], task.classes)
    found = {name: f[0] for name, f in scramble(stacked, control, held, torch.Generator()).items()}
    assert trace(found) == approx(trace(exact), rel=1e-5)
    others = [c for c in range(10) if c not in task.classes]
    assert not found["4.weight"][others].any()
    assert not found["4.bias"][others].any()
    if control.family == "UNIFORM":
        assert len(entries(found).unique()) == 2
    else:
        assert torch.equal(entries(found).sort().values, entries(exact).sort().values)
        assert not torch.equal(entries(found), entries(exact))


def test_trained_takes_the_steps_that_it_is_asked_for():
    longer = trained(replace(TINY, steps=30), device="cpu")[0].state_dict()
    torch.testing.assert_close(trained(TINY, device="cpu", steps=30)[0].state_dict(), longer)
    torch.testing.assert_close(trained(TINY, device="cpu", steps=0)[0].state_dict(), make_model(TINY, 0).state_dict())


def test_a_preset_still_gives_its_stored_first_task():
    found = sweep("digits", seeds=1, estimators="exact", lambdas=1, device="cpu", progress=False).iloc[1]
    stored = load_results("digits").iloc[1]
    assert found[["settings", "data", "learned_1"]].tolist() == stored[["settings", "data", "learned_1"]].tolist()
    assert found.trace_1 == approx(stored.trace_1, rel=0.05)


@pytest.mark.parametrize(("name", "parameters", "batch"), [("mnist", 478_410, 128), ("cifar10", 1_094_770, 256)])
def test_the_papers_protocol(name, parameters, batch):
    preset = PRESETS[name]
    assert sum(p.numel() for p in make_model(preset, 0).parameters()) == parameters
    assert (preset.steps, preset.batch, preset.lr, preset.n, preset.b) == (2000, batch, 0.001, 500, 128)
    assert preset.lambdas == tuple(10.0**k for k in range(14))


def test_batches_are_shuffled_epochs_of_the_tasks_classes():
    data, preset = load_data(TINY), replace(TINY, batch=100)
    tasks = split_tasks(data, 0)
    assert sorted(c for task in tasks for c in task.classes) == list(range(10))
    assert [task.classes for task in tasks] != [task.classes for task in split_tasks(data, 1)]
    rows = batches(tasks[0], preset, 0)
    assert rows.shape == (12, 100)
    assert set(data.train[1][rows].flatten().tolist()) == set(tasks[0].classes)
    assert [len(epoch.unique()) for epoch in rows.split(2)] == [200] * 6


@pytest.mark.slow
@pytest.mark.data
@pytest.mark.parametrize(
    ("name", "sizes"),
    [
        ("mnist", [60_000, 10_000]),
        ("cifar10", [50_000, 10_000]),
        ("cifar10-small", [5120, 5120]),
        ("cifar10-fitted", [1280, 2560]),
    ],
)
def test_a_few_steps_on_the_real_data(name, sizes):
    preset = replace(PRESETS[name], steps=2, batch=32)
    data = load_data(preset)
    assert [len(data.train[1]), len(data.test[1])] == sizes
    if name == "cifar10":  # JPEG coding moves the statistics a little
        deviations, means = torch.std_mean(data.train[0], (0, 2, 3))
        assert [*means, *deviations] == approx([0, 0, 0, 1, 1, 1], abs=0.03)
    else:
        assert (data.train[0].min(), data.train[0].max()) == (0, 1)
    few = replace(data, test=tuple(t[:: sizes[1] // 200] for t in data.test))
    (row,) = later_tasks(preset, few, first_task(preset, few, 0), [Run(Exact(16), 100.0, 0)])
    assert row["status"] == "ok"
    assert all(row[c] > 0 for c in by_task("trace", 5))
