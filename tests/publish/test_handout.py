import errno
import json
import os
import shutil
import zipfile
from pathlib import Path
from subprocess import CompletedProcess
from textwrap import dedent

import nbformat
import pytest
from nbformat.v4 import new_code_cell, new_markdown_cell, new_notebook

from ewc_nb.cli import main
from ewc_nb.publish.folders import MANIFEST, content_hash
from ewc_nb.publish.handout import copy_lessons, lessons, write_handout
from ewc_nb.publish.solutions import without_solutions
from helpers import ROOT
from running import outputs_of

SOLVED = "def f():\n    {}\n    return 'the secret'\n    {}"
MARKERS = "### BEGIN SOLUTION", "### END SOLUTION"


def handout(folder, *options):
    assert main(["handout", str(folder), *map(str, options)]) == 0
    return [nbformat.read(path, 4) for path in lessons(Path(folder))]


def contents(folder):
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def holds_the_secret(folder):
    return [name for name, content in contents(folder).items() if b"the secret" in content]


def exercise(begin=MARKERS[0], end=MARKERS[1]):
    return new_code_cell(SOLVED.format(begin, end))  # without the tag, which a lecturer may not know of


def write(path, *cells):
    path.parent.mkdir(parents=True, exist_ok=True)
    nbformat.write(new_notebook(cells=list(cells)), path)
    return path


@pytest.fixture
def course(tmp_path):
    """A lecturer's own folder, with one lesson and a homework."""
    write(tmp_path / "mine/homework/one.ipynb", exercise())
    return write(tmp_path / "mine/01_a.ipynb", new_code_cell("import ewc_nb"), exercise()).parent


@pytest.fixture
def refused(tmp_path, capsys):
    """Runs a command that must fail and change no file, and gives its message."""

    def run(*words):
        before = contents(tmp_path)
        assert main(list(map(str, words))) == 1
        assert contents(tmp_path) == before
        return capsys.readouterr().err

    return run


@pytest.fixture
def lab(monkeypatch):
    """Runs `ewc-nb lab`, and gives JupyterLab's options in place of starting it."""
    started = []
    monkeypatch.setattr(os, "execv", lambda python, command: started.append(command))
    monkeypatch.setattr("subprocess.call", started.append)
    monkeypatch.setenv("PATH", os.environ["PATH"])

    def run(*words):
        with pytest.raises(SystemExit):
            main(["lab", *map(str, words)])
        return started[-1]

    return run


@pytest.mark.parametrize("solutions", [False, True])
def test_copies_of_our_lessons(tmp_path, capsys, solutions):
    notebooks = handout(tmp_path, *["--solutions"] if solutions else [])
    assert len(notebooks) == len(list(ROOT.glob("notebooks/*.ipynb")))
    assert "Links to" not in capsys.readouterr().out
    for notebook in notebooks:
        assert outputs_of(notebook) == []
        for cell in notebook.cells:
            if "exercise" in cell.metadata.get("tags", []):
                assert ("SOLUTION" in cell.source) == solutions
                assert solutions or "raise NotImplementedError\n" in cell.source + "\n"


def test_the_setup_cell_installs_only_what_is_missing(tmp_path, monkeypatch):
    source, calls = 'git+file:///a "folder"/ewc-nb', []
    pip = CompletedProcess([], 0, stderr="No such host")
    monkeypatch.setattr("subprocess.run", lambda command, **options: calls.append(command[2:]) or pip)
    (cell,) = {notebook.cells[1].source for notebook in handout(tmp_path, "--source", source)}
    exec(cell, {})
    assert calls == []
    monkeypatch.setattr("importlib.util.find_spec", lambda name: None)
    exec(cell, {})
    assert calls == [["pip", "install", "--quiet", source]]
    pip.returncode = 1
    with pytest.raises(RuntimeError, match="No such host"):
        exec(cell, {})
    with pytest.raises(ModuleNotFoundError, match="Set SOURCE"):
        exec(nbformat.read(lessons()[0], 4).cells[1].source, {})


