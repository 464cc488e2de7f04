"""The slides, in Chromium from disk and offline. Screenshots go to the test's temporary folder."""

import re

import nbformat
import pytest
from nbformat.v4 import new_code_cell, new_markdown_cell, new_notebook
from PIL import Image
from playwright.sync_api import expect

from ewc_nb.cli import main
from helpers import ROOT, lesson
from running import outputs_of, use_saved_outputs

QUESTION = """# Question 1
from ewc_nb.course import Question, dropdown, explore, plot_bars, slider

def draw(fruit, count):
    return plot_bars({fruit: count}, alt=f"{count} {fruit}")

figure = explore(draw, fruit=dropdown("Fruit", ["pears", "plums"]), count=slider("Count", [1, 2]))
Question("Is 1 < 2?", ["No.", "Yes."], "B", "Count them.", figure)"""
SMALLEST_TYPE = """slide => Math.min(...[...slide.querySelectorAll("p, li, td, th, label, .said")]
    .map(part => parseFloat(getComputedStyle(part).fontSize)))"""


def open_offline(page, file):
    """Returns a list that gets the page's errors, and its requests for anything but itself."""
    faults = []
    page.context.set_offline(True)
    page.on("pageerror", lambda error: faults.append(error))
    page.goto(file.as_uri())
    page.on("request", lambda request: request.url.startswith(("data:", file.as_uri())) or faults.append(request.url))
    page.reload()
    page.wait_for_selector(".reveal.ready")
    page.evaluate("MathJax.startup.promise")
    return faults


@pytest.mark.slow
@pytest.mark.browser
def test_each_step_of_the_lecture_fits_the_screen_and_answers_follow_questions(page, tmp_path, monkeypatch):
    file = tmp_path / "lecture.html"
    monkeypatch.setattr("ewc_nb.publish.executing.run_for_page", use_saved_outputs)
    assert main(["slides", str(file)]) == 0
    faults = open_offline(page, file)
    shown = page.locator("section section:visible")
    kinds = []
    for number in range(page.locator("section section").count()):
        expect(page.locator("section section").nth(number)).to_be_visible()
        expect(shown).to_have_count(1)
        page.screenshot(path=tmp_path / f"{number + 1:02}.png")
        assert shown.evaluate("slide => [slide.scrollWidth, slide.scrollHeight]") == [1280, 720]
        assert shown.evaluate(SMALLEST_TYPE) >= 26
        assert not any(sign in shown.inner_text() for sign in ("$", "\\", "ewc_nb", "Reveal"))
        kinds.append(shown.locator("> div").get_attribute("class").split()[0])
        if kinds[-1] in ("answers", "shows"):
            assert shown.locator("img").bounding_box()["height"] > 350
        else:
            assert shown.locator("img").count() == 0
        page.keyboard.press("PageDown")
    questions = outputs_of(nbformat.read(lesson("00"), 4), "question")
    assert " ".join(kinds).count("asks answers") == kinds.count("answers") == len(questions)
    assert "shows" in kinds
    assert faults == []


@pytest.mark.slow
@pytest.mark.browser
def test_a_lecturers_own_slides_are_one_file_that_works_by_the_keyboard(page, tmp_path):
    cells = [
        new_markdown_cell("# Fruit\n\n![A dot](./dot.png) See [the next lesson](02_next.ipynb)."),
        new_code_cell(QUESTION, metadata={"tags": ["question"]}),
        new_code_cell("print('shown' + ' code')"),
    ]
    course, file = tmp_path / "course", tmp_path / "out" / "fruit.html"
    course.mkdir()
    Image.new("RGB", (9, 9)).save(course / "dot.png")
    nbformat.write(new_notebook(cells=cells), course / "01_fruit.ipynb")
    nbformat.write(new_notebook(), course / "02_next.ipynb")
    assert main(["slides", str(file), "--from", str(course)]) == 0
    assert list(file.parent.iterdir()) == [file]

    faults = open_offline(page, file)
    shown = page.locator("section section:visible")
    assert shown.locator("img").evaluate("image => image.naturalWidth") == 9
    assert shown.locator("a[href$='.html']").count() == 0
    for key in ("PageDown", "Escape", "o"):  # the last two would open reveal.js's overview of all the slides
        page.keyboard.press(key)
    assert shown.inner_text().split() == ["Question", "1", "Is", "1", "<", "2?", "No.", "Yes."]

    page.keyboard.press("PageDown")
    expect(shown).to_contain_text("B. Yes.")
    for key in ("Tab", "ArrowDown", "Tab", "ArrowRight"):
        page.keyboard.press(key)
    expect(shown.locator("img")).to_have_attribute("alt", "2 plums")
    page.keyboard.press("PageDown")  # in the slider
    expect(shown).to_contain_text("shown code")
    page.keyboard.press("PageUp")
    expect(shown.locator("img")).to_have_attribute("alt", "2 plums")
    for key in ("Tab", "ArrowUp"):
        page.keyboard.press(key)
    expect(shown.locator("img")).to_have_attribute("alt", "2 pears")
    assert shown.locator("img").evaluate("image => image.decode().then(() => image.naturalWidth)") > 100
    page.keyboard.press("PageUp")  # in the menu
    expect(shown).to_contain_text("Is 1 < 2?")
    assert faults == []


