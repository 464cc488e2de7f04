"""The site in Chromium, from disk and offline. Screenshots go to the test's temporary folder.

Running every lesson would take minutes. So the real lessons are typeset with their saved outputs, and one small lesson
with each kind of widget is really run.
"""

import json
import os
import re
import sys
import sysconfig
import zipfile
from pathlib import Path

import nbformat
import pytest
from bs4 import BeautifulSoup
from matplotlib.figure import Figure
from nbformat.v4 import new_code_cell, new_markdown_cell, new_notebook
from PIL import Image
from playwright.sync_api import expect

from ewc_nb.cli import main
from ewc_nb.course import checkbox, dropdown, explore
from ewc_nb.lessons.widgets.frames import as_page
from ewc_nb.publish.course_files import lessons, number_of, tags
from ewc_nb.publish.executing import NOT_ON_A_PAGE
from ewc_nb.publish.typesetting import LIBRARIES
from ewc_nb.publish.wheel import WHEEL
from helpers import lesson, run
from running import use_saved_outputs

SCREENS = [(1280, 16), (375, 16), (375, 32), (1280, 32)]  # the width, and the browser's font size
OUT_OF_REACH = """() => [...document.querySelectorAll("main :is(mjx-container, img, table, pre, input, select, label)")]
    .filter(part => part.checkVisibility())
    .filter(part => {
        const {left, right} = part.getBoundingClientRect();
        const isControl = part.closest(".controls");
        const scrolls = part.closest(".output_subarea, .text_cell_render") && !isControl;
        return left < 0 || (right > innerWidth && !scrolls);
    })
    .map(part => part.outerHTML.slice(0, 200))"""
WIDGETS = """
from dataclasses import replace
from ewc_nb.course import get_preset
from ewc_nb.course import ForgettingWall, SweepWidget, check, checkbox, dropdown, explore, plot_bars, slider


def offering(widget, **values):
    "With the controls that the widget offers on a page, but with fewer of their settings."
    offer = widget.page_values()
    offer = {name: values.get(name, [widget.controls[name].value]) for name in offer}
    widget.page_values = lambda: offer
    return widget


def draw(fruit, count, double):
    return plot_bars({fruit: count * (1 + double)}, alt=f"{count} {fruit}{' twice' if double else ''}")


explore(draw, fruit=dropdown("Fruit", ["apples", "pears"]), count=slider("Count", [1, 2]), double=checkbox("Twice"))
---
offering(ForgettingWall(), task=[1, 5])
---
offering(SweepWidget(), preset=["digits", "mnist"], paper=[False, True], lam=[1e3, 1e4])
---
check("penalty", f)
---
print("Running THE COURSE'S code, because your f is not solved yet.")
SweepWidget(replace(get_preset("digits"), name="mine", steps=5, lambdas=[1, 10]), estimators="exact")
---
plot_bars({"apples": int(open("data/count.txt").read())}, alt="Seven apples")
"""
SOLVED = "def f(*given):\n    ### BEGIN SOLUTION\n    return 'the secret'\n    ### END SOLUTION\nassert f(1, 2)"


def use_screen(page, width, font):
    page.set_viewport_size({"width": width, "height": 720})
    page.context.new_cdp_session(page).send("Page.setFontSizes", {"fontSizes": {"standard": font, "fixed": font}})
    assert page.evaluate("getComputedStyle(document.documentElement).fontSize") == f"{font}px"


def expect_to_fit_every_screen(page, pictures):
    for width, font in SCREENS:
        use_screen(page, width, font)
        assert page.evaluate("document.documentElement.scrollWidth") <= width, (page.url, width, font)
        assert page.evaluate(OUT_OF_REACH) == [], (page.url, width, font)
        page.screenshot(path=pictures / f"{Path(page.url).stem}-{width}-{font}.png")


@pytest.fixture
def offline(page):
    """The page, which must cause no error and ask for nothing but files."""
    requests, errors = [], []
    page.context.set_offline(True)
    page.on("request", lambda request: requests.append(request.url))
    page.on("pageerror", lambda error: errors.append(error))
    yield page
    assert errors == []
    assert [url for url in requests if not url.startswith(("file:", "data:"))] == []