def test_a_lecturers_edits_are_handed_out_with_from_and_mentioned_without(lab, capsys):
    lab("my-course")
    path = lessons(Path("my-course"))[1]
    path.write_text(path.read_text("utf-8").replace('"# 1.', '"# 1. Edited.'), "utf-8")
    assert "Edited" not in handout("students")[1].cells[0].source
    assert "is not used. To hand it out, add: --from my-course" in capsys.readouterr().out
    assert "Edited" in handout("students", "--from", "my-course")[1].cells[0].source
    handout("grading", "--homework", "--from", "my-course")
    assert Path("grading/source/fisher/fisher.ipynb").is_file()


def test_only_files_as_we_left_them_are_replaced_or_removed(course, tmp_path, capsys):
    out = tmp_path / "out"
    for name in ("02_theirs", "03_edited", "04_edited_and_cut", "05_cut"):
        write(course / f"{name}.ipynb", exercise())
    theirs = write(out / "02_theirs.ipynb", new_markdown_cell("Their own"))
    handout(out, "--from", course)
    edited = [
        write(out / f"{name}.ipynb", new_markdown_cell("Their own")) for name in ("03_edited", "04_edited_and_cut")
    ]
    write(course / "01_a.ipynb", new_markdown_cell("New"))
    for path in course.glob("*cut*"):
        path.unlink()
    texts = [notebook.cells[0].source for notebook in handout(out, "--from", course)]
    assert texts == ["New", "Their own", "Their own", "Their own"]
    said = capsys.readouterr().out
    assert all(f"Kept {path}" in said for path in (theirs, *edited))
    assert f"Removed {out / '05_cut.ipynb'}" in said


def test_one_lesson_updates_only_itself(course, tmp_path, capsys):
    out = tmp_path / "out"
    write(course / "02_b.ipynb", new_markdown_cell("A tpyo"))
    (course / "data.csv").write_text("1")
    handout(out, "--from", course)
    before = contents(out)
    fixed = write(tmp_path / "Downloads/02_b.ipynb", new_markdown_cell("[A typo](01_a.ipynb)"))
    assert handout(out, "--from", fixed)[1].cells[0].source == "[A typo](01_a.ipynb)"
    assert {name for name, _ in contents(out).items() ^ before.items()} == {"02_b.ipynb", MANIFEST}
    assert "Removed" not in capsys.readouterr().out

    grading = tmp_path / "grading"
    handout(grading, "--from", course, "--homework")
    handout(grading, "--from", write(tmp_path / "Downloads/two.ipynb", exercise()), "--homework")
    assert {path.name for path in grading.glob("source/*/*")} == {"one.ipynb", "two.ipynb"}


@pytest.mark.parametrize("options", [[], ["--homework"]], ids=str)
def test_one_lesson_brings_only_the_files_that_it_uses(tmp_path, options):
    code = """
        import helper
        from package.part import f
        %run script.py
        open("./data/a.csv"), Path("data") / "b.csv", f"images/{i}.png", load("collected/"), {"class": 1}
        open(f"{name}.csv"), glob("*"), Path("./")  # unlike marks.csv
        ### BEGIN SOLUTION
        open("key.txt")
        ### END SOLUTION
    """
    text = new_markdown_cell("![](./net.png) <video src='film.mp4'></video> Load `c.csv`.")
    path = write(tmp_path / "Downloads/1.ipynb", text, new_code_cell(dedent(code)), new_code_cell("not Python ("))
    used = ["helper.py", "of_helper.txt", "package/part.py", "script.py", "data/a.csv", "data/b.csv", "images/1.png"]
    used += ["collected/deep/1.csv", "net.png", "film.mp4", "c.csv"]
    for name in [*used, "marks.csv", "data/marks.csv", "images/exam.pdf", "class/marks.csv", "key.txt", "other.py"]:
        (path.parent / name).parent.mkdir(parents=True, exist_ok=True)
        (path.parent / name).write_text("open('of_helper.txt')" if name == "helper.py" else "")
    handout(tmp_path / "out", "--from", path, *options)
    written = {name.removeprefix("source/1/") for name in contents(tmp_path / "out")}
    assert written - {MANIFEST, "nbgrader_config.py"} == {"1.ipynb", *used}


