import re
import threading
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import ipywidgets
import numpy as np
import pandas as pd
import pytest
import torch

from ewc_nb import TrainingLoop, load_results, save_results, sweep
from ewc_nb.experiments.presets import PRESETS
from ewc_nb.experiments.tasks import Data
from ewc_nb.lessons.widgets import jobs
from ewc_nb.lessons.widgets.controls import descendants
from ewc_nb.lessons.widgets.sweep import SweepWidget
from ewc_nb.lessons.widgets.wall import ForgettingWall
from ewc_nb.results.loading import stored_presets
from ewc_nb.results.saving import ResultsFile
from ewc_nb.sweeps import schedule, trainers
from helpers import TINY


def test_stored_results_show_at_once_and_follow_the_slider():
    widget = SweepWidget()
    assert "STORED" in widget.banner.value
    assert "30 seeds" in widget.banner.value
    before = widget.image.value
    widget.controls["lam"].value = 1e7
    assert widget.image.value != before
    expected = 100 * load_results("digits").query("estimator == 'EXACT' and lam == 1e7").accuracy.mean()
    assert widget.readout.value.startswith(f"At λ = 10⁷: EXACT <b>{expected:.1f}%</b>")
    baseline = 100 * load_results("digits").query("lam == 0").accuracy.mean()
    assert widget.readout.value.endswith(f"no EWC <b>{baseline:.1f}%</b>")


@pytest.mark.parametrize(("control", "value"), [("normalize", True), ("paper", True), ("estimator_0", False)])
def test_the_other_controls_change_the_picture(control, value):
    widget = SweepWidget("mnist" if control == "paper" else "digits")
    before = widget.image.value
    widget.controls[control].value = value
    widget.check()
    assert widget.image.value != before


@pytest.mark.parametrize("normalize", [False, True])
@pytest.mark.parametrize("preset", stored_presets())
def test_the_slider_reaches_every_stored_lambda(preset, normalize):
    widget = SweepWidget(preset)
    widget.controls["normalize"].value = normalize
    widget.check()
    steps = {lam for _, lam in widget.controls["lam"].options}
    assert steps == set(load_results(preset, normalize=normalize).lam) - {0} | set(PRESETS[preset].lambdas)


@pytest.mark.parametrize(("lam", "after"), [(100, 100), (0.01, 1)])
def test_the_slider_stays_as_near_as_another_grid_allows(lam, after):
    widget = SweepWidget("cifar10-small")
    widget.controls["lam"].value = lam
    widget.controls["preset"].value = "digits"
    widget.check()
    assert widget.value("lam") == after


def test_a_live_sweep_gives_what_sweep_does():
    options = {"seeds": [2], "estimators": ["sample", "exact(n=5)"], "lambdas": [3, 300]}
    widget = SweepWidget(TINY, **options)
    assert "No runs" in widget.banner.value
    live = run(widget)
    assert "LIVE" in widget.banner.value
    assert widget.status.value.startswith("Done: 5 of 5")
    expected = sweep(TINY, **options, progress=False)
    assert sorted(live.accuracy) == pytest.approx(sorted(expected.accuracy), abs=0.01)


@pytest.fixture
def stalled(monkeypatch):
    """A widget whose worker finishes seed 0, and then trains on seed 1 until it is stopped."""
    real, stuck = schedule.later_tasks, threading.Event()

    def later_tasks(preset, data, first, runs, tick):
        while runs[0].seed == 1:
            stuck.set()
            tick(0)
            threading.Event().wait(0.01)
        return real(preset, data, first, runs, tick)

    monkeypatch.setattr(schedule, "later_tasks", later_tasks)
    monkeypatch.setattr(schedule, "cores", lambda: 1)
    monkeypatch.setattr("ewc_nb.lessons.widgets.training.running_cell", lambda: ("cell", "run 1"))
    widget = SweepWidget(TINY, seeds=2)
    widget.run_button.click()
    assert stuck.wait(60)
    yield widget
    widget.cancel()
    widget.join()


def test_cancel_keeps_the_finished_runs_and_run_goes_on(stalled, monkeypatch):
    assert stalled.run_button.disabled
    assert "Press Run" not in stalled.banner.value
    with stalled.lock:  # keeps the watcher out, so that this is the click's own answer
        stalled.cancel_button.click()
        assert stalled.status.value == "Stopping…"
    assert stalled.wait().seed.tolist() == [0] * 11
    assert stalled.status.value.startswith("Cancelled: 11 of 22")
    monkeypatch.undo()
    stalled.run_button.click()
    assert len(stalled.wait()) == 22
    assert stalled.status.value.startswith("Done: 11 of 11")


