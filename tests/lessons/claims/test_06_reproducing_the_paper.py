"""What the prose of 06_reproducing_the_paper.ipynb says."""

import numpy as np
import pandas as pd
import pytest
import torch
from pytest import approx

from ewc_nb.course import best, by_seed, load_results, paired, paper_table, trained, without_size

EXPERIMENTS = ["digits", "mnist", "cifar10-small", "cifar10-fitted"]
CHEAP = ["SAMPLE", "EMPIRICAL", "BATCHED (b)"]


def table_of(runs):
    return best(runs).rename(index=without_size).drop("NO EWC")


def gaps_of(preset, normalize=False):
    return paired(load_results(preset, normalize=normalize)).rename(index=without_size)


def at_best(runs, estimator):
    return by_seed(runs, estimator)[best(runs).lam[estimator]]


def live_claims(v):
    unpaired, same_seed = v["differences_of"]("SAMPLE").values()
    assert unpaired.mean() == approx(same_seed.mean())
    assert unpaired.std() > 4 * same_seed.std()
    assert 2 * unpaired.sem() > -same_seed.mean() > 3 * same_seed.sem()


def test_split_mnist_agrees_with_the_paper():
    runs = load_results("mnist")
    ours, paper = table_of(runs), paper_table("mnist").rename(index=without_size).drop("NO EWC")
    assert runs.seed.nunique() == 10
    assert ours.percent.tolist() == approx([99] * 5, abs=0.5)
    assert (ours.percent - paper.percent).abs().max() < 0.3
    assert (ours.half_rise - paper.half_rise).abs().max() < 0.5
    assert (ours.half_rise[CHEAP] - ours.half_rise["EXACT"] > [3, 3, 5]).all()


def test_normalised_curves_coincide_on_mnist():
    assert np.ptp(table_of(load_results("mnist", normalize=True)).half_rise.to_numpy()) < 1


def test_where_the_cifar_curves_rise():
    fitted, small = (table_of(load_results(name)).half_rise for name in ("cifar10-fitted", "cifar10-small"))
    paper = paper_table("cifar10").rename(index=without_size).half_rise
    for rise in (fitted, paper):
        assert (rise[["SAMPLE", "EMPIRICAL"]] > rise["EXACT"] + 3).all()
    assert paper["BATCHED (b)"] - paper["EMPIRICAL"] == approx(2, abs=0.1)
    assert 0 < fitted["BATCHED (b)"] - fitted["EMPIRICAL"] < 1
    four = small.drop("BATCHED (b)").to_numpy()
    assert np.ptp(four) < 0.5
    assert small["BATCHED (b)"] > four.max() + 1


@pytest.mark.parametrize("preset", EXPERIMENTS)
def test_exact_on_a_subset_rises_where_exact_does(preset):
    rise = table_of(load_results(preset)).half_rise
    assert rise["EXACT (n)"] == approx(rise["EXACT"], abs=np.log10(3))


@pytest.mark.parametrize(
    ("preset", "subset", "factor"), [("digits", "EXACT (n=12)", 4), ("mnist", "EXACT (n=500)", 1.2)]
)
def test_the_typical_trace_of_a_subset(preset, subset, factor):
    traces = load_results(preset).query("lam == 1").pivot(index="seed", columns="estimator", values="trace_1")
    assert (traces["EXACT"] / traces[subset]).median() == approx(factor, rel=0.15)


@pytest.mark.parametrize(("benchmark", "factor"), [("mnist", 2), ("cifar10", 1.5)])
def test_the_papers_times(benchmark, factor):
    seconds = paper_table(benchmark).seconds.rename(without_size)
    assert seconds["EXACT"] / seconds["BATCHED (b)"] == approx(factor, rel=0.1)
    assert seconds["EXACT (n)"] == approx(seconds["BATCHED (b)"], abs=1)


def test_the_papers_lead_is_under_two_unpaired_standard_errors():
    paper = paper_table("cifar10").rename(index=without_size)
    leads = paper.percent["EXACT"] - paper.percent[CHEAP]
    assert (round(leads.min(), 1), round(leads.max(), 1)) == (1.1, 1.6)
    assert (leads < 2 * np.hypot(paper["sem"]["EXACT"], paper["sem"][CHEAP])).all()


def test_eight_of_sixteen_intervals_favour_exact_and_none_another_estimator():
    gaps = pd.concat({preset: gaps_of(preset) for preset in EXPERIMENTS})
    assert len(gaps) == 16
    assert (gaps.difference - gaps.margin < 0).all()
    assert gaps.difference[gaps.difference + gaps.margin < 0].round(1).to_dict() == {
        ("digits", "SAMPLE"): -1.3,
        ("digits", "EMPIRICAL"): -1.2,
        ("mnist", "EXACT (n)"): -0.3,
        ("cifar10-small", "EMPIRICAL"): -0.9,
        ("cifar10-fitted", "EXACT (n)"): -0.6,
        ("cifar10-fitted", "SAMPLE"): -1.2,
        ("cifar10-fitted", "EMPIRICAL"): -0.8,
        ("cifar10-fitted", "BATCHED (b)"): -1.6,
    }
    assert gaps.difference["mnist"].abs().max() < 0.3
    assert gaps.difference.min() == approx(-1.5, abs=0.2)


def test_a_wrong_lambda_costs_far_more():
    runs = load_results("cifar10-fitted")
    exact, batched = (by_seed(runs, name)[100].mean() for name in ("EXACT", "BATCHED (b=32)"))
    assert exact - batched > 7
    assert batched - best(runs).percent["NO EWC"] < 1.5


def test_normalising_alone_removes_the_lead_over_empirical_on_digits():
    for preset in ("digits", "mnist", "cifar10-fitted"):
        gaps = gaps_of(preset, normalize=True)
        assert (gaps.difference.abs() < gaps.margin).all()
    assert (gaps.difference - gaps.margin < -1).all()  # on cifar10-fitted, a lead of a point is not ruled out

    plain, normalised = load_results("digits"), load_results("digits", normalize=True)
    assert set(plain.seed) == set(normalised.seed) == set(range(30))
    before, after = (at_best(runs, "EXACT") - at_best(runs, "EMPIRICAL") for runs in (plain, normalised))
    assert abs(after.mean()) < 0.2
    assert (before - after).mean() > 3 * (before - after).sem()  # the change itself is more than luck


@pytest.mark.slow
@pytest.mark.data
def test_one_cifar_network_fits_its_training_images_and_the_other_does_not():
    def true_labels_probability(preset):
        model, task = trained(preset, 0, "cpu")
        x, y = task.train
        p = model(x)[:, task.classes].softmax(1)
        return torch.where(y == task.classes[1], p[:, 1], p[:, 0])

    fitted, small = true_labels_probability("cifar10-fitted"), true_labels_probability("cifar10-small")
    assert fitted.min() > 0.5 > small.min()
    assert fitted.mean() > 0.99
