"""The ways to install, each in an environment of its own outside the checkout. They need a package index."""

import os
import shutil
import sys
import sysconfig
import zipfile

import nbformat
import pytest

from ewc_nb.publish.handout import lessons
from helpers import ROOT, lesson, run
from running import assert_clean, assert_solved

pytestmark = [pytest.mark.slow, pytest.mark.install]
COLAB = "ipywidgets==7.7.1", "ipython==7.34.0", "ipykernel==6.17.1", "matplotlib==3.10.*", "pandas==2.2.*"


@pytest.fixture
def source(tmp_path):
    """A git repository of the working tree."""
    copy = tmp_path / "source"
    for name in run("git", "ls-files", "--cached", "--others", "--exclude-standard", cwd=ROOT).splitlines():
        if (ROOT / name).exists():
            (copy / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, copy / name)
    for step in (["init"], ["add", "."], ["commit", "-m", "Copy"]):
        run("git", "-c", "user.name=test", "-c", "user.email=test@localhost", *step, cwd=copy)
    return copy


def environment(folder):
    """Runs commands in `folder`, with its `env` active and nothing of ours on the path."""
    env = {key: value for key, value in os.environ.items() if key not in ("PYTHONPATH", "VIRTUAL_ENV")}
    env["PATH"] = f"{folder / 'env/bin'}{os.pathsep}{env['PATH']}"
    return lambda *args: run(*args, cwd=folder, env=env)


def check_lesson(inside, path, installs=False):
    """Lesson 5 trains two runs only. A lesson that first installs the package needs plain papermill."""
    executed = path.parent / "executed" / path.name
    short = ["-p", "estimators", "exact", "-p", "lambdas", "1000"] if path.name.startswith("05") else []
    if installs:
        executed.parent.mkdir()
        inside("papermill", "--execution-timeout", 600, path, executed, *short)
    else:
        inside("python", "-m", "ewc_nb", "check", path, "--out", executed.parent, "--timeout", 600, *short)
    notebook = nbformat.read(executed, 4)
    assert_clean(notebook)
    assert_solved(notebook)


def test_the_wheel_and_a_git_url(source, tmp_path):
    run(sys.executable, "-m", "build", "--outdir", tmp_path, source)  # the wheel is built from the sdist
    (wheel,) = tmp_path.glob("*.whl")
    names = zipfile.ZipFile(wheel).namelist()
    assert sum(name.endswith(".ipynb") for name in names) == len(lessons()) + 1  # with the homework
    assert sum("/stored/" in name for name in names) == len(list(ROOT.glob("ewc_nb/**/stored/*")))
    run(sys.executable, "-m", "venv", tmp_path / "env")
    inside = environment(tmp_path)
    for name, requirement in (("wheel", f"{wheel}[lab]"), ("git", f"git+{source.as_uri()}")):
        inside("pip", "install", "--quiet", "--no-compile", requirement)
        assert "4." in inside("ewc-nb", "lab", name, "--version")  # JupyterLab's, in place of a server
        assert len(list((tmp_path / name).glob("*.ipynb"))) == len(lessons())
        inside("ewc-nb", "handout", f"{name}-homework", "--homework")
        if name == "wheel":  # pip builds the same one from git
            check_lesson(inside, tmp_path / name / "05_lambda_sweep.ipynb")
        inside("pip", "uninstall", "--yes", "ewc-nb")
    shutil.rmtree(tmp_path / "env")


def test_colabs_versions_and_the_setup_cell(source, tmp_path):
    run(sys.executable, "-m", "venv", tmp_path / "env")
    inside = environment(tmp_path)
    inside("pip", "install", "--quiet", "--upgrade", *COLAB, "papermill", "pytest", "setuptools")
    # As on Colab, torch and the rest are there already. They are borrowed, behind the older packages.
    (packages,) = tmp_path.glob("env/lib/*/site-packages")
    (borrowed := tmp_path / "borrowed").mkdir()
    for path in (ROOT / sysconfig.get_path("purelib")).iterdir():
        if "ewc_nb" not in path.name:
            (borrowed / path.name).symlink_to(path)
    (packages / "borrowed.pth").write_text(str(borrowed))
    before = set(inside("pip", "list", "--format=freeze").split())
    run(
        sys.executable,
        "-m",
        "ewc_nb",
        "handout",
        tmp_path,
        "--solutions",
        "--source",
        f"git+{source.as_uri()}",
    )
    check_lesson(inside, tmp_path / lesson("05").name, installs=True)
    assert {line.partition("==")[0] for line in before ^ set(inside("pip", "list", "--format=freeze").split())} == {
        "ewc-nb"
    }
    check_lesson(inside, tmp_path / lesson("00").name)  # the lecture has every kind of widget
    assert inside("python", "-c", "import ipywidgets; print(ipywidgets.__version__)") == "7.7.1\n"
    inside("pytest", source / "tests/lessons/widgets", source / "tests/publish/test_running.py", "-m", "not slow")


@pytest.mark.conda
def test_conda(source, tmp_path):
    run("micromamba", "create", "--yes", "--prefix", tmp_path / "env", "--file", source / "environment.yml")
    for path in map(lesson, ["04", "05"]):  # between them they use every library
        check_lesson(environment(tmp_path), source / "notebooks" / path.name)
    shutil.rmtree(tmp_path / "env")
