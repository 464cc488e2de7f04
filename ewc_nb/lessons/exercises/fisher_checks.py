"""The checks of the exercises that write an estimator of the Fisher. They mark it against the plain loops."""

import copy
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

from ewc_nb.auditing.inference import audit
from ewc_nb.auditing.readings import clear_before_each_backward
from ewc_nb.auditing.report import PILE_UP
from ewc_nb.core import loops
from ewc_nb.engine.diagonal import fisher_diagonal
from ewc_nb.engine.estimators import Estimator, Fisher
from ewc_nb.engine.functions import by_name
from ewc_nb.experiments.models import mlp
from ewc_nb.lessons.exercises.marking import (
    Answer,
    Mistake,
    all_same,
    all_zero,
    as_multiple,
    attempt,
    constant_factor,
    known_mistake,
    same,
    shown,
)

Prepare = Callable[[nn.Module], object]  # puts hooks on the copy of the model that an answer gets

DEFINITIONS = {
    "exact": "EXACT squares the gradient of log p(y|x) for each example and class, and multiplies it by p(y|x).",
    "sample": "SAMPLE squares each example's gradient, for one label drawn from p(y|x).",
    "empirical": "EMPIRICAL squares each example's gradient, for its true label.",
    "batched": "BATCHED squares the mean gradient of each of the loader's batches, for the true labels.",
}


def flat(fisher: Fisher) -> Tensor:
    """All P entries in one vector."""
    return torch.cat([f.flatten() for f in fisher.values()])


@dataclass(frozen=True, eq=False)
class Case:
    """A model with P weights and C classes, N examples, and the loader's batch size b."""

    model: nn.Module
    x: Tensor
    y: Tensor
    b: int

    def __str__(self) -> str:
        count, classes = self.p.shape
        return f"a test with N = {count} examples, C = {classes} classes and batches of {self.b}"

    def loader(self) -> DataLoader[tuple[Tensor, ...]]:
        """Over a copy of the examples, in order."""
        return DataLoader(TensorDataset(self.x.clone(), self.y.clone()), self.b)

    @cached_property
    def p(self) -> Tensor:
        """p(y|x) for each example and class: (N, C)."""
        return self.model(self.x).detach().softmax(1)

    @cached_property
    def jacobian(self) -> Tensor:
        """The gradient of each logit: (N, C, P)."""
        theta = list(self.model.parameters())
        logits = self.model(self.x)
        gradients = [torch.autograd.grad(z, theta, retain_graph=True) for z in logits.flatten()]
        rows = [torch.cat([part.flatten() for part in gradient]) for gradient in gradients]
        return torch.stack(rows).view(*logits.shape, -1)

    @cached_property
    def g(self) -> Tensor:
        """g(x, y) for each example and class: (N, C, P)."""
        return self.jacobian - weighted(self.p, self.jacobian).sum(1, keepdim=True)

    def at(self, labels: Tensor, values: Tensor) -> Tensor:
        """From values of shape (N, C, P), those of one label for each example: (N, P)."""
        return values[torch.arange(len(labels)), labels]

    @property
    def terms(self) -> Tensor:
        """EXACT's terms p(y|x) g(x, y)²: (N, C, P)."""
        return weighted(self.p, self.g**2)

    @property
    def batches(self) -> Tensor:
        """The true labels' gradients by batch, where b divides N: (N / b, b, P)."""
        return self.at(self.y, self.g).unflatten(0, (-1, self.b))


def weighted(weighting: Tensor, values: Tensor) -> Tensor:
    """A number for each example and class (N, C), times a vector for each (N, C, P)."""
    return weighting[:, :, None] * values


def make_case(sizes: list[int], count: int, batch: int, seed: int) -> Case:
    """A network with these layer sizes, and `count` examples. Tanh replaces ReLU, so that no gradient is 0."""
    generator = torch.Generator().manual_seed(seed)
    model = nn.Sequential(*(nn.Tanh() if isinstance(layer, nn.ReLU) else layer for layer in mlp(*sizes)))
    for p in model.parameters():
        p.data = (1.3 * torch.rand(p.shape, generator=generator) - 0.6).round(decimals=1)
    x = (4 * torch.rand(count, sizes[0], generator=generator) - 1.5).round(decimals=1)
    return Case(model, x, torch.arange(count).square().add(seed) % sizes[-1], batch)


