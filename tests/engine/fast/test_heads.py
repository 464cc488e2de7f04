"""EXACT with many classes: the closed forms at the head against the plain loop, and how many backward passes remain."""

import copy
import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrizations

from ewc_nb import fisher_diagonal
from ewc_nb.core import loops
from helpers import Net, assert_same, randomized

WIDTH = 5
MASK = torch.arange(12) % 7 == 2

# From the hidden layer's input to the head's
BELOW = {
    "nothing": lambda m, x: x,
    "relu": lambda m, x: m.hidden(x).relu_(),
    "gated": lambda m, x: F.silu(m.hidden(x)) * m.gate(x),
    "written-out swish": lambda m, x: (h := m.hidden(x)) * h.sigmoid(),
    "skip": lambda m, x: x + m.hidden(x).tanh(),
    "batch norm": lambda m, x: F.gelu(m.batch_norm(m.hidden(x))),
    "layer norm": lambda m, x: m.layer_norm(m.hidden(x)).tanh(),
    "instance norm": lambda m, x: F.instance_norm(m.hidden(x)[:, None])[:, 0].tanh(),
    "instance norm by views": lambda m, x: F.instance_norm(m.hidden(x).view(len(x), 1, -1)).view_as(x),
    "mixed with itself": lambda m, x: (h := m.hidden(x)) + h.roll(1, 1).tanh(),
    "one gate for all": lambda m, x: m.hidden(x) * m.one(x).sigmoid(),
    "one shift for all": lambda m, x: (m.hidden(x) + m.shift).tanh(),
    "positions": lambda m, x: m.each(x.view(len(x), -1, 1)).view_as(x).tanh(),
    "rows reversed": lambda m, x: m.hidden(x.flip(0)).flip(0).tanh(),
}
# From the head's input to the logits
ABOVE = {
    "plain": lambda m, h: m.head(h),
    "matmul": lambda m, h: h @ m.head.weight.T + m.head.bias,
    "temperature": lambda m, h: m.head(h) / -0.7,
    "learned temperature": lambda m, h: m.head(h) * m.temperature,
    "log_softmax": lambda m, h: (2 * m.head(h)).log_softmax(1),
    "slice": lambda m, h: m.head(h)[:, 1::2],
    "a mask that is added": lambda m, h: m.head(h) - 1e9 * MASK,
    "a temperature after log_softmax": lambda m, h: m.head(h).log_softmax(1) / 2,
    "a mask that is multiplied": lambda m, h: m.head(h) * MASK,
    "a temperature for each class": lambda m, h: m.head(h) * torch.arange(1, 13),
    "a temperature for each example": lambda m, h: m.head(h) * h[:, :1].exp(),
    "one column for all": lambda m, h: m.head(h)[:, :1] * torch.arange(12),
    "soft cap": lambda m, h: 2 * m.head(h).tanh(),
    "a column twice": lambda m, h: m.head(h)[:, [0, 3, 3, 2, 1, 7]],
    "two slices": lambda m, h: (z := m.head(h))[:, :6] + z[:, 6:],
    "head twice": lambda m, h: m.head(h) + m.head(h.sin()),
    "head after itself": lambda m, h: m.head(m.head(h)[:, :WIDTH].tanh()),
    "skip around the head": lambda m, h: m.head(h) + F.pad(h, (0, 12 - WIDTH)),
    "skip as the bias": lambda m, h: torch.addmm(m.head(h.sin()), h, m.other.weight.T),
    "scaled product": lambda m, h: torch.addmm(m.head.bias, h, m.head.weight.T, alpha=3),
    "computed weight": lambda m, h: h @ m.gate(m.head.weight).T,
    "weight norm": lambda m, h: m.other(h),
    "tied": lambda m, h: m.head(h + m.head.weight[2]),
}
KEEP_THE_CLOSED_FORM = list(ABOVE)[:7]


def network(below, above, first=None):
    model = Net(
        lambda m, x: ABOVE[above](m, BELOW[below](m, m.first(x))),
        first=first or nn.Identity(),
        hidden=nn.Linear(WIDTH, WIDTH),
        gate=nn.Linear(WIDTH, WIDTH),
        one=nn.Linear(WIDTH, 1),
        each=nn.Linear(1, 1),
        batch_norm=nn.BatchNorm1d(WIDTH),
        layer_norm=nn.LayerNorm(WIDTH),
        head=nn.Linear(WIDTH, 12),
        other=parametrizations.weight_norm(nn.Linear(WIDTH, 12)),
        shift=nn.Parameter(torch.ones(1)),
        temperature=nn.Parameter(torch.ones(1)),
    )
    return randomized(model)


def passes(model, x, monkeypatch, **options):
    """The backward passes that x takes, beyond those of the same call on two classes."""
    calls = []
    grad = torch.autograd.grad
    monkeypatch.setattr(torch.autograd, "grad", lambda *args, **kwargs: calls.append(1) or grad(*args, **kwargs))
    fisher_diagonal(model, x, classes=[0, 1])
    two = len(calls)
    fisher_diagonal(model, x, **options)
    return len(calls) - 2 * two


