from itertools import pairwise

import pytest
import torch

from ewc_nb.course import load_results, paper_curves, plot_sweeps
from ewc_nb.experiments.data import CIFAR_DEVIATIONS, CIFAR_MEANS
from ewc_nb.lessons.plots.charts import as_image, plot_grid, plot_intervals, plot_lines, plot_panels, plot_scales
from ewc_nb.lessons.plots.fisher import plot_draws


@pytest.mark.parametrize("high", [1.02, 1.5, 8, 90, 1e7])
def test_a_logarithmic_axis_has_readable_ticks_over_any_range(high):
    ax = plot_lines([0, 1], {"a": [0.97, high]}, log="y").axes[0]
    low, top = ax.get_ylim()
    in_view = [label for label in ax.get_yticklabels(which="both") if low <= label.get_position()[1] <= top]
    labels = [label.get_text() for label in in_view if label.get_text()]
    assert 2 <= len(set(labels)) == len(labels) <= 9
    assert not any("×" in label for label in labels)


def test_an_interval_is_students_t_and_a_single_value_has_none():
    ax = plot_intervals({"three": [1, 2, 3, float("nan")], "one": torch.tensor(5.0)}, "{:.2f}").axes[0]
    assert [text.get_text() for text in ax.texts[:2]] == ["2.00 ± 2.48", "5.00"]  # 4.303 / √3


@pytest.mark.parametrize("share", [False, True])
def test_panels_share_their_axes_when_asked(share):
    panels = {"large": {"a": [0, 1000]}, "small": {"a": [0, 1]}}
    large, small = plot_panels([0, 1], panels, share=share).axes
    assert (large.get_ylim() == small.get_ylim()) == share


def test_the_histogram_of_draws_counts_every_run_and_marks_their_mean():
    ax = plot_draws([0.001] * 98 + [1.0, 1.1], exact=0.1, empirical=0.001).axes[0]
    assert [bar.get_height() for bar in ax.patches] == [98, 2]
    assert [line.get_xdata()[0] for line in ax.lines] == pytest.approx([0.001, 0.1, 0.02198])


def test_a_size_of_zero_is_written_and_not_drawn():
    ax = plot_scales({"a": 2, "b": 0, "c": 0.5}, "size").axes[0]
    assert [text.get_text() for text in ax.texts] == ["", "exactly 0", "4 times smaller"]


@pytest.mark.parametrize("sizes", [{}, {"a": 0, "b": 1}, {"a": 1, "b": -1}, {"a": 1, "b": float("nan")}])
def test_sizes_that_have_no_ratio_are_refused(sizes):
    with pytest.raises(ValueError, match="the first must be positive"):
        plot_scales(sizes, "size")


def test_a_grid_writes_each_value_in_its_row_and_column():
    ax = plot_grid({"top": {"left": 0, "right": 0.25}, "bottom": {"right": 1, "left": 0.5}}).axes[0]
    written = {text.get_position(): text.get_text() for text in ax.texts}
    assert written == {(0.5, 0.5): "0%", (1.5, 0.5): "25%", (0.5, 1.5): "50%", (1.5, 1.5): "100%"}


@pytest.mark.parametrize("count", [3, 4, 5])
def test_the_ticks_of_many_sweeps_do_not_overlap(count):
    fig = plot_sweeps({str(panel): paper_curves("mnist") for panel in range(count)})
    fig.canvas.draw()
    assert len(fig.axes) == count
    for ax in fig.axes:
        low, high = ax.get_xlim()
        boxes = [tick.get_window_extent() for tick in ax.get_xticklabels() if low <= tick.get_position()[0] <= high]
        assert len(boxes) >= 3
        assert all(left.x1 + 2 < right.x0 for left, right in pairwise(boxes))


def test_the_papers_curves_are_drawn_only_for_the_panels_estimators():
    paper = paper_curves("mnist")
    ax = plot_sweeps(load_results("mnist").query("estimator == 'EXACT'"), paper=paper).axes[0]
    (dotted,) = [line for line in ax.lines if line.get_linestyle() == ":" and len(line.get_xdata())]
    assert dotted.get_ydata() == pytest.approx(paper.query("estimator == 'EXACT'").percent.tolist(), nan_ok=True)


def test_a_standardised_image_is_shown_as_it_was():
    image = torch.linspace(0, 1, 12).view(3, 2, 2)
    assert as_image((image - 0.5) / 0.25) == pytest.approx(image.permute(1, 2, 0).numpy(), abs=1e-6)


def test_a_standardised_cifar_image_is_shown_in_its_own_colours():
    dull = 0.3 + 0.2 * torch.rand(3, 32, 32)
    standardised = (dull - torch.tensor(CIFAR_MEANS)[:, None, None]) / torch.tensor(CIFAR_DEVIATIONS)[:, None, None]
    assert as_image(standardised) == pytest.approx(dull.permute(1, 2, 0).numpy(), abs=1e-6)