RIGHT: dict[str, Callable[[Case], Tensor]] = {
    "exact": lambda c: flat(loops.exact(c.model, c.x)),
    "empirical": lambda c: flat(loops.empirical(c.model, c.x, c.y)),
    "batched": lambda c: flat(loops.batched(c.model, c.x, c.y, c.b)),
}
OTHER_FORMULAS: dict[str, Callable[[Case], Tensor]] = {
    "You summed over all the classes, which is EXACT.": RIGHT["exact"],
    "You used the true label, and squared each example's gradient, which is EMPIRICAL.": RIGHT["empirical"],
    "You squared after averaging over a batch, which is BATCHED.": RIGHT["batched"],
    "You used the most probable class, and an argmax is not a sample.": (lambda c: c.at(c.p.argmax(1), c.g**2).mean(0)),
    "You used only the true label, multiplied by its probability.": lambda c: c.at(c.y, c.terms).mean(0),
    "You squared each batch's sum, and not its mean.": lambda c: c.batches.sum(1).square().mean(0),
    "You squared the mean gradient of all the test's examples, although its loader has several batches.": (
        lambda c: c.at(c.y, c.g).mean(0) ** 2
    ),
    "You used only the first example of each batch.": lambda c: c.batches[:, 0].square().mean(0),
    "You added up the classes without their probabilities.": lambda c: c.g.square().sum(1).mean(0),
    "You took a plain mean over the classes.": lambda c: c.g.square().mean(1).mean(0),
    "You put p inside the square.": lambda c: weighted(c.p**2, c.g**2).sum(1).mean(0),
    "You took the gradient of p, not of log p.": lambda c: weighted(c.p**3, c.g**2).sum(1).mean(0),
    "You took the gradient of the logits, without log_softmax.": lambda c: weighted(c.p, c.jacobian**2).sum(1).mean(0),
    "You squared outside the sum over the classes.": lambda c: c.g.sum(1).square().mean(0),
    "You squared the gradient of Σ p log p, so the square is outside the sum over the classes.": (
        lambda c: weighted(c.p * c.p.log(), c.g).sum(1).square().mean(0)
    ),
}
# What is left of the sum if a loop ends early, if a line is outside its loop, or if `=` overwrites the total.
PARTS_OF_THE_SUM: dict[str, Callable[[Case], Tensor]] = {
    "the first class of the first example": lambda c: c.terms[0, 0],
    "the first class of each example": lambda c: c.terms[:, 0].sum(0),
    "the first example's classes": lambda c: c.terms[0].sum(0),
    "the first example": lambda c: c.at(c.y, c.g)[0] ** 2,
    "the first batch": lambda c: c.at(c.y, c.g).split(c.b)[0].sum(0) ** 2,
    "the last class of the last example": lambda c: c.terms[-1, -1],
    "the last class of each example": lambda c: c.terms[:, -1].sum(0),
    "the last example's classes": lambda c: c.terms[-1].sum(0),
    "the last example": lambda c: c.at(c.y, c.g)[-1] ** 2,
    "the last batch": lambda c: c.at(c.y, c.g).split(c.b)[-1].sum(0) ** 2,
}
DIVISORS: dict[str, Callable[[Case], int]] = {  # of the sum of the squares
    "You added the squares up without dividing.": lambda c: 1,
    "You divided by the number of batches.": lambda c: math.ceil(len(c.x) / c.b),
    "You divided by the number of examples.": lambda c: len(c.x),
    "You divided by the batch size.": lambda c: c.b,
    "You divided by N·C, the number of examples times the number of classes.": lambda c: c.p.numel(),
}


def result_of(answer: Answer, case: Case, prepare: Prepare | None = None, *more: object) -> Tensor:
    """The P entries of answer(model, loader, *more), for a copy of the case."""
    model = copy.deepcopy(case.model)
    if prepare is not None:
        prepare(model)
    result = attempt(answer, model, case.loader(), *more)
    if not all(map(torch.equal, model.parameters(), case.model.parameters())):
        raise Mistake("Your function changes the model's weights. It must leave them as they are.")
    try:
        return flat(by_name(result, model, "Your function"))
    except (TypeError, ValueError, FloatingPointError) as error:
        raise Mistake(str(error)) from None


def factor_in_words(results: Sequence[Tensor], expected: Sequence[Tensor], cases: Sequence[Case]) -> str:
    """A sentence that names the factor, if each result is a multiple of the right one. Otherwise ""."""
    factor = constant_factor(results, expected)
    if factor is not None:
        return f"Every entry is {as_multiple(factor)} the right one."
    factors = [constant_factor([got], [right]) for got, right in zip(results, expected, strict=True)]
    if None in factors:
        return ""
    factor, case = next((f, case) for f, case in zip(factors, cases, strict=True) if f and not same(f, 1))
    return f"In {case}, every entry is {as_multiple(factor)} the right one."


def worst_entry(results: Sequence[Tensor], expected: Sequence[Tensor], cases: Sequence[Case]) -> str:
    """A sentence on the entry that is furthest off, in the first case that is wrong."""
    got, right, case = next(row for row in zip(results, expected, cases, strict=True) if not same(row[0], row[1]))
    i = int((got - right).abs().argmax())
    owners = [name for name, p in case.model.named_parameters() for _ in range(p.numel())]
    return (
        f"Not quite. In {case}, you return {shown(got[i])} for an entry of {owners[i]}, but {shown(right[i])} is right."
    )


