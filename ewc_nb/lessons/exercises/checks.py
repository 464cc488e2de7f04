"""`check`, and each exercise's check: irregular cases, the right answer, and what the likely mistakes would give."""

import copy
import math
import os
import tempfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from html import escape
from pathlib import Path
from typing import Any, Literal

import torch
from IPython.core.getipython import get_ipython
from torch import Tensor, tensor

from ewc_nb.core import loops
from ewc_nb.engine.estimators import Exact, Fisher, Sample, trace
from ewc_nb.engine.isolation import differentiable, seeded
from ewc_nb.lessons.exercises.fisher_checks import Case, check_signs, flat, make_case, mark_estimator
from ewc_nb.lessons.exercises.kfac_checks import check_factors, check_kfac_penalty
from ewc_nb.lessons.exercises.marking import (
    Answer,
    Mistake,
    Unsolved,
    as_number,
    attempt,
    mark,
    mark_numbers,
    mark_penalty,
    mark_with_test,
)
from ewc_nb.lessons.exercises.mysteries import KINDS
from ewc_nb.lessons.exercises.token_checks import check_token_factor
from ewc_nb.lessons.widgets.panel import unattended
from ewc_nb.results.loading import load_results
from ewc_nb.results.saving import save_results

MARKS_AND_COLOURS = {
    "right": ("✓", "#009E73"),
    "wrong": ("✗", "#D55E00"),
    "unsolved": ("…", "#999999"),
    "broken": ("!", "#999999"),
}


def uneven(*shape: int, low: float = 0.1, high: float = 4.0) -> Tensor:
    """Numbers with no pattern, but few digits, so that a student can follow a case by hand. `check` seeds them."""
    return (low + (high - low) * torch.rand(shape)).round(decimals=2)


def named(low: float = 0.1, names: Sequence[str] = ("w", "b")) -> dict[str, Tensor]:
    """Tensors by name, as a model's parameters are."""
    shapes = {"w": (2, 2), "b": (3,)}
    return {name: uneven(*shapes[name], low=low) for name in names}


def matrices() -> list[list[Tensor]]:
    """Three cases, each of one accuracy matrix."""
    return [[uneven(tasks, tasks, low=0.4, high=1.0)] for tasks in (3, 5, 4)]


def average_accuracy(answer: Answer) -> None:
    mistakes: dict[str, Answer] = {
        "You averaged the whole matrix. Only the last row is about the final model.": lambda a: a.mean(),
        "You averaged the diagonal: each task just after it was learned.": lambda a: a.diag().mean(),
        "You averaged the last column, which is one task over time. Take the last row.": lambda a: a[:, -1].mean(),
    }
    mark(answer, matrices(), lambda a: a[-1].mean(), mistakes)


def forgetting(answer: Answer) -> None:
    def drops(a: Tensor) -> Tensor:
        return a.diag() - a[-1]

    mistakes: dict[str, Answer] = {
        "You divided by T. The last task cannot be forgotten yet, so divide by T − 1.": lambda a: drops(a).mean(),
        "Subtract the final accuracy from the earlier one.": lambda a: -drops(a)[:-1].mean(),
        "You added the drops up. Take their mean.": lambda a: drops(a).sum(),
        "You used the last column. The final accuracies are the last row.": lambda a: (a.diag() - a[:, -1])[:-1].mean(),
    }
    mark(answer, matrices(), lambda a: drops(a)[:-1].mean(), mistakes)


