"""What the prose of 04_per_parameter.ipynb says, on each preset that it offers."""

import numpy as np
import torch
from pytest import approx, mark

from ewc_nb.course import compare_layers, load_results
from ewc_nb.experiments.snapshots import drift_on_next_task
from ewc_nb.lessons.plots.parameters import entries, pixel_shares


def median_ratio(a, b):
    return (a / b)[(a > 0) & (b > 0)].median().item()


def live_claims(v):
    the_explorers_cloud(v)
    scale_and_shape(v)
    the_scale_decides_the_drift(v)
    the_view_of_one_unit(v)
    a_few_examples_supply_the_fisher(v)
    train_mode_hides_the_bias(v)


def the_explorers_cloud(v):
    exact, empirical = v["F"]["EXACT"].double(), v["F"]["EMPIRICAL"].double()
    assert median_ratio(exact, empirical) > 100
    assert median_ratio(exact[v["important"]], empirical[v["important"]]) == approx(v["ratio"], rel=0.5)
    for name in ("EXACT", "EMPIRICAL"):
        shares = pixel_shares(v["fishers"][name])
        quarter = len(shares) // 4
        assert shares[:, quarter:-quarter].sum() > 0.8
    blank = ~v["images"].any(0)
    assert blank.any()
    assert not v["fishers"]["EXACT"]["0.weight"][:, blank].any()

    start = v["snapshots"].fishers[0]
    exact, empirical = entries(start["EXACT"]), entries(start["EMPIRICAL"])
    assert median_ratio(exact, empirical) == approx(1, rel=0.2)
    # The control for "Why the shapes differ": here every image has nearly the same p.
    assert v["difference_in_shape"](exact, empirical) < v["differences"]["EMPIRICAL"]


def scale_and_shape(v):
    exact, _, _, empirical, batched = v["traces"].values()
    assert exact > 100 * empirical
    assert empirical > 10 * batched
    assert v["difference_in_shape"](torch.tensor([6, 3, 1]), torch.tensor([0.05, 0.03, 0.02])) == approx(0.1)
    subset, _, empirical, _ = v["differences"].values()
    assert empirical < min(subset, 0.3)

    layers = v["layers"]
    assert layers["share"]["0.weight"] > 0.5
    assert layers["trace_ratio"].max() < 2 * layers["trace_ratio"].min()
    within_the_tensors = (layers["share"] * layers["shape_difference"]).sum()
    assert within_the_tensors > 0.8 * empirical


def the_scale_decides_the_drift(v):
    free, exact, empirical, scaled_up, scaled_down = v["drifts"].values()
    assert max(exact, scaled_up) < min(free, empirical, scaled_down) / 3
    free, exact, empirical, scaled_up, scaled_down = (score for _, score in v["outcomes"].values())
    assert min(exact, scaled_up) > max(0.9, free, empirical, scaled_down)


def the_view_of_one_unit(v):
    """It opens on the most important unit. That unit's most important weights stay in place under EXACT alone."""
    fisher = v["fishers"]["EXACT"]["0.weight"]
    unit = fisher.sum(1).argmax()
    most = fisher[unit].topk(fisher.shape[1] // 4).indices

    def drift(name):
        run = drift_on_next_task(v["snapshots"], v["settings"].steps, v["fishers"][name], v["lam"])
        return run.moved["0.weight"][unit, most].abs().mean()

    assert drift("EXACT") < drift("EMPIRICAL") / 3


def a_few_examples_supply_the_fisher(v):
    shares, p = v["contributions"], v["p"]
    for name, share in shares.items():
        assert share.mean().item() == approx(v["traces"][name], rel=1e-2)
    exact, empirical = (share / share.sum() for share in shares.values())
    six = torch.maximum(exact, empirical).topk(6).indices
    assert 20 * 6 / len(p) < exact[six].sum() < empirical[six].sum()
    assert torch.isin(six, p.argsort()[: len(p) // 20]).all()
    assert (1 - p[six]).min() > 30 * (1 - p.median())

    # EXACT (n) is usually too small, and now and then far too large. It is neither if all images count equally.
    generator = torch.Generator().manual_seed(0)
    subsets = torch.stack([torch.randperm(len(p), generator=generator)[: v["settings"].n] for _ in range(400)])
    real, equal = (values[subsets].mean(1) / values.mean() for values in (exact, v["squares"]))
    assert real.median() < 1 < 2 < real.max()
    assert equal.std() < real.std() / 5


def train_mode_hides_the_bias(v):
    exact, _, in_train_mode, in_eval_mode = v["cnn_fishers"].values()
    ratios = compare_layers(exact, in_train_mode)["trace_ratio"]
    assert ratios["conv.bias"] > 1e6 * ratios.drop("conv.bias").max()
    ratios = compare_layers(exact, in_eval_mode)["trace_ratio"]
    assert ratios.max() < 30 * ratios.min()


@mark.parametrize("preset", ["digits", "mnist"])
def test_for_most_seeds_sample_equals_empirical(preset):
    traces = load_results(preset).query("lam == 1").pivot(index="seed", columns="estimator", values="trace_1")
    assert np.isclose(traces["SAMPLE"], traces["EMPIRICAL"], rtol=1e-4, atol=0).mean() > 0.5
    assert (traces["EXACT"] / traces["EMPIRICAL"]).median() > 100
