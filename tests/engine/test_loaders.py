"""Loaders, containers and collate functions. The oracle is the float64 loop over `for batch in loader`."""

import random
import weakref
from collections import OrderedDict, UserDict, namedtuple
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_sequence
from torch.utils.data import DataLoader, IterableDataset, TensorDataset, WeightedRandomSampler, default_collate

from ewc_nb import Batched, Empirical, Exact, Sample, Signs, fisher_diagonal
from ewc_nb.core import loops
from ewc_nb.core.seeds import generator_for
from ewc_nb.engine import diagonal, drawing, examples
from ewc_nb.engine.classifier import Classifier
from ewc_nb.engine.directions import draw_signs
from ewc_nb.engine.isolation import seeded
from helpers import Net, assert_same, randomized, small_problem

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
MOST = 13  # examples


class Reader(nn.Module):
    """It needs its rows sorted by length, and the padding changes its logits. Each example has a weight of its own."""

    def __init__(self):
        super().__init__()
        self.embed, self.own, self.head = nn.Embedding(9, 3), nn.Embedding(MOST, 3), nn.Linear(3, 3)

    def forward(self, ids, lengths, number):
        if isinstance(ids, list):
            ids = pad_sequence([nn.functional.pad(row, (0, 7 - len(row))) for row in ids], batch_first=True)
        h, lengths = self.embed(ids), torch.tensor([int(length) for length in lengths])
        pack_padded_sequence(h.detach(), lengths, batch_first=True)
        return self.head((h.mean(1) * lengths[:, None] + self.own(torch.tensor([int(i) for i in number]))).tanh())


Three = namedtuple("Three", "ids lengths number")


@dataclass(frozen=True, slots=True)
class Frozen:
    ids: object
    lengths: object
    number: object
    labels: object


class Plain:
    def __init__(self, **fields):
        vars(self).update(fields)


def by_place(model, x):
    return model(*x)


# For each: the batch that holds the inputs x and the labels y, and the arguments that it needs.
CONTAINERS = {
    "pair": (lambda x, y: (tuple(x.values()), y), {"forward": by_place}),
    "list and named tuple": (lambda x, y: [Three(**x), y], {"forward": lambda m, x: m(**x._asdict())}),
    "dict and a path": (lambda x, y: (x, y, [Path("a")] * len(y)), {}),
    "dict": (lambda x, y: x | {"label": y, "name": ["a"] * len(y), "note": None}, {}),
    "OrderedDict": (lambda x, y: OrderedDict(y=y, **x), {}),
    "UserDict": (lambda x, y: UserDict(x | {"labels": y}), {"forward": lambda m, x: m(**x.data)}),
    "dataclass": (lambda x, y: Frozen(**x, labels=y), {}),
    "namespace": (lambda x, y: (SimpleNamespace(**x), y), {"forward": lambda m, x: m(x.ids, x.lengths, x.number)}),
    "own class": (lambda x, y: Plain(inner=x, gold=y), {"unpack": lambda batch: (batch.inner, batch.gold)}),
    "labels first": (lambda x, y: (y, *x.values()), {"unpack": lambda b: (b[1:], b[0]), "forward": by_place}),
}
COLUMNS = [torch.tensor, np.array, list, tuple, lambda values: list(torch.tensor(values))]


class Stream(IterableDataset):
    def __init__(self, items):
        self.items = items

    def __iter__(self):
        return iter(self.items)


class Backwards(DataLoader):
    def __iter__(self):
        return reversed(list(super().__iter__()))


class Batches:
    """No DataLoader at all."""

    def __init__(self, loader):
        self.loader = loader

    def __iter__(self):
        yield from self.loader


