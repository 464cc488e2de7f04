"""The widgets in JupyterLab, in a Chromium that can reach loopback alone. Screenshots go to the temporary folder.

Starting a kernel and a page costs more than any check. So one small notebook holds each kind of widget once, and one
test takes them all through their checks.
"""

import json
import os
import re
import secrets
import subprocess
import time

import nbformat
import pytest
from playwright.sync_api import expect

from ewc_nb.lessons.plots.wall import AXIS_LEFT, AXIS_WIDTH
from ewc_nb.publish.course_files import lessons
from helpers import command

pytestmark = [pytest.mark.slow, pytest.mark.browser]
SETTINGS = {
    "apputils-extension/notification": {"fetchNews": "false", "checkForUpdates": False},
    "notebook-extension/tracker": {"windowingMode": "none"},  # or the cells below the screen would be drawn late
    "docmanager-extension/plugin": {"autosave": False},
}
PANEL = "jupyterapp.shell.currentWidget"
KERNEL = "window.jupyterapp?.shell.currentWidget?.sessionContext?.session?.kernel"
READY = f"() => {KERNEL}?.connectionStatus === 'connected' && {KERNEL}.status === 'idle'"
CELLS = f"[...{PANEL}.model.cells]"
RECORD = """element => {
    window.said = "";
    new MutationObserver(() => said += element.textContent).observe(element, {childList: true, subtree: true});
}"""
WIDGETS = [
    """from dataclasses import replace
from ewc_nb.course import ForgettingWall, SweepWidget, checkbox, dropdown, explore, get_preset, plot_bars, slider""",
    """def draw(fruit, count, double):
    return plot_bars({fruit: count * (1 + double)})

explore(draw, fruit=dropdown("Fruit", ["pears", "plums"]), count=slider("Count", [1, 2]), double=checkbox("Twice"))""",
    "ForgettingWall()",
    "SweepWidget(out=None)",
    'mine = replace(get_preset("digits"), name="mine", steps=5, lambdas=[1, 10])',
    'SweepWidget(mine, estimators="exact")',
]
STORED_SWEEP, EXPERIMENT, OWN_SWEEP = 3, 4, 5  # places among those cells
DROP = """
import threading, ipywidgets
send = ipywidgets.Widget._send
ipywidgets.Widget._send = lambda *args, **kw: None if "ewc-nb" in threading.current_thread().name else send(*args, **kw)
"""
expect.set_options(timeout=180_000)


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    """Starts `ewc-nb lab`. Gives its address, its token and the folder of its notebooks."""
    home = tmp_path_factory.mktemp("lab")
    for name, values in SETTINGS.items():
        path = home / f"settings/@jupyterlab/{name}.jupyterlab-settings"
        path.parent.mkdir(parents=True)
        path.write_text(json.dumps(values))
    token = secrets.token_hex()
    folders = {
        "JUPYTERLAB_SETTINGS_DIR": "settings",
        "JUPYTERLAB_WORKSPACES_DIR": "workspaces",
        "JUPYTER_CONFIG_DIR": "config",
        "JUPYTER_RUNTIME_DIR": "runtime",
    }
    env = os.environ | {key: str(home / name) for key, name in folders.items()} | {"JUPYTER_TOKEN": token}
    options = [
        *("--no-browser", "--ip=127.0.0.1", "--port=0", "--LabApp.expose_app_in_browser=True"),
        *("--LabApp.news_url=None", "--LabApp.extension_manager=readonly"),
        "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
    ]
    with subprocess.Popen(command("lab", home / "course", *options), env=env) as server:
        try:
            found = []
            while not found:
                assert server.poll() is None
                time.sleep(0.2)
                found = [path for path in home.glob("runtime/jpserver-*.json") if path.stat().st_size]
            yield json.loads(found[0].read_text())["url"], token, home / "course"
        finally:
            server.terminate()


def open_and_run(page, lab, path):
    url, token, _ = lab
    page.goto(f"{url}{path}?token={token}")
    page.wait_for_function(READY)
    run_all(page)


def run_all(page):
    page.evaluate("() => { jupyterapp.commands.execute('notebook:run-all-cells') }")
    page.wait_for_function(f"() => {CELLS}.some(cell => cell.executionState === 'running')")
    page.wait_for_function(f"() => {CELLS}.every(cell => cell.type !== 'code' || cell.executionCount)")
    assert page.locator(".jupyter-widgets-error-widget, .jp-OutputArea [data-mime-type$=stderr]").count() == 0


