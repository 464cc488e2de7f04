"""Set-ups that could give a wrong Fisher without a word. The oracle is the loop over the loader's own batches."""

import random
import warnings
from types import SimpleNamespace

import pytest
import torch
from pytest import approx
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pack_sequence, pad_sequence
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, StackDataset, TensorDataset

from ewc_nb import Batched, Empirical, Exact, Signs, fisher_diagonal
from ewc_nb.core import loops
from ewc_nb.engine import diagonal
from ewc_nb.engine.classifier import Classifier
from ewc_nb.engine.fast import per_example
from ewc_nb.engine.inputs import Chunk
from ewc_nb.engine.refusals import tried_on
from helpers import Net, assert_same, randomized, small_problem, zero_model

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def over_rows(model, rows):
    """EXACT from each example's log-probabilities."""
    rows = list(rows)
    return loops.mean_square(model, ((log_py.exp().item(), log_py) for row in rows for log_py in row), len(rows))


class Gain(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = zero_model(1, [0.0, 0.0])

    def forward(self, x, **more):
        return self.layer(x * more.get("gain", 1))


class Masked(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(9, 4), nn.Linear(4, 3)

    def forward(self, ids, mask=None):
        h = self.embed(ids)
        return self.head(h.mean(1) if mask is None else (h * mask[..., None]).sum(1))


class Adapter(nn.Module):
    """As PEFT's models do, it names some arguments and hands the others on."""

    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, ids, **more):
        return self.inner(ids, **more)


@pytest.mark.parametrize("wrap", [lambda model: model, nn.DataParallel, torch.compile])
def test_a_field_that_only_keywords_take_reaches_the_model(wrap):
    fisher = fisher_diagonal(wrap(Gain()), {"x": torch.ones(1, 1), "gain": torch.full((1, 1), 2.0)})
    assert next(iter(fisher.values())).flatten().tolist() == [1, 1]


IDS = torch.randint(9, (8, 5), generator=torch.Generator().manual_seed(0))
Y = torch.arange(8) % 3


def test_a_spare_index_or_path_is_ordinary():
    model, names = randomized(Adapter(Masked())), ["a.png"] * 8
    found = fisher_diagonal(model, {"ids": IDS, "mask": IDS > 2, "idx": torch.arange(8), "path": names})
    assert_same(found, over_rows(model, model(IDS, mask=IDS > 2).log_softmax(1)))
    for data in ((IDS, Y, torch.arange(8)), (IDS, Y, names), {"text": IDS, "y": Y, "index": torch.arange(8)}):
        assert_same(fisher_diagonal(model.inner, data), loops.exact(model.inner, IDS))


@pytest.mark.parametrize(
    "data",
    [
        (IDS, IDS > 2),
        (IDS, (IDS > 2).long()),
        (IDS, IDS > 2, Y),
        (IDS, Y, (IDS > 2).float()),
        (IDS, (IDS > 2).long().sort(1).values),  # padded on the left
        {"ids": IDS, "padding": IDS > 2, "labels": Y},
    ],
)
def test_a_mask_that_the_model_would_not_get_is_refused(data):
    with pytest.raises(ValueError, match="unpack=lambda batch"):
        fisher_diagonal(Masked(), data)


def test_a_field_that_keywords_would_swallow_or_lose_is_refused_whatever_it_holds():
    class Swallowing(Masked):
        def forward(self, ids, mask=None, **more):
            return super().forward(ids, mask)

    for field in (IDS > 2, torch.ones_like(IDS), IDS / 7):
        with pytest.raises(ValueError, match=r"batch\['valid'\], which may be meant for its argument 'mask'"):
            fisher_diagonal(Swallowing(), {"ids": IDS, "valid": field})
        with pytest.raises(TypeError, match="unexpected keyword argument 'valid'"):
            fisher_diagonal(Adapter(Masked()), {"ids": IDS, "valid": field})


def test_the_advice_for_a_mask_gives_the_fisher_and_lengths_count_as_one():
    class ByLength(Masked):
        def forward(self, ids, lengths=None):
            return super().forward(ids)

    model, data = randomized(Masked()), TensorDataset(IDS, IDS > 2, Y)
    found = fisher_diagonal(model, data, unpack=lambda batch: ({"ids": batch[0], "mask": batch[1]}, batch[2]))
    assert_same(found, over_rows(model, model(IDS, IDS > 2).log_softmax(1)))
    for data in ((IDS, Y + 1, Y), {"ids": IDS, "sizes": Y + 1}):
        with pytest.raises(ValueError, match="its argument 'lengths'"):
            fisher_diagonal(ByLength(), data)


@pytest.mark.parametrize(
    "last",
    [
        nn.Softmax(1),
        nn.Sigmoid(),
        Net(lambda m, z: z.exp() / z.exp().sum(1, True)),
        Net(lambda m, z: z.log_softmax(1).exp()),
        Net(lambda m, z: z.sigmoid()[:, [1, 0]]),
        Net(lambda m, z: nn.functional.pad(z[:, :1].sigmoid(), (1, 0))),
    ],
)
def test_probabilities_in_place_of_logits_are_refused(last):
    with pytest.raises(ValueError, match="outputs are probabilities"):
        fisher_diagonal(nn.Sequential(zero_model(1, [1.3863, 0.0]), last), torch.ones(2, 1))


def test_the_advice_for_probabilities_gives_the_fisher():
    softmax = nn.Sequential(zero_model(1, [1.3863, 0.0]), nn.Softmax(1)), lambda model, x: model(x).log()
    sigmoid = nn.Sequential(zero_model(1, [1.3863]), nn.Sigmoid()), lambda m, x: nn.functional.pad(m(x).logit(), (1, 0))
    for model, forward in (softmax, sigmoid):
        assert fisher_diagonal(model, torch.ones(2, 1), forward=forward)["0.bias"][0].item() == approx(0.16, rel=1e-4)


def test_logits_that_happen_to_look_like_probabilities_are_logits():
    assert fisher_diagonal(zero_model(1, [0.5, 0.5]), torch.ones(2, 1))["bias"].tolist() == approx([0.25] * 2)


def test_labels_that_are_no_classes_are_refused_wherever_they_come():
    model, x, one_hot = nn.Linear(2, 4), torch.randn(128, 2), torch.eye(4).repeat(32, 1)
    late = one_hot.index_fill(0, torch.tensor([127]), 1)
    for targets in (torch.randn(128, 4), torch.randn(128), late, late.long()):
        with pytest.raises(ValueError, match="not one class for each example"):
            fisher_diagonal(model, DataLoader(TensorDataset(x, targets), 32))
    with pytest.raises(ValueError, match="If it is a regression, this Fisher does not apply"):
        fisher_diagonal(nn.Linear(2, 1), (x, torch.randn(128, 1)))
    expected = fisher_diagonal(model, x)
    for labels in (torch.randn(128, 4).softmax(1), one_hot, ["cat"] * 128, torch.ones(128, 1)):
        assert_same(fisher_diagonal(model, (x, labels)), expected)
    each_heads = torch.randint(4, (128, 2))
    assert_same(fisher_diagonal(model, (x, each_heads), forward=lambda model, x: model(x)), expected)


@pytest.mark.parametrize("estimator", [Exact(), Empirical(), Batched(4), Signs(4)], ids=str)
def test_autocast_on_forward_is_undone(estimator):
    model, x, y = small_problem()
    model, data = model.float(), (x.float(), y)
    expected, plain = fisher_diagonal(model, data, estimator, seed=0), model.forward
    model.forward = torch.autocast("cpu")(lambda x: plain(x).float())
    assert_same(fisher_diagonal(model, data, estimator, seed=0), expected, 1e-5)
    model[0].bfloat16()  # and now it cannot run without
    assert_same(fisher_diagonal(model, data, estimator, seed=0), expected, 0.1)
    assert torch.get_autocast_dtype("cpu") == torch.bfloat16


@pytest.mark.parametrize("estimator", [Exact(), Batched(32, shuffle=False), Signs(32)], ids=str)
@pytest.mark.parametrize("large", [9, 16])
def test_a_limit_that_only_late_examples_meet(estimator, large):
    def forward(m, x):
        is_large = x[:, :1] > 1
        return m.layer(x * (~is_large | (is_large.cumsum(0) <= 8)))

    model, x = randomized(Net(forward, layer=nn.Linear(4, 3))), torch.rand(96, 4).double()
    x[64 : 64 + 2 * large : 2, 0] = 1.5
    x[::32, 1] = 30  # the most unusual example of each batch is not touched
    with pytest.raises(ValueError, match="depend on the others in its batch"):
        fisher_diagonal(model, (x, torch.arange(96) % 3), estimator)
    assert_same(fisher_diagonal(model, x[:72]), loops.exact(model, x[:72]))


def test_a_padded_encoder_needs_no_second_forward_pass():
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 8, batch_first=True), 1)
    model = Net(
        lambda m, ids: m.encoder(m.embed(ids), src_key_padding_mask=ids == 0)[:, 0],
        embed=nn.Embedding(9, 4),
        encoder=encoder,
    )
    assert not tried_on(Classifier(model.eval()), Chunk(torch.tensor([[1, 2, 3], [4, 5, 0]]), None)).selects


