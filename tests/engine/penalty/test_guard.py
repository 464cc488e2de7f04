"""The penalty acts exactly once in a step, or there is an error. A correct program never gets one."""

import copy
import gc
import io
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext, suppress
from functools import cache, partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from ewc_nb import EWC
from ewc_nb.core import loops
from helpers import Net

LAM = 5.0
LR = 0.1
STEPS = 6
SGD = partial(torch.optim.SGD, lr=LR)

missing = partial(pytest.raises, RuntimeError, match="penalty was missing")
twice = partial(pytest.raises, RuntimeError, match="count twice")


@cache
def toy():
    """A model that has learned the first of two tasks, and those tasks."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 2))
    x = torch.randn(16, 3)
    first, second = (x, (x[:, 0] > 0).long()), (x, (x[:, 1] > 0).long())
    optimizer = SGD(model.parameters())
    for _ in range(STEPS):
        optimizer.zero_grad()
        F.cross_entropy(model(x), first[1]).backward()
        optimizer.step()
    return model, first, second


def weights(model):
    return nn.utils.parameters_to_vector(model.parameters()).detach()


@cache
def right_answer(lam):
    """The weights after the second task, by the formula."""
    start, (x, _), second = toy()
    fisher = loops.exact(start, x)
    model = copy.deepcopy(start)
    for _ in range(STEPS):
        gradients = torch.autograd.grad(F.cross_entropy(model(second[0]), second[1]), model.parameters())
        for (name, theta), g in zip(model.named_parameters(), gradients, strict=True):
            theta.data -= LR * (g + lam * fisher[name] * (theta.data - start.get_parameter(name).data))
    return weights(model)


class Learner:
    """It has consolidated the first task, and trains on the second."""

    def __init__(self, make_optimizer=SGD, attach=False, lam=LAM, **options):
        self.model = copy.deepcopy(toy()[0])
        self.optimizer = make_optimizer(self.model.parameters())
        self.ewc = EWC(self.model, lam, **options)
        if attach:
            self.ewc.attach(self.optimizer)
        self.ewc.consolidate(toy()[1])

    def loss(self, rows=slice(None)):
        x, y = toy()[2]
        return F.cross_entropy(self.model(x[rows]), y[rows])

    def penalised(self, rows=slice(None)):
        return self.loss(rows) + self.ewc.penalty()

    def train(self, loss, steps=STEPS):
        for _ in range(steps):
            self.model.zero_grad()
            loss().backward()
            self.optimizer.step()

    def consolidate(self, **options):
        self.ewc.consolidate(toy()[2], **options)

    def assert_right(self, lam=LAM):
        self.consolidate()
        assert (weights(self.model) - right_answer(lam)).norm() < 1e-3 * (right_answer(LAM) - right_answer(0)).norm()


def from_state_dicts(learner):
    file = io.BytesIO()
    torch.save({part: getattr(learner, part).state_dict() for part in ("model", "optimizer", "ewc")}, file)
    file.seek(0)
    resumed = Learner(lam=0.0)
    for part, state in torch.load(file, weights_only=True).items():
        getattr(resumed, part).load_state_dict(state)
    return resumed


def from_a_pickle(learner):
    return pickle.loads(pickle.dumps(learner))


each_resume = pytest.mark.parametrize("resume", [from_state_dicts, from_a_pickle, copy.deepcopy])
each_way = pytest.mark.parametrize("attach", [False, True], ids=["penalty", "attach"])


def loss_of(learner, attach):
    return learner.loss if attach else learner.penalised


# Wrong programs


@pytest.mark.parametrize("combine", ["online", "separate"])
@pytest.mark.parametrize("attached_steps", [0, 3])
def test_a_fresh_optimizer_that_is_not_attached(attached_steps, combine):
    learner = Learner(attach=True, combine=combine)
    learner.train(learner.loss, attached_steps)
    learner.optimizer = SGD(learner.model.parameters())
    learner.train(learner.loss, 3)
    for _ in range(2):
        with missing():
            learner.consolidate()
    assert len(learner.ewc.traces) == 1
    learner.consolidate(check_steps=False)
    learner.consolidate()


@each_resume
def test_a_resume_without_a_second_attach(resume):
    learner = Learner(attach=True)
    learner.train(learner.loss, 3)
    learner = resume(learner)
    learner.train(learner.loss, 3)
    with missing():
        resume(learner).consolidate()  # and a further checkpoint does not hide it


def test_the_penalty_is_only_logged():
    learner = Learner()
    learner.train(lambda: learner.loss() + learner.ewc.penalty().item())
    with missing():
        learner.consolidate()


def test_one_step_without_the_penalty_is_counted():
    learner = Learner()
    for loss in (learner.penalised, learner.loss, learner.penalised):
        learner.train(loss, 1)
    with missing(match=r"missing from 1 of .* on 0\.weight"):
        learner.consolidate()


def test_one_of_two_optimizers_is_not_attached():
    learner = Learner(lambda parameters: SGD(list(parameters)[:2]), attach=True)
    head_optimizer = SGD(learner.model[2].parameters())
    for _ in range(2):
        learner.train(learner.loss, 1)
        head_optimizer.step()
    with missing(match=r"on 2\.weight"):
        learner.consolidate()


def test_a_head_that_has_grown_gets_an_optimizer_that_is_not_attached():
    model = nn.Linear(3, 2)
    ewc = EWC(model, LAM)
    x, y = toy()[1]
    ewc.consolidate(x)
    model.weight, model.bias = nn.Linear(3, 4).parameters()
    optimizer = SGD(model.parameters())
    for _ in range(2):
        F.cross_entropy(model(x), y).backward()
        optimizer.step()
    with missing():
        ewc.consolidate(x)


@pytest.mark.parametrize("how", ["in the loss", "in its own backward pass", "in a closure"])
def test_attach_and_also_the_penalty(how):
    learner = Learner(attach=True)
    with twice():
        for _ in range(2):
            learner.optimizer.zero_grad()
            if how == "in a closure":
                learner.optimizer.step(lambda: learner.penalised().backward())
                continue
            if how == "in its own backward pass":
                learner.ewc.penalty().backward()
            (learner.penalised() if how == "in the loss" else learner.loss()).backward()
            learner.optimizer.step()
    learner.model.load_state_dict(toy()[0].state_dict())
    learner.train(learner.loss)  # the mended loop
    learner.assert_right()


def test_add_to_gradients_is_gone():
    with pytest.raises(AttributeError):
        Learner().ewc.add_to_gradients()


@pytest.mark.parametrize("has_a_task", [False, True])
def test_a_second_object_is_refused_and_the_first_goes_on(has_a_task):
    learner = Learner(attach=True)
    second = EWC(learner.model, 2 * LAM)
    if has_a_task:
        second.consolidate(toy()[1])
    with pytest.raises(ValueError, match="another EWC object"):
        second.attach(learner.optimizer)
    learner.ewc.attach(learner.optimizer)
    learner.train(learner.loss)
    learner.assert_right()


def test_a_resumed_object_takes_the_place_of_the_first():
    learner = Learner(attach=True)
    first = learner.ewc
    learner.ewc = EWC(learner.model, 0.0)
    learner.ewc.load_state_dict(first.state_dict())
    learner.ewc.attach(learner.optimizer)
    learner.train(learner.loss)
    learner.assert_right()
    with missing():
        first.consolidate(toy()[2])


# Correct programs


@pytest.mark.parametrize("retry", [False, True])
def test_a_step_that_raises_and_is_caught(retry):
    learner = Learner(attach=True)
    learner.train(learner.loss, 3)
    handle = learner.optimizer.register_step_pre_hook(lambda *_: 1 / 0)
    with suppress(ZeroDivisionError):
        learner.train(learner.loss, 1)
    handle.remove()
    if retry:
        learner.optimizer.step()
    learner.train(learner.loss, 2 if retry else 3)
    learner.assert_right()


class Wrapper:
    def __init__(self, parameters):
        self.base = SGD(parameters)

    def step(self):
        self.base.step()


class WrapperWithoutInit(Wrapper, torch.optim.Optimizer):
    """As timm's Lookahead is built."""


