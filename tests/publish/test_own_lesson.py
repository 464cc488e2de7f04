"""The example of the guide's "Write your own lesson", through each of the commands that it gives."""

import re
from pathlib import Path

import nbformat
import pytest
from nbformat.v4 import new_code_cell, new_markdown_cell, new_notebook
from playwright.sync_api import expect

from ewc_nb.cli import main
from helpers import ROOT
from running import execute, outputs_of

NAME = "12_temperature"


def verdict(notebook):
    texts = [output.get("data", {}).get("text/plain", "") for output in outputs_of(notebook)]
    (found,) = [text for text in texts if text.startswith(("✓", "✗", "…"))]
    return found


@pytest.mark.slow
@pytest.mark.browser
def test_the_guides_lesson_is_checked_handed_out_published_and_presented(page, tmp_path):
    guide = (ROOT / "docs/teaching.md").read_text("utf-8")
    section = guide.partition("## Write your own lesson")[2].partition("\n## ")[0]
    *blocks, (_, commands) = re.findall(r"```(\w+)\n(.*?)\n```", section, re.DOTALL)
    cells = [new_code_cell(text) if kind == "python" else new_markdown_cell(text) for kind, text in blocks]
    assert main(["new", "my-course"]) == 0
    nbformat.write(new_notebook(cells=cells), f"my-course/{NAME}.ipynb")
    for command in commands.splitlines():
        assert main(command.split()[1:]) == 0, command

    assert verdict(nbformat.read(f"executed/{NAME}.ipynb", 4)).startswith("✓")
    students = nbformat.read(f"students/{NAME}.ipynb", 4)
    del students.cells[2:]
    assert "Not solved yet" in verdict(execute(students, tmp_path))

    page.context.set_offline(True)
    for file in (f"site/{NAME}.html", "temperature.html"):
        page.goto(Path(file).resolve().as_uri())
        expect(page.locator("p mjx-container[display]")).to_be_visible()
        expect(page.locator("mjx-merror")).to_have_count(0)
        expect(page.locator(".widget .said")).to_contain_text(re.compile(r"EXACT \d+"))
        assert "It falls to a quarter." in page.content()
        assert "temperature**2" not in page.locator("body").text_content()
        page.screenshot(path=tmp_path / f"{Path(file).parent.name}.png", full_page=True)
