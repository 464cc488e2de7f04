"""Two Fishers of any model: every tensor at a glance, and the weights of one tensor."""

import re
import textwrap
from collections.abc import Sequence
from itertools import groupby
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colorbar import Colorbar
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from torch import Tensor

from ewc_nb.lessons.comparison import MOST_POINTS, ROUNDING, Comparison, HeatMap
from ewc_nb.lessons.plots.style import DARK, GREY, blank_figure, distinct_looks, figure, log_axis, three_digits

MOST_NAMES = 24  # beside the rows. With more tensors, blocks of them are named.
LONGEST_NAME = 34
NOISE = 1e-9  # a share of the trace so small that it may be a rounding error, as in an attention layer's key bias
ZERO = "#bbbbbb"  # the colour of a zero on a logarithmic colour scale


def verbatim(name: str) -> str:
    """A user's name, short enough for a figure, and without the dollars that matplotlib would typeset."""
    short = name if len(name) <= LONGEST_NAME else "…" + name[1 - LONGEST_NAME :]
    return short.replace("$", r"\$")


def percent(share: float) -> str:
    """A share with two digits, however small it is."""
    return f"{share:.0%}" if share >= 0.0995 else f"{100 * share:.2g}%"


def colours_of(a: str, b: str) -> tuple[str, str]:
    looks = distinct_looks([a, b])
    return looks.get(a, {"color": GREY})["color"], looks.get(b, {"color": GREY})["color"]


# The whole model


def block_of(name: str) -> str:
    """A parameter's name up to its first number, such as "encoder.layer.3". Without a number, its module's name."""
    numbered = re.match(r"(.*?\.)??\d+(?=\.)", name)
    return numbered[0] if numbered else name.rpartition(".")[0] or name


def what_differs(names: list[str]) -> list[str]:
    """If the names are too long for a figure, each without the first and last parts that all of them share."""
    if len(names) == 1 or max(map(len, names)) <= LONGEST_NAME:
        return names
    parts = [name.split(".") for name in names]
    for end in (0, -1):
        while len({part[end] for part in parts}) == 1 and min(map(len, parts)) > 1:
            for part in parts:
                part.pop(end)
    return [".".join(part) for part in parts]


def name_rows(axes: Sequence[Axes], names: list[str]) -> None:
    """Shade every other block of tensors. Name each tensor, or else the blocks that there is room for."""
    blocks = []
    start = 0
    for block, members in groupby(names, block_of):
        end = start + len(list(members))
        blocks.append((block, start, end))
        start = end
    for ax in axes:
        bands = [(start - 0.5, end - start) for _, start, end in blocks[::2]]
        bottoms, heights = zip(*bands, strict=True)
        ax.barh(bottoms, 1, heights, align="edge", color="#f0f0f0", zorder=0, transform=ax.get_yaxis_transform())

    labels: dict[float, str] = {}
    if len(names) <= MOST_NAMES:
        labels = dict(enumerate(names))
    else:
        for block, start, end in sorted(blocks, key=lambda block: block[1] - block[2]):  # the largest first
            middle = (start + end - 1) / 2
            if all(abs(middle - taken) >= len(names) / (1.3 * MOST_NAMES) for taken in labels):
                labels[middle] = block
    axes[0].set_yticks(list(labels), [verbatim(label) for label in what_differs(list(labels.values()))], fontsize=9)
    axes[0].set_ylim(len(names) - 0.5, -0.5)
    for ax in axes[1:]:
        ax.set(ylim=axes[0].get_ylim(), yticks=[])


