"""A user's own model and tasks, against a training loop that is written out here."""

import copy
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch
import torch.nn.functional as F
from pytest import approx
from torch import nn

from ewc_nb import Exact, Experiment, load_results, sweep
from ewc_nb.core import loops
from ewc_nb.core.training import batches
from ewc_nb.course import SweepWidget, methods_paragraph, setup, train_run, train_task
from ewc_nb.experiments.data import load_data
from ewc_nb.experiments.models import make_model
from ewc_nb.experiments.tasks import split_tasks
from ewc_nb.sweeps import schedule
from helpers import TINY, Net

ONE = {"seeds": 1, "estimators": "exact", "lambdas": 30, "progress": False, "device": "cpu"}
OWN_HEADS, SHARED = [[4, 0, 2], [1, 3], [5, 6, 7, 8]], [[0, 1, 2]] * 2


def blobs(seed, heads=OWN_HEADS):
    """It draws from the global generator, which the sweep has seeded."""

    def task(classes):
        centres, y = torch.randn(9, 6), torch.tensor(classes).repeat(30)[:60]
        x = centres[y] + torch.randn(60, 6)
        return (x[:24], y[:24]), (x[24:].double().numpy(), y[24:].int().numpy()), classes

    return [task(classes) for classes in heads]


def mlp(*middle):
    return nn.Sequential(nn.Linear(6, 8), *middle, nn.ReLU(), nn.Linear(8, 9))


def frozen():
    model = mlp()
    model[0].requires_grad_(False)
    return model


def hooked():
    model = mlp()
    model[0].register_forward_hook(lambda module, x, output: 2 * output)
    return model


def recurrent():
    return Net(
        lambda m, x: m.head(m.gru(x.view(-1, 3, 2))[1][0]), gru=nn.GRU(2, 4, batch_first=True), head=nn.Linear(4, 9)
    )


def residual():
    """Its children are those of an MLP, and its forward is not."""
    return Net(lambda m, x: m.b(x + m.relu(m.a(x))), a=nn.Linear(6, 6), relu=nn.ReLU(), b=nn.Linear(6, 9))


MINE = Experiment("Mine", mlp, blobs, steps=6, batch=8, lr=0.02)
MODELS = [mlp, frozen, hooked, recurrent, residual, lambda: mlp(nn.BatchNorm1d(8))]


def by_hand(experiment, lam):
    """Online EWC for seed 0. Returns the final accuracies and the Fishers' traces."""
    model, tasks = make_model(experiment, 0), split_tasks(load_data(experiment), 0)
    optimizer, theta = torch.optim.Adam(model.parameters(), experiment.lr), dict(model.named_parameters())
    total, anchor, traces = {}, {}, []
    for task in tasks:
        for rows in batches(task, experiment, 0):
            x, y = (t[rows] for t in task.data.train)
            y = torch.tensor([task.classes.index(label) for label in y.tolist()])
            penalty = sum((f * (theta[name] - anchor[name]) ** 2).sum() for name, f in total.items())
            optimizer.zero_grad()
            (F.cross_entropy(model.train()(x)[:, task.classes], y) + lam / 2 * penalty).backward()
            optimizer.step()
        fisher, anchor = loops.exact(model.eval(), task.train[0], task.classes), copy.deepcopy(model.state_dict())
        total = {name: total.get(name, 0) + f for name, f in fisher.items()}
        traces.append(sum(f.sum().item() for f in fisher.values()))
    guesses = [torch.tensor(task.classes)[model(task.test[0])[:, task.classes].argmax(1)] for task in tasks]
    return [(guess == task.test[1]).double().mean().item() for guess, task in zip(guesses, tasks, strict=True)], traces


@pytest.mark.parametrize(
    "experiment",
    [
        *(replace(MINE, model=model) for model in MODELS),
        replace(MINE, tasks=partial(blobs, heads=SHARED)),
        replace(MINE, tasks=partial(blobs, heads=SHARED[:1])),
        replace(MINE, tasks=partial(blobs, heads=SHARED * 4), hold_out=0.25),
    ],
)
def test_a_sweep_equals_ewc_written_out(experiment):
    row = sweep(experiment, **ONE).iloc[1]
    accuracies, traces = by_hand(experiment, 30)
    assert row.filter(like="accuracy_").tolist() == approx(accuracies, abs=1e-6)
    assert row.filter(like="trace_").tolist() == approx(traces, rel=2e-3)
    assert row.accuracy == approx(np.mean(accuracies), abs=1e-6)


