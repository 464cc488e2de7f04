"""After an edit, no run of the earlier code passes for one of the new. Without an edit, a sweep resumes."""

import importlib
import sys
import threading
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import nbformat
import pandas as pd
import pytest
import torch
from torch import nn

from ewc_nb import Experiment, TrainingLoop, load_results, sweep
from ewc_nb.course import SweepWidget
from helpers import TINY, lesson
from running import execute

OPTIONS = {"seeds": 1, "estimators": "exact", "lambdas": 1, "out": "runs.csv", "progress": False}
LOOP = """
from functools import partial
RATE = 0.1
CACHE = {}
def helper(): return 0.01
def closing(size): return lambda: size
closure = closing(0.001)
def train(estimator, lam, seed, options):
    CACHE[seed, lam] = True
    return [[round(RATE + helper() + closure() + options["lr"], 3)]]
run = partial(train, options={"lr": 0.5})
"""


def loop(source=LOOP):
    exec(source, names := {"__name__": "__main__"})
    return TrainingLoop("mine", names["run"], estimators="exact", lambdas=1)


def press_run(widget):
    widget.run_button.click()
    return widget.wait()


@pytest.mark.parametrize(
    ("old", "new", "name"),
    [("0.1\n", "0.2\n", "RATE"), ("0.01\n", "0.11\n", "helper"), ("0.001", "0.101", "size"), ("0.5", "0.6", "run")],
)
def test_an_edited_loop_stops_and_names_the_edit_and_the_ways_on(old, new, name):
    assert sweep(loop(), **OPTIONS).accuracy.tolist() == [0.611] * 2
    saved = Path("runs.csv").read_bytes()
    edited = loop(LOOP.replace(old, new))
    with pytest.raises(ValueError, match=rf"runs\.csv holds mine.*since: `{name}`\. .*new file.*assume_unchanged=True"):
        sweep(edited, **OPTIONS | {"seeds": 2})
    assert Path("runs.csv").read_bytes() == saved
    assert sweep(edited, **OPTIONS | {"out": "new.csv"}).accuracy.tolist() == [0.711] * 2
    with pytest.warns(UserWarning, match="kept apart"):
        assert load_results(".").groupby("preset").accuracy.mean().tolist() == [0.711, 0.611]


def test_a_loop_resumes_as_it_was_defined_and_as_its_own_runs_have_left_it():
    first = loop()
    sweep(first, **OPTIONS)
    sweep(first, **OPTIONS | {"seeds": 2})
    again = loop()
    assert len(sweep(again, **OPTIONS | {"seeds": 3})) == 6
    assert list(again.run.func.__globals__["CACHE"]) == [(2, 0), (2, 1)]


def test_the_users_word_is_needed_once_and_cannot_join_two_versions():
    sweep(loop(), **OPTIONS)
    edited = LOOP.replace("0.1\n", "0.2\n")
    assert sweep(loop(edited), **OPTIONS, assume_unchanged=True).accuracy.tolist() == [0.611] * 2
    assert sweep(loop(edited), **OPTIONS).accuracy.tolist() == [0.611] * 2
    press_run(SweepWidget(loop(), out="runs.csv"))
    with pytest.raises(ValueError, match="several versions"):
        sweep(loop(LOOP.replace("0.1\n", "0.3\n")), **OPTIONS, assume_unchanged=True)


def test_an_estimator_that_reads_more_examples_is_trained_again(capsys):
    def reading(most):
        def mine(model, loader):
            count = min(most, len(loader.dataset))
            return {name: torch.full_like(p, count) for name, p in model.named_parameters()}

        return sweep(TINY, **OPTIONS | {"estimators": mine, "progress": True}).trace_1[1]

    assert reading(200) / reading(250) == pytest.approx(200 / 250)
    assert "kept apart, and trained again. This has changed: `most`." in capsys.readouterr().err
    reading(200)
    assert "2 of them already saved" in capsys.readouterr().err
    with pytest.warns(UserWarning, match="kept apart"):
        assert load_results("runs.csv").estimator.tolist() == ["NO EWC", "mine (variant 1)", "mine (variant 2)"]


def test_runs_of_a_module_that_was_not_reloaded_are_not_its_new_codes(monkeypatch):
    monkeypatch.syspath_prepend(Path.cwd())
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    Path("my_loop.py").write_text("def run(estimator, lam, seed):\n    return [[0.5]]\n")
    mine = importlib.import_module("my_loop")
    Path("my_loop.py").write_text("def run(estimator, lam, seed):\n    return [[0.75]]\n")
    assert sweep(TrainingLoop("mine", mine.run), **OPTIONS).accuracy[0] == 0.5
    with pytest.raises(ValueError, match="`run`"):
        sweep(TrainingLoop("mine", importlib.reload(mine).run), **OPTIONS)