def run_cell(page, place, source=None):
    if source is not None:
        page.evaluate(f"source => {CELLS}[{place}].sharedModel.setSource(source)", source)
    page.evaluate(f"() => {{ {PANEL}.content.deselectAll(); {PANEL}.content.activeCellIndex = {place} }}")
    page.evaluate("() => jupyterapp.commands.execute('notebook:run-cell').then(() => {})")


def in_kernel(page, code):
    """Run the code, and fail if it raises."""
    reply = page.evaluate(f"code => {KERNEL}.requestExecute({{code}}).done.then(reply => reply.content)", code)
    assert reply["status"] == "ok", reply


def expect_to_fit(page, widget, path):
    """Whole, between JupyterLab's toolbar and its status bar, with the file browser open."""
    widget.evaluate("widget => widget.scrollIntoView({block: 'center'})")
    box, room = widget.bounding_box(), page.locator(".jp-Notebook:visible").bounding_box()
    page.screenshot(path=path)
    assert box["height"] <= room["height"]
    assert widget.evaluate("widget => widget.scrollWidth <= widget.clientWidth + 4")


def expect_new_picture(widget, action):
    picture = widget.locator("img.widget-image")
    before = picture.get_attribute("src")
    action()
    expect(picture).not_to_have_attribute("src", before)
    expect(widget.locator(".ewc-error")).to_have_count(0)


def type_lambda(box, text):
    box.fill(text)
    box.press("Enter")


def check_the_explorer(page, widget):
    outputs = page.locator(".jp-OutputArea-child").count()
    expect_new_picture(widget, lambda: widget.locator(".noUi-handle").press("ArrowRight"))
    expect_new_picture(widget, lambda: widget.get_by_label("Fruit").press("ArrowDown"))
    expect_new_picture(widget, lambda: widget.get_by_label("Twice").press("Space"))
    assert page.locator(".jp-OutputArea-child").count() == outputs
    expect(widget.locator(".widget-readout")).not_to_have_attribute("contenteditable", "true")


def check_the_keys(page, widget):
    """Letters stay in a control, while Ctrl+S and Escape reach JupyterLab."""
    cells = page.evaluate(f"{CELLS}.length")
    for control in widget.locator("select, input, .noUi-handle").all():
        control.focus()
        page.keyboard.type("abdd")
        expect(control).to_be_focused()
    assert page.evaluate(f"{CELLS}.length") == cells
    assert page.evaluate(f"{PANEL}.model.dirty")
    page.keyboard.press("Control+s")
    page.wait_for_function(f"() => !{PANEL}.model.dirty")
    page.keyboard.press("Escape")
    expect(page.locator(".jp-Cell:has(.ewc-explorer)")).to_be_focused()


def check_the_wall(page, wall, folder):
    status = wall.locator(".ewc-status")
    task, lam, right_lam = wall.locator(".noUi-handle").all()
    expect_to_fit(page, wall, folder / "wall.png")
    picture = wall.locator("img.widget-image").bounding_box()
    axis = [picture["x"] + AXIS_LEFT * picture["width"], AXIS_WIDTH * picture["width"]]
    for track in wall.locator(".ewc-on-axis .noUi-base").all():
        assert [track.bounding_box()[key] for key in ("x", "width")] == pytest.approx(axis, abs=4)

    expect_new_picture(wall, lambda: task.press("ArrowLeft"))
    status.evaluate(RECORD)  # on a quick machine it is busy too briefly to catch by looking
    expect_new_picture(wall, lambda: lam.press("ArrowRight"))
    expect(status).to_contain_text("Trained on cpu")
    assert re.search("Training|Loading|Starting", page.evaluate("said"))

    lam.hover()
    page.mouse.down()
    page.mouse.move(lam.bounding_box()["x"] - 50, lam.bounding_box()["y"], steps=3)
    expect(status).to_contain_text("Trained on cpu")  # nothing trains during a drag
    expect_new_picture(wall, page.mouse.up)

    box = wall.locator(".ewc-typed input").last
    expect_new_picture(wall, lambda: type_lambda(box, "1.1e7"))
    expect(wall.locator(".ewc-described")).to_contain_text("BATCHED (b=32) at λ = 1.1×10⁷")
    expect(wall.get_by_label("Same λ")).not_to_be_checked()
    expect(right_lam).to_have_attribute("aria-valuenow", re.compile(r"^36\b"))
    type_lambda(box, "10,000")
    expect(wall.locator(".ewc-warning")).to_contain_text("without commas")
    expect(box).to_have_value("1.1e7")

    menu = wall.get_by_label("Left", exact=True)
    expect_new_picture(wall, lambda: menu.press("ArrowUp"))
    expect(menu).to_have_value("no EWC")
    expect_new_picture(wall, lambda: wall.get_by_label("Stored curves").press("Space"))
    expect_new_picture(wall, lambda: wall.get_by_label("Seed").press("ArrowUp"))
    page.screenshot(path=folder / "wall-moved.png")