def random_case(seed):
    pick = random.Random(seed).choice
    items = [(torch.randint(1, 9, (pick([1, 2, 7]),)), i, pick(range(3))) for i in range(pick([9, MOST]))]
    wrap, options = list(CONTAINERS.values())[seed % len(CONTAINERS)]
    columns, ragged = [pick(COLUMNS) for _ in range(3)], pick([False, False, True])
    bad, size, given = pick([(), (), (0, 1, 2, 5)]), pick([1, 3, 4, 20]), []

    def collate(items):
        items = sorted((item for item in items if item[1] not in bad), key=lambda item: -len(item[0]))
        if not items:
            return None
        ids, numbers, y = map(list, zip(*items, strict=True))
        x = {
            "ids": ids if ragged else pad_sequence(ids, batch_first=True),
            "lengths": columns[0]([len(row) for row in ids]),
            "number": columns[1](numbers),
        }
        given.append((x, y))
        return wrap(x, columns[2](y))

    loader = pick(
        [
            lambda: DataLoader(items, size, collate_fn=collate),
            lambda: DataLoader(items, min(size, 4), shuffle=True, drop_last=True, collate_fn=collate),
            lambda: DataLoader(items, size, shuffle=True, collate_fn=collate),
            lambda: DataLoader(Stream(items), size, collate_fn=collate),
            lambda: DataLoader(items, batch_sampler=[[8], [0, 7, 3], [4, 6]], collate_fn=collate),
            lambda: DataLoader([items[:4], items[4:]], batch_size=None, collate_fn=collate),
            lambda: Backwards(items, size, collate_fn=collate),
            lambda: Batches(DataLoader(items, size, collate_fn=collate)),
        ]
    )()
    return loader, options, given


@pytest.mark.parametrize("seed", range(40))
def test_every_estimator_equals_the_loop_over_the_loaders_batches(seed, monkeypatch):
    torch.manual_seed(seed)
    model, (loader, options, given) = randomized(Reader()), random_case(seed)
    with seeded(seed):
        list(loader)
    log_p, true = {}, {}  # by each example's number, in the loader's order
    for x, y in reversed(given) if isinstance(loader, Backwards) else given:
        for number, row, label in zip(x["number"], model(**x).log_softmax(1), y, strict=True):
            log_p[int(number)], true[int(number)] = row, row[label]
    everyone = list(log_p)

    def found(estimator):
        return fisher_diagonal(model, loader, estimator, seed=seed, **options)

    def mean_square(values, count=None):
        values = [(1, value) for value in values]
        return loops.mean_square(model, values, count or len(values))

    def exact(numbers):
        return mean_square(((t.exp().sqrt().item() * t) for i in numbers for t in log_p[i]), len(numbers))

    def batched(groups):
        return mean_square(sum(true[i] for i in group) / len(group) for group in groups)

    assert_same(found(Exact()), exact(everyone))
    assert_same(found(Empirical()), mean_square(true.values()))
    subset = found(Exact(2))
    chosen = subset["own.weight"].any(1).nonzero()[:, 0].tolist()
    assert len(chosen) == 2
    assert_same(subset, exact(chosen))

    draws = torch.rand(len(everyone), dtype=torch.float64, generator=generator_for(seed, "fisher"))
    drawn = [row[(row.exp().cumsum(0) <= u).sum()] for row, u in zip(log_p.values(), draws, strict=True)]
    assert_same(found(Sample()), mean_square(drawn))
    rows = torch.stack(list(log_p.values()))
    signed = rows.detach().exp().sqrt() * draw_signs(rows.detach(), generator_for(seed, "fisher")) * rows
    assert_same(found(Signs(5)), mean_square((part.sum() for part in signed.split(5)), len(rows)))

    in_a_row = [everyone[start : start + 3] for start in range(0, len(everyone), 3)]
    assert_same(found(Batched(3, shuffle=False)), batched(in_a_row))
    groups, add_batch = [], diagonal.add_batch

    def spy(total, classifier, parts, *rest):
        groups.append([])
        with monkeypatch.context() as patch:
            patch.setattr(model.own, "forward", lambda i: groups[-1].extend(i.tolist()) or model.own.weight[i])
            for part in parts:
                classifier.output(part.x)
        return add_batch(total, classifier, parts, *rest)

    monkeypatch.setattr(diagonal, "add_batch", spy)
    assert_same(found(Batched(3)), batched(groups))
    assert sorted(i for group in groups for i in group) == sorted(everyone)
    assert [len(group) for group in groups] == [len(group) for group in in_a_row]


