"""Each check names the likely mistakes. The notebooks' tests show that it accepts the solution."""

import math
import re
from functools import partial

import numpy as np
import pytest
import torch

from ewc_nb import Empirical, Exact, Sample, audit, convert_lambda, load_results
from ewc_nb.core import loops
from ewc_nb.engine.estimators import trace
from ewc_nb.lessons.exercises.checks import CHECKS, check
from ewc_nb.lessons.exercises.mysteries import KINDS, MYSTERIES
from recipes import like


def total(term):
    return lambda theta, old, *rest: sum(
        term(theta[k], old[k], rest[0][k] if rest[1:] else 1, rest[-1]).sum() for k in old
    )


def by_hand(term=lambda z: (z.softmax(0), z.log_softmax(0)), zero_grad=True, count=lambda loader: len(loader.dataset)):
    """EXACT as a student writes it, with backward(). `term` gives the classes' weights, and what is differentiated."""

    def fisher(model, loader):
        model.eval()
        total = {name: 0 for name, _ in model.named_parameters()}
        for x, _ in loader.dataset:
            for weight, value in zip(*term(model(x[None])[0]), strict=True):
                if zero_grad:
                    model.zero_grad()
                value.backward(retain_graph=True)
                for name, p in model.named_parameters():
                    total[name] = total[name] + weight.item() * p.grad**2 / count(loader)
        return total

    return fisher


def from_gradients(formula):
    """An estimator as formula(p, g, y) for each tensor, with p of shape (N, C, 1) and g of shape (N, C, entries)."""

    def fisher(model, loader):
        x, y = loader.dataset.tensors
        theta = dict(model.eval().named_parameters())
        p = model(x).detach().softmax(1)[:, :, None]
        g = torch.func.jacrev(lambda theta: torch.func.functional_call(model, theta, x).log_softmax(1))(theta)
        return {name: formula(p, g[name].flatten(2), y).view_as(theta[name]) for name in theta}

    return fisher


EXACT = """
def answer(model, loader):
    model.eval()
    fisher = {name: torch.zeros_like(weight) for name, weight in model.named_parameters()}
    for x, _ in loader.dataset:
        log_p = model(x[None])[0].log_softmax(0)
        for y in range(len(log_p)):
            model.zero_grad()
            log_p[y].backward(retain_graph=True)
            for name, weight in model.named_parameters():
                fisher[name] += log_p[y].exp().item() * weight.grad**2
    return {name: total / len(loader.dataset) for name, total in fisher.items()}
"""
PENALTY = """
def answer(theta, old, fisher, lam):
    total = 0
    for name in theta:
        change = theta[name] - old[name]
        total = total + (fisher[name] * change * change).sum()
    return lam / 2 * total
"""


def edited(source, old="", new=""):
    """The function that a student gets by one slip in a right answer."""
    assert old in source
    variables = {"torch": torch}
    exec(source.replace(old, new), variables)
    return variables["answer"]


def logistic(formula):
    return lambda w, x: formula(torch.sigmoid(torch.tensor(w * x)), x)


def scaled(answer, factor):
    def times_the_factor(*args):
        result = answer(*args)
        if isinstance(result, list):
            return [factor * f for f in result]
        return {name: factor * f for name, f in result.items()} if isinstance(result, dict) else factor * result

    return times_the_factor


def exact_trace(model, loader):
    return trace(loops.exact(model, loader.dataset.tensors[0]))


def signed(
    weight=lambda p: p.detach().sqrt(),
    count=lambda loader, x: len(loader.dataset),
    like=lambda log_p: log_p,
    value=lambda z: z.log_softmax(1),
    reduce=torch.sum,
    zero_grad=True,
):
    """SIGNS as a student writes it."""

    def fisher(model, loader, toss):
        total = {name: 0 for name, _ in model.named_parameters()}
        for x, _ in loader:
            if zero_grad:
                model.zero_grad()
            z = model.eval()(x)
            reduce(weight(z.softmax(1)) * toss(like(z)) * value(z)).backward()
            for name, p in model.named_parameters():
                total[name] = total[name] + p.grad**2 / count(loader, x)
        return total

    return fisher


