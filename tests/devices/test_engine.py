"""A second device against the CPU, in float32, which every device has. `--device` chooses it."""

import copy
import sys
from contextlib import nullcontext
from dataclasses import replace

import pytest
import torch
from pytest import approx
from torch import nn
from torch.utils.data import DataLoader, Subset, TensorDataset

import standin
from ewc_nb import EWC, Batched, Empirical, Exact, Sample, Signs, audit, convert_lambda, fisher_diagonal, sweep
from ewc_nb.core.training import batches, train_run
from ewc_nb.engine.classifier import Classifier
from ewc_nb.engine.fast.self_test import choose_paths
from ewc_nb.engine.isolation import evaluating, seeded
from ewc_nb.experiments import data as data_module
from ewc_nb.experiments.devices import available_devices, get_device
from ewc_nb.experiments.models import Network, make_model
from ewc_nb.experiments.presets import PRESETS
from ewc_nb.experiments.snapshots import setup
from ewc_nb.experiments.tasks import split_tasks
from ewc_nb.results.schema import by_task
from ewc_nb.sweeps import schedule
from ewc_nb.sweeps.runs import Run, first_task, later_tasks, model_for
from ewc_nb.sweeps.stack import right_answers, stack_of, train_stack
from helpers import CNN, TINY, Net, assert_same, data_for, random_images, randomized, run, small_problem
from recipes import like

pytestmark = pytest.mark.gpu
ESTIMATORS = [Exact(), Exact(3), Sample(), Empirical(), Batched(4)]
as_default = pytest.mark.parametrize("default", [False, True], ids=["", "as the default device"])


def default_device(device, default):
    """What torch.set_default_device does, for a while."""
    return torch.device(device) if default else nullcontext()


def on_cpu(fisher):
    return {name: f.cpu() for name, f in fisher.items()}


def only_on(kind, device):
    if device != kind:
        pytest.skip(f"only for {kind}")


def test_it_is_offered_and_the_default_is_cuda_or_the_cpu(device):
    assert device in available_devices()
    assert get_device(device).type == get_device(f"{device}:0").type == device
    assert get_device().type == ("cuda" if torch.cuda.is_available() else "cpu")
    with pytest.raises(ValueError, match="no device"):
        get_device(f"{device}:99")


def test_it_has_an_accelerators_rules(device, request):
    x = torch.ones(2, device=device)
    for broken in (lambda: x + torch.ones(2), x.numpy, lambda: x.uniform_(generator=torch.Generator())):
        with pytest.raises((RuntimeError, TypeError)):
            broken()
    with pytest.raises(TypeError) if "float64" in request.node.name or device == "mps" else nullcontext():
        x.double()


def network(kind, device):
    if kind == "lstm":
        only_on("cuda", device)
        return Net(lambda m, x: m.rnn(x.flatten(1, 2))[0][:, -1], rnn=nn.LSTM(32, 10, batch_first=True))
    if kind == "tied":  # takes torch.func
        return Net(lambda m, x: m.layer(m.layer(x.flatten(1)[:, :10]).tanh()), layer=nn.Linear(10, 10))
    return Network("resnet18", (2,))()


@as_default
@pytest.mark.parametrize("kind", ["resnet", "tied", "lstm"])
def test_the_estimators(device, kind, default):
    model, data = randomized(network(kind, device)).float(), (torch.rand(6, 3, 32, 32), torch.arange(6))
    moved = copy.deepcopy(model).to(device)
    for estimator in ESTIMATORS:
        expected = fisher_diagonal(model, data, estimator, seed=0)
        for form in (data, Subset(TensorDataset(*(t.to(device) for t in data)), range(6))):
            with default_device(device, default):
                found = fisher_diagonal(moved, form, estimator, seed=0)
            assert {f.device.type for f in found.values()} == {device}
            assert_same(on_cpu(found), expected, 2e-3)


@pytest.mark.parametrize("frozen", [False, True])
def test_the_fisher_of_a_model_that_is_split_over_two_devices(device, frozen):
    def forward(m, x):
        return m.head(m.body(x).tanh().to(m.head.weight.device))

    model = Net(forward, body=nn.Linear(4, 5).requires_grad_(not frozen), head=nn.Linear(5, 3))
    split, data = copy.deepcopy(model), (torch.randn(6, 4), torch.arange(6) % 3)
    split.head.to(device)
    for estimator in [*ESTIMATORS, Signs(4)]:
        expected = fisher_diagonal(model, data, estimator, seed=0)
        assert_same(on_cpu(fisher_diagonal(split, data, estimator, seed=0)), expected, 2e-3)


