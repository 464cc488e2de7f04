"""The homework's tests on right and wrong answers, and a class through real nbgrader by the instructor's guide."""

import os
import re
import shlex
import subprocess
import sysconfig

import nbformat
import pandas as pd
import pytest
import torch
from nbformat.v4 import new_code_cell

from ewc_nb.lessons.exercises.unknown import unknown_fisher
from ewc_nb.publish.course_files import LESSONS
from ewc_nb.publish.handout import copy_lessons
from helpers import ROOT

SOURCE = nbformat.read(LESSONS / "homework/fisher.ipynb", 4)
BEGIN = "### BEGIN SOLUTION\n"
ALSO_RIGHT = [  # an answer cell, a part of its solution, and what a student writes in its place
    ("one-weight", "exact_w = rate * x_1**2", "exact_w = float(f'{rate * x_1**2:.3g}')"),
    ("version", "return fisher", "return {name: f.double().numpy() for name, f in reversed(fisher.items())}"),
    ("shape", "return lam * ratios.min().item(), lam * ratios.max().item()", "a *= lam\n    return (a / b).aminmax()"),
]
WRONG = [  # the same, and what the test must say
    ("one-weight", "rate * x_1**2", "rate * x_1", "exact_w is not right"),
    ("one-weight", "rate * (math.exp(0.5 * x_1) - 1 - 0.5 * x_1)", "exact_w / 8", "kl_w is not right"),
    ("laplace", "precision_b - alpha", "precision_b", "prior twice"),
    ("laplace", "precision**-0.5", "1 / precision", "variances"),
    ("laplace", "(precision_a * theta_a + precision_b * theta_b) / precision", "(theta_a + theta_b) / 2", "means"),
    ("shape", "a / b", "a.sum() / b.sum()", "smallest value is wrong"),
    ("version", " / len(x)", "", "right shape, but another scale"),
    ("version", "argmax", "argmin", "another shape"),
    ("version", "x.split(8)", "x.split(loader.batch_size)", "batches of 16, your result has another shape"),
    ("version", "return fisher", "", "returns nothing"),
    ("version", "return fisher", "return list(fisher.values())", "Return a dict"),
    ("version", BEGIN, BEGIN + "    return their_fisher(model, loader)\n", "from ewc_nb"),
]


def cells_by_id(notebook):
    return {cell.metadata.nbgrader.grade_id: cell for cell in notebook.cells if "nbgrader" in cell.metadata}


CELLS = cells_by_id(SOURCE)


def points(kind):
    graded = {name: cell for name, cell in CELLS.items() if cell.metadata.nbgrader.grade}
    return {name: cell.metadata.nbgrader.points for name, cell in graded.items() if cell.cell_type == kind}


def changed(name, old, new):
    assert old in CELLS[name].source
    return CELLS[name].source.replace(old, new)


def run_its_test(name, answer):
    variables = {}
    for code in [*(CELLS[given].source for given in ("imports", "identity", "numbers", "their-fisher")), answer]:
        exec(code, variables)
    exec(CELLS[f"{name}-test"].source, variables)


def test_the_rubric_the_tasks_and_nbgrader_give_the_same_points():
    rubric = re.findall(r"^\| (\d)\..*?\| (\d+) \| *(\d*) *\|(.*)\|", SOURCE.cells[0].source, re.MULTILINE)
    found = {(part, kind): 0 for part, *_ in rubric for kind in ("code", "markdown")}
    for cell in CELLS.values():
        task = re.search(r"\*\*(\d)[a-z] \((\d+) points\)", cell.source)
        if task:
            part, announced = task[1], int(task[2])
        if cell.metadata.nbgrader.grade:
            assert cell.metadata.nbgrader.points == announced
            found[part, cell.cell_type] += announced
    for part, by_tests, by_marker, criteria in rubric:
        assert found[part, "code"] == int(by_tests)
        assert found[part, "markdown"] == int(by_marker or 0) == sum(map(int, re.findall(r"\((\d+)\)", criteria)))
    assert (sum(points("code").values()), sum(points("markdown").values())) == (50, 50)


@pytest.mark.parametrize(("name", "old", "new"), ALSO_RIGHT, ids=[case[0] for case in ALSO_RIGHT])
def test_another_right_answer_passes_and_is_told_so(capsys, name, old, new):
    run_its_test(name, changed(name, old, new))
    assert "✓ Task" in capsys.readouterr().out


