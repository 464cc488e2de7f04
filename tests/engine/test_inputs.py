"""The forms that data and outputs come in, and the errors for those that make no sense."""

from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, StackDataset, Subset, TensorDataset

from ewc_nb import Batched, Empirical, Exact, Sample, convert_lambda, fisher_diagonal
from ewc_nb.core import loops
from ewc_nb.core.seeds import generator_for
from ewc_nb.engine.classifier import Classifier
from helpers import Net, assert_same, small_problem
from recipes import like


class Stream(IterableDataset):
    def __init__(self, *tensors):
        self.tensors = tensors

    def __iter__(self):
        return zip(*self.tensors, strict=True)


def as_dicts(x, y):
    return [{"x": a, "label": int(b), "name": "text"} for a, b in zip(x, y, strict=True)]


FORMS = {
    "dataset": TensorDataset,
    "subset": lambda x, y: Subset(TensorDataset(x, y), range(len(x))),
    "loader": lambda x, y: DataLoader(TensorDataset(x, y), 7),
    "extra fields": lambda x, y: DataLoader(TensorDataset(x, y, torch.arange(len(x))), 5),
    "dicts": lambda x, y: DataLoader(as_dicts(x, y), 5),
    "an image's number": lambda x, y: {"image": x, "label": y, "image_id": torch.arange(len(x))},
    "one dict": lambda x, y: {"x": x, "labels": y},
    "stream": lambda x, y: DataLoader(Stream(x, y), 5),
    "a loader's batch": lambda x, y: [x, y],
    "arrays": lambda x, y: (x.numpy(), y.numpy()),
    "arrays that are read-only or run backwards": lambda x, y: (x.flip(0).numpy()[::-1], np.broadcast_to(y, len(y))),
    "a table": lambda x, y: {"x": pd.DataFrame(x.numpy()), "y": y},
    "one-hot labels": lambda x, y: (x, torch.eye(3)[y]),
    "one-hot labels in a loader": lambda x, y: DataLoader(TensorDataset(x, torch.eye(3, dtype=torch.bool)[y]), 7),
    "labels in a list": lambda x, y: (x, y.tolist()),
    "labels in an array": lambda x, y: (x, y.numpy()),
    "labels of 16 bits": lambda x, y: (x, y.numpy().astype("uint16")),
    "labels in a series": lambda x, y: (x, pd.Series(y.tolist(), index=range(len(y), 0, -1))),
    "bare stream": Stream,
    "sampler": lambda x, y: DataLoader(TensorDataset(torch.cat([x, 9 * x]), y.repeat(2)), 5, sampler=range(len(x))),
}


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("form", FORMS)
def test_forms_of_data(form):
    model, x, y = small_problem()
    model = Net(lambda m, x: m.net(x), net=model)
    data = FORMS[form](x, y)
    assert_same(fisher_diagonal(model, data, Empirical()), loops.empirical(model, x, y))
    assert_same(fisher_diagonal(model, data, Batched(5, shuffle=False)), loops.batched(model, x, y, 5))
    order = torch.randperm(len(x), generator=generator_for(0, "fisher"))
    assert_same(fisher_diagonal(model, data, Batched(5), seed=0), loops.batched(model, x[order], y[order], 5))
    if not isinstance(data, DataLoader | Stream):
        assert_same(fisher_diagonal(model, data, Exact(9), seed=0), loops.exact(model, x[order[:9]]))


def test_arrays_of_floats_get_the_models_type_also_for_a_users_function():
    model, x, y = small_problem()
    model, arrays = model.float(), (x.numpy(), y.numpy())
    for estimator in (Empirical(), like(b=1)):
        assert_same(fisher_diagonal(model, arrays, estimator), loops.empirical(model, x.float(), y), 1e-5)


def test_one_hot_labels_count_the_full_outputs_columns():
    model, x, y = small_problem(classes=4)
    y = y % 2 + 1
    found = fisher_diagonal(model, (x, torch.eye(4)[y]), Empirical(), classes=[2, 1])
    assert_same(found, loops.empirical(model, x, y, [2, 1]))
    with pytest.raises(ValueError, match="one-hot over all the model's outputs"):
        fisher_diagonal(model, (x, torch.eye(2)[y - 1]), Empirical(), classes=[2, 1])


