import copy
import re
from functools import partial

import pytest
import torch
from pytest import approx
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.utils._python_dispatch import TorchDispatchMode

from ewc_nb import EWC, Batched, Empirical, Exact, Sample
from ewc_nb.engine.estimators import trace
from helpers import Net, small_problem, zero_model

U = torch.tensor([[1.0, 2.0], [3.0, 0.0]])


def constant(*values):
    """An estimator that gives each task the next of these values."""
    values = iter(values)

    def fisher(model, loader):
        value = next(values)
        return [torch.full_like(p, value) for p in model.parameters() if p.requires_grad]

    return fisher


@torch.no_grad()
def shift(model, by):
    for p in model.parameters():
        p += by


class Idle(torch.optim.Optimizer):
    def step(self):
        pass


def attached_step(ewc):
    """It leaves in .grad what `attach` adds, and changes no weight."""
    optimizer = Idle(ewc.model.parameters(), {})
    ewc.attach(optimizer)
    optimizer.step()


def anchored():
    ewc = EWC(zero_model(2, [0.0, 0.0]), 1.0)
    assert ewc.penalty() == 0
    ewc.consolidate(U)
    return ewc


def test_the_anchor_is_a_copy():
    ewc = anchored()
    ewc.model.bias.data[0] += 1
    ewc.penalty().backward()
    assert ewc.penalty().item() == approx(0.125)
    assert ewc.model.bias.grad.tolist() == approx([0.25, 0])


def test_a_head_may_grow_but_not_shrink():
    ewc = anchored()
    ewc.model.weight, ewc.model.bias = zero_model(2, [0.0] * 3).parameters()
    shift(ewc.model, 0.1)
    ewc.penalty().backward()
    assert ewc.penalty().item() == approx(0.02)
    assert not ewc.model.weight.grad[2].any()
    ewc.consolidate(U)
    assert ewc.anchors[0].fisher["bias"].tolist() == approx([0.25 + 2 / 9, 0.25 + 2 / 9, 2 / 9])
    ewc.model.weight, ewc.model.bias = zero_model(2, [0.0] * 2).parameters()
    with pytest.raises(ValueError, match="weight has shrunk"):
        ewc.penalty()


@pytest.mark.parametrize(("options", "expected"), [({"combine": "separate"}, 6), ({}, 2), ({"gamma": 0.5}, 1.75)])
def test_several_tasks(options, expected):
    model = Net(None, theta=nn.Parameter(torch.zeros(1)))
    ewc = EWC(model, 1.0, estimator=constant(1.0, 3.0), **options)
    for step in (2, 1):
        ewc.consolidate(U)
        shift(model, step)
    assert ewc.penalty().item() == approx(expected)


@pytest.mark.parametrize("combine", ["online", "separate"])
def test_a_layer_that_is_unfrozen_later_is_held_only_for_the_tasks_in_which_it_was_trainable(combine):
    model = Net(None, a=nn.Parameter(torch.zeros(1)), b=nn.Parameter(torch.zeros(1), requires_grad=False))
    ewc = EWC(model, 1.0, estimator=constant(1.0, 3.0, 5.0), combine=combine)

    def pull_after_unfreezing():
        model.b.requires_grad_()
        model.b.data += 1
        (pull,) = torch.autograd.grad(ewc.penalty(), model.b, materialize_grads=True)
        model.b.data -= 1
        return pull.item()

    ewc.consolidate(U)
    assert pull_after_unfreezing() == 0
    ewc.consolidate(U)
    assert pull_after_unfreezing() == 3
    model.b.requires_grad_(False)
    ewc.consolidate(U)
    assert pull_after_unfreezing() == 3


def test_a_tied_weight_counts_once():
    layer = nn.Linear(1, 1, bias=False)
    ewc = EWC(nn.Sequential(layer, layer), 2.0, estimator=constant(1.0))
    ewc.consolidate(U)
    shift(layer, 1)
    assert ewc.penalty().item() == approx(1)


def train(ewc, x, y):
    optimizer = torch.optim.Adam(ewc.model.parameters(), 0.05)
    for _ in range(10):
        optimizer.zero_grad()
        (nn.functional.cross_entropy(ewc.model(x), y) + ewc.penalty()).backward()
        optimizer.step()
    ewc.consolidate((x, y))
    return nn.utils.parameters_to_vector(ewc.model.parameters()).tolist()


def test_only_the_product_of_lambda_and_the_fisher_matters():
    model, x, y = small_problem()

    def weights(lam, size):
        ewc = EWC(copy.deepcopy(model), lam, estimator=constant(size, size))
        ewc.consolidate((x, y))
        return train(ewc, x, y)

    assert weights(1.0, 1.0) == approx(weights(1e-6, 1e6), rel=1e-9)
    assert weights(1.0, 1.0) != approx(weights(1.0, 10.0), rel=1e-3)


