"""What the prose of 04_per_parameter.ipynb says."""

import numpy as np
import torch
from pytest import approx

from ewc_nb.course import load_results
from ewc_nb.engine.estimators import normalized
from ewc_nb.experiments.snapshots import drift_on_next_task
from ewc_nb.lessons.plots.parameters import agreement, entries, pixel_shares


def median_ratio(a, b):
    return (a / b)[(a > 0) & (b > 0)].median().item()


def live_claims(v):
    the_explorers_cloud(v)
    scale_and_shape(v)
    the_scale_decides_the_drift(v)
    the_view_of_one_unit(v)
    a_few_examples_supply_the_fisher(v)


def the_explorers_cloud(v):
    start, end = v["snapshots"].fishers[0], v["snapshots"].fishers[200]
    exact, empirical = entries(end["EXACT"]), entries(end["EMPIRICAL"])
    torch.testing.assert_close(exact, v["F"]["EXACT"].double())
    both = (exact > 0) & (empirical > 0)
    assert (empirical[both] < exact[both] / 10).all()
    ratios = (exact / empirical)[v["important"]]
    assert ratios.quantile(0.95) < 3 * ratios.quantile(0.05)  # narrow, on axes that span a factor of millions
    for name in ("EXACT", "EMPIRICAL"):
        assert pixel_shares(end[name])[:, 2:6].sum() > 0.85
    assert median_ratio(exact / exact.sum(), empirical / empirical.sum()) == approx(1, rel=0.5)

    assert median_ratio(entries(start["EXACT"]), entries(start["EMPIRICAL"])) == approx(1, rel=0.2)
    assert median_ratio(entries(start["SAMPLE"]), entries(start["EMPIRICAL"])) == approx(1, rel=0.2)
    assert not torch.allclose(entries(start["SAMPLE"]), entries(start["EMPIRICAL"]))


def scale_and_shape(v):
    exact, _, _, empirical, batched = v["traces"].values()
    assert exact > 100 * empirical
    assert empirical > 10 * batched

    fisher, classes = v["fishers"]["EXACT"], v["task"].classes
    blank = ~v["images"].any(0)
    inactive = ~v["model"][:2](v["images"]).any(0)
    other_outputs = [c for c in range(10) if c not in classes]
    for free in (fisher["0.weight"][:, blank], fisher["0.weight"][inactive], fisher["4.weight"][other_outputs]):
        assert free.numel() > 0
        assert not free.any()

    assert v["difference_in_shape"](torch.tensor([6, 3, 1]), torch.tensor([0.05, 0.03, 0.02])) == approx(0.1)
    subset, _, empirical, _ = v["differences"].values()
    assert empirical < 0.15 < subset
    assert max(v["differences"].values()) < 0.5
    ranks, overlap = agreement(v["fishers"])
    assert ranks.EXACT["EMPIRICAL"] > 0.95
    assert overlap.EXACT["EMPIRICAL"] > 0.7


def the_scale_decides_the_drift(v):
    free, exact, empirical, scaled_up, scaled_down = v["drifts"].values()
    assert max(exact, scaled_up) < min(free, empirical, scaled_down) / 5
    assert [scaled_up, scaled_down] == approx([exact, empirical], rel=0.3)
    free, exact, empirical, scaled_up, scaled_down = v["old_accuracies"].values()
    assert min(exact, scaled_up) > 0.9 > max(free, empirical, scaled_down)


def the_view_of_one_unit(v):
    """Of the unit on which the view opens, and its 16 most and least important weights."""
    fisher = v["fishers"]["EXACT"]["0.weight"]
    unit = fisher.sum(1).argmax()
    order = fisher[unit].argsort()
    least, most = order[:16], order[-16:]

    def drifts(normalize):
        fishers = [normalized(v["fishers"][n]) if normalize else v["fishers"][n] for n in ("EXACT", "EMPIRICAL")]
        runs = [drift_on_next_task(v["snapshots"], 200, fisher, 1e3) for fisher in (None, *fishers)]
        return [run.moved["0.weight"][unit].abs() for run in runs]

    free, exact, empirical = drifts(normalize=False)
    assert exact[most].mean() < free[most].mean() / 10
    assert exact[least].mean() > free[least].mean() / 2
    assert empirical[most].mean() > free[most].mean() / 2
    _, _, rescaled = drifts(normalize=True)
    assert rescaled[most].mean() < free[most].mean() / 10


def a_few_examples_supply_the_fisher(v):
    shares, p = v["contributions"], v["p"]
    for name, share in shares.items():
        assert share.mean().item() == approx(v["traces"][name], rel=1e-3)
    exact, empirical = (share / share.sum() for share in shares.values())
    six = torch.maximum(exact, empirical).topk(6).indices
    assert 0.5 < exact[six].sum() < empirical[six].sum()
    assert torch.isin(six, p.argsort()[:10]).all()
    assert (1 - p[six]).min() > 30 * (1 - p.median())
    rest = exact[~torch.isin(torch.arange(len(p)), six)]
    assert rest.topk(12).values.sum() > rest.sum() / 2
    assert empirical.max() > exact.max()
    if v["seed"] == 0:
        assert [exact[six].sum().item(), empirical[six].sum().item()] == approx([0.69, 0.94], abs=0.01)
        assert v["labels"][six[0]] == 3
        assert 0.4 < empirical[six[0]] < 0.5
    assert (len(p), v["settings"].n) == (256, 12)


def test_for_most_seeds_sample_equals_empirical_and_a_subset_is_too_small():
    traces = load_results("digits").query("lam == 1").pivot(index="seed", columns="estimator", values="trace_1")
    assert np.isclose(traces["SAMPLE"], traces["EMPIRICAL"], rtol=1e-4, atol=0).mean() > 0.5
    assert (traces["EXACT (n=12)"] < traces["EXACT"]).mean() > 0.5
    assert 100 < (traces["EXACT"] / traces["EMPIRICAL"]).median() < 1000
    assert 1000 < (traces["EXACT"] / traces["BATCHED (b=32)"]).median() < 10_000
