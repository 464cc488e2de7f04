"""The sizes of stacks, on made-up devices whose step times are given."""

from dataclasses import replace

import pytest
from torch import nn

from ewc_nb import Exact, sweep
from ewc_nb.experiments.data import load_data
from ewc_nb.experiments.presets import PRESETS
from ewc_nb.sweeps import schedule
from ewc_nb.sweeps.runs import Listener, Run, count_steps
from ewc_nb.sweeps.threads import train_locally
from helpers import CNN, TINY, data_for


def test_stacks_shrink_to_the_free_memory(monkeypatch):
    assert schedule.capacity(TINY, load_data(TINY))[1] > 10
    monkeypatch.setattr(schedule, "free_memory", lambda device: 10**5)
    assert schedule.capacity(TINY, load_data(TINY)) == (1, 1)


@pytest.mark.parametrize(
    ("launches", "a_run", "width"),
    [(0.001, 0.00001, 71), (0, 0.0003, 12), (0, 0.01, 1), (0.01, 0.00001, 71), (0.008, 0.002, 8), (0.06, 0.005, 2)],
    ids=["quick", "slow", "one run is too slow", "bound by launches", "a ResNet on a card", "ten minutes at most"],
)
def test_a_stack_is_widened_while_that_is_quick_or_gains_time(monkeypatch, launches, a_run, width):
    tried = []
    monkeypatch.setattr(schedule, "time_step", lambda preset, data, n, tick: tried.append(n) or launches + a_run * n)
    assert schedule.find_pace(PRESETS["mnist"], load_data(TINY), 71, None).width == width  # 8,000 steps in 30 s
    assert max(tried) <= 2 * width


@pytest.mark.parametrize("preset", [TINY, CNN, replace(TINY, model=lambda: nn.Linear(64, 10))])
def test_the_progress_counts_the_fishers_and_ends_at_its_total(preset):
    data, steps = data_for(preset), []
    runs = [Run(None, 0.0, 0), Run(Exact(), 1.0, 0), Run(Exact(3), 1.0, 0)]
    train_locally(preset, data, runs, Listener(on_rows=list, on_steps=steps.append))
    epoch = len(data.train[1]) // 5 // preset.batch
    assert sum(steps) == count_steps(preset, data.sizes, runs) == preset.steps * (1 + 4 * 3) + 5 * (epoch + 1)


@pytest.mark.parametrize(("step", "warns"), [(0.001, False), (200.0, True)])
def test_a_sweep_of_hours_says_so_before_it_trains(monkeypatch, capsys, step, warns):
    monkeypatch.setattr(schedule, "LONGEST_STACK_SECONDS", float("inf"))

    def stop(*args):
        raise KeyError("training began")

    monkeypatch.setattr(schedule, "time_step", lambda *args: step)
    monkeypatch.setattr(schedule, "cores", lambda: 1)
    monkeypatch.setattr("ewc_nb.sweeps.threads.first_task", stop)
    with pytest.raises(KeyError, match="training began"):
        sweep(TINY, seeds=1, estimators="exact", lambdas=1, device="cpu")
    # 12 steps for the shared first task, 48 for each of the two runs and 40 for five Fishers, two at a time.
    assert ("about 4.1 hours" in capsys.readouterr().err) == warns