class WrapperWithInit(torch.optim.Optimizer):
    def __init__(self, parameters):
        self.base = SGD(parameters)
        super().__init__(self.base.param_groups, {})

    def step(self):
        self.base.step()


class ChangesTheGradients(torch.optim.SGD):
    def __init__(self, parameters):
        super().__init__(parameters, 2 * LR)

    def step(self):
        for theta in self.param_groups[0]["params"]:
            theta.grad /= 2
        super().step()


@each_way
@pytest.mark.parametrize("kind", [Wrapper, WrapperWithoutInit, WrapperWithInit, ChangesTheGradients])
def test_a_step_inside_a_step(kind, attach):
    learner = Learner(kind, attach)
    learner.train(loss_of(learner, attach))
    learner.assert_right()


@each_way
@each_resume
@pytest.mark.parametrize("done", [0, 3, STEPS])
def test_a_resume_from_any_checkpoint(resume, done, attach):
    learner = Learner(attach=attach)
    learner.train(loss_of(learner, attach), done)
    learner = resume(learner)
    if attach and done < STEPS:
        learner.ewc.attach(learner.optimizer)
    learner.train(loss_of(learner, attach), STEPS - done)
    learner.assert_right()


@each_way
@pytest.mark.parametrize("fused", [False, True])
def test_accumulation_under_a_scaler_that_skips_steps(fused, attach):
    learner = Learner(partial(SGD, fused=fused), attach)
    scaler = torch.amp.GradScaler("cpu")
    for overflows in (True, False, False, True, False, False, False, False, True):
        learner.optimizer.zero_grad(set_to_none=False)
        for rows in (slice(8), slice(8, 16)):
            loss = loss_of(learner, attach)(rows) / 2
            scaler.scale(loss * torch.inf if overflows else loss).backward()
        scaler.step(learner.optimizer)
        scaler.update()
    learner.assert_right()