def quadratic(answer: Answer, weighted: bool) -> None:
    """The L2 penalty, or with a Fisher the EWC penalty."""

    def penalty(term: Answer, combine: Answer = sum) -> Answer:
        """The answer that computes term(θ, θ*, F, λ) for each tensor, and combines the tensors' sums."""

        def with_fisher(theta: Any, old: Any, fisher: Any, lam: float) -> Tensor:
            return combine([term(theta[name], old[name], fisher[name], lam).sum() for name in theta])

        def without_fisher(theta: Any, old: Any, lam: float) -> Tensor:
            return with_fisher(theta, old, dict.fromkeys(old, 1), lam)

        return with_fisher if weighted else without_fisher

    def right(t: Tensor, o: Tensor, f: Tensor, lam: float) -> Tensor:
        return lam / 2 * f * (t - o) ** 2

    mistakes = {
        "The formula has λ/2: check the ½.": penalty(lambda t, o, f, lam: 2 * right(t, o, f, lam)),
        "You left out λ.": penalty(lambda t, o, f, lam: right(t, o, f, 1)),
        "You left out F, which makes it the L2 penalty.": penalty(lambda t, o, f, lam: right(t, o, t**0, lam)),
        "You squared F too. Only the distance is squared.": penalty(lambda t, o, f, lam: right(t, o, f**2, lam)),
        "You did not square the distance.": penalty(lambda t, o, f, lam: lam / 2 * f * (t - o)),
        "You pull toward zero. Pull toward the old weights.": penalty(lambda t, o, f, lam: right(t, 0 * o, f, lam)),
        "You took a mean over the weights. The penalty is their sum.": penalty(lambda *args: right(*args).mean()),
        "You kept only the last tensor's term. Add them all up.": penalty(right, lambda terms: terms[-1]),
        "You kept only the first tensor's term. Add them all up before the `return`.": (
            penalty(right, lambda terms: terms[0])
        ),
    }
    cases = []
    # The first case has a single tensor, so that a missing sum shows in the result, and is no clash of two shapes.
    for lam, names in ((7.0, ["w"]), (0.3, ["w", "b"]), (130.0, ["w", "b"])):
        theta = {name: values.requires_grad_() for name, values in named(-3, names).items()}
        old = named(-3, names)
        cases.append([theta, old, named(0.1, names), lam] if weighted else [theta, old, lam])
    mark_penalty(answer, cases, penalty(right), mistakes)


def logistic_fisher(answer: Answer) -> None:
    def formula(of: Answer) -> Answer:
        """The answer that computes of(p, x)."""
        return lambda w, x: of(1 / (1 + math.exp(-w * x)), x)

    mistakes: dict[str, Answer] = {
        "You used only the label 1. Sum over both labels.": lambda p, x: ((1 - p) * x) ** 2,
        "You used only the label 0. Sum over both labels.": lambda p, x: (p * x) ** 2,
        "That is the term of the label 1. Add the term of the label 0.": lambda p, x: p * ((1 - p) * x) ** 2,
        "That is the term of the label 0. Add the term of the label 1.": lambda p, x: (1 - p) * (p * x) ** 2,
        "You swapped p and 1 − p. Multiply g(x, 1)² by p, and g(x, 0)² by 1 − p.": (
            lambda p, x: ((1 - p) ** 3 + p**3) * x**2
        ),
        "You added the two squares without their probabilities. Multiply them by p and 1 − p.": (
            lambda p, x: ((1 - p) ** 2 + p**2) * x**2
        ),
        "You took the plain mean of the two squares. Multiply them by p and 1 − p instead.": (
            lambda p, x: ((1 - p) ** 2 + p**2) * x**2 / 2
        ),
        "Your result is 2p(1 − p)x, in which nothing is squared. Square each gradient, with `**2`.": (
            lambda p, x: 2 * p * (1 - p) * x
        ),
        "The gradient has a factor x, and it gets squared too.": lambda p, x: p * (1 - p) * x,
        "The gradient with respect to w has a factor x.": lambda p, x: p * (1 - p),
    }
    mark(
        answer,
        [(0.7, 1.3), (-1.1, 2.9), (0.4, -3.7)],
        formula(lambda p, x: p * (1 - p) * x**2),
        {text: formula(wrong) for text, wrong in mistakes.items()},
        if_zero="Did you square the gradients? Without the squares, p g(x, 1) + (1 − p) g(x, 0) is always 0.",
    )


def fisher_from_kl(answer: Answer) -> None:
    mistakes: dict[str, Answer] = {
        "Check the ½ in KL = ½Fδ².": lambda kl, delta: kl / delta**2,
        "To solve KL = ½Fδ² for F, multiply both sides by 2.": lambda kl, delta: kl / delta**2 / 2,
        "The divergence grows with δ², not δ.": lambda kl, delta: 2 * kl / delta,
    }
    mark(answer, [(0.013, 0.3), (0.0007, -0.11), (0.21, 0.47)], lambda kl, delta: 2 * kl / delta**2, mistakes)