def test_a_text_model_with_keyword_inputs_and_a_logits_attribute():
    class Text(nn.Module):
        def __init__(self):
            super().__init__()
            self.embed, self.head = nn.Embedding(9, 4), nn.Linear(4, 3)

        def forward(self, input_ids, attention_mask):
            return SimpleNamespace(logits=self.head((self.embed(input_ids) * attention_mask[..., None]).sum(1)))

    model, ids = Text().double(), torch.randint(9, (8, 5))
    batch = {
        "input_ids": ids,
        "attention_mask": ids > 0,
        "labels": torch.randint(3, (8,)),
        "idx": torch.arange(8),
    }
    plain = Net(lambda m, x: model(x, x > 0).logits, embed=model.embed, head=model.head)
    assert_same(fisher_diagonal(model, batch, Empirical()), loops.empirical(plain, ids, batch["labels"]))


def test_forward_picks_one_head():
    trunk, x, _ = small_problem()
    heads = nn.ModuleList([nn.Linear(3, 2), nn.Linear(3, 4)]).double()
    model = Net(lambda m, x: [head(m.trunk(x)) for head in m.heads], trunk=trunk, heads=heads)
    second = Net(lambda m, x: m.heads[1](m.trunk(x)), trunk=trunk, heads=heads)
    assert_same(fisher_diagonal(model, x, forward=lambda m, x: m(x)[1]), loops.exact(second, x))
    with pytest.raises(TypeError, match="forward="):
        fisher_diagonal(model, x)


def test_a_users_function_sees_the_tasks_columns_and_a_copy_of_the_model():
    model, x, _ = small_problem()
    y = 2 * torch.randint(2, (len(x),))

    def mine(model, loader):
        found = loops.empirical(model, *loader.dataset.tensors)
        nn.init.zeros_(next(model.parameters()))
        return list(found.values())

    assert_same(fisher_diagonal(model, (x, y), mine, classes=[2, 0]), loops.empirical(model, x, y, [2, 0]))


def test_a_users_function_gets_no_batch_size_that_we_invent():
    model, x, y = small_problem()
    for data in ((x, y), TensorDataset(x, y), Stream(x.repeat(9, 1), y.repeat(9))):
        with pytest.raises(ValueError, match=r"depends on the batch size.*DataLoader\("):
            convert_lambda(1, model, data, like(b=None), Exact())
    assert_same(fisher_diagonal(model, (x, y), like(labels="all")), loops.exact(model, x))
    fisher_diagonal(model, (x, y), like(labels="sampled", shuffle=True, first=9))  # its own draws do not count
    loader = DataLoader(TensorDataset(x, y), 8)
    assert convert_lambda(5, model, loader, like(b=None), Batched(8, shuffle=False)).lam == pytest.approx(5)


def test_a_users_function_gets_unpacked_pairs():
    model, x, y = small_problem()
    loader = DataLoader(StackDataset(image=x, gold=y), 8)
    options = {"classes": [2, 0, 1], "unpack": lambda batch: (batch["image"], batch["gold"])}
    assert_same(fisher_diagonal(model, loader, like(b=None), **options), loops.batched(model, x, y, 8))
    assert_same(fisher_diagonal(model, loader, like(b=1), **options), loops.empirical(model, x, y))


@pytest.mark.parametrize("estimator", [Empirical(), Batched()], ids=str)
def test_the_labels_go_to_the_logits_where_the_model_starts_on_another_device(estimator):
    classifier = Classifier(nn.Linear(4, 3))
    p = torch.ones(2, 3, device="meta")
    labels = estimator.labels(p, lambda: classifier.columns(torch.tensor([2, 0]), p.shape), None)
    assert [u.device for u, _ in estimator.directions(p, labels)] == [p.device]


def test_too_large_an_n_uses_everything_and_says_so():
    model, x, _ = small_problem()
    with pytest.warns(UserWarning, match="all 24 examples"):
        assert_same(fisher_diagonal(model, x, Exact(100)), loops.exact(model, x))


X, Y = torch.ones(40, 4), torch.arange(40) % 3
LATE_NAN = X.index_fill(0, torch.tensor([39]), torch.nan)


@pytest.mark.parametrize("label", ["cat", Path("cat.png"), None])
def test_exact_takes_a_second_field_without_numbers(label):
    model, x, _ = small_problem()
    assert_same(fisher_diagonal(model, (x, [label] * len(x))), loops.exact(model, x))


def test_lengths_in_the_labels_place_are_not_dropped():
    class Pooled(nn.Linear):
        def forward(self, x, lengths=None):
            return super().forward(x if lengths is None else x / lengths[:, None])

    with pytest.raises(ValueError, match="may be meant for its argument 'lengths'"):
        fisher_diagonal(Pooled(4, 3), (torch.ones(3, 4), torch.tensor([2, 4, 3])))
    model, x = Pooled(4, 2).double(), torch.randn(3, 4).double()
    for labels in (torch.ones(3, 1), torch.tensor([[1, 0]] * 3)):  # neither is a mask
        assert_same(fisher_diagonal(model, (x, labels)), loops.exact(model, x))


