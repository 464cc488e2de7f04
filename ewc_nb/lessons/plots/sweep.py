"""Accuracy against λ, as in the paper's Figure 1, and the panels that the λ slider drives."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from ewc_nb.experiments.experiment import ExperimentOrLoop
from ewc_nb.lessons.plots.style import (
    DARK,
    GREY,
    Backdrop,
    Looks,
    as_label,
    blank_figure,
    describe,
    distinct_looks,
    figure,
    legend_below,
    log_axis,
    plot_function,
    power,
)
from ewc_nb.results.loading import paper_curves, select, stored_runs
from ewc_nb.results.schema import NO_EWC, by_task, count_tasks
from ewc_nb.results.summary import caption_of, means_of, quantity, score_of, split_runs, without_size

Panels: TypeAlias = pd.DataFrame | Mapping[str, pd.DataFrame]


def by_estimator(means: pd.DataFrame) -> dict[str, pd.DataFrame]:
    """Each estimator's points in the order of λ, without λ = 0, which has no place on a log axis."""
    return {str(name): c.sort_values("lam") for name, c in means[means.lam > 0].groupby("estimator", sort=False)}


def draw_curves(ax: Axes, means: pd.DataFrame, looks: Looks, quoted: bool = False, band_only: bool = False) -> None:
    """A line and a band for each estimator. One that ran only at λ = 0, as no EWC does, is a level line.

    A line has a gap where a point could not be read off the paper's figure, and where half the seeds diverged.
    """
    means = means.reindex(columns=["estimator", "lam", "percent", "sem", "seeds", "diverged"])
    means["sem"] = means["sem"].fillna(0)
    means["percent"] = means.percent.mask(means.diverged >= means.seeds)
    seeds = (means.seeds + means.diverged).groupby(means.estimator).max()

    def label(name: str) -> str:
        own = f" ({quantity(int(seeds[name]), 'seed')})" if seeds[name] < seeds.max() else ""
        return as_label("no EWC" if name == NO_EWC else name) + own

    style: Any = {"linestyle": ":", "markerfacecolor": "white"} if quoted else {}
    log_axis(ax.xaxis)
    ax.set_xlabel("λ")
    lines = by_estimator(means)
    for name, curve in lines.items():
        x = curve.lam
        y = curve.percent
        sem = curve["sem"]
        if not band_only:
            ax.plot(x, y, label=label(name), markersize=4, **looks[name], **style)
        ax.fill_between(x, y - sem, y + sem, color=looks[name]["color"], alpha=0.2, linewidth=2 if band_only else 0)
    for _, row in means[~means.estimator.isin(lines)].dropna(subset="percent").iterrows():
        line = DARK if row.estimator == NO_EWC else looks[row.estimator]["color"]
        band = GREY if row.estimator == NO_EWC else line
        if not band_only:
            ax.axhline(row.percent, color=line, linestyle=":" if quoted else "--", lw=1, label=label(row.estimator))
            if row.estimator != NO_EWC:  # dashed lines are hard to tell apart in a legend
                at_the_right: Any = {"xycoords": ax.get_yaxis_transform(), "ha": "right", "va": "bottom"}
                ax.annotate(row.estimator, (1, row.percent), color=line, parse_math=False, **at_the_right)
        ax.axhspan(row.percent - row["sem"], row.percent + row["sem"], color=band, alpha=0.15, linewidth=0)


def draw_exceptions(ax: Axes, means: pd.DataFrame, left_out: pd.DataFrame, looks: Looks) -> None:
    """What the means hide: a dot for each run that is left out, and a cross at the foot where a run diverged."""
    dots = left_out[left_out.status == "ok"]
    for name, runs in by_estimator(dots).items():
        ax.plot(runs.lam, 100 * runs.accuracy, ".", color=looks[name]["color"], markersize=6, alpha=0.6)
    for _, run in dots[dots.lam == 0].iterrows():  # at the left edge, as λ = 0 has no place on the axis
        color = DARK if run.estimator == NO_EWC else looks[run.estimator]["color"]
        ax.plot(0.01, 100 * run.accuracy, ".", color=color, alpha=0.6, transform=ax.get_yaxis_transform())
    if len(dots):
        ax.plot([], [], ".", color=GREY, label="a run outside the means")
    failed = by_estimator(pd.concat([means[means.diverged > 0], left_out[left_out.status != "ok"]]))
    for place, (name, points) in enumerate(failed.items()):
        height = np.full(len(points), 0.03 + 0.04 * place)
        ax.plot(points.lam, height, "x", color=looks[name]["color"], transform=ax.get_xaxis_transform())
    if failed:
        ax.plot([], [], "x", color=DARK, label="runs diverged")


