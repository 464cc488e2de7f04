"""Try out a notebook's widgets when nobody is there to touch them, so that a broken callback cannot hide."""

import html
import itertools
import re
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import ipywidgets as w

from ewc_nb.lessons.widgets.controls import descendants

SHOWN_ERROR = re.compile(r'<div class="ewc-error"[^>]*>(.*?)</div>', re.DOTALL)  # as `controls.notice` writes it


def positions(control: Any) -> tuple[str, list[Any]]:
    """The name of the trait that a user changes, and the values to try for it, with the present one first.

    A menu is tried at every entry, a box on and off, and a slider at its ends and its middle.
    """
    others: list[Any]
    if isinstance(control, w.SelectionRangeSlider | w.SelectMultiple):
        trait = "index"
        others = [(0, len(control.options) - 1)] if control.options else []
    elif isinstance(control, w.SelectionSlider):
        last = len(control.options) - 1
        trait = "index"
        others = [0, last // 2, last]
    elif hasattr(control, "options") and hasattr(control, "index"):
        trait = "index"
        others = list(range(len(control.options)))
    elif isinstance(control, w.Checkbox | w.ToggleButton):
        trait = "value"
        others = [False, True]
    elif isinstance(control, w.IntRangeSlider | w.FloatRangeSlider):
        trait = "value"
        others = [(control.min, control.min), (control.min, control.max)]
    elif isinstance(control, w.FloatLogSlider):
        exponents = control.min, (control.min + control.max) / 2, control.max
        trait = "value"
        others = [control.base**exponent for exponent in exponents]
    elif isinstance(control, w.IntSlider | w.FloatSlider | w.BoundedIntText | w.BoundedFloatText):
        steps_to_middle = (control.max - control.min) / 2 // (control.step or 1)
        middle = control.min + int(steps_to_middle) * (control.step or 1)
        trait = "value"
        others = [control.min, middle, control.max]
    else:
        return "value", []
    return trait, list(dict.fromkeys([getattr(control, trait), *others]))


def every_pair(counts: Sequence[int]) -> Iterator[dict[int, int]]:
    """Settings, each from a control's number to a position's, in which any two controls take any two positions.

    counts: how many positions each control has. This needs far fewer settings than every combination does.
    """
    choices = [(control, position) for control, count in enumerate(counts) for position in range(count)]
    pairs = itertools.combinations_with_replacement(choices, 2)
    wanted = [dict([a, b]) for a, b in pairs if a == b or a[0] != b[0]]
    while wanted:
        setting: dict[int, int] = {}
        for pair in sorted(wanted, key=len, reverse=True):
            if all(setting.get(control, position) == position for control, position in pair.items()):
                setting |= pair
        wanted = [pair for pair in wanted if not pair.items() <= setting.items()]
        yield setting


def move_in_pairs(controls: Sequence[Any], after_each_move: Callable[[], object]) -> None:
    """Move the controls through `every_pair` of their positions, and then back to where they were."""
    tried = [positions(control) for control in controls]
    start = {number: 0 for number, (_, values) in enumerate(tried) if values}
    for setting in [*every_pair([len(values) for _, values in tried]), start]:
        for number, position in sorted(setting.items()):
            control = controls[number]
            trait, values = tried[number]
            value = values[position]
            # One control may have shortened another's menu.
            if trait == "index" and isinstance(value, int) and value >= len(control.options):
                continue
            if not getattr(control, "disabled", False):
                setattr(control, trait, value)
                after_each_move()


class WidgetTester:
    """After each cell of a kernel, uses the widgets that the cell made, and shows any error as the cell's own.

    Jupyter hides an error in `interact`, in an `Output` or in a thread, where papermill never looks.
    """

    def __init__(self, shell: Any) -> None:
        self.widgets: list[w.Widget] = []
        self.seen = 0  # how many of them earlier cells made
        self.errors: list[BaseException] = []
        self.show_traceback = shell.showtraceback
        shell.showtraceback = self.note_traceback
        # IPython only prints an error such as a misspelt magic, so no output would mark it as one.
        shell.show_usage_error = lambda error: self.show_traceback((RuntimeError, RuntimeError(error), None))
        threading.excepthook = lambda failure: self.note(failure.exc_value)
        w.Widget.on_widget_constructed(self.widgets.append)
        shell.events.register("post_run_cell", self.after_cell)

    def note(self, error: BaseException | None) -> None:
        if error is not None and not isinstance(error, SystemExit):
            self.errors.append(error)

    def note_traceback(self, exc_tuple: Any = None, *args: Any, **options: Any) -> None:
        self.note(exc_tuple[1] if exc_tuple else sys.exception())
        self.show_traceback(exc_tuple, *args, **options)

    def raise_first_error(self) -> None:
        for error in self.errors:
            raise error
        for widget in self.widgets:
            shown = SHOWN_ERROR.search(widget.value) if isinstance(widget, w.HTML) else None
            if shown:
                raise RuntimeError(f"A widget shows this: {html.unescape(shown[1])}")

    def use_new_widgets(self) -> None:
        new = self.widgets[self.seen :]
        self.seen = len(self.widgets)
        # The course's widgets try their own controls, and their buttons start downloads and long sweeps.
        panels = [widget for widget in self.widgets if "ewc-panel" in getattr(widget, "_dom_classes", ())]
        ours = {part for panel in panels for part in descendants(panel)}
        theirs = [widget for widget in new if widget not in ours and widget.comm is not None]
        self.raise_first_error()
        move_in_pairs(theirs, self.raise_first_error)
        for widget in theirs:
            if isinstance(widget, w.Button) and not widget.disabled:
                widget.click()
                self.raise_first_error()

    def after_cell(self, result: Any) -> None:
        try:
            if result is not None and result.success:
                self.use_new_widgets()
        except Exception as error:
            self.show_traceback((type(error), error, error.__traceback__))
        self.errors.clear()