@each_way
@pytest.mark.parametrize("overlap", [False, True])
def test_two_optimizers_after_one_backward_pass(overlap, attach):
    learner = Learner()
    if overlap:
        optimizers = [SGD(learner.model.parameters(), lr=LR / 2) for _ in range(2)]
    else:
        optimizers = [SGD(learner.model[layer].parameters()) for layer in (0, 2)]
    if attach:
        for optimizer in optimizers:
            learner.ewc.attach(optimizer)
    for _ in range(STEPS):
        learner.model.zero_grad()
        loss_of(learner, attach)().backward()
        for optimizer in optimizers:
            optimizer.step()
    learner.assert_right()


@pytest.mark.parametrize("log", ["value", "autograd.grad", "backward", "backward, then zeros"])
def test_the_penalty_or_its_gradient_is_logged_beside_attach(log):
    learner = Learner(attach=True)
    for _ in range(STEPS):
        if log.startswith("backward"):
            learner.ewc.penalty().backward()
        learner.optimizer.zero_grad(set_to_none=log != "backward, then zeros")
        learner.loss().backward()
        if log == "value":
            learner.ewc.penalty().item()
        if log == "autograd.grad":
            torch.autograd.grad(learner.ewc.penalty(), learner.model.parameters())
        learner.optimizer.step()
    learner.assert_right()


@pytest.mark.parametrize("with_optimizer", [False, True])
@pytest.mark.parametrize("with_func", [False, True])
def test_gradients_that_are_taken_by_hand(with_func, with_optimizer):
    learner = Learner()
    objective = Net(lambda *_: learner.penalised(), model=learner.model)
    theta = dict(objective.named_parameters())
    for _ in range(STEPS):
        if with_func:
            gradients = torch.func.grad(partial(torch.func.functional_call, objective, args=0))(theta).values()
        else:
            gradients = torch.autograd.grad(learner.penalised(), theta.values())
        for parameter, g in zip(theta.values(), gradients, strict=True):
            if with_optimizer:
                parameter.grad = g.detach()
            else:
                parameter.data -= LR * g.detach()
        learner.optimizer.step()
    learner.assert_right()


def test_the_way_may_change_with_the_optimizer():
    learner = Learner(attach=True)
    attached = learner.optimizer
    learner.train(learner.loss, 2)
    learner.optimizer = SGD(learner.model.parameters())
    learner.train(learner.penalised, 2)
    learner.optimizer = attached
    learner.train(learner.loss, 2)
    learner.assert_right()


