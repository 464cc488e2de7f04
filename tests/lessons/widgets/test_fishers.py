import copy
import html
import math
import re
from dataclasses import replace

import pytest
import torch
from pytest import approx
from torch import nn

from ewc_nb.course import (
    Experiment,
    FisherExplorer,
    accuracy,
    batches,
    compare_layers,
    parameter_explorer,
    take_snapshots,
    train_task,
)
from ewc_nb.experiments.snapshots import drift_on_next_task
from ewc_nb.lessons.comparison import PIECE, heat_map, sample_pairs
from ewc_nb.lessons.plots.parameters import entries, plot_pixels
from ewc_nb.lessons.widgets.fishers import Views
from helpers import TINY, assert_same

SHAPES = {"scale": (), "bias": (7,), "token": (1, 1, 5), "conv": (4, 3, 2, 2), "embedding": (PIECE // 50, 130)}


def random_fisher(seed, shapes=SHAPES):
    generator = torch.Generator().manual_seed(seed)
    return {name: torch.rand(shape, generator=generator) ** 3 for name, shape in shapes.items()}


def printed(explorer):
    return html.unescape(explorer.printed.value)


@pytest.mark.parametrize("dtype", [torch.float64, torch.float16, torch.bfloat16])
def test_compare_layers_follows_the_formulas(dtype):
    a = {name: (1000 * f).to(dtype) for name, f in random_fisher(0).items()}  # its sums overflow in float16
    b = {name: 1e-30 * f for name, f in reversed(random_fisher(1).items())}
    table = compare_layers(a, b)
    assert list(table.index) == list(a)
    assert list(table.columns) == ["share", "trace_ratio", "shape_difference"]
    total = sum(f.double().sum() for f in a.values())
    for name, row in table.iterrows():
        x, y = a[name].double(), b[name].double()
        expected = [x.sum() / total, x.sum() / y.sum(), (x / x.sum() - y / y.sum()).abs().sum() / 2]
        assert list(row) == approx([value.item() for value in expected], rel=1e-9, abs=1e-12)


def test_tensors_of_zeros():
    one, zero = torch.ones(2, 2), torch.zeros(2, 2)
    a = {"both": one, "only_a": one, "only_b": zero, "neither": zero, "empty": torch.ones(0, 3)}
    b = a | {"only_a": zero, "only_b": one}
    table = compare_layers(a, b)
    assert list(table.trace_ratio) == approx([1, math.inf, 0, math.nan, math.nan], nan_ok=True)
    assert list(table.shape_difference) == approx([0, *[math.nan] * 4], nan_ok=True)
    explorer = FisherExplorer({"_$a^$": a, "<b>": b})
    assert "differ by 50%" in explorer.alt
    assert "<b>" not in explorer.printed.value
    for layer, zero_in in {"only_a": "<b>", "neither": "_$a^$ and in <b>"}.items():
        explorer.controls["layer"].value = layer
        explorer.check()
        assert f"all zero in {zero_in}." in explorer.alt


@pytest.mark.parametrize(
    ("other", "message"),
    [
        ({"module.w": torch.ones(2)}, "such as 'w'.*such as 'module.w'"),
        ({"w": torch.ones(1, 2)}, r"w has the shape \(2,\) .* but \(1, 2\)"),
        ({"w": torch.tensor([1, math.nan])}, "w holds NaN"),
        ({"w": torch.tensor([1, math.inf]).half()}, "w holds NaN or infinity"),
        ({"w": torch.tensor([1.0, -1.0])}, "w has a negative entry"),
        ({"w": torch.zeros(2)}, "no entry above zero"),
        ({"w": None}, "'w' is a NoneType"),
        ([torch.ones(2)], "not a list"),
    ],
)
def test_what_is_no_fisher_of_the_same_model_is_refused(other, message):
    fisher = {"w": torch.ones(2)}
    with pytest.raises((TypeError, ValueError), match=message):
        compare_layers(fisher, other)
    with pytest.raises((TypeError, ValueError), match=message):
        FisherExplorer({"mine": fisher, "again": fisher, "theirs": other})


def test_the_explorer_names_the_tensor_and_the_weights_that_differ():
    a = random_fisher(0) | {f"block.{i}.weight": torch.full((3, 3), 10.0) for i in range(300)}
    b = {name: f / 1000 for name, f in a.items()}
    b["block.123.weight"] *= 1000
    b["embedding"][-1, 17] += 0.5
    b["embedding"][3, 100] += 0.2
    explorer = FisherExplorer({"a": a, "b": b})
    assert re.findall(r"#\d  (\S+)", printed(explorer))[0] == "block.123.weight"
    x, y = entries(a), entries(b)
    assert f"differ by {(x / x.sum() - y / y.sum()).abs().sum() / 2:.0%}" in explorer.alt
    assert "would leave 1%" in explorer.alt  # 0.7 in the embedding's 43, which is 60% of a
    explorer.controls["layer"].value = "embedding"
    assert re.findall(r"embedding\[.*?\]", printed(explorer))[:2] == ["embedding[1309, 17]", "embedding[3, 100]"]
    for layer in ("scale", "token"):
        explorer.controls["layer"].value = layer
        explorer.check()
        assert "Every weight has the same share" in printed(explorer)


def test_long_names_keep_the_parts_that_tell_them_apart():
    name = "base_model.model.transformer.h.{}.attn.c_attn.lora_{}.default.weight"
    fisher = {name.format(block, matrix): torch.ones(2) for block in (0, 1) for matrix in "AB"}
    figure = Views({"a": fisher}).whole_model("a", "a")
    labels = [label.get_text() for label in figure.axes[0].get_yticklabels()]
    assert labels == [f"{block}.attn.c_attn.lora_{matrix}" for block in (0, 1) for matrix in "AB"]


def test_a_heat_map_keeps_each_entry_in_its_place():
    kernels = torch.rand(4, 3, 2, 2).to(memory_format=torch.channels_last)
    assert torch.equal(heat_map(kernels).tiles, kernels.double().flatten(1))
    large = torch.rand(1, 1000, 300, 2)
    found = heat_map(large)
    assert (found.axes, found.step) == ([1, 2, 3], (7, 2))
    assert found.tiles[5, 7] == approx(large[0, 35:42, 14:16].mean())


def test_the_cloud_pairs_each_weight_with_itself():
    x, y = sample_pairs((f, 2 * f) for f in random_fisher(0).values())
    assert len(x) == 10_000
    assert torch.equal(y, 2 * x)


def test_a_difference_in_shape_shows_at_its_pixel():
    a = {"0.weight": torch.ones(5, 16), "0.bias": torch.ones(5)}
    b = {name: f / 1000 for name, f in a.items()}
    b["0.weight"][:, 6] = 0  # row 1, column 2
    difference = plot_pixels({"EXACT": a, "SAMPLE": b}, "EXACT", "SAMPLE", 1000).axes[3].images[0].get_array()
    assert difference[1, 2] == approx(1 / 16)
    assert difference[2, 1] == approx(1 / 16 - 1 / 15)


@pytest.fixture(scope="module")
def snapshots():
    return take_snapshots(replace(TINY, steps=40), device="cpu")


def test_the_lessons_explorer_follows_its_controls(snapshots):
    explorer = parameter_explorer(snapshots)
    moves = [("a", "SAMPLE"), ("step", 0), ("shape_only", True), ("view", "layers"), ("layer", "4.weight")]
    moves += [("view", "one unit"), ("unit", explorer.controls["unit"].options[1]), ("b", "EXACT")]
    seen = {bytes(explorer.image.value)}
    for name, value in moves:
        explorer.controls[name].value = value
        explorer.check()
        seen.add(bytes(explorer.image.value))
    assert len(seen) == len(moves) + 1


def test_without_images_the_lessons_explorer_shows_the_layers():
    def tasks(seed):
        x = torch.randn(64, 10, generator=torch.Generator().manual_seed(seed))
        return [((x, y), (x, y), [0, 1]) for y in (x[:, :2] > 0).long().T]

    def model():
        return nn.Sequential(nn.Linear(10, 8), nn.ReLU(), nn.Linear(8, 2))

    explorer = parameter_explorer(take_snapshots(Experiment("mine", model, tasks, steps=5, batch=8, n=8, b=8)))
    assert explorer.controls["view"].options == ("layers",)
    assert "a row for each tensor" in explorer.alt


def test_the_drift_is_the_plain_loops(snapshots):
    model, optimizer = copy.deepcopy(snapshots.states[10])
    fisher, anchor = snapshots.fishers[10]["EMPIRICAL"], copy.deepcopy(dict(model.named_parameters()))

    def penalty():
        return 50 / 2 * sum((fisher[k] * (p - anchor[k].detach()) ** 2).sum() for k, p in model.named_parameters())

    train_task(model, optimizer, snapshots.next_task, batches(snapshots.next_task, snapshots.preset, 0), penalty)
    for _ in range(2):  # the snapshot itself stays as it was
        drift = drift_on_next_task(snapshots, 10, fisher, 50.0)
        assert_same(drift.moved, {k: (p - anchor[k]).detach() for k, p in model.named_parameters()}, 1e-3)
        assert drift.old_accuracy == accuracy(model, snapshots.task)