def routed(m, x):
    tokens = x.flatten(0, 1)
    out, chosen = torch.zeros_like(tokens), tokens[:, 0] > 0
    out[chosen], out[~chosen] = m.a(tokens[chosen]), m.b(tokens[~chosen])
    return m.head(out.view_as(x).tanh().mean(1))


def dispatched(m, x):
    """Routing by a product with a permutation, in which no index shows."""
    moved = torch.eye(len(x), dtype=x.dtype)[x[:, 1, 1].argsort(stable=True)]
    return m.head(moved.T @ m.a(moved @ x[:, 0]).tanh() + m.b(x[:, 1]))


@pytest.mark.parametrize("classes", [2, 4])
@pytest.mark.parametrize("seed", range(8))
def test_routing_that_the_first_examples_do_not_show(seed, classes):
    torch.manual_seed(seed)
    forward = dispatched if seed < 2 else routed
    model = randomized(Net(forward, a=nn.Linear(4, 4), b=nn.Linear(4, 4), head=nn.Linear(4, classes)))
    x = torch.randn(9, 2, 4).double()
    # Each expert gets as many tokens as there are examples: at first one of each, and then at random.
    signs = torch.tensor([1.0, -1]).repeat(9)
    signs[6:] = signs[6:][torch.randperm(12)]
    x[..., 0], x[:3, 1, 1] = x[..., 0].abs() * signs.view(9, 2), torch.arange(3.0)
    assert_same(fisher_diagonal(model, x), loops.exact(model, x))


