"""General charts in the course's look: lines, bars, and rows of images."""

import math
from collections.abc import Mapping, Sequence
from itertools import cycle
from typing import Any

import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F
from matplotlib.axes import Axes
from matplotlib.collections import PolyCollection
from matplotlib.colors import LinearSegmentedColormap
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import PercentFormatter
from scipy import stats
from torch import Tensor

from ewc_nb.core.tasks import Task
from ewc_nb.experiments.data import CIFAR_DEVIATIONS, CIFAR_MEANS
from ewc_nb.lessons.plots.style import (
    DARK,
    GREY,
    LOOKS,
    NEW,
    OLD,
    figure,
    legend_below,
    log_axis,
    look,
    plot_function,
    three_digits,
)

SERIES_LOOKS = [(OLD, "o"), (NEW, "s"), (DARK, "^"), (GREY, "D")]
WRONG = "#C1121F"
PAIR = ("#332288", "#AA8800")  # for two tasks or two weights: far apart in hue and in lightness
CIFAR_CLASSES = ("plane", "car", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck")


def colour_of(name: str) -> str:
    """The estimator's colour, for a name that starts with an estimator's. Otherwise grey."""
    return str(look(name)["color"]) if name.startswith(tuple(LOOKS)) else GREY


def draw_lines(ax: Axes, x: Any, series: Mapping[str, Any], log: str = "", **labels: Any) -> None:
    """Draw what `plot_lines` shows, on these axes."""

    def drawable(values: Any, axis: str) -> Any:
        values = np.asarray(values, dtype=float)
        return np.where(values > 0, values, np.nan) if axis in log else values

    for axis in log:
        log_axis(getattr(ax, f"{axis}axis"))
    others = cycle({"color": color, "marker": marker} for color, marker in SERIES_LOOKS)
    for name, y in series.items():
        style = look(name) if name.startswith(tuple(LOOKS)) else next(others)
        ax.plot(drawable(x, "x"), drawable(y, "y"), label=name, markersize=5, markevery=max(1, len(x) // 12), **style)
    ax.set(**labels)


@plot_function
def plot_lines(x: Any, series: Mapping[str, Any], log: str = "", **labels: Any) -> Figure:
    """A line chart.

    x: the n values on the horizontal axis.
    series: for each line's name, its n values. A name that starts with an estimator's gets that estimator's colour.
    log: which axes are logarithmic: "x", "y" or "xy".
    labels: such as `xlabel`, `ylabel` and `title`, which go to matplotlib's `Axes.set`.
    """
    fig, ax = figure(width=7)
    draw_lines(ax, x, series, log, **labels)
    ax.legend(frameon=False)
    return fig


@plot_function
def plot_bars(values: Mapping[str, float], form: str = "{:.1f}", **labels: Any) -> Figure:
    """A horizontal bar from zero for each value. For means over seeds, see `plot_intervals`.

    values: a number for each bar's name.
    form: the format in which each number is written beside its bar.
    labels: such as `xlabel`, `ylabel` and `title`, which go to matplotlib's `Axes.set`.
    """
    fig, ax = figure(height=1.1 + 0.45 * len(values), width=7)
    colors = [colour_of(name) for name in values]
    lengths = [float(value) for value in values.values()]
    bars = ax.barh(list(values), lengths, color=colors)
    ax.bar_label(bars, [form.format(value) for value in values.values()], padding=3)
    if "%" in form:
        ax.xaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    ax.invert_yaxis()
    ax.margins(x=0.15)
    ax.set(**labels)
    return fig


@plot_function
def plot_grid(rows: Mapping[str, Mapping[str, float]], **labels: Any) -> Figure:
    """A table of fractions, written as percentages. A larger one has a darker square, and 0% a white one.

    rows: for each row's name, a dict from each column's name to a number from 0 to 1.
    labels: such as `xlabel`, `ylabel` and `title`, which go to matplotlib's `Axes.set`.
    """
    table = pd.DataFrame.from_dict(dict(rows), orient="index").astype(float)
    fig, ax = figure(height=1.2 + 0.55 * len(table))
    shades = np.sqrt(table.to_numpy())  # so that a small fraction differs clearly from none
    ax.pcolormesh(shades, cmap=LinearSegmentedColormap.from_list("", ["white", OLD]), vmin=0, vmax=1, edgecolor=GREY)
    for (row, column), value in np.ndenumerate(table.to_numpy()):
        color = "white" if shades[row, column] > 0.55 else DARK
        ax.text(column + 0.5, row + 0.5, f"{value:.0%}", color=color, ha="center", va="center", fontsize=13)
    ax.set_xticks(np.arange(table.shape[1]) + 0.5, table.columns)
    ax.set_yticks(np.arange(table.shape[0]) + 0.5, table.index)
    ax.tick_params(length=0, labeltop=True, labelbottom=False)
    ax.invert_yaxis()
    ax.set(**labels)
    return fig


@plot_function
def plot_intervals(samples: Mapping[str, Any], form: str = "{:.1f}", **labels: Any) -> Figure:
    """Means with their 95% t intervals, over a small dot for each value. The axis need not start at zero.

    samples: for each row's name, its values, such as one for each seed. Missing values are left out.
    form: the format in which each mean is written.
    labels: such as `xlabel`, `ylabel` and `title`, which go to matplotlib's `Axes.set`.
    """
    fig, ax = figure(height=1.3 + 0.5 * len(samples), width=8)
    for row, (name, sample) in enumerate(samples.items()):
        values = pd.Series(np.asarray(sample, dtype=float).ravel()).dropna()
        margin = stats.t.ppf(0.975, len(values) - 1) * values.sem()  # NaN for a single value
        heights = row + np.linspace(-0.25, 0.25, len(values) + 2)[1:-1]  # so that equal values do not hide each other
        ax.plot(values, heights, "o", color=colour_of(name), markersize=4, alpha=0.55, markeredgewidth=0)
        ax.errorbar(values.mean(), row, xerr=margin, fmt="D", color=DARK, markersize=6, capsize=5, linewidth=2)
        text = form.format(values.mean())
        if len(values) > 1:
            text += f" ± {form.format(margin).lstrip('+')}"
        ax.text(1.02, row, text, transform=ax.get_yaxis_transform(), va="center")
    if "%" in form:
        ax.xaxis.set_major_formatter(PercentFormatter(1))
    ax.text(1.02, 1, "mean, with its\n95% interval", transform=ax.transAxes, va="bottom", fontsize=9, color=DARK)
    ax.set_yticks(range(len(samples)), list(samples))
    ax.set_ylim(len(samples) - 0.5, -0.5)
    ax.grid(axis="x", alpha=0.25)
    ax.set(**labels)
    return fig


@plot_function
def plot_panels(
    x: Any, panels: Mapping[str, Mapping[str, Any]], log: str = "", share: bool = False, **labels: Any
) -> Figure:
    """Line charts side by side.

    x: the n values on every horizontal axis.
    panels: for each panel's title, a dict from each line's name to its n values.
    log: which axes are logarithmic: "x", "y" or "xy".
    share: whether all the panels have the same limits.
    labels: such as `xlabel`, `ylabel` and `title`, which go to matplotlib's `Axes.set`.
    """
    fig, axes = figure(len(panels), height=3.3, sharex=share, sharey=share, squeeze=False)
    for ax, (title, series) in zip(axes[0], panels.items(), strict=True):
        draw_lines(ax, x, series, log, title=title, **labels)
        if share:
            ax.label_outer()
    legend_below(fig, 5)
    return fig


@plot_function
def plot_scales(values: Mapping[str, float], xlabel: str) -> Figure:
    """Sizes on one logarithmic axis, each with how many times larger or smaller it is than the first.

    values: a number for each name. The first must be positive. Another may be 0, which is written and not drawn.
    xlabel: what the numbers are.
    """
    sizes = {name: float(value) for name, value in values.items()}
    first = next(iter(sizes.values()), 0)
    if first == 0 or not all(0 <= size < math.inf for size in sizes.values()):
        raise ValueError(f"Sizes must be finite and not negative, and the first must be positive, but got {sizes}.")
    fig, ax = figure(height=1 + 0.4 * len(values))
    log_axis(ax.xaxis)
    for row, (name, size) in enumerate(sizes.items()):
        if size == 0:
            ax.annotate("exactly 0", (first, row), (10, 0), textcoords="offset points", va="center")
            continue
        ax.plot([first, size], [row, row], markevery=[1], markersize=10, **look(name))
        factor = max(first, size) / min(first, size)
        words = f"{three_digits(factor)} times {'smaller' if size < first else 'larger'}"
        ax.annotate(words if row else "", (max(first, size), row), (10, 0), textcoords="offset points", va="center")
    ax.axvline(first, color=GREY, linewidth=1, zorder=0)
    ax.set_yticks(range(len(values)), list(values))
    ax.set(xlabel=xlabel, ylim=(len(values) - 0.5, -0.5))
    return fig


# Rows of images, with the wrongly classified ones marked


def without_standardising(x: Tensor) -> Tensor:
    """The image's pixels from 0 to 1. If it was not standardised as CIFAR-10 is, it is stretched to that range."""
    if len(x) == len(CIFAR_MEANS):
        pixels = x * x.new_tensor(CIFAR_DEVIATIONS)[:, None, None] + x.new_tensor(CIFAR_MEANS)[:, None, None]
        if torch.allclose(pixels, pixels.clamp(0, 1), atol=1e-5):
            return pixels.clamp(0, 1)
    return (x - x.min()) / (x.max() - x.min()).clamp(min=1e-12)


def as_image(x: Tensor) -> Any:
    """One input as an array of height × width × RGB. A flat input becomes a square of ink on white."""
    x = x.detach().cpu().float()
    if x.ndim != 3:
        grey = (1 - x).view(math.isqrt(len(x)), -1)
        x = grey.expand(3, -1, -1)
    elif x.min() < 0 or x.max() > 1:
        x = without_standardising(x)
    return x.permute(1, 2, 0).numpy()


def class_names(task: Task) -> list[str]:
    return [CIFAR_CLASSES[c] if task.data.train[0].ndim == 4 else str(c) for c in task.classes]


def fair_sample(task: Task, count: int) -> list[int]:
    """Choose `count` test images of a task with two classes: the first few of each, whatever a network makes of them.

    Returns their indices into `task.test`.
    """
    labels = task.test[1].tolist()
    chosen = []
    for c in task.classes:
        of_this_class = [i for i, label in enumerate(labels) if label == c]
        chosen += of_this_class[: count // 2]
    return chosen


def draw_row(ax: Axes, images: Tensor, x: float, y: float) -> None:
    """Unit squares side by side, the first centred at (x, y). The y axis must point down."""
    tiles = torch.tensor(np.stack([as_image(image) for image in images]), device="cpu")
    gap = max(1, tiles.shape[1] // 14)
    strip = torch.cat(list(F.pad(tiles, (0, 0, gap, gap, gap, gap), value=1.0)), 1).numpy()
    ax.imshow(strip, extent=(x - 0.5, x + len(images) - 0.5, y + 0.5, y - 0.5), interpolation="nearest")


def mark_wrong(ax: Axes, centres: Sequence[tuple[float, float]], size: float = 11) -> None:
    """A tint, a frame and a cross for each of these squares, so that colour is not the only sign."""
    points = np.array(centres, dtype=float).reshape(-1, 2)
    corners = 0.45 * np.array([[-1, -1], [1, -1], [1, 1], [-1, 1]])
    frames = PolyCollection(list(points[:, None] + corners), facecolor=(WRONG, 0.22), edgecolor=WRONG, linewidth=2)
    crosses = Line2D(*(points + np.array([0.33, -0.33])).T, linestyle="", marker="X", markersize=size, color=WRONG)
    crosses.set(markeredgecolor="white", markeredgewidth=0.8)
    ax.add_collection(frames, autolim=False)
    ax.add_artist(crosses)