@pytest.mark.slow
@pytest.mark.browser
def test_slide_types_and_a_question_with_no_figure_and_no_tag(page, tmp_path):
    question = 'from ewc_nb.course import Question\nQuestion("Is $x$ odd?", ["No.", "Yes."], "B", "Count.")'
    cells = [
        (new_markdown_cell(r"Skipped $\newcommand{\macro}{z}$"), "skip"),
        (new_markdown_cell(r"One $\macro$"), "slide"),
        (new_code_cell("unseen = 'Two'"), "skip"),
        (new_code_cell("print(unseen)"), ""),
        (new_markdown_cell("Wait for hands"), "notes"),
        (new_markdown_cell("Three"), "fragment"),
        (new_markdown_cell("Four"), "subslide"),
        (new_code_cell(question), "-"),
        (new_markdown_cell('<div class="question">Five</div>'), ""),
        (new_markdown_cell("Six"), ""),
    ]
    for cell, slide_type in cells:
        cell.metadata.slideshow = {"slide_type": slide_type}
    nbformat.write(new_notebook(cells=[cell for cell, _ in cells]), tmp_path / "talk.ipynb")
    assert main(["slides", str(tmp_path / "talk.html"), "--from", str(tmp_path / "talk.ipynb")]) == 0
    faults = open_offline(page, tmp_path / "talk.html")
    with page.expect_popup() as speaker:
        page.keyboard.press("s")
    expect(speaker.value.locator(".speaker-controls-notes")).to_contain_text("Wait for hands", timeout=180_000)
    speaker.value.close()
    assert page.locator(".slides math").all_text_contents()[1:] == ["z", "x"]
    projected = []
    for _ in range(7):
        page.wait_for_function("!document.getAnimations().length")
        projected.append(re.findall(r"\w{3,}", page.locator(".slides").inner_text()))
        page.keyboard.press("PageDown")
    first = ["One", "print", "unseen", "Two"]
    steps = [first, [*first, "Three"], ["Four"], ["Question", "odd", "Yes"], ["Yes", "Count"], ["Five"], ["Six"]]
    assert projected == steps
    assert faults == []


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["mine.html"], "holds no slides of ours"),
        (["slides"], "such as lecture.html"),
        (["new.html", "--from", "nowhere"], "There is no nowhere"),
        (["new.html", "--from", "."], "has a Question or a slide type"),
    ],
)
def test_the_command_refuses_before_it_runs_anything(tmp_path, monkeypatch, capsys, arguments, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine.html").write_text("mine")
    assert main(["slides", *arguments]) != 0
    assert message in capsys.readouterr().err
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"mine.html": "mine"}


def test_the_guide_lists_the_lectures_answers():
    outputs = [output for cell in nbformat.read(lesson("00"), 4).cells for output in cell.get("outputs", [])]
    pages = [output.data["text/html"] for output in outputs if "text/html" in output.data]
    letters = [page.partition("</summary><p><b>")[2][0] for page in pages]
    guide = (ROOT / "docs/teaching.md").read_text("utf-8")
    assert re.findall(r"uestion (\d+) \| ([A-Z]) \|", guide) == [(str(n), x) for n, x in enumerate(letters, 1)]