def lambda_shift(answer: Answer) -> None:
    mistakes: dict[str, Answer] = {
        "That is the shift for squaring the sum. The mean is smaller, so λ must grow.": lambda b: 1 / b,
        "b² is the gap between the sum and the mean. EMPIRICAL lies halfway between them.": lambda b: b**2,
        "In Python, `^` is not a power: that is `**`. And the factor is not b².": lambda b: b ^ 2,
        "The mean's length shrinks by √b, but it is then squared.": lambda b: b**0.5,
    }
    mark(answer, [[48], [7], [150]], lambda b: b, mistakes)


def trace_ratio(answer: Answer) -> None:
    mistakes: dict[str, Answer] = {
        "That is b over a. Divide the trace of a by the trace of b.": lambda a, b: trace(b) / trace(a),
        "You averaged the entries' ratios. Sum each Fisher first, then divide.": lambda a, b: (
            flat(a) / flat(b)
        ).mean(),
        "You averaged the tensors' ratios. Sum each Fisher first, then divide.": (
            lambda a, b: sum(a[k].sum() / b[k].sum() for k in a) / len(a)
        ),
        "You took each tensor's mean. The trace is the sum of all entries.": (
            lambda a, b: sum(f.mean() for f in a.values()) / sum(f.mean() for f in b.values())
        ),
    }
    mark(answer, [(named(), named()) for _ in range(3)], lambda a, b: trace(a) / trace(b), mistakes)


def top_k_overlap(answer: Answer) -> None:
    def shared(a: Tensor, b: Tensor, k: int, part: int = 1) -> int:
        return int(torch.isin(a.topk(k)[part], b.topk(k)[part]).sum())

    mistakes: dict[str, Any] = {
        "You returned a count. Divide it by k.": shared,
        "You divided by the size of the union. Divide by k.": lambda a, b, k: (
            shared(a, b, k) / (2 * k - shared(a, b, k))
        ),
        "You compared the two lists place by place. Only membership matters.": (
            lambda a, b, k: (a.topk(k).indices == b.topk(k).indices).sum() / k
        ),
        "You compared the largest values. Compare their positions.": lambda a, b, k: shared(a, b, k, part=0) / k,
        "You took the smallest entries. Take the largest.": lambda a, b, k: shared(-a, -b, k) / k,
    }
    cases = [(tensor([9.0, 8, 7, 6, 1, 2, 3, 4, 5, 0]), tensor([7.5, 8, 9, 1, 6.5, 5, 4, 3, 0, 2]), 4)]
    for size, k in ((23, 7), (40, 11)):
        values = uneven(size)
        cases.append((values, values + uneven(size, high=2.5), k))
    if_zero = "If you compare sets of tensors, call .tolist() first: in a set, two tensors never count as equal."
    mark(answer, cases, lambda a, b, k: shared(a, b, k) / k, mistakes, if_zero)


def examples_for_half(answer: Answer) -> None:
    def until_half(shares: Tensor) -> int:
        return int((shares.cumsum(0) < shares.sum() / 2).sum()) + 1

    def right(shares: Tensor) -> int:
        return until_half(shares.sort(descending=True).values)

    mistakes: dict[str, Answer] = {
        "Sort the examples first, the largest share first.": until_half,
        "You sorted the smallest share first.": lambda shares: until_half(shares.sort().values),
        "You are one short: count the example that crosses the half too.": lambda shares: right(shares) - 1,
        "You counted the shares above their mean. Add up the largest ones.": lambda s: (s > s.mean()).sum(),
    }
    mark(answer, [[tensor([1.0, 4, 1, 5, 9, 1, 6])], [uneven(19) ** 3], [uneven(41)]], right, mistakes)


def carry_lambda(answer: Answer) -> None:
    mistakes: dict[str, Answer] = {
        "The ratio is upside down: a smaller Fisher needs a larger λ.": lambda lam, a, b: lam * b / a,
        "That is λ unchanged.": lambda lam, a, b: lam,
    }
    cases = [(130.0, 2.3, 0.007), (7.0, 0.011, 0.9), (4700.0, 0.31, 0.17)]
    mark(answer, cases, lambda lam, trace_from, trace_to: lam * trace_from / trace_to, mistakes)


