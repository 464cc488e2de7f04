"""Every kind of model against the plain loop, in float64."""

import copy
import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrizations
from torchvision import models

from ewc_nb import Batched, Empirical, fisher_diagonal
from ewc_nb.core import loops
from ewc_nb.engine.classifier import Classifier
from ewc_nb.engine.fast.self_test import choose_paths
from ewc_nb.engine.fast.tracing import record
from helpers import Net, assert_same, randomized


def headed(*layers):
    return nn.Sequential(*layers, nn.Tanh(), nn.Flatten(), nn.LazyLinear(3))


def tied():
    model = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4))
    model[2].weight = model[0].weight
    return model


def hooked():
    layer = nn.Linear(4, 4)
    layer.register_forward_hook(lambda module, inputs, output: output * module.bias)
    return headed(layer)


class Doubled(nn.Linear):
    def forward(self, x):
        return F.linear(x, 2 * self.weight, self.bias).sin()


class Cubed(torch.autograd.Function):
    """In the old style, which torch.func refuses."""

    @staticmethod
    def forward(ctx, w):
        ctx.save_for_backward(w)
        return w**3

    @staticmethod
    def backward(ctx, g):
        return 3 * g * ctx.saved_tensors[0] ** 2


def skip_in_place(m, x):
    out = m.a(x)
    out += x
    return m.b(out.relu_())


def two(function):
    return Net(function, a=nn.Linear(4, 4), b=nn.Linear(4, 3))


def recurrent(kind, **options):
    return headed(Net(lambda m, x: m.rnn(x)[0][:, -1], rnn=kind(4, 5, batch_first=True, **options)))