@pytest.mark.parametrize(("name", "old", "new", "message"), WRONG, ids=[f"{case[0]}: {case[3]}" for case in WRONG])
def test_a_wrong_or_borrowed_answer_fails_with_its_reason(name, old, new, message):
    with pytest.raises(AssertionError, match=message):
        run_its_test(name, changed(name, old, new))


def test_no_student_observes_a_count_that_the_model_cannot_fit():
    variables = {}
    exec(CELLS["imports"].source, variables)
    assert {variables["numbers_of"](f"s{k}")[3] for k in range(100)} == {1, 2, 3, 4, 5, 6}


def test_the_model_answers_experiments_tell_the_36_unknown_functions_apart():
    model = torch.nn.Linear(1, 3)
    model.weight.data = torch.zeros(3, 1)
    model.bias.data = torch.tensor([0.2, 0.5, 0.3]).log()  # so class 0 is the least probable, and class 2 is in between

    def findings(function):
        def on_copies(count):
            return function(model, [(torch.ones(count, 1), torch.full((count,), 2))])["bias"]

        def cancels_at(place):  # with the opposite input at place 0
            x = torch.zeros(16, 1)
            x[0], x[place] = 1, -1
            return function(model, [(x, torch.full((16,), 2))])["weight"].max() < 1e-9

        one = on_copies(1)
        label = int(one.argmax())
        size = next(place for place in range(1, 16) if not cancels_at(place))
        return label, size, round((on_copies(size) / one).mean().log2().item())

    assert len({findings(unknown_fisher(seed)) for seed in range(250)}) == 36


def submit(folder, student, answers, deleted=()):
    """answers: the source of each answer cell that the student has filled in."""
    notebook = nbformat.read(folder / "release/fisher/fisher.ipynb", 4)
    cells = cells_by_id(notebook)
    for name, source in answers.items():
        cells[name].source = source
    for name in deleted:
        place = notebook.cells.index(cells[name])
        is_answer = cells[name].cell_type == "code" and cells[name].metadata.nbgrader.solution
        notebook.cells[place : place + 1] = [new_code_cell(cells[name].source)] if is_answer else []
    (folder / "submitted" / student / "fisher").mkdir(parents=True)
    nbformat.write(notebook, folder / "submitted" / student / "fisher/fisher.ipynb")


@pytest.mark.slow
def test_a_class_from_release_to_feedback(tmp_path):
    guide = (ROOT / "docs/teaching.md").read_text("utf-8").partition("## Graded homework")[2]
    lines = re.search(r"```sh\n(.*?)```", guide, re.DOTALL)[1].splitlines()
    commands = filter(None, (shlex.split(line, comments=True) for line in lines))
    write, (_, name), generate, autograde, _, feedback, export = commands
    folder = tmp_path / name
    env = os.environ | {"PATH": sysconfig.get_path("scripts") + os.pathsep + os.environ["PATH"]}

    def run(command, cwd=folder):
        done = subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stderr

    copy_lessons(tmp_path / "my-course")
    run(write, tmp_path)
    run(generate)
    released = (folder / "release/fisher/fisher.ipynb").read_text("utf-8")
    assert not re.search("BEGIN SOLUTION|argmax|A full answer", released)

    solved = {name: cell.source for name, cell in CELLS.items() if cell.metadata.nbgrader.solution}
    warns = "import logging, os\n    logging.warning('Careful')\n    os.write(2, b'Careful')\n    ratios = a / b"
    right = solved | {"shape": changed("shape", "ratios = a / b", warns)}
    submit(folder, "right", right, deleted=["imports", "one-weight-test", "laplace", "laplace-test", "shape-reason"])
    wrong = {name: changed(name, old, new) for name, old, new, _ in WRONG if name != "laplace"}
    edits = {"identity": "student_id = 20261234", "sweep": "", "prediction": "", "shape-test": "pass"}
    submit(folder, "wrong", solved | wrong | edits)
    submit(folder, "empty", {})
    assert "The cell 'exact-test' is missing from the submission of right" in run(autograde)
    run(feedback)
    run(export)

    marks = pd.read_csv(folder / "grades.csv", index_col="student_id")
    assert marks.score.to_dict() == {"right": 50, "wrong": points("code")["laplace-test"], "empty": 0}
    assert set(marks.max_score) == {100}
    said = {name: (folder / f"feedback/{name}/fisher/fisher.html").read_text("utf-8") for name in ("right", "wrong")}
    assert len(re.findall(r"✓ Task \d\w passed", said["right"])) == len(points("code"))
    assert said["right"].count("To the marker") == 5
    assert len({re.search(r"my_seed = (\d+)", page)[1] for page in said.values()}) == 2