def test_new_copies_the_course_once(tmp_path, refused):
    assert main(["new", str(tmp_path / "mine")]) == 0
    assert contents(tmp_path / "mine").keys() > {"homework/fisher.ipynb", *(path.name for path in lessons())}
    assert lessons(tmp_path / "mine")[1].read_bytes() == lessons()[1].read_bytes()
    assert "Name a new folder" in refused("new", tmp_path / "mine")


@pytest.mark.parametrize("name", ["week[1].ipynb", "a+b.ipynb", "why?.ipynb", "end .ipynb", "one.json"])
def test_a_homework_that_nbgrader_would_not_find_is_refused(tmp_path, refused, name):
    path = write(tmp_path / name, exercise())
    assert f"nbgrader would not find {name}" in refused("handout", tmp_path / "out", "--from", path, "--homework")


@pytest.mark.parametrize("options", [[], ["--solutions"], ["--html"], ["--homework"]], ids=str)
def test_no_handout_writes_into_a_source(course, tmp_path, refused, lab, options):
    assert "holds the lessons themselves" in refused("handout", course, "--from", course, *options)
    assert "holds the lessons themselves" in refused("handout", tmp_path, "--from", course, *options)
    assert "Nothing was written" in refused("handout", course, *options)
    # `lab` once left a manifest that had no purpose.
    (course / MANIFEST).write_text(json.dumps({"01_a.ipynb": content_hash((course / "01_a.ipynb").read_bytes())}))
    assert "Nothing was written" in refused("handout", course, *options)
    lab(tmp_path / "copy")
    assert "is for your own copy of the course" in refused("handout", tmp_path / "copy", *options)


@pytest.mark.parametrize("solved", ["--solutions", "--homework"])
def test_solutions_and_students_never_share_a_folder(course, tmp_path, refused, solved):
    students, answers = tmp_path / "students", tmp_path / "outer/answers"
    handout(students, "--from", course)
    handout(answers, "--from", course, solved)
    assert "is for the students' notebooks" in refused("handout", students, solved)
    assert "no solutions may go inside" in refused("handout", students / "answers", solved)
    assert "Name another folder" in refused("handout", answers)
    assert "holds solutions" in refused("handout", answers.parent)
    (students / MANIFEST).unlink()  # as a student downloads it
    assert "holds lessons already" in refused("handout", students, solved)


@pytest.mark.parametrize("name", ["01_a.ipynb", ".ipynb_checkpoints/01.ipynb", "a/b/c.html", "a.py", "a.zip"])
def test_a_handout_fails_while_any_solution_lies_in_its_folder(course, tmp_path, refused, name):
    handout(tmp_path / "out", "--from", course)
    path = write(tmp_path / "out" / name, exercise())
    if path.suffix == ".zip":
        with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
            archive.write(course / "01_a.ipynb")
    assert str(path) in refused("handout", tmp_path / "out", "--from", course)


def test_lab_adds_nothing_to_a_folder_in_use(course, tmp_path, lab, refused, monkeypatch):
    students, grading = tmp_path / "students", tmp_path / "grading"
    handout(students, "--from", course)
    handout(grading, "--from", course, "--homework")
    (students / "01_a.ipynb").rename(students / "01_mine.ipynb")
    before = contents(tmp_path)
    assert "--LabApp.default_url=/lab/tree/01_mine.ipynb" in lab(students)
    lab(grading)
    lab(course)
    assert "no solutions may go inside" in refused("lab", students / "new")
    monkeypatch.chdir(students)
    assert f"--ServerApp.root_dir={students}" in lab()
    assert contents(tmp_path) == before


def test_lab_copies_the_course_beside_an_environment(tmp_path):
    write(tmp_path / ".venv/lib/ewc_nb/notebooks/01_a.ipynb")
    assert copy_lessons(tmp_path)
    assert len(lessons(tmp_path)) == len(lessons())


