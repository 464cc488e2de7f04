import math
import re

import pytest
import torch
from pytest import approx
from torch.utils.data import DataLoader, TensorDataset

from ewc_nb import Batched, Empirical, Exact, Sample, Signs, audit, convert_lambda, fisher_diagonal
from helpers import small_problem, zero_model
from recipes import IN_THE_WILD, like, recipe

DETAILS = {
    "Avalanche": {"reduction": "mean", "factor": 1, "batch_size": None, "nearest": "BATCHED"},
    "PyCIL": {"reduction": "mean", "factor": 1, "cap": 1e-4, "batch_size": 128},
    "Mammoth": {"reduction": None, "factor": 1, "nearest": "EMPIRICAL"},
    "FACIL": {"reduction": "mean", "batch_size": 64},
    "moskomule": {"examples": 200, "factor": 1},
    "kuc2477": {"examples": 1024, "changes": ("leaves gradients in .grad",)},
    "ariseff": {"examples": 200, "nearest": "SAMPLE"},
    "ContinualAI": {"nearest": None},
    "GT-RIPL": {"reduction": "mean", "factor": None, "normaliser": "multiplies by the loader's batch size"},
    "van de Ven": {"normaliser": "divides by one less than the number of terms", "nearest": "EXACT"},
}


@pytest.mark.parametrize("name", IN_THE_WILD)
def test_the_ten_public_recipes(name):
    function, labels, squares, eval_mode = IN_THE_WILD[name]
    expected = {"labels": labels, "squares": squares, "eval_mode": eval_mode, "cap": None} | DETAILS[name]
    report = audit(function)
    assert {key: getattr(report, key) for key in expected} == expected


@pytest.mark.parametrize(
    "estimator", [Exact(), Exact(100), Sample(), Empirical(), Batched(), Batched(50, "sum")], ids=str
)
def test_our_own_estimators(estimator):
    report = audit(estimator)
    assert (report.nearest, report.factor, report.eval_mode, report.changes) == (
        estimator.family,
        1,
        True,
        (),
    )
    assert report.reduction == getattr(estimator, "reduction", None)
    assert (report.advice() == []) == (estimator == Exact())


def test_the_values_of_the_odd_recipes():
    model = zero_model(1, [math.log(4), 0])
    for y, argmax, weighted in (([0, 1], 0.04, 0.08), ([0, 0, 0, 0, 1], 0.04, 0.0512)):
        loader = DataLoader(TensorDataset(torch.ones(len(y), 1), torch.tensor(y)))
        for labels, expected in (("argmax", argmax), ("true-weighted", weighted)):
            assert fisher_diagonal(model, loader, like(labels=labels))["bias"].tolist() == approx([expected] * 2)


def test_a_constant_factor_and_a_sum():
    report = audit(like(b=None, reduction="sum", factor=0.5))
    assert (report.reduction, report.factor) == ("sum", 0.5)
    assert "0.5 times" in repr(report)


def test_it_claims_no_more_than_its_data_shows():
    def first_2000(model, loader):
        return fisher_diagonal(model, loader.dataset[:2000])

    assert "on data sets of up to 1,280 examples this is EXACT" in repr(audit(first_2000))
    assert audit(first_2000, examples=5000).advice() == ["It uses only about 2,000 examples: use all, or say how many."]
    assert "all 5,000 that were tried" in repr(audit(Exact(), examples=5000))


def ones(model, loader):
    return [torch.ones_like(p) for p in model.parameters()]


def noise(model, loader):
    return [torch.rand_like(p) for p in model.parameters()]


def magnitudes(model, loader):
    return [p.detach().square() for p in model.parameters()]


def blend(model, loader):
    both = (fisher_diagonal(model, loader, e).values() for e in (Exact(), Empirical()))
    return [(a + b) / 2 for a, b in zip(*both, strict=True)]


def tempered(model, loader):
    return fisher_diagonal(model, loader, Sample(), forward=lambda m, x: 3 * m(x))


@pytest.mark.parametrize(
    "function",
    [
        *(ones, noise, magnitudes, blend, tempered),
        *(like(labels=labels, first=400) for labels in ("argmin", "uniform", "unweighted")),
        *(like(power=power, first=100) for power in (1, 4)),
    ],
)
def test_it_does_not_guess(function):
    report = audit(function)
    assert (report.labels, report.nearest) == ("unknown", None)


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (lambda model, loader: 1 / 0, "raised ZeroDivisionError"),
        (lambda model: None, "raised TypeError"),
        (lambda model, loader: None, "returned NoneType"),
        (lambda model, loader: [torch.ones(2)], r"returned the shape (2,)"),
        (lambda model, loader: {"w": torch.ones(2)}, "no tensor for the parameter"),
        (lambda model, loader: [-f for f in ones(model, loader)], "negative"),
    ],
)
def test_a_broken_function_is_reported_in_plain_words(function, words):
    report = audit(function)
    assert words in report.problem
    assert (report.labels, report.squares, report.factor) == ("unknown", "unknown", None)


def test_a_function_that_changes_the_weights_is_found_out_and_the_generator_is_left_alone():
    def stepping(model, loader):
        fisher = recipe(model, loader, b=None)
        torch.optim.SGD(model.parameters(), 1e3).step()
        return fisher

    before = torch.get_rng_state()
    assert "changes the weights" in audit(stepping).changes
    assert torch.equal(torch.get_rng_state(), before)


def test_the_users_words_stay_text():
    def failing(model, loader):
        raise ValueError("<b>bold</b>")

    failing.__name__ = "<i>mine</i>"
    html = audit(failing)._repr_html_()
    assert "&lt;i&gt;mine" in html
    assert "&lt;b&gt;bold" in html


def test_conversion_of_a_pure_change_of_scale():
    model, *data = small_problem()
    converted = convert_lambda(5, model, data, Batched(6, "sum"), Batched(6), seed=0)
    assert (converted.lam, converted.shape_difference) == approx((5 * 36, 0))
    for halves, expected in (({"source_half": False}, 30), ({"target_half": False}, 7.5)):
        assert convert_lambda(5, model, data, like(factor=3), Empirical(), **halves).lam == approx(expected)


def test_conversion_reports_the_shape_that_is_left():
    def only_weights(model, loader):
        return [torch.ones(2, 1), torch.zeros(2)]

    model, x = zero_model(1, [0.0, 0.0]), torch.ones(3, 1)  # EXACT is 0.25 everywhere
    converted = convert_lambda(1, model, x, only_weights, Exact())
    assert (converted.lam, converted.shape_difference) == approx((2, 0.5))
    assert "50%" in str(converted)


def test_conversion_to_a_random_estimator_averages_its_draws_and_says_how_sure_it_is():
    """One batch of SIGNS has a trace that is off by about its own size. Its mean is EXACT's."""
    model, x, _ = small_problem(count=8)
    results = [convert_lambda(1, model, x, Exact(), Signs(8), seed=seed) for seed in range(2)]
    assert all(abs(result.lam - 1) < 3.5 * result.standard_error < 0.5 for result in results)
    assert re.match(r"Use λ = (1|1\.\d|0\.\d\d?) \(± ", str(results[0]))
    assert convert_lambda(1, model, x, Exact(), Signs(8), seed=0) == results[0]


def test_conversion_calls_a_function_that_is_not_random_only_twice():
    def counted(model, loader):
        calls.append(loader)
        return ones(model, loader)

    calls = []
    model, x, _ = small_problem()
    assert "±" not in str(convert_lambda(1, model, DataLoader(x), counted, Exact()))
    assert len(calls) == 2