def spend_budget(answer: Answer) -> None:
    for budget, classes in ((1000, 10), (77, 2), (530, 4), (9000, 101)):
        given = f"budget = {budget}, classes = {classes}"
        chosen = attempt(answer, budget, classes, given=given)
        if not isinstance(chosen, Exact | Sample):
            raise Mistake(f"You return {chosen!r}. Return Exact(n=...) or Sample(n=...), which are unbiased.")
        each = chosen.passes(classes)
        cost = (chosen.n or math.inf) * each
        if not budget - each < cost <= budget:
            verdict = f"is over a budget of {budget}" if cost > budget else f"spends only {cost} of {budget} passes"
            raise Mistake(f"For {given}, your {chosen} {verdict}. Its cost for one example is {each}.")


def run_and_pool(answer: Answer) -> None:
    with tempfile.TemporaryDirectory() as folder:
        save_results(load_results("digits").query("seed == 0"), Path(folder, "classmate.csv"))
        pooled = attempt(answer, 1234, Path(folder))
        if 1234 not in set(load_results(folder).seed):
            raise Mistake("Your seed's runs are not in the folder. Pass seeds=[my_seed] and out=folder / ...")
        if set(getattr(pooled, "seed", ())) != {0, 1234}:
            raise Mistake("You did not return the whole class's runs. Give load_results the folder.")


def identify(answer: Answer) -> None:
    spellings = {"batch": "batch", "sampl": "sampled", "true": "true", "empirical": "true", "arg": "argmax"}
    guesses = attempt(answer)
    if not isinstance(guesses, Mapping):
        raise Mistake(f"You return a {type(guesses).__name__}, but the answer is a dict with the keys 'a' to 'd'.")
    guesses = {str(name).lower(): str(guess).strip().lower() for name, guess in guesses.items()}
    for name, (kind, hint) in KINDS.items():
        guess = next((word for start, word in spellings.items() if guesses.get(name, "").startswith(start)), None)
        if guess is None:
            raise Mistake(f"Give mystery {name} one of the words 'batch', 'true', 'sampled' and 'argmax'.")
        if guess != kind:
            raise Mistake(f"Look at mystery {name} again. {hint}")


def converted(answer: Answer, lam: float, case: Case, fisher: Fisher) -> float:
    """The answer's λ, where `theirs` returns this Fisher: by name, or if that raises, as a list."""
    try:
        result = attempt(answer, lam, copy.deepcopy(case.model), case.loader(), lambda model, loader: dict(fisher))
    except Mistake as first:
        try:
            result = attempt(answer, lam, copy.deepcopy(case.model), case.loader(), lambda *_: list(fisher.values()))
        except Mistake:
            raise first from None
    return as_number(getattr(result, "lam", result))


def convert(answer: Answer) -> None:
    cases = []
    results = []
    for lam, entry, case in ((37.0, 0.003, make_case([3, 2], 8, 4, 1)), (610.0, 0.7, make_case([2, 4], 9, 3, 2))):
        theirs = {name: torch.full_like(p, entry) for name, p in case.model.named_parameters()}
        cases.append((lam, trace(theirs), trace(loops.exact(case.model, case.x))))
        results.append(converted(answer, lam, case, theirs))
    mistakes: dict[str, Answer] = {
        "Their penalty has no ½ and ours has, so λ must double as well.": lambda lam, a, b: lam * a / b,
        "The ½ is on the wrong side: it is their penalty that lacks it.": lambda lam, a, b: lam * a / b / 2,
        "The direction is the wrong way round: their function is the source.": lambda lam, a, b: 2 * lam * b / a,
    }
    mark_numbers(results, cases, lambda lam, their_trace, exact_trace: 2 * lam * their_trace / exact_trace, mistakes)