def sorted_by_number(items):
    return default_collate(sorted(items, key=lambda item: int(item[0])))


@pytest.mark.parametrize("shuffle", [False, True])
def test_subsets_and_batches_are_drawn_fairly_from_a_loader_that_sorts(shuffle):
    loader = DataLoader(TensorDataset(torch.arange(12)), 8, shuffle, collate_fn=sorted_by_number)
    in_subset, with_the_first = torch.zeros(12), torch.zeros(12)
    classifier = Classifier(nn.Embedding(12, 2))
    for _ in range(300):
        for [chunk] in examples.read_examples(loader, classifier, Exact(3), None)[0]:
            in_subset[chunk.x] += 1 / 300
        for group in examples.read_examples(loader, classifier, Batched(4), None)[0]:
            numbers = torch.cat([chunk.x for chunk in group])
            with_the_first[numbers] += (0 in numbers) / 300
    assert in_subset.tolist() == pytest.approx([3 / 12] * 12, abs=0.1)  # four standard errors
    assert with_the_first[1:].tolist() == pytest.approx([3 / 11] * 11, abs=0.1)


def test_a_loaders_own_iteration_and_sampler_count():
    class Scaled(DataLoader):
        def __iter__(self):
            return ((x / 255, y) for x, y in super().__iter__())

    model, x, y = small_problem()
    scaled = Scaled(TensorDataset(255 * x, y), 5)
    assert_same(fisher_diagonal(model, scaled), loops.exact(model, x))

    def by_loop(model, loader):
        return loops.exact(model, torch.cat([x for x, _ in loader]))

    assert_same(fisher_diagonal(model, scaled, by_loop, classes=[2, 0, 1]), loops.exact(model, x))
    assert_same(fisher_diagonal(model, DataLoader(TensorDataset(x), 5, drop_last=True)), loops.exact(model, x[:20]))
    sampler = WeightedRandomSampler([0, 1] + [0] * 22, 7)
    assert_same(fisher_diagonal(model, DataLoader(TensorDataset(x), 5, sampler=sampler)), loops.exact(model, x[1:2]))


def test_a_loader_may_write_every_batch_into_the_same_memory():
    model, x, y = small_problem()

    def batches():
        memory = torch.empty(4, 4).double()
        return ((memory.copy_(part), labels) for part, labels in zip(x.split(4), y.split(4), strict=True))

    assert_same(fisher_diagonal(model, batches(), Exact(24)), loops.exact(model, x))
    for shuffle in (False, True):
        assert_same(fisher_diagonal(model, batches(), Batched(24, shuffle=shuffle)), loops.batched(model, x, y, 24))


def test_a_subset_of_a_stream_holds_that_subset_alone():
    class Tag:
        pass

    alive, most = weakref.WeakSet(), []

    def batches():
        for _ in range(100):
            tags = [Tag() for _ in range(10)]
            alive.update(tags)
            most.append(len(alive))
            yield {"input": torch.randn(10, 4), "tag": tags}

    fisher_diagonal(nn.Linear(4, 3), batches(), Exact(100))
    assert len(most) == 100
    assert max(most) <= 120  # with the batch that is read, and the one before


def test_a_subset_of_a_loader_that_shuffles_reads_no_more_than_it_needs():
    sizes = []
    loader = DataLoader(range(10**4), 8, True, collate_fn=lambda items: sizes.append(8) or torch.randn(8, 4))
    fisher_diagonal(nn.Linear(4, 3), loader, Exact(20))
    assert sizes == [8, 8, 8]