def test_stacked_and_plain_runs_mean_the_same_for_every_estimator():
    def squisher(model, loader, second_moment):
        return second_moment

    every = [*MINE.estimators, "signs", "uniform", "shuffled", squisher]
    options = ONE | {"estimators": every, "normalize": True}
    stacked, plain = (sweep(replace(MINE, model=m), **options) for m in (mlp, lambda: mlp(nn.Identity())))
    pd.testing.assert_frame_equal(
        *(runs.filter(regex="accuracy|learned|trace") for runs in (stacked, plain)), rtol=1e-3
    )


def test_the_second_moment_is_adams():
    def squisher(model, loader, second_moment):
        return second_moment

    once = replace(MINE, steps=1)
    model, task = make_model(once, 0), split_tasks(load_data(once), 0)[0]
    x, y = (t[batches(task, once, 0)[0]] for t in task.data.train)
    F.cross_entropy(model(x)[:, task.classes], torch.tensor([task.classes.index(c) for c in y])).backward()
    found = sweep(once, **ONE | {"estimators": squisher}).trace_1[1]
    assert found == approx(sum(p.grad.square().sum().item() for p in model.parameters()), rel=1e-3)


def test_dropout_and_any_initialisation_follow_the_seed_alone():
    def model():
        net = mlp(nn.Dropout(0.5))
        net[0].weight.data = torch.tensor(np.random.randn(8, 6)).float()
        return net

    before, options = torch.get_rng_state(), ONE | {"seeds": 2}
    first = sweep(replace(MINE, model=model), **options | {"lambdas": [1, 30]}).drop(columns="seconds")
    assert torch.equal(torch.get_rng_state(), before)
    torch.manual_seed(1)
    again = sweep(replace(MINE, model=model), **options).drop(columns="seconds")
    pd.testing.assert_frame_equal(first.query("lam != 1").reset_index(drop=True), again)
    assert again.trace_1[1] != again.trace_1[3]


def test_tokens_stay_whole_numbers_and_a_shared_model_is_left_alone():
    net = nn.Sequential(nn.EmbeddingBag(10, 4), nn.Linear(4, 2))
    before, x = copy.deepcopy(net.state_dict()), torch.randint(10, (16, 3))
    pair = x, x[:, 0] % 2
    runs = sweep(Experiment("tokens", lambda: net, lambda seed: [(pair, pair, [0, 1])] * 2, 3, 8), **ONE)
    assert runs.trace_2[1] > 0
    torch.testing.assert_close(net.state_dict(), before)


def test_dict_inputs_and_an_output_with_logits_give_the_runs_of_plain_tensors():
    class InHalves(nn.Sequential):
        def forward(self, left, right):
            return SimpleNamespace(logits=super().forward(torch.cat([left, right], 1)))

    def halves(seed):
        return [(*(({"left": x[:, :2], "right": x[:, 2:]}, y) for x, y in pairs), c) for *pairs, c in blobs(seed)]

    def mine(model, loader):
        return {name: torch.full_like(p, sum(len(y) for _, y in loader)) for name, p in model.named_parameters()}

    options = ONE | {"estimators": [*MINE.estimators, "signs", "uniform", mine]}
    plain = replace(MINE, hold_out=0.25)
    runs = [sweep(e, **options) for e in (plain, replace(plain, model=lambda: InHalves(*mlp()), tasks=halves))]
    pd.testing.assert_frame_equal(*(r.filter(regex="accuracy|learned|trace") for r in runs), rtol=1e-3)


def test_a_lora_model_keeps_all_its_dropout():
    from peft import LoraConfig, get_peft_model
    from transformers import DistilBertConfig, DistilBertForSequenceClassification

    def model():
        config = DistilBertConfig(vocab_size=9, dim=8, n_layers=2, n_heads=2, hidden_dim=8)
        net = get_peft_model(DistilBertForSequenceClassification(config), LoraConfig(target_modules=["q_lin"]))
        for layer in net.modules():
            if isinstance(layer, nn.Dropout):
                layer.register_forward_hook(lambda layer, *_: modes.append(layer.training))
        return net

    def tasks(seed):
        pair = (
            {"input_ids": torch.randint(1, 9, (8, 3)), "attention_mask": torch.ones(8, 3).long()},
            torch.arange(8) % 2,
        )
        return [(pair, pair, [0, 1])] * 2

    modes = []
    experiment = Experiment("lora", model, tasks, steps=2, batch=4)
    net, (task, _) = setup(experiment, device="cpu")
    train_task(net, torch.optim.Adam(net.parameters()), task, batches(task, experiment, 0))
    assert set(modes) == {True}
    assert sweep(experiment, **ONE).trace_2[1] > 0


def test_held_out_examples_are_scored_and_never_trained_on():
    for experiment in (MINE, TINY):
        whole, part = (split_tasks(load_data(replace(experiment, hold_out=share)), 3)[1] for share in (0, 0.25))
        assert len(part.test[1]) == len(whole.train[1]) // 4
        assert sorted(torch.cat([part.train[0], part.test[0]]).tolist()) == sorted(whole.train[0].tolist())