def test_only_running_its_own_cell_again_stops_a_sweep(stalled, monkeypatch):
    for cell_and_run in [("cell", "run 1"), ("another cell", "run 2"), (None, None)]:
        monkeypatch.setattr("ewc_nb.lessons.widgets.training.running_cell", lambda found=cell_and_run: found)
        SweepWidget(TINY, out=None)
        assert not stalled.worker.cancel.is_set()
    monkeypatch.setattr("ewc_nb.lessons.widgets.training.running_cell", lambda: ("cell", "run 3"))
    again = SweepWidget(TINY)
    assert not stalled.worker.is_alive()
    assert len(again.live) == 11


SHORT = {"estimators": "exact", "lambdas": [1, 1e4]}


def run(widget):
    widget.run_button.click()
    return widget.wait()


def test_live_runs_come_back_and_only_the_missing_are_trained():
    widget = SweepWidget(TINY, **SHORT)
    first = run(widget)
    assert "live-runs.csv" in widget.status.value
    assert load_results("live-runs.csv").accuracy.sum() == pytest.approx(first.accuracy.sum())
    again = SweepWidget(TINY, seeds=2, **SHORT)
    assert re.search("LIVE.*3 runs, 1 seed", again.banner.value)
    assert len(run(again)) == len(load_results("live-runs.csv")) == 6
    assert again.status.value.startswith("Done: 3 of 3")
    run(again)
    assert "all finished" in again.status.value


def test_the_status_is_true_of_the_present_choice():
    widget = SweepWidget(TINY, estimators=["exact", "sample"], lambdas=1)
    run(widget)
    assert re.match("Done: 3 of 3 .* all finished", widget.status.value)
    widget.controls["seeds"].value = (0, 1)
    assert widget.status.value.startswith("Run trains 2 estimators at λ = 10⁰, on 2 seeds: 3 of those 6 runs are left.")
    widget.ticks[2].value = False
    run(widget)
    assert "4 runs, 2 seeds" in widget.banner.value  # SAMPLE, with its one seed, does not hold back the second
    widget.lam.box.value = "250"
    assert "no curve has a point here" in widget.readout.value
    widget.ticks[0].value = False
    assert widget.status.value.startswith("Tick an estimator.")
    assert "Press Run" not in widget.banner.value
    widget.ticks[0].value = True
    widget.controls["preset"].value = "cifar10"
    assert all("needs a GPU" in text.value for text in (widget.banner, widget.status))
    assert "Press Run" not in widget.banner.value
    widget.check()


def test_a_loop_is_offered_no_preset():
    widget = SweepWidget(TrainingLoop("mine", lambda estimator, lam, seed: [[1.0]]))
    assert widget.controls["preset"].options == ("mine",)


def test_a_restart_shows_the_runs_and_keeps_no_other_file():
    widget = SweepWidget(TINY, **SHORT)
    widget.controls["seeds"].value = (0, 1)
    widget.controls["normalize"].value = True
    widget.controls["one_lambda"].value = True
    widget.ticks[2].value = True
    widget.lam.box.value = "250"
    assert "Run trains 2 estimators at λ = 2.5×10², on 2 seeds." in widget.status.value
    assert sorted(run(widget).lam) == [0] * 2 + [250] * 4
    again = SweepWidget(TINY, **SHORT)
    again.ticks[2].value = True
    again.controls["lam"].value = 250
    assert again.readout.value == widget.readout.value
    assert sorted(path.name for path in Path().iterdir()) == ["live-runs.csv", "live-runs.csv.lock"]


def test_a_finished_run_always_shows():
    Path("class").mkdir()
    widget = SweepWidget(TINY, seeds=2, files="class", **SHORT)
    run(widget)
    assert "LIVE" in widget.banner.value
    before = widget.image.value
    widget.controls["seeds"].value = (0, 1, 2)
    widget.controls["one_lambda"].value = True
    run(widget)
    assert widget.image.value != before


def test_run_asks_before_hours_of_work(monkeypatch):
    monkeypatch.setattr(schedule.Pace, "seconds", lambda *args: 7200.0)
    widget = SweepWidget(TINY, **SHORT)
    with pytest.raises(jobs.TooLong):
        run(widget)
    assert "about 2.0 hours" in widget.problem.value
    assert widget.live.empty
    widget.controls["one_lambda"].value = True
    assert (widget.problem.value, widget.anyway_button.layout.display) == ("", "none")
    widget.controls["one_lambda"].value = False
    widget.run_button.click()
    widget.join()
    widget.anyway_button.click()
    assert len(widget.wait()) == 3


