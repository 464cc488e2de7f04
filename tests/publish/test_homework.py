"""The homework's tests on right and wrong answers, and a class through real nbgrader by the instructor's guide."""

import copy
import os
import re
import shlex
import subprocess
import sysconfig
from types import SimpleNamespace

import nbformat
import pandas as pd
import pytest
import torch
from nbformat.v4 import new_code_cell
from nbgrader.preprocessors import ClearSolutions
from traitlets.config import Config

from ewc_nb.lessons.exercises.unknown import unknown_fisher
from ewc_nb.publish.course_files import LESSONS
from ewc_nb.publish.handout import NBGRADER_CONFIG, copy_lessons
from ewc_nb.teaching.homework import TaskFailed, numbers_of
from helpers import ROOT

SOURCE = nbformat.read(LESSONS / "homework/fisher.ipynb", 4)
BEGIN = "### BEGIN SOLUTION\n"
ALSO_RIGHT = [  # an answer cell, a part of its solution, and what a student writes in its place
    ("one-weight", "exact_w = rate * x_1**2", "exact_w = float(f'{rate * x_1**2:.3g}')"),
    ("version", "return fisher", "return {name: f.double().numpy() for name, f in reversed(fisher.items())}"),
    ("shape", "return lam * ratios.min().item(), lam * ratios.max().item()", "a *= lam\n    return (a / b).aminmax()"),
]
KL = "rate * (math.exp(0.5 * x_1) - 1 - 0.5 * x_1)"
MEAN = "(precision_a * theta_a + precision_b * theta_b) / precision"
GRADIENTS = "torch.autograd.grad(loss, list(theta.values()))"
WRONG = [  # the same, and what the test must say
    ("one-weight", "rate * x_1**2", "rate * x_1", "gets squared too"),
    ("one-weight", "rate * x_1**2", "rate", "has a factor x"),
    ("one-weight", "rate * x_1**2", "-1", "exact_w is not right"),
    ("one-weight", "(y_1 - rate) ** 2 * x_1**2", "(y_1 - rate) * x_1", "Square it"),
    ("one-weight", KL, "exact_w / 8", "the expansion"),
    ("one-weight", KL, "rate * (math.exp(0.5 * x_1) * (0.5 * x_1 - 1) + 1)", "Swap them"),
    ("one-weight", "kl_w =", "kl =", "You have not set `kl_w`"),
    ("laplace", "precision_b - alpha", "precision_b", "prior twice"),
    ("laplace", "precision_b - alpha", "precision_b - 2 * alpha", "leave out the prior"),
    ("laplace", "precision**-0.5", "1 / precision", "variances"),
    ("laplace", "precision**-0.5", "precision", "precisions"),
    ("laplace", "mean, precision**-0.5", "precision**-0.5, mean", "means first"),
    ("laplace", MEAN, "(theta_a + theta_b) / 2", "halfway"),
    ("laplace", MEAN, "theta_a", "means are not right"),
    ("laplace", "n_b * fisher_b", "n_b * fisher", "stopped at NameError"),
    ("shape", "a / b", "a.sum() / b.sum()", "two values are equal"),
    ("shape", "a / b", "b / a", "swapped a and b"),
    ("shape", "a / b", "a / b / lam", "left out λ"),
    ("shape", "lam * ratios.min()", "lam * ratios.mean()", "smallest value is wrong"),
    ("version", " / len(x)", " / 2 / len(x)", "half of the right one"),
    ("version", "argmax", "argmin", "not a multiple of theirs"),
    ("version", "x.split(8)", "x.split(loader.batch_size)", "depends on the loader's batch size"),
    ("version", "in x.split(8)", "in x[torch.randperm(len(x))].split(8)", "from one call to the next"),
    ("version", GRADIENTS, "loss.backward() or [weight.grad for weight in theta.values()]", "zero_grad"),
    ("version", "return fisher", "", "returns nothing"),
    ("version", "return fisher", "return 1.0", "must return tensors by name"),
    ("version", BEGIN, BEGIN + "    return their_fisher(model, loader)\n", "from ewc_nb"),
]
# A student's own variables, which have the names of the tests' tools and of Python's.
SHADOWS = "agree = call_answer = numbers_of = run_test = random = copy = sys = set = any = print = float = None"
HIDDEN_TEST = """### BEGIN HIDDEN TESTS
secret = my_version(nn.Linear(1, 2), DataLoader(TensorDataset(torch.ones(8, 1), torch.zeros(8))))
### END HIDDEN TESTS
"""
IMPATIENT = """
c.Execute.timeout_func = lambda cell: 2 if "# hangs" in cell.source else 300
c.Execute.shutdown_kernel = "immediate"
"""