FLAT, SEQUENCE, IMAGE, TOKENS = (4,), (6, 4), (4, 7, 6), "tokens"
BY_RULES = {
    "linear on a sequence": (lambda: headed(nn.Linear(4, 5)), SEQUENCE),
    "linear on a grid": (lambda: headed(nn.Linear(6, 2, bias=False)), IMAGE),
    "conv1d": (lambda: headed(nn.Conv1d(6, 4, 2, stride=2, padding=2, dilation=2, groups=2)), SEQUENCE),
    "conv2d": (lambda: headed(nn.Conv2d(4, 6, (3, 2), (2, 1), (1, 2), (1, 2), groups=2)), IMAGE),
    "conv3d": (lambda: headed(nn.Unflatten(1, (1, 4)), nn.Conv3d(1, 2, 2, stride=(1, 2, 3))), IMAGE),
    "depthwise": (lambda: headed(nn.Conv2d(4, 4, 3, groups=4)), IMAGE),
    "one output pixel": (lambda: headed(nn.Conv2d(4, 4, (7, 6))), IMAGE),
    "padding same": (lambda: headed(nn.Conv2d(4, 2, (2, 4), padding="same", dilation=(3, 1))), IMAGE),
    "padding valid": (lambda: headed(nn.Conv2d(4, 2, 3, padding="valid")), IMAGE),
    **{
        f"padding {mode}": (lambda mode=mode: headed(nn.Conv2d(4, 2, 3, padding=2, padding_mode=mode)), IMAGE)
        for mode in ("reflect", "replicate", "circular")
    },
    "batch norm": (lambda: headed(nn.BatchNorm2d(4), nn.Flatten(), nn.BatchNorm1d(168)), IMAGE),
    "layer norm": (lambda: headed(nn.LayerNorm(6), nn.LayerNorm([7, 6], bias=False)), IMAGE),
    "group norm": (lambda: headed(nn.GroupNorm(2, 4)), IMAGE),
    "embedding": (lambda: headed(nn.Embedding(4, 3, padding_idx=1)), TOKENS),
    "sparse embedding": (lambda: headed(nn.Embedding(4, 3, sparse=True)), TOKENS),
    "in-place relu": (lambda: headed(nn.Linear(4, 5), nn.ReLU(inplace=True)), SEQUENCE),
    "in-place skip": (lambda: two(skip_in_place), FLAT),
    "in-place change before the layer": (lambda: two(lambda m, x: m.b(m.a(x.clone().mul_(2)))), FLAT),
    "matmul and a bias": (
        lambda: two(lambda m, x: (x.matmul(m.a.weight.t()) + m.a.bias).tanh() @ m.b.weight.T + m.b.bias),
        FLAT,
    ),
    "addmm on folded time": (
        lambda: two(lambda m, x: m.b(torch.addmm(m.a.bias, x.view(-1, 4), m.a.weight).view_as(x).tanh().mean(1))),
        SEQUENCE,
    ),
    "added positions": (lambda: headed(Net(lambda m, x: m.p + x, p=nn.Parameter(torch.zeros(1, 6, 4)))), SEQUENCE),
    "looked-up positions": (
        lambda: headed(Net(lambda m, x: x + m.e(torch.arange(6)[None] // 2), e=nn.Embedding(6, 4))),
        SEQUENCE,
    ),
    "attention": (
        lambda: headed(Net(lambda m, x: m.a(x, x, x)[0], a=nn.MultiheadAttention(4, 2, batch_first=True))),
        SEQUENCE,
    ),
    "transformer": (lambda: headed(nn.TransformerEncoderLayer(4, 2, 8, batch_first=True)), SEQUENCE),
}
OTHERS = {
    "lstm": (lambda: recurrent(nn.LSTM, num_layers=2, bidirectional=True), SEQUENCE),
    "gru": (lambda: recurrent(nn.GRU), SEQUENCE),
    "tied weights": (tied, FLAT),
    "tied embedding": (lambda: Net(lambda m, x: F.linear(m.e(x).mean(1), m.e.weight), e=nn.Embedding(4, 3)), TOKENS),
    "embedding bag": (lambda: headed(nn.EmbeddingBag(4, 3)), TOKENS),
    "called twice": (lambda: two(lambda m, x: m.b(m.a(m.a(x).tanh()))), FLAT),
    "weight used outside": (lambda: two(lambda m, x: m.b(m.a(x) + x @ m.a.weight)), FLAT),
    "weight as an input": (lambda: two(lambda m, x: x @ m.a(m.b.weight).T), FLAT),
    "overridden forward": (lambda: headed(Doubled(4, 4)), FLAT),
    "forward hook": (hooked, FLAT),
    "weight norm": (lambda: headed(parametrizations.weight_norm(nn.Linear(4, 4))), FLAT),
    "spectral norm": (lambda: headed(parametrizations.spectral_norm(nn.Conv2d(4, 2, 3))), IMAGE),
    "transposed conv": (lambda: headed(nn.ConvTranspose2d(4, 2, 2), nn.PReLU(), nn.RMSNorm(7)), IMAGE),
    "time first": (lambda: two(lambda m, x: m.b(m.a(x.transpose(0, 1)).tanh().mean(0))), SEQUENCE),
    "time first, three steps": (lambda: two(lambda m, x: m.b(m.a(x.transpose(0, 1)).tanh().mean(0))), (3, 4)),
    "time folded into the batch": (
        lambda: two(lambda m, x: m.b(m.a(x.flatten(0, 1)).view_as(x).tanh().mean(1))),
        SEQUENCE,
    ),
    "rows reversed": (lambda: two(lambda m, x: m.b(m.a(x.flip(0)).flip(0).tanh())), FLAT),
    "shared positions": (lambda: headed(Net(lambda m, x: x + m.e(torch.arange(6)), e=nn.Embedding(6, 4))), SEQUENCE),
    "branch on the data": (lambda: two(lambda m, x: m.b(torch.stack([m.a(r) if r[0] > 0 else r for r in x]))), FLAT),
    "custom function": (lambda: two(lambda m, x: m.b(x @ Cubed.apply(m.a.weight))), FLAT),
    "positions used twice": (
        lambda: headed(Net(lambda m, x: (x + (e := m.e(torch.arange(6)[None]))) * e, e=nn.Embedding(6, 4))),
        SEQUENCE,
    ),
    "cross attention": (
        lambda: headed(Net(lambda m, x: m.a(x[:, :2], x, x)[0], a=nn.MultiheadAttention(4, 2, batch_first=True))),
        SEQUENCE,
    ),
    "checkpointed": (
        lambda: two(lambda m, x: m.b(torch.utils.checkpoint.checkpoint(m.a, x, use_reentrant=False).tanh())),
        FLAT,
    ),
}


def build(make, shape, count=6):
    """Six examples of six time steps, so that a rule that takes one axis for the other would not fail on shapes."""
    x = torch.randint(4, (count, 5)) if shape == TOKENS else torch.randn(count, *shape)
    model = make()
    model(x)
    return randomized(model), x if shape == TOKENS else x.double()


def compare(model, x):
    y = torch.arange(len(x)) % 3
    assert_same(fisher_diagonal(model, x), loops.exact(model, x))
    assert_same(fisher_diagonal(model, (x, y), Empirical()), loops.empirical(model, x, y))
    assert_same(fisher_diagonal(model, (x, y), Batched(4, shuffle=False)), loops.batched(model, x, y, 4))


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("name", BY_RULES)
def test_layers_with_a_rule(name, monkeypatch):
    model, x = build(*BY_RULES[name])
    compare(model, x)
    # A broken rule would be replaced by a slower path, and pass the comparison.
    assert choose_paths(Classifier(model), x).rules == dict(model.named_parameters()).keys()
    monkeypatch.setattr("ewc_nb.engine.fast.per_example.by_loop", None)
    fisher_diagonal(model, x)


@pytest.mark.parametrize("name", OTHERS)
def test_models_beyond_the_rules(name):
    compare(*build(*OTHERS[name]))


@pytest.mark.parametrize("classes", [10, 40])
@pytest.mark.parametrize("shape", [(4,), (2, 4)])
def test_many_classes_in_several_chunks(classes, shape, monkeypatch):
    model, x = build(lambda: nn.Sequential(nn.Linear(4, 5), nn.Tanh(), nn.Flatten(), nn.LazyLinear(classes)), shape, 11)
    monkeypatch.setattr("ewc_nb.engine.diagonal.budget", lambda device: 2**15)
    assert_same(fisher_diagonal(model, x), loops.exact(model, x))


class ViewsItsGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, g):
        return g.view(len(g), -1).view_as(g)


def changes_a_flat_view(h):
    h.flatten(1).mul_(2)  # a view in the usual memory format, and a copy with the channels last
    return h


@pytest.mark.parametrize(
    ("between", "channels_last"),
    [
        (torch.tanh, True),
        (lambda h: h.view(len(h), -1).view_as(h), False),
        (lambda h: h.view(len(h), -1).view_as(h) if len(h) > 3 else h, True),  # and the usual format for larger chunks
        (lambda h: h.as_strided(h.shape, (120, 30, 5, 1)), False),
        (changes_a_flat_view, False),
        (ViewsItsGradient.apply, False),
    ],
)
def test_convolutions_get_their_channels_last_only_where_that_changes_nothing(between, channels_last, monkeypatch):
    monkeypatch.setattr("ewc_nb.engine.fast.tracing.FEW_CHANNELS", 0)

    def forward(m, x):
        return m.b(between(m.a(x)))

    model, x = build(lambda: headed(Net(forward, a=nn.Conv2d(4, 4, 2), b=nn.Conv2d(4, 2, 2))), IMAGE)
    paths = choose_paths(Classifier(model), x)
    assert (paths.channels_last, paths.rules) == (channels_last, dict(model.named_parameters()).keys())
    compare(model, x)


@pytest.mark.parametrize("name", ["conv1d", "conv2d", "padding reflect", "linear on a sequence"])
def test_a_shared_weight_in_pieces_of_which_the_last_is_short(name, monkeypatch):
    monkeypatch.setattr("ewc_nb.engine.fast.rules.examples_at_once", lambda delta, inputs: 2)
    model, x = build(*BY_RULES[name], count=7)
    assert choose_paths(Classifier(model), x).rules == dict(model.named_parameters()).keys()
    compare(model, x)


def test_each_parameter_takes_its_own_path():
    model, x = build(*OTHERS["weight used outside"])
    paths = choose_paths(Classifier(model), x)
    assert (paths.rules, paths.func) == ({"a.bias", "b.weight", "b.bias"}, {"a.weight"})


def test_a_path_is_not_trusted_on_examples_that_have_no_gradient():
    model, x = build(lambda: nn.Linear(4, 3), FLAT)
    weight = model.weight  # held by the closure, where torch.func cannot replace it
    model.forward = lambda x: x @ weight.T + model.bias
    x[:3] = 0
    compare(model, x)


def test_examples_that_the_model_sorts():
    def forward(m, x):
        order = x[:, 0].argsort()
        return m.b(m.a(x[order]).tanh()[order.argsort()])

    model, x = build(lambda: two(forward), FLAT, count=9)
    x[:3, 0] = torch.arange(3)  # the first few alone show no sorting
    compare(model, x)


def test_in_place_operations_change_nothing():
    in_place, x = build(*BY_RULES["in-place skip"])
    plain = copy.deepcopy(in_place)
    plain.function = lambda m, x: m.b((m.a(x) + x).relu())
    assert_same(fisher_diagonal(in_place, x), fisher_diagonal(plain, x))


@pytest.mark.filterwarnings("ignore:Using padding")
def test_an_input_that_changes_after_its_layer_has_run():
    def forward(m, x):
        h = x.mT.clone()
        out = m.a(h)  # it pads a copy, so autograd does not mind the change
        h.mul_(3)
        return m.b((out + h).mean(2))

    model, x = build(lambda: Net(forward, a=nn.Conv1d(4, 4, 2, padding="same"), b=nn.Linear(4, 3)), SEQUENCE)
    names = list(dict(model.named_parameters()))
    assert record(Classifier(model), x, names).uncovered.keys() == {"a.weight", "a.bias"}
    compare(model, x)


@pytest.mark.parametrize("seed", range(25))
def test_random_architectures(seed, monkeypatch):
    if seed % 2:
        monkeypatch.setattr("ewc_nb.engine.fast.tracing.FEW_CHANNELS", 0)
    pick = random.Random(seed).choice
    torch.manual_seed(seed)

    def conv():
        kernel, dilation = pick([1, 2, 3]), pick([1, 2])
        mode = pick(["zeros", "replicate"])
        return nn.Conv2d(4, 4, kernel, pick([1, 2]), kernel, dilation, pick([1, 2, 4]), pick([True, False]), mode)

    kinds = [
        conv,
        conv,
        lambda: nn.BatchNorm2d(4),
        lambda: nn.GroupNorm(pick([1, 2]), 4),
        lambda: nn.Sequential(conv(), nn.ELU(inplace=True)),
        lambda: nn.Sequential(*[conv()] * 2),
        lambda: Net(lambda m, x: x + m.a(x.mT.movedim(1, -1)).movedim(-1, 1).mT, a=nn.Linear(4, 4)),
        lambda: nn.Dropout2d(),
        lambda: nn.PReLU(4),
    ]
    compare(*build(lambda: headed(*(pick(kinds)() for _ in range(4))), IMAGE, count=pick([1, 2, 5])))


@pytest.mark.parametrize(
    "make",
    [
        lambda: models.resnet18(num_classes=3),
        lambda: models.mobilenet_v3_small(num_classes=3),
        lambda: models.VisionTransformer(32, 8, 2, 2, 16, 32, num_classes=3),
    ],
    ids=["resnet18", "mobilenet_v3", "vit"],
)
def test_torchvision_models(make):
    model, x = randomized(make()), torch.randn(4, 3, 32, 32).double()
    assert_same(fisher_diagonal(model, x), loops.exact(model, x))