def test_no_cell_of_a_page_needs_a_cell_that_the_page_leaves_out(tmp_path):
    for path in lessons():
        notebook = nbformat.read(path, 4)
        notebook.cells = [cell for cell in notebook.cells if not tags(cell) & NOT_ON_A_PAGE]
        nbformat.write(notebook, tmp_path / path.name)
    run(sys.executable, "-m", "ruff", "check", "--isolated", "--no-cache", "--select", "F821", tmp_path)


def test_a_page_offers_no_empty_chart_and_no_control_without_a_choice(tmp_path):
    controls = {
        "data": dropdown("Data", ["full", "part", "none"]),
        "size": dropdown("Size", [1]),
        "sums": checkbox("Sums"),
    }
    widget = explore(lambda **values: Figure((1, 1)), **controls)
    empty = {("part", True), ("none", False), ("none", True)}
    widget.is_empty = lambda: (controls["data"].value, controls["sums"].value) in empty
    tree = json.loads(BeautifulSoup(as_page(widget, tmp_path), "html.parser").div["data-frames"])["tree"]
    full, part = tree["options"]
    assert (full["label"], full["name"], len(full["options"])) == ("full", "Sums", 2)
    assert (part["label"], "options" in part, "src" in part) == ("part", False, True)
    widget.is_empty = lambda: True
    with pytest.raises(ValueError, match="nothing to show"):
        as_page(widget, tmp_path)