@pytest.mark.parametrize(("collate", "joins"), [(None, True), (lambda items: default_collate(items), False)])
def test_batches_that_were_only_stacked_go_through_the_model_together(collate, joins):
    net, x, y = small_problem()
    sizes = []
    model = Net(lambda m, x: sizes.append(len(x)) or m.net(x), net=net)
    items = [{"x": row, "y": label, "path": "a.png"} for row, label in zip(x, y, strict=True)]
    found = fisher_diagonal(model, DataLoader(items, 2, collate_fn=collate), Batched(8), seed=0)
    assert max(sizes) == (8 if joins else 2)
    order = torch.randperm(len(x), generator=generator_for(0, "fisher"))
    assert_same(found, loops.batched(model, x[order], y[order], 8))


def test_batches_of_different_lengths_stay_apart():
    model = randomized(Net(lambda m, x: m.head(x.mean(1)), head=nn.Linear(2, 3)))
    items = [(torch.randn(length, 2).double(), length % 3) for length in (1, 1, 4, 2, 2, 2, 1)]
    total = sum(model(x[None]).log_softmax(1)[0, y] for x, y in items)
    assert_same(fisher_diagonal(model, DataLoader(items), Batched(7)), loops.mean_square(model, [(1, total / 7)], 1))


def test_a_loader_that_is_too_large_to_shuffle_is_refused(monkeypatch):
    model, x, y = small_problem()
    monkeypatch.setattr(drawing, "MOST_BYTES_HELD", 500)
    with pytest.raises(ValueError, match=r"shuffle=True, or Batched\(4, shuffle=False\)"):
        fisher_diagonal(model, DataLoader(TensorDataset(x, y), 4), Batched(4))
    fisher_diagonal(model, DataLoader(TensorDataset(x, y), 4, shuffle=True), Batched(4))


def test_shuffling_whole_batches_does_not_shuffle_the_examples():
    model, x, y = small_problem()
    batches = list(zip(x.split(4), y.split(4), strict=True))
    loader = DataLoader(batches, None, sampler=torch.utils.data.RandomSampler(batches))
    kept_together = loops.batched(model, x, y, 4)
    found = fisher_diagonal(model, loader, Batched(4), seed=0)
    assert not torch.allclose(found["0.weight"], kept_together["0.weight"], rtol=0.01)


def test_a_list_of_examples_may_be_as_long_as_each_example():
    model, x, y = small_problem(9)  # the last batch has 4 examples, each of 4 numbers
    loader = DataLoader(TensorDataset(x, y), 5, collate_fn=lambda items: tuple(zip(*items, strict=True)))
    found = fisher_diagonal(model, loader, Empirical(), forward=lambda model, x: model(torch.stack(x)))
    assert_same(found, loops.empirical(model, x, y))


def test_a_field_that_vmap_cannot_split_is_not_frozen_at_its_first_row():
    def forward(m, x):
        return m.a(m.a(x.values * torch.as_tensor(x.gain)[:, None]).tanh())

    model, values = randomized(Net(forward, a=nn.Linear(3, 3))), torch.randn(6, 3).double()
    gain = np.array([1.0, 1, 1, 2, 3, 4])
    plain = Net(lambda m, x: m.a(m.a(x).tanh()), a=model.a)
    for data in (SimpleNamespace(values=values, gain=gain), {"values": values, "gain": gain}):
        found = fisher_diagonal(model, data, forward=lambda m, x: m(Plain(**x) if isinstance(x, dict) else x))
        assert_same(found, loops.exact(plain, values * torch.tensor(gain)[:, None]))


@pytest.mark.parametrize("empty", [None, [], {}, ([], []), (None, None), (torch.ones(0, 4), torch.ones(0))], ids=str)
def test_a_batch_whose_examples_were_all_dropped_is_skipped(empty):
    model, x, y = small_problem()
    assert_same(fisher_diagonal(model, iter([empty, (x, y), empty]), Empirical()), loops.empirical(model, x, y))