def test_normalize_scales_each_task_to_one():
    model, x, _ = small_problem()
    ewc = EWC(model, 1.0, normalize=True)
    ewc.consolidate(x)
    ewc.consolidate(5 * x)
    assert trace(ewc.anchors[0].fisher) == approx(2)
    assert ewc.traces[0] != approx(ewc.traces[1])


def test_a_seed_gives_each_task_other_draws():
    model, x, _ = small_problem()
    first, second = (EWC(model, 1.0, estimator=Sample(), seed=4) for _ in range(2))
    for ewc in (first, first, second, second):
        ewc.consolidate(x)
    assert first.traces == second.traces
    assert first.traces[0] != first.traces[1]


@pytest.mark.parametrize("options", [{"gamma": 0.9, "normalize": True}, {"combine": "separate"}])
@pytest.mark.parametrize("estimator", [Sample(10), Batched(5, "sum")], ids=str)
def test_a_saved_state_resumes(tmp_path, options, estimator):
    model, x, y = small_problem()
    ewc = EWC(model, 30.0, estimator=estimator, seed=1, **options)
    train(ewc, x, y)
    train(ewc, -x, y)
    torch.save(ewc.state_dict(), tmp_path / "ewc.pt")
    resumed = EWC(copy.deepcopy(model), 0.0)
    resumed.load_state_dict(torch.load(tmp_path / "ewc.pt", weights_only=True))
    for task in (x.flip(1), 2 * x):
        assert train(resumed, task, y) == train(ewc, task, y)
    assert resumed.describe() == ewc.describe()


def test_state_format_1_opens():
    """Written out in full, so that a change to the format cannot pass unnoticed."""
    part = {"fisher": {"bias": torch.tensor([1.0, 3.0])}, "theta": {"bias": torch.tensor([1.0, 1.0])}}
    state = {"format": 1, "lam": 2.0, "combine": "online", "gamma": 0.5, "normalize": False, "seed": 7}
    state |= {"estimator": {"family": "EXACT", "n": 5}, "anchors": [part], "traces": [4.0], "counts": [5]}
    ewc = EWC(zero_model(2, [0.0, 0.0]), 0.0)
    ewc.load_state_dict(state)
    assert (ewc.penalty().item(), ewc.estimator, ewc.gamma, ewc.seed) == (4, Exact(5), 0.5, 7)


@pytest.mark.parametrize("prefix", ["", "module.", "_orig_mod.", "_orig_mod.module."])
def test_state_format_1_opens_with_separate_anchors_and_a_wrappers_names(prefix):
    """The model has a submodule called "module", which is no wrapper."""

    def anchor(fisher, theta):
        names = [f"{prefix}bias", f"{prefix}module.bias"]
        return {
            "fisher": dict(zip(names, torch.tensor(fisher)[:, None], strict=True)),
            "theta": dict(zip(names, torch.tensor(theta)[:, None], strict=True)),
        }

    estimator = {"family": "BATCHED", "b": 4, "reduction": "sum", "shuffle": True}
    state = {"format": 1, "lam": 2.0, "combine": "separate", "gamma": 1.0, "normalize": False, "seed": None}
    state |= {"estimator": estimator, "traces": [3.0, 7.0], "counts": [9, 8]}
    state["anchors"] = [anchor([1.0, 2.0], [1.0, 3.0]), anchor([3.0, 4.0], [2.0, 1.0])]
    state["recipes"] = [{"estimator": estimator, "normalize": False, "gamma": 1.0}] * 2
    ewc = EWC(Net(None, bias=nn.Parameter(torch.zeros(1)), module=zero_model(1, [1.0])), 0.0)
    ewc.load_state_dict(state)
    assert ewc.penalty().item() == approx(1 * 1 + 2 * 4 + 3 * 4 + 4 * 0)
    assert "all 8 to 9 examples as BATCHED" in ewc.describe()
    assert [a["theta"]["module.bias"].item() for a in ewc.state_dict()["anchors"]] == [3, 1]


def test_a_state_that_does_not_fit_changes_nothing():
    state = anchored().state_dict()
    ewc = EWC(nn.Sequential(nn.Linear(2, 2)), 5.0)
    lacking = {key: value for key, value in state.items() if key != "anchors"}
    cases = [
        (state, "not in the model"),
        (state | {"format": 2}, "Upgrade"),
        (lacking, "lacks"),
        ({}, "not the state"),
    ]
    for bad, message in cases:
        with pytest.raises(ValueError, match=message):
            ewc.load_state_dict(bad)
    assert (ewc.lam, ewc.anchors) == (5, ())


