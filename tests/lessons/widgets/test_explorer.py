import nbformat
import pytest

from ewc_nb.lessons.plots.charts import plot_lines
from ewc_nb.lessons.widgets.controls import slider
from ewc_nb.lessons.widgets.explorer import explore
from running import execute, outputs_of


def test_a_callbacks_error_is_shown_as_text_until_its_cause_is_gone():
    def draw(k):
        if k:
            raise ValueError("<b>no</b>")
        return plot_lines([0, 1], {"a": [0, 1]})

    explorer = explore(draw, k=slider("k", [0, 1]))
    explorer.controls["k"].value = 1
    assert "&lt;b&gt;no" in explorer.problem.value
    with pytest.raises(ValueError, match="no"):
        explorer.check()
    explorer.controls["k"].value = 0
    assert explorer.problem.value == ""
    with pytest.raises(ValueError, match="no"):
        explorer.move_controls()


def test_a_plain_list_of_options_becomes_a_menu():
    explorer = explore(lambda y: plot_lines([0, 1], {"a": y}, title=str(y)), y=[[0, 1], [5, 2]])
    explorer.controls["y"].index = 1
    assert "[5, 2]" in explorer.alt
    with pytest.raises(TypeError, match="y must be a list of options"):
        explore(print, y=3)


WAYS = [
    "fig, ax = plt.subplots(); ax.plot([0, k]); return fig",
    "return plt.subplots()[1].plot([0, k])[0].axes",
    "plt.plot([0, k])",
    "plt.plot([0, k]); plt.show()",
    "plt.plot([0, k]); plt.figure(); plt.plot([k, 0]); display(plt.gcf()); print(k)",
]


@pytest.mark.slow
def test_a_move_adds_no_output_however_the_figure_is_made(tmp_path):
    cells = ["import matplotlib.pyplot as plt\nfrom ewc_nb.course import explore, slider"]
    for way in WAYS:
        cells.append(f"def draw(k):\n    {way}\nwidget = explore(draw, k=slider('k', [1, 2, 3]))")
        cells.append("before = widget.image.value\nwidget.controls['k'].value = 2\nassert widget.image.value != before")
    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, cells)))
    assert outputs_of(execute(notebook, tmp_path)) == []
