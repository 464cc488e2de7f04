"""`FisherExplorer` compares any Fishers of one model. `parameter_explorer` adds what only a lesson's network allows."""

import math
from collections.abc import Mapping
from dataclasses import replace
from functools import cache
from typing import Any

from matplotlib.figure import Figure

from ewc_nb.engine.estimators import normalized
from ewc_nb.engine.penalty.ewc import check_lambda
from ewc_nb.experiments.snapshots import Drift, Snapshots, drift_on_next_task
from ewc_nb.lessons.comparison import (
    Comparison,
    Fisher,
    check_fishers,
    compare,
    heat_map,
    largest_differences,
    sample_pairs,
    traces_of,
)
from ewc_nb.lessons.plots.layers import percent, plot_layers, plot_tensor
from ewc_nb.lessons.plots.parameters import first_layer, plot_pixels, plot_unit
from ewc_nb.lessons.plots.style import power, three_digits
from ewc_nb.lessons.widgets.controls import checkbox, dropdown, set_visible, slider
from ewc_nb.lessons.widgets.explorer import Explorer
from ewc_nb.lessons.widgets.panel import unattended

WHOLE_MODEL = "the whole model"
TENSORS_ON_A_PAGE = 6


class Views:
    """The views of some Fishers of one model. Each returns a figure, and prints the names that go under it."""

    def __init__(self, fishers: Mapping[str, Fisher]) -> None:
        check_fishers(fishers)
        self.fishers = fishers
        self.traces = {label: traces_of(fisher) for label, fisher in fishers.items()}
        self.compared: dict[tuple[str, str], Comparison] = {}

    def comparison(self, a: str, b: str) -> Comparison:
        if (a, b) not in self.compared:
            self.compared[a, b] = compare(self.fishers[a], self.fishers[b], self.traces[a], self.traces[b])
        return self.compared[a, b]

    def trace_ratio(self, a: str, b: str) -> float:
        return float(self.traces[a].sum() / self.traces[b].sum())

    def draw(self, a: str, b: str, layer: str) -> Figure:
        return self.whole_model(a, b) if layer == WHOLE_MODEL else self.tensor(a, b, layer)

    def whole_model(self, a: str, b: str) -> Figure:
        comparison = self.comparison(a, b)
        causes = comparison.causes()
        print("These tensors add most to the difference in shape:" if len(causes) else "The two shapes are equal.")
        for rank, (name, row) in enumerate(causes.iterrows(), 1):
            shares = f"{percent(row['share'])} of {a} and {percent(row['share_b'])} of {b}"
            print(f"#{rank}  {name}  adds {percent(row['part'])}. It holds {shares}.")
        return plot_layers(comparison, a, b)

    def tensor(self, a: str, b: str, name: str) -> Figure:
        x, y = self.fishers[a][name], self.fishers[b][name]
        traces = self.traces[a][name], self.traces[b][name]
        found = largest_differences(x, y, *traces)
        if found:
            print(f"The weights whose shares of this tensor differ most, in {a} and in {b}:")
        else:
            print("Every weight has the same share of this tensor in both Fishers.")
        for entry in found:
            print(f"{name}{list(entry.index) or ''}  {percent(entry.share_a)} and {percent(entry.share_b)}")

        zero_in = [label for label, trace in zip((a, b), traces, strict=True) if trace == 0]
        if zero_in:
            summary = f"It is all zero in {' and in '.join(zero_in)}."
        else:
            share = percent(traces[0] / self.traces[a].sum())
            summary = f"It holds {share} of {a}. The ratio of its traces is {three_digits(traces[0] / traces[1])}."
        maps = map(heat_map, (x, y))
        shares = [replace(m, tiles=m.tiles / (trace or 1.0)) for m, trace in zip(maps, traces, strict=True)]
        title = f"{name}, of shape {tuple(x.shape)}\n{summary}"
        named = [(entry.share_a * traces[0], entry.share_b * traces[1]) for entry in found]
        return plot_tensor(title, sample_pairs([(x, y)]), named, shares, a, b, self.trace_ratio(a, b))


def layer_menu(fisher: Fisher) -> Any:
    menu = dropdown("in", [WHOLE_MODEL, *(name for name, tensor in fisher.items() if tensor.numel())])
    menu.layout.max_width = "100%"
    return menu


def try_each(explorer: Explorer, **settings: Any) -> None:
    """Make these moves and undo them. Trying every entry of a menu would take minutes on a large model."""
    start = {name: explorer.controls[name].value for name in settings}
    for name, value in [*settings.items(), *reversed(start.items())]:
        explorer.controls[name].value = value
        explorer.check()