def check_stored_sweeps(page, widget, folder):
    banner, readout = widget.locator(".ewc-banner"), widget.locator(".ewc-readout")
    expect(banner).to_contain_text("STORED")
    expect_new_picture(widget, lambda: widget.locator(".noUi-handle").press("ArrowRight"))
    expect(readout).to_contain_text("At λ = 10⁴")
    expect_to_fit(page, widget, folder / "stored.png")

    widget.get_by_label("Preset").select_option("mnist")
    widget.get_by_label("The paper's curves").check()
    expect(banner).to_contain_text("read off the paper's figure")
    expect_to_fit(page, widget, folder / "paper.png")
    expect_new_picture(widget, widget.get_by_label("Each Fisher sums to 1").check)
    type_lambda(widget.locator(".ewc-typed input"), "1")
    expect(readout).to_contain_text("At λ = 10⁰: EXACT")
    widget.locator(".noUi-handle").press("ArrowLeft")  # this stored sweep starts below the preset's first λ
    expect(readout).to_contain_text("At λ = 10⁻¹: EXACT")
    widget.get_by_label("Preset").select_option("digits")
    expect(banner).to_contain_text("digits")


def check_run_and_cancel(page, widget, folder):
    banner, readout, status = (widget.locator(f".ewc-{name}") for name in ("banner", "readout", "status"))
    widget.get_by_label("Seeds").select_option("30")
    widget.get_by_role("button", name="Run").click()
    expect(banner).to_contain_text(re.compile(r"LIVE.* \d+ runs"))
    expect_new_picture(widget, lambda: widget.locator(".noUi-handle").press("ArrowRight"))
    run_cell(page, OWN_SWEEP)  # another widget is made
    expect(status).to_contain_text("Running")
    expect_to_fit(page, widget, folder / "running.png")
    widget.get_by_role("button", name="Cancel").click()
    expect(status).to_contain_text(re.compile(r"Cancelled: [1-9]\d* of 2130"))
    expect(readout).to_contain_text("EXACT")

    widget.get_by_role("button", name="Run").click()
    expect(widget.get_by_role("button", name="Cancel")).to_be_enabled()
    run_cell(page, STORED_SWEEP)  # its own cell, which takes its Cancel button away
    in_kernel(page, "import threading; assert 'Job' not in str(threading.enumerate())")


def check_own_sweep(page, widget, folder):
    """Run follows an edit, its results arrive without messages from threads, and they outlive the kernel."""
    banner, status = widget.locator(".ewc-banner"), widget.locator(".ewc-status")
    run = widget.get_by_role("button", name="Run")
    run_cell(page, EXPERIMENT, WIDGETS[EXPERIMENT].replace("[1, 10]", "[1, 10, 100]"))
    in_kernel(page, DROP)  # as Colab does
    widget.get_by_label("Seeds").select_option("2")
    run.press("Enter")
    expect(status).to_contain_text("Done: 8 of 8 mine runs finished on cpu")
    expect(run).to_be_enabled()
    expect(widget.locator(".ewc-pulse")).to_be_disabled()

    page.evaluate(f"() => {PANEL}.sessionContext.restartKernel()")
    page.wait_for_function(READY)
    for place in (0, EXPERIMENT, OWN_SWEEP):
        run_cell(page, place)
    expect(status).not_to_contain_text("Done")
    expect(banner).to_contain_text(re.compile("LIVE.*8 runs, 2 seeds"))
    expect(status).to_contain_text("These runs are all finished")
    expect_to_fit(page, widget, folder / "restarted.png")


def test_each_kind_of_widget(page, lab, tmp_path):
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(source) for source in WIDGETS])
    notebook.metadata.kernelspec = {"name": "python3", "display_name": "Python 3"}
    nbformat.write(notebook, lab[2] / "widgets.ipynb")
    open_and_run(page, lab, "lab/workspaces/widgets/tree/widgets.ipynb")
    check_the_explorer(page, page.locator(".ewc-explorer"))
    check_the_keys(page, page.locator(".ewc-explorer"))
    check_the_wall(page, page.locator(".ewc-wall"), tmp_path)
    check_stored_sweeps(page, page.locator(".ewc-sweep").first, tmp_path)
    check_run_and_cancel(page, page.locator(".ewc-sweep").first, tmp_path)
    check_own_sweep(page, page.locator(".ewc-sweep").last, tmp_path)