def test_two_objects_add_up_if_one_is_in_the_loss():
    learner = Learner(attach=True, lam=LAM / 2)
    other = EWC(learner.model, LAM / 2)
    other.consolidate(toy()[1])
    learner.train(lambda: learner.loss() + other.penalty())
    learner.assert_right()
    other.consolidate(toy()[2])


@each_way
def test_lambda_zero_needs_no_penalty_and_minds_no_second(attach):
    learner = Learner(attach=attach, lam=0.0)
    learner.train(learner.penalised if attach else learner.loss)
    learner.assert_right(lam=0)


def test_a_baseline_without_the_penalty_that_is_undone():
    learner = Learner()
    learner.train(learner.loss)
    learner.model.load_state_dict(toy()[0].state_dict())
    learner.train(learner.penalised)
    learner.assert_right()


def test_weights_that_change_without_a_step_and_steps_without_a_gradient():
    learner = Learner()
    learner.train(learner.penalised)
    for set_to_none in (False, True):
        learner.optimizer.zero_grad(set_to_none)
        learner.optimizer.step()
    learner.assert_right()
    learner.model.load_state_dict(toy()[0].state_dict())
    learner.consolidate()
    learner.consolidate()
    assert len(learner.ewc.traces) == 4


def test_outputs_that_no_earlier_task_used_may_train_without_the_penalty():
    model = nn.Linear(3, 4)
    ewc = EWC(model, LAM)
    x, y = toy()[1]
    ewc.consolidate(x, classes=[0, 1])
    optimizer = SGD(model.parameters())
    for _ in range(3):
        optimizer.zero_grad()
        F.cross_entropy(model(x)[:, 2:], y).backward()
        optimizer.step()
    assert ewc.penalty() == 0
    ewc.consolidate(x, classes=[2, 3])


def test_a_consolidate_between_the_backward_pass_and_the_step():
    learner = Learner()
    learner.train(learner.penalised)
    learner.penalised().backward()
    learner.consolidate()
    learner.optimizer.step()
    learner.consolidate()
    assert len(learner.ewc.traces) == 3


def test_threads_do_not_disturb_each_other():
    def run(is_right):
        learner = Learner()
        learner.train(learner.penalised if is_right else learner.loss)
        if is_right:
            learner.assert_right()
        else:
            with missing():
                learner.consolidate()

    right_answer(LAM), right_answer(0)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(run, [True, False] * 4))


def test_an_object_that_was_put_aside_never_stops_a_step():
    learner = Learner()
    learner.train(learner.loss)
    learner.model[0] = nn.Linear(3, 2, bias=False)
    learner.model[2] = nn.Linear(2, 2)
    learner.optimizer = SGD(learner.model.parameters())
    before = weights(learner.model)
    learner.train(learner.loss)
    assert not torch.equal(weights(learner.model), before)


@each_way
def test_nothing_keeps_a_finished_run_alive(attach):
    learner = Learner(attach=attach)
    learner.train(loss_of(learner, attach))
    parts = [weakref.ref(part) for part in (learner.ewc, learner.model[0].weight, learner.optimizer)]
    del learner
    gc.collect()
    assert [part() for part in parts] == [None] * 3


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("program", ["penalty", "attach and log", "both", "neither"])
def test_compiled_losses_and_steps(program):
    torch.compiler.reset()
    learner = Learner(ChangesTheGradients, attach=program in ("attach and log", "both"))
    x, y = toy()[2]

    @torch.compile(backend="aot_eager", fullgraph=True)
    def loss_and_log():
        loss = F.cross_entropy(learner.model(x), y)
        if program == "neither":
            return loss, None
        penalty = learner.ewc.penalty()
        return loss if program == "attach and log" else loss + penalty, penalty

    learner.optimizer.step = torch.compile(learner.optimizer.step, backend="aot_eager")
    with {"both": twice(), "neither": missing()}.get(program, nullcontext()):
        learner.train(lambda: loss_and_log()[0])
        learner.assert_right()
