"""Figures of what is trained and what is forgotten: the tasks, the network, and its accuracy."""

from collections.abc import Mapping, Sequence
from itertools import pairwise, product
from typing import Any

import numpy as np
import pandas as pd
import seaborn as sns
import torch
import torch.nn.functional as F
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle
from torch import Tensor

from ewc_nb.lessons.plots.charts import (
    PAIR,
    WRONG,
    draw_row,
    mark_wrong,
)
from ewc_nb.lessons.plots.style import (
    DARK,
    GREY,
    OLD,
    figure,
    plot_function,
)

Epochs = Sequence[Sequence[float]]  # for each epoch, the accuracies on tasks A and B, from 0 to 1
Tasks = Mapping[str, tuple[Tensor, Tensor]]


@plot_function
def plot_network(image: Tensor, sizes: Sequence[int], heads: Sequence[Sequence[int]]) -> Figure:
    """A sketch of a dense network with one head for each task.

    image: one flat input, of shape (pixels,).
    sizes: the number of inputs, and then the number of units in each hidden layer.
    heads: for each task, its two classes.
    """
    fig, ax = figure(height=3.5)
    draw_row(ax, image[None], 0, 2)
    columns = [[(1.5 + 1.7 * k, y) for y in (0.5, 1, 1.5, 2.5, 3, 3.5)] for k in range(len(sizes))]
    for k, (size, column) in enumerate(zip(sizes, columns, strict=True)):
        x = column[0][0]
        ax.plot([x] * 3, [1.87, 2, 2.13], ".", color=DARK, markersize=3)
        ax.text(x, 0.1, f"{size}\nhidden units" if k else f"{size}\npixels", ha="center")
    right = columns[-1][0][0] + 1.9
    outputs = [(right, t + offset) for t in range(len(heads)) for offset in (-0.21, 0.21)]
    for before, after in pairwise([*columns, outputs]):
        ax.add_collection(LineCollection(list(product(before, after)), color=GREY, linewidth=0.4, zorder=1))
    units = np.array([*np.concatenate(columns), *outputs])
    ax.scatter(*units.T, s=210, color="white", edgecolor=DARK, zorder=2)
    for (x, y), digit in zip(outputs, np.ravel(heads), strict=True):
        ax.text(x, y + 0.02, digit, ha="center", va="center")
    for t in range(len(heads)):
        ax.add_artist(Rectangle((right - 0.25, t - 0.45), 0.5, 0.9, color=OLD, alpha=0.25, linewidth=0, zorder=0))
        ax.text(right + 0.35, t, f"head of task {t + 1}", va="center")
    ax.text(right, -0.55, f"{len(outputs)} outputs", ha="center")
    left = columns[0][0][0]
    end = columns[-1][0][0]
    ax.plot([left, left, end, end], [3.85, 4, 4, 3.85], color=DARK, linewidth=1)
    ax.text((left + end) / 2, 4.35, "shared by all the tasks", ha="center")
    ax.set(xlim=(-0.6, right + 1.9), ylim=(len(heads) - 0.4, -0.85))
    ax.set_axis_off()
    return fig


@plot_function
def plot_tasks(images: Mapping[str, Tensor], labels: Tensor) -> Figure:
    """A row of example images for each task.

    images: for each task's name, n flat images, of shape (n, pixels).
    labels: their n labels, which are the same in every row.
    """
    fig, ax = figure(height=0.5 + 0.85 * len(images))
    for row, examples in enumerate(images.values()):
        draw_row(ax, examples, 0, 1.15 * row)
    ax.set_xticks(range(len(labels)), [f"y = {label}" for label in labels.tolist()])
    ax.set_yticks([1.15 * row for row in range(len(images))], list(images))
    ax.set(xlim=(-0.6, len(labels) - 0.4), ylim=(1.15 * len(images) - 0.6, -0.6))
    ax.tick_params(length=0)
    ax.spines[:].set_visible(False)
    return fig


