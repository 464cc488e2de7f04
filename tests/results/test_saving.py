"""A sweep loses nothing, whatever happens to it."""

import errno
import itertools
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path

import pandas as pd
import pytest
import torch
from torch import nn

from ewc_nb import Experiment, load_results, sweep
from ewc_nb.results.saving import ResultsFile
from ewc_nb.results.schema import RUN
from ewc_nb.sweeps import schedule, trainers
from ewc_nb.sweeps.own_loop import row_from
from ewc_nb.sweeps.runs import Run
from helpers import TINY, command, run

SMALL = "sweep", "--estimators", "exact", "--lambdas", "10", "--device", "cpu", "--seeds"


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def has_rows(path):
    return path.exists() and len(path.read_text().splitlines()) > 1


def measured(runs):
    return runs.drop(columns="seconds").sort_values(RUN, ignore_index=True)


def test_only_unfinished_runs_are_trained(tmp_path, monkeypatch):
    out, trained, later_tasks = tmp_path / "runs.csv", [], schedule.later_tasks
    first = sweep(TINY, seeds=1, out=out, progress=False)

    def spy(preset, data, start, runs, tick):
        trained.extend(runs)
        return later_tasks(preset, data, start, runs, tick)

    monkeypatch.setattr(schedule, "later_tasks", spy)
    both = sweep(TINY, seeds=2, out=out, progress=False)
    assert [run.seed for run in trained] == [1] * 11
    pd.testing.assert_frame_equal(both[:11], first)
    pd.testing.assert_frame_equal(measured(load_results(out)), measured(both))


@pytest.mark.skipif(os.name != "posix", reason="needs signals")
@pytest.mark.parametrize("name", ["SIGINT", "SIGKILL"])
@pytest.mark.slow
def test_the_same_command_resumes_after_a_signal(tmp_path, name):
    out = tmp_path / "runs.csv"
    same = command(*SMALL, 8, "--out", out)
    # A shell that starts the tests in the background tells them to ignore Ctrl-C.
    hear = lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)  # noqa: E731
    with subprocess.Popen(same, stderr=subprocess.PIPE, text=True, preexec_fn=hear) as process:
        wait_until(lambda: has_rows(out))
        process.send_signal(getattr(signal, name))
        said = process.communicate(timeout=60)[1]
    assert "Traceback" not in said
    assert ("the same command goes on" in said) == (name == "SIGINT")
    saved = out.read_text()
    assert 0 < len(load_results(out)) < 16
    run(*same)
    assert out.read_text().startswith(saved)
    assert len(pd.read_csv(out)) == len(load_results(out)) == 16


def test_a_full_disk_keeps_the_earlier_rows(tmp_path, monkeypatch):
    out = tmp_path / "runs.csv"
    sweep(TINY, seeds=1, out=out, progress=False)
    saved = out.read_bytes()

    def fsync(descriptor):
        if os.fstat(descriptor).st_size > len(saved):
            raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", fsync)
        with pytest.raises(OSError, match=r"No space left.*rows are safe"):
            sweep(TINY, seeds=2, out=out, progress=False)
    assert out.read_bytes() == saved
    sweep(TINY, seeds=2, out=out, progress=False)
    assert len(load_results(out)) == 22


@pytest.mark.parametrize("name", ["Digits (wide)", "MyRun", "DIGITS", "=a, \"b\"; 'c'", "Größe"])
def test_a_presets_name_goes_in_and_out_unchanged(tmp_path, monkeypatch, name):
    options = {"seeds": 1, "estimators": "exact", "lambdas": 1, "out": tmp_path / "runs.csv", "progress": False}
    first = sweep(replace(TINY, name=name, steps=2), **options)
    monkeypatch.setattr(schedule, "later_tasks", None)  # so that training again would raise
    pd.testing.assert_frame_equal(sweep(replace(TINY, name=name, steps=2), **options), first)
    assert first.preset.tolist() == load_results(options["out"]).preset.tolist() == [name] * 2


@pytest.mark.parametrize("name", ["", " a", "a  b", "a\nb"])
def test_a_name_that_a_file_would_change_is_refused(name):
    with pytest.raises(ValueError, match="cannot hold the name"):
        replace(TINY, name=name)


@pytest.mark.parametrize("refusals", [3, 10**6], ids=["a scanner", "a spreadsheet"])
def test_a_file_that_windows_holds_loses_no_run(tmp_path, monkeypatch, refusals):
    out, real, left = tmp_path / "runs.csv", Path.open, iter(range(refusals))
    options = {"estimators": "exact", "lambdas": 1, "out": out, "progress": False}
    sweep(TINY, seeds=1, **options)

    def held(path, mode="r", *args, **options):
        if path == out and "+" in mode and next(left, None) is not None:
            raise PermissionError(errno.EACCES, "Access is denied")
        return real(path, mode, *args, **options)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "open", held)
        with pytest.warns(UserWarning, match=r"wait in runs\.waiting\.csv") if refusals > 3 else nullcontext():
            sweep(TINY, seeds=3, **options)
    assert len(pd.read_csv(out)) == (2 if refusals > 3 else 6)
    assert len(load_results(out)) == 6
    monkeypatch.setattr(schedule, "later_tasks", None)
    sweep(TINY, seeds=3, **options)
    assert len(pd.read_csv(out)) == 6
    assert list(tmp_path.glob("*.csv")) == [out]