def is_multiple_of(formula: Callable[[Case], Tensor], results: Sequence[Tensor], cases: Sequence[Case]) -> bool:
    """Whether each result is the formula's, times any factor. So it does not matter what the answer divides by."""
    return all(constant_factor([got], [formula(case)]) for got, case in zip(results, cases, strict=True))


def wrong_terms(results: Sequence[Tensor], cases: Sequence[Case]) -> str:
    """A sentence on which terms the results hold, if they are known not to be the right ones. Otherwise ""."""
    if is_multiple_of(lambda case: flat(dict(case.model.named_parameters())).detach() ** 2, results, cases):
        return "You squared the weights themselves. Square their gradients, which `backward()` puts in `weight.grad`."
    for what, part in PARTS_OF_THE_SUM.items():
        if is_multiple_of(part, results, cases):
            if "first" in what:
                return f"Your result holds only {what}. Every loop must run to its end before the `return`."
            return f"Your result holds only {what}. Each term must be added to the total inside the loop that makes it."
    parameters = dict(cases[-1].model.named_parameters())
    entries = results[-1].split([weight.numel() for weight in parameters.values()])
    filled = [name for name, values in zip(parameters, entries, strict=True) if values.any()]
    if len(filled) == 1:
        return f"Only the parameter {filled[0]} has entries other than 0. Every parameter needs all of its terms."
    return ""


def diagnose(
    results: Sequence[Tensor], expected: Sequence[Tensor], cases: Sequence[Case], mistakes: Mapping[str, Answer]
) -> str:
    """What is known for sure about wrong results: their factor, and the mistake that gives them. It may be ""."""
    if not any(result.any() for result in results):
        return "Every entry is 0. Check that your loop adds each term to the tensors that you return."
    factor = factor_in_words(results, expected, cases)
    if not factor and all_zero(results, expected):
        return (
            "Every entry is 0, except for rounding. That happens if the square is outside the sum over the classes, "
            "since Σ p(y|x) g(x, y) = 0. Square each class's gradient before you add."
        )
    mistake = known_mistake(results, [[case] for case in cases], mistakes) or wrong_terms(results, cases)
    return f"{factor} {mistake}".strip()


def mistakes_for(kind: str) -> dict[str, Answer]:
    """For each message, the function of a Case that makes that mistake in place of the estimator `kind`."""
    mistakes: dict[str, Answer] = {f"{did} {DEFINITIONS[kind]}": wrong for did, wrong in OTHER_FORMULAS.items()}
    if kind == "sample":
        return mistakes

    def divided(divisor: Callable[[Case], int], case: Case) -> Tensor:
        count = len(case.batches) if kind == "batched" else len(case.x)
        return RIGHT[kind](case) * count / divisor(case)

    remedy = "Divide by the number of batches." if kind == "batched" else "Divide by N, the number of examples."
    for did, divisor in DIVISORS.items():
        mistakes[f"{did} {remedy}"] = partial(divided, divisor)
    return mistakes


def mark_estimator(answer: Answer, kind: str) -> None:
    """Raise a Mistake unless answer(model, loader) is the estimator `kind`, a key of DEFINITIONS."""
    if isinstance(answer, Estimator):
        answer = partial(fisher_diagonal, estimator=answer)
    cases = [make_case([1, 3], 4, 2, 1), make_case([3, 5, 4], 15, 5, 2), make_case([4, 3, 2], 12, 3, 3)]
    modes: set[bool] = set()

    def watch(model: nn.Module) -> None:
        model.register_forward_pre_hook(lambda module, _: modes.add(module.training))

    results = [result_of(answer, case, watch) for case in cases]
    if kind == "sample":
        check_sample(answer, cases, results)
    else:
        check_fixed(answer, kind, cases, results)
    if True in modes:
        raise Mistake("The numbers are right here, but you ran the model in train mode. Call model.eval() first.")


def check_fixed(answer: Answer, kind: str, cases: Sequence[Case], results: Sequence[Tensor]) -> None:
    """Mark an estimator that draws nothing, and so has one right result for each case."""
    expected = [RIGHT[kind](case) for case in cases]
    if all_same(results, expected):
        return
    mistakes = mistakes_for(kind)
    if not all_same([result_of(answer, case) for case in cases], results):
        raise Mistake(
            f"Your result changes from one call to the next, so something in it is random. {DEFINITIONS[kind]}"
        )
    cleared = [result_of(answer, case, clear_before_each_backward) for case in cases]
    if all_same(cleared, expected):
        raise Mistake(PILE_UP)
    finding = diagnose(results, expected, cases, mistakes)
    if finding:
        raise Mistake(finding)
    finding = diagnose(cleared, expected, cases, mistakes)
    if finding:
        raise Mistake(f"{PILE_UP} Also: {finding}")
    raise Mistake(f"{worst_entry(results, expected, cases)} {DEFINITIONS[kind]}")