@pytest.mark.parametrize("estimator", [Exact(), Batched(8, shuffle=False), Signs(8)], ids=str)
@pytest.mark.parametrize("mixing", ["attention", "centring"])
def test_mixing_that_the_first_examples_do_not_show(estimator, mixing):
    first = nn.TransformerEncoderLayer(4, 2, 8) if mixing == "attention" else Net(lambda m, x: x + x.mean(0))
    model, x = randomized(nn.Sequential(first, nn.Flatten(), nn.Linear(20, 3))), torch.randn(8, 5, 4).double()
    x[:3] = x[0]
    with pytest.raises(ValueError, match="depend on the others in its batch"):
        fisher_diagonal(model, (x, torch.arange(8) % 3), estimator)


@pytest.mark.parametrize("estimator", [Exact(), Signs()], ids=str)
def test_a_graph_that_we_could_not_follow_is_an_error(estimator):
    model = Net(lambda m, x: m.b(checkpoint(m.a, x, use_reentrant=True)), a=nn.Linear(4, 4), b=nn.Linear(4, 3))
    with pytest.raises(ValueError, match="use_reentrant=False"):
        fisher_diagonal(model, torch.randn(5, 4, requires_grad=True), estimator)
    with pytest.raises(ValueError, match=r"computed from the parameter a\.weight"):
        fisher_diagonal(model, model.a(torch.randn(5, 4)), estimator, forward=lambda m, h: m.b(h))


