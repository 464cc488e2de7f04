import dataclasses

import pytest
import torch
from torch import nn

from ewc_nb import Batched, Empirical, Exact, Sample, fisher_diagonal
from ewc_nb.core import loops
from ewc_nb.engine.estimators import trace
from helpers import assert_same, randomized, small_problem


@pytest.mark.parametrize("classes", [None, [3, 1], [0, 4, 2]])
def test_every_estimator_equals_its_loop(classes):
    layers = nn.Conv2d(2, 3, 3), nn.BatchNorm2d(3), nn.ReLU(), nn.Flatten(), nn.Linear(27, 5)
    model, x = randomized(nn.Sequential(*layers)), torch.randn(11, 2, 5, 5).double()
    y = torch.tensor(classes or range(5)).repeat(6)[:11]

    def fast(estimator):
        torch.manual_seed(1)
        return fisher_diagonal(model, (x, y), estimator, classes=classes)

    assert_same(fast(Exact()), loops.exact(model, x, classes))
    assert_same(fast(Empirical()), loops.empirical(model, x, y, classes))
    assert_same(fast(Sample()), loops.sample(model, x, classes, torch.Generator().manual_seed(1)))
    order = torch.randperm(11, generator=torch.Generator().manual_seed(1))
    assert_same(fast(Exact(n=4)), loops.exact(model, x[order[:4]], classes))
    for reduction in ("mean", "sum"):
        assert_same(fast(Batched(4, reduction, False)), loops.batched(model, x, y, 4, reduction, classes))
        assert_same(fast(Batched(4, reduction)), loops.batched(model, x[order], y[order], 4, reduction, classes))


def test_batches_of_one_are_empirical():
    model, *data = small_problem()
    assert_same(fisher_diagonal(model, data, Batched(1)), fisher_diagonal(model, data, Empirical()))


def test_the_sum_is_b_squared_times_the_mean():
    model, *data = small_problem()
    mean, total = (fisher_diagonal(model, data, Batched(6, r), seed=0) for r in ("mean", "sum"))
    assert trace(total) == pytest.approx(36 * trace(mean))


def test_exact_on_all_n_examples_is_exact():
    model, x, _ = small_problem()
    assert_same(fisher_diagonal(model, x, Exact(len(x))), fisher_diagonal(model, x))


def test_sample_averages_to_exact():
    model, x, _ = small_problem(4)
    assert_same(fisher_diagonal(model, x.repeat(20_000, 1), Sample(), seed=0), loops.exact(model, x), 0.02)


def test_exact_is_the_hessians_diagonal_for_logistic_regression():
    model, x, y = nn.Linear(3, 4, bias=False).double(), torch.randn(9, 3).double(), torch.randint(4, (9,))
    hessian = torch.func.hessian(lambda w: nn.functional.cross_entropy(x @ w.T, y))(model.weight.detach())
    assert_same(fisher_diagonal(model, x), {"weight": hessian.view(12, 12).diag().view(4, 3)})


def test_the_chunk_size_does_not_matter(monkeypatch):
    model, *data = small_problem(70, classes=5)
    estimators = Exact(), Sample(), Empirical(30), Batched(16)
    whole = [fisher_diagonal(model, data, e, seed=0) for e in estimators]
    monkeypatch.setattr("ewc_nb.engine.diagonal.budget", lambda device: 500)
    for estimator, expected in zip(estimators, whole, strict=True):
        assert_same(fisher_diagonal(model, data, estimator, seed=0), expected)


@pytest.mark.filterwarnings("ignore")
def test_exact_equals_backpack():
    from backpack import backpack, extend
    from backpack.extensions import DiagGGNExact

    layers = nn.Conv2d(2, 4, 3, 2, 1), nn.BatchNorm2d(4), nn.ReLU(), nn.Flatten(), nn.Linear(36, 5)
    model, x = randomized(nn.Sequential(*layers)), torch.randn(7, 2, 6, 6).double()
    ours = fisher_diagonal(model, x)
    with backpack(DiagGGNExact()):
        extend(nn.CrossEntropyLoss())(extend(model)(x), torch.randint(5, (7,))).backward()
    assert_same(ours, {name: p.diag_ggn_exact for name, p in model.named_parameters()})


def test_estimators_are_frozen_and_named_as_in_the_paper():
    names = [str(e) for e in (Exact(), Exact(500), Sample(), Empirical(), Batched())]
    assert names == ["EXACT", "EXACT (n=500)", "SAMPLE", "EMPIRICAL", "BATCHED (b=128)"]
    with pytest.raises(dataclasses.FrozenInstanceError):
        Exact().n = 3
