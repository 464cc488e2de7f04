"""`explore`: controls for the arguments of a function that draws."""

import base64
import sys
from collections.abc import Callable, Hashable
from typing import Any

import ipywidgets as w
from IPython.utils.capture import capture_output

from ewc_nb.lessons.plots.style import DRAWING, describe, png
from ewc_nb.lessons.widgets.controls import dropdown, hbox, html_area, notice
from ewc_nb.lessons.widgets.panel import Panel, unattended
from ewc_nb.lessons.widgets.rehearsal import move_in_pairs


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


def setting_of(control: Any) -> Any:
    """What a control adds to the key of a kept picture. A menu's value need not be hashable, but its label is."""
    if control.layout.display == "none":  # hidden, so not in use
        return None
    return control.value if isinstance(control.value, Hashable) else (control.index, control.label)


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
        key = tuple(map(setting_of, self.controls.values()))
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


def as_control(name: str, control: Any) -> Any:
    """The control itself, or a menu for a plain list of options."""
    if isinstance(control, w.ValueWidget):
        return control
    if not isinstance(control, list | tuple | range) or not control:
        raise TypeError(f"{name} must be a list of options, or a slider, dropdown or checkbox, not {control!r}.")
    return dropdown(name, [(str(option), option) for option in control])


def explore(draw: Callable[..., Any], /, **controls: Any) -> Explorer:
    """A widget that draws a figure again whenever one of its controls moves.

    draw: a function that returns a figure, or draws with pyplot. What it prints goes under the figure.
    controls: for each of its keyword arguments, a control from `slider`, `dropdown` or `checkbox`.
        A plain list of options becomes a menu.

    Where nobody is watching, as under papermill, the controls are tried out at once, alone and in pairs.
    """
    controls = {name: as_control(name, control) for name, control in controls.items()}
    explorer = Explorer(draw, controls)
    if unattended():
        move_in_pairs(list(controls.values()), explorer.check)
    return explorer