@pytest.mark.parametrize("model", [mlp, residual], ids=["stacked", "plain"])
def test_class_incremental_tasks_meet_the_later_classes_and_the_test_score_is_kept(model):
    def growing(seed):
        tasks = blobs(seed, [[0, 1], [2, 3], [4, 5]])
        return [(train, test, range(2 * t + 2)) for t, (train, test, _) in enumerate(tasks)]

    experiment = replace(MINE, model=model, tasks=growing, steps=30, hold_out=0.25)
    runs = sweep(experiment, **ONE)
    net = make_model(experiment, 0)
    tasks = split_tasks(load_data(experiment), 0)
    matrix = train_run(net, tasks, experiment, 0)

    def scores(pairs):
        return [(net(x)[:, :6].argmax(1) == y).double().mean().item() for x, y in pairs]

    expected = scores(task.test for task in tasks)
    assert runs.iloc[0].filter(like="accuracy_").tolist() == approx(expected, abs=1e-6)
    assert matrix[-1].tolist() == approx(expected)
    assert runs.accuracy_1[0] < runs.learned_1[0] - 0.3
    whole = split_tasks(load_data(replace(experiment, hold_out=0)), 0)
    assert runs.test_accuracy[0] == approx(np.mean(scores(task.test for task in whole)), abs=1e-6)
    text = methods_paragraph(runs)
    assert all(part in text for part in ("3 tasks", "30 steps", "class-incremental", "25%", "λ = 30", "1 seed"))


@pytest.mark.parametrize(
    "freeze", [lambda m: m.requires_grad_(False), lambda m: m.eval()], ids=["no gradients", "eval mode"]
)
def test_a_frozen_layer_keeps_its_running_statistics(freeze):
    def model():
        return mlp(freeze(nn.Sequential(nn.BatchNorm1d(8), nn.Dropout())), nn.BatchNorm1d(8))

    def look(model, loader):
        seen.append((int(model.get_buffer("1.0.num_batches_tracked")), int(model.get_buffer("2.num_batches_tracked"))))
        assert model.get_submodule("1.1").training != model.get_submodule("1.0").weight.requires_grad  # dropout
        return {name: torch.ones_like(p) for name, p in model.named_parameters()}

    seen = []
    sweep(replace(MINE, model=model), **ONE | {"estimators": look})
    assert seen[-3:] == [(0, 6), (0, 12), (0, 18)]


def test_controls_keep_exacts_trace_whichever_layer_comes_first():
    def head_first():
        return Net(lambda m, x: m.head(m.body(x).tanh()), head=nn.Linear(9, 9), body=nn.Linear(6, 9))

    runs = sweep(replace(MINE, model=head_first), **ONE | {"estimators": ["exact", "uniform", "shuffled"]})
    assert runs.trace_1[2:].tolist() == approx([runs.trace_1[1]] * 2, rel=1e-4)


def test_tasks_with_the_same_classes_get_batches_of_their_own():
    first, second = split_tasks(load_data(replace(MINE, tasks=partial(blobs, heads=SHARED))), 0)
    assert not torch.equal(batches(first, MINE, 0), batches(second, MINE, 0))


def test_a_preset_is_an_experiment_like_any_other():
    outside = Experiment("copy", lambda: TINY.model(), lambda seed: TINY.tasks(seed), 30, 32, 0.003)
    assert sweep(outside, **ONE).filter(like="learned_").mean(axis=None) > 0.8