@plot_function
def plot_training(on_a: Epochs, on_b: Mapping[str, Epochs]) -> Figure:
    """The accuracy on two tasks during training on task A, and then on task B.

    on_a: for each epoch of training on A, the pair (accuracy on A, accuracy on B), from 0 to 1.
    on_b: for each panel's title, the same for one way of training on B.
    """
    fig, _ = figure(len(on_b), height=3.4, width=8.4 if len(on_b) > 1 else 7, sharey=True)
    for ax, (title, history) in zip(fig.axes, on_b.items(), strict=True):
        percent = 100 * np.array([*on_a, *history])
        epochs = np.arange(1, len(percent) + 1)
        ax.axvspan(len(on_a), len(percent), color=GREY, alpha=0.15, linewidth=0)
        for name, values, color, dashes in zip("AB", percent.T, PAIR, ("-", "--"), strict=True):
            ax.plot(epochs, values, dashes, color=color, linewidth=2, label=f"accuracy on task {name}")
        ax.text(len(on_a) / 2, 2, "train on A", ha="center")
        ax.text(len(on_a) + len(history) / 2, 2, "train on B", ha="center")
        ending = f"ends at A: {percent[-1, 0]:.0f}%, B: {percent[-1, 1]:.0f}%"
        ax.set(title=f"{title}\n{ending}", xlabel="epoch", xlim=(0, len(percent)), ylim=(0, 103))
    fig.axes[0].set_ylabel("test accuracy (%)")
    fig.legend(*fig.axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=2, frameon=False)
    return fig


def draw_accuracy_matrix(ax: Axes, accuracies: Any, joint: Any = None, **options: Any) -> None:
    """accuracies[t, k] is task k after training on task t. Tasks that are still to come stay blank."""
    tasks = range(1, len(accuracies[0]) + 1)
    table = pd.DataFrame(100 * np.asarray(accuracies), columns=tasks).reindex(range(len(tasks)))
    table = table.where(np.tri(len(tasks), dtype=bool)).set_axis([f"after task {t}" for t in tasks])
    if joint is not None:
        table.loc["all at once"] = 100 * np.asarray(joint)
        ax.axhline(len(tasks), color="white", linewidth=6)
    sns.heatmap(table, vmin=50, vmax=100, cmap="viridis", annot=True, fmt=".0f", ax=ax, **options)
    ax.set_xlabel("tested on task")


@plot_function
def plot_accuracy_matrix(accuracies: Any, joint: Any) -> Figure:
    """Each task's accuracy after each task, as a coloured table.

    accuracies: (tasks, tasks), from 0 to 1. Entry [t, k] is the accuracy on task k after training on task t.
    joint: (tasks,), each task's accuracy after training on all of them at once.
    """
    fig, ax = figure(width=7)
    draw_accuracy_matrix(ax, accuracies, joint, cbar_kws={"label": "test accuracy (%), chance is 50"})
    last = ", ".join(f"{100 * float(a):.0f}" for a in accuracies[-1])
    fig.set_label(f"A coloured table of accuracies. After the last task they are {last}%")
    ax.set_title("Read down a column to follow one task")
    return fig