def test_waiting_shows_progress_and_an_interrupt_stops_the_sweep(stalled, monkeypatch, capsys):
    def interrupt_once_shown(seconds):
        if "Running: 11 of 22" in capsys.readouterr().err:
            raise KeyboardInterrupt
        threading.Event().wait(seconds)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("ewc_nb.lessons.widgets.training.time", SimpleNamespace(sleep=interrupt_once_shown))
        stalled.wait()
    assert len(stalled.wait()) == 11
    assert stalled.status.value.startswith("Cancelled")


def test_run_trains_the_experiment_and_the_function_as_the_notebook_now_has_them(monkeypatch):
    def function_with(value):
        def mine(model, loader):
            return {name: torch.full_like(p, value) for name, p in model.named_parameters()}

        return mine

    after_the_cell = []
    events = SimpleNamespace(register=lambda event, call: after_the_cell.append(call), unregister=lambda *args: None)
    shell = SimpleNamespace(user_ns={"experiment": TINY, "mine": function_with(1.0)}, events=events)
    monkeypatch.setattr("ewc_nb.lessons.widgets.edits.get_ipython", lambda: shell)
    widget = SweepWidget(TINY, estimators=shell.user_ns["mine"], lambdas=1, out=None)
    for callback in after_the_cell:
        callback(None)
    first = run(widget)
    shell.user_ns["experiment"] = replace(TINY, name="another")  # the screen still says "tiny"
    assert run(widget).equals(first)
    shell.user_ns |= {"experiment": replace(TINY, steps=5), "mine": function_with(2.0)}
    second = run(widget)
    assert len(second) == 2
    assert set(second.settings).isdisjoint(first.settings)
    assert second.trace_1.max() == 2 * first.trace_1.max()


def test_under_papermill_saved_runs_are_trained_again(monkeypatch):
    run(SweepWidget(TINY, **SHORT))
    monkeypatch.setattr("ewc_nb.lessons.widgets.sweep.unattended", lambda: True)
    monkeypatch.setattr(SweepWidget, "move_controls", lambda self: None)
    widget = SweepWidget(TINY, **SHORT)
    assert len(widget.run_unattended()) == len(pd.read_csv("live-runs.csv")) == 3
    assert widget.status.value.startswith("Done: 3 of 3")


@pytest.mark.parametrize("out", ["thesis.txt/runs.csv", "thesis.txt", "."])
def test_a_file_that_cannot_be_written_gets_a_note(out):
    Path("thesis.txt").write_text("mine")
    widget = SweepWidget(TINY, out=out, **SHORT)
    assert len(run(widget)) == 3
    assert "not saved" in widget.notes.value
    assert ("Add a file name" in widget.notes.value) == (out == ".")
    assert "kept in" not in widget.status.value
    assert Path("thesis.txt").read_text() == "mine"
    save_results(widget.live, "FILE.csv")  # as the note advises
    assert len(load_results("FILE.csv")) == 3


def test_a_folder_of_the_classs_files():
    rows = load_results("digits").query("seed < 3").to_dict("records")
    for seed in range(3):
        ResultsFile(f"class/{seed}.csv").add([row for row in rows if row["seed"] == seed][: 40 if seed == 2 else None])
    save_results(load_results("mnist")[:2], "class/other.csv")
    widget = SweepWidget(files="class")
    assert re.search("FILES.*142 runs, 2 seeds.*same seeds: 40 runs.*30 stored seeds", widget.banner.value)
    assert "Not shown: 2 runs of mnist" in widget.notes.value
    expected = 100 * load_results("digits").query("seed < 2 and estimator == 'EXACT' and lam == 1e3").accuracy.mean()
    assert f"EXACT <b>{expected:.1f}%" in widget.readout.value
    before = widget.image.value
    widget.controls["over_stored"].value = False
    assert widget.image.value != before
    widget.controls["files"].value = "<nowhere>"
    assert "&lt;nowhere&gt; is neither" in widget.problem.value
    widget.controls["files"].value = "class/0.csv"
    assert (widget.problem.value, "71 runs, 1 seed" in widget.banner.value) == ("", True)


