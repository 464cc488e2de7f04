"""The lessons, widgets and plots on a second device."""

import threading
import time

import nbformat
import pytest
import torch

from ewc_nb import course
from ewc_nb.lessons.plots.style import png
from ewc_nb.lessons.widgets import jobs
from ewc_nb.lessons.widgets.sweep import SweepWidget
from ewc_nb.lessons.widgets.wall import ForgettingWall
from ewc_nb.publish.handout import lessons
from helpers import ROOT, TINY
from running import assert_shows_its_live_sweep, assert_solved, execute

pytestmark = pytest.mark.gpu
PLOTS = {name for name in vars(course) if name.startswith("plot_")}
REGISTER = (
    "import sys\nsys.path.append({tests!r})\nimport standin\nstandin.register()\nstandin.configure(float64=False)"
)


@pytest.mark.slow
@pytest.mark.parametrize("path", lessons(), ids=lambda path: path.stem)
def test_a_lesson_with_its_widgets_moved(device, path, tmp_path, request):
    notebook = nbformat.read(path, 4)
    first = "pass"
    if device == "standin":
        if "float64" not in request.node.name:
            pytest.skip("it runs without float64, which is the stricter test")
        first = REGISTER.format(tests=str(ROOT / "tests"))
        used = "assert standin.counts()[0] > 1000"
    else:
        # The smallest network has 35 kB of weights. MPS keeps no peak, but the lesson's variables are still there.
        measure = "current_allocated_memory" if device == "mps" else "max_memory_allocated"
        used = f"import torch\nassert torch.{device}.{measure}() > 30_000"
    notebook.cells = [nbformat.v4.new_code_cell(first), *notebook.cells, nbformat.v4.new_code_cell(used)]
    no_live_sweep = {"wait": False} if path.stem == "09_beyond_the_diagonal" else {}  # its last cell trains each method
    notebook = execute(notebook, tmp_path, device=device, **no_live_sweep)
    assert_solved(notebook)
    if path.stem == "05_lambda_sweep":
        assert_shows_its_live_sweep(notebook, f"Done: 71 of 71 digits runs finished on {device}")


def test_run_cancel_and_run_again(device):
    widget = SweepWidget(TINY, device=device, seeds=30, estimators="exact")
    widget.run_button.click()
    while widget.busy and not widget.finished:
        time.sleep(0.005)
    widget.cancel_button.click()
    assert 0 < len(kept := widget.wait()) < 90
    assert widget.status.value.startswith(f"Cancelled: {len(kept)} of 90")
    widget.run_button.click()
    assert len(widget.wait()) == 90
    assert widget.live.device.str.startswith(device).all()


def test_the_wall(device):
    expected = ForgettingWall(TINY, device="cpu").wait()
    assert ForgettingWall(TINY, device=device).wait().accuracy.tolist() == pytest.approx(expected.accuracy, abs=0.01)


def test_two_widgets_take_turns_where_threads_are_unsafe(device):
    if device == "cuda":
        pytest.skip("CUDA takes any number of threads")
    wall, waiting = ForgettingWall(TINY, device=device), threading.Event()
    with jobs.Job(print).data_on(torch.device(device), TINY):
        wall.controls["lam"].value = 10.0
        while wall.busy and not wall.worker.phase.startswith("Waiting"):
            waiting.wait(0.01)
        assert wall.missing()
    assert len(wall.wait()) == 2


def arguments(place):
    """For each public plot that takes tensors."""

    def rand(*shape):
        return torch.rand(shape, generator=torch.Generator().manual_seed(0), device="cpu").to(place)

    fishers = {name: {"0.weight": rand(4, 16) ** k, "0.bias": rand(4)} for k, name in enumerate(("EXACT", "SAMPLE"), 1)}
    line, y, pair = rand(8).sort().values, (rand(8) > 0.5).long(), ("EXACT", "SAMPLE")
    centre, matrix = rand(2), rand(2, 2) @ rand(2, 2).T + rand(2).diag()
    return {
        "plot_accuracy_matrix": (rand(3, 3), rand(3)),
        "plot_agreement": (fishers,),
        "plot_bars": ({"a": line[0], "b": line[1]},),
        "plot_batches": (rand(8, 2), "mean", [1, 2], {"a": line[:2]}, 1.0),
        "plot_carriers": (rand(8, 16), {"EXACT": line, "SAMPLE": line}),
        "plot_confusion": (y, y),
        "plot_ellipses": (rand(2), lambda theta: (theta - centre).square().sum(), matrix, 0.1),
        "plot_forgetting": (rand(8, 16), y, torch.stack([y, 1 - y]), rand(2, 2)),
        "plot_gradient_grid": ("EXACT", rand(8, 16), y, ["a", "b"], rand(8, 2), rand(8, 2, 16), {"EXACT": rand(16)}),
        "plot_grid": ({"a": {"b": line[0], "c": line[1]}},),
        "plot_lines": (line, {"a": line}),
        "plot_draws": (line + 1, 1.0, 1.0),
        "plot_intervals": ({"a": line, "b": line[0]},),
        "plot_network": (rand(16), [16, 8], [[0, 1], [2, 3]]),
        "plot_parabolas": (line, {"a": line, "b": line / 9}, {"a": 1.0, "b": 0.1}),
        "plot_matrices": ({"a": matrix, "b": matrix}, [1, 1]),
        "plot_panels": (line, {"a": {"b": line}, "c": {"b": line}}),
        "plot_passages": ({"a": {"b": ("8 places", line)}},),
        "plot_probabilities": (rand(8, 16), line, line, "a"),
        "plot_scales": ({"a": line[0], "b": line[1]}, "size"),
        "plot_scatter": (fishers, *pair),
        "plot_scenarios": ({"a": {"b": line[0], "c": line[1]}, "d": {"b": line[2]}},),
        "plot_squares": (rand(2, 16), ["a", "b"], rand(2, 2), rand(2, 2), rand(2, 2)),
        "plot_tasks": ({"A": rand(8, 16), "B": rand(8, 16)}, y),
        "plot_training": (rand(3, 2).tolist(), {"a": rand(3, 2).tolist()}),
        "plot_toy": ({name: (rand(8, 2), y.float()) for name in "AB"}, rand(3, 2), 1),
        "plot_valleys": ({name: (rand(8, 2), y.float()) for name in "AB"}, {"a": rand(3, 2), "b": rand(3, 2)}),
    }


@pytest.mark.parametrize("name", sorted(PLOTS - {"plot_paired", "plot_sweeps", "plot_trade_off"}))
def test_a_plot_takes_the_devices_tensors(device, name):
    plot = getattr(course, name)
    expected = png(plot(*arguments("cpu")[name]))
    with torch.device(device):  # also the default device
        found = png(plot(*arguments(device)[name]))
    assert found == expected or (name == "plot_ellipses" and device != "standin")  # which computes on the device
