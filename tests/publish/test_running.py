"""`ewc-nb check`, on notebooks as a lecturer might write them."""

import itertools
import random

import nbformat
import papermill
import pytest

from ewc_nb.cli import main
from ewc_nb.lessons.widgets.rehearsal import every_pair
from ewc_nb.lessons.widgets.sweep import SweepWidget
from ewc_nb.publish.running import parameter_value
from helpers import TINY

IMPORTS = "import threading\nimport ipywidgets as w\nfrom ewc_nb.course import *"
WORKING = [
    "w.interact(lambda a, b, c: a / b, a=(0, 4), b=(1.0, 2.0), c=['x', 'y']);",
    "menu, other = w.Dropdown(options=[3, 1]), w.Dropdown(options=range(3))\n"
    "menu.observe(lambda change: setattr(other, 'options', range(change.new)), 'value')",
    "assert (menu.value, len(other.options)) == (3, 3)",
    "check('lambda shift', lambda b: b)",
]
BROKEN = {
    "check('lambda shift', lambda b: undefined)": "CheckFailed: lambda shift",
    "print(check('lambda shift', lambda b: 1 / b))": "CheckFailed: lambda shift",
    "w.interact(lambda a: 1 / 0, a=(0, 4));": "ZeroDivisionError",
    "w.interact(lambda a: 1 / a, a=(0, 4));": "ZeroDivisionError",
    "w.interact(lambda a, b: 1 / (a + b - 5), a=(0, 4), b=False);": "ZeroDivisionError",
    "w.interact_manual(lambda a: {}[a], a=(0, 4));": "KeyError",
    "w.Button().on_click(lambda button: [][0])": "IndexError",
    "w.Checkbox().observe(lambda change: [][0], 'value')": "IndexError",
    "%%capture\n%matplotlb inline": "RuntimeError: Line magic",
    "with w.Output(): 1 / 0": "ZeroDivisionError",
    "from IPython.display import clear_output\ncheck(lambda f: f(1) == 2, abs); clear_output()": "CheckFailed",
    "thread = threading.Thread(target=lambda: [][0]); thread.start(); thread.join()": "IndexError",
    "explore(lambda a, b: plot_lines([1, 2], {'y': [1, 1 / (a + b - 4)]}), "
    "a=slider('a', [0, 1, 2]), b=dropdown('b', [0, 2]))": "ZeroDivisionError",
}


def write(path, *sources, parameters=None):
    cells = [nbformat.v4.new_code_cell(source) for source in sources]
    if parameters:
        cells.insert(0, nbformat.v4.new_code_cell(parameters, metadata={"tags": ["parameters"]}))
    path.parent.mkdir(parents=True, exist_ok=True)
    nbformat.write(nbformat.v4.new_notebook(cells=cells), path)
    return path


def test_each_kind_of_failure_is_named_with_its_notebook_and_cell(tmp_path, capsys):
    path = write(tmp_path / "mine/week 1/a.ipynb", IMPORTS, *WORKING, *BROKEN)
    before = path.read_bytes()
    assert main(["check", str(tmp_path / "mine"), "--out", str(tmp_path / "out"), "--timeout", "120"]) == 1
    said = capsys.readouterr().err.splitlines()
    assert said[-1] == "ewc-nb: 1 of the notebooks failed."
    lines = [line for line in said if line.startswith("FAILED")]  # an older kernel prints notes of its own
    for number, (line, error) in enumerate(zip(lines, BROKEN.values(), strict=True), 2 + len(WORKING)):
        assert line.startswith(f"FAILED {path}, cell {number} (")
        assert f"): {error}" in line
    assert path.read_bytes() == before