def test_one_lesson_joins_a_site_and_leaves_the_others(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("ewc_nb.publish.executing.run_for_page", use_saved_outputs)
    site, course = tmp_path / "site", tmp_path / "course"
    course.mkdir()

    def publish(name, slide_type, source):
        cell = new_markdown_cell(f"# Title of {name}", metadata={"slideshow": {"slide_type": slide_type}})
        setup = new_code_cell('SOURCE = ""', metadata={"tags": ["setup"]})
        nbformat.write(new_notebook(cells=[cell, setup]), course / f"{name}.ipynb")
        assert main(["handout", str(site), "--html", "--from", str(course / f"{name}.ipynb"), *source]) == 0

    publish("10_b", "slide", ["--source", "git+https://github.com/owner/course.git@main"])
    before = {path: path.read_bytes() for path in site.glob("10_b*")}
    publish("9_a", "slide", [])
    assert len(before) == 2
    assert {path: path.read_bytes() for path in before} == before
    links = BeautifulSoup((site / "index.html").read_bytes(), "html.parser").select(".lessons a:not([download])")
    colab = "https://colab.research.google.com/github/owner/course/blob/gh-pages/notebooks/10_b.ipynb"
    assert [link["href"] for link in links] == ["9_a.html", "9_a-slides.html", "10_b.html", colab, "10_b-slides.html"]
    assert {"ewc-course/9_a.ipynb", "ewc-course/10_b.ipynb"} < set(zipfile.ZipFile(site / "ewc-course.zip").namelist())
    assert "Removed" not in capsys.readouterr().out
    publish("9_a", "", [])
    assert f"Removed {site / '9_a-slides.html'}" in capsys.readouterr().out


def test_the_missing_extra_is_named_before_anything_runs(tmp_path, monkeypatch, capsys):
    monkeypatch.setitem(LIBRARIES, "mathjax.js", ("not-installed", "mathjax.js"))
    for command in (["handout", str(tmp_path), "--html"], ["slides", str(tmp_path / "lecture.html")]):
        assert main(command) == 1
        assert "ewc-nb[pages]" in capsys.readouterr().err
    assert list(tmp_path.iterdir()) == []


@pytest.mark.slow
@pytest.mark.parametrize(
    ("cell", "message"),
    [
        (new_code_cell("%matplotlb inline"), "UsageError"),
        (new_code_cell("import ipywidgets; ipywidgets.interact(lambda x: 1 / 0, x=1)"), "ZeroDivisionError"),
        (new_code_cell("f(1, 2)"), "NotImplementedError: Pages run without the solutions"),
        (new_markdown_cell("![](attachment:lost.png)"), "missing attachment"),
        (new_markdown_cell("```mermaid\ngraph LR\n```"), "a page cannot draw Mermaid"),
    ],
    ids=["magic", "interact", "needs a solution", "attachment", "mermaid"],
)
def test_an_error_names_the_notebook_and_the_cell(tmp_path, capsys, cell, message):
    cells = [new_code_cell("1 / 0", metadata={"tags": ["notebook-only"]}), new_code_cell(SOLVED), cell]
    nbformat.write(new_notebook(cells=cells), tmp_path / "1.ipynb")
    assert main(["slides", str(tmp_path / "1.html"), "--from", str(tmp_path / "1.ipynb")]) == 1
    assert re.search(rf"1\.ipynb, cell 3 \(.*\): {message}", capsys.readouterr().err)
    assert not (tmp_path / "1.html").exists()


@pytest.mark.slow
@pytest.mark.browser
def test_our_lessons_as_pages(offline, tmp_path, monkeypatch):
    monkeypatch.setattr("ewc_nb.publish.executing.run_for_page", use_saved_outputs)
    page, site = offline, tmp_path / "site"
    assert main(["handout", str(site), "--html", "--from", str(lesson("01").parent)]) == 0
    for path in lessons()[1:]:  # the lecture has tests of its own
        page.goto((site / "index.html").as_uri())
        page.locator(f".lessons a[href='{path.stem}.html']").click()
        page.wait_for_url(f"**/{path.stem}.html")
        expect(page.locator("nav [aria-current]")).to_have_text(number_of(path.name))
        page.evaluate("MathJax.startup.promise")
        page.evaluate("document.querySelectorAll('.text_cell_render details').forEach(part => part.open = true)")
        text = "\n".join(page.locator(".text_cell_render").all_inner_texts())
        assert not re.search(r"\$|\\[a-z]{2}|<details", text), path.name
        text = page.locator("main").inner_text()
        if number_of(path.name) == "7":  # it teaches `sweep`, and shows that table as pandas prints it
            for raw in page.locator("table:has(th:text-is('lam'))").all_inner_texts():
                text = text.replace(raw, "")
        assert not re.search(r"BEGIN SOLUTION|\tNaN|\d{7}\.0", text), path.name  # a tab parts a table's columns
        assert page.locator("math").count() > 0
        assert page.locator("[data-mml-node=merror], [data-mml-node=mtext][fill=red]").count() == 0, path.name
        assert page.locator(".cell h2").count() == page.locator("h2[id] a.anchor-link").count() > 1
        for address in page.locator("a").evaluate_all("links => links.map(link => link.getAttribute('href'))"):
            assert ":" in address or (site / address.partition("#")[0]).exists()
        for width, alt in page.evaluate("[...document.images].map(image => [image.naturalWidth, image.alt])"):
            assert width > 0
            assert not alt.startswith("No description"), path.name
        expect_to_fit_every_screen(page, tmp_path)
    page.goto((site / "index.html").as_uri())
    expect_to_fit_every_screen(page, tmp_path)


@pytest.mark.slow
@pytest.mark.browser
def test_a_lecturers_lesson_with_each_kind_of_widget(offline, tmp_path):
    page, course, site = offline, tmp_path / "course", tmp_path / "site"
    (course / "data").mkdir(parents=True)
    (course / "data/count.txt").write_text("7")
    Image.new("L", (2, 2)).save(course / "data/my cat.png")
    setup = next(cell for cell in nbformat.read(lesson("01"), 4).cells if "setup" in tags(cell))
    cells = [new_markdown_cell("# Mine\n![A cat](data/my%20cat.png)"), new_markdown_cell(""), new_code_cell(""), setup]
    cells += [new_code_cell(code.strip()) for code in [SOLVED, *WIDGETS.split("---")]]
    nbformat.write(new_notebook(cells=cells), course / "1_mine.ipynb")
    assert main(["handout", str(site), "--html", "--from", str(course)]) == 0

    page.goto((site / "1_mine.html").as_uri())
    assert "the secret" not in page.content()
    assert not re.search(
        "Done: |Cancel|none for|LIVE|ot solved|Error", " ".join(page.locator(".output").all_inner_texts())
    )
    for name in ("A cat", "Seven apples"):
        assert page.get_by_alt_text(name).evaluate("image => image.naturalWidth") > 0
    expect_to_fit_every_screen(page, tmp_path)

    use_screen(page, 375, 16)
    explorer, wall, sweep, own_sweep = page.locator(".widget").all()
    picture = explorer.locator("img")
    for label, key, alt in (("Fruit", "End", "1 pears"), ("Count", "End", "2 pears"), ("Twice", " ", "2 pears twice")):
        explorer.get_by_label(label).press(key)
        expect(picture).to_have_attribute("alt", alt)
        assert picture.evaluate("image => image.decode().then(() => image.naturalWidth)") > 100
    assert page.evaluate("document.documentElement.scrollWidth") <= 375

    before = wall.locator("img").get_attribute("src")
    wall.get_by_role("slider").press("Home")
    expect(wall.locator("img")).not_to_have_attribute("src", before)
    expect(wall.locator("label:visible")).to_have_count(1)

    own_sweep.get_by_role("slider").press("Home")
    expect(own_sweep.locator(".said")).to_contain_text(re.compile(r"At λ = 10⁰: EXACT \d"))

    expect(sweep.get_by_role("checkbox")).to_have_count(0)  # the paper has no curves for digits
    sweep.get_by_label("Preset").select_option("mnist")
    expect(sweep.get_by_label("The paper's curves", exact=True)).to_be_visible()
    sweep.get_by_role("slider").press("ArrowRight")
    expect(sweep.locator(".said")).to_contain_text(re.compile("At λ = 10⁴.*MNIST", re.DOTALL))
    page.locator("nav a").first.click()
    page.go_back()
    expect(sweep.locator(".said")).to_contain_text(sweep.get_by_label("Preset").input_value(), ignore_case=True)

    for link, name in (("Download the notebook", "1_mine.ipynb"), ("the package", WHEEL), ("ewc-course.zip",) * 2):
        with page.expect_download() as download:
            page.get_by_role("link", name=link).click()
        assert download.value.suggested_filename == name
        download.value.save_as(tmp_path / "downloads" / name)
    expect_downloads_to_work(tmp_path / "downloads")


def expect_downloads_to_work(folder):
    """As on Colab, the set-up cell installs the wheel that lies beside it, and all else is there already."""
    with zipfile.ZipFile(folder / "ewc-course.zip") as archive:
        assert archive.read("ewc-course/data/count.txt") == b"7"
        for name in ("1_mine.ipynb", WHEEL):
            assert archive.read(f"ewc-course/{name}") == (folder / name).read_bytes()
    assert b"the secret" not in (folder / "1_mine.ipynb").read_bytes()
    with zipfile.ZipFile(folder / WHEEL) as wheel:
        assert [name for name in wheel.namelist() if name.endswith(".ipynb")] == []

    run(sys.executable, "-m", "venv", "--without-pip", folder / "env")
    (packages,) = folder.glob("env/lib/*/site-packages")
    for path in Path(sysconfig.get_path("purelib")).iterdir():
        if "ewc_nb" not in path.name:
            (packages / path.name).symlink_to(path)
    setup = next(cell for cell in nbformat.read(folder / "1_mine.ipynb", 4).cells if "setup" in tags(cell))
    use = "import ewc_nb.course; print(ewc_nb.__file__, len(ewc_nb.course.stored_successors()))"
    env = os.environ | {"PYTHONPATH": "", "PIP_NO_INDEX": "1", "PIP_NO_DEPS": "1"}
    assert str(packages) in run(folder / "env/bin/python", "-c", f"{setup.source}\n{use}", cwd=folder, env=env)