def test_tf32_does_not_push_the_plan_to_the_loop(request):
    device = request.config.option.device  # not the fixture, which switches TF32 off
    only_on("cuda", device)
    model, x = make_model(PRESETS["cifar10"], 0).to(device), torch.rand(3, 3, 32, 32)
    torch.set_float32_matmul_precision("high")
    try:
        with evaluating(model):
            assert len(choose_paths(Classifier(model), x).rules) == len(list(model.parameters()))
    finally:
        torch.set_float32_matmul_precision("highest")


@as_default
def test_ewc_and_its_state(device, default):
    found = []
    for place in ("cpu", device):
        with default_device(place, default):
            model, tasks = setup(TINY, 0, place)
            ewc = EWC(model, 100.0, estimator=Sample(100), normalize=True, seed=0)
            accuracies = train_run(model, tasks, TINY, 0, ewc)
            resumed = EWC(setup(TINY, 0, device)[0], 0.0)
            resumed.load_state_dict(ewc.state_dict())
            found.append([*ewc.traces, accuracies.mean().item(), resumed.penalty().item()])
    assert found[1] == approx(found[0], rel=1e-2)


def test_the_anchors_follow_the_model(device):
    model, x, _ = small_problem()
    ewc = EWC(model.float(), 1.0)
    ewc.consolidate(x.float())
    model[0].bias.data += 1
    expected = ewc.penalty().item()
    model.to(device)
    assert ewc.penalty().item() == approx(expected)


@as_default
def test_audit_and_convert_lambda(device, default):
    def on_the_device(model, loader):
        return fisher_diagonal(model.to(device), loader, Empirical())

    model, x, y = small_problem()
    loader = DataLoader(TensorDataset(x.float().to(device), y.to(device)), 8)
    model = model.float().to(device)
    with default_device(device, default):
        assert audit(on_the_device).nearest == "EMPIRICAL"
        assert audit(Sample()).nearest == "SAMPLE"
        assert convert_lambda(5.0, model, loader, like(), Empirical(), classes=[0, 1, 2]).lam == approx(5, rel=1e-3)


@as_default
@pytest.mark.parametrize("name", PRESETS)
def test_a_few_steps_of_each_preset(device, name, default, monkeypatch):
    preset = replace(PRESETS[name], steps=2, batch=4, n=3, b=4)
    if name == "cifar10":
        preset = replace(preset, batch=2)
    if name != "digits":
        images = random_images(20)
        if name == "mnist":
            images = replace(
                images, **{k: (images.train[0].flatten(1)[:, :784], images.train[1]) for k in ("train", "test")}
            )
        monkeypatch.setattr(data_module, "read_images", lambda *args: images)
    options = {"seeds": 1, "lambdas": 10, "normalize": default, "progress": False}
    options["estimators"] = ["exact"] if name == "cifar10" else [*preset.estimators, "uniform", "shuffled"]
    options["estimators"] += [like()] if name == "cifar10-small" else []
    expected = sweep(preset, device="cpu", **options)
    with default_device(device, default):
        found = sweep(preset, device=device, **options)
    assert found.device.str.startswith(device).all()
    assert (found.status == "ok").all()
    # Adam's first steps follow the gradients' signs, which rounding can flip. Later tasks drift further apart.
    assert found.trace_1[1:].tolist() == approx(expected.trace_1[1:].tolist(), rel=0.1)
    if device == "standin":
        assert found[by_task("trace", 5)][1:].to_numpy() == approx(
            expected[by_task("trace", 5)][1:].to_numpy(), rel=0.05
        )


@pytest.mark.parametrize("preset", [TINY, CNN], ids=["mlp", "cnn"])
def test_no_step_waits_for_the_host(device, preset):
    if device not in ("cuda", "standin"):
        pytest.skip(f"torch cannot tell when the host waits for {device}")
    data = data_for(preset).to(device)
    model, task, reads = model_for(preset, data, 0), split_tasks(data, 0)[0], set()
    stack = stack_of(model).repeated(4)

    def tick(steps):
        if device == "cuda":  # from the end of the first step on, a synchronisation raises
            torch.cuda.set_sync_debug_mode("error")
        reads.add(int(standin.counts()[1]) if device == "standin" else 0)

    try:
        train_stack(model, stack, task, batches(task, preset, 0), 0.01, tick)
    finally:
        if device == "cuda":
            torch.cuda.set_sync_debug_mode("default")
    assert len(reads) == 1
    assert stack.step.item() == preset.steps


RESNET = replace(CNN, name="resnet", model=Network("resnet18", (4,)), steps=2)
each_network = pytest.mark.parametrize("preset", [TINY, CNN, RESNET], ids=["mlp", "cnn", "resnet"])


