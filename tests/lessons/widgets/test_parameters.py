import copy
from dataclasses import replace

import pytest
import torch

from ewc_nb.experiments.snapshots import take_snapshots
from ewc_nb.experiments.training import accuracy, batches, train_task
from ewc_nb.lessons.plots.parameters import disagreements, entries, entries_by_layer, entry_name, plot_disagreements
from ewc_nb.lessons.widgets.explorer import parameter_explorer
from ewc_nb.sweeps.drift import drift_on_next_task
from helpers import TINY, assert_same


@pytest.fixture(scope="module")
def snapshots():
    return take_snapshots(replace(TINY, steps=40), device="cpu")


def test_every_view_follows_the_controls_that_it_shows(snapshots):
    explorer = parameter_explorer(snapshots)
    c, seen = explorer.controls, []
    others = {"a": "SAMPLE", "b": "EXACT", "layer": "4 (Linear 64→10)", "step": 0, "shape_only": True}
    for view in c["view"].options:
        c["view"].value = view
        seen.append(explorer.image.value)
        for name, value in (others | {"unit": c["unit"].options[1]}).items():
            if c[name].layout.display != "none":
                before, c[name].value = c[name].value, value
                explorer.check()
                seen.append(explorer.image.value)
                c[name].value = before
    assert len(set(map(bytes, seen))) == len(seen) == 20


@pytest.mark.parametrize("step", [0, 10])
def test_the_drift_is_the_plain_loops(snapshots, step):
    model, optimizer = copy.deepcopy(snapshots.states[step])
    fisher, anchor = snapshots.fishers[step]["EMPIRICAL"], copy.deepcopy(dict(model.named_parameters()))

    def penalty():
        return 50 / 2 * sum((fisher[k] * (p - anchor[k].detach()) ** 2).sum() for k, p in model.named_parameters())

    train_task(model, optimizer, snapshots.next_task, batches(snapshots.next_task, snapshots.preset, 0), penalty)
    drift = drift_on_next_task(snapshots, step, 50.0, normalize=False)
    assert_same(drift.moved["EMPIRICAL"], {k: (p - anchor[k]).detach() for k, p in model.named_parameters()}, 0.02)
    assert drift.old_accuracy["EMPIRICAL"] == pytest.approx(accuracy(model, snapshots.task), abs=0.01)


def test_the_named_parameters_are_the_ones_that_disagree():
    a = {"0.weight": torch.rand(9, 7) + 1, "0.bias": torch.rand(9) + 1, "out.weight": torch.rand(2, 9) + 1}
    a["0.weight"][5, 2] = a["out.weight"][1, 4] = 3
    b = {name: f / 1000 for name, f in a.items()}
    b["0.weight"][5, 2], b["out.weight"][1, 4] = 0, 0.03
    places = disagreements(entries(a), entries(b), 2)
    assert [entry_name(a, "all layers", place) for place in places] == ["out.weight[1, 4]", "0.weight[5, 2]"]
    assert disagreements(entries(a), entries(a) / 1000, 2) == []
    assert list(entries_by_layer(a)) == ["0 (Linear 7→9)", "out (Linear 9→2)"]


def test_a_difference_in_shape_shows_at_its_pixel():
    a = {"0.weight": torch.ones(5, 16), "0.bias": torch.ones(5)}
    b = {name: f / 1000 for name, f in a.items()}
    b["0.weight"][:, 6] = 0  # row 1, column 2
    figure = plot_disagreements({"EXACT": a, "SAMPLE": b}, "EXACT", "SAMPLE", "all layers")
    difference = figure.axes[3].images[0].get_array()
    assert difference[1, 2] == pytest.approx(100 / 16)
    assert difference[2, 1] == pytest.approx(100 / 16 - 100 / 15)
