"""Figures of a language model: text with a colour for each character, and one text's loss against another's."""

import re
from collections.abc import Mapping
from functools import cache
from typing import Any

import numpy as np
import pandas as pd
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import ListedColormap, Normalize
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties
from matplotlib.patches import PathPatch
from matplotlib.path import Path
from matplotlib.textpath import TextPath
from matplotlib.transforms import Affine2D

from ewc_nb.lessons.plots.style import DARK, GREY, blank_figure, figure, legend_below, log_axis, look, plot_function

COLUMNS = 31
LINES = 7
SHADES = ListedColormap(colormaps["Reds"](np.linspace(0, 0.6)))  # black type can be read on all of them
SURPRISE = Normalize(0, 6)


def places_of(text: str) -> list[tuple[int, int]]:
    """The line and the column of each character, with long lines wrapped between words."""
    places = []
    line = 0
    column = 0
    for word in re.findall(rf"\S{{1,{COLUMNS - 1}}}\s?|\s", text):  # each with the space that follows it
        if column + len(word) > COLUMNS:
            line += 1
            column = 0
        places += [(line, column + i) for i in range(len(word))]
        column = COLUMNS if word.endswith("\n") else column + len(word)
    return places


@cache
def outline(character: str) -> Path:
    """The character in a square of side 1, with y pointing down. A thousand Text artists would take a second."""
    letter = TextPath((0, 0), character, size=1, prop=FontProperties(family=["DejaVu Sans Mono"]))
    return letter.transformed(Affine2D().scale(1.6, -0.72).translate(0.02, 0.74))


def draw_passage(ax: Axes, text: str, surprises: Any) -> None:
    shades = np.full((LINES, COLUMNS), np.nan)
    letters = []
    for i, (line, column) in enumerate(places_of(text)):
        if line == LINES:
            break
        if surprises is not None:
            shades[line, column] = surprises[i]
        if not text[i].isspace():
            letters.append(outline(text[i]).transformed(Affine2D().translate(column, line)))
    ax.imshow(shades, SHADES, SURPRISE, aspect="auto", interpolation="nearest", extent=(0, COLUMNS, LINES, 0))
    ax.add_artist(PathPatch(Path.make_compound_path(*letters), facecolor="black", linewidth=0))
    ax.set(xticks=[], yticks=[], xlim=(-0.4, COLUMNS + 0.4), ylim=(LINES + 0.15, -0.15))
    ax.spines[:].set_color(GREY)


@plot_function
def plot_passages(rows: Mapping[str, Mapping[str, tuple[str, Any]]]) -> Figure:
    """Passages of text, in which each character is shaded by how much it surprises a model. Seven lines are shown.

    rows: for each row's title, a dict from each panel's title to a pair: a text, and −log p for each of its
        characters. With None in place of those, the text is not shaded.
    """
    height = 2.05 * len(rows) + 0.6
    fig = blank_figure(8.4, height, dpi=130)
    for row, (row_title, panels) in enumerate(rows.items()):
        top = height - 2.05 * row  # in inches
        fig.text(0.005, (top - 0.22) / height, row_title, fontsize=12, fontweight="bold")
        width = 1 / len(panels)
        for column, (title, (text, surprises)) in enumerate(panels.items()):
            ax = fig.add_axes((column * width + 0.005, (top - 1.95) / height, width - 0.01, 1.42 / height))
            ax.set_title(title, loc="left", fontsize=11, pad=4)
            draw_passage(ax, text, surprises)
    bar = fig.add_axes((0.3, 0.46 / height, 0.4, 0.1 / height))
    label = "surprise: −log p of the character"
    fig.colorbar(ScalarMappable(SURPRISE, SHADES), bar, orientation="horizontal", extend="max", label=label)
    return fig


@plot_function
def plot_trade_off(runs: pd.DataFrame, old: str, new: str, ring: float | None = None) -> Figure:
    """An old task's loss against a new task's, and beside it against λ, with a curve for each estimator.

    runs: a row for each run, with its `estimator`, its `lam` and the two losses. Rows that differ only in other
        columns, such as a seed, are averaged. λ = 0 is the run without EWC, and no λ is the model before the new task.
    old, new: the names of the two columns of losses.
    ring: a λ whose points get a ring.
    """
    fig, (trade_off, by_lambda) = figure(2, height=4.2, sharey=True)
    for name, group in runs[runs.lam > 0].groupby("estimator", sort=False):
        means = group.groupby("lam")[[old, new]].mean()
        for ax, x in ((trade_off, means[new]), (by_lambda, means.index.to_series())):
            ax.plot(x, means[old], label=name, markersize=5, **look(name))
            if ring in means.index:
                ax.plot(
                    x[ring], means[old][ring], "o", markersize=14, color=DARK, fillstyle="none", label=f"λ = {ring:g}"
                )
    ends = {"no EWC": (runs.lam == 0, "--"), f"before {new}": (runs.lam.isna(), ":")}
    for name, (chosen, linestyle) in ends.items():
        end = runs[chosen][[old, new]].mean()
        trade_off.plot(end[new], end[old], "s", markersize=9, color=GREY, zorder=0)
        for ax in (trade_off, by_lambda):
            ax.axhline(end[old], color=GREY, linestyle=linestyle, label=name, zorder=0)
    log_axis(by_lambda.xaxis)
    trade_off.set(xlabel=f"test loss on {new} (the new text)", ylabel=f"test loss on {old} (the old text)")
    by_lambda.set(xlabel="λ")
    legend_below(fig, 5)
    return fig
