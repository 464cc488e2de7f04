"""The parts that widgets are made of: sliders, menus, boxes and notices."""

import math
from collections.abc import Callable, Iterator, Sequence
from html import escape
from typing import Any

import ipywidgets as w

from ewc_nb.lessons.plots.style import power

LABEL = {"style": {"description_width": "initial"}}  # never cut a label short


def hbox(*children: w.Widget) -> w.Box:
    """The widgets side by side, on as many lines as they need."""
    return w.Box(children, layout={"flex_flow": "row wrap", "align_items": "center", "grid_gap": "0 10px"})


def checkbox(label: str, value: bool = False) -> w.Checkbox:
    """A box to tick, for `explore`.

    label: the text beside it.
    value: whether it starts ticked.
    """
    return w.Checkbox(value, description=label, indent=False, layout={"width": "auto"})


def dropdown(label: str, options: Sequence[Any], value: Any = None) -> w.Dropdown:
    """A menu, for `explore`.

    label: the text before it.
    options: the values to choose from, or pairs (text, value).
    value: the one that it starts at. None is the first.
    """
    chosen = {} if value is None else {"value": value}
    return w.Dropdown(options=options, description=label, layout={"width": "auto"}, **chosen, **LABEL)


def slider(label: str, options: Sequence[Any], **more: Any) -> w.SelectionSlider:
    """A slider with fixed steps, for `explore`.

    label: the text before it.
    options: the value at each step, or pairs (text, value).
    more: further arguments of ipywidgets' SelectionSlider, such as the `value` that it starts at.
    """
    control = w.SelectionSlider(options=options, description=label, layout={"width": "400px"}, **LABEL, **more)
    control.add_class("ewc-steps")
    return control


def html_area(name: str) -> w.HTML:
    """An empty place for HTML, with the CSS class ewc-NAME."""
    widget = w.HTML(layout={"height": "auto", "margin": "0 2px"})
    widget.add_class(f"ewc-{name}")
    return widget


def notice(kind: str, message: str) -> str:
    """The message as HTML, in the look of an "error", a "warning" or a "note". The message stays text."""
    role = "alert" if kind == "error" else "status"
    return f'<div class="ewc-{kind}" role="{role}">{escape(message)}</div>' if message else ""


def set_visible(widget: w.Widget, visible: bool) -> None:
    widget.layout.display = None if visible else "none"


def descendants(widget: w.Widget) -> Iterator[w.Widget]:
    """The widget and everything in it, each with its layout."""
    yield from (widget, widget.layout)
    for child in getattr(widget, "children", ()):
        yield from descendants(child)


# A slider for λ, with a box in which λ can be typed


def as_typed(lam: float) -> str:
    """λ as one would type it, to three digits: 0.1, 178 or 1.78e3."""
    if 0.01 <= lam < 1000:
        return f"{lam:.3g}"
    digits, exponent = f"{lam:.2e}".split("e")
    return f"{float(digits):g}e{int(exponent)}"


def read_lambda(typed: str) -> float:
    """The λ in a box's text. Raises a ValueError that gives the reason if the slider can have no such step."""
    try:
        lam = float(typed)
    except ValueError:
        raise ValueError("Write a number such as 1e7 or 0.5, without commas.") from None
    if not 0 < lam < math.inf:
        raise ValueError("λ must be finite and above 0. For λ = 0, see the run without EWC.")
    return lam


class LambdaInput:
    """`slider` holds λ, `box` shows it and takes a typed one, and `refusal` says why a typed one was not taken.

    steps_with: gives the slider's steps for a λ, which must be among them. It may refuse with a ValueError.
    on_change: is called once for each new λ.
    """

    def __init__(
        self, label: str, lam: float, steps_with: Callable[[float], Sequence[float]], on_change: Callable[[], None]
    ) -> None:
        self.steps_with = steps_with
        self.on_change = on_change
        self.updating = False  # while it is true, the slider's and the box's changes are our own
        self.typed: dict[float, str] = {}  # a typed λ keeps all its digits
        self.slider = slider(label, [(power(step), step) for step in steps_with(lam)], value=lam, readout=False)
        self.box = w.Text(as_typed(lam), description="=", continuous_update=False, layout={"width": "120px"})
        self.box.style.description_width = "initial"
        self.box.add_class("ewc-typed")
        self.refusal = html_area("refusal")
        self.slider.observe(self.take_moved, "value")
        self.box.observe(self.take_typed, "value")

    def show(self, lam: float, steps: Sequence[float] | None = None) -> None:
        """Put the slider and the box at this λ, without calling `on_change`."""
        options = tuple((power(step), step) for step in steps or self.steps_with(lam))
        self.updating = True
        try:
            if options != tuple(self.slider.options):
                self.slider.options = options
            self.slider.value = lam
            self.box.value = self.typed.get(lam) or as_typed(lam)
        finally:
            self.updating = False
        self.refusal.value = ""

    def take_moved(self, *_: object) -> None:
        if not self.updating:
            self.show(self.slider.value, steps=[step for _, step in self.slider.options])
            self.on_change()

    def take_typed(self, *_: object) -> None:
        if self.updating:
            return
        typed = self.box.value.strip()
        try:
            lam = read_lambda(typed)
            self.typed[lam] = typed
            self.show(lam)
        except ValueError as reason:
            self.show(self.slider.value)
            self.refusal.value = notice("warning", f"“{typed[:40]}” was not taken as λ. {reason}")
        else:
            self.on_change()