def check_sample(answer: Answer, cases: Sequence[Case], results: Sequence[Tensor]) -> None:
    """Mark SAMPLE. No single result is right, so `audit` looks at the draws of many examples."""
    finding = known_mistake(results, [[case] for case in cases], mistakes_for("sample")) or wrong_terms(results, cases)
    if finding:
        raise Mistake(finding)
    report = audit(answer)
    if report.problem == PILE_UP:
        raise Mistake(PILE_UP)
    if (report.labels, report.squares) != ("sampled", "example"):
        raise Mistake(f"Not quite. Over many calls, your results must average to EXACT. {DEFINITIONS['sample']}")
    advice = report.advice("sampled")
    if advice:
        raise Mistake(" ".join(advice))


def signs_mistakes(signs: Mapping[Case, Tensor]) -> dict[str, Answer]:
    """As `mistakes_for`, for SIGNS with these signs (N, C) in each case."""

    def squares(case: Case, weighting: Tensor, gradients: Tensor) -> Tensor:
        """The square of each batch's signed sum: (batches, P)."""
        by_example = weighted(signs[case] * weighting, gradients).sum(1)
        return torch.stack([batch.sum(0) for batch in by_example.split(case.b)]) ** 2

    def right(case: Case) -> Tensor:
        return squares(case, case.p.sqrt(), case.g)

    def sizes(case: Case) -> Tensor:
        """The number of examples in each batch: (batches, 1)."""
        return torch.tensor([[len(batch)] for batch in case.x.split(case.b)])

    def divided(divisor: Callable[[Case], int], case: Case) -> Tensor:
        return right(case).sum(0) / divisor(case)

    remedy = "Divide by N, the number of examples in the whole data set."
    mistakes: dict[str, Answer] = {
        "√p must be held constant: detach() it.": (
            lambda c: squares(c, c.p.sqrt() * (1 + c.p.log() / 2), c.g).sum(0) / len(c.x)
        ),
        "You multiplied by p. The sum gets squared, so use √p.": lambda c: squares(c, c.p, c.g).sum(0) / len(c.x),
        "You left out √p. Multiply each term by it.": lambda c: squares(c, c.p**0, c.g).sum(0) / len(c.x),
        "You took the gradient of the logits, without log_softmax.": (
            lambda c: squares(c, c.p.sqrt(), c.jacobian).sum(0) / len(c.x)
        ),
        "You took the mean of a batch's terms. Take their sum.": (
            lambda c: (right(c) / (sizes(c) * c.p.shape[1]) ** 2).sum(0) / len(c.x)
        ),
        f"You divided each square by the size of its batch. {remedy}": lambda c: (right(c) / sizes(c)).sum(0),
        f"You divided by the size of the last batch. {remedy}": lambda c: right(c).sum(0) / sizes(c)[-1],
    }
    for did, divisor in DIVISORS.items():
        mistakes[f"{did} {remedy}"] = partial(divided, divisor)
    return mistakes


def result_and_signs(answer: Answer, case: Case, prepare: Prepare | None = None) -> tuple[Tensor, Tensor]:
    """The P entries of answer(model, loader, toss), and the signs (N, C) that it got. Each call gets the same ones."""
    generator = torch.Generator().manual_seed(len(case.x))
    tossed = []

    def toss(like: Tensor) -> Tensor:
        tossed.append(torch.randint(2, like.shape, generator=generator) * 2.0 - 1)
        return tossed[-1]

    result = result_of(answer, case, prepare, toss)
    if [signs.shape for signs in tossed] != [batch.shape for batch in case.p.split(case.b)]:
        raise Mistake("Call toss once for each batch, on its logits: each example and class needs its own sign.")
    return result, torch.cat(tossed)


def check_signs(answer: Answer) -> None:
    """Mark SIGNS. The answer gets its signs from a third argument, so we know them, and the right result."""
    cases = [make_case([2, 3], 5, 2, 1), make_case([3, 5, 4], 14, 5, 2)]
    results = []
    signs = {}
    for case in cases:
        result, signs[case] = result_and_signs(answer, case)
        results.append(result)
    expected = [flat(loops.signs(case.model, case.x, signs[case], case.b)) for case in cases]
    if all_same(results, expected):
        return
    if all_same([result_and_signs(answer, case, clear_before_each_backward)[0] for case in cases], expected):
        raise Mistake(PILE_UP)
    raise Mistake(diagnose(results, expected, cases, signs_mistakes(signs)) or worst_entry(results, expected, cases))
