"""What the prose of 02b_ewc_from_scratch.ipynb says."""

import copy
import io
from contextlib import redirect_stdout
from functools import partial
from unittest.mock import patch

import nbformat
import numpy as np
import torch
from pytest import approx
from torch.nn.utils import clip_grad_value_, parameters_to_vector

from ewc_nb import Batched, Empirical, Exact, fisher_diagonal
from ewc_nb.course import paper_table
from ewc_nb.lessons.exercises.checks import judge
from helpers import lesson


def live_claims(v):
    """The runs on B start from the same weights and see the same mini-batches. Only F and λ differ."""
    assert len(v["task_a"].train) == len(v["task_b"].train) == 320
    ewc_remembers_what_the_plain_network_forgets(v)
    the_shortcuts_need_a_larger_lambda(v)
    an_answer_runs_only_if_it_is_right(v)
    the_package_gives_the_same_numbers(v)
    sgd_diverges_and_adam_hides_it(v)
    assert v["history_theory"][-1][0] == approx(v["history_b"][-1][0], abs=0.1)
    the_taylor_expansion_is_the_poorest_step(v)


def the_taylor_expansion_is_the_poorest_step(v):
    assert v["real_rise"] > 1000 * v["predicted_rise"]
    assert v["real_rise"] > 100 * abs(v["taylor_rise"])
    assert (v["some_h"] < 0).sum() > 3


def ewc_remembers_what_the_plain_network_forgets(v):
    learned_a, _ = v["history_a"][-1]
    plain_a, _ = v["history_b"][-1]
    ewc_a, ewc_b = v["history_exact"][-1]
    assert learned_a > 0.95
    assert plain_a < learned_a - 0.15
    lowest = min(a for a, _ in v["history_exact"])
    assert lowest < learned_a - 0.05  # it drops at first
    assert ewc_a - lowest > (learned_a - lowest) / 2  # and wins back most of that
    assert ewc_a - plain_a > (learned_a - plain_a) / 2
    assert ewc_b > 0.85


def the_shortcuts_need_a_larger_lambda(v):
    plain_a = v["history_b"][-1][0]
    traces = v["traces"]
    for name, lam in (("EMPIRICAL", 1e6), ("BATCHED", 1e8)):
        assert v["histories"][name][-1][0] == approx(plain_a, abs=0.1)
        assert traces[name] < traces["EXACT"] / 100
        assert min(v["train_with_ewc"](v["fishers"][name], lam)[-1]) > 0.85
    if v["seed"] == 0:
        assert traces["EXACT"] / traces["BATCHED"] == approx(45_000, rel=0.2)


def an_answer_runs_only_if_it_is_right(v):
    def wrong(theta, old, fisher, lam):
        return 0.0

    solved = v["check"]("penalty", v["penalty"]).state == "right"
    assert v["compute_penalty"] is (v["penalty"] if solved else v["our_penalty"])
    assert (v["compute_exact"] is v["exact_fisher"]) == solved
    with patch.dict(v["yours_or_ours"].__globals__, check=judge), redirect_stdout(io.StringIO()) as printed:
        assert v["yours_or_ours"]("penalty", wrong) is v["our_penalty"]
    assert "THE COURSE'S wrong, because yours does not pass" in printed.getvalue()


def the_package_gives_the_same_numbers(v):
    for name, estimator in (("EXACT", Exact()), ("EMPIRICAL", Empirical()), ("BATCHED", Batched(32, shuffle=False))):
        from_package = parameters_to_vector(fisher_diagonal(v["model_a"], v["loader_a"], estimator).values())
        assert (
            parameters_to_vector(v["fishers"][name].values()) - from_package
        ).abs().sum() < 1e-3 * from_package.sum()
    assert v["history_package"][-1] == approx(v["history_exact"][-1], abs=0.025)


def steps_on_b(v, lam, make_optimizer, largest_gradient=None):
    """Train on B with EXACT. Returns the weights before and after each step, and the last accuracies."""
    model = copy.deepcopy(v["model_a"])
    theta = dict(model.named_parameters())
    optimizer = make_optimizer(model.parameters())
    path = [parameters_to_vector(theta.values()).detach()]
    optimizer.register_step_post_hook(lambda *_: path.append(parameters_to_vector(theta.values()).detach()))
    if largest_gradient:
        optimizer.register_step_pre_hook(lambda *_: clip_grad_value_(theta.values(), largest_gradient))
    history = v["train"](
        model, v["task_b"], lambda: v["our_penalty"](theta, v["theta_star"], v["exact"], lam), optimizer
    )
    return torch.stack(path), history[-1]


def sgd_diverges_and_adam_hides_it(v):
    sgd = partial(torch.optim.SGD, lr=v["lr"])
    assert min(v["with_sgd"][1.5][-1]) > 0.8
    assert max(v["with_sgd"][4][-1]) < 0.25
    below, above = (steps_on_b(v, product / (v["lr"] * v["largest_f"]), sgd)[1] for product in (1.9, 2.3))
    assert min(below) > 0.8 > min(above)
    assert steps_on_b(v, v["lambdas"][4], sgd)[0][-1].isnan().any()
    assert min(*v["history_adam"][-1], *v["history_proximal"][-1]) > 0.8

    path, (on_a, on_b) = steps_on_b(v, 1e8, partial(torch.optim.Adam, lr=0.02))
    assert path.diff(dim=0).abs().max() < 1.5 * 0.02
    assert on_a > 0.95
    assert 0.7 < on_b < v["history_exact"][-1][1] - 0.05
    if v["seed"] == 0:
        assert on_b == approx(0.86, abs=0.03)
    # The control: SGD does not diverge either, if its steps are no larger than Adam's.
    assert min(steps_on_b(v, v["lambdas"][4], sgd, largest_gradient=0.02 / v["lr"])[1]) > 0.8


def test_the_papers_seconds_are_quoted_rightly():
    (text,) = [cell.source for cell in nbformat.read(lesson("02b"), 4).cells if cell.id == "seconds"]
    seconds = paper_table("mnist").seconds[["EXACT", "EMPIRICAL", "BATCHED (b=128)", "NO EWC"]]
    assert "{:.0f} seconds with EXACT, {:.0f} with EMPIRICAL, {:.0f} with BATCHED, and {:.0f} ".format(*seconds) in text


def test_one_anchor_is_exact_for_quadratic_losses_and_two_anchors_are_not():
    curvature, best = np.array([2.0, 3, 5]), np.array([1.0, -4, 7])  # of three tasks' losses in one weight

    def minimum(curvatures, centres):
        return np.average(centres, weights=curvatures)

    a, b, c = curvature
    after_b = minimum([a, b], [best[0], best[1]])
    joint = curvature @ best / curvature.sum()
    assert minimum([a + b, c], [after_b, best[2]]) == approx(joint)
    assert minimum([a, b, c], [best[0], after_b, best[2]]) != approx(joint, rel=0.01)