def describe_curves(means: pd.DataFrame, score: str) -> str:
    """Each curve's peak and each level line, for readers who cannot see them."""
    if "diverged" in means:
        means = means[means.seeds > means.diverged]
    parts = []
    for name, curve in means.dropna(subset="percent").groupby("estimator", sort=False):
        top = curve.iloc[curve.percent.argmax()]
        if top.lam:
            parts.append(f"{name} peaks at {top.percent:.1f}%, at λ = {power(top.lam)}.")
        else:
            parts.append(f"{name} scores {top.percent:.1f}%.")
    return " ".join([f"Mean {score} against λ.", *parts])


def titled(runs: pd.DataFrame) -> dict[str, pd.DataFrame]:
    """A panel for each experiment among the runs."""
    if "percent" in runs:
        return {"": runs}
    return {
        f"{name}, {quantity(split_runs(rows)[0].seed.nunique(), 'seed')}": rows
        for name, rows in runs.groupby("preset", sort=False)
    }


def sweep_axes(count: int) -> tuple[Figure, list[Axes]]:
    """Axes with the same limits. More than three would be too narrow for one row, so they stand in pairs."""
    columns = count if count <= 3 else 2
    rows = math.ceil(count / columns)
    fig, _ = figure(columns, rows, height=1.4 + 2.8 * rows, sharex=True, sharey=True)
    for spare in fig.axes[count:]:
        spare.remove()
    for ax in fig.axes:
        ax.tick_params(labelbottom=True)
    return fig, fig.axes


@plot_function
def plot_sweeps(panels: Panels, paper: pd.DataFrame | None = None) -> Figure:
    """Mean accuracy against λ, with a curve for each estimator. Bands are one standard error over the seeds.

    panels: runs, as `sweep` and `load_results` return them. For several panels, a dict from each title to its runs,
        or to a table from `curves` or `paper_curves`.
    paper: a table from `paper_curves`. Its curves of a panel's estimators are drawn there too, dotted.
    """
    panels = titled(panels) if isinstance(panels, pd.DataFrame) else panels
    if not panels:
        raise ValueError("There are no runs to plot.")
    fig, axes = sweep_axes(len(panels))
    looks = distinct_looks(*(runs.estimator for runs in panels.values()))
    last_score = ""
    said = []
    for ax, (title, runs) in zip(axes, panels.items(), strict=True):
        if "percent" in runs:
            means = runs
            draw_curves(ax, means, looks)
            score = "accuracy" if "seeds" in runs else "test accuracy"  # a table from `curves`, or the paper's
        else:
            kept, left_out = split_runs(runs)
            means = means_of(kept)
            draw_curves(ax, means, looks)
            draw_exceptions(ax, means, left_out, looks)
            score = score_of(kept)
        if paper is not None:
            quoted = paper[paper.estimator.map(without_size).isin(runs.estimator.map(without_size))]
            draw_curves(ax, quoted, distinct_looks(quoted.estimator), quoted=True)
            ax.plot([], [], ":o", color=DARK, markerfacecolor="white", label="read off the paper's figure")
        log_axis(ax.xaxis, most=4 if len(panels) == 3 else 7)
        if score != last_score or ax.get_subplotspec().is_first_col():  # type: ignore[union-attr]
            ax.set_ylabel(f"mean {score} (%)")
        last_score = score
        ax.set_title(title, parse_math=False)
        said.append(f"{title}. {describe_curves(means, score)}".removeprefix(". "))
    fig.set_label(" ".join(said))
    legend_below(fig, 3 if len(panels) > 1 else 4)
    return fig


@plot_function
def plot_paired(panels: Panels) -> Figure:
    """Each estimator's mean difference from a reference, with its 95% interval.

    panels: a table from `paired`. For several panels, a dict from each title to such a table.
    """
    panels = {"": panels} if isinstance(panels, pd.DataFrame) else panels
    if not panels or not all("margin" in table for table in panels.values()):
        raise ValueError("plot_paired takes tables from paired, as in plot_paired(paired(runs)).")
    # Panels share a row for an estimator whatever its size, unless one panel has two sizes of it.
    one_size = all(table.index.map(without_size).is_unique for table in panels.values())
    row_of = {name: without_size(name) if one_size else name for table in panels.values() for name in table.index}
    rows = list(dict.fromkeys(row_of.values()))
    looks = distinct_looks(*(table.index for table in panels.values()))
    measures = [str(table.columns.name or "difference") for table in panels.values()]
    fig, axes = figure(len(panels), height=max(3, 1 + 0.3 * len(rows)), sharey=True, squeeze=False)
    said = []
    for ax, (title, table), measure in zip(axes[0], panels.items(), measures, strict=True):
        gaps = list(zip(table.index, table.difference, table.margin, strict=True))
        for name, difference, margin in gaps:
            ax.errorbar(difference, -rows.index(row_of[name]), xerr=margin, capsize=4, **looks[name])
        ax.axvline(0, color=DARK, linewidth=1)
        ax.set_yticks(-np.arange(len(rows)), rows, parse_math=False)
        ax.set_ylim(0.5 - max(1, len(rows)), 0.5)
        ax.set_title(title, parse_math=False)
        if len(set(measures)) > 1:
            ax.set_xlabel(measure, parse_math=False)
        listed = ", ".join(f"{name} {difference:+.1f} ± {margin:.1f}" for name, difference, margin in gaps)
        said.append(f"{title or measure}: {listed}")
    fig.set_label(". ".join(said))
    shared = measures[0] if len(set(measures)) == 1 else "differences"
    fig.supxlabel(f"{shared}, in points, with a 95% interval", fontsize=10, parse_math=False)
    return fig


