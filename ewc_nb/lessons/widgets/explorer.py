"""`explore`: controls for the arguments of a function that draws. The parameter explorer is one of these."""

import base64
import sys
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import ipywidgets as w
from IPython.utils.capture import capture_output
from matplotlib.figure import Figure

from ewc_nb.engine.estimators import normalized
from ewc_nb.engine.penalty.ewc import check_lambda
from ewc_nb.experiments.snapshots import Snapshots
from ewc_nb.lessons.plots.parameters import (
    ALL_LAYERS,
    Fishers,
    disagreements,
    entries,
    entries_by_layer,
    entry_name,
    plot_agreement,
    plot_disagreements,
    plot_ratios,
    plot_unit,
)
from ewc_nb.lessons.plots.style import DRAWING, describe, png, power
from ewc_nb.lessons.widgets.controls import checkbox, dropdown, hbox, html_area, notice, set_visible, slider
from ewc_nb.lessons.widgets.panel import Panel, unattended
from ewc_nb.lessons.widgets.rehearsal import move_in_pairs
from ewc_nb.sweeps.drift import drift_on_next_task

NAMED = "which parameters"
UNIT = "one unit"
RATIOS = "ratio by layer"
AGREEMENT = "all pairs"
VIEWS = NAMED, UNIT, RATIOS, AGREEMENT
USES = {  # a control that a view does not use is hidden
    NAMED: {"a", "b", "layer", "shape_only"},
    UNIT: {"a", "b", "unit", "shape_only"},
    RATIOS: {"a", "b", "shape_only"},
    AGREEMENT: {"layer"},
}


def open_figures() -> list[int]:
    pyplot = sys.modules.get("matplotlib.pyplot")
    return pyplot.get_fignums() if pyplot else []


def render(draw: Callable[..., Any], values: dict[str, Any]) -> tuple[bytes, str, str]:
    """The picture that `draw` returns, shows or leaves open in pyplot, its description, and as HTML what it prints.

    None of it reaches the notebook, where it would pile up under the widget.
    """
    with DRAWING, capture_output() as captured:
        before = open_figures()
        try:
            result = draw(**values)
            figure = getattr(result, "figure", result)  # an Axes knows its figure
            shown = [output.data["image/png"] for output in captured.outputs if "image/png" in output.data]
            if not hasattr(figure, "savefig") and not shown and open_figures():
                figure = sys.modules["matplotlib.pyplot"].gcf()
            if hasattr(figure, "savefig"):
                picture = png(figure)
                alt = describe(figure)
            elif shown:
                picture = base64.b64decode(shown[-1]) if isinstance(shown[-1], str) else shown[-1]
                alt = f"The figure for {', '.join(f'{name} = {value}' for name, value in values.items())}."
            else:
                raise TypeError("The drawing function made no figure. Return one, or draw with pyplot.")
        finally:
            for number in set(open_figures()) - set(before):
                sys.modules["matplotlib.pyplot"].close(number)
    return picture, alt, notice("note", captured.stdout.strip()) + notice("warning", captured.stderr.strip())


class Explorer(Panel):
    """The widget that `explore` returns. It keeps each picture, so that going back to a setting is quick."""

    def __init__(self, draw: Callable[..., Any], controls: dict[str, Any]) -> None:
        super().__init__("explorer")
        self.draw = draw
        self.controls = controls
        self.frames: dict[tuple[Any, ...], tuple[bytes, str, str]] = {}
        self.status = html_area("status")
        self.printed = html_area("printed")
        self.status.layout.width = "90px"  # kept free, so that nothing jumps
        self.arrange(hbox(*controls.values(), self.status), self.problem, self.image, self.printed)
        self.show()
        for control in controls.values():
            control.observe(self.guarded(self.show), "value")
            if isinstance(control, w.SelectionSlider):
                control.continuous_update = False  # a drag would queue up a new figure for every step

    def show(self) -> None:
        values = {name: control.value for name, control in self.controls.items()}
        key = tuple(None if c.layout.display == "none" else c.value for c in self.controls.values())  # hidden: unused
        try:
            if key not in self.frames:
                self.status.value = '<span role="status">Drawing…</span>'
                self.frames[key] = render(self.draw, values)
            picture, alt, self.printed.value = self.frames[key]
            self.set_picture(picture, alt)
        finally:
            self.status.value = ""

    def page_text(self) -> str:
        return self.printed.value