def test_inputs_that_require_a_gradient_get_none():
    model, x, _ = small_problem()
    assert_same(fisher_diagonal(model, x.requires_grad_()), loops.exact(model, x))
    assert x.grad is None


def test_lengths_in_a_list_work_and_a_packed_sequence_is_named():
    def forward(m, batch):
        packed = pack_padded_sequence(*batch, batch_first=True, enforce_sorted=False)
        return m.head(m.gru(packed)[1][0])

    def with_lengths(items):
        return (pad_sequence(items, batch_first=True), list(map(len, items))), [0] * len(items)

    model = randomized(Net(forward, gru=nn.GRU(2, 3), head=nn.Linear(3, 3)))
    items = [torch.randn(length, 2).double() for length in (5, 4, 4, 2, 2, 1, 1)]
    expected = over_rows(model, (model((x[None], [len(x)]))[0].log_softmax(0) for x in items))
    assert_same(fisher_diagonal(model, DataLoader(items, 4, collate_fn=with_lengths)), expected)
    for collate in (pack_sequence, lambda items: (pack_sequence(items), torch.zeros(len(items)))):
        with pytest.raises(TypeError, match="PackedSequence has no row"):
            fisher_diagonal(model, DataLoader(items, 4, collate_fn=collate))


@pytest.mark.parametrize("seed", range(6))
def test_random_keyword_inputs(seed):
    names = random.Random(seed).sample(["scale", "shift", "mask"], seed % 4)
    model, x, _ = small_problem(7)
    fields = {name: torch.rand_like(x) for name in names}

    class Keywords(nn.Module):
        def __init__(self):
            super().__init__()
            self.model = model

        def forward(self, x, scale=1, **more):
            return self.model((x * scale + more.get("shift", 0)) * more.get("mask", 1))

    expected = over_rows(keywords := Keywords(), keywords(x, **fields).log_softmax(1))
    assert_same(fisher_diagonal(keywords, DataLoader(StackDataset(x=x, **fields), 1 + seed)), expected)


def test_a_compiled_model_is_not_traced_again():
    def backend(graph, inputs):
        traced.append(graph)
        return graph

    (model, x, _), traced = small_problem(), []
    compiled = torch.compile(model, backend=backend)
    compiled(x)
    found = fisher_diagonal(compiled, x)
    assert len(traced) == 1
    assert_same(dict(zip(dict(model.named_parameters()), found.values(), strict=True)), loops.exact(model, x))


def test_a_long_call_names_the_slow_parameter_once(monkeypatch):
    slow_calls, by_func = [], per_example.by_func
    monkeypatch.setattr(diagonal, "budget", lambda device: 2**17)
    monkeypatch.setattr(per_example, "by_func", lambda *args: slow_calls.append(1) or by_func(*args))
    for module in (diagonal, per_example):
        monkeypatch.setattr(module, "time", SimpleNamespace(monotonic=lambda: 1000 * len(slow_calls)))
    model = Net(lambda m, x: m.b(m.a(m.a(x).tanh())), a=nn.Linear(4, 4), b=nn.Linear(4, 3))
    with pytest.warns(UserWarning, match=r"a\.weight and 1 more, .* used more than once") as caught:
        fisher_diagonal(model, torch.randn(100, 4))
    assert len(slow_calls) > 1
    assert len(caught) == 1
    with warnings.catch_warnings(action="error"):
        fisher_diagonal(model.b, torch.randn(100, 4))
