"""Figures of what the Fisher measures, and of how the estimators compute it."""

from collections.abc import Callable, Mapping, Sequence
from itertools import accumulate

import numpy as np
import torch
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle
from torch import Tensor

from ewc_nb.lessons.plots.charts import PAIR, as_image, draw_lines, draw_row
from ewc_nb.lessons.plots.style import DARK, GREY, NEW, OLD, figure, log_axis, look, plot_function
from ewc_nb.lessons.plots.training import (
    weight_grid,
)
from ewc_nb.results.summary import quantity

# What it measures


@plot_function
def plot_probabilities(images: Tensor, before: Tensor, after: Tensor | Mapping[str, Tensor], name: str) -> Figure:
    """Bars over each image: the probability of one class, before and after a change to a weight.

    images: (n, ...).
    before: (n,), the probabilities before the change.
    after: (n,), those after it. For two changes, a dict from each one's name to its probabilities.
    name: the class, for the axis.
    """
    fig, (bars, row) = figure(1, 2, height=3, sharex=True, height_ratios=[2.6, 1])
    series = {"before": before, **(after if isinstance(after, Mapping) else {"after": after})}
    fig.set_label(f"Over each of {len(images)} digits, bars show a probability before and after a weight changes")
    width = 0.8 / len(series)
    for k, ((label, values), color) in enumerate(zip(series.items(), (GREY, *PAIR), strict=False)):
        bars.bar(np.arange(len(images)) - 0.4 + (k + 0.5) * width, values.tolist(), width, color=color, label=label)
    bars.set(ylim=(0, 1), ylabel=f"probability of digit {name}", xticks=[])
    draw_row(row, images, 0, 0)
    row.set(aspect="auto", xlim=(-0.6, len(images) - 0.4))
    row.set_axis_off()
    fig.legend(loc="outside upper center", ncols=3, frameon=False)
    return fig


@plot_function
def plot_parabolas(deltas: Tensor, measured: Mapping[str, Tensor], fisher: Mapping[str, float] | None = None) -> Figure:
    """How far the predictions move when a number δ is added to one weight, for two weights.

    deltas: (n,), the values of δ.
    measured: for each of the two weights' names, the KL divergence at each δ, of shape (n,).
    fisher: each weight's F. With it, the figure also has the parabolas ½ F δ², and a panel with a logarithmic axis.
    """
    fig, _ = figure(2 if fisher else 1, height=3.4, width=8.4 if fisher else 7)
    fine = torch.linspace(float(deltas.min()), float(deltas.max()), 201)
    for ax in fig.axes:
        for (name, values), color, marker in zip(measured.items(), PAIR, "os", strict=True):
            ax.plot(deltas.numpy(), values.numpy(), marker, color=color, markersize=5, label=f"{name}: measured")
            if fisher:
                ax.plot(fine.numpy(), (fisher[name] * fine**2 / 2).numpy(), color=color, label=f"{name}: ½ F δ²")
        ax.set(xlabel="δ, added to the weight", ylabel="mean KL divergence")
    if fisher:
        linear, logarithmic = fig.axes
        linear.set_title("Linear axis")
        smallest = min(float(values[values > 0].min()) for values in measured.values())
        logarithmic.set(title="The same, on a logarithmic axis", yscale="log")
        logarithmic.set_ylim(bottom=smallest / 3)
    fig.legend(*fig.axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=4, frameon=False)
    return fig


