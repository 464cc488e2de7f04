"""Mark an answer on several cases. A mistake is only named if the answer makes it on all of them."""

import copy
import inspect
import math
import re
import traceback
from collections.abc import Callable, Mapping, Sequence
from numbers import Real
from typing import Any

import numpy as np
import torch
from torch import Tensor

Answer = Callable[..., Any]
PLAINER_ERRORS = {  # for a pattern in an error of torch, NumPy or Python, what it means here
    r"bitwise_xor|for \^": "In Python, `^` is not a power. For a square, use `**`, as in `x**2`.",
    "only for scalar outputs": "You take the gradient of several numbers. Choose one, or add them up with `.sum()`.",
}
MULTIPLES = {-1: "the negative of", 1 / 4: "a quarter of", 1 / 3: "a third of", 1 / 2: "half of", 2: "twice"}


class Mistake(Exception):
    """The answer is wrong, and this says how. Any other exception but `Unsolved` is the check's own."""


class Unsolved(Exception):
    """The answer reached the handout's stub. The message is the name of the function that holds it."""


def shown(value: Any) -> str:
    """A value as text, with four digits and without torch's wrapping."""
    if isinstance(value, Tensor):
        return shown(value.tolist())
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{key!r}: {shown(part)}" for key, part in value.items()) + "}"
    if isinstance(value, list | tuple):
        return "[" + ", ".join(map(shown, value)) + "]"
    return f"{value:.4g}" if isinstance(value, float) else str(value)


def function_with_stub(error: Exception, answer: Answer) -> str | None:
    """The name of the student's own function whose bare `raise NotImplementedError` this is, or else None.

    torch raises the same error, with a message for x^2 and without one for Categorical.rsample.
    """
    if type(error) is not NotImplementedError or error.args:
        return None
    frame, _ = list(traceback.walk_tb(error.__traceback__))[-1]
    function = getattr(answer, "func", answer)  # a partial keeps its function in `func`
    students_module = getattr(function, "__module__", "__main__")  # a lecturer's test may take a dict of functions
    return frame.f_code.co_name if frame.f_globals.get("__name__") == students_module else None


def attempt(answer: Answer, *args: Any, given: str = "") -> Any:
    """Call the student's function. `given` describes the arguments, for the message if it raises."""
    try:
        result = answer(*args)
    except Exception as error:
        name = function_with_stub(error, answer)
        if name is not None:
            raise Unsolved(name) from None
        for pattern, meaning in PLAINER_ERRORS.items():
            if re.search(pattern, str(error)):
                raise Mistake(meaning) from error
        raised = f"{type(error).__name__}: {error}" if str(error) else type(error).__name__
        raise Mistake(f"Your function raised {raised}" + (f" (given {given})" if given else "")) from error
    if result is None:
        raise Mistake("Your function returns nothing. Is a `return` missing?")
    return result


def mark_with_test(test: Callable[[Any], Any], answer: Any) -> None:
    """Mark an answer with a lecturer's own test, which asserts. One that returns False has failed too."""
    try:
        verdict = test(answer)
    except Exception as error:
        name = function_with_stub(error, answer)
        if name is not None:
            raise Unsolved(name) from None
        last = traceback.extract_tb(error.__traceback__)[-1]
        if isinstance(error, AssertionError):
            raise Mistake(str(error) or f"This does not hold: `{last.line}`") from error
        raise Mistake(f"`{last.name}` raised {type(error).__name__}: {error}") from error
    if verdict is not None and not verdict:
        raise Mistake("Not quite.")


def as_number(result: Any) -> float:
    """A number, or an array of one element, as a float. Anything else is a Mistake."""
    if isinstance(result, Tensor | np.ndarray):
        if np.prod(result.shape) != 1:
            raise Mistake(
                f"You return an array of shape {tuple(result.shape)}, but the answer is one number. "
                "Where the formula adds up entries, use `.sum()`."
            )
        result = result.item()
    if not isinstance(result, Real):
        raise Mistake(f"You return a {type(result).__name__}, but the answer is one number.")
    return float(result)


def call_with_numbers(answer: Answer, case: Sequence[Any], given: str) -> Any:
    """Call with plain numbers, and if that raises, with tensors in their place: a right answer may need either."""
    try:
        return attempt(answer, *copy.deepcopy(case), given=given)
    except Mistake as first:
        tensors = [torch.tensor(value) if isinstance(value, Real) else value for value in copy.deepcopy(case)]
        try:
            return attempt(answer, *tensors, given=given)
        except Mistake as second:
            raise (second if any(isinstance(value, float) for value in case) else first) from None


def as_double(value: Any) -> Tensor:
    """A number or a tensor in float64, without its gradient."""
    return torch.as_tensor(value, dtype=torch.float64).detach()


def same(got: Any, right: Any) -> bool:
    """Whether two numbers, or two tensors, agree to about three digits."""
    got = as_double(got)
    right = as_double(right)
    return bool(((got - right).abs() <= 1e-3 * right.abs() + 1e-5 * right.abs().max()).all())


def all_same(results: Sequence[Any], expected: Sequence[Any]) -> bool:
    """Whether the results agree with the expected ones on every case."""
    return all(same(got, right) for got, right in zip(results, expected, strict=True))