@pytest.mark.parametrize("seed", range(2 * len(ABOVE)))
def test_whatever_lies_around_the_head_exact_equals_the_loop(seed):
    """Each way above the head comes twice, and each way below it at least twice with a head that is understood."""
    pick = random.Random(seed).choice
    torch.manual_seed(seed)
    for below, above in (
        (list(BELOW)[seed % len(BELOW)], pick(KEEP_THE_CLOSED_FORM)),
        (pick(["relu", "skip"]), list(ABOVE)[seed % len(ABOVE)]),
    ):
        model = network(below, above, pick([None, nn.Linear(WIDTH, WIDTH)]))
        model.head.requires_grad_(below == "nothing" or pick([True, True, False]))
        x = torch.randn(pick([1, 3, WIDTH]), WIDTH).double()
        classes = pick([None, [5, 1, 2], [4, 0, 5, 1, 2, 3]])
        assert_same(fisher_diagonal(model, x, classes=classes), loops.exact(model, x, classes))


@pytest.mark.parametrize("above", [name for name in KEEP_THE_CLOSED_FORM if name != "learned temperature"])
def test_a_head_and_one_hidden_layer_take_no_pass_for_each_class(above, monkeypatch):
    model = network("skip", above, nn.Linear(WIDTH, WIDTH))
    model.first.requires_grad_(False)
    assert passes(model, torch.randn(6, WIDTH).double(), monkeypatch) <= 3


@pytest.mark.parametrize(("classes", "width"), [(200, 6), (7, 40)])
def test_deeper_layers_take_no_more_directions_than_the_classes_or_the_width(classes, width, monkeypatch):
    model = nn.Sequential(nn.Linear(3, 4), nn.ReLU(), nn.Linear(4, width), nn.ReLU(), nn.Linear(width, classes))
    assert passes(model, torch.randn(9, 3), monkeypatch) <= min(classes - 1, width) + 1


@pytest.mark.parametrize("width", [3, 20])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.float16, 0.05), (torch.bfloat16, 0.3)])
def test_a_confident_model_keeps_its_digits_in_every_layer(width, dtype, tolerance):
    model = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, width), nn.Tanh(), nn.Linear(width, 9))
    with torch.no_grad():
        model[4].bias[5] += 30
    model, x = model.to(dtype), torch.randn(6, 3).to(dtype)
    expected = loops.exact(copy.deepcopy(model).double(), x.double())
    assert 0 < expected["4.bias"].max() < 1e-10
    for found in (fisher_diagonal(model, x), loops.exact(model, x)):
        assert_same({name: f.double() for name, f in found.items()}, expected, tolerance)


def test_what_the_heads_rows_have_in_common_costs_no_digits():
    model, x = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 9)), torch.randn(6, 3)
    with torch.no_grad():
        model[2].weight += 100
    expected = loops.exact(copy.deepcopy(model).double(), x.double())
    assert_same({name: f.double() for name, f in fisher_diagonal(model, x).items()}, expected, 2e-4)


def test_a_language_model_whose_head_is_its_embedding():
    def forward(m, x):
        return F.linear(m.hidden(m.embedding(x).flatten(1)).tanh(), m.embedding.weight, m.bias)

    model = Net(forward, embedding=nn.Embedding(9, 3), hidden=nn.Linear(12, 3), bias=nn.Parameter(torch.zeros(9)))
    model, x = randomized(model), torch.randint(9, (7, 4))
    assert_same(fisher_diagonal(model, x), loops.exact(model, x))


@pytest.mark.parametrize("classes", [None, [7, 2, 5], [7, 5]])
@pytest.mark.parametrize("flatten", [nn.Flatten(), Net(lambda m, h: h.view(len(h), -1))], ids=["flatten", "view"])
def test_a_confident_float32_head_on_a_frozen_backbone(flatten, classes):
    backbone = nn.Sequential(nn.Conv2d(3, 20, 2), nn.ReLU(), flatten).requires_grad_(False)
    model = nn.Sequential(backbone, nn.Linear(80, 6), nn.Tanh(), nn.Linear(6, 12))
    with torch.no_grad():
        model[3].bias[5] += 25
    x = torch.randn(7, 3, 3, 3)
    expected = loops.exact(copy.deepcopy(model).double(), x.double(), classes)
    found = fisher_diagonal(model, x, classes=classes)
    assert_same({name: f.double() for name, f in found.items()}, expected, 1e-4)


def test_a_frozen_backbone_gets_no_more_examples_at_once_than_its_activations_allow():
    sizes = []
    backbone = nn.Sequential(nn.Upsample(size=2**20), nn.AdaptiveAvgPool1d(4), nn.Flatten())
    backbone.register_forward_pre_hook(lambda module, inputs: sizes.append(len(inputs[0])))
    fisher_diagonal(nn.Sequential(backbone, nn.Linear(4, 100)), torch.randn(10, 1, 4))
    assert max(sizes) < 10