def plot_ellipses(
    theta: Tensor,
    kl: Callable[[Tensor], Tensor],
    fisher: Tensor,
    level: float,
    empirical: Tensor | None = None,
    alt: str = "",
) -> Figure:
    """The region around two weights in which the predictions hardly change, beside the ellipses that predict it.

    theta: (2,), the trained weights.
    kl: a function from weights, (2,), to their KL divergence from `theta`.
    fisher: (2, 2), the Fisher matrix. It and its diagonal each get the ellipse on which ½δᵀFδ equals `level`.
    level: the KL divergence at the region's edge.
    empirical: (2, 2), the empirical Fisher matrix, for a third ellipse.
    alt: what the figure shows, in a sentence or two, for readers who cannot see it.

    Returns a matplotlib figure.
    """
    matrices = {
        "Fisher matrix": fisher,
        "its diagonal alone": fisher.diag().diag(),
        "empirical Fisher matrix": empirical,
    }
    given = {name: matrix.detach() for name, matrix in matrices.items() if matrix is not None}
    widest = max(float(matrix.inverse().diag().max()) for matrix in given.values())
    grid = weight_grid(theta.detach(), 1.2 * (2 * level * widest) ** 0.5)
    return draw_ellipses(theta, grid, torch.vmap(torch.vmap(kl))(grid), given, level, alt=alt)


@plot_function
def draw_ellipses(theta: Tensor, grid: Tensor, kl: Tensor, matrices: Mapping[str, Tensor], level: float) -> Figure:
    """The drawing part of `plot_ellipses`, with the divergence already measured on the grid."""
    fig, ax = figure(height=3.6, width=7.5)
    fig.set_label("Ellipses around the trained weights")
    first = grid[..., 0].numpy()
    second = grid[..., 1].numpy()
    ax.contourf(first, second, kl.numpy(), [-1, level], colors=[(GREY, 0.45)])
    ax.fill([], [], color=GREY, alpha=0.45, label=f"measured KL below {level:g}")
    delta = grid - theta
    looks = [(look("EXACT")["color"], "-"), (NEW, "--"), (look("EMPIRICAL")["color"], "-.")]
    for (name, matrix), (color, dashes) in zip(matrices.items(), looks, strict=False):
        predicted = ((delta @ matrix) * delta).sum(-1) / 2
        ax.contour(first, second, predicted.numpy(), [level], colors=color, linestyles=dashes, linewidths=2)
        ax.plot([], [], dashes, color=color, label=name)
    ax.plot(*theta.tolist(), "*", color=DARK, markersize=10, label="θ*")
    ax.set(xlabel="weight θ₁", ylabel="weight θ₂", aspect="equal")
    fig.legend(loc="outside right center", frameon=False)
    return fig


@plot_function
def plot_matrices(matrices: Mapping[str, Tensor], layers: Sequence[int]) -> Figure:
    """Whole Fisher matrices as images, side by side. Entry (i, j) is divided by √(F_ii F_jj) of the first matrix.

    matrices: for each title, a matrix of shape (P, P), for a network with P weights.
    layers: how many of the P weights each layer has.
    """
    first = next(iter(matrices.values()))
    scale = first.diag().sqrt().clamp(min=1e-12)
    ends = list(accumulate(layers))
    middles = [end - size / 2 for end, size in zip(ends, layers, strict=True)]
    names = [f"layer {number}" for number in range(1, len(layers) + 1)]
    fig, axes = figure(len(matrices), height=3.1, width=9, sharey=True)
    for ax, (title, matrix) in zip(axes, matrices.items(), strict=True):
        image = ax.imshow((matrix / scale.outer(scale)).numpy(), cmap="PuOr_r", vmin=-1, vmax=1, interpolation="none")
        for end in ends[:-1]:
            ax.axhline(end - 0.5, color="black", linewidth=0.8)
            ax.axvline(end - 0.5, color="black", linewidth=0.8)
        ax.spines[:].set_visible(True)
        ax.set_title(title)
        ax.set_xticks(middles, names)
        ax.set_yticks(middles, names)
        ax.tick_params(length=0)
    fig.colorbar(image, ax=axes, ticks=[-1, 0, 1], shrink=0.8)
    return fig


# How the estimators compute it