def images_or_digits(preset, monkeypatch):
    if preset is not TINY:
        images = random_images(20)
        monkeypatch.setattr(data_module, "read_images", lambda *args: images)
    return data_module.load_data(preset)


@each_network
def test_one_runs_nan_does_not_reach_its_neighbours(device, preset, monkeypatch):
    """A stack's convolution is one grouped convolution, whose kernels may compute across the groups."""
    data = images_or_digits(preset, monkeypatch).to(device)
    model, task = model_for(preset, data, 0), split_tasks(data, 0)[0]
    stack = stack_of(model).repeated(3)
    for weights in stack.theta.values():
        weights[1] = torch.nan
    train_stack(model, stack, task, batches(task, preset, 0), preset.lr, lambda steps: None)
    for values in (stack.theta | stack.buffers).values():
        assert values.cpu()[[0, 2]].isfinite().all()
    right = right_answers(model, stack, task, lambda steps: None)
    assert right.isnan().any(1).tolist() == [False, True, False]


@each_network
def test_a_seed_repeats_on_one_device(device, preset, monkeypatch):
    images_or_digits(preset, monkeypatch)
    options = {"seeds": 1, "estimators": "sample", "lambdas": 10, "device": device, "out": None, "progress": False}
    first, second = (sweep(preset, **options)[["accuracy", *by_task("trace", 5)]] for _ in range(2))
    assert first.equals(second)


def test_a_seed_decides_the_devices_draws_and_leaves_no_trace(device):
    def draw():
        return nn.functional.dropout(torch.ones(200, device=device)).tolist()

    torch.manual_seed(1)
    undisturbed = [draw(), draw()]
    torch.manual_seed(1)
    inside, outside = [], []
    for _ in range(2):
        with seeded(7):
            inside.append(draw())
        outside.append(draw())
    assert inside[0] == inside[1]
    assert outside == undisturbed


def test_a_seed_decides_the_draws_of_a_card_that_has_not_started(device):
    only_on("cuda", device)
    draw = "with seeded(7): print(torch.rand(3, device='cuda').tolist())\n"
    first, second = run(
        sys.executable, "-c", f"import torch\nfrom {seeded.__module__} import seeded\n{draw * 2}"
    ).splitlines()
    assert first == second


@pytest.mark.parametrize("name", ["mnist", "cifar10", "cifar10-small"])
def test_the_widest_stack_fits_the_memory_that_it_was_planned_for(device, name, monkeypatch):
    only_on("cuda", device)
    preset, images = replace(PRESETS[name], steps=2), random_images(1300)
    if name == "mnist":
        flat = images.train[0].flatten(1)[:, :784], images.train[1]
        images = replace(images, train=flat, test=flat)
    data = images.to(device)
    room = min(schedule.free_memory(data.device), 4 * 2**30)  # as on a small card
    monkeypatch.setattr(schedule, "free_memory", lambda device: room)
    width = schedule.capacity(preset, data)[1]
    runs = [Run(Exact(), lam=1.0 + number, seed=0) for number in range(width)]
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    later_tasks(preset, data, first_task(preset, data, 0), runs)
    assert torch.cuda.max_memory_allocated() - before <= room


def test_a_seed_of_digits_takes_few_launches(device, monkeypatch):
    only_on("standin", device)
    monkeypatch.setattr(schedule, "STACK_SECONDS", 1e9)  # a busy machine would split the stack
    before = standin.counts()
    assert len(sweep("digits", seeds=1, device=device, progress=False)) == 71
    operators, reads = (standin.counts() - before).tolist()
    print(f"{operators} operators, {reads} reads")
    assert 1000 < operators <= 60_000
    assert 0 < reads <= 500


@pytest.mark.parametrize("room", [600_000, 1_500_000], ids=["while timing", "in the Fisher"])
def test_running_out_of_memory_narrows_the_stack(device, room):
    only_on("standin", device)
    options = {"seeds": 1, "lambdas": range(1, 21), "progress": False}
    options["estimators"] = "batched(b=32)" if room > 10**6 else "exact"
    expected = sweep(TINY, device=device, **options)
    standin.configure(largest_tensor=room)
    found = sweep(TINY, device=device, **options)
    assert expected.seconds.nunique() == 1 < found.seconds.nunique()  # one value for each stack
    assert found.accuracy.tolist() == expected.accuracy.tolist()


def test_no_room_for_one_run_is_explained(device):
    only_on("standin", device)
    standin.configure(largest_tensor=400_000)
    with pytest.raises(MemoryError, match='device="cpu"'):
        sweep(TINY, seeds=1, estimators="batched(b=2)", lambdas=1, device=device, progress=False)
