"""What the prose of 08_random_signs.ipynb says, and docs/results.md of the other measures of importance."""

import runpy

import numpy as np
import pytest
import torch
from pytest import approx
from torch import nn

from ewc_nb.course import Empirical, Exact, Signs, best, fisher_diagonal, paired, stored_successors, sweep
from helpers import ROOT


@pytest.fixture(scope="module")
def script():
    return runpy.run_path(ROOT / "scripts/sweep_successors.py")


def live_claims(v):
    assert np.mean(v["squared_sums"]) == 14
    assert 14 not in v["squared_sums"]

    ratios = v["ratios"]
    neither, times_b, signs, both = ratios["trained, shuffled"]
    assert [32 * neither, times_b, 32 * signs, both] == approx([1] * 4, abs=0.2)
    _, in_order, untrained = ratios.loc["step 1 only (times b)"]
    assert 1.5 < in_order < 3
    assert untrained > 20
    assert ratios.loc["steps 1 and 2"].tolist() == approx([1] * 3, abs=0.2)
    empirical = v["trace_of"](Empirical()) / v["exact_trace"]
    assert empirical < 0.1

    _, sample, signs = v["draws"].values()
    assert np.quantile(sample, 0.8) == approx(empirical, rel=1e-3)
    assert 1 / 5 < min(signs) < max(signs) < 5
    assert np.mean(signs) == approx(1, abs=0.2)
    smaller_batches = [v["trace_of"](Signs(4), draw) / v["exact_trace"] for draw in range(20)]
    assert np.std(smaller_batches) < np.std(signs)


def test_step_1_moves_the_curve_step_2_does_not_and_step_3_reaches_exact():
    table = best(stored_successors())
    rise = table.half_rise
    assert table.lam["BATCHED (b=32)"] > 1000 * table.lam["EXACT"]
    assert rise["BATCHED (b=32)"] > rise["EMPIRICAL"] + 1 > rise["EXACT"] + 2
    assert rise["signs_only"] == approx(rise["BATCHED (b=32)"], abs=0.3)
    assert rise["times_b_only"] == approx(rise["EMPIRICAL"], abs=0.3)
    assert rise["signed_true_labels"] == approx(rise["times_b_only"], abs=0.3)
    assert rise["SIGNS (b=32)"] == approx(rise["EXACT"], abs=0.1)
    assert table.lam["SIGNS (b=32)"] == table.lam["EXACT"] == 1000


@pytest.mark.parametrize("normalize", [False, True])
def test_the_cap_and_not_the_negation_costs_ewc_dr_its_accuracy(normalize):
    runs = stored_successors(normalize)
    gaps = paired(runs)
    uncapped, capped = gaps.loc["ewc_dr_uncapped"], gaps.loc["ewc_dr"]
    assert abs(uncapped.difference) < uncapped.margin
    assert -2.2 < capped.difference < -1
    assert capped.difference + capped.margin < 0
    cap_alone = paired(runs, "ewc_dr_uncapped").loc["ewc_dr"]
    assert cap_alone.difference + cap_alone.margin < 0


def test_the_weightings_of_two_classes(script):
    """For the bias of the true label's logit, d is 1, so the importance is the weighting itself."""
    p = 0.8
    model = nn.Linear(1, 2)
    model.bias.data = torch.tensor([p, 1 - p]).log()
    example = torch.zeros(1, 1), torch.tensor([0])
    found = [
        fisher_diagonal(model, example, Exact()),
        fisher_diagonal(model, example, Empirical()),
        script["ewc_dr_uncapped"](model, [example]),
        script["improved_empirical"](model, [example]),
    ]
    assert [importance["bias"][0].item() for importance in found] == approx([p * (1 - p), (1 - p) ** 2, p**2, 0.5])


def test_the_stored_runs_are_those_of_the_functions_as_they_now_stand(script):
    functions = [*script["STEPS"], *script["IMPORTANCES"]]
    names = [function.__name__ for function in functions]
    fresh = sweep("digits", seeds=1, estimators=functions, lambdas=1, device="cpu", progress=False)
    stored = stored_successors().query("seed == 0 and lam == 1")
    fresh_traces, stored_traces = (runs.set_index("estimator").trace_1[names].tolist() for runs in (fresh, stored))
    assert fresh_traces == approx(stored_traces, rel=0.2)