SOLUTIONS = {  # of every exercise whose answer can be off by a factor, but SAMPLE
    "average accuracy": lambda a: a[-1].mean(),
    "forgetting": lambda a: (a.diag() - a[-1])[:-1].mean(),
    "l2 anchor": total(lambda t, o, f, lam: lam / 2 * (t - o) ** 2),
    "penalty": total(lambda t, o, f, lam: lam / 2 * f * (t - o) ** 2),
    "logistic fisher": logistic(lambda p, x: p * (1 - p) * x**2),
    "fisher from kl": lambda kl, delta: 2 * kl / delta**2,
    "exact": from_gradients(lambda p, g, y: (p * g**2).sum(1).mean(0)),
    "empirical": from_gradients(lambda p, g, y: g[range(len(y)), y].square().mean(0)),
    "batched": like(b=None),
    "signs": signed(),
    "lambda shift": lambda b: b,
    "trace ratio": lambda a, b: trace(a) / trace(b),
    "top-k overlap": lambda a, b, k: torch.isin(a.topk(k)[1], b.topk(k)[1]).sum() / k,
    "examples for half": lambda s: (s.sort()[0].flip(0).cumsum(0) < s.sum() / 2).sum() + 1,
    "carry lambda": lambda lam, a, b: lam * a / b,
    "convert": lambda lam, m, data, theirs: 2 * lam * trace(theirs(m, data)) / exact_trace(m, data),
    "exact weight": lambda p: p * (1 - p),
    "kfac penalty": lambda change, A, D: change.flatten() @ torch.kron(D, A) @ change.flatten() / 2,
}
RIGHT = [
    *SOLUTIONS.items(),
    ("convert", lambda lam, m, data, f: 2 * lam * sum(t.sum() for t in f(m, data)) / exact_trace(m, data)),
    ("exact weight", lambda p: p - p * p),
    ("fisher from kl", lambda kl, delta: 2 * kl / torch.square(delta)),
    ("fisher from kl", lambda kl, delta: 2 * kl / np.square(delta)),
    ("logistic fisher", lambda w, x: x * x / (2 + 2 * math.cosh(w * x))),
    ("logistic fisher", lambda w, x: (x * x / (2 + 2 * (w * x).cosh()))[None]),
    ("lambda shift", lambda b: sum(1 for _ in range(b))),
    ("average accuracy", lambda a: a.numpy()[-1].mean()),
    ("top-k overlap", lambda a, b, k: len(set(a.topk(k)[1].tolist()) & set(b.topk(k)[1].tolist())) / k),
    ("identify", lambda: {"A": "Argmax", "b": "batched", "c": "sample", "d": "true label"}),
    ("spend budget", lambda budget, classes: Sample(budget)),
    ("exact", by_hand()),
    ("exact", edited(EXACT)),
    ("penalty", edited(PENALTY)),
    ("exact", Exact()),
    ("sample", like(labels="sampled")),
]
WRONG = [
    ("token factor", lambda b, T: b * T, "one token"),
    ("kfac factors", lambda a, d, p: (a.T @ a, a.T @ a), "Divide by N"),
    ("kfac factors", lambda a, d, p: (a @ a.T, d), "must be (4, 4)"),
    ("kfac factors", lambda a, d, p: (a.T @ a / len(a) / 3, d), "a third of the right one"),
    ("kfac factors", lambda a, d, p: (a.T @ a / len(a), (d.mT @ d).mean(0)), "by its probability"),
    ("kfac penalty", lambda change, A, D: (D @ change @ A).sum() / 2, "entry by entry"),
    ("kfac penalty", lambda change, A, D: (change * (D @ change @ A)).sum().item() / 2, "no gradient"),
    ("signs", signed(torch.sqrt), "detach"),
    ("signs", signed(torch.detach), "use √p"),
    ("signs", signed(torch.ones_like), "left out √p"),
    ("signs", signed(count=lambda loader, x: len(loader)), "number of batches"),
    ("signs", signed(count=lambda loader, x: 1), "without dividing"),
    ("signs", signed(like=lambda log_p: log_p[:, :1]), "each example and class needs its own"),
    (
        "signs",
        signed(count=lambda loader, x: 15),
        "N = 5 examples, C = 3 classes and batches of 2, every entry is a third",
    ),
    ("signs", signed(count=lambda loader, x: len(x)), "by the size of its batch"),
    ("signs", signed(value=lambda z: z), "gradient of the logits"),
    ("signs", signed(reduce=torch.mean), "Take their sum"),
    ("signs", signed(zero_grad=False), "pile up"),
    ("logistic fisher", logistic(lambda p, x: (1 - p) * ((1 - p) * x) ** 2 + p * (p * x) ** 2), "swapped"),
    ("logistic fisher", logistic(lambda p, x: ((1 - p) * x) ** 2 + (p * x) ** 2), "without their probabilities"),
    ("logistic fisher", logistic(lambda p, x: (p * x) ** 2), "only the label 0"),
    ("logistic fisher", logistic(lambda p, x: (1 - p) * (p * x) ** 2), "Add the term of the label 1"),
    ("logistic fisher", logistic(lambda p, x: p * ((1 - p) * x) + (1 - p) * (-p * x)), "Without the squares"),
    ("exact", from_gradients(lambda p, g, y: (p * g**2).mean((0, 1))), "a third of the right one. You divided by N·C"),
    ("exact", by_hand(count=lambda loader: loader.batch_size), "twice the right one. You divided by the batch size"),
    ("exact", from_gradients(lambda p, g, y: (p * g**2)[range(len(y)), y].mean(0)), "true label, multiplied by its"),
    ("exact", from_gradients(lambda p, g, y: (p * g).sum(1).square().mean(0)), "square is outside the sum"),
    ("exact", from_gradients(lambda p, g, y: g.sum(1).square().mean(0)), "squared outside the sum"),
    ("exact", from_gradients(lambda p, g, y: (p * p.log() * g).sum(1).square().mean(0)), "Σ p log p"),
    ("exact", from_gradients(lambda p, g, y: (p * g**2)[-1, -1] / len(y)), "only the last class of the last example"),
    ("exact", from_gradients(lambda p, g, y: 0 * g[0, 0]), "Every entry is 0. Check"),
    ("empirical", from_gradients(lambda p, g, y: g[-1, y[-1]] ** 2 / len(y)), "only the last example"),
    ("sample", scaled(like(labels="sampled"), 3), "3 times"),
    ("fisher from kl", lambda kl, delta: 2 * kl / delta ^ 2, "use `**`"),
    ("logistic fisher", lambda w, x: torch.sigmoid(w * x) * x ^ 2, "use `**`"),
    ("exact weight", lambda p: np.float64(float(p)) ^ 2, "use `**`"),
    ("penalty", total(lambda t, o, f, lam: lam / 2 * f * (t - o) ^ 2), "use `**`"),
    ("exact", from_gradients(lambda p, g, y: g ^ 2), "use `**`"),
    ("signs", signed(lambda p: p ^ 2), "use `**`"),
    ("lambda shift", lambda b: b ^ 2, "`**`"),
    ("sample", lambda *_: torch.distributions.Categorical(torch.ones(2)).rsample(), "raised NotImplementedError"),
    ("exact weight", lambda p: (1 - p) ** 2, "true label alone"),
    ("exact weight", lambda p: 2 * p * (1 - p), "get squared"),
    ("average accuracy", lambda a: a.mean(), "whole matrix"),
    ("average accuracy", lambda a: a.diag().mean(), "diagonal"),
    ("average accuracy", lambda a: a[:, -1].mean(), "last column"),
    ("average accuracy", lambda a: None, "return"),
    ("average accuracy", lambda a: a[9], "raised IndexError"),
    ("average accuracy", lambda a: 0.123, "Not quite"),
    ("forgetting", lambda a: (a.diag() - a[-1]).mean(), "divide by T − 1"),
    ("forgetting", lambda a: (a[-1] - a.diag())[:-1].mean(), "the negative of the right one. Subtract"),
    ("l2 anchor", total(lambda t, o, f, lam: lam * (t - o) ** 2), "twice the right one. The formula has λ/2"),
    ("l2 anchor", total(lambda t, o, f, lam: lam / 2 * t**2), "toward zero"),
    ("penalty", total(lambda t, o, f, lam: lam / 2 * (t - o) ** 2), "left out F"),
    ("penalty", total(lambda t, o, f, lam: lam / 2 * (f * (t - o)) ** 2), "squared F"),
    ("penalty", total(lambda t, o, f, lam: f * (t - o) ** 2 / 2), "left out λ"),
    ("penalty", total(lambda t, o, f, lam: lam / 2 * f * (t.detach() - o) ** 2), "no gradient"),
    ("logistic fisher", lambda w, x: ((1 - torch.sigmoid(w * x)) * x) ** 2, "only the label 1"),
    ("logistic fisher", lambda w, x: torch.sigmoid(w * x) * torch.sigmoid(-w * x) * x, "squared too"),
    ("fisher from kl", lambda kl, delta: kl / delta**2, "½"),
    ("fisher from kl", lambda kl, delta: 2 * kl / delta, "δ²"),
    ("exact", like(labels="true"), "You used the true label"),
    ("exact", like(labels="sampled"), "is random"),
    ("exact", by_hand(zero_grad=False), "pile up"),
    ("exact", by_hand(lambda z: (z**0, z.log_softmax(0))), "without their probabilities"),
    ("exact", by_hand(lambda z: (z**0 / len(z), z.log_softmax(0))), "plain mean over the classes"),
    ("exact", by_hand(lambda z: (z.softmax(0) ** 2, z.log_softmax(0))), "p inside the square"),
    ("exact", by_hand(lambda z: (z.softmax(0), z.softmax(0))), "gradient of p,"),
    ("exact", by_hand(lambda z: (z.softmax(0), z)), "gradient of the logits"),
    (
        "exact",
        by_hand(lambda z: (z.softmax(0), z), zero_grad=False),
        "before each. Also: You took the gradient of the logits",
    ),
    ("exact", by_hand(count=lambda loader: 1), "without dividing"),
    ("exact", by_hand(count=len), "number of batches"),
    ("exact", by_hand(count=lambda loader: 28), "batches of 2, every entry is 1/7 of the right one"),
    ("exact", lambda model, loader: 3, "Your function returned int"),
    ("sample", lambda model, loader: [p.detach().abs() for p in model.parameters()], "must average to"),
    ("batched", like(b=32), "although its loader has several batches"),
    ("exact", edited(EXACT, "weight.grad**2", "weight**2"), "the weights themselves"),
    ("exact", edited(EXACT, "weight.grad**2", "weight.grad"), "negative values"),
    ("exact", edited(EXACT, "log_p[y].backward", "log_p.backward"), "gradient of several numbers"),
    ("exact", edited(EXACT, "    return", "        return"), "only the first example's classes. Every loop"),
    ("exact", edited(EXACT, "    return", "            return"), "only the first class of the first example"),
    ("exact", edited(EXACT, "    return", "                return"), "Only the parameter 0.weight"),
    ("exact", edited(EXACT, "    for name, weight", "for name, weight"), "only the last class of each example. Each"),
    ("signs", signed(reduce=lambda terms: terms), "`.sum()`"),
    ("penalty", edited(PENALTY, ".sum()", ""), "use `.sum()`"),
    ("penalty", edited(PENALTY, "    return", "        return"), "before the `return`"),
    ("penalty", edited(PENALTY, "total +", "float(torch.as_tensor(total).detach()) +"), "its gradient with respect"),
    ("penalty", edited(PENALTY, "change * change", "change * change.detach()"), "its gradient with respect"),
    ("penalty", edited(PENALTY, "fisher[name] *", "fisher[name].mul_(2) / 2 *"), "changes its arguments"),
    ("logistic fisher", lambda w, x: torch.sigmoid(w * x) * torch.sigmoid(-w * x) * x * 2, "nothing is squared"),
    ("logistic fisher", lambda w, x: w + x, "For w = 0.7, x = 1.3, you"),
    ("trace ratio", lambda a, b: np.mean([a[k].sum() / b[k].sum() for k in a]), "tensors' ratios"),
    ("trace ratio", lambda a, b: 3, "you return 3, but"),
    ("examples for half", lambda s: (s > s.mean()).sum(), "above their mean"),
    ("spend budget", lambda budget, classes: Exact(n=100), "spends only 900 of 1000"),
    ("top-k overlap", lambda a, b, k: len(set(a.topk(k)[1]) & set(b.topk(k)[1])) / k, "sets of tensors"),
    ("identify", lambda: {"a": "argmax"}, "Give mystery b one of"),
    ("convert", lambda *args: 1.0, "For lam = 37, their_trace"),
    ("exact", like(b=None), "You squared after averaging"),
    ("sample", like(labels="argmax"), "not a sample"),
    ("sample", Exact(), "summed over all the classes"),
    ("empirical", like(train=True), "model.eval()"),
    ("empirical", like(b=None), "squared after averaging"),
    ("batched", Empirical(), "squared each example"),
    ("batched", like(b=None, reduction="sum"), "batch's sum"),
    ("lambda shift", lambda b: 1 / b, "squaring the sum"),
    ("lambda shift", lambda b: b**2, "halfway"),
    ("trace ratio", lambda a, b: trace(b) / trace(a), "That is b over a"),
    ("trace ratio", lambda a, b: torch.cat([(a[k] / b[k]).flatten() for k in a]).mean(), "entries' ratios"),
    ("top-k overlap", lambda a, b, k: torch.isin(a.topk(k)[1], b.topk(k)[1]).sum(), "a count"),
    ("top-k overlap", lambda a, b, k: (a.topk(k)[1] == b.topk(k)[1]).sum() / k, "place by place"),
    ("top-k overlap", lambda a, b, k: torch.isin(a.topk(k)[0], b.topk(k)[0]).sum() / k, "largest values"),
    ("top-k overlap", lambda a, b, k: torch.isin(a.argsort()[:k], b.argsort()[:k]).sum() / k, "smallest"),
    ("examples for half", lambda s: (s.cumsum(0) < s.sum() / 2).sum() + 1, "Sort"),
    ("examples for half", lambda s: (s.sort()[0].cumsum(0) < s.sum() / 2).sum() + 1, "smallest share first"),
    ("examples for half", lambda s: (s.sort()[0].flip(0).cumsum(0) < s.sum() / 2).sum(), "one short"),
    ("carry lambda", lambda lam, a, b: lam * b / a, "upside down"),
    ("spend budget", lambda budget, classes: Empirical(budget), "unbiased"),
    ("spend budget", lambda budget, classes: Exact(budget), "over a budget"),
    ("spend budget", lambda budget, classes: Sample(budget // classes), "spends only"),
    ("run and pool", lambda seed, folder: load_results(folder), "not in the folder"),
    ("identify", lambda: {"a": "true", "b": "batch", "c": "sampled", "d": "argmax"}, "mystery a"),
    ("convert", lambda lam, m, data, f: convert_lambda(lam, m, data, f, Exact()), "must double"),
    (
        "convert",
        lambda lam, m, data, f: convert_lambda(lam, m, data, Exact(), f, source_half=False),
        "direction",
    ),
]


@pytest.mark.parametrize(("exercise", "answer", "words"), WRONG, ids=[f"{e}: {w}" for e, _, w in WRONG])
def test_a_mistake_is_named(exercise, answer, words):
    feedback = check(exercise, answer)
    assert feedback.state == "wrong"
    assert words in feedback.text


@pytest.mark.parametrize("exercise", CHECKS)
def test_an_unsolved_exercise_gets_a_friendly_note(exercise):
    def unsolved(*args):
        raise NotImplementedError

    assert check(exercise, unsolved).state == "unsolved"
    assert check(exercise, partial(unsolved)).state == "unsolved"
    assert exercise in {name for name, _, _ in WRONG}


@pytest.mark.parametrize("exercise", CHECKS)
def test_a_not_implemented_error_from_torch_is_a_cross(exercise):
    assert check(exercise, lambda *args: torch.ones(2) ^ 2).state == "wrong"


@pytest.mark.parametrize(("factor", "words"), [(1 / 3, "a third of the right one"), (100, "100 times the right one")])
@pytest.mark.parametrize("exercise", SOLUTIONS)
def test_a_constant_factor_is_named(exercise, factor, words):
    feedback = check(exercise, scaled(SOLUTIONS[exercise], factor))
    assert feedback.state == "wrong"
    assert words in feedback.text


@pytest.mark.parametrize("exercise", ["l2 anchor", "penalty", "kfac penalty"])
def test_a_penalty_that_is_cut_off_from_the_weights_is_wrong(exercise):
    def cut_off(*args):
        return torch.tensor(SOLUTIONS[exercise](*args).item(), requires_grad=True)

    assert "no gradient, so it cannot affect training" in check(exercise, cut_off).text


def test_an_unknown_mistake_gets_numbers_and_no_guess():
    text = check("signs", signed(lambda p: p.detach() ** 0.3)).text
    assert re.fullmatch(r"Not quite\. In a test with .*, you return \S+ for an entry of \S+, but \S+ is right\.", text)


@pytest.mark.parametrize(("exercise", "answer"), RIGHT, ids=[exercise for exercise, _ in RIGHT])
def test_any_right_answer_is_accepted(exercise, answer):
    assert check(exercise, answer).text == "Correct."


@pytest.mark.parametrize("result", [None, {"x": 1}, {1, 2}, "text", torch.ones(2, 2)], ids=repr)
@pytest.mark.parametrize("exercise", CHECKS)
def test_an_answer_of_the_wrong_kind_is_not_said_to_raise(exercise, result):
    feedback = check(exercise, lambda *args: result)
    assert feedback.state == "wrong"
    assert "raised" not in feedback.text


def test_the_checks_own_exception_is_not_blamed_on_the_student(monkeypatch):
    monkeypatch.setitem(CHECKS, "forgetting", lambda answer: 1 / 0)
    assert check("forgetting", print).text.startswith("The check itself failed")


def test_audit_sees_gradients_pile_up_too():
    assert audit(by_hand(zero_grad=False)).advice() == [check("exact", by_hand(zero_grad=False)).text]


def test_the_mysteries_are_what_the_check_says():
    reports = {name: audit(function) for name, function in MYSTERIES.items()}
    found = {name: "batch" if report.squares == "batch" else report.labels for name, report in reports.items()}
    assert found == {name: kind for name, (kind, _) in KINDS.items()}
