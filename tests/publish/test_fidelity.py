"""Pages and slides against JupyterLab itself, cell by cell. Screenshots go to the test's temporary folder."""

import nbformat
import pytest
from playwright.sync_api import expect

from everything import write_everything
from ewc_nb.cli import main
from test_browser import READY, lab  # noqa: F401

SEEN = """cells => cells.map(cell => {
    const parts = [...cell.querySelectorAll(
        ".jp-RenderedMarkdown:not(.jp-OutputArea *), .jp-OutputArea, .text_cell_render, .output")];
    const all = selector => parts.flatMap(part => [...part.querySelectorAll(selector)]);
    const formulas = all("mjx-container math").map(math => [math.getAttribute("display"), math.textContent]);
    const pictures = all("img").map(image => image.naturalWidth > 0);
    const table = all("tr").map(row => row.cells.length);
    const text = parts.map(part => {
        const copy = part.cloneNode(true);
        const hidden = "mjx-container, script, style, .anchor-link, .jp-InternalAnchorLink, .jp-OutputPrompt";
        for (const each of copy.querySelectorAll(hidden)) each.remove();
        return copy.textContent.replace(/\\s/g, "");
    }).join("");
    return {formulas, pictures, table, text};
})"""

RED = "rgb(231, 92, 88)"
OTHERWISE = {  # where a page is meant to differ, by a part of the cell's source
    "JSON({": {"text": '{"depth":3}'},  # not a tree that folds
    "@w.interact": {"text": "power3colourredThepoweris3", "pictures": [True]},  # the controls as they were left
}


def comparable(seen):
    """MathJax's versions differ in an invisible sign, and in which character they take for a double bar."""
    formulas = [(display, text.replace("\u2061", "").replace("‖", "∥")) for display, text in seen["formulas"]]
    return seen | {"formulas": formulas}


@pytest.mark.slow
@pytest.mark.browser
def test_pages_and_slides_show_what_jupyterlab_shows(page, lab, tmp_path):  # noqa: F811
    url, token, folder = lab
    path = write_everything(folder)
    page.set_viewport_size({"width": 1100, "height": 5000})
    page.goto(f"{url}lab/tree/{path.name}?token={token}")
    page.wait_for_function(READY)
    page.evaluate("() => { jupyterapp.commands.execute('notebook:run-all-cells') }")
    page.get_by_text("division by zero").wait_for()
    page.locator(".widget-image").wait_for()
    page.wait_for_function("[...document.images].every(image => image.complete)")
    cells = page.locator(".jp-Notebook:visible .jp-Cell")
    expect(cells.filter(has_text="Slanted").locator("mjx-container")).to_have_count(3)
    page.screenshot(path=tmp_path / "lab.png")
    expected = [comparable(seen) for seen in cells.evaluate_all(SEEN)][:-1]  # the raw cell has no rendered part
    sources = [cell.source for cell in nbformat.read(path, 4).cells]

    assert main(["handout", str(tmp_path / "site"), "--html", "--from", str(path)]) == 0
    assert main(["slides", str(tmp_path / "slides.html"), "--from", str(path)]) == 0
    faults = []
    page.goto("about:blank")
    page.context.set_offline(True)
    page.on("pageerror", lambda error: faults.append(error))
    page.on("requestfailed", lambda request: faults.append(request.url))
    for file in (tmp_path / "site" / f"{path.stem}.html", tmp_path / "slides.html"):
        page.goto(file.as_uri())
        page.evaluate("MathJax.startup.promise")
        page.screenshot(path=file.with_suffix(".png"))
        found = page.locator(".cell").evaluate_all(SEEN)
        for source, ours, theirs in zip(sources[:-1], map(comparable, found), expected, strict=True):
            wanted = theirs | next((seen for mark, seen in OTHERWISE.items() if mark in source), {})
            faults += [f"{source}: {ours[key]} is not {wanted[key]}" for key in ours if ours[key] != wanted[key]]
        assert "Raw <b>$text$</b>" in page.locator("body").text_content()
        assert page.locator(".ansi-red-fg").first.evaluate("e => getComputedStyle(e).color") == RED
    assert not faults, "\n".join(map(str, faults))