def test_what_is_missing_or_greyed_out_says_why():
    widget = SweepWidget()
    assert (widget.controls["paper"].disabled, "none for digits" in widget.controls["paper"].description) == (
        True,
        True,
    )
    widget.controls["preset"].value = "mnist"
    widget.ticks[-1].value = True
    assert "Not stored: SHUFFLED" in widget.banner.value


def test_the_papers_curves_alone_have_a_legend_and_gaps():
    widget = SweepWidget("cifar10")
    widget.controls["paper"].value = True
    main, *others = widget.figure.axes
    assert "paper" in main.get_title()
    assert [ax.get_visible() for ax in others] == [False, False]
    assert len(widget.figure.fig.legends[0].texts) == 6
    (sample,) = [line for line in main.lines if line.get_label() == "SAMPLE"]
    assert np.isnan(sample.get_ydata()[3])  # hidden in the paper's figure at λ = 1e3


def test_cancel_does_not_wait_for_the_data(monkeypatch):
    loading, release = threading.Event(), threading.Event()
    monkeypatch.setattr(trainers, "load_data", lambda preset: loading.set() or release.wait(60))
    widget = SweepWidget("cifar10")
    widget.run_button.click()
    assert loading.wait(60)
    widget.show_progress()
    assert widget.status.value.startswith("Loading the cifar10 images")
    widget.cancel_button.click()
    widget.wait()
    assert not release.is_set()
    assert widget.status.value.startswith("Cancelled")
    release.set()


def test_there_is_an_estimate_from_the_first_step():
    job = jobs.Job(print)
    job.begin("Running", total=500_000, seconds=1800)
    job.tick(1)
    assert job.seconds_left == pytest.approx(1800, rel=0.5)


def test_missing_data_is_offered_and_the_stored_curves_stay(tmp_path, monkeypatch):
    monkeypatch.setenv("EWC_NB_DATA", str(tmp_path))
    widget = SweepWidget(replace(PRESETS["mnist"], name="short", steps=2, batch=2), **SHORT)
    widget.controls["preset"].value = "mnist"
    with pytest.raises(FileNotFoundError):
        run(widget)
    assert "Press Download" in widget.problem.value
    assert widget.problem.value.count("-ubyte.gz") == 4
    assert "STORED" in widget.banner.value
    assert (widget.download_button.layout.display, widget.run_button.disabled) == (None, False)
    widget.controls["preset"].value = "short"
    assert (widget.problem.value, widget.download_button.layout.display) == ("", "none")
    assert "Failed" not in widget.status.value

    def download(dataset, on_bytes):
        on_bytes("images.gz", 0, 10)
        on_bytes("images.gz", 4, 10)
        widget.show_progress()
        seen.append((dataset, widget.status.value, widget.progress.value))
        pair = torch.rand(40, 784), torch.arange(40) % 10
        monkeypatch.setattr(trainers, "load_data", lambda preset: Data(pair, pair, "random"))

    seen = []
    monkeypatch.setattr("ewc_nb.lessons.widgets.training.download", download)
    widget.download_button.click()
    assert len(widget.wait()) == 3  # it went on to train
    assert [(dataset, text.split("…")[0], bar) for dataset, text, bar in seen] == [
        ("mnist", "Downloading images.gz", 0.4)
    ]


@pytest.mark.parametrize("kind", [SweepWidget, ForgettingWall])
def test_updates_arrive_where_messages_from_threads_are_dropped(monkeypatch, kind):
    """As on Colab. `page` is what the browser knows, and the test clicks the hidden button as page.html does."""
    widget = kind(TINY)
    page = {part.model_id: part.get_state() for part in descendants(widget.box)}

    def send_state(self, key=None):
        if threading.current_thread() is threading.main_thread() and self.model_id in page:
            page[self.model_id].update(self.get_state(key))

    monkeypatch.setattr(ipywidgets.Widget, "send_state", send_state)
    for part in descendants(widget.box):  # without a kernel, ipywidgets 7 would send no change by itself
        part.observe(lambda change: change.owner.send_state(change.name), part.keys)
    before = widget.image.value
    if kind is SweepWidget:
        widget.run_button.click()
    else:
        widget.controls["lam"].value = 1e5
    widget.join()
    assert page[widget.run_button.model_id]["disabled"]  # so messages were dropped
    assert not page[widget.pulse.model_id]["disabled"]
    widget.pulse.click()
    assert page == {part.model_id: part.get_state() for part in descendants(widget.box)}
    assert (widget.image.value != before, widget.pulse.disabled) == (True, True)