@pytest.mark.slow
def test_a_parameter_goes_to_the_notebooks_that_have_it(tmp_path, capsys):
    (tmp_path / "data.txt").write_text("beside the notebook")
    asserts = "assert (wait, out, rates) == (False, None, [1e5]) and 'other' not in dir() and open('data.txt').read()"
    write(tmp_path / "a.ipynb", asserts, parameters="wait = out = 1\nrates: list = []")
    write(tmp_path / "b.ipynb", "assert other == 'cuda:1'", parameters="other = None")
    write(tmp_path / ".ipynb_checkpoints/a-checkpoint.ipynb", "1 / 0")
    given = {"wait": "false", "out": "none", "rates": "[1e5]", "other": "cuda:1"}
    options = [word for name, value in given.items() for word in ("-p", name, value)]
    assert main(["check", str(tmp_path), *options, "--out", str(tmp_path / "executed")]) == 0
    assert sorted(path.name for path in (tmp_path / "executed").iterdir()) == ["a.ipynb", "b.ipynb"]
    assert main(["check", str(tmp_path), "-p", "devcie", "cuda"]) == 1
    assert "has the parameter 'devcie'. They have: other, out, rates, wait." in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.parametrize(
    ("source", "said"), [("import os; os._exit(1)", "The kernel died"), ("while True: pass", "within 15 seconds")]
)
def test_a_cell_that_never_answers_is_named(tmp_path, capsys, source, said):
    path = write(tmp_path / "a.ipynb", "x = 1", source)
    assert main(["check", str(path), "--timeout", "15", "--out", str(tmp_path / "out")]) == 1
    assert f"cell 2 ({source!r})" in (printed := capsys.readouterr().err)
    assert said in printed


@pytest.mark.slow
@pytest.mark.parametrize(
    ("source", "said"),
    [
        ("%matplotlb inline", "Line magic function `%matplotlb` not found"),
        ("raise SystemExit(0)", "SystemExit"),
        ("get_ipython().set_custom_exc((KeyError,), lambda *args, **options: None); {}[0]", "It raised an error"),
    ],
)
def test_a_notebook_that_stops_early_fails_but_not_for_an_intended_error(tmp_path, capsys, source, said):
    path = write(tmp_path / "a.ipynb", "1 / 0", source, "x = 1")
    notebook = nbformat.read(path, 4)
    notebook.cells[0].metadata.tags = ["raises-exception"]
    nbformat.write(notebook, path)
    assert main(["check", str(path), "--out", str(tmp_path / "out")]) == 1
    (line,) = [line for line in capsys.readouterr().err.splitlines() if line.startswith("FAILED")]
    assert line.startswith(f"FAILED {path}, cell 2 (")
    assert said in line


def test_nothing_runs_if_a_source_would_be_overwritten_or_there_is_no_notebook(tmp_path, capsys):
    write(tmp_path / "mine/a.ipynb", "1")
    write(tmp_path / "theirs/a.ipynb", "2")
    for folder, out, said in [
        ("mine", "mine", "a folder of their own"),
        ("mine", "theirs", "would be overwritten"),
        ("missing", "out", "There is no notebook"),
    ]:
        assert main(["check", str(tmp_path / folder), "--out", str(tmp_path / out)]) == 1
        assert said in capsys.readouterr().err


@pytest.mark.slow
def test_a_cross_fails_plain_papermill_too_but_stops_no_later_cell(tmp_path):
    path = write(tmp_path / "a.ipynb", IMPORTS, "check('lambda shift', lambda b: undefined)", "print('later')")
    with pytest.raises(papermill.PapermillExecutionError, match="lambda shift"):
        papermill.execute_notebook(path, tmp_path / "b.ipynb", kernel_name="python3", language="python")
    assert nbformat.read(tmp_path / "b.ipynb", 4).cells[-1].outputs[0].text == "later\n"


def test_words_that_plain_papermill_passes_as_text_are_refused():
    with pytest.raises(ValueError, match="Write None"):
        SweepWidget(TINY, out="none")
    with pytest.raises(ValueError, match="wait must be True, False or None"):
        SweepWidget(TINY, out=None).run_unattended("false")


def test_parameter_values():
    texts = ["TRUE", "None", "3", "1e5", "['exact', 'signs']", "exact(n=5)", "my runs.csv"]
    assert list(map(parameter_value, texts)) == [True, None, 3, 1e5, ["exact", "signs"], "exact(n=5)", "my runs.csv"]


@pytest.mark.parametrize("seed", range(5))
def test_every_two_controls_meet_in_every_two_positions(seed):
    counts = random.Random(seed).choices(range(1, 6), k=seed + 1)
    settings = list(every_pair(counts))
    for i, j in itertools.combinations_with_replacement(range(len(counts)), 2):
        met = {(setting[i], setting[j]) for setting in settings if i in setting and j in setting}
        assert len(met) == (counts[i] if i == j else counts[i] * counts[j])
