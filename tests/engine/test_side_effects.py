import contextlib
import random

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, Subset, TensorDataset

from ewc_nb import Batched, Exact, Sample, fisher_diagonal
from helpers import Net, assert_same, small_problem

RANDOM = [Exact(5), Sample(), Batched(4)]


def state_of(model):
    return (
        {name: t.tolist() for name, t in model.state_dict().items()},
        [(id(p), p.requires_grad, None if p.grad is None else p.grad.tolist()) for p in model.parameters()],
        [(m.training, len(m._forward_hooks), len(m._backward_hooks), set(vars(m))) for m in model.modules()],
        torch.get_rng_state().tolist(),
        random.getstate(),
        torch.is_grad_enabled(),
    )


@pytest.mark.parametrize("estimator", RANDOM, ids=str)
@pytest.mark.parametrize("error", [None, RuntimeError, KeyboardInterrupt])
def test_everything_is_as_before(estimator, error):
    calls = []

    def forward(m, x):
        m.calls += 1
        calls.append(x)
        if error and len(calls) >= 6:
            raise error
        return m.head(m.gru(m.norm(m.drop(x))[:, None])[0][:, 0]) * m.scale

    parts = {"norm": nn.BatchNorm1d(4), "drop": nn.Dropout(), "gru": nn.GRU(4, 4, batch_first=True)}
    model = Net(forward, **parts, head=nn.Linear(4, 3), scale=nn.Parameter(torch.ones(3)))
    model.register_buffer("calls", torch.zeros(()))
    model.drop.eval()
    model.head.register_forward_hook(lambda *_: None)
    model.head.bias.grad = torch.ones(3)
    loader = DataLoader(Subset(TensorDataset(torch.randn(12, 4), torch.arange(12) % 3), range(12)), 4, True)
    before = state_of(model)
    with pytest.raises(error) if error else contextlib.nullcontext():
        fisher_diagonal(model, loader, estimator, seed=3)
    assert state_of(model) == before


def test_a_model_cannot_change_the_callers_data():
    model, x, _ = small_problem()
    before = x.clone()
    fisher_diagonal(nn.Sequential(nn.ReLU(inplace=True), model), x)
    assert torch.equal(x, before)


@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu")])
def test_it_works_where_gradients_are_off(context):
    model, x, _ = small_problem()
    model, x = model.float(), x.float()
    with context():
        inside = fisher_diagonal(model, x + 0)
    assert_same(inside, fisher_diagonal(model, x))
    assert not any(f.requires_grad for f in inside.values())


@pytest.mark.parametrize("estimator", RANDOM, ids=str)
def test_seeds(estimator):
    model, *data = small_problem()

    def draw(seed):
        return fisher_diagonal(model, data, estimator, seed=seed)["0.weight"].tolist()

    assert draw(1) == draw(1) != draw(2)
    torch.manual_seed(5)
    first, second = draw(None), draw(None)
    torch.manual_seed(5)
    assert draw(None) == first != second


def test_only_long_calls_show_progress(capsys, monkeypatch):
    model, x, _ = small_problem()
    monkeypatch.setattr("ewc_nb.engine.diagonal.SECONDS_BEFORE_PROGRESS", 1000)
    fisher_diagonal(model, x)
    assert not capsys.readouterr().err
    monkeypatch.setattr("ewc_nb.engine.diagonal.SECONDS_BEFORE_PROGRESS", 0)
    fisher_diagonal(model, x)
    assert "EXACT" in capsys.readouterr().err
