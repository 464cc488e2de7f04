import nbformat
import pytest

from ewc_nb.cli import main
from ewc_nb.teaching.handout import copy_lessons, lessons
from running import outputs_of


def handout(folder, *options):
    assert main(["handout", str(folder), *options]) == 0
    return [nbformat.read(path, 4) for path in sorted(folder.glob("*.ipynb"))]


@pytest.mark.parametrize("solutions", [False, True])
def test_student_copies(tmp_path, solutions):
    notebooks = handout(tmp_path, *["--solutions"] * solutions)
    assert len(notebooks) == 7
    for notebook in notebooks:
        assert outputs_of(notebook) == []
        exercises = [cell.source for cell in notebook.cells if "exercise" in cell.metadata.get("tags", [])]
        assert {("SOLUTION" in source, "NotImplementedError" in source) for source in exercises} == {
            (solutions, not solutions)
        }


def test_only_files_as_we_left_them_are_replaced(tmp_path, capsys):
    edited, theirs, untouched = (tmp_path / path.name for path in lessons()[:3])
    theirs.write_text("someone's own file")
    main(["handout", str(tmp_path)])
    edited.write_text(mine := edited.read_text("utf-8").replace("Your code here", "My answer"), "utf-8")
    main(["handout", str(tmp_path), "--solutions"])
    copy_lessons(tmp_path)
    assert (edited.read_text("utf-8"), theirs.read_text()) == (mine, "someone's own file")
    assert "BEGIN SOLUTION" in untouched.read_text("utf-8")
    assert f"Kept {edited}" in capsys.readouterr().out


def test_the_setup_cell_installs_only_what_is_missing(tmp_path, monkeypatch):
    source, calls = 'git+file:///a "folder"/ewc-nb', []
    monkeypatch.setattr("subprocess.run", lambda command, check: calls.append(command[2:]))
    (cell,) = {notebook.cells[1].source for notebook in handout(tmp_path, "--source", source)}
    exec(cell, {})
    assert calls == []
    monkeypatch.setattr("importlib.util.find_spec", lambda name: None)
    exec(cell, {})
    assert calls == [["pip", "install", "--quiet", source]]
    with pytest.raises(ModuleNotFoundError, match="Set SOURCE"):
        exec(nbformat.read(lessons()[0], 4).cells[1].source, {})
