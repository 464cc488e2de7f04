import pytest
import torch

from ewc_nb.lessons.plots.charts import plot_intervals, plot_lines, plot_panels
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
