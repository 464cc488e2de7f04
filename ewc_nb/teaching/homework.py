"""The tools that the homework's tests use."""

import builtins
import copy
import inspect
import os
import random
import sys
import traceback
from collections.abc import Callable, Sequence
from contextlib import redirect_stderr
from dataclasses import replace
from functools import partial
from types import FunctionType
from typing import Any

import torch
from IPython.core.getipython import get_ipython

from ewc_nb.auditing.readings import clear_before_each_backward
from ewc_nb.auditing.report import PILE_UP
from ewc_nb.engine.isolation import differentiable
from ewc_nb.lessons.exercises.fisher_checks import Case, diagnose, result_of
from ewc_nb.lessons.exercises.marking import Answer, Mistake, all_same, as_double


class TaskFailed(Exception):
    """A cross. Jupyter shows only its message, and nbgrader gives no points."""

    def _render_traceback_(self) -> list[str]:
        return [str(self)]


def run_test(test: Callable[..., None]) -> None:
    """Run a test that is named like `task_3a` on new random cases, and show a tick or a cross.

    The test sees only what it imports itself, and the notebook's variables that its arguments name.
    So no other variable of a student's can change it. A cross does not stop Run All.
    """
    task = test.__name__.replace("_", " ").capitalize()
    mistake = mistake_in(test)
    if mistake is None:
        print(f"✓ {task} passed.")
        return
    failure = TaskFailed(f"✗ {task}: {mistake}")
    shell: Any = get_ipython()
    if shell is None or "NBGRADER_EXECUTION" in os.environ:
        raise failure
    shell.showtraceback((TaskFailed, failure, None))


def mistake_in(test: Callable[..., None]) -> str | None:
    """Why the test fails, or None if it passes."""
    notebook = test.__globals__
    names = inspect.signature(test).parameters
    for name in names:
        if name not in notebook:
            return f"Not solved yet. You have not set `{name}`, or its cell did not run to the end."
    isolated = FunctionType(test.__code__, {"__builtins__": builtins})
    torch.seed()
    try:
        with redirect_stderr(sys.stdout), differentiable(torch.device("cpu")):  # a warning is no failure
            isolated(*(notebook[name] for name in names))
    except Exception as error:
        is_a_verdict = isinstance(error, AssertionError | Mistake) and str(error)
        message = str(error) if is_a_verdict else f"The test stopped at {error!r}."
        frames = traceback.walk_tb((error.__cause__ or error).__traceback__)
        own_lines = traceback.StackSummary.extract(pair for pair in frames if pair[0].f_globals is notebook)
        return f"{message} The line is `{own_lines[-1].line}`." if own_lines else message
    return None


def call_answer(function: Answer, *arguments: Any) -> Any:
    """Call a student's function on copies of the arguments, and check that it does not use ewc_nb."""
    used = []

    def watch(frame: Any, event: str, value: Any) -> None:
        if event == "call" and str(frame.f_globals.get("__name__")).startswith("ewc_nb."):
            used.append(frame.f_code.co_name)

    arguments = copy.deepcopy(arguments)
    sys.setprofile(watch)
    try:
        result = function(*arguments)
    finally:
        sys.setprofile(None)
    if used:
        raise Mistake(f"Your function calls `{used[0]}` from ewc_nb. Write the computation yourself.")
    if result is None:
        raise Mistake("Your function returns nothing. It is not solved yet, or a `return` is missing.")
    return result


def agree(found: Any, expected: Any, tolerance: float = 1e-3) -> bool:
    """Whether two numbers or vectors are equal but for rounding."""
    found = as_double(found).flatten()
    expected = as_double(expected).flatten()
    smallest = 1e-6 * expected.abs().max().item()
    return found.shape == expected.shape and torch.allclose(found, expected, rtol=tolerance, atol=smallest)


def mark_fisher(answer: Answer, right: Answer, cases: Sequence[Case]) -> None:
    """Raise a Mistake unless answer(model, loader) gives what `right` does. It names the slips that lesson 2b names."""
    expected = [result_of(right, case) for case in cases]
    results = [result_of(partial(call_answer, answer), case) for case in cases]
    if all_same(results, expected):
        return
    if all_same([result_of(answer, case, clear_before_each_backward) for case in cases], expected):
        raise Mistake(PILE_UP)
    finding = diagnose(results, expected, cases, mistakes={})
    if finding:
        raise Mistake(finding)
    if not all_same([result_of(answer, case) for case in cases], results):
        raise Mistake("Your result changes from one call to the next, but theirs does not.")
    if not all_same([result_of(answer, replace(case, b=1)) for case in cases], results):
        raise Mistake("Your result depends on the loader's batch size, but theirs does not.")
    raise Mistake("Your result is not a multiple of theirs. Look again at the class, and at what is squared.")


def numbers_of(student_id: object) -> tuple[int, float, float, int]:
    """The seed, weight, input and count that belong to a student ID."""
    text = str(student_id).strip().lower()
    if not text:
        raise Mistake("Fill in your student ID first.")
    own = random.Random(text)
    seed = own.randrange(1000, 10**9)
    return seed, round(own.uniform(0.2, 0.6), 2), round(own.uniform(1.5, 3), 2), own.randint(1, 6)
