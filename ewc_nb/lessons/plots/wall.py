"""The picture of the wall of digits: two networks' test images task by task, over a chart of their accuracy."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, Protocol

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle
from matplotlib.ticker import MultipleLocator
from torch import Tensor

from ewc_nb.core.tasks import Task
from ewc_nb.experiments.experiment import Experiment
from ewc_nb.lessons.plots.charts import WRONG, class_names, draw_row, fair_sample, mark_wrong
from ewc_nb.lessons.plots.style import DARK, GREY, Backdrop, blank_figure, log_axis, look, power
from ewc_nb.results.schema import NO_EWC, Row, by_task, key_of

Curves = Mapping[str, pd.DataFrame]  # by estimator
IMAGES = 10  # in a row
# Places are in image widths.
LEFTS = (0.0, IMAGES + 5.7)  # of each side's first image
ACCURACY_AT = IMAGES + 1.6  # the right edge of a side's accuracies, from its first image
TRACE_AT = IMAGES + 4.7  # and of its λ × trace
EDGES = (-4.6, LEFTS[1] + TRACE_AT + 0.2)  # of the picture
PITCH = 1.08  # between rows
# The λ axis, in shares of the picture's width. The sliders lie under it.
AXIS_LEFT = 0.12
AXIS_WIDTH = 0.66
LOWEST = {"digits": 75, "mnist": 60}  # of the axis of the mean accuracy; a point below it sits on the edge


class Side(Protocol):
    """The numbers of one network."""

    @property
    def row(self) -> Row:
        """Its row of results."""

    @property
    def right(self) -> Sequence[Sequence[Tensor]]:
        """[t][k]: after task t, which of task k's test images it classifies correctly, for k ≤ t."""


def strengths(row: Row, task_count: int) -> list[float]:
    """λ times the trace of each task's Fisher, as it enters the penalty. The last task's Fisher never does."""
    if row["estimator"] == NO_EWC:
        return [0.0] * (task_count - 1)
    traces = np.array([row[column] for column in by_task("trace", task_count - 1)])
    if row["normalize"]:
        traces = np.sign(traces)  # each Fisher sums to 1, unless it is zero
    return (row["lam"] * traces).tolist()


def two_digits(value: float) -> str:
    """The value to two digits, so that it fits its column."""
    rounded = float(f"{value:.2g}")
    return f"{rounded:,g}" if 1e-4 <= rounded < 1e5 else power(rounded)


def look_of(name: str) -> dict[str, Any]:
    return {"color": DARK, "marker": "o"} if name == NO_EWC else look(name)


def accuracy_of(side: Side, after: int, task: int) -> float:
    """A task's test accuracy from 0 to 1, after a task that is not earlier. Both count from 0."""
    right = side.right[after][task]
    return int(right.sum()) / len(right)


def draw_marks(ax: Axes, left: float, side: Side, samples: Sequence[list[int]], after: int, traces: bool) -> None:
    """One side's title, the marks on its wrong images, and its columns of numbers."""
    name = side.row["estimator"]
    color = look_of(name)["color"]
    short_name = name if len(name) <= 22 else f"{name[:21]}…"
    title = "no EWC" if name == NO_EWC else f"{short_name}, λ = {power(side.row['lam'])}"
    ax.text(left - 0.4, -1.85, title, va="center", fontsize=16, fontweight="bold", color=color)
    state = f"after task {after}" if side.row["status"] == "ok" else "training diverged"
    ax.text(left - 0.4, -0.95, f"{state}; ✗ = wrong", va="center", fontsize=12, color=DARK)

    def write(x: float, y: float, words: str, **style: Any) -> None:
        ax.text(left + x, y, words, ha="right", va="center", **style)

    write(ACCURACY_AT, -0.95, "accuracy", fontsize=12, color=DARK)
    wrong = []
    for k, right in enumerate(side.right[after - 1]):
        wrong += [(left + i, PITCH * k) for i, ok in enumerate(right[samples[k]]) if not ok]
        accuracy = accuracy_of(side, after - 1, k)
        style = {"color": WRONG, "fontweight": "bold"} if accuracy < accuracy_of(side, k, k) - 0.1 else {}
        write(ACCURACY_AT, PITCH * k, f"{accuracy:.0%}", fontsize=15, **style)
    mark_wrong(ax, wrong, size=9)
    if traces:
        write(TRACE_AT, -0.95, "λ × trace", fontsize=12, color=color)
        for k, strength in enumerate(strengths(side.row, len(samples))[:after]):
            if np.isfinite(strength):
                write(TRACE_AT, PITCH * k, two_digits(strength), fontsize=13, color=color)
    if after < len(samples):  # the tasks still to come
        ax.add_artist(Rectangle((left - 0.5, PITCH * after - 0.5), IMAGES, 9, color="white", alpha=0.85))


