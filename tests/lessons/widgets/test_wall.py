import threading
from dataclasses import replace

import pytest

from ewc_nb import EWC, Batched, Exact, sweep
from ewc_nb.core.training import train_run
from ewc_nb.experiments.data import load_data
from ewc_nb.experiments.presets import PRESETS
from ewc_nb.experiments.snapshots import setup
from ewc_nb.experiments.tasks import split_tasks
from ewc_nb.lessons.plots.charts import fair_sample
from ewc_nb.lessons.plots.wall import strengths
from ewc_nb.lessons.widgets import jobs
from ewc_nb.lessons.widgets.controls import LambdaInput
from ewc_nb.lessons.widgets.wall import LAMBDAS, ForgettingWall, steps_with
from ewc_nb.results.schema import by_task
from ewc_nb.sweeps import histories
from helpers import TINY

MEASURED = ["estimator", "lam", *by_task("accuracy", 5), *by_task("learned", 5)]


def assert_equals_the_sweep(wall, preset, **options):
    shown, runs = wall.wait(), sweep(preset, device="cpu", progress=False, **options)
    same = shown[["estimator"]].assign(lam=shown.lam.round(6)).merge(runs.assign(lam=runs.lam.round(6)))
    assert len(same) == 2
    assert shown[MEASURED[2:]].to_numpy() == pytest.approx(same[MEASURED[2:]].to_numpy(), abs=1e-6)


def test_its_accuracies_are_the_sweeps():
    wall = ForgettingWall("digits", seed=3, device="cpu")
    wall.controls["lam"].value = 10**3.5
    assert wall.wait()[["estimator", "lam"]].to_numpy().tolist() == [["EXACT", 10**3.5], ["BATCHED (b=32)", 10**3.5]]
    assert_equals_the_sweep(wall, "digits", seeds=[3], lambdas=[1, 10**3.5, 1e9])
    wall.controls["normalize"].value, wall.controls["left"].value = True, "no EWC"
    assert_equals_the_sweep(wall, "digits", seeds=[3], lambdas=10**3.5, estimators="batched", normalize=True)


def ones(model, loader):
    return {name: p.detach() * 0 + 1 for name, p in model.named_parameters()}


@pytest.mark.parametrize(("left", "right"), [(Batched(4), ones), ("exact(n=5)", "uniform")])
def test_each_side_has_its_own_lambda_and_any_estimator(left, right):
    wall = ForgettingWall(TINY, device="cpu", left=left, right=right, lam=1234, right_lam=0.5)
    assert wall.wait().lam.tolist() == [1234, 0.5]
    assert_equals_the_sweep(wall, TINY, seeds=1, lambdas=[1234, 0.5], estimators=[left, right])


def test_the_right_slider_unties_the_sides_and_the_box_ties_them():
    wall = ForgettingWall(TINY, right="EXACT")
    for control, value, lambdas in [
        ("right_lam", 1e7, [1e3, 1e7]),
        ("lam", 10.0, [10, 1e7]),
        ("same_lam", True, [10, 10]),
        ("lam", 1e5, [1e5, 1e5]),
    ]:
        wall.controls[control].value = value
        assert wall.wait().lam.tolist() == lambdas
        assert [float(wall.lam.box.value), float(wall.right_lam.box.value)] == lambdas


def test_lambda_times_the_trace_is_the_penalty_of_the_plain_loop():
    wall = ForgettingWall(TINY, device="cpu", right="no EWC")
    model, tasks = setup(TINY, 0, "cpu")
    ewc = EWC(model, 1e3, estimator=Exact(), seed=0)
    train_run(model, tasks, TINY, 0, ewc)
    left, right = wall.wait().to_dict("records")
    assert strengths(left, 5) == pytest.approx([1e3 * trace for trace in ewc.traces[:4]], rel=0.01)
    assert strengths(right, 5) == [0] * 4
    wall.controls["normalize"].value = True
    assert strengths(wall.wait().iloc[0], 5) == [1e3] * 4


@pytest.mark.parametrize(
    ("typed", "lam", "reason"),
    [
        ("1e7", 1e7, ""),
        (" 2500.5 ", 2500.5, ""),
        *((text, 1e3, "Write a number") for text in ("10,000", "10^7", "", "<b>")),
        *((text, 1e3, "above 0") for text in ("0", "-1", "nan", "inf")),
        ("1e20", 1e3, "from 0.01 to 1e13"),
    ],
)
def test_a_typed_lambda_is_taken_or_refused_with_a_reason(typed, lam, reason):
    seen = []
    typing = LambdaInput("λ", 1e3, steps_with, lambda: seen.append(typing.slider.value))
    typing.box.value = typed
    assert typing.slider.value == float(typing.box.value) == lam
    assert len(typing.slider.options) == len(LAMBDAS)
    assert seen == ([] if reason else [lam])
    assert reason in typing.refusal.value
    assert bool(reason) == bool(typing.refusal.value)
    assert "<b>" not in typing.refusal.value


