"""The picture of the wall of digits: two networks' test images task by task, over a curve of the λ tried so far."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.patches import Rectangle
from matplotlib.ticker import MultipleLocator

from ewc_nb.experiments.experiment import Experiment
from ewc_nb.experiments.tasks import Task
from ewc_nb.lessons.plots.charts import WRONG, class_names, draw_row, fair_sample, mark_wrong
from ewc_nb.lessons.plots.style import DARK, Backdrop, blank_figure, log_axis, look, power
from ewc_nb.results.schema import NO_EWC, Row, by_task, key_of
from ewc_nb.sweeps.histories import History

Curves = Mapping[str, pd.DataFrame]  # by estimator
IMAGES = 10  # in a row
# Places are in image widths.
LEFTS = (0.0, IMAGES + 5.7)  # of each side's first image
ACCURACY_AT = IMAGES + 1.6  # the right edge of a side's accuracies, from its first image
TRACE_AT = IMAGES + 4.7  # and of its λ × trace
PITCH = 1.08  # between rows
# The λ axis, in shares of the picture's width. The sliders lie under it.
AXIS_LEFT = 0.12
AXIS_WIDTH = 0.66
LOWEST = {"digits": 75, "mnist": 60}  # of the curve's axis; a point below it sits on the edge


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


class WallFigure:
    """The images and axes are drawn once. `frame` then draws only what training changes."""

    def __init__(self, preset: Experiment, tasks: Sequence[Task], lambdas: Sequence[float]) -> None:
        self.fig = blank_figure(10.4, 3.9, dpi=120)
        self.wall = self.fig.add_axes((0, 0.41, 1, 0.59), xlim=(-4.6, LEFTS[1] + TRACE_AT + 0.2), ylim=(5.0, -2.5))
        self.wall.set_axis_off()
        self.wall.set_autoscale_on(False)
        self.samples = [fair_sample(task, IMAGES) for task in tasks]
        for k, (task, sample) in enumerate(zip(tasks, self.samples, strict=True)):
            names = class_names(task)
            label = f"task {k + 1}: {' or '.join(names)}" if len(names[0]) == 1 else f"{k + 1}: {', '.join(names)}"
            self.wall.text(-0.6, PITCH * k, label, ha="right", va="center", fontsize=12)
            for left in LEFTS:
                draw_row(self.wall, task.test[0][sample], left, PITCH * k)
        self.wall.set_aspect("auto")

        self.lowest = LOWEST.get(preset.dataset, 50)
        self.curve = self.fig.add_axes((AXIS_LEFT, 0.085, AXIS_WIDTH, 0.3))
        log_axis(self.curve.xaxis, most=8)
        self.curve.set(xlim=(lambdas[0], lambdas[-1]), ylim=(self.lowest - 1, 102))
        self.curve.set_ylabel("final\nmean\naccuracy\n(%)", rotation=0, ha="right", va="center", fontsize=11)
        self.curve.text(-0.06, -0.08, "λ", transform=self.curve.transAxes, ha="right", va="top", fontsize=13)
        self.curve.spines[["top", "right"]].set_visible(False)
        self.curve.tick_params(labelsize=12)
        self.curve.yaxis.set_major_locator(MultipleLocator(10 if self.lowest > 60 else 20))
        self.backdrop = Backdrop(self.fig)

    def draw_side(self, left: float, side: History, after: int, traces: bool) -> None:
        name = side.row["estimator"]
        seen = side.right[after - 1]
        color = look_of(name)["color"]
        short_name = name if len(name) <= 22 else f"{name[:21]}…"
        title = "no EWC" if name == NO_EWC else f"{short_name}, λ = {power(side.row['lam'])}"
        self.wall.text(left - 0.4, -1.85, title, va="center", fontsize=16, fontweight="bold", color=color)
        state = f"after task {after}" if side.row["status"] == "ok" else "training diverged"
        self.wall.text(left - 0.4, -0.95, f"{state}; ✗ = wrong", va="center", fontsize=12, color=DARK)

        def write(x: float, y: float, words: str, **style: Any) -> None:
            self.wall.text(left + x, y, words, ha="right", va="center", **style)

        write(ACCURACY_AT, -0.95, "accuracy", fontsize=12, color=DARK)
        wrong = []
        for k, right in enumerate(seen):
            wrong += [(left + i, PITCH * k) for i, ok in enumerate(right[self.samples[k]]) if not ok]
            accuracy = int(right.sum()) / len(right)
            when_learned = int(side.right[k][k].sum()) / len(right)
            style = {"color": WRONG, "fontweight": "bold"} if accuracy < when_learned - 0.1 else {}
            write(ACCURACY_AT, PITCH * k, f"{accuracy:.0%}", fontsize=15, **style)
        mark_wrong(self.wall, wrong, size=9)
        if traces:
            write(TRACE_AT, -0.95, "λ × trace", fontsize=12, color=color)
            for k, strength in enumerate(strengths(side.row, len(self.samples))[:after]):
                if np.isfinite(strength):
                    write(TRACE_AT, PITCH * k, two_digits(strength), fontsize=13, color=color)
        if after < len(self.samples):  # the tasks still to come
            self.wall.add_artist(Rectangle((left - 0.5, PITCH * after - 0.5), IMAGES, 9, color="white", alpha=0.85))

    def draw_band(self, names: list[str], means: Curves) -> None:
        ax = self.curve
        key = ["a marker for each run"]
        if means:
            seeds = means[NO_EWC].seeds.iloc[0]
            key += [f"▬ stored: mean of {seeds}", "     seeds ± std. error", "- - stored, no EWC"]
            ax.axhline(means[NO_EWC].percent.iloc[0], color=DARK, linestyle="--", linewidth=1)
            for name in names:
                if name in means and name != NO_EWC:
                    at, percent, sem = (means[name][column].to_numpy() for column in ("lam", "percent", "sem"))
                    color = look(name)["color"]
                    ax.fill_between(at, percent - sem, percent + sem, color=color, alpha=0.3, lw=1.5)
        ax.text(1.03, 0.5, "\n".join(key), transform=ax.transAxes, va="center", fontsize=12, color=DARK)

    def draw_runs(self, sides: Sequence[History], tried: Sequence[Row]) -> None:
        """A line at each side's λ, and a point for each run. The run without EWC has no λ, and is a level line."""
        ax = self.curve
        names = [side.row["estimator"] for side in sides]
        for side in sides:
            if side.row["estimator"] != NO_EWC:
                ax.axvline(side.row["lam"], color=DARK, linewidth=1)
        for row in tried:
            if row["estimator"] not in names:
                continue
            percent = max(100 * row["accuracy"], self.lowest)
            if row["estimator"] == NO_EWC:
                ax.axhline(percent, color=DARK, linewidth=1.5)
                ax.text(0.99, percent, "no EWC", transform=ax.get_yaxis_transform(), ha="right", va="bottom")
            else:
                style: dict[str, Any] = {"markeredgecolor": DARK, "markeredgewidth": 0.6} | look(row["estimator"])
                ax.plot(row["lam"], percent, markersize=9, clip_on=False, **style)

    def frame(self, sides: Sequence[History], after: int, tried: Sequence[Row], means: Curves, traces: bool) -> bytes:
        """A PNG of the two sides after this many tasks.

        tried: the rows of this seed's runs, for the chart.
        means: the stored curves, or nothing.
        traces: whether to show λ × trace.
        """

        def under() -> None:
            for left, side in zip(LEFTS, sides, strict=True):
                self.draw_side(left, side, after, traces)
            self.draw_band(list(dict.fromkeys(side.row["estimator"] for side in sides)), means)

        key = (after, traces, id(means) if means else None, *(key_of(side.row) for side in sides))
        return self.backdrop.frame(lambda: self.draw_runs(sides, tried), key, under)
