"""What the text and the answers of 00_lecture.ipynb say."""

import copy
import math
from itertools import pairwise

import nbformat
import numpy as np
import pytest
import torch
from pytest import approx

from ewc_nb.course import Exact, best, by_seed, curves, fisher_diagonal, load_results, loops, paper_table
from helpers import lesson


def true_gradient(model, x, y, classes):
    log_p = model(x)[classes].log_softmax(0)[classes.index(int(y))]
    return torch.cat([part.flatten() for part in torch.autograd.grad(log_p, list(model.parameters()))])


def gap_at_32(g):
    """EMPIRICAL's trace over BATCHED's, on average over batches of 32 of these gradients, drawn with replacement."""
    mean_square = g.square().sum(1).mean()
    return mean_square / (mean_square / 32 + 31 / 32 * g.mean(0).square().sum())


def live_claims(v):
    traces = v["traces"]

    # Question 1.
    assert min(v["told"]["EWC"], v["told"]["replay"]) > 0.95
    assert v["not_told"]["EWC"] < 0.25
    assert v["not_told"]["replay"] > 0.8

    # Question 4, and both walls. Between the two BATCHED runs, only λ changes.
    exact, batched = v["wall"].wait().to_dict("records")
    _, still_weak = v["second_wall"].wait().to_dict("records")  # as it opens, it does not give question 9 away
    v["second_wall"].controls["right_lam"].value = 1e7
    _, stronger = v["second_wall"].wait().to_dict("records")
    assert v["ratio"] > 2000
    assert exact["trace_1"] / batched["trace_1"] > 2000
    assert max(batched["accuracy"], still_weak["accuracy"]) < min(exact["accuracy"], stronger["accuracy"]) - 0.03
    assert min(exact["accuracy_1"], stronger["accuracy_1"]) > 0.9

    # Question 2, at the δ at which it opens.
    assert v["large_change"] > 10 * v["small_change"]
    assert v["small_change"] < 0.03

    # The mean KL is close to ½ F δ².
    network = copy.deepcopy(v["early_model"]).double()
    x, classes = v["x"].double(), v["task"].classes
    place = classes[0], v["ranked"][-1]
    last_weights = fisher_diagonal(network, (x, v["y"]), Exact(), classes=classes)["4.weight"]
    with torch.no_grad():
        log_p = network(x)[:, classes].log_softmax(1)
        network[-1].weight[place] += 1e-3
        log_q = network(x)[:, classes].log_softmax(1)
    mean_kl = (log_p.exp() * (log_p - log_q)).sum(1).mean().item()
    assert mean_kl == approx(last_weights[place].item() * 1e-3**2 / 2, rel=0.01)

    # Question 3.
    assert not torch.equal(v["y"], v["shuffled"])
    assert len(set(v["by_labels"].values())) == 1

    # The loop that is timed for BATCHED computes BATCHED.
    torch.testing.assert_close(
        v["batched_loop"](), loops.batched(v["model"], v["x"], v["y"], 32, classes=classes), rtol=0.05, atol=1e-11
    )

    # Question 5.
    assert v["in_training"]["EXACT"][0] == approx(v["in_training"]["EMPIRICAL"][0], rel=0.1)
    assert v["gap"] > 10

    # Question 6. The runs that equal EMPIRICAL and the much larger ones are all the runs.
    assert 100 < v["like_empirical"] < 200
    assert v["like_empirical"] + sum(value > 10 * traces["EMPIRICAL"] for value in v["draws"]) == 200

    # Question 7. Over the six doublings, the trace falls by a mean factor that is nearer to 2 than to 1 or 3.
    by_batch = v["by_batch"]["BATCHED"]
    assert by_batch[0] == approx(traces["EMPIRICAL"], rel=1e-3)
    assert all(after < before for before, after in pairwise(by_batch))
    assert (by_batch[0] / by_batch[-1]) ** (1 / 6) == approx(2, abs=0.5)

    # The cause is dilution. With gradients of equal length most of the gap closes, and without their signs it stays.
    network = copy.deepcopy(v["model"]).double()
    g = torch.stack([true_gradient(network, x_n, y_n, classes) for x_n, y_n in zip(x, v["y"], strict=True)])
    assert g.square().sum(1).topk(len(g) // 10).values.sum() > 0.8 * g.square().sum()
    assert gap_at_32(g.abs()) > 10
    assert gap_at_32(g / g.norm(dim=1, keepdim=True)) < 8


def test_the_input_that_is_worked_by_hand():
    model = torch.nn.Linear(1, 2).double()
    with torch.no_grad():
        model.weight.zero_()
        model.bias.copy_(torch.tensor([math.log(0.999), math.log(0.001)]))
    x, y = torch.ones(1, 1).double(), torch.tensor([0])  # so d = 1 for the true class's weight
    assert loops.exact(model, x)["weight"][0].item() == approx(0.001, rel=0.002)
    assert loops.empirical(model, x, y)["weight"][0].item() == approx(0.000001)


def test_batched_peaks_as_high_as_exact_at_a_much_larger_lambda():
    table = best(load_results("digits"))
    exact, batched = table.loc["EXACT"], table.loc["BATCHED (b=32)"]
    assert exact.seeds == 30
    assert batched.percent == approx(exact.percent, abs=1.5)
    assert batched.lam >= 1000 * exact.lam


def test_a_copied_lambda_gives_nearly_no_gain():
    runs = load_results("digits")
    without = by_seed(runs, "NO EWC")[0].mean()
    gain = by_seed(runs, "EXACT")[1e3].mean() - without
    batched_gains = by_seed(runs, "BATCHED").mean() - without
    assert gain > 5
    assert abs(batched_gains[1e3]) < 0.1 * gain


def test_the_curves_nearly_coincide_once_each_fisher_sums_to_1():
    def widest_gap(runs):
        means = curves(runs).query("lam > 0").groupby("lam").percent
        return (means.max() - means.min()).max()

    assert round(widest_gap(load_results("digits", normalize=True))) <= 2
    assert widest_gap(load_results("digits")) > 8


def test_uniform_lies_between_no_ewc_and_all_five_estimators():
    percent = best(load_results("digits", normalize=True, controls=True)).percent
    five = percent.drop(["NO EWC", "UNIFORM", "SHUFFLED"])
    assert len(five) == 5
    assert percent["NO EWC"] + 3 < percent["UNIFORM"] < five.min() - 1


@pytest.mark.parametrize("name", ["EXACT", "EXACT (n=500)", "SAMPLE", "EMPIRICAL", "BATCHED (b=128)"])
def test_the_papers_table_is_quoted_rightly(name):
    (text,) = [cell.source for cell in nbformat.read(lesson("00"), 4).cells if cell.id == "paper"]
    mnist, cifar = paper_table("mnist"), paper_table("cifar10")
    rows = [table.loc[name] for table in (mnist, cifar)]
    quoted = " | ".join(f"{row.percent:.2f} ± {row['sem']:.2f} | {row.seconds:.0f}" for row in rows)
    assert f"| {name.removesuffix(' (b=128)')} | {quoted} |" in text
    lead = cifar.percent["EXACT"] - cifar.percent[name]
    assert 0 <= lead < 2 * np.hypot(cifar["sem"]["EXACT"], cifar["sem"][name])