def exact_weight(answer: Answer) -> None:
    mistakes: dict[str, Answer] = {
        "That is the true label alone, as in EMPIRICAL. Add the wrong label's term.": lambda p: (1 - p) ** 2,
        "That is the true label's term. The wrong label has one too.": lambda p: p * (1 - p) ** 2,
        "Multiply each label's squared factor by that label's probability.": lambda p: (1 - p) ** 2 + p**2,
        "The two probabilities are swapped: the true label has p.": lambda p: (1 - p) ** 3 + p**3,
        "The factors 1 − p and p belong to the gradient, so they get squared.": lambda p: 2 * p * (1 - p),
    }
    mark(answer, [[0.83], [0.31], [0.97]], lambda p: p * (1 - p), mistakes)


CHECKS: dict[str, Callable[[Answer], None]] = {
    "average accuracy": average_accuracy,
    "forgetting": forgetting,
    "l2 anchor": partial(quadratic, weighted=False),
    "logistic fisher": logistic_fisher,
    "fisher from kl": fisher_from_kl,
    **{kind: partial(mark_estimator, kind=kind) for kind in ("exact", "sample", "empirical", "batched")},
    "lambda shift": lambda_shift,
    "trace ratio": trace_ratio,
    "top-k overlap": top_k_overlap,
    "examples for half": examples_for_half,
    "penalty": partial(quadratic, weighted=True),
    "carry lambda": carry_lambda,
    "spend budget": spend_budget,
    "run and pool": run_and_pool,
    "identify": identify,
    "convert": convert,
    "signs": check_signs,
    "exact weight": exact_weight,
    "kfac factors": check_factors,
    "kfac penalty": check_kfac_penalty,
    "token factor": check_token_factor,
}


@dataclass(frozen=True, repr=False)
class Feedback:
    """What a check found. A notebook shows it as one line, with a tick or a cross."""

    state: Literal["right", "wrong", "unsolved", "broken"]
    text: str

    def __repr__(self) -> str:
        return f"{MARKS_AND_COLOURS[self.state][0]} {self.text}"

    def _repr_html_(self) -> str:
        style = f"border-left: 4px solid {MARKS_AND_COLOURS[self.state][1]}; padding: 4px 8px"
        return f'<div style="{style}">{escape(repr(self))}</div>'


class CheckFailed(Exception):
    """A cross, as papermill sees it."""


def check(exercise: str | Callable[[Any], Any], answer: Any) -> Feedback:
    """Try your answer to an exercise on several cases. The result shows as a tick, or as a cross with a hint.

    exercise: the exercise's name, which the lesson gives. In a lesson of your own, it is a function of the answer,
        which asserts. The message of the assertion that fails is the hint.
    answer: your function.

    A cross never stops the notebook. Under papermill it is also shown as an error, so that the run fails at its end.
    """
    feedback = judge(exercise, answer)
    may_be_unsolved = "NBGRADER_EXECUTION" not in os.environ  # nbgrader gives full points to a cell without an error
    passes = feedback.state == "right" or (feedback.state == "unsolved" and may_be_unsolved)
    if not passes and unattended():
        shell: Any = get_ipython()
        name = getattr(exercise, "__name__", exercise)
        shell.showtraceback((CheckFailed, CheckFailed(f"{name}: {feedback.text}"), None), exception_only=True)
    return feedback


def judge(exercise: str | Callable[[Any], Any], answer: Any) -> Feedback:
    """The feedback of `check`, without its effect on a papermill run."""
    if not callable(exercise) and exercise not in CHECKS:
        raise ValueError(f"There is no exercise {exercise!r}. Pass your own test, or one of: {', '.join(CHECKS)}.")
    mark_answer = partial(mark_with_test, exercise) if callable(exercise) else CHECKS[exercise]
    try:
        with torch.device("cpu"), seeded(0), differentiable(torch.device("cpu")):
            mark_answer(answer)
    except Unsolved as function:
        todo = f"Replace the line `raise NotImplementedError` in `{function}` with your code."
        return Feedback("unsolved", f"Not solved yet. {todo} The rest of the lesson runs without it.")
    except Mistake as mistake:
        return Feedback("wrong", str(mistake))
    except Exception as error:
        return Feedback("broken", f"The check itself failed, which says nothing about your answer: {error!r}")
    return Feedback("right", "Correct.")