@pytest.mark.parametrize(
    "options",
    [{"lam": -1}, {"lam": float("nan")}, {"lam": float("inf")}, {"gamma": 2}, {"combine": "sum"}],
)
def test_bad_settings_are_named(options):
    with pytest.raises(ValueError, match=next(iter(options)).replace("lam", "λ")):
        EWC(nn.Linear(2, 2), **{"lam": 1} | options)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (
            {},
            ["EXACT", "all 24 examples", "eval mode", "not normalised", "λ = 1000", "online", "γ = 1", "λ/2"],
        ),
        ({"estimator": Empirical(10), "normalize": True}, ["10 examples drawn", "true labels", "sum to 1"]),
        (
            {"estimator": Batched(8, "sum"), "combine": "separate"},
            ["squared sum", "batches of 8", "separate"],
        ),
        ({"estimator": constant(1.0)}, ["our own function fisher"]),
    ],
)
def test_the_methods_sentence(options, words):
    model, *data = small_problem()
    ewc = EWC(model, 1e3, **options)
    ewc.consolidate(data)
    assert [word for word in words if word not in ewc.describe()] == []
    assert ewc.describe().count(".") == 1


@pytest.mark.parametrize("options", [{}, {"combine": "separate"}])
def test_attach_adds_the_penaltys_gradient(options):
    model, x, _ = small_problem()
    ewc = EWC(model, 7.0, **options)
    attached_step(ewc)
    assert all(p.grad is None for p in model.parameters())
    for task in (x, -x):
        ewc.consolidate(task)
        shift(model, 0.1)
    model[2].bias = nn.Parameter(torch.randn(5).double())  # a head that grew
    model[0].bias.requires_grad_(False)
    model[0].weight.grad = torch.ones_like(model[0].weight)
    trained = [p for p in model.parameters() if p.requires_grad]
    first, *rest = torch.autograd.grad(ewc.penalty(), trained)
    attached_step(ewc)
    torch.testing.assert_close([p.grad for p in trained], [first + 1, *rest])
    assert model[0].bias.grad is None


def test_attach_in_half_precision():
    ewc = EWC(zero_model(2, [0.0, 0.0]).half(), 2.0**20, estimator=constant(2.0**-20))
    ewc.consolidate(U)
    shift(ewc.model, 0.5)
    attached_step(ewc)
    assert ewc.model.bias.grad.tolist() == [0.5, 0.5]


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize(
    "wrap", [nn.DataParallel, torch.compile, lambda m: torch.compile(nn.DataParallel(m)), torch.jit.script]
)
def test_a_state_goes_between_a_wrapper_and_the_bare_model(wrap):
    model, x, _ = small_problem()
    bare, wrapped = EWC(model, 3.0), EWC(wrap(model), 3.0)
    for ewc in (bare, wrapped):
        ewc.consolidate(x)
    shift(model, 0.1)
    expected, states = bare.penalty().item(), [wrapped.state_dict(), bare.state_dict()]
    for ewc, state in zip((bare, wrapped), states, strict=True):
        ewc.load_state_dict(state)
        assert ewc.penalty().item() == approx(expected)
        ewc.consolidate(x)
    assert len(bare.anchors[0].fisher) == len(wrapped.anchors[0].fisher) == 4


@pytest.mark.parametrize("combine", ["online", "separate"])
@pytest.mark.parametrize("wrap", [nn.DataParallel, checkpoint_wrapper, partial(torch.compile, backend="eager")])
def test_a_submodule_may_be_wrapped_and_unwrapped_between_tasks(wrap, combine):
    model, x, _ = small_problem()
    plain = EWC(copy.deepcopy(model), 3.0, combine=combine)
    ewc = EWC(model, 3.0, combine=combine)
    layer = model[2]
    for model[2] in (wrap(layer), layer, wrap(layer)):
        for each in (plain, ewc):
            each.consolidate(x)
            shift(each.model, 0.1)
        assert ewc.penalty().item() == approx(plain.penalty().item())
    model[2] = layer
    assert ewc.penalty().item() == approx(plain.penalty().item())