def draw_over_time(ax: Axes, side: Side, after: int) -> None:
    """Each task's accuracy since it was learned. The first task stands out, and the others are grey."""
    style = look_of(side.row["estimator"])
    for k in reversed(range(after)):
        times = np.arange(k, after)
        percent = [max(100 * accuracy_of(side, t, k), ax.get_ylim()[0]) for t in range(k, after)]
        if k:
            ax.plot(times + 1, percent, ".-", color=GREY, linewidth=1, clip_on=False)
        else:
            ax.plot(times + 1, percent, linewidth=3, markersize=8, clip_on=False, **style)
            ax.text(after + 0.15, percent[-1], "task 1", va="center", fontsize=13, color=style["color"])


def draw_stored(ax: Axes, names: Sequence[str], means: Curves) -> None:
    """The stored curves of these estimators, if there are any, and the key of the chart against λ."""
    key = ["a marker for each run"]
    if means:
        seeds = means[NO_EWC].seeds.iloc[0]
        key += [f"▬ stored: mean of {seeds}", "     seeds ± std. error", "- - stored, no EWC"]
        ax.axhline(means[NO_EWC].percent.iloc[0], color=DARK, linestyle="--", linewidth=1)
        for name in dict.fromkeys(names):
            if name in means and name != NO_EWC:
                at, percent, sem = (means[name][column].to_numpy() for column in ("lam", "percent", "sem"))
                ax.fill_between(at, percent - sem, percent + sem, color=look(name)["color"], alpha=0.3, lw=1.5)
    ax.text(1.03, 0.5, "\n".join(key), transform=ax.transAxes, va="center", fontsize=12, color=DARK)


def draw_runs(ax: Axes, sides: Sequence[Side], tried: Sequence[Row], lowest: float) -> None:
    """A line at each side's λ, and a point for each run. The run without EWC has no λ, and is a level line."""
    for side in sides:
        if side.row["estimator"] != NO_EWC:
            ax.axvline(side.row["lam"], color=DARK, linewidth=1)
    for name in sorted({row["estimator"] for row in tried} - {NO_EWC}):
        points = sorted((row["lam"], max(100 * row["accuracy"], lowest)) for row in tried if row["estimator"] == name)
        ax.plot(*np.transpose(points), color=look(name)["color"], linewidth=1)
    for row in tried:
        percent = max(100 * row["accuracy"], lowest)
        if row["estimator"] == NO_EWC:
            ax.axhline(percent, color=DARK, linewidth=1.5)
            ax.text(0.99, percent, "no EWC", transform=ax.get_yaxis_transform(), ha="right", va="bottom")
        else:
            style: dict[str, Any] = {"markeredgecolor": DARK, "markeredgewidth": 0.6} | look(row["estimator"])
            ax.plot(row["lam"], percent, markersize=9, clip_on=False, **style)


