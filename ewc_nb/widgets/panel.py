"""What every widget shares: a picture, a still copy of it for static pages, and errors that cannot hide."""

import base64
import threading
from collections.abc import Callable, Sequence
from html import escape
from typing import Any

import ipywidgets as w
from IPython.core.getipython import get_ipython
from matplotlib.figure import Figure

from ewc_nb.plots.style import DRAWING, png

LABEL = {"style": {"description_width": "initial"}}  # never cut a label short


def unattended() -> bool:
    """Whether papermill or the like runs this cell. Such a client says that nobody is there to type."""
    kernel = getattr(get_ipython(), "kernel", None)
    if kernel is None:
        return False
    request = kernel.get_parent() if hasattr(kernel, "get_parent") else kernel._parent_header
    return not request.get("content", {}).get("allow_stdin", True)


def row(*children: w.Widget) -> w.Box:
    return w.Box(children, layout={"flex_flow": "row wrap", "align_items": "center", "grid_gap": "2px 14px"})


def checkbox(label: str, value: bool = False) -> w.Checkbox:
    return w.Checkbox(value, description=label, indent=False, layout={"width": "auto"})


def dropdown(label: str, options: Sequence[Any], value: Any = None) -> w.Dropdown:
    value = options[0] if value is None else value
    return w.Dropdown(options=options, value=value, description=label, layout={"width": "auto"}, **LABEL)


def slider(label: str, options: Sequence[Any], **more: Any) -> w.SelectionSlider:
    return w.SelectionSlider(options=options, description=label, layout={"width": "360px"}, **LABEL, **more)


class Panel:
    """Jupyter sends a callback's exception to a log that nobody reads. A panel shows it, and `check` raises it."""

    def __init__(self, name: str) -> None:
        self.image = w.Image(format="png", layout={"width": "100%", "max_width": "980px"})
        self.problem = w.HTML()
        self.box = w.VBox()
        self.box.add_class(f"ewc-{name}")
        self.controls: dict[str, Any] = {}
        self.errors: list[Exception] = []
        self.lock = threading.RLock()  # callbacks and workers may run on different threads

    def report(self, error: Exception) -> None:
        self.errors.append(error)
        style = "border-left: 4px solid #D55E00; padding-left: 8px"
        self.problem.value = f'<div class="ewc-error" role="alert" style="{style}"><b>Error:</b> '
        self.problem.value += f"{escape(str(error) or type(error).__name__)}</div>"

    def guarded(self, callback: Callable[[], object]) -> Callable[..., None]:
        def run(*_: object) -> None:
            with self.lock:
                try:
                    callback()
                except Exception as error:
                    self.report(error)

        return run

    def check(self) -> None:
        if self.errors:
            raise self.errors[0]

    def move_controls(self) -> None:
        """Move each control to its other settings (a slider to its ends) and back. Raises if a callback did."""
        for control in self.controls.values():
            key = "value" if isinstance(control, w.Checkbox) else "index"
            before = getattr(control, key)
            others = [not before] if key == "value" else range(len(control.options))
            for other in [others[0], others[-1]] if isinstance(control, w.SelectionSlider) else others:
                setattr(control, key, other)
            setattr(control, key, before)
        self.check()

    def _repr_mimebundle_(self, **_: object) -> dict[str, Any]:
        # GitHub and plain HTML show no widgets, and fall back on the picture.
        view = {"version_major": 2, "version_minor": 0, "model_id": self.box.model_id}
        return {
            "application/vnd.jupyter.widget-view+json": view,
            "image/png": base64.b64encode(self.image.value).decode(),
            "text/plain": "An interactive figure. Run the notebook to use its controls.",
        }


class Explorer(Panel):
    def __init__(self, draw: Callable[..., Figure], controls: dict[str, Any]) -> None:
        super().__init__("explorer")
        self.draw, self.controls = draw, controls
        self.frames: dict[tuple[Any, ...], bytes] = {}
        self.status = w.HTML()
        self.box.children = [row(*controls.values()), self.status, self.problem, self.image]
        self.show()
        for control in controls.values():
            control.observe(self.guarded(self.show), "value")

    def show(self) -> None:
        values = {name: control.value for name, control in self.controls.items()}
        key, self.problem.value = tuple(values.values()), ""
        self.status.value = '<span role="status">Drawing…</span>'
        try:
            if key not in self.frames:
                with DRAWING:
                    self.frames[key] = png(self.draw(**values))
            self.image.value = self.frames[key]
        finally:
            self.status.value = "&nbsp;"


def explore(draw: Callable[..., Figure], /, **controls: Any) -> Explorer:
    """Controls for the keyword arguments of `draw`. Where nobody is watching, each is tried out at once."""
    for control in controls.values():
        if isinstance(control, w.SelectionSlider):
            control.continuous_update = False  # a drag would queue up a new figure for every step
    explorer = Explorer(draw, controls)
    if unattended():
        explorer.move_controls()
    return explorer
