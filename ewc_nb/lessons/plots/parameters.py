"""Two Fishers, parameter by parameter: measures of how they differ, and figures of those."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import seaborn as sns
import torch
from matplotlib.axes import Axes
from matplotlib.colorbar import Colorbar
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure
from matplotlib.image import AxesImage
from matplotlib.ticker import MaxNLocator
from torch import Tensor

from ewc_nb.engine.estimators import Fisher
from ewc_nb.lessons.plots.charts import draw_row
from ewc_nb.lessons.plots.style import DARK, GREY, figure, log_axis, look, plot_function, three_digits
from ewc_nb.sweeps.stack import Weights

Fishers = Mapping[str, Fisher]

ALL_LAYERS = "all layers"
MOST_POINTS = 10_000


# Measures


def names_by_layer(fisher: Fisher) -> dict[str, list[str]]:
    """The parameters' names, under their layer's name in the model and its kind, as in "0 (Linear 64→64)"."""
    modules: dict[str, list[str]] = {}
    for name in fisher:
        modules.setdefault(name.rpartition(".")[0], []).append(name)

    def kind(shape: torch.Size) -> str:
        if len(shape) < 2:
            return f"Norm {shape.numel()}"
        return f"{'Linear' if len(shape) == 2 else 'Conv'} {shape[1]}→{shape[0]}"

    return {f"{module} ({kind(fisher[names[0]].shape)})".strip(): names for module, names in modules.items()}


def parameters_of_layer(fisher: Fisher, layer: str) -> list[str]:
    """The names of this layer's parameters."""
    return list(fisher) if layer == ALL_LAYERS else names_by_layer(fisher)[layer]


def entries(fisher: Fisher, layer: str = ALL_LAYERS) -> Tensor:
    """A layer's weight and bias entries in one vector, on the CPU."""
    return torch.cat([fisher[name].flatten() for name in parameters_of_layer(fisher, layer)]).cpu().double()


def entry_name(fisher: Fisher, layer: str, place: int) -> str:
    """The name of the weight at this place in `entries`, as in "2.weight[17, 40]"."""
    for name in parameters_of_layer(fisher, layer):
        if place < fisher[name].numel():
            break
        place -= fisher[name].numel()
    return f"{name}{[int(i) for i in np.unravel_index(place, fisher[name].shape)]}"


def entries_by_layer(fisher: Fisher) -> dict[str, Tensor]:
    """For each layer, its entries in one vector."""
    return {layer: entries(fisher, layer) for layer in names_by_layer(fisher)}


def median_ratio(a: Tensor, b: Tensor) -> float:
    """The median of a / b, over the entries at which neither is zero."""
    return (a / b)[(a > 0) & (b > 0)].median().item()


def disagreements(a: Tensor, b: Tensor, count: int) -> list[int]:
    """The places of the `count` entries whose shares of a and of b differ most. Rounding errors do not count."""
    share_a = a / a.sum()
    share_b = b / b.sum()
    differ = ~torch.isclose(share_a, share_b, rtol=1e-3, atol=1e-9)
    places = (share_a - share_b).abs().where(differ, 0).argsort(descending=True)[:count]
    return places[differ[places]].tolist()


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


# Figures for a lesson


def random_few(values: Tensor) -> Tensor:
    """A fixed random choice of the values, where all would be slow to draw."""
    return values[torch.randperm(len(values), generator=torch.Generator().manual_seed(0))[:MOST_POINTS]]


def draw_scatter(ax: Axes, x: Tensor, y: Tensor, a: str, b: str) -> None:
    """Draw a dot for each weight at which neither x nor y is zero, on logarithmic axes named a and b."""
    points = random_few(torch.stack([x, y], 1)[(x > 0) & (y > 0)]).numpy()
    log_axis(ax.xaxis, most=5)
    log_axis(ax.yaxis, most=5)
    ax.plot(*points.T, ".", color=look(b)["color"], markersize=4, alpha=0.4, markeredgewidth=0)
    middle = np.median(points) if len(points) else 1
    ax.axline((middle, middle), (2 * middle, 2 * middle), color=DARK, linewidth=1, label="equal")
    title = f"{len(points):,} at random" if len(points) == MOST_POINTS else "A dot for each weight"
    ax.set(xlabel=a, ylabel=b, title=title)
    ax.legend(frameon=False, loc="upper left")