def draw_ratios(ax: Axes, comparison: Comparison, size: float) -> None:
    """A dot at each tensor's ratio, and a line at the whole model's. Off the axis, a dot becomes an arrowhead."""
    layers = comparison.layers
    ratios = layers["trace_ratio"].to_numpy()
    counted = ratios[(layers["share"] > NOISE) & (layers["share_b"] > NOISE)]
    low = counted.min(initial=comparison.trace_ratio) / 3
    high = counted.max(initial=comparison.trace_ratio) * 3
    log_axis(ax.xaxis, most=3)
    ax.set_xlim(low, high)
    ax.axvline(comparison.trace_ratio, color=DARK, linestyle="--", linewidth=1)
    rows = np.arange(len(ratios))
    for marker, chosen in {"o": (low <= ratios) & (ratios <= high), "<": ratios < low, ">": ratios > high}.items():
        style: dict[str, Any] = {"color": DARK, "markersize": size, "markeredgewidth": 0}
        ax.plot(ratios[chosen].clip(low, high), rows[chosen], marker, clip_on=False, in_layout=False, **style)
    ax.tick_params("x", which="both", labelsize=9)
    if high > 15 * low:
        ax.tick_params("x", which="minor", labelbottom=False)


def number_bars(ax: Axes, tips: list[tuple[float, int]], rows: int) -> None:
    """Write #1, #2 and so on at the tips of these bars, longest first. Bars too close for two labels share one."""
    labels: dict[tuple[float, int], str] = {}
    for rank, tip in enumerate(tips, 1):
        close = [other for other in labels if abs(other[1] - tip[1]) < rows / (1.3 * MOST_NAMES)]
        place = close[0] if close and close[0][0] - tip[0] < tips[0][0] / 3 else tip
        labels[place] = f"{labels.get(place, '')} #{rank}"
    for place, label in labels.items():
        ax.text(*place, label, va="center", fontsize=9, in_layout=False)


def verdict(comparison: Comparison, a: str, b: str) -> str:
    return (
        f"Scale: the trace of {a} is {three_digits(comparison.trace_ratio)} times that of {b}. λ can make up for that."
        f"\nShape: they differ by {comparison.shape_difference:.0%}, which no λ changes. "
        f"A separate λ for each tensor would leave {comparison.within_tensors:.0%}."
    )


def plot_layers(comparison: Comparison, a: str, b: str) -> Figure:
    """A row for each tensor: its share of both traces, the ratio of its traces, and how its shapes differ."""
    layers = comparison.layers
    rows = np.arange(len(layers))
    fig, axes = figure(4, height=2.1 + 0.17 * np.clip(len(layers), 8, MOST_NAMES), width=9)
    shares, ratios, inside, parts = axes
    causes = comparison.causes()
    most = f" Most of the difference is in {', '.join(causes.index[:3])}." if len(causes) else ""
    fig.set_label(f"Four charts with a row for each tensor. {' '.join(verdict(comparison, a, b).split())}{most}")
    fig.suptitle(verdict(comparison, verbatim(a), verbatim(b)), fontsize=11)

    edges = np.arange(len(layers) + 1) - 0.5

    def draw_bars(ax: Axes, values: Any, color: str, offset: float = 0, height: float = 0.7) -> Any:
        if len(layers) > MOST_NAMES:  # one artist, since hundreds of rectangles are slow to draw
            filled = offset <= 0  # the second of two series is an outline over the first
            return ax.stairs(values.fillna(0), edges, color=color, orientation="horizontal", fill=filled)
        return ax.barh(rows + offset, values.fillna(0), height, color=color)

    colour_a, colour_b = colours_of(a, b)
    handles = [
        draw_bars(shares, layers["share"], colour_a, -0.19, 0.38),
        draw_bars(shares, layers["share_b"], colour_b, 0.19, 0.38),
    ]
    labels = [f"share of {verbatim(name)}" for name in (a, b)]
    fig.legend(handles, labels, loc="outside lower left", ncols=2, frameon=False, fontsize=9)
    draw_ratios(ratios, comparison, size=7 if len(layers) <= MOST_NAMES else 4)
    draw_bars(inside, layers["shape_difference"], GREY)
    draw_bars(parts, layers["part"], DARK)
    number_bars(parts, [(part, layers.index.get_loc(name)) for name, part in causes["part"].items()], len(layers))

    inside.set_xlim(0, 1)
    parts.set_xlim(0, max(1.3 * layers["part"].max(), 0.01))
    for ax in (shares, inside, parts):
        ax.xaxis.set_major_locator(MaxNLocator(3, steps=[1, 2, 5, 10]))
        ax.xaxis.set_major_formatter(lambda value, _: f"{100 * value:g}%")
        ax.tick_params("x", labelsize=9)
    titles = [
        "Share of\nthe trace",
        "Ratio of the traces\n(dashed: whole model)",
        "Difference in shape\nwithin the tensor",
        f"Part of the model's\n{comparison.shape_difference:.0%} difference",
    ]
    for ax, title in zip(axes, titles, strict=True):
        ax.set_title(title, fontsize=10)
    name_rows(axes, list(layers.index))
    return fig