@plot_function
def plot_forgetting(images: Tensor, labels: Tensor, answers: Tensor, accuracies: Tensor) -> Figure:
    """The first task's images with the network's answers after each task, beside the table of accuracies.

    images, labels: n test images of the first task, (n, ...), and their classes, (n,).
    answers: (tasks, n), the classes that the network gives them after each task.
    accuracies: (tasks, tasks), from 0 to 1. Entry [t, k] is the accuracy on task k after training on task t.
    """
    fig, (wall, matrix) = figure(2, height=3.5, width=8.4, width_ratios=[2.3, 1])
    for t, given in enumerate(answers):
        draw_row(wall, images, 0, 1.5 * t)
        mark_wrong(wall, [(i, 1.5 * t) for i in (given != labels).nonzero()[:, 0].tolist()], size=9)
        for i, (answer, label) in enumerate(zip(given.tolist(), labels.tolist(), strict=True)):
            wall.text(i, 1.5 * t + 0.77, answer, ha="center", va="center", color=DARK if answer == label else WRONG)
    tasks = range(accuracies.shape[1])
    wrong = ", ".join(str(int((given != labels).sum())) for given in answers)
    fig.set_label(f"A row of {len(images)} digits after each task. The numbers of wrong answers: {wrong}")
    wall.set(xlim=(-0.6, len(images) - 0.4), ylim=(1.5 * len(tasks) - 0.5, -0.6), xticks=[])
    wall.set_yticks([1.5 * t for t in tasks], [f"after task {t + 1}" for t in tasks])
    wall.set_title("Task 1's test images, and the answers (✗ wrong)")
    wall.spines[:].set_visible(False)
    draw_accuracy_matrix(matrix, accuracies, cbar=False, yticklabels=False)
    matrix.set_title("Test accuracy (%)")
    return fig


@plot_function
def plot_confusion(labels: Tensor, answers: Tensor, order: Sequence[int] | None = None) -> Figure:
    """A confusion matrix: for each true class, the share of its images that got each answer.

    labels, answers: (n,), the true classes and the model's.
    order: the classes, in the order in which to show them.
    """
    classes = torch.tensor(order) if order else labels.unique()
    counts = (labels[:, None] == classes).float().T @ (answers[:, None] == classes).float()
    shares = 100 * counts / counts.sum(1, keepdim=True)
    names = classes.tolist()
    fig, ax = figure(height=3.7, width=7)
    options = {"xticklabels": names, "yticklabels": names, "cbar_kws": {"label": "share of the row (%)"}}
    sns.heatmap(
        shares, mask=(counts == 0).numpy(), vmin=0, vmax=100, cmap="Blues", annot=True, fmt=".0f", ax=ax, **options
    )
    ax.plot([0, len(names)], [0, len(names)], ":", color=GREY, linewidth=1)
    ax.tick_params("y", rotation=0)
    ax.set(xlabel="the model's answer", ylabel="true class", title=f"{(labels == answers).float().mean():.0%} right")
    return fig


@plot_function
def plot_scenarios(accuracies: Mapping[str, Mapping[str, float]]) -> Figure:
    """A panel for each scenario, with a bar for each method.

    accuracies: for each panel's title, each method's accuracy from 0 to 1, as `compare_scenarios` returns them.
    """
    fig, _ = figure(len(accuracies), height=3.4, sharey=True)
    for ax, (title, by_method) in zip(fig.axes, accuracies.items(), strict=True):
        bars = ax.bar(list(by_method), [100 * accuracy for accuracy in by_method.values()], color=[GREY, *PAIR])
        ax.bar_label(bars, fmt="{:.0f}%", padding=2, fontsize=13)
        ax.set(title=title, ylim=(0, 112))
    fig.axes[0].set_ylabel("final mean accuracy (%)")
    return fig


# With two weights, the whole loss surface fits in a picture


def weight_grid(centre: Tensor, reach: float) -> Tensor:
    """Pairs of weights in a square around `centre`: (121, 121, 2)."""
    steps = torch.linspace(-reach, reach, 121, dtype=centre.dtype, device=centre.device)
    return centre + torch.stack(torch.meshgrid(steps, steps, indexing="xy"), -1)


def draw_valleys(ax: Axes, tasks: Tasks, grid: Tensor) -> None:
    """Each task's loss over the grid of weights, darkest where it is lowest."""
    for (name, (x, y)), color in zip(tasks.items(), PAIR, strict=True):
        loss = F.softplus((1 - 2 * y) * (grid @ x.T)).mean(-1).numpy()
        levels = [loss.min() + above for above in (-1, 0.03, 0.15)]
        ax.contourf(grid[..., 0].numpy(), grid[..., 1].numpy(), loss, levels, colors=[(color, 0.45), (color, 0.17)])
        ax.fill([], [], color=color, alpha=0.45, label=f"low loss on {name}")