def test_the_clicker_works_after_any_button_and_when_pressed_twice(page, lab):
    cells = [
        nbformat.v4.new_code_cell(WIDGETS[0] + ", Question"),
        nbformat.v4.new_markdown_cell("# Start"),
        nbformat.v4.new_code_cell("SweepWidget(seeds=30, out=None)"),
        *[nbformat.v4.new_code_cell("Question('Which?', ['a', 'b'], 'A', 'So.', plot_bars({'a': 1}))")] * 2,
    ]
    notebook = nbformat.v4.new_notebook(metadata={"kernelspec": {"name": "python3", "display_name": "Python 3"}})
    notebook.cells = [nbformat.from_dict(cell | {"id": f"cell-{i}"}) for i, cell in enumerate(cells)]
    nbformat.write(notebook, lab[2] / "clicker.ipynb")
    open_and_run(page, lab, "lab/workspaces/clicker/tree/clicker.ipynb")
    expect(page.locator(".ewc-question")).to_have_count(2)
    sweep, answers = page.locator(".ewc-sweep"), page.locator(".ewc-told").all()
    page.locator(".jp-Cell").last.focus()
    page.keyboard.press("PageDown")
    page.keyboard.press("PageDown")
    for name in ("Run", "Cancel"):
        button = sweep.get_by_role("button", name=name)
        button.click()
        expect(button).to_be_disabled()
    page.wait_for_function("() => document.activeElement === document.body")
    for _ in range(4):  # to the first question, its answer, the second, and its answer
        page.keyboard.press("PageDown")
    for answer in reversed(answers):
        expect(answer).to_be_visible()


def test_the_lecture_goes_step_by_step_and_every_lesson_opens_well(page, lab, tmp_path):
    open_and_run(page, lab, "")  # the lab opens on the lecture
    expect(page.locator(".ewc-question")).to_have_count(11)
    expect(page.locator(".jp-CodeCell .cm-editor:visible")).to_have_count(0)
    page.locator(".jp-Cell").last.focus()

    def expect_alone_in_view(step, name):
        expect(step.locator(".jp-RenderedMarkdown, .jp-OutputArea").first).to_be_in_viewport(ratio=0.99, timeout=20_000)
        page.screenshot(path=tmp_path / f"{name}.png")

    steps = page.locator(".jp-MarkdownCell, .jp-CodeCell:has(.jp-OutputArea-child)").all()
    for number, step in enumerate(steps):
        page.keyboard.press("PageDown")
        expect_alone_in_view(step, f"{number:02}")
        if step.locator(".ewc-question").count():
            hidden = [step.locator(".ewc-told"), step.locator("img.widget-image")]
            assert not any(part.is_visible() for part in hidden)
            expect(steps[number + 1].locator(".jp-RenderedMarkdown, .jp-OutputArea").first).not_to_be_in_viewport()
            page.keyboard.press("PageDown")
            for part in hidden:
                expect(part).to_be_visible()
            expect_alone_in_view(step, f"{number:02}-answer")
        for handle in step.locator(".noUi-handle:visible").all()[:1]:  # and the next PageDown must still work
            expect_new_picture(step, lambda handle=handle: handle.press("ArrowLeft"))
    last_question = page.locator(".ewc-told").last
    while last_question.is_visible():
        page.keyboard.press("PageUp")
        page.wait_for_timeout(300)
    expect(page.locator(".ewc-asked").last).to_be_visible()
    expect(page.locator("mjx-merror")).to_have_count(0)

    # As they were saved, and without a kernel: a picture begins on the first screen, and MathJax takes all formulas.
    for path in lessons()[1:]:
        options = {"path": path.name, "kernelPreference": {"shouldStart": False, "canStart": False}}
        page.evaluate(f"() => {{ {PANEL}.model.dirty = false; {PANEL}.close() }}")
        page.evaluate("options => jupyterapp.commands.execute('docmanager:open', options).then(() => {})", options)
        picture = page.locator(".jp-Notebook:visible .jp-OutputArea img").first
        expect(picture).to_be_attached()
        page.screenshot(path=tmp_path / f"{path.stem}.png")
        expect(picture, path.name).to_be_in_viewport(ratio=0.4, timeout=20_000)
        expect(page.locator(".jp-RenderedMarkdown", has_text="$"), path.name).to_have_count(0)
        expect(page.locator("mjx-merror"), path.name).to_have_count(0)