# The weights


def draw_cloud(
    ax: Axes,
    x: Tensor,
    y: Tensor,
    a: str,
    b: str,
    trace_ratio: float | None = None,
    named: Sequence[tuple[float, float]] = (),
) -> None:
    """A dot for each weight at which neither x nor y is zero, on equal logarithmic axes named a and b."""
    both = (x > 0) & (y > 0)
    title = f"{len(x):,} weights at random" if len(x) == MOST_POINTS else "A dot for each weight"
    if not both.all():
        in_both, in_one = (percent(zero.double().mean().item()) for zero in (x + y == 0, (x == 0) ^ (y == 0)))
        title += f"\nnot shown: {in_both} zero in both, {in_one} in one"
    ax.set_title(title, fontsize=10)
    ax.set(xlabel=verbatim(a), ylabel=verbatim(b))
    if not both.any():
        ax.set(xticks=[], yticks=[])
        return
    points = np.stack([x[both].numpy(), y[both].numpy()])
    # Of many points, the smallest few would take most of the room.
    low = np.quantile(points, 0.03 if points.shape[1] > 200 else 0) / 2
    rings = np.array([pair for pair in named if min(pair) > 0]).reshape(-1, 2)
    high = rings.max(initial=points.max()) * 4
    log_axis(ax.xaxis, most=4)
    log_axis(ax.yaxis, most=4)
    ax.tick_params(which="minor", labelbottom=high < 15 * low, labelleft=high < 15 * low)
    ax.set(xlim=(low, high), ylim=(low, high))
    size = 4 if points.shape[1] > 200 else 9
    ax.plot(*points, ".", color=colours_of(a, b)[1], markersize=size, alpha=0.5, markeredgewidth=0)
    ends = np.array([low, high])
    ax.plot(ends, ends, color=DARK, linewidth=1, label="equal")
    if trace_ratio is not None:
        label = f"ratio of the model's\ntraces, {three_digits(trace_ratio)}"
        ax.plot(ends, ends / trace_ratio, "--", color=DARK, linewidth=1, label=label)
    if len(rings):
        ax.plot(*rings.T, "o", color=DARK, markerfacecolor="none", label="differ most")
    corner: Any = "upper left" if np.median(points[0] / points[1]) >= 1 else "lower right"
    ax.legend(frameon=False, loc=corner, handlelength=1.4, borderaxespad=0.1, fontsize=9)


def cloud_and_maps(height: float) -> tuple[Figure, Axes, list[Axes]]:
    """A figure with axes for a cloud and for three heat maps. Their places are fixed, since a layout takes long."""
    fig = blank_figure(9, height, dpi=130)

    def add_axes(left: float, bottom: float, width: float, tall: float) -> Axes:  # in inches
        return fig.add_axes((left / 9, bottom / height, width / 9, tall / height))

    cloud = add_axes(0.8, 0.55, 2.45, 2.45)
    cloud.spines[["top", "right"]].set_visible(False)
    return fig, cloud, [add_axes(left, 1.35, 1.55, 1.65) for left in (4.0, 5.65, 7.35)]