def changed(part, value):
    """The second task of seed 2 with one of (train, test, classes) changed."""

    def tasks(seed):
        found = [list(task) for task in blobs(seed)]
        found[1][part] = value(found[1][part]) if seed == 2 else found[1][part]
        return found

    return {"tasks": tasks}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model": mlp()}, "a function that returns a fresh classifier"),
        ({"model": lambda: None}, "must return a torch.nn.Module"),
        ({"model": lambda: nn.Linear(5, 9)}, "Task 1 of seed 0 cannot be trained"),
        ({"model": lambda: nn.Linear(6, 8)}, "Task 3 .* names column 8"),
        ({"model": lambda: nn.LazyLinear(9)}, "is lazy"),
        ({"tasks": []}, "a function of the seed"),
        ({"tasks": lambda seed: []}, "must return a list"),
        ({"tasks": lambda seed: [task[:2] for task in blobs(seed)]}, r"must be \(train, test, classes\)"),
        ({"tasks": lambda seed: blobs(seed)[: 3 - seed // 2]}, "Seed 2 has 2 tasks"),
        ({"tasks": lambda seed: blobs(torch.seed())}, "other data the second time"),
        (changed(0, lambda pair: (pair[0], pair[1] - 1)), "Task 2 of seed 2: its training labels hold 0"),
        (changed(0, lambda pair: (pair[0], pair[1][:5])), "Each field needs one row for each example"),
        (changed(0, lambda pair: (pair[0], pair[0])), "each with one class number"),
        (changed(0, lambda pair: ({"input": pair[0], "task": 3}, pair[1])), "task is not numbers of one shape"),
        (changed(0, lambda pair: (pair[0] / 0, pair[1])), "NaN or infinity"),
        (changed(0, lambda pair: (pair[0][:4], pair[1][:4])), "too few for a batch of 8"),
        (changed(1, lambda pair: (pair[0][:0], pair[1][:0])), "its test set needs one or more"),
        (changed(1, lambda pair: (pair[0][:, :2], pair[1])), "cannot be trained"),
        (changed(1, lambda pair: torch.utils.data.TensorDataset()), "must be a pair"),
        (changed(2, lambda classes: [1, 3, 3]), "each once"),
        ({"hold_out": 20}, "a share below 1"),
        ({"hold_out": 0.001}, "leaves none"),
        ({"steps": 0}, "steps must be"),
        ({"lr": "1e-3"}, "lr must be"),
    ],
)
def test_bad_input_is_named_before_any_training(monkeypatch, change, message):
    monkeypatch.setattr("ewc_nb.sweeps.trainers.train_locally", None)
    with pytest.raises((TypeError, ValueError), match=message):
        sweep(replace(MINE, **change), seeds=3, progress=False)


@pytest.mark.parametrize(
    "edit",
    [
        {"model": lambda: mlp(nn.Tanh())},
        {"model": lambda: mlp().apply(lambda m: isinstance(m, nn.Linear) and nn.init.normal_(m.weight))},
        {"tasks": lambda seed: blobs(seed)[:: -1 if seed else 1]},
        {"hold_out": 0.25},
    ],
)
def test_an_experiment_resumes_until_it_is_edited(tmp_path, monkeypatch, edit):
    first = sweep(MINE, out=tmp_path / "a.csv", **ONE)
    sweep(replace(MINE, **edit), out=tmp_path / "b.csv", **ONE)
    with pytest.warns(UserWarning, match="kept apart"):
        assert load_results(tmp_path).preset.value_counts().tolist() == [2, 2]
    monkeypatch.setattr(schedule, "later_tasks", None)
    pd.testing.assert_frame_equal(sweep(replace(MINE), out=tmp_path / "a.csv", **ONE), first)
    with pytest.raises(ValueError, match="give the experiment another name"):
        sweep(replace(MINE, **edit), out=tmp_path / "a.csv", **ONE)


SOURCE = """
import torch
SCALE = 1.0
class Helper:
    def size(self): return 2
def helper(p): return torch.ones_like(p) * SCALE * Helper().size()
def my_fisher(model, loader, power=1):
    return [helper(p) ** power for p in model.parameters()]
"""


def as_in_a_cell(source):
    exec(source, names := {"__name__": "__main__"})
    return names["my_fisher"]


def test_the_widget_trains_an_experiment_and_shows_no_runs_of_earlier_code():
    def widget(experiment=MINE, source=SOURCE):
        return SweepWidget(experiment, estimators=as_in_a_cell(source), lambdas=[1, 10], device="cpu")

    (first := widget()).run_button.click()
    assert len(first.wait()) == len(widget().live) == 3
    assert "my_fisher" in first.readout.value
    assert widget(source=SOURCE.replace("1.0", "3.0")).live.estimator.tolist() == ["NO EWC"]
    assert widget(replace(MINE, tasks=partial(blobs, heads=SHARED))).live.empty


@pytest.mark.slow
def test_a_cluster_gives_the_local_rows():
    from distributed import LocalCluster

    # As a notebook's functions do, these travel by value.
    tasks = blobs(0)
    own = Experiment("own", lambda: nn.Sequential(nn.Dropout(), nn.Linear(6, 9)), lambda seed: tasks, 5, 8)
    with LocalCluster(n_workers=1, threads_per_worker=1, host="127.0.0.1", dashboard_address=None) as cluster:
        remote = sweep(own, scheduler=cluster.scheduler_address, **ONE | {"estimators": Exact()})
    pd.testing.assert_frame_equal(remote.drop(columns="seconds"), sweep(own, **ONE).drop(columns="seconds"))


@pytest.mark.gpu
@pytest.mark.parametrize("model", [mlp, MODELS[-1]])
def test_another_device_gives_the_cpus_rows(device, model):
    own, options = replace(MINE, model=model, hold_out=0.25), ONE | {"estimators": ["exact", "signs"]}
    found, expected = (sweep(own, **options | {"device": place}).filter(like="trace_") for place in (device, "cpu"))
    pd.testing.assert_frame_equal(found, expected, rtol=0.05)