@plot_function
def plot_valleys(tasks: Tasks, paths: Mapping[str, Tensor]) -> Figure:
    """A model with two weights: a panel for each way to train on task B, with its path over both tasks' losses.

    tasks: as `toy_tasks` returns them.
    paths: for each panel's title, the weights at each step, (steps, 2). The first, θ* after task A, gets a star.
    """
    fig, _ = figure(len(paths), height=3.7, sharey=True)
    for ax, (title, path) in zip(fig.axes, paths.items(), strict=True):
        draw_valleys(ax, tasks, weight_grid(path.new_tensor([1.5, -3.5]), 5))
        ax.plot(*path.T.numpy(), color=DARK, linewidth=2)
        ax.plot(*path[0].tolist(), "*", color="white", markeredgecolor=DARK, markersize=16, label="θ*, after A")
        ax.plot(*path[-1].tolist(), "o", color=DARK, markersize=9, label="after B")
        losses = [
            f"{F.binary_cross_entropy_with_logits(x @ path[-1], y):.2f} on {name}" for name, (x, y) in tasks.items()
        ]
        ax.set(title=f"{title}\nloss {', '.join(losses)}", xlabel="weight θ₁")
    fig.axes[0].set_ylabel("weight θ₂")
    fig.legend(*fig.axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=4, frameon=False)
    return fig


def draw_boundary(ax: Axes, tasks: Tasks, theta: Tensor) -> None:
    """Some of each task's inputs, and the line at which the weights `theta` change their answer."""
    for (name, (x, y)), color in zip(tasks.items(), PAIR, strict=True):
        for label, marker, face in ((1, "o", color), (0, "s", "white")):
            points = x[y == label][:30].T.numpy()
            ax.plot(*points, marker, color=color, markerfacecolor=face, markersize=4, label=f"{name}, y = {label}")
    if theta.any():
        first, second = (1.8 * theta / theta.norm()).tolist()
        ax.axline((0, 0), (-second, first), color=DARK, linestyle="--", label="decision boundary")
        ax.annotate("", (first, second), (0, 0), arrowprops={"arrowstyle": "->", "linewidth": 2})
        ax.text(1.35 * first, 1.35 * second, "predicts 1", ha="center", va="center")
    scores = [f"{((x @ theta > 0) == y).double().mean():.0%} on {name}" for name, (x, y) in tasks.items()]
    ax.set(xlabel="input x₁", ylabel="input x₂", title=f"Accuracy: {', '.join(scores)}", xlim=(-4, 4), ylim=(-4, 4))


@plot_function
def plot_toy(tasks: Tasks, path: Tensor, step: int, anchor: Tensor | None = None) -> Figure:
    """A model with two weights: its path over two tasks' losses, and its decision boundary.

    tasks: as `toy_tasks` returns them.
    path: (steps, 2), the weights at each step of training.
    step: how much of the path to draw. The boundary is the one at this step.
    anchor: (2,), the weights θ* after task A, which get a star.
    """
    fig, (weights, inputs) = figure(2, height=3.9)
    fig.set_label("The training path through two tasks' valleys of low loss, and the boundary that it draws")
    draw_valleys(weights, tasks, weight_grid(path.new_tensor([1.5, -3.5]), 5))
    weights.plot(*path[: step + 1].T.numpy(), color=DARK, label="training path")
    weights.plot(*path[step].tolist(), "o", color=DARK, markersize=8, label="the weights now")
    if anchor is not None:
        weights.plot(*anchor.tolist(), "*", color="white", markeredgecolor=DARK, markersize=16, label="θ*, after A")
    weights.set(xlabel="weight θ₁", ylabel="weight θ₂", title=f"The weights after {step} steps")
    draw_boundary(inputs, tasks, path[step])
    fig.legend(loc="outside lower center", ncols=5, frameon=False, columnspacing=1)
    return fig
