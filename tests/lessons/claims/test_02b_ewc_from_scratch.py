"""What the prose of 02b_ewc_from_scratch.ipynb says."""

import copy
import io
from contextlib import redirect_stdout
from unittest.mock import patch

import nbformat
import torch
from pytest import approx
from torch.nn.functional import cross_entropy
from torch.nn.utils import parameters_to_vector

from ewc_nb import Batched, Empirical, Exact
from ewc_nb.lessons.exercises.checks import judge
from helpers import lesson


def live_claims(v):
    """The runs on B start from the same weights and see the same mini-batches. Only F and λ differ."""
    assert len(v["task_a"].train) == len(v["task_b"].train) == 320
    ewc_remembers_what_the_plain_network_forgets(v)
    the_shortcuts_need_a_larger_lambda(v)
    an_answer_runs_only_if_it_is_right(v)
    the_package_gives_the_same_numbers(v)
    the_penalty_pulls_the_weights_back(v)
    assert v["history_theory"][-1][0] == approx(v["history_b"][-1][0], abs=0.1)
    the_taylor_expansion_is_the_poorest_step(v)


def loss_at(v, theta, task):
    """The cross-entropy on a task's training set, for all the weights in one vector."""
    shapes = {name: weight.shape for name, weight in v["theta_star"].items()}
    parts = theta.split([shape.numel() for shape in shapes.values()])
    weights = {name: part.view(shape) for (name, shape), part in zip(shapes.items(), parts, strict=True)}
    x, y = v[task].train.tensors
    return cross_entropy(torch.func.functional_call(v["model_a"], weights, x), y)


def the_penalty_pulls_the_weights_back(v):
    model = copy.deepcopy(v["model_a"])
    penalties = []

    def penalty():
        value = v["our_penalty"](dict(model.named_parameters()), v["theta_star"], v["exact"], 1000)
        penalties.append(value.item())
        return value

    v["train"](model, v["task_b"], penalty)
    assert penalties[-1] < max(penalties[:50]) / 5
    start, end = (parameters_to_vector(m.parameters()).detach() for m in (v["model_a"], model))
    gradient = torch.func.grad(lambda theta: loss_at(v, theta, "task_b"))
    assert gradient(end).norm() < gradient(start).norm() / 10


def the_taylor_expansion_is_the_poorest_step(v):
    start, end = (parameters_to_vector(v[name].parameters()).detach() for name in ("model_a", "model_b"))
    delta = end - start
    assert v["real_rise"] > 1000 * v["predicted_rise"]
    near_rise = loss_at(v, start + delta / 10, "task_a") - loss_at(v, start, "task_a")
    assert 10 < near_rise / (v["predicted_rise"] / 100) < 100

    _, hessian_times = torch.func.vjp(torch.func.grad(lambda theta: loss_at(v, theta, "task_a")), start)
    (hessian,) = torch.vmap(hessian_times, chunk_size=64)(torch.eye(len(start), device=start.device))
    assert 0.5 < (hessian.diag() * delta**2).sum() / 2 / v["predicted_rise"] < 2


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
    for name in ("empirical", "batched"):
        assert v[f"history_{name}"][-1][0] == approx(plain_a, abs=0.1)
        assert v["trace"](v[name]) < v["trace"](v["exact"]) / 100
    for name, lam in (("empirical", 1e6), ("batched", 1e8)):
        assert min(v["train_with_ewc"](v[name], lam)[-1]) > 0.85
    on_a, on_b = v["train_with_ewc"](v["exact"], 1e8)[-1]
    assert on_a > 0.95
    assert on_b < v["history_exact"][-1][1] - 0.05
    if v["seed"] == 0:
        assert on_b == approx(0.86, abs=0.03)
        assert v["trace"](v["exact"]) / v["trace"](v["batched"]) == approx(45_000, rel=0.2)


def an_answer_runs_only_if_it_is_right(v):
    def wrong(theta, old, fisher, lam):
        return 0.0

    solved = v["check"]("penalty", v["penalty"]).state == "right"
    assert v["compute_penalty"] is (v["penalty"] if solved else v["our_penalty"])
    assert (v["compute_exact"] is v["exact_fisher"]) == solved
    with patch.dict(v["yours_or_ours"].__globals__, check=judge), redirect_stdout(io.StringIO()) as printed:
        assert v["yours_or_ours"]("penalty", wrong) is v["our_penalty"]
    assert "THE COURSE'S code, because your wrong does not pass" in printed.getvalue()


def the_package_gives_the_same_numbers(v):
    for name, estimator in (("exact", Exact()), ("empirical", Empirical()), ("batched", Batched(32, shuffle=False))):
        assert v["difference_from_package"](v[name], estimator) < 1e-3
        assert v["difference_from_package"](v["our_fisher"](v["model_a"], v["loader_a"], name), estimator) < 1e-3
    ours = v["our_penalty"](dict(v["model_b"].named_parameters()), v["theta_star"], v["exact"], 1)
    assert ours.item() == approx(v["predicted_rise"], rel=1e-4)
    assert v["history_package"][-1] == approx(v["history_exact"][-1], abs=0.025)


def test_each_shortcut_is_one_changed_line_away():
    def body(function):
        (source,) = [c.source for c in nbformat.read(lesson("02b"), 4).cells if c.source.startswith(f"def {function}(")]
        lines = [line.partition("#")[0].rstrip() for line in source.splitlines()[1:]]
        return [line for line in lines if line.startswith(" ")]

    for before, after in (("exact_fisher", "empirical_fisher"), ("empirical_fisher", "batched_fisher")):
        assert sum(old != new for old, new in zip(body(before), body(after), strict=True)) == 1


def test_the_hessian_is_the_gauss_newton_matrix_which_is_the_fisher_and_a_term_with_the_errors():
    x, y, theta = torch.randn(5, 2).double(), torch.tensor([0, 1, 2, 1, 0]), torch.randn(10).double()

    def z(theta):
        return (x @ theta[:4].view(2, 2)).tanh() @ theta[4:].view(2, 3)

    p = z(theta).softmax(1)
    g = torch.func.jacrev(lambda theta: z(theta).log_softmax(1))(theta)
    jacobian = torch.func.jacrev(z)(theta)
    fisher = torch.einsum("nc,nci,ncj->ij", p, g, g) / 5
    middle = p.diag_embed() - p[:, :, None] * p[:, None, :]
    torch.testing.assert_close(torch.einsum("nci,ncd,ndj->ij", jacobian, middle, jacobian) / 5, fisher)
    rest = torch.einsum("nc,ncij->ij", p - torch.eye(3)[y], torch.func.hessian(z)(theta)) / 5
    hessian = torch.func.hessian(lambda theta: cross_entropy(z(theta), y))(theta)
    torch.testing.assert_close(hessian, fisher + rest)