@pytest.mark.parametrize("seed", range(10))
def test_separate_anchors_give_the_sum_of_their_penalties(seed):
    """With Fishers of any scale and with zeros, while one parameter grows and the other is frozen now and then."""
    torch.manual_seed(seed)
    model = Net(None, a=nn.Parameter(torch.randn(2, 3).double()), b=nn.Parameter(torch.randn(4).double()))
    tasks = []

    def random_fisher(model, loader):
        trained = {name: p.detach() for name, p in model.named_parameters() if p.requires_grad}
        fisher = {name: (10 * torch.randn_like(p)).exp() * (torch.rand_like(p) < 0.6) for name, p in trained.items()}
        tasks.extend((name, fisher[name], p) for name, p in trained.items())
        return fisher

    ewc = EWC(model, 3.0, estimator=random_fisher, combine="separate")
    for _ in range(6):
        model.b.requires_grad_(bool(torch.rand(()) < 0.7))
        ewc.consolidate(U)
        model.a = nn.Parameter(torch.randn(len(model.a) + int(torch.randint(2, ())), 3).double())
        shift(model, 0.3)
    model.b.requires_grad_()
    expected = sum(1.5 * (f * (getattr(model, name)[: len(f)] - old) ** 2).sum() for name, f, old in tasks)
    resumed = EWC(model, 0.0, estimator=random_fisher)
    resumed.load_state_dict(ewc.state_dict())
    for found in (ewc.penalty(), resumed.penalty()):
        assert found.item() == approx(expected.item(), rel=1e-12)
    attached_step(ewc)
    gradients = torch.autograd.grad(expected, [model.a, model.b])
    torch.testing.assert_close((model.a.grad, model.b.grad), gradients, rtol=1e-9, atol=0)


def test_a_step_runs_the_same_operators_after_any_number_of_separate_tasks():
    class Operators(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            counts[-1] += 1
            return func(*args, **(kwargs or {}))

    model, x, _ = small_problem()
    ewc = EWC(model, 1.0, combine="separate")
    counts = []
    for _ in range(4):
        ewc.consolidate(x)
        model.zero_grad()
        counts.append(0)
        with Operators():
            ewc.penalty().backward()
            attached_step(ewc)
    assert counts[0] == counts[-1] > 0


@pytest.mark.parametrize("combine", ["online", "separate"])
def test_a_model_may_be_split_over_cards(combine):
    model, x, _ = small_problem()
    ewc = EWC(model, 1.0, combine=combine)
    ewc.consolidate(x)
    ewc.consolidate(-x)
    with FakeTensorMode(allow_non_fake_inputs=True):
        model[0] = nn.Linear(4, 6, device="cuda:0")
        model[2] = nn.Linear(6, 3, device="cuda:1")
        with torch.no_grad():  # autograd would look for the cards
            assert ewc.penalty().device == torch.device("cuda:0")
        attached_step(ewc)
        assert [p.grad.device.index for p in model.parameters()] == [0, 0, 1, 1]


@pytest.mark.parametrize("combine", ["online", "separate"])
def test_anchors_that_were_made_in_inference_mode_can_be_trained_with(combine):
    model, x, _ = small_problem()
    ewc = EWC(model, 1.0, combine=combine, normalize=True)
    resumed = EWC(model, 0.0)
    with torch.inference_mode():
        ewc.consolidate(x)
        ewc.consolidate(-x)
        resumed.load_state_dict(ewc.state_dict())
    shift(model, 0.1)
    for each in (ewc, resumed):
        gradients = torch.autograd.grad(each.penalty(), list(model.parameters()))
        assert sum(g.sum().item() for g in gradients) == approx(0.1 * 2)


def test_a_spare_head_may_be_deleted_and_a_used_one_may_not():
    model = Net(lambda m, x: m.head(x), head=zero_model(2, [0.0, 0.0]), spare=nn.Linear(2, 2))
    (ewc := EWC(model, 1.0)).consolidate(U)
    del model.spare
    ewc.load_state_dict(ewc.state_dict())
    model.head.bias.data[0] += 1
    assert ewc.penalty().item() == approx(0.125)
    ewc.consolidate(U)
    model.head.bias = None
    with pytest.raises(ValueError, match=r"head\.bias is not in the model"):
        ewc.penalty()


def test_the_sentence_credits_each_task_to_what_computed_it():
    def mas(model, loader):
        return [p.abs() for p in model.parameters()]

    model, *data = small_problem()
    ewc = EWC(model, 1.0, estimator=mas)
    ewc.consolidate(data)
    other = EWC(model, 1.0, estimator=constant(1.0))
    other.load_state_dict(ewc.state_dict())
    assert other.describe() == ewc.describe()
    assert "function mas" in ewc.describe()
    assert "Fisher" not in ewc.describe()
    ewc.estimator, ewc.normalize = Exact(), True
    for ewc.gamma in (0.5, 1):
        ewc.consolidate(data)
    ewc.estimator = Sample()
    _, first, later = ewc.describe().split("; ")
    assert re.match("for task 1 the .* mas.* not normalised", first)
    assert re.match("for tasks 2 to 3 the .* EXACT .* sum to 1", later)
    assert "γ = 0.5, 1 in turn" in ewc.describe()