def test_hours_of_work_ask_first_each_time():
    wall = ForgettingWall(TINY)
    wall.step_seconds[TINY] = 150.0
    for lam in (1e5, 1e6):
        wall.lam.box.value = str(lam)
        with pytest.raises(jobs.TooLong):
            wall.wait()
        assert "about 7.3 hours" in wall.problem.value  # two runs, of 4 × 12 steps and 5 Fishers of 8 batches
        assert wall.missing()
        wall.anyway_button.click()
        assert wall.wait().lam.tolist() == [lam, lam]
        assert (wall.problem.value, wall.anyway_button.layout.display) == ("", "none")


def test_the_picture_shows_no_stored_curve_and_no_trial_until_asked(monkeypatch):
    def refuse(*args):
        raise LookupError("the stored curves were read")

    with monkeypatch.context() as patch:
        patch.setattr("ewc_nb.lessons.widgets.wall.stored_curves", refuse)
        wall = ForgettingWall(TINY)
        wall.controls["stored"].value = True
        assert "were read" in wall.problem.value
    wall.controls["stored"].value = False
    before = wall.image.value
    wall.try_controls()
    assert wall.image.value == before


@pytest.mark.slow
@pytest.mark.data
@pytest.mark.parametrize("name", ["mnist", "cifar10-small"])
def test_on_real_images(name):
    preset = replace(PRESETS[name], steps=10)
    wall = ForgettingWall(preset, device="cpu")
    assert_equals_the_sweep(wall, preset, seeds=1, lambdas=1e3, estimators=["exact", "batched"])
    assert wall.image.value


def test_every_step_of_the_task_slider_is_the_plain_loops():
    wall = ForgettingWall(TINY, seed=1, device="cpu")
    model, tasks = setup(TINY, 1, "cpu")
    expected = train_run(model, tasks, TINY, 1, EWC(model, 1e3, estimator=Exact(), seed=1))
    right, pictures = wall.trained[wall.scene].histories[wall.runs[0].key].right, set()
    for t, seen in enumerate(right):
        assert [r.double().mean().item() for r in seen] == pytest.approx(expected[t, : t + 1].tolist(), abs=0.011)
        wall.controls["task"].value = t + 1
        pictures.add(bytes(wall.image.value))
    assert len(pictures) == 5


def test_the_sample_has_both_classes_alike():
    for task in split_tasks(load_data(TINY), 0):
        assert task.test[1][fair_sample(task, 10)].tolist() == [task.classes[0]] * 5 + [task.classes[1]] * 5


@pytest.fixture
def gated(monkeypatch):
    """A wall whose training waits at a gate, and the values of λ that got through to the end."""
    wall, gate, finished, real = ForgettingWall(TINY), threading.Event(), [], histories.later_tasks

    def later_tasks(preset, data, first, runs, tick, after_task):
        while not gate.wait(0.005):
            tick(0)
        rows = real(preset, data, first, runs, tick, after_task)
        finished.append([run.lam for run in runs])
        return rows

    monkeypatch.setattr(histories, "later_tasks", later_tasks)
    yield wall, gate, finished
    gate.set()
    wall.join()


def test_only_the_last_position_is_trained_and_none_twice(gated):
    wall, gate, finished = gated
    for lam in (1e4, 1e5, 1e6):
        wall.controls["lam"].value = lam
    assert "…" in wall.status.value  # it says that it is working
    gate.set()
    assert wall.wait().lam.tolist() == [1e6] * 2
    before = wall.image.value
    wall.controls["lam"].value = 1e3
    assert (wall.busy, wall.image.value != before) == (False, True)
    wall.controls["right"].value = "SAMPLE"
    wall.wait()
    assert finished == [[1e6, 1e6], [1e3]]


def test_cancel_says_that_the_picture_is_old_and_train_goes_on(gated):
    wall, gate, _ = gated
    wall.controls["seed"].value = 7
    wall.cancel_button.click()
    assert wall.wait().empty
    assert wall.status.value == "Cancelled. The picture is still of the earlier settings."
    gate.set()
    wall.run_button.click()
    assert wall.wait().seed.tolist() == [7, 7]


def test_missing_data_is_offered(tmp_path, monkeypatch):
    monkeypatch.setenv("EWC_NB_DATA", str(tmp_path))
    wall = ForgettingWall(TINY)
    wall.controls["preset"].value = "mnist"
    with pytest.raises(FileNotFoundError, match="Press Download"):
        wall.wait()
    wall.controls["preset"].value = "tiny"
    assert (len(wall.wait()), wall.problem.value) == (2, "")
