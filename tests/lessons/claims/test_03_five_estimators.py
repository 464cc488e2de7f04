"""What the prose of 03_five_estimators.ipynb says, on each preset that it offers."""

from itertools import combinations, product
from math import prod

import numpy as np
import torch
from pytest import approx, mark

from ewc_nb.course import Batched, Empirical, Exact, Sample, fisher_diagonal, load_results


def live_claims(v):
    true_label = torch.eye(3, dtype=torch.bool)
    assert v["three_squares"][true_label].max() < v["three_squares"][~true_label].min() / 10
    assert v["three_p"][true_label].min() > 0.8
    empirical_needs_a_confident_and_correct_model(v)
    sample_is_usually_empirical_and_exact_on_average(v)
    batched_is_diluted(v)


def empirical_needs_a_confident_and_correct_model(v):
    exact, empirical = v["traces"].values()
    assert v["steps"][-1] == v["settings"].steps
    assert exact[0] == approx(empirical[0], rel=0.3)
    assert exact[-1] > 100 * empirical[-1]  # "hundreds of times too small"

    ratio, network, undecided, labels = v["empirical_over_exact"], v["network"], v["undecided"], v["labels"]
    before, after = (model(v["images"])[:, v["task"].classes].softmax(1) for model in (network, undecided))
    assert torch.equal(before.argmax(1), v["y_true"].long())
    assert torch.equal(after.argmax(1), v["y_true"].long())
    assert after.max() < 0.6
    assert ratio(undecided, labels) == approx(1, abs=0.2)
    assert (v["one_wrong"] != labels).sum() == 1
    assert ratio(network, v["one_wrong"]) > 1


def sample_is_usually_empirical_and_exact_on_average(v):
    draws, exact, empirical, task = v["draws"], v["exact_trace"].item(), v["empirical_trace"].item(), v["task"]

    def by_the_package(estimator, seed=0):
        fisher = fisher_diagonal(v["network"], task.train, estimator, classes=task.classes, seed=seed)
        return fisher["4.weight"][task.classes[1]].sum().item()

    assert [exact, empirical] == approx([by_the_package(Exact()), by_the_package(Empirical())], rel=1e-2)
    assert np.median([by_the_package(Sample(), seed) for seed in range(3)]) == approx(empirical, rel=1e-2)
    same = draws == empirical
    assert same.double().mean() > 0.5
    assert (draws[~same] > exact).all()
    assert draws.mean().item() == approx(exact, rel=0.3)  # four standard errors


def batched_is_diluted(v):
    b, gradients = v["settings"].b, v["G"]
    as_they_are, no_cancellation, no_dilution = v["gaps"].values()
    assert b / 2 < as_they_are < b
    assert no_cancellation > as_they_are / 2.5
    assert no_dilution < as_they_are / 5
    assert v["same_length"].norm(dim=1).tolist() == approx([1] * len(gradients))
    squares = gradients.square().sum(1)
    assert squares.topk(len(squares) // 20).values.sum() > 0.9 * squares.sum()

    mu_squared, variance = gradients.mean(0).square().sum(), gradients.var(0, correction=0).sum()
    assert as_they_are == approx(((mu_squared + variance) / (mu_squared + variance / b)).item(), rel=0.2)


def test_the_example_by_hand():
    model = torch.nn.Linear(1, 2).double()
    model.weight.data = torch.tensor([[0.0], [1.0]]).double()
    model.bias.data.zero_()  # the second bias is the example's θ
    x = torch.tensor([[9], [1 / 4], [4], [1 / 9]]).double().log()
    y = torch.tensor([1, 0, 1, 0])
    p = model(x).softmax(1).detach()
    assert p[:, 1].tolist() == approx([0.9, 0.2, 0.8, 0.1])

    def value(estimator, rows=slice(None), labels=y):
        return fisher_diagonal(model, (x[rows], labels[rows]), estimator)["bias"][1].item()

    def sample(draw):
        return value(Empirical(), labels=torch.tensor(draw))

    assert [value(Exact(), [i]) for i in range(4)] == approx([0.09, 0.16, 0.16, 0.09])
    five = [value(Exact()), value(Exact(), [1, 2]), sample([1, 0, 0, 0]), value(Empirical())]
    assert [*five, value(Batched(2, shuffle=False))] == approx([0.125, 0.16, 0.175, 0.025, 0.0025])
    assert np.mean([value(Exact(), list(pair)) for pair in combinations(range(4), 2)]) == approx(0.125)
    chances = {draw: prod(p[range(4), draw].tolist()) for draw in product((0, 1), repeat=4)}
    assert chances[1, 0, 1, 0] == approx(0.52, abs=0.005)
    assert sum(chance * sample(draw) for draw, chance in chances.items()) == approx(0.125)


@mark.parametrize(("preset", "b"), [("digits", 32), ("mnist", 128)])
def test_over_many_seeds_batched_is_about_b_times_smaller_than_empirical(preset, b):
    traces = load_results(preset).query("lam == 1").pivot(index="seed", columns="estimator", values="trace_1")
    assert (traces["EMPIRICAL"] / traces[f"BATCHED (b={b})"]).median() == approx(b, rel=0.4)