@plot_function
def plot_scatter(fishers: Fishers, a: str, b: str, layer: str = "all layers") -> Figure:
    """A dot for each weight, at its F under two estimators. Logarithmic axes cannot show zeros, so those are counted.

    fishers: a Fisher for each estimator's name, such as `take_snapshots(...).fishers[step]`.
    a, b: the names for the horizontal and the vertical axis.
    layer: "all layers", or one layer's name as the parameter explorer shows it.
    """
    x = entries(fishers[a], layer)
    y = entries(fishers[b], layer)
    fig, (ax, counts) = figure(2, width_ratios=[1.6, 1])
    fig.set_label(
        f"A cloud of weights on logarithmic axes. The median of {a} / {b} is {three_digits(median_ratio(x, y))}"
    )
    draw_scatter(ax, x, y, a, b)
    groups = [(x != 0) & (y != 0), (x == 0) & (y != 0), (x != 0) & (y == 0), (x == 0) & (y == 0)]
    numbers = [int(group.sum()) for group in groups]
    kinds = ["neither", f"{a}\nonly", f"{b}\nonly", "both"]
    bars = counts.barh([3, 2, 1, 0], numbers, color=GREY, tick_label=kinds)
    counts.bar_label(bars, fmt="{:,.0f}", padding=3)
    counts.set(title="Exactly zero in", xlabel="weights", xticks=[], xlim=(0, 1.3 * len(x)))
    return fig


@plot_function
def plot_ratios(fishers: Fishers, a: str, b: str) -> Figure:
    """For each layer, the spread of the ratio of a's entries to b's."""
    parts = []
    names = []
    for (layer, x), y in zip(entries_by_layer(fishers[a]).items(), entries_by_layer(fishers[b]).values(), strict=True):
        both = (x > 0) & (y > 0)
        names.append(layer.replace(" (", "\n(") + f"\n{int((~both).sum()):,} zeros")
        parts.append(pd.DataFrame({"layer": names[-1], "ratio": random_few((x / y)[both]).numpy()}))
    fig, ax = figure()
    fig.set_label(f"A box plot for each layer, of the ratio of {a} to {b}")
    log_axis(ax.yaxis)
    ratios = pd.concat(parts, ignore_index=True)
    if len(ratios):
        sns.boxenplot(ratios, x="layer", y="ratio", order=names, color=look(b)["color"], showfliers=False, ax=ax)
    ax.axhline(1, color=DARK, linewidth=1)
    ax.tick_params("x", labelsize=10 if len(names) < 6 else 7)
    ax.set(
        xlabel="", ylabel=f"{a} / {b}", title="The ratio's spread in each layer, without zeros (the line marks equal)"
    )
    return fig


@plot_function
def plot_agreement(fishers: Fishers, layer: str = "all layers") -> Figure:
    """Two tables that compare every pair of estimators: their rank correlation, and how their top 5% overlap.

    fishers: a Fisher for each estimator's name, such as `take_snapshots(...).fishers[step]`.
    layer: "all layers", or one layer's name as the parameter explorer shows it.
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


# Figures for the parameter explorer


def first_layer(weights: Weights) -> Tensor:
    """The first layer's entries: (units, pixels), or for a convolution (filters, colours, height, width)."""
    return next(iter(weights.values()))


def as_pixels(values: Tensor) -> Any:
    """One unit's entries as an array, laid out as the pixels that they read. A filter's colours stand side by side."""
    if values.ndim == 1:
        return values.view(math.isqrt(len(values)), -1).numpy()
    return torch.cat(list(values), 1).numpy()


