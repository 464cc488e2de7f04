"""Each check names the likely mistakes. The notebooks' tests show that it accepts the solution."""

import pytest
import torch

from ewc_nb import Batched, Empirical, Exact, Sample, convert_lambda, load_results
from ewc_nb.teaching import check
from ewc_nb.teaching.checks import CHECKS
from recipes import like


def total(term):
    return lambda theta, old, *rest: sum(
        term(theta[k], old[k], rest[0][k] if rest[1:] else 1, rest[-1]).sum() for k in old
    )


WRONG = [
    ("average accuracy", lambda a: a.mean(), "whole matrix"),
    ("average accuracy", lambda a: a.diag().mean(), "diagonal"),
    ("average accuracy", lambda a: a[:, -1].mean(), "last column"),
    ("average accuracy", lambda a: None, "return"),
    ("average accuracy", lambda a: a[9], "raised IndexError"),
    ("average accuracy", lambda a: 0.123, "Not quite"),
    ("forgetting", lambda a: (a.diag() - a[-1]).mean(), "last task"),
    ("forgetting", lambda a: (a[-1] - a.diag())[:-1].mean(), "sign"),
    ("l2 anchor", total(lambda t, o, f, lam: lam * (t - o) ** 2), "½"),
    ("l2 anchor", total(lambda t, o, f, lam: lam / 2 * t**2), "toward zero"),
    ("penalty", total(lambda t, o, f, lam: lam / 2 * (t - o) ** 2), "left out F"),
    ("penalty", total(lambda t, o, f, lam: lam / 2 * (f * (t - o)) ** 2), "squared F"),
    ("penalty", total(lambda t, o, f, lam: f * (t - o) ** 2 / 2), "left out λ"),
    ("penalty", total(lambda t, o, f, lam: lam / 2 * f * (t.detach() - o) ** 2), "no gradient"),
    ("logistic fisher", lambda w, x: ((1 - torch.sigmoid(w * x)) * x) ** 2, "one label"),
    ("logistic fisher", lambda w, x: torch.sigmoid(w * x) * torch.sigmoid(-w * x) * x, "squared too"),
    ("fisher from kl", lambda kl, delta: kl / delta**2, "½"),
    ("fisher from kl", lambda kl, delta: 2 * kl / delta, "δ²"),
    ("exact", like(labels="true"), "You used the true label"),
    ("exact", like(labels="unweighted", first=100), "fit no known recipe"),
    ("exact", like(b=None), "You squared after averaging"),
    ("sample", like(labels="argmax"), "not a sample"),
    ("sample", Exact(), "summed over all the classes"),
    ("empirical", like(train=True), "model.eval()"),
    ("empirical", Batched(16), "squared after averaging"),
    ("batched", Empirical(), "squared each example"),
    ("batched", like(b=None, reduction="sum"), "batch's sum"),
    ("lambda shift", lambda b: 1 / b, "squaring the sum"),
    ("lambda shift", lambda b: b**2, "halfway"),
    ("trace ratio", lambda a, b: sum(map(sum, b.values())) / sum(map(sum, a.values())), "Turn it round"),
    ("trace ratio", lambda a, b: torch.cat([a[k] / b[k] for k in a]).mean(), "entries' ratios"),
    ("top-k overlap", lambda a, b, k: torch.isin(a.topk(k)[1], b.topk(k)[1]).sum(), "a count"),
    ("top-k overlap", lambda a, b, k: (a.topk(k)[1] == b.topk(k)[1]).sum() / k, "place by place"),
    ("top-k overlap", lambda a, b, k: torch.isin(a.topk(k)[0], b.topk(k)[0]).sum() / k, "largest values"),
    ("top-k overlap", lambda a, b, k: torch.isin(a.argsort()[:k], b.argsort()[:k]).sum() / k, "smallest"),
    ("examples for half", lambda s: (s.cumsum(0) < s.sum() / 2).sum() + 1, "Sort"),
    ("examples for half", lambda s: (s.sort()[0].cumsum(0) < s.sum() / 2).sum() + 1, "smallest share first"),
    ("examples for half", lambda s: (s.sort()[0].flip(0).cumsum(0) < s.sum() / 2).sum(), "one short"),
    ("carry lambda", lambda lam, a, b: lam * b / a, "upside down"),
    ("spend budget", lambda budget, classes: Empirical(budget), "true labels"),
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
    assert exercise in {name for name, _, _ in WRONG}
