"""The figures of lesson 4 and the lecture that compare the Fishers of a small network, weight by weight."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import seaborn as sns
import torch
from matplotlib.axes import Axes
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure
from torch import Tensor

from ewc_nb.lessons.comparison import Fisher, on_cpu, sample_pairs
from ewc_nb.lessons.plots.charts import draw_row
from ewc_nb.lessons.plots.layers import ZERO, cloud_and_maps, draw_cloud, draw_shares
from ewc_nb.lessons.plots.style import DARK, GREY, figure, log_axis, look, plot_function, three_digits

Fishers = Mapping[str, Fisher]
Weights = Mapping[str, Tensor]

ALL_LAYERS = "all layers"


def entries(fisher: Fisher, layer: str = ALL_LAYERS) -> Tensor:
    """The entries of a parameter, of a module or of all layers, as one vector on the CPU."""
    names = [name for name in fisher if layer in (ALL_LAYERS, name) or name.startswith(f"{layer}.")]
    if not names:
        raise ValueError(f"There is no layer {layer!r}. Choose {ALL_LAYERS!r}, or one of: {', '.join(fisher)}.")
    return torch.cat([on_cpu(fisher[name]).flatten() for name in names])


def top_overlap(a: Tensor, b: Tensor, k: int) -> float:
    """The share of a's k largest entries that are among b's k largest too."""
    return torch.isin(a.topk(k).indices, b.topk(k).indices).cpu().double().mean().item()


def agreement(fishers: dict[str, Fisher], layer: str = ALL_LAYERS) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Rank correlation and top-5% overlap of all pairs. Entries that are zero under all would only flatter."""
    values = torch.stack([entries(fisher, layer) for fisher in fishers.values()])
    values = values[:, values.any(0)]
    k = max(1, values.shape[1] // 20)
    names = list(fishers)
    overlap = [[top_overlap(a, b, k) for b in values] for a in values]
    return pd.DataFrame(values.T.numpy(), columns=names).rank().corr(), pd.DataFrame(overlap, names, names)


@plot_function
def plot_scatter(fishers: Fishers, a: str, b: str, layer: str = "all layers") -> Figure:
    """A dot for each weight, at its F under two estimators. Logarithmic axes cannot show zeros, so those are counted.

    fishers: a Fisher for each estimator's name, such as `take_snapshots(...).fishers[step]`.
    a, b: the names for the horizontal and the vertical axis.
    layer: "all layers", a parameter's name such as "0.weight", or a module's name such as "0".
    """
    x = entries(fishers[a], layer)
    y = entries(fishers[b], layer)
    fig, (ax, counts) = figure(2, width_ratios=[1.6, 1])
    ratio = three_digits((x.sum() / y.sum()).item())
    fig.set_label(f"A cloud of weights on logarithmic axes. The trace of {a} is {ratio} times that of {b}.")
    draw_cloud(ax, *sample_pairs([(x, y)]), a, b)
    groups = [(x != 0) & (y != 0), (x == 0) & (y != 0), (x != 0) & (y == 0), (x == 0) & (y == 0)]
    numbers = [int(group.sum()) for group in groups]
    kinds = ["neither", f"{a}\nonly", f"{b}\nonly", "both"]
    bars = counts.barh([3, 2, 1, 0], numbers, color=GREY, tick_label=kinds)
    counts.bar_label(bars, fmt="{:,.0f}", padding=3)
    counts.set(title="Exactly zero in", xlabel="weights", xticks=[], xlim=(0, 1.3 * len(x)))
    return fig


@plot_function
def plot_agreement(fishers: Fishers, layer: str = "all layers") -> Figure:
    """Two tables that compare every pair of estimators: their rank correlation, and how their top 5% overlap.

    fishers: a Fisher for each estimator's name, such as `take_snapshots(...).fishers[step]`.
    layer: "all layers", a parameter's name such as "0.weight", or a module's name such as "0".
    """
    fig, axes = figure(2, height=3.9, sharey=True)
    fig.set_label("Two coloured tables that compare every estimator with every other")
    for ax, table, title in zip(
        axes, agreement(dict(fishers), layer), ("Rank correlation", "Top-5% overlap"), strict=True
    ):
        sns.heatmap(table, vmin=0, vmax=1, cmap="Blues", annot=True, fmt=".2f", cbar=False, ax=ax)
        ax.set_xticklabels(table.columns, rotation=30, ha="right")
        ax.set_title(f"{title}, {layer}")
    return fig


@plot_function
def plot_carriers(images: Tensor, shares: Mapping[str, Tensor], count: int = 6, notes: Sequence[str] = ()) -> Figure:
    """The images that contribute most to a trace, each under a bar for each estimator, and then all the rest.

    images: (N, ...), all of the task's training images.
    shares: for each estimator's name, every image's contribution to its trace, of shape (N,).
    count: how many images to show.
    notes: a caption for each of the N images.
    """
    percent = torch.stack([100 * share / share.sum() for share in shares.values()])  # (estimators, images)
    top = percent.amax(0).topk(count).indices.tolist()
    fig, (bars, row) = figure(1, 2, height=3.9, sharex=True, height_ratios=[2.1, 1])
    width = 0.8 / len(shares)
    for i, (name, values) in enumerate(zip(shares, percent[:, top].tolist(), strict=True)):
        places = np.arange(count + 1) - 0.4 + width * (i + 0.5)
        drawn = bars.bar(places, [*values, 100 - sum(values)], width, color=look(name)["color"], label=name)
        bars.bar_label(drawn, fmt="{:.0f}")
    bars.set_ylabel("share of the trace (%)")
    bars.margins(y=0.12)
    bars.tick_params("x", length=0)
    fig.legend(loc="outside upper center", ncols=len(shares), frameon=False)

    draw_row(row, images[top], 0, 0)
    row.text(count, 0, f"all the other\n{len(images) - count:,} images\ntogether", ha="center", va="center")
    row.set_xticks(range(count), [notes[i] if notes else "" for i in top])
    row.set(aspect="auto", xlim=(-0.6, count + 0.6), yticks=[])
    row.tick_params(length=0)
    row.spines[:].set_visible(False)
    totals = [f"{total:.0f}% of {name}" for name, total in zip(shares, percent[:, top].sum(1), strict=True)]
    fig.set_label(f"Bars over {count} of the {len(images):,} images, which together supply {' and '.join(totals)}.")
    return fig


# Where the first layer reads an image


def first_layer(weights: Weights) -> Tensor:
    """The first layer's entries: (units, pixels), or for a convolution (filters, colours, height, width)."""
    return next(iter(weights.values()))


def as_pixels(values: Tensor) -> Any:
    """One unit's entries as an array, laid out as the pixels that they read. A filter's colours stand side by side."""
    if values.ndim == 1:
        return values.view(math.isqrt(len(values)), -1).numpy()
    return torch.cat(list(values), 1).numpy()


def pixel_shares(fisher: Weights) -> Any:
    """For each pixel, the share of the first layer's Fisher that belongs to the weights that read it."""
    by_pixel = first_layer(fisher).double().sum(0)
    return as_pixels(by_pixel / (by_pixel.sum() or 1))


def frame_image(ax: Axes, title: str, estimator: str = "") -> None:
    """A frame without ticks, and a title in the estimator's colour."""
    ax.set(xticks=[], yticks=[])
    ax.set_title(title, fontsize=11, color=look(estimator)["color"] if estimator else DARK)
    ax.spines[:].set_visible(True)


def plot_pixels(fishers: Fishers, a: str, b: str, trace_ratio: float) -> Figure:
    """The cloud of all the weights under the estimators a and b, and their first layer's shapes on the pixel grid."""
    fig, cloud, maps = cloud_and_maps(height=3.5)
    points = sample_pairs((tensor, fishers[b][name]) for name, tensor in fishers[a].items())
    draw_cloud(cloud, *points, a, b, trace_ratio)
    shares = [pixel_shares(fishers[name]) for name in (a, b)]
    draw_shares(maps, shares, a, b, "each pixel's share of the first layer's F")
    for ax in maps:
        ax.set(xticks=[], yticks=[])
    fig.set_label(
        f"A cloud of weights on logarithmic axes. The trace of {a} is {three_digits(trace_ratio)} times that of {b}. "
        f"Beside it, each pixel's share of the two Fishers. The largest share is {np.max(shares):.1%}, "
        f"and no pixel's two shares differ by more than {100 * np.abs(shares[0] - shares[1]).max():.1f} points."
    )
    return fig


def draw_logarithms(fig: Figure, axes: Any, images: list[Any], colours: str, label: str) -> None:
    """Draw images on one logarithmic colour scale, with a colour bar. Zeros are grey."""
    positive = np.concatenate([image[image > 0] for image in images])
    low, high = np.quantile(positive, [0.1, 1]) if len(positive) else (0.1, 1)
    for ax, image in zip(axes, images, strict=True):
        ax.set_facecolor(ZERO)
        drawn = ax.imshow(image, colours, norm=LogNorm(low, high))
    bar = fig.colorbar(drawn, ax=axes[-2:], label=f"{label} (grey: 0)", extend="min")
    log_axis(bar.ax.yaxis, most=4)


def plot_unit(theta: Weights, fishers: Fishers, drifts: Mapping[str, Weights], a: str, b: str, unit: int) -> Figure:
    """One first-layer unit's weights, their F under the estimators a and b, and their drift on the next task."""
    fig, (top, bottom) = figure(3, 2, height=3.6, width=8)
    weights = as_pixels(first_layer(theta)[unit])
    limit = np.abs(weights).max()
    fig.colorbar(top[0].imshow(weights, "RdBu_r", vmin=-limit, vmax=limit))
    frame_image(top[0], f"Unit {unit}'s weights")

    draw_logarithms(fig, top[1:], [as_pixels(first_layer(fishers[name])[unit]) for name in (a, b)], "Purples", "F")
    moved = {name: as_pixels(first_layer(drifts[name])[unit].abs()) for name in ("no EWC", a, b)}
    draw_logarithms(fig, bottom, [moved[name] for name in ("no EWC", a, b)], "Reds", "|θ − θ*|")
    bottom[0].set_anchor("E")  # under the weights, which their colour bar pushes there
    frame_image(bottom[0], "Drift: no EWC")
    for column, name in enumerate((a, b), 1):
        frame_image(top[column], f"F: {name}", name)
        frame_image(bottom[column], f"Drift: {name}", name)
    means = ", ".join(f"{drift.mean():.2g} with {name}" for name, drift in moved.items())
    fig.set_label(f"Unit {unit}'s weights, their Fisher and their drift, as images. The mean drift is {means}.")
    return fig