@plot_function
def plot_squares(
    images: Tensor, classes: Sequence[object], p: Tensor, squares: Tensor, factors: Tensor, title: str = ""
) -> Figure:
    """Under each image, a bar for each class's squared gradient. The bars that an estimator uses are purple.

    images: (n, ...), the examples.
    classes: the names of the C classes.
    p: (n, C), the model's probabilities.
    squares: (n, C), the squared gradients, summed over the weights.
    factors: (n, C), what the estimator multiplies each square by.
    title: the text above the figure.
    """
    fig, (pictures, charts) = figure(len(images), 2, height=3.9, sharey="row", height_ratios=[1, 2.8])
    fig.set_label(f"Under each of {len(images)} images, a bar for each class's squared gradient. {title}")
    fig.suptitle(title)
    for i, (picture, chart) in enumerate(zip(pictures, charts, strict=True)):
        picture.imshow(as_image(images[i]))
        picture.set_axis_off()
        used = factors[i].tolist()
        names = [f"y = {name}\np = {share:.2f}" for name, share in zip(classes, p[i].tolist(), strict=True)]
        bars = chart.bar(names, squares[i].tolist(), color=[OLD if factor else "#cccccc" for factor in used])
        chart.bar_label(bars, [f"× {factor:.2f}" if factor else "" for factor in used])
        chart.tick_params("x", labelsize=9)
    charts[0].set(ylabel="g(x, y)², summed\nover the weights", ylim=(0, 1.15 * squares.max().item()))
    return fig


@plot_function
def plot_gradient_grid(
    name: str,
    images: Tensor,
    labels: Tensor,
    classes: Sequence[object],
    weights: Tensor,
    squares: Tensor,
    estimates: Mapping[str, Tensor],
) -> Figure:
    """What an estimator adds up: for each example and class, the squared gradient as an image, and its weighting.

    name: the estimator's.
    images: (n, ...), the examples.
    labels: (n,), where each example's true class stands among the `classes`.
    classes: the names of the C classes.
    weights: (n, C), the factor that the estimator gives each square. A square that it uses gets a frame.
    squares: (n, C, pixels), the squared gradients.
    estimates: for each title, a result of shape (pixels,) to show on the right.
    """
    fig, (grid, *sums) = figure(1 + len(estimates), height=3.7, width=9, width_ratios=[3.4] + [1] * len(estimates))
    fig.set_label(f"For {len(images)} digits, each class's squared gradient as an image. Frames mark what {name} uses")
    side = as_image(images[0]).shape[0]
    style = {"cmap": "Purples", "vmin": 0, "aspect": "auto"}
    for i, image in enumerate(images):
        draw_row(grid, image[None], 0, i)
        for c, weight in enumerate(weights[i].tolist()):
            x = 1.8 + 2.3 * c
            cell = squares[i, c].view(side, -1).sqrt()
            grid.imshow(
                cell.numpy(), vmax=squares.max().sqrt(), extent=(x - 0.44, x + 0.44, i + 0.44, i - 0.44), **style
            )
            grid.text(x + 0.55, i, f"× {weight:.2f}" if weight else "", va="center")
            if weight:
                grid.add_artist(Rectangle((x - 0.46, i - 0.46), 0.92, 0.92, fill=False, lw=2.5, ec=look(name)["color"]))
    grid.set_xticks([0, *(1.8 + 2.3 * c for c in range(len(classes)))], ["x", *(f"g(x, {c})²" for c in classes)])
    grid.set_yticks(range(len(images)), [f"label {classes[c]}" for c in labels.tolist()])
    grid.set(xlim=(-0.6, 1.2 + 2.3 * len(classes)), ylim=(len(images) - 0.45, -0.55))
    grid.tick_params(length=0, labeltop=True, labelbottom=False)
    grid.spines[:].set_visible(False)
    for ax, (title, estimate) in zip(sums, estimates.items(), strict=True):
        ax.imshow(estimate.view(side, -1).sqrt().numpy(), vmax=max(e.max() for e in estimates.values()).sqrt(), **style)
        ax.set(title=title, xlabel=f"sum {estimate.sum():.2f}", xticks=[], yticks=[], aspect="equal")
        ax.spines[:].set_visible(True)
    return fig