class WallFigure:
    """The images and axes are drawn once. `frame` then draws only what training changes.

    The chart under the images shows the accuracy against λ. Two runs alone would leave that chart almost empty, so
    until there is more to draw, it shows each side's accuracy over time.
    """

    def __init__(self, preset: Experiment, tasks: Sequence[Task], lambdas: Sequence[float]) -> None:
        self.tasks = tasks
        self.samples = [fair_sample(task, IMAGES) for task in tasks]
        self.lambdas = lambdas
        self.lowest = LOWEST.get(preset.dataset, 50)

    def figure_with_images(self) -> Figure:
        """A new figure, whose lower part is still empty."""
        fig = blank_figure(10.4, 3.9, dpi=120)
        ax = fig.add_axes((0, 0.41, 1, 0.59), xlim=EDGES, ylim=(5.0, -2.5))
        ax.set_axis_off()
        ax.set_autoscale_on(False)
        for k, (task, sample) in enumerate(zip(self.tasks, self.samples, strict=True)):
            names = class_names(task)
            label = f"task {k + 1}: {' or '.join(names)}" if len(names[0]) == 1 else f"{k + 1}: {', '.join(names)}"
            ax.text(-0.6, PITCH * k, label, ha="right", va="center", fontsize=12)
            for left in LEFTS:
                draw_row(ax, task.test[0][sample], left, PITCH * k)
        ax.set_aspect("auto")
        return fig

    @cached_property
    def over_time(self) -> Backdrop:
        """The images, and under each side's the axes for `draw_over_time`."""
        fig = self.figure_with_images()
        width = EDGES[1] - EDGES[0]
        count = len(self.tasks)
        for left in LEFTS:
            ax = fig.add_axes(((left - 0.5 - EDGES[0]) / width, 0.125, IMAGES / width, 0.26))
            ax.set(xlim=(0.8, count + 0.2), ylim=(40, 103), xticks=range(1, count + 1), yticks=[50, 75, 100])
            ax.set_xlabel("after task", fontsize=12, labelpad=0)
            ax.spines[["top", "right"]].set_visible(False)
            ax.tick_params(labelsize=12)
        fig.axes[1].set_ylabel("accuracy\non each\ntask (%)", rotation=0, ha="right", va="center", fontsize=11)
        return Backdrop(fig)

    @cached_property
    def against_lambda(self) -> Backdrop:
        """The images, and under them the axes for `draw_runs`."""
        fig = self.figure_with_images()
        ax = fig.add_axes((AXIS_LEFT, 0.085, AXIS_WIDTH, 0.3))
        log_axis(ax.xaxis, most=8)
        ax.set(xlim=(self.lambdas[0], self.lambdas[-1]), ylim=(self.lowest - 1, 102))
        ax.set_ylabel("final\nmean\naccuracy\n(%)", rotation=0, ha="right", va="center", fontsize=11)
        ax.text(-0.06, -0.08, "λ", transform=ax.transAxes, ha="right", va="top", fontsize=13)
        ax.spines[["top", "right"]].set_visible(False)
        ax.tick_params(labelsize=12)
        ax.yaxis.set_major_locator(MultipleLocator(10 if self.lowest > 60 else 20))
        return Backdrop(fig)

    def frame(self, sides: Sequence[Side], after: int, tried: Sequence[Row], means: Curves, traces: bool) -> bytes:
        """A PNG of the two sides after this many tasks.

        tried: the rows of this seed's runs, for the chart against λ.
        means: the stored curves, or nothing.
        traces: whether to show λ × trace.
        """
        names = [side.row["estimator"] for side in sides]
        keys = [key_of(side.row) for side in sides]
        tried = [row for row in tried if row["estimator"] in names]
        has_curves = bool(means) or any(key_of(row) not in keys for row in tried)
        backdrop = self.against_lambda if has_curves else self.over_time
        wall, *charts = backdrop.fig.axes

        def under() -> None:
            for left, side in zip(LEFTS, sides, strict=True):
                draw_marks(wall, left, side, self.samples, after, traces)
            if has_curves:
                draw_stored(charts[0], names, means)

        def over() -> None:
            if has_curves:
                draw_runs(charts[0], sides, tried, self.lowest)
            else:
                for chart, side in zip(charts, sides, strict=True):
                    draw_over_time(chart, side, after)

        return backdrop.frame(over, (after, traces, id(means) if means else None, *keys), under)
