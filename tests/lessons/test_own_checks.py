"""`check` with a lecturer's own test."""

from unittest.mock import Mock

import pytest
import torch

from ewc_nb.course import check


def squares(answer):
    assert answer(3) == 9, "3² is 9, and <b> is text."
    assert answer(-2) > 0


def not_solved(x):
    raise NotImplementedError


@pytest.mark.parametrize(
    ("test", "answer", "state", "words"),
    [
        (squares, lambda x: x * x, "right", "Correct"),
        (squares, lambda x: 2 * x, "wrong", "3² is 9"),
        (squares, lambda x: 3 * x, "wrong", "-6 > 0"),  # pytest writes a message into the bare assert
        (squares, lambda x: x / 0, "wrong", "ZeroDivisionError"),
        (squares, not_solved, "unsolved", "`not_solved`"),
        (squares, lambda x: not_solved(x), "unsolved", "`not_solved`"),
        (squares, lambda x: torch.tensor(3.0) ^ 2, "wrong", "raised"),  # torch's own NotImplementedError
        (lambda answer: answer == 0.25, 0.25, "right", "Correct"),
        (lambda answer: answer == 0.25, 0.5, "wrong", "Not quite"),
        (lambda answer: answer == 0.25, torch.tensor(0.5), "wrong", "Not quite"),
    ],
)
def test_it_gives_a_tick_a_cross_or_not_solved_yet(test, answer, state, words):
    feedback = check(test, answer)
    assert feedback.state == state
    assert words in feedback.text
    assert "<b>" not in feedback._repr_html_()


def test_under_nbgrader_an_unsolved_exercise_shows_an_error_and_so_gets_no_points(monkeypatch):
    jupyter = Mock()
    monkeypatch.setattr("ewc_nb.lessons.exercises.checks.get_ipython", lambda: jupyter)
    monkeypatch.setattr("ewc_nb.lessons.exercises.checks.unattended", lambda: True)
    check(squares, not_solved)
    jupyter.showtraceback.assert_not_called()
    monkeypatch.setenv("NBGRADER_EXECUTION", "autograde")
    check(squares, not_solved)
    jupyter.showtraceback.assert_called_once()