@plot_function
def plot_draws(draws: Sequence[float] | Tensor, exact: float, empirical: float) -> Figure:
    """A histogram of how SAMPLE's trace varies from one draw of the labels to the next.

    draws: the trace of each run of SAMPLE.
    exact, empirical: the traces of EXACT and EMPIRICAL, which get a line each, as does the mean of the draws.
    """
    traces = np.asarray(draws, dtype=float)
    # The bins are half a power of ten wide, and one of them is centred on EMPIRICAL.
    bins, counts = np.unique(np.round(2 * np.log10(traces / empirical)), return_counts=True)
    centres = empirical * 10 ** (bins / 2)
    left_edges = centres / 1.7
    widths = centres * 1.7 - left_edges
    fig, ax = figure(height=3.5, width=8)
    log_axis(ax.xaxis)
    ax.bar(left_edges, counts, widths, align="edge", color=look("SAMPLE")["color"], label="runs of SAMPLE")
    on_white = {"facecolor": "white", "edgecolor": "none", "pad": 1}
    for centre, count in zip(centres, counts, strict=True):
        ax.text(centre, 1.15 * count, quantity(count, "run"), ha="center", va="bottom", bbox=on_white)
    ax.axvline(empirical, color=look("EMPIRICAL")["color"], linewidth=3, label="EMPIRICAL")
    ax.axvline(exact, color=look("EXACT")["color"], linewidth=3, label="EXACT")
    ax.axvline(traces.mean(), color=DARK, linestyle="--", label="the mean of the runs")
    ax.set_yscale("log")  # or the rare runs, which are the point, would not show
    ax.yaxis.set_major_formatter("{x:,.0f}")
    ax.minorticks_off()
    ax.set(xlabel="trace", ylabel="number of runs", ylim=(0.5, 4 * len(traces)))
    fig.legend(loc="outside upper center", ncols=4, frameon=False)
    return fig


@plot_function
def plot_batches(
    arrows: Tensor,
    reduction: str,
    sizes: Sequence[int],
    traces: Mapping[str, Sequence[float]],
    empirical: float,
) -> Figure:
    """One batch's gradients as arrows laid tip to tail, and how BATCHED's trace depends on the batch size.

    arrows: (b, 2), each example's gradient for two of the weights.
    reduction: "mean" or "sum", which is what BATCHED squares.
    sizes: the batch sizes.
    traces: for each line's name, the trace at each of the sizes.
    empirical: the trace of EMPIRICAL, which gets a level line.
    """
    fig, (plane, curve) = figure(2, height=3.6)
    fig.set_label("A batch's gradients as arrows, laid tip to tail, and the trace for each batch size")
    steps = arrows.numpy() if reduction == "sum" else arrows.numpy() / len(arrows)
    path = np.vstack([[0, 0], steps.cumsum(0)])
    in_data_units = {"angles": "xy", "scale_units": "xy", "scale": 1}
    each = "each gradient" if reduction == "sum" else f"each gradient / {len(arrows)}"
    plane.quiver(*path[:-1].T, *steps.T, color=OLD, alpha=0.5, width=0.007, label=each, **in_data_units)
    plane.quiver(
        0, 0, *path[-1], color=look("BATCHED")["color"], width=0.02, label=f"their {reduction}", **in_data_units
    )
    plane.plot(*path.T, alpha=0)  # sets the limits
    plane.margins(0.1, 0.3)
    share = np.linalg.norm(path[-1]) / np.linalg.norm(steps, axis=1).sum()
    plane.set(title=f"A batch of {len(arrows)}: {1 - share:.0%} cancels")
    plane.set(xlabel="gradient for weight 1", ylabel="gradient for weight 2")
    plane.legend(frameon=False, loc="upper left", ncols=2, columnspacing=0.8, handlelength=1)
    plane.locator_params(nbins=4)
    curve.axhline(empirical, color=look("EMPIRICAL")["color"], label="EMPIRICAL")
    curve.axvline(len(arrows), color=GREY, alpha=0.3, linewidth=8)
    draw_lines(curve, sizes, traces, "xy", xlabel="batch size b", ylabel="trace", title=f"Squaring the {reduction}")
    curve.legend(frameon=False)
    return fig