def explore(draw: Callable[..., Any], /, **controls: Any) -> Explorer:
    """A widget that draws a figure again whenever one of its controls moves.

    draw: a function that returns a figure, or draws with pyplot. What it prints goes under the figure.
    controls: for each of its keyword arguments, a control from `slider`, `dropdown` or `checkbox`.

    Where nobody is watching, as under papermill, the controls are tried out at once, alone and in pairs.
    """
    explorer = Explorer(draw, controls)
    if unattended():
        move_in_pairs(list(controls.values()), explorer.check)
    return explorer


# The parameter explorer


def largest_differences(fishers: Fishers, a: str, b: str, layer: str) -> str:
    """A sentence that names the three weights of this layer whose shares of the two Fishers differ most."""
    x = entries(fishers[a], layer)
    y = entries(fishers[b], layer)
    named = [
        f"{entry_name(fishers[a], layer, i)} ({x[i] / x.sum():.2%} against {y[i] / y.sum():.2%})"
        for i in disagreements(x, y, 3)
    ]
    if not named:
        return "Every weight has the same share of both Fishers."
    return f"The weights whose shares of the two Fishers differ most: {', '.join(named)}."


def parameter_explorer(snapshots: Snapshots, lam: float = 1e3) -> Explorer:
    """A widget that compares two estimators, weight by weight.

    snapshots: what `take_snapshots` returns.
    lam: the λ at which the next task is trained, to show how far the weights drift.
    """
    steps = list(snapshots.fishers)
    names = list(snapshots.fishers[0])
    exact = snapshots.fishers[steps[-1]][names[0]]
    units = next(iter(exact.values())).flatten(1).sum(1).argsort(descending=True).tolist()
    drift_of = cache(partial(drift_on_next_task, snapshots, lam=check_lambda(lam)))
    controls = {
        "view": dropdown("View", VIEWS),
        "a": dropdown("Compare", names),
        "b": dropdown("with", names, "EMPIRICAL"),
        "layer": dropdown("in", [ALL_LAYERS, *entries_by_layer(exact)]),
        "step": slider("Training step", steps, value=steps[-1]),
        "unit": slider("Unit, by importance", units),
        "shape_only": checkbox("Each Fisher sums to 1"),
    }
    controls["step"].layout.width = "300px"
    controls["unit"].layout.width = "600px"  # it has a stop for every unit
    controls["unit"].layout.max_width = "100%"

    def draw(view: str, a: str, b: str, layer: str, step: int, unit: int, shape_only: bool) -> Figure:
        fishers = {name: normalized(f) if shape_only else f for name, f in snapshots.fishers[step].items()}
        if view == AGREEMENT:
            return plot_agreement(fishers, layer)
        if view == RATIOS:
            return plot_ratios(fishers, a, b)
        if view == NAMED:
            print(largest_differences(fishers, a, b, layer))
            return plot_disagreements(fishers, a, b, layer)
        drift = drift_of(step=step, normalize=shape_only)
        scores = ", ".join(f"{drift.old_accuracy[name]:.0%} with {name}" for name in dict.fromkeys(["no EWC", a, b]))
        print(f"The drift is how far a weight moves in {drift.steps} steps of task 2, at λ = {power(lam)}.")
        print(f"Task 1 then scores {scores}.")
        theta = {name: p.detach().cpu() for name, p in snapshots.states[step][0].named_parameters()}
        return plot_unit(theta, fishers, drift.moved, a, b, unit)

    def show_used_controls(*_: object) -> None:
        for name in set(controls) - {"view", "step"}:
            set_visible(controls[name], name in USES[controls["view"].value])

    show_used_controls()
    controls["view"].observe(show_used_controls, "value")
    explorer = Explorer(draw, controls)
    if unattended():
        explorer.move_controls()  # one at a time, since pairs of seven controls would take minutes
    explorer.for_page = {
        "view": list(VIEWS),
        "a": [names[0], names[2]],
        "b": [names[1], *names[3:]],
        "step": [steps[0], steps[-1]],
        "shape_only": [False, True],
    }
    return explorer