def all_zero(results: Sequence[Any], expected: Sequence[Any]) -> bool:
    """Whether the results are zero but for rounding, measured against the size of the expected ones."""
    pairs = zip(results, expected, strict=True)
    return all(as_double(got).abs().max() <= 1e-5 * as_double(right).abs().max() for got, right in pairs)


def constant_factor(results: Sequence[Any], expected: Sequence[Any]) -> float | None:
    """The one factor, other than 0, by which every result differs from the expected one. None if there is none."""
    got = as_double(results[0])
    right = as_double(expected[0])
    factor = float((got * right).sum() / right.square().sum())
    if factor == 0 or not math.isfinite(factor):
        return None
    return factor if all_same(results, [factor * value for value in expected]) else None


def as_multiple(factor: float) -> str:
    """A factor as the words that go before "the right one", such as "a third of" or "100 times"."""
    for multiple, words in MULTIPLES.items():
        if same(factor, multiple):
            return words
    if 0 < factor < 0.5 and same(1 / factor, round(1 / factor)):
        return f"1/{round(1 / factor)} of"
    return f"{factor:.4g} times"


def known_mistake(results: Sequence[Any], cases: Sequence[Sequence[Any]], mistakes: Mapping[str, Answer]) -> str:
    """The text of the first mistake that gives these results on all the cases, or "" if none does."""
    for text, wrong in mistakes.items():
        if all_same(results, [wrong(*case) for case in cases]):
            return text
    return ""


def mark_numbers(
    numbers: Sequence[float],
    cases: Sequence[Sequence[Any]],
    right: Answer,
    mistakes: Mapping[str, Answer],
    if_zero: str = "",
) -> None:
    """Raise a Mistake unless the answer's number for each case is right. The other arguments are those of `mark`."""
    expected = [as_number(right(*case)) for case in cases]
    if all_same(numbers, expected):
        return
    if all_zero(numbers, expected):
        raise Mistake(f"Your result is 0 in every test. {if_zero}".strip())
    explanation = known_mistake(numbers, cases, mistakes)
    if not explanation:
        i = next(i for i in range(len(cases)) if not same(numbers[i], expected[i]))
        given = described(cases[i], right)
        explanation = f"For {given}, you return {shown(numbers[i])}, but {shown(expected[i])} is right."
    factor = constant_factor(numbers, expected)
    verdict = "Not quite." if factor is None else f"Your result is always {as_multiple(factor)} the right one."
    raise Mistake(f"{verdict} {explanation}")


def described(case: Sequence[Any], right: Answer) -> str:
    """A case as "w = 0.7, x = 1.3", under the names of `right`'s arguments."""
    names = inspect.signature(right).parameters
    return ", ".join(f"{name} = {shown(value)}" for name, value in zip(names, case, strict=True))


def mark(
    answer: Answer, cases: Sequence[Sequence[Any]], right: Answer, mistakes: Mapping[str, Answer], if_zero: str = ""
) -> None:
    """Mark an answer that returns a number. A wrong one raises a Mistake.

    right: the solution, which takes a case's values as the answer does.
    mistakes: for each message, a function that makes that mistake.
    if_zero: a hint for a result that is always 0. Many mistakes give 0, so it must not assert any one of them.
    """
    numbers = [as_number(call_with_numbers(answer, case, described(case, right))) for case in cases]
    mark_numbers(numbers, cases, right, mistakes, if_zero)


def tensors_in(arguments: Sequence[Any]) -> list[Tensor]:
    """The tensors among these arguments, and those in their dicts."""
    values = [part for value in arguments for part in (value.values() if isinstance(value, Mapping) else [value])]
    return [value for value in values if isinstance(value, Tensor)]


def gradient_of(penalty: Answer, case: Sequence[Any]) -> Tensor:
    """The gradient that training would get from this penalty for its first argument, as one vector."""
    arguments = copy.deepcopy(case)
    weights = tensors_in(arguments[:1])
    value = attempt(penalty, *arguments)
    if not all(map(torch.equal, tensors_in(arguments), tensors_in(case))):
        raise Mistake("The value is right, but your function changes its arguments, so its next call would be wrong.")
    if isinstance(value, Tensor) and value.requires_grad:
        try:
            value.backward()
        except RuntimeError as error:
            raise Mistake(f"The value is right, but `backward()` fails on it: {error}") from error
    return torch.cat([(torch.zeros_like(w) if w.grad is None else w.grad).flatten() for w in weights])


def mark_penalty(answer: Answer, cases: Sequence[Sequence[Any]], right: Answer, mistakes: Mapping[str, Answer]) -> None:
    """As `mark`, and then compare the gradient for the first argument, which is all that training takes from it."""
    mark(answer, cases, right, mistakes)
    first = next(iter(inspect.signature(right).parameters))
    advice = f"Compute it from `{first}` with torch operations alone, without item(), detach() or torch.tensor(...)."
    for case in cases:
        gradient = gradient_of(answer, case)
        if not gradient.any():
            raise Mistake(
                f"The value is right, but it gives `{first}` no gradient, so it cannot affect training. {advice}"
            )
        if not same(gradient, gradient_of(right, case)):
            raise Mistake(f"The value is right, but its gradient with respect to `{first}` is not. {advice}")