# The λ slider's figure, and what its controls put into it


@dataclass(frozen=True)
class SweepView:
    """What the λ slider's figure shows."""

    title: str
    about: str  # what a reader must know before trusting the curves
    runs: pd.DataFrame  # their means are drawn as curves
    left_out: pd.DataFrame  # of the means, and drawn as dots
    band: pd.DataFrame  # stored runs, drawn as pale bands under them
    paper: pd.DataFrame  # quoted curves
    lambdas: list[float]  # the slider's steps


def why_no_paper(study: ExperimentOrLoop, normalize: bool) -> str:
    """The reason why the paper has no curves to show, or nothing if it has some."""
    if paper_curves(study).empty:
        return f"none for {study.dataset or study.name}"
    return "none that sum to 1" if normalize else ""


def sweep_view(
    study: ExperimentOrLoop,
    normalize: bool,
    estimators: Iterable[object],
    *,
    source: str = "stored",
    runs: pd.DataFrame | None = None,
    over_stored: bool = False,
    paper: bool = False,
    lambdas: Iterable[float] = (),
) -> SweepView:
    """What to show for these settings of the controls.

    estimators: the names of those that are ticked.
    runs: the study's live runs or a file's, where the source is not the stored sweep.
    lambdas: more steps for the slider.
    """
    names = list(map(str, estimators))
    stored = stored_runs(study, normalize)
    names += [name for name in stored.estimator[stored.lam == 0].unique() if name != NO_EWC]  # level lines always show
    order = {name: place for place, name in enumerate([NO_EWC, *names])}  # live runs end in any order

    def ticked(rows: pd.DataFrame) -> pd.DataFrame:
        rows = rows[rows.estimator.isin(order)]
        return rows.sort_values("estimator", key=lambda column: column.map(order), kind="stable")

    if runs is None:  # the seeds are chosen first, so that a tick moves no other curve
        shown, left_out = map(ticked, split_runs(stored))
    else:  # Run adds seeds to the ticked estimators alone, and the others must not hold those back
        shown, left_out = split_runs(ticked(select(runs, normalize, None)))
    if source == "stored" and (shown.estimator == NO_EWC).all():
        shown = shown[:0]  # the runs without EWC belong to every selection, and alone show nothing
    if source == "stored":
        left_out = left_out[:0]  # only runs without EWC, of seeds that were stored for other choices
    band = ticked(split_runs(stored)[0]) if over_stored and runs is not None else stored[:0]
    quoted = paper_curves(study)
    kinds = [NO_EWC, *map(without_size, names)] if paper and not why_no_paper(study, normalize) else []
    quoted = quoted[quoted.estimator.map(without_size).isin(kinds)]

    about = [f"{study.about}.", caption_of(shown, left_out) if len(shown) else "No runs for these choices."]
    if len(left_out):
        about.append("Each is a dot.")
    absent = [name for name in names if name not in set(shown.estimator)]
    if absent and len(shown) and source == "stored":
        about.append(f"Not stored: {', '.join(absent)}.")
    if (band.estimator != NO_EWC).any():
        about.append(f"Pale bands: {quantity(band.seed.nunique(), 'stored seed')}.")
    else:
        band = band[:0]
    if len(quoted):
        about.append("Dotted: read off the paper's figure (full size, 30 seeds), with gaps where it hides a point.")

    if len(shown):
        title = f"{study.name}: {source} results"
    elif len(quoted):
        title = f"{study.name}: the paper's curves (quoted)"
    else:
        title = f"{study.name}: no {source} runs"
    if normalize:
        title += ", each Fisher sums to 1"
    steps = sorted({*study.lambdas, *stored.lam, *shown.lam, *left_out.lam} - {0} | set(lambdas))
    return SweepView(title, " ".join(about), shown, left_out, band, quoted, steps)


