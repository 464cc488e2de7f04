"""Two-class linear models with zero weights, whose Fisher can be worked out on paper."""

import math

import pytest
import torch
from pytest import approx
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from ewc_nb import Batched, Empirical, Exact, Sample, fisher_diagonal
from ewc_nb.core import loops
from helpers import Net, zero_model

U = torch.tensor([[1.0, 2.0], [3.0, 0.0]])
P = torch.ones(2, 1), torch.tensor([0, 1])
Q = torch.ones(5, 1), torch.tensor([0, 0, 0, 0, 1])


def bias(data, estimator, biases=(math.log(4), 0), **options):  # noqa: B008
    return fisher_diagonal(zero_model(1, biases), data, estimator, **options)["bias"].tolist()


def test_shapes():
    fisher = fisher_diagonal(zero_model(2, [0.0, 0.0]), U)
    assert fisher["bias"].tolist() == approx([0.25, 0.25])
    assert fisher["weight"].tolist() == [approx([1.25, 0.5])] * 2


@pytest.mark.parametrize(
    ("data", "estimator", "expected"),
    [
        (P, Exact(), 0.16),
        (P, Empirical(), 0.34),
        (P, Batched(2), 0.09),
        (Q, Exact(), 0.16),
        (Q, Empirical(), 0.16),
        (Q, Batched(2, shuffle=False), 0.24),
        (Q, Batched(2, "sum", shuffle=False), 0.32),
    ],
)
def test_values(data, estimator, expected):
    assert bias(data, estimator) == approx([expected] * 2, rel=1e-5)


@pytest.mark.filterwarnings("ignore:The Fisher is zero")
def test_one_batch_cancels_at_the_optimum():
    assert bias(Q, Batched(5)) == approx([0, 0], abs=1e-12)


@pytest.mark.parametrize("batch_size", [1, 4, 100])
def test_neither_duplicates_nor_the_loaders_batch_size_change_a_mean(batch_size):
    tripled = TensorDataset(P[0].repeat(3, 1), P[1].repeat(3))
    loader = DataLoader(tripled, batch_size)
    assert bias(loader, Exact()) == approx([0.16] * 2)
    assert bias(loader, Empirical()) == approx([0.34] * 2)
    assert bias(loader, Batched(2, shuffle=False)) == approx([0.09] * 2)


def test_labels_do_not_enter_the_fisher():
    assert bias((P[0], torch.tensor([1, 1])), Exact()) == bias(P[0], Exact()) == approx([0.16] * 2)
    assert bias(torch.ones(40_000, 1), Sample(), seed=0) == approx([0.16] * 2, abs=0.005)


def test_batch_norm_uses_its_running_statistics():
    model = nn.Sequential(nn.BatchNorm1d(1), zero_model(1, [0.0, 0.0]))
    model[0].running_mean.fill_(1)
    model[0].running_var.fill_(4)
    fisher = fisher_diagonal(model, torch.tensor([[3.0], [5.0]]))
    assert fisher["1.weight"].flatten().tolist() == approx([0.625] * 2, rel=1e-4)
    assert model[0].training
    assert (model[0].running_mean, model[0].running_var, model[0].num_batches_tracked) == (1, 4, 0)


def test_dropout_is_off():
    model = nn.Sequential(nn.Dropout(0.5), zero_model(1, [0.0, 0.0]))
    for _ in range(5):
        assert fisher_diagonal(model, torch.ones(1, 1))["1.weight"].flatten().tolist() == approx([0.25] * 2)


def test_a_weight_used_twice_has_one_gradient():
    model = Net(lambda m, x: nn.functional.pad(m.layer(m.layer(x)) - 1, (0, 1)), layer=nn.Linear(1, 1, bias=False))
    nn.init.ones_(model.layer.weight)
    assert fisher_diagonal(model, torch.ones(1, 1))["layer.weight"].item() == approx(1.0)


@pytest.mark.parametrize("estimator", [Exact(), Batched(1)])
def test_frozen_parameters_are_left_out_and_unused_ones_get_zeros(estimator):
    model = Net(lambda m, x: m.head(x), head=zero_model(2, [0.0, 0.0]), spare=nn.Linear(2, 2))
    model.head.bias.requires_grad_(False)
    fisher = fisher_diagonal(model, (U, torch.tensor([0, 1])), estimator)
    assert list(fisher) == ["head.weight", "spare.weight", "spare.bias"]
    assert fisher["head.weight"][0].tolist() == approx([1.25, 0.5])
    assert not fisher["spare.weight"].any()


def test_many_classes():
    assert bias(P[0], Exact(), [0.0] * 1000) == approx([0.000999] * 1000, rel=1e-4)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("estimator", [Exact(), Empirical(), Batched(1)])
def test_half_precision_is_squared_in_float32(dtype, estimator):
    data = torch.tensor([[2e-4, 600]], dtype=dtype), torch.tensor([0])
    fisher = fisher_diagonal(zero_model(2, [0.0, 0.0]).to(dtype), data, estimator)["weight"]
    assert fisher.dtype == torch.float32
    assert fisher[0].tolist() == approx([1e-8, 90_000], rel=0.01, abs=0)


@pytest.mark.parametrize(("margin", "exact", "empirical"), [(10, 4.54e-5, 2.06e-9), (20, 2.06e-9, 4.25e-18)])
def test_a_confident_model_keeps_its_small_values(margin, exact, empirical):
    data = torch.ones(1, 1), torch.tensor([0])
    for estimator, expected in ((Exact(), exact), (Empirical(), empirical), (Batched(1), empirical)):
        assert bias(data, estimator, [float(margin), 0]) == approx([expected] * 2, rel=2e-3, abs=0)
    model = zero_model(1, [float(margin), 0])
    assert loops.exact(model, data[0])["bias"].tolist() == approx([exact] * 2, rel=2e-3, abs=0)
    assert loops.empirical(model, *data)["bias"].tolist() == approx([empirical] * 2, rel=2e-3, abs=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_the_slowest_path_keeps_them_too(dtype):
    """torch.func refuses the branch, and no rule covers the bias, so it goes through `core.loops`."""
    model = Net(lambda m, x: x * m.bias if x.sum() > 0 else -m.bias, bias=nn.Parameter(torch.tensor([20.0, 0])))
    data = torch.ones(2, 1, dtype=dtype), torch.tensor([0, 0])
    for estimator, expected in ((Exact(), 2.06e-9), (Empirical(), 4.25e-18)):
        found = fisher_diagonal(model.to(dtype), data, estimator)["bias"]
        assert found.tolist() == approx([expected] * 2, rel=2e-3, abs=0)


def test_an_underflow_to_zero_is_announced():
    with pytest.warns(UserWarning, match="zero everywhere"):
        assert bias(P[0], Exact(), [200.0, 0]) == [0, 0]