def pixel_shares(fisher: Weights) -> Any:
    """For each pixel, the percentage of the first layer's Fisher that belongs to the weights that read it."""
    by_pixel = first_layer(fisher).double().sum(0)
    return as_pixels(100 * by_pixel / by_pixel.sum())


def frame_image(ax: Axes, title: str, estimator: str = "") -> None:
    """A frame without ticks, and a title in the estimator's colour."""
    ax.set(xticks=[], yticks=[])
    ax.set_title(title, fontsize=11, color=look(estimator)["color"] if estimator else DARK)
    ax.spines[:].set_visible(True)


def colour_bar_below(ax: Axes, image: AxesImage, label: str, width: float) -> None:
    """As wide as `width` of these images. It stays out of the layout, where it would shorten the other panels."""
    bar = ax.inset_axes((0, -0.16, width, 0.08), in_layout=False)
    Colorbar(bar, image, orientation="horizontal", label=label, ticks=MaxNLocator(4))


def draw_cloud(ax: Axes, x: Tensor, y: Tensor, a: str, b: str) -> None:
    """A dot for each weight, on two equal axes, with a dashed line where x / y has its median."""
    draw_scatter(ax, x, y, a, b)
    both = (x > 0) & (y > 0)
    if not both.any():
        return
    values = torch.cat([x[both], y[both]]).numpy()
    low = np.quantile(values, 0.03) / 2  # the smallest few would take most of the room
    high = values.max() * 4
    ratio = median_ratio(x, y)
    label = f"median ratio, {three_digits(ratio)}"
    ax.axline((low, low / ratio), (high, high / ratio), color=DARK, linestyle="--", linewidth=1, label=label)
    ax.set(xlim=(low, high), ylim=(low, high))
    ax.legend(frameon=False, loc="upper left" if ratio >= 1 else "lower right", handlelength=1.4, borderaxespad=0.1)


def plot_disagreements(fishers: Fishers, a: str, b: str, layer: str) -> Figure:
    """The cloud of a layer's weights under the estimators a and b, and their shapes on the pixel grid."""
    x = entries(fishers[a], layer)
    y = entries(fishers[b], layer)
    fig, (cloud, *maps) = figure(4, height=3.2, width=9, width_ratios=[1.9, 1, 1, 1])
    draw_cloud(cloud, x, y, a, b)

    shares = [pixel_shares(fishers[name]) for name in (a, b)]
    for ax, name, share in zip(maps[:2], (a, b), shares, strict=True):
        image = ax.imshow(share, "Purples", vmin=0, vmax=np.max(shares))
        frame_image(ax, name, name)
    colour_bar_below(maps[0], image, "each pixel's share of F\nin the first layer (%)", width=2)
    difference = shares[0] - shares[1]
    largest = np.abs(difference).max()
    limit = max(largest, 0.1)  # so that rounding errors stay white
    image = maps[2].imshow(difference, "RdBu", vmin=-limit, vmax=limit)
    frame_image(maps[2], "their difference")
    colour_bar_below(maps[2], image, f"{a}\n− {b}\n(percentage points)", width=1)
    for ax in maps:
        ax.set_anchor("N")
    fig.set_label(
        f"A cloud of weights on logarithmic axes. The median of {a} / {b} is {three_digits(median_ratio(x, y))}. "
        f"Beside it, each pixel's share of the two Fishers. The largest share is {np.max(shares):.1f}%, "
        f"and no pixel's two shares differ by more than {largest:.1f} percentage points."
    )
    return fig


def draw_logarithms(fig: Figure, axes: Any, images: list[Any], colours: str, label: str) -> None:
    """Draw images on one logarithmic colour scale, with a colour bar. Zeros are grey."""
    positive = np.concatenate([image[image > 0] for image in images])
    low, high = np.quantile(positive, [0.1, 1]) if len(positive) else (0.1, 1)
    for ax, image in zip(axes, images, strict=True):
        ax.set_facecolor("#bbbbbb")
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