def cells_by_id(notebook):
    return {cell.id: cell for cell in notebook.cells if "nbgrader" in cell.metadata}


CELLS = cells_by_id(SOURCE)
SOLVED = {name: cell.source for name, cell in CELLS.items() if cell.metadata.nbgrader.solution}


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
    run_its_test(name, changed(name, old, new) + "\n" + SHADOWS)
    assert "✓ Task" in capsys.readouterr().out


@pytest.mark.parametrize(("name", "old", "new", "message"), WRONG, ids=[f"{case[0]}: {case[3]}" for case in WRONG])
def test_a_wrong_or_borrowed_answer_fails_with_its_reason(name, old, new, message):
    with pytest.raises(TaskFailed, match=message):
        run_its_test(name, changed(name, old, new))


def test_run_all_goes_through_the_unsolved_homework(monkeypatch):
    config = Config()
    exec(NBGRADER_CONFIG, {"get_config": lambda: config})
    unsolved, _ = ClearSolutions(config=config).preprocess(copy.deepcopy(SOURCE), {})
    shown = []
    jupyter = SimpleNamespace(showtraceback=lambda error: shown.append(str(error[1])))
    monkeypatch.setattr("ewc_nb.teaching.homework.get_ipython", lambda: jupyter)
    exec("\n".join(cell.source for cell in unsolved.cells if cell.cell_type == "code"), {})
    assert ["not solved yet" in message.lower() for message in shown] == [True] * len(points("code"))


def test_no_student_observes_a_count_that_the_model_cannot_fit():
    assert {numbers_of(f"s{k}")[3] for k in range(100)} == {1, 2, 3, 4, 5, 6}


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


def filled_in(folder, answers):
    """The released notebook, with this source in each of these cells."""
    notebook = nbformat.read(folder / "release/fisher/fisher.ipynb", 4)
    for name, source in answers.items():
        cells_by_id(notebook)[name].source = source
    return notebook


def place_of(notebook, name):
    return [cell.id for cell in notebook.cells].index(name)


def untidy_but_right(folder):
    notebook = filled_in(folder, SOLVED)
    cells = cells_by_id(notebook)
    warns = "import logging, os\n    logging.warning('Careful')\n    os.write(2, b'Careful')\n    ratios = a / b"
    cells["shape"].source = changed("shape", "ratios = a / b", warns)
    cells["prediction"].source += "\n" + SHADOWS
    cells["version"].metadata.nbgrader = {"grade_id": "version"}
    notebook.cells[place_of(notebook, "laplace")] = new_code_cell(cells["laplace"].source)
    for name in ("imports", "one-weight-test", "laplace-test", "shape-reason"):
        del notebook.cells[place_of(notebook, name)]
    for name, source in {"one-weight": "print(rate)", "shape-test": "1 / 0", "derivation": "YOUR ANSWER HERE"}.items():
        pasted = copy.deepcopy(cells[name])
        pasted.update(id=f"{name}-pasted", source=source)
        notebook.cells.insert(place_of(notebook, name) + 1, pasted)
    return nbformat.writes(notebook)


