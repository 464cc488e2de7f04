import random
import re
import symtable
from collections import Counter

import nbformat
import pytest

from ewc_nb.lessons.exercises.checks import CHECKS
from ewc_nb.publish.handout import lessons, read_lesson
from helpers import ROOT, lesson
from running import assert_clean, assert_shows_its_live_sweep, assert_solved, execute, outputs_of, verdicts

each_lesson = pytest.mark.parametrize("path", lessons(), ids=lambda path: path.stem)
SHORT = {"seeds": 1, "estimators": ["exact"], "lambdas": [1e5]}


def slow_if_an_elective(path):
    return pytest.param(path, id=path.stem, marks=pytest.mark.slow if path.name >= "06" else ())


def with_claims(path, solutions):
    """The lesson, and a last cell that hands its variables to `live_claims` in its file under claims/."""
    notebook = read_lesson(path, solutions)
    claims = ROOT / "tests/lessons/claims" / f"test_{path.stem}.py"
    source = f"""
import runpy as _runpy, sys as _sys
_sys.path.append({str(ROOT / "tests")!r})
_runpy.run_path({str(claims)!r})["live_claims"](dict(globals()))"""
    notebook.cells.append(nbformat.v4.new_code_cell(source))
    return notebook


def code_cells(notebook):
    """Those that a student would run again."""
    apart = {"setup", "parameters", "injected-parameters", "live"}
    cells = [cell for cell in notebook.cells if cell.cell_type == "code"]
    return [cell for cell in cells if not apart & set(cell.metadata.get("tags", []))]


def as_seen(cell):
    texts = "".join(output.get("text", "") for output in cell.outputs)
    shown = [output.data.get("image/png") or output.data["text/plain"] for output in cell.outputs if "data" in output]
    return texts, shown


@pytest.mark.parametrize("path", list(map(slow_if_an_elective, lessons())))
def test_a_lesson_runs_with_its_solutions_and_its_claims_hold(path, tmp_path):
    one_lambda = {"lambdas": [10]} if path == lesson("09") else {}
    notebook = execute(with_claims(path, solutions=True), tmp_path, seed=0, device="cpu", **one_lambda)
    assert_solved(notebook)
    if outputs_of(notebook, "widget") or outputs_of(notebook, "sweep-widget"):
        assert "ewc-" in str(notebook.metadata.widgets)  # so the scan for errors had a widget to look at
    if path.stem == "05_lambda_sweep":
        assert_shows_its_live_sweep(notebook, "Done: 71 of 71 digits runs finished on cpu")


@pytest.mark.slow
@each_lesson
def test_the_students_copy_runs_on_another_seed_and_again_out_of_order(path, tmp_path):
    """A cell with the tag `timed` prints seconds, so its output may differ."""
    notebook = with_claims(path, solutions=False)
    cells = code_cells(notebook)[:-1]
    order = random.Random(path.stem).sample(range(len(cells)), len(cells))
    notebook.cells += [nbformat.v4.new_code_cell(cells[i].source) for i in order]
    no_live_sweep = {"wait": False} if path in (lesson("05"), lesson("09")) else {}
    notebook = execute(notebook, tmp_path, seed=1, device="cpu", **no_live_sweep)
    assert verdicts(notebook) == (set() if outputs_of(notebook, "question") else {"…"})
    first = code_cells(notebook)[1:]  # after the cell that watches the widgets
    for i, again in zip(order, notebook.cells[-len(order) :], strict=True):
        if "timed" not in first[i].metadata.get("tags", []):
            assert as_seen(again) == as_seen(first[i]), again.source


@each_lesson
def test_no_name_is_set_in_two_cells(path):
    """So no order of the cells can leave a name with another cell's meaning."""
    cells = [cell for cell in nbformat.read(path, 4).cells if cell.cell_type == "code"]
    tables = [symtable.symtable(c.source, "cell", "exec") for c in cells if "setup" not in c.metadata.get("tags", [])]
    counts = Counter(
        s.get_name() for table in tables for s in table.get_symbols() if s.is_assigned() or s.is_imported()
    )
    assert [name for name, count in counts.items() if count > 1 and name != "_"] == []