def linear(function):
    return Net(lambda m, x: function(m.layer(x)), layer=nn.Linear(4, 3))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"data": X[:0]}, "empty"),
        ({"data": DataLoader(TensorDataset(X[:0], Y[:0]))}, "empty"),
        ({"data": Stream(X[:0])}, "empty"),
        ({"data": DataLoader(TensorDataset(X), 64, drop_last=True)}, "drop_last=True"),
        ({"data": DataLoader(TensorDataset(X), 64, drop_last=True), "estimator": like()}, "drop_last=True"),
        ({"data": DataLoader(TensorDataset(X, Y), None)}, "with a batch_size"),
        ({"data": (X, [0, 1])}, "y has 2 and another has 40"),
        *(({"data": [(X, Y)] * count}, r"iter\(batches\)") for count in (1, 2, 3)),
        ({"data": [{"input": X, "y": Y}] * 2}, r"iter\(batches\)"),
        ({"data": [X, X]}, r"iter\(batches\)"),
        ({"data": [(X, Y)] * 2, "estimator": like()}, r"iter\(batches\)"),
        ({"unpack": lambda batch: batch[0]}, "must return a pair"),
        ({"data": "folder"}, "must be tensors"),
        ({"data": LATE_NAN}, "inputs are not finite"),
        ({"data": (X, Y[:5])}, "x has 40 and another has 5"),
        ({"data": {"input": X, "y": Y, "weights": torch.ones(3)}}, r"x\['weights'\] has 3 "),
        ({"data": {"input": X, "y": Y, "more": {"size": [2, 2]}}}, r"x\['more'\]\['size'\] has 2 "),
        ({"data": (X, Y, torch.ones(3)), "estimator": like()}, r"data\[2\] has 3 "),
        ({"data": {"x": X, "task": 3}, "estimator": like()}, r"data\['task'\] has no row"),
        ({"data": X, "estimator": Empirical()}, "needs labels"),
        ({"data": X, "estimator": Batched()}, "needs labels"),
        ({"data": (X, Y + 1), "estimator": Empirical()}, "label 3 is out of range"),
        ({"data": (X, Y - 1), "estimator": Batched()}, "label -1 is out of range"),
        ({"data": (X, X[:, :3] / 3), "estimator": Empirical()}, "soft labels are not one-hot"),
        ({"estimator": Empirical(), "classes": [0, 1]}, "label 2 is outside classes"),
        ({"classes": [0]}, "at least two"),
        ({"classes": [1, 1]}, "each once"),
        ({"classes": [0, 3]}, "column 3"),
        ({"classes": 2}, "must list"),
        ({"estimator": Exact}, "brackets"),
        ({"estimator": "exact"}, "must be Exact"),
        ({"seed": 1.5}, "seed must be"),
        ({"model": nn.Linear(4, 1)}, "single output column"),
        ({"model": nn.Linear(4, 3).requires_grad_(False)}, "no trainable"),
        ({"model": linear(lambda z: z / 0)}, "logits are not finite"),
        ({"model": linear(lambda z: z.sigmoid().clamp(0.01, 0.99))}, "are probabilities"),
        ({"model": linear(lambda z: torch.cat([z.softmax(1), (-z).softmax(1)], 1))}, "are probabilities"),
        ({"model": linear(torch.Tensor.detach)}, "detached"),
        ({"model": nn.Linear(4, 3), "data": torch.ones(5, 2, 4)}, r"shape \(batch, classes\)"),
        ({"model": linear(lambda z: z + torch.randn_like(z))}, "different logits"),
        ({"model": linear(lambda z: z - z.mean(0)), "data": torch.eye(4)}, "depend on the others"),
        (
            {"model": nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1d(3, track_running_stats=False))},
            "layer '1'",
        ),
    ],
)
def test_bad_input_is_named(changes, message):
    with pytest.raises((ValueError, TypeError, FloatingPointError), match=message):
        fisher_diagonal(**{"model": nn.Linear(4, 3), "data": (X, Y)} | changes)


@pytest.mark.parametrize("make", [Exact, Sample, Empirical, Batched])
@pytest.mark.parametrize("size", [0, -1, 2.5, True])
def test_n_and_b_are_whole_numbers_from_one(make, size):
    with pytest.raises(ValueError, match="at least 1"):
        make(size)