def from_files():
    def model():
        pretrained = nn.Linear(2, 2)
        pretrained.load_state_dict(torch.load("weights.pt"))
        return nn.Sequential(pretrained, nn.Linear(2, 2))

    def tasks(seed):
        pair = torch.load("inputs.pt"), torch.arange(8) % 2
        return [(pair, pair, [0, 1])] * 2

    return Experiment("files", model, tasks, steps=2, batch=4)


@pytest.mark.parametrize(
    ("file", "cause"), [("weights.pt", "a file that it reads"), ("inputs.pt", "tasks have changed")]
)
def test_weights_and_data_from_files_count(file, cause):
    contents = {"weights.pt": lambda: nn.Linear(2, 2).state_dict(), "inputs.pt": lambda: torch.rand(8, 2)}
    for name, content in contents.items():
        torch.save(content(), name)
    pd.testing.assert_frame_equal(sweep(from_files(), **OPTIONS), sweep(from_files(), **OPTIONS))
    torch.save(contents[file](), file)
    with pytest.raises(ValueError, match=cause):
        sweep(from_files(), **OPTIONS)


def test_run_trains_the_new_code_and_keeps_the_earlier_runs_apart():
    mine = loop()
    widget = SweepWidget(mine)
    assert press_run(widget).accuracy.tolist() == [0.611] * 2
    mine.run.func.__globals__["RATE"] = 0.2
    assert press_run(widget).accuracy.tolist() == [0.711] * 2
    assert "EXACT <b>71.1%" in widget.readout.value
    assert SweepWidget(loop()).live.accuracy.tolist() == [0.611] * 2
    again = SweepWidget(loop(LOOP.replace("0.1\n", "0.2\n")))
    assert again.live.accuracy.tolist() == [0.711] * 2
    assert SweepWidget(loop(LOOP.replace("0.1\n", "0.3\n"))).live.empty


def test_another_learning_rate_under_the_widget_is_trained_and_saved():
    for lr in (0.01, 0.02):
        widget = SweepWidget(replace(TINY, lr=lr), estimators="exact", lambdas=1)
        assert widget.live.empty
        assert len(press_run(widget)) == 2
        assert widget.notes.value == ""
    assert pd.read_csv("live-runs.csv").settings.value_counts().tolist() == [2, 2]


def test_a_run_during_which_the_code_is_edited_is_not_kept(monkeypatch):
    def run(estimator, lam, seed, options):
        if lam:
            started.set()
            assert release.wait(60)
        return [[options["lr"]]]

    started, release, options = threading.Event(), threading.Event(), {"lr": 0.5}
    shell = SimpleNamespace(execution_count=1)
    widget = SweepWidget(TrainingLoop("mine", partial(run, options=options)), estimators="exact", lambdas=1)
    monkeypatch.setattr("ewc_nb.lessons.widgets.edits.get_ipython", lambda: shell)
    widget.run_button.click()
    assert started.wait(60)
    options["lr"], shell.execution_count = 0.75, 2
    release.set()
    with pytest.raises(RuntimeError, match="edited while it trained"):
        widget.wait()
    assert pd.read_csv("live-runs.csv").accuracy.tolist() == [0.5]
    assert press_run(widget).accuracy.tolist() == [0.75] * 2


@pytest.mark.slow
def test_lesson_9_without_its_kfac_penalty_forgets_as_if_it_had_no_ewc(tmp_path):
    """The cells that define the loop run three times in one kernel: as they are, again, and with the edit."""
    cells = [cell.source for cell in nbformat.read(lesson("09"), 4).cells if "study" in cell.metadata.get("tags", [])]
    assert sum(cell.count("return self.lam * ") for cell in cells) == 1
    press = """
widget = SweepWidget(study, estimators=kfac, lambdas=10)
was_there = len(widget.live)
widget.start()
seen.append((was_there, *widget.wait().sort_values("lam").accuracy))"""
    edited = [cell.replace("return self.lam * ", "return 0 * ") for cell in cells]
    claims = """
assert [there for there, _, _ in seen] == [0, 2, 1], seen
assert seen[0][2] > seen[0][1] + 0.1 and abs(seen[2][2] - seen[2][1]) < 1e-5, seen"""
    sources = ["seed, device, seen = 0, 'cpu', []", *cells, press, *cells, press, *edited, press, claims]
    execute(nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, sources))), tmp_path)