@pytest.mark.parametrize("space", [" ", "\t", "\r", "\xa0"], ids=repr)
def test_white_space_after_a_marker_publishes_nothing(space):
    stripped = without_solutions(exercise(*(marker + space for marker in MARKERS)))
    assert stripped.splitlines()[1:] == [
        "    # Your code here, in place of the next line.",
        "    raise NotImplementedError",
    ]


@pytest.mark.parametrize(
    "markers",
    [
        ("## BEGIN SOLUTION", "## END SOLUTION"),
        ("### Begin solution", "### End solution"),
        ("### BEGIN SOLUTION (5 points)", MARKERS[1]),
        ("### BEGIN_SOLUTION", "### END_SOLUTION"),
        ("### BEGIN SOLUTON", "### END SOLUTON"),
        ("# beign soluton", "# edn soluton"),
        ("### SOLUTION BEGIN", "### SOLUTION END"),
        ("### BEGIN ANSWER", "### END ANSWER"),
        ("# Answer starts here", "# Answer ends here"),
        ("### START CODE HERE ###", "### END CODE HERE ###"),
        ("### SOLUTION", "###"),
        (MARKERS[0], "pass"),
        MARKERS[::-1],
    ],
    ids=" ".join,
)
def test_a_marker_that_is_not_understood_stops_the_export(course, tmp_path, refused, markers):
    for name, option in (("02_bad.ipynb", "--html"), ("homework/bad.ipynb", "--homework")):
        path = write(course / name, new_markdown_cell("# Title"), exercise(*markers))
        assert f"{path.name}, cell 2 ('def f():')" in refused("handout", tmp_path / "out", "--from", course, option)


def test_any_one_slip_in_both_markers_is_noticed():
    def slips(word):
        for i in range(len(word)):
            yield word[:i] + word[i + 1 :]
            yield word[:i] + "X" + word[i + 1 :]
            yield word[:i] + word[i + 1 : i + 2] + word[i] + word[i + 2 :]

    for case in (str.upper, str.lower):
        for begin in slips("begin"):
            for noun in set(slips("solution")) - {"solution"}:
                with pytest.raises(ValueError, match="is not understood"):
                    without_solutions(exercise(case(f"### {begin} {noun}"), case(f"### edn {noun}")))


@pytest.mark.parametrize(
    "cell",
    [
        *map(new_code_cell, ["x = 1  # SOLUTION", "x = 1 # SOLUTION NO PROMPT", "x = 1  # solution", "# HIDDEN"]),
        *map(new_code_cell, ['""" # BEGIN PROMPT', "## Hidden Test ##", "#@title Solution", "# to_remove solution"]),
        *map(new_code_cell, ["#| solution: true", "# Solution 2:"]),
        *map(new_markdown_cell, ["**SOLUTION:** 4", "```{solution} one", "::: {.solution}", ":class: solution"]),
        new_markdown_cell('<div class="solution">'),
    ],
    ids=lambda cell: cell.source,
)
def test_another_tools_mark_stops_the_export(cell):
    with pytest.raises(ValueError, match="is not understood"):
        without_solutions(cell)


@pytest.mark.parametrize(
    "metadata",
    [
        *({"tags": [tag]} for tag in ("exercise", "solution", "Solution", "solutions", "answer-key", "remove_cell")),
        {"nbgrader": {"solution": True}},
        {"solution2": "hidden"},
    ],
    ids=str,
)
def test_an_exercise_without_markers_stops_the_export(metadata):
    with pytest.raises(ValueError, match="has no ### BEGIN SOLUTION"):
        without_solutions(new_code_cell("secret = 1", metadata=metadata))


@pytest.mark.parametrize(
    "line",
    [
        "### Load the data",
        "## The solution",
        "### Answer",
        "# start and end",
        "END = 3",
        "### EXACT",
        "Solutions end up close.",
    ],
)
def test_ordinary_lines_are_no_markers(line):
    assert without_solutions(new_markdown_cell(line)) == line