class FisherExplorer(Explorer):
    """A widget that shows where two Fishers of one model differ: in which layers, and in which of their weights.

    fishers: two or more Fishers with their labels, as in {"EXACT": fisher, "theirs": other}. Each is a dict from the
        same parameter names to tensors, on any device. They are not copied, so make a new widget if they change.
    """

    def __init__(self, fishers: Mapping[str, Fisher]) -> None:
        if not isinstance(fishers, Mapping) or len(fishers) < 2:
            raise ValueError('Pass two or more Fishers with their labels, as in {"EXACT": fisher, "theirs": other}.')
        views = Views({str(label): fisher for label, fisher in fishers.items()})
        first, *others = labels = list(views.fishers)
        controls = {
            "a": dropdown("Compare", labels),
            "b": dropdown("with", labels, others[0]),
            "layer": layer_menu(views.fishers[first]),
        }
        super().__init__(views.draw, controls)
        traces = views.traces[first]
        largest = list(traces[traces > 0].nlargest(TENSORS_ON_A_PAGE).index)
        self.for_page = {"b": others, "layer": [WHOLE_MODEL, *largest]}
        if unattended():
            try_each(self, b=others[-1], layer=largest[0])


# Lesson 4's explorer

PIXELS = "weights and pixels"
LAYERS = "layers"
UNIT = "one unit"


def reads_images(snapshots: Snapshots) -> bool:
    """Whether the first layer's weights can be drawn as pixels. A flat input counts if it is a square of 8 or more."""
    weights = first_layer(snapshots.fishers[0][next(iter(snapshots.fishers[0]))])
    inputs = snapshots.task.data.train[0]
    if weights.ndim == 4:
        return inputs.ndim == 4
    pixels = math.prod(inputs.shape[1:])
    is_square = math.isqrt(pixels) ** 2 == pixels
    return weights.shape[1:] == (pixels,) and is_square and pixels >= 64


def parameter_explorer(snapshots: Snapshots, lam: float = 1e3) -> Explorer:
    """A `FisherExplorer` at each step of training. For images, it also shows the pixels, and how the weights drift.

    snapshots: what `take_snapshots` returns.
    lam: the λ at which the next task is trained, to show how far the weights drift.
    """
    lam = check_lambda(lam)
    steps = list(snapshots.fishers)
    labels = list(snapshots.fishers[0])
    trained = snapshots.fishers[steps[-1]][labels[0]]
    has_pixels = reads_images(snapshots)
    units = first_layer(trained).flatten(1).sum(1).argsort(descending=True).tolist() if has_pixels else [0]
    controls = {
        "view": dropdown("View", [PIXELS, LAYERS, UNIT] if has_pixels else [LAYERS]),
        "a": dropdown("Compare", labels),
        "b": dropdown("with", labels, "EMPIRICAL" if "EMPIRICAL" in labels else labels[-1]),
        "layer": layer_menu(trained),
        "step": slider("Training step", steps, value=steps[-1]),
        "unit": slider("Unit, by importance", units),
        "shape_only": checkbox("Each Fisher sums to 1"),
    }
    controls["step"].layout.width = "300px"
    controls["unit"].layout.width = "600px"  # it has a stop for every unit
    controls["unit"].layout.max_width = "100%"

    @cache
    def fishers_at(step: int, shape_only: bool) -> dict[str, Any]:
        return {label: normalized(f) if shape_only else f for label, f in snapshots.fishers[step].items()}

    @cache
    def drift_of(label: str, step: int, shape_only: bool) -> Drift:
        return drift_on_next_task(snapshots, step, fishers_at(step, shape_only).get(label), lam)

    def draw(view: str, a: str, b: str, layer: str, step: int, unit: int, shape_only: bool) -> Figure:
        fishers = fishers_at(step, shape_only)
        views = Views({a: fishers[a], b: fishers[b]})
        if view == LAYERS:
            return views.draw(a, b, layer)
        if view == PIXELS:
            return plot_pixels(fishers, a, b, views.trace_ratio(a, b))
        drifts = {"no EWC": drift_of("no EWC", step, False)} | {x: drift_of(x, step, shape_only) for x in (a, b)}
        scores = ", ".join(f"{drift.old_accuracy:.0%} with {label}" for label, drift in drifts.items())
        print(f"The drift is how far a weight moves in {drifts[a].steps} steps of task 2, at λ = {power(lam)}.")
        print(f"Task 1 then scores {scores}.")
        theta = {name: p.detach().cpu() for name, p in snapshots.states[step][0].named_parameters() if name in trained}
        return plot_unit(theta, fishers, {label: drift.moved for label, drift in drifts.items()}, a, b, unit)

    def show_used_controls(*_: object) -> None:
        set_visible(controls["layer"], controls["view"].value == LAYERS)
        set_visible(controls["unit"], controls["view"].value == UNIT)

    set_visible(controls["view"], has_pixels)
    show_used_controls()
    controls["view"].observe(show_used_controls, "value")
    explorer = Explorer(draw, controls)
    if unattended():
        try_each(explorer, shape_only=True, step=steps[0])
        for view in controls["view"].options:
            try_each(explorer, view=view, layer=controls["layer"].options[1])
    explorer.for_page = {
        "view": list(controls["view"].options),
        "a": [labels[0], *labels[2:3]],
        "b": labels[3:] or labels,
        "step": [steps[0], steps[-1]],
        "shape_only": [False, True],
    }
    return explorer