class SweepFigure:
    """The curves are drawn once. `frame(lam)` then draws only what moves."""

    def __init__(self, view: SweepView) -> None:
        means = means_of(view.runs)
        self.columns = by_task("accuracy", count_tasks(means.columns))
        self.curves = by_estimator(means)
        self.baseline = means[means.estimator == NO_EWC]
        self.looks = distinct_looks([*view.runs.estimator, *view.left_out.estimator], view.band.estimator)
        self.looks |= distinct_looks(view.paper.estimator)
        self.fig = blank_figure(10, 3.5, dpi=115, layout="constrained")
        self.axes = self.fig.subplots(1, 3, width_ratios=[2.3, 1, 1])
        main, each, trade = self.axes
        self.draw_main(main, view, means)
        self.draw_tasks(each, trade, means)
        for ax in self.axes:
            ax.spines[["top", "right"]].set_visible(False)
            ax.tick_params(labelsize=12)
            for label in (ax.xaxis.label, ax.yaxis.label):
                label.set_fontsize(12)
        if not self.curves:
            each.set_visible(False)
            trade.set_visible(False)
        legend_below(self.fig, columns=6)
        self.backdrop = Backdrop(self.fig)
        self.alt = f"{view.title}. {describe_curves(means, score_of(view.runs))}" if self.curves else describe(self.fig)

    def draw_main(self, ax: Axes, view: SweepView, means: pd.DataFrame) -> None:
        draw_curves(ax, means_of(view.band), self.looks, band_only=True)
        draw_curves(ax, means, self.looks)
        draw_curves(ax, view.paper, self.looks, quoted=True)
        draw_exceptions(ax, means, view.left_out, self.looks)
        if not ax.lines and not ax.collections:
            ax.set_ylim(50, 100)
        shown = [lam for lam in view.lambdas if lam > 0] or [1]
        ax.set(xlim=(min(shown) / 3, max(shown) * 3), ylabel=f"mean {score_of(view.runs)} (%)")
        ax.set_title(view.title, parse_math=False)

    def draw_tasks(self, each: Axes, trade: Axes, means: pd.DataFrame) -> None:
        """The axes of the two panels that show one λ, with limits that hold every λ, and the run without EWC."""
        last = len(self.columns)
        tasks = np.arange(1, last + 1)

        def limits(percent: Any) -> tuple[float, float]:
            lowest = np.nanmin([90, *np.ravel(percent)])
            margin = 0.08 * (100 - lowest)
            return lowest - 2 * margin, 100 + margin

        each.set(title="Each task", xlabel="task", ylabel="final accuracy (%)", ylim=limits(means[self.columns]))
        each.set(xticks=tasks[:: int(np.ceil(last / 6))], xlim=(0.5, last + 0.5))
        trade.set(title="Old and new", xlim=limits(means.old), ylim=limits(means.new))
        trade.set(xlabel="old tasks (%)" if last > 2 else "old task (%)", ylabel="newest task (%)")
        trade.locator_params(nbins=4, integer=True)
        for _, row in self.baseline.iterrows():
            each.hlines(row[self.columns], tasks - 0.42, tasks + 0.42, DARK, "--", linewidth=1)
            trade.axvline(row.old, color=DARK, linestyle="--", linewidth=1)
            trade.axhline(row.new, color=DARK, linestyle="--", linewidth=1)

    def at(self, lam: float) -> dict[str, pd.Series]:
        """Each estimator's means at this λ, where it has any and most of its seeds did not diverge."""
        found = {}
        for name, curve in self.curves.items():
            here = np.isclose(curve.lam.to_numpy(), lam, atol=0)
            sound = curve.seeds.to_numpy() > curve.diverged.to_numpy()
            for place in np.flatnonzero(here & sound)[:1]:
                found[name] = curve.iloc[place]
        return found

    def frame(self, lam: float) -> bytes:
        """A PNG with the slider at this λ."""

        def draw() -> None:
            main, each, trade = self.axes
            x = lam or np.nan
            tasks = np.arange(1, len(self.columns) + 1)
            main.axvline(x, color=DARK, linewidth=1.5)
            for name, row in self.at(lam).items():
                style = {"linestyle": "", "markeredgecolor": DARK, "markeredgewidth": 0.5} | self.looks[name]
                dodge = 0.7 * ((list(self.curves).index(name) + 0.5) / len(self.curves) - 0.5)
                main.plot(x, row.percent, markersize=9, **style)
                each.plot(tasks + dodge, [row[c] for c in self.columns], markersize=6, **style)
                trade.plot(row.old, row.new, markersize=8, **style)

        return self.backdrop.frame(draw)