def test_the_courses_other_files_go_along_but_nothing_secret(course, capsys):
    text = "![a](img/fig(1).png) ![b][b] ![c](attachment:c.png)\n\n[b]: my%20images/b.png\n\n"
    solution = f"{MARKERS[0]}\n![](attachment:c.png.png) ![](img/plot.png)\n{MARKERS[1]}"
    attachments = {"c.png": {"image/png": "public"}, "c.png.png": {"image/png": "the secret"}}
    path = write(course / "2_b.ipynb", new_markdown_cell(text + solution, attachments=attachments))
    shutil.copy(path, course / "2_b-Copy1.ipynb")
    public = ["img/fig(1).png", "my images/b.png", "data/table.csv", "helper.py"]
    secret = [
        "img/plot.png",
        "private/marks.csv",
        "homework/notes.pdf",
        ".git/config",
        "live-runs.csv",
        "env/pyvenv.cfg",
    ]
    for name in public + secret:
        (course / name).parent.mkdir(exist_ok=True)
        (course / name).write_text("the secret" if name in secret else "public")
    write(course / "old/exam.ipynb", new_code_cell("the secret"))
    (course / "solved.py").write_text(exercise().source)
    (course / "data/loop").symlink_to(course)
    handout(course / "answers", "--from", course, "--solutions")
    for _ in range(2):  # the folders may lie inside the course
        _, notebook = handout(course / "students", "--from", course)
        assert set(contents(course / "students")) == {MANIFEST, "01_a.ipynb", "2_b.ipynb", *public}
    assert holds_the_secret(course / "students") == []
    assert list(notebook.cells[0].attachments) == ["c.png"]
    said = capsys.readouterr().out
    assert all(
        f"Left out {name}" in said for name in ("2_b-Copy1.ipynb", "img/plot.png", "old/exam.ipynb", "solved.py")
    )


def test_links_follow_a_renamed_lesson_and_none_is_left_dead(course, tmp_path, refused):
    text = "[One](01_old.ipynb#part), [two][2], [three](03_cut.ipynb), [web](https://example.org/01_old.ipynb)"
    text += "\n\n[2]: 02b_old.ipynb"
    write(course / "02_b.ipynb", new_markdown_cell(text))
    write(course / "02b_new name.ipynb")
    assert handout(tmp_path / "out", "--from", course)[1].cells[0].source == (
        "[One](01_a.ipynb#part), [two][2], three, [web](https://example.org/01_old.ipynb)\n\n[2]: 02b_new%20name.ipynb"
    )
    for text, message in (("![](cat.png)", "shows the image cat.png"), ('<a href="9.ipynb">', "links to 9.ipynb")):
        write(course / "02_b.ipynb", new_markdown_cell(text))
        assert message in refused("handout", tmp_path / "out", "--from", course)


def test_a_source_that_cannot_be_used_is_named(course, tmp_path, refused):
    out = tmp_path / "out"
    assert "There is no" in refused("handout", out, "--from", tmp_path / "typo")
    assert "There is no lesson in" in refused("handout", out, "--from", course / "homework")
    assert "There is no notebook in" in refused("handout", out, "--from", course / "homework", "--homework")
    assert "is a file" in refused("handout", course / "01_a.ipynb")
    path = course / "01_a.ipynb"
    path.write_text("<<<<<<< HEAD")
    assert "01_a.ipynb is not a notebook" in refused("handout", out, "--from", course)


@pytest.mark.parametrize("copy", [copy_lessons, write_handout])
def test_a_full_disk_leaves_no_half_notebook_and_the_next_try_goes_on(tmp_path, monkeypatch, copy):
    write_bytes = Path.write_bytes

    def fills_up(path, content):
        if "03_" in path.name:
            write_bytes(path, content[:100])
            raise OSError(errno.ENOSPC, "No space left on device")
        return write_bytes(path, content)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "write_bytes", fills_up)
        with pytest.raises(OSError, match=r"03_five_estimators\.ipynb: No space left"):
            copy(tmp_path / "out")
    assert not list((tmp_path / "out").glob("*03_*"))
    copy(tmp_path / "whole")
    copy(tmp_path / "out")
    for path in lessons():
        assert (tmp_path / "out" / path.name).read_bytes() == (tmp_path / "whole" / path.name).read_bytes()