@pytest.mark.slow
def test_two_sweeps_share_one_file(tmp_path):
    out = tmp_path / "runs.csv"
    processes = [subprocess.Popen(command(*SMALL, 4, "--first-seed", k, "--out", out)) for k in (0, 2)]
    assert [process.wait(120) for process in processes] == [0, 0]
    assert len(pd.read_csv(out)) == len(load_results(out)) == 12


def rows_of(seeds, tasks=2):
    """As a sweep would save them."""
    return [row_from("two", Run(None, 0.0, seed), [[0.5] * tasks] * tasks) | {"settings": "x"} for seed in seeds]


def test_three_writers_start_one_new_file(tmp_path):
    def write(out, seeds):
        file = ResultsFile(out)
        file.saved_runs()
        for rows in [[], *([row] for row in rows_of(seeds))]:
            file.add(rows)

    for trial in range(3):
        out = tmp_path / f"{trial}.csv"
        with ThreadPoolExecutor(3) as pool:
            list(pool.map(write, [out] * 3, [(0, 1), (1, 2), (3, 0)]))
        assert sorted(pd.read_csv(out).seed) == [0, 1, 2, 3]


def test_a_writer_keeps_what_another_has_added_and_widens_the_file_for_more_tasks(tmp_path):
    one, other = ResultsFile(tmp_path / "runs.csv"), ResultsFile(tmp_path / "runs.csv")
    one.add(rows_of(range(50)))
    other.add(rows_of([50]))
    one.add(rows_of([50, 51]))
    other.add(rows_of([51, 52]))
    other.add(rows_of([53], tasks=3))
    saved = pd.read_csv(one.path)
    assert saved.seed.tolist() == list(range(54))
    assert saved.accuracy_3.count() == 1


def test_an_interrupted_sweep_without_a_file_keeps_its_runs_and_says_where(monkeypatch, capsys):
    options = {"seeds": 2, "estimators": "exact", "lambdas": 1, "progress": False}
    later_tasks = schedule.later_tasks

    def interrupted(preset, data, first, runs, tick):
        if runs[0].seed:
            raise KeyboardInterrupt
        return later_tasks(preset, data, first, runs, tick)

    with monkeypatch.context() as patch:
        patch.setattr(schedule, "later_tasks", interrupted)
        patch.setattr(schedule, "cores", lambda: 1)
        with pytest.raises(KeyboardInterrupt):
            sweep(TINY, **options)
    (kept,) = Path.cwd().iterdir()
    assert f"out={str(kept)!r}" in capsys.readouterr().err
    assert load_results(kept).seed.tolist() == [0, 0]
    sweep(TINY, **options)
    assert list(Path.cwd().iterdir()) == [kept]


def test_what_is_too_large_is_refused_before_any_training(monkeypatch):
    monkeypatch.setattr(trainers, "train_locally", None)
    for seeds in (itertools.count(), range(10**30)):
        with pytest.raises(ValueError, match="fewer seeds"):
            sweep(TINY, seeds=seeds)
    with pytest.raises(ValueError, match="may have 1,000,000 steps"):
        replace(TINY, steps=10**9)
    pair = torch.rand(2, 1), torch.arange(2)
    many = Experiment("many", lambda: nn.Linear(1, 2), lambda seed: [(pair, pair, [0, 1])] * 200, batch=2)
    with pytest.raises(ValueError, match="would grow past the limit of 50 MB"):
        sweep(many, seeds=1, lambdas=range(1, 1500))


def test_other_settings_are_not_mixed_in(tmp_path):
    out = tmp_path / "runs.csv"
    sweep(TINY, seeds=1, lambdas=1, out=out, progress=False)
    with pytest.raises(ValueError, match=r"other settings.*steps=12.*steps=5"):
        sweep(replace(TINY, steps=5), out=out)


@pytest.mark.parametrize("content", [b"my thesis", b"a,b\n1,2\n", b"\x89PNG\xff\x00"])
def test_another_file_is_never_overwritten(tmp_path, content):
    out = tmp_path / "precious.csv"
    out.write_bytes(content)
    with pytest.raises(ValueError, match=r"precious\.csv is not"):
        sweep(TINY, out=out)
    assert out.read_bytes() == content


@pytest.mark.slow
def test_a_cluster_that_loses_a_worker_gives_the_local_rows(tmp_path):
    from distributed import Client

    def dask(*args):
        local = "--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"
        shared = "--scheduler-file", tmp_path / "scheduler.json"
        return subprocess.Popen([sys.executable, "-m", "dask", *args, *local, *shared], cwd=tmp_path)

    out = tmp_path / "cluster.csv"
    processes = [dask("scheduler", "--port", "0")]
    processes += [dask("worker", "--nthreads", "1", "--no-nanny", "--name", name) for name in ("kept", "killed")]
    try:
        with Client(scheduler_file=tmp_path / "scheduler.json", timeout=60) as client:
            client.wait_for_workers(2, timeout=60)
            names = {w["name"]: address for address, w in client.scheduler_info()["workers"].items()}
            processes.append(
                subprocess.Popen(command(*SMALL, 8, "--out", out, "--scheduler", client.scheduler.address))
            )
            wait_until(lambda: has_rows(out) and client.processing()[names["killed"]])
            processes[2].kill()
            assert len(load_results(out)) < 16
            assert processes[3].wait(300) == 0
    finally:
        for process in processes:
            process.kill()
            process.wait()
    local = sweep("digits", seeds=8, estimators="exact", lambdas=10, device="cpu", progress=False)
    pd.testing.assert_frame_equal(measured(load_results(out)), measured(local), rtol=0.02)