def wrong_and_unruly(folder):
    answers = {
        "identity": "student_id = 20261234",
        "laplace": SOLVED["laplace"],
        "one-weight": changed("one-weight", "rate * x_1**2", "rate * x_1"),
        "shape": "import time\nwhile True: print('.' * 10**5); time.sleep(0.01)  # hangs",
        "shape-test": "pass",
        "version": changed("version", "return fisher", "raise ValueError('<b>')"),
    }
    notebook = filled_in(folder, answers)
    cells_by_id(notebook)["sweep-test"].metadata.tags = ["skip-execution"]
    deaf = "import signal\nsignal.signal(signal.SIGINT, signal.SIG_IGN)\nwhile True: pass  # hangs"
    # At the top, so that the runs that they end have not yet imported torch.
    notebook.cells[:0] = [new_code_cell(code) for code in ("import os; os._exit(1)", "exit()", deaf)]
    return nbformat.writes(notebook)


@pytest.mark.slow
def test_a_class_from_release_to_feedback(tmp_path):
    guide = (ROOT / "docs/teaching.md").read_text("utf-8").partition("## Graded homework")[2]
    lines = re.search(r"```sh\n(.*?)```", guide, re.DOTALL)[1].splitlines()
    commands = filter(None, (shlex.split(line, comments=True) for line in lines))
    write, (_, name), generate, autograde, _, feedback, export = commands
    folder = tmp_path / name
    env = os.environ | {"PATH": sysconfig.get_path("scripts") + os.pathsep + os.environ["PATH"]}

    def run(command, cwd=folder, status=0):
        done = subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True)
        assert done.returncode == status, done.stderr
        return done.stderr

    copy_lessons(tmp_path / "my-course")
    own = copy.deepcopy(SOURCE)
    cells_by_id(own)["version-test"].source = HIDDEN_TEST + CELLS["version-test"].source
    nbformat.write(own, tmp_path / "my-course/homework/fisher.ipynb")
    run(write, tmp_path)
    with (folder / "nbgrader_config.py").open("a") as config:
        config.write(IMPATIENT)
    run(generate)
    released = (folder / "release/fisher/fisher.ipynb").read_text("utf-8")
    assert not re.search("BEGIN SOLUTION|argmax|A full answer", released)

    files = {"blank": "", "cut": released[:1000], "right": untidy_but_right(folder), "wrong": wrong_and_unruly(folder)}
    for student, text in files.items():
        (folder / "submitted" / student / "fisher").mkdir(parents=True)
        (folder / "submitted" / student / "fisher/fisher.ipynb").write_text(text, "utf-8")
    log = run(autograde, status=1)
    assert re.findall(r"error processing assignment 'fisher' for student '(\w+)'", log) == ["blank", "cut"]
    assert "The cell '3a-merged-posterior' is missing from the submission of right" in log
    assert "The cell 'one-weight' has a copy in the submission of right" in log
    assert log.count("of wrong ended the kernel") == 2
    assert log.count("of wrong did not finish") == 2
    run(feedback)
    run(export)

    marks = pd.read_csv(folder / "grades.csv", index_col="student_id")
    assert marks.score.to_dict() == {"blank": 0, "cut": 0, "right": 50, "wrong": points("code")["laplace-test"]}
    assert set(marks.max_score) == {100}
    said = {name: (folder / f"feedback/{name}/fisher/fisher.html").read_text("utf-8") for name in ("right", "wrong")}
    assert said["right"].count("<th>Task</th>") == 1
    assert said["right"].count("To the marker") == 8
    assert "1a derivation</a></td><td>0 / 12</td><td></td>" in said["right"]  # and not "No response."
    assert "1b three values</a></td><td>0 / 6</td><td>✗ Task 1b: In exact_w" in said["wrong"]
    assert "5a your version</a></td><td>0 / 16</td><td>ValueError: &lt;b&gt;" in said["wrong"]
    assert not re.search("secret|most recent call", said["wrong"])
    assert len({re.search(r"my_seed = (\d+)", page)[1] for page in said.values()}) == 2