def draw_shares(axes: Sequence[Axes], shares: Sequence[Any], a: str, b: str, of: str, **image: Any) -> None:
    """Two matrices of shares on one colour scale, and their difference. `image` goes to `imshow`.

    The scale is logarithmic where a few large shares would leave all the others white.
    """
    image = {"interpolation": "nearest", "zorder": 3, **image}  # over the frame, which would hide the first row
    positive = np.concatenate([share[share > 0] for share in shares])
    low, middle, high = np.quantile(positive, [0.02, 0.5, 1]) if len(positive) else (1, 1, 1)
    logarithmic = high > 30 * middle
    scale: dict[str, Any] = {"norm": LogNorm(max(low, high / 1e6), high)} if logarithmic else {"vmin": 0, "vmax": high}
    for ax, share, name, colour in zip(axes, shares, (a, b), colours_of(a, b), strict=False):
        drawn = ax.imshow(share, "Purples", **scale, **image)
        ax.set_facecolor(ZERO)
        ax.set_title(textwrap.fill(verbatim(name), 18), fontsize=10, color=colour)
    label = f"{of} (grey: 0)" if logarithmic and any((share == 0).any() for share in shares) else of
    bar = Colorbar(axes[0].inset_axes((0, -0.37, 1.75, 0.07)), drawn, orientation="horizontal", label=label)
    if logarithmic:
        log_axis(bar.ax.xaxis, most=4)
        bar.ax.minorticks_off()
    else:
        bar.ax.xaxis.set_major_locator(MaxNLocator(3))
    bar.ax.xaxis.set_major_formatter(lambda value, _: f"{three_digits(100 * value)}%")

    difference = shares[0] - shares[1]
    # The few largest differences are cut off, or all the others would be white. Rounding errors do stay white.
    limit = max(np.quantile(np.abs(difference), 0.995), np.abs(difference).max() / 20, high * ROUNDING)
    drawn = axes[2].imshow(difference, "RdBu", vmin=-limit, vmax=limit, **image)
    axes[2].set_title("first − second", fontsize=10)
    bar = Colorbar(axes[2].inset_axes((0, -0.37, 1, 0.07)), drawn, orientation="horizontal", label="percentage points")
    bar.set_ticks(
        [-0.6 * limit, 0.6 * limit], labels=[sign + three_digits(float(f"{60 * limit:.2g}")) for sign in "−+"]
    )


def plot_tensor(
    title: str,
    points: tuple[Tensor, Tensor],
    named: list[tuple[float, float]],
    shares: Sequence[HeatMap],
    a: str,
    b: str,
    trace_ratio: float,
) -> Figure:
    """One tensor's weights: a against b, and each one's share of the tensor's trace in the tensor's own shape.

    named: the values of the weights that differ most. Each gets a ring, also if it is not among the points.
    """
    fig, cloud, maps = cloud_and_maps(height=4)
    fig.set_label(f"A cloud of weights, {a} against {b}, and three heat maps. {' '.join(title.split())}")
    fig.suptitle(title.replace("$", r"\$"), fontsize=11)
    draw_cloud(cloud, *points, a, b, trace_ratio, named)

    layout = shares[0]
    (rows, columns), (down, across) = layout.size, layout.step
    # The last tile may cover fewer indices than the others, so the image can reach past the axes' ends.
    extent = (-0.5, np.ceil(columns / across) * across - 0.5, np.ceil(rows / down) * down - 0.5, -0.5)
    of = "share of the tensor's trace"
    if layout.entries_in_a_tile > 1:
        of = f"mean share of the tensor's trace,\nin blocks of {layout.entries_in_a_tile:,} weights"
    draw_shares(maps, [share.tiles.numpy() for share in shares], a, b, of, extent=extent, aspect="auto")
    for ax in maps:
        ax.set(xlim=(-0.5, columns - 0.5), ylim=(rows - 0.5, -0.5), xticks=[], yticks=[])
        ax.tick_params(labelsize=8)
        if len(layout.axes) > 1:
            ax.xaxis.set_major_locator(MaxNLocator(3, integer=True))
            ax.set_xlabel(f"index on axis {layout.axes[1]}", fontsize=9)
    if layout.axes:
        maps[0].yaxis.set_major_locator(MaxNLocator(5, integer=True))
        maps[0].set_ylabel(f"index on axis {layout.axes[0]}", fontsize=9)
    return fig