@each_lesson
def test_a_lesson_reads_well_as_committed(path):
    notebook = nbformat.read(path, 4)
    nbformat.validate(notebook)
    assert_clean(notebook)
    assert path.stat().st_size < 1.5e6
    assert "widgets" not in notebook.metadata
    assert all(cell.execution_count for cell in notebook.cells if cell.cell_type == "code")
    stills = outputs_of(notebook, "widget") + outputs_of(notebook, "sweep-widget")
    assert {tuple(sorted(output.data)) for output in stills} <= {("image/png", "text/plain")}
    assert_solved(notebook)
    pictures = [output for output in outputs_of(notebook) if "image/png" in output.get("data", {})]
    described = [output.metadata["image/png"]["alt"] for output in pictures]
    assert len(set(described)) == len(described)
    assert min(map(len, described)) > 40
    first_picture = next(i for i, cell in enumerate(notebook.cells) if "image/png" in str(cell.get("outputs")))
    for cell in notebook.cells[: first_picture + 1]:
        assert cell.cell_type == "markdown" or cell.metadata.jupyter.source_hidden
    assert re.findall(r"from (ewc_nb\S*)", "\n".join(cell.source for cell in notebook.cells)) == ["ewc_nb.course"]
    assert all((path.parent / link).exists() for link in re.findall(r"\((\w+\.ipynb)\)", path.read_text("utf-8")))


def test_the_lecture_shows_no_code_and_no_answer_until_asked():
    cells = [cell for cell in nbformat.read(lesson("00"), 4).cells if cell.cell_type == "code"]
    assert all(cell.metadata.jupyter.source_hidden for cell in cells)
    questions = [cell for cell in cells if "question" in cell.metadata.tags]
    assert questions
    for number, cell in enumerate(questions, 1):
        (output,) = cell.outputs
        asked, hidden = output.data["text/html"].split("<details>")
        assert cell.source.startswith(f"# Question {number}\n")  # the one line that folding leaves in view
        assert asked.count("<li>") >= 3
        assert "<img" in hidden
        assert "<img" not in asked


def test_every_check_belongs_to_an_exercise():
    cells = [cell for path in lessons() for cell in nbformat.read(path, 4).cells]
    assert {name for cell in cells for name in re.findall(r'check\("(.*?)"', cell.source)} == set(CHECKS)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("target", "when"),
    [("sweeps.schedule.later_tasks", "True"), ("lessons.plots.sweep.SweepFigure.frame", "args[1] == 1e13")],
)
def test_the_sweep_notebook_fails_if_the_worker_or_a_callback_raises(tmp_path, target, when):
    notebook = nbformat.read(lesson("05"), 4)
    sabotage = f"""
import ewc_nb.course
real = ewc_nb.{target}
def broken(*args):
    if {when}:
        raise RuntimeError("broken on purpose")
    return real(*args)
ewc_nb.{target} = broken"""
    notebook.cells.insert(1, nbformat.v4.new_code_cell(sabotage))
    with pytest.raises(AssertionError, match="broken on purpose"):
        execute(notebook, tmp_path, **SHORT)


@pytest.mark.slow
@pytest.mark.data
@pytest.mark.parametrize("number", ["03", "04"])
def test_the_claims_hold_on_the_other_preset_that_a_lesson_offers(number, tmp_path):
    notebook = with_claims(lesson(number), solutions=True)
    no_progress_bar = "import ewc_nb.engine.diagonal\newc_nb.engine.diagonal.SECONDS_BEFORE_PROGRESS = 1e6"
    notebook.cells.insert(1, nbformat.v4.new_code_cell(no_progress_bar))  # a slow machine would show one, on stderr
    assert_solved(execute(notebook, tmp_path, preset="mnist", seed=0, device="cpu"))


@pytest.mark.slow
@pytest.mark.data
def test_a_live_sweep_on_mnist(tmp_path):
    notebook = execute(lesson("05"), tmp_path, preset="mnist", device="cpu", **SHORT)
    assert_shows_its_live_sweep(notebook, "Done: 2 of 2 mnist runs finished on cpu")
