"""What every widget shares: a picture, errors that cannot hide, and a copy of itself for pages without a kernel."""

import base64
import hashlib
import io
import json
import math
import os
import threading
from collections.abc import Callable
from html import escape
from pathlib import Path
from typing import Any

import ipywidgets as w
from IPython.core.getipython import get_ipython
from PIL import Image

from ewc_nb.lessons.widgets.controls import html_area, notice
from ewc_nb.lessons.widgets.rehearsal import positions

PAGE = Path(__file__).with_name("page.html").read_text("utf-8")
FOLDER_VARIABLE = "EWC_NB_FRAMES"  # set for the kernel that runs a lesson for its page
MOST_FRAMES = 40  # of a widget that does not choose its own


def kernel_request() -> dict[str, Any]:
    """The message that the kernel is answering. Empty without a kernel."""
    kernel = getattr(get_ipython(), "kernel", None)
    if kernel is None:
        return {}
    return kernel.get_parent() if hasattr(kernel, "get_parent") else kernel._parent_header


def unattended() -> bool:
    """Whether papermill or the like runs this cell. Such a client says that nobody is there to type."""
    if FOLDER_VARIABLE in os.environ:  # for a page, its frames move the controls
        return False
    return not kernel_request().get("content", {}).get("allow_stdin", True)


class Panel:
    """A picture with controls, and the base of every widget.

    Jupyter sends a callback's exception to a log that nobody reads. A panel shows it, and `check` raises it.
    """

    def __init__(self, name: str) -> None:
        self.image = w.Image(format="png", layout={"width": "100%", "max_width": "980px"})
        self.alt = ""
        self.described = html_area("described")  # for a screen reader: an Image widget has no alt
        self.problem = html_area("problem")
        self.box = w.VBox()
        self.box.add_class("ewc-panel").add_class(f"ewc-{name}")
        self.controls: dict[str, Any] = {}
        self.for_page: dict[str, list[Any]] = {}  # by control, the values that a page offers in place of the usual
        self.errors: dict[str, BaseException] = {}  # the latest from each source, until that source works again
        self.lock = threading.RLock()  # callbacks and workers may run on different threads

    def arrange(self, *children: w.Widget) -> None:
        self.box.children = [*children, self.described, w.HTML(PAGE, layout={"display": "none"})]

    def set_picture(self, picture: bytes, alt: str) -> None:
        self.image.value = picture
        self.described.value = escape(alt)
        self.alt = alt

    def report(self, source: str, error: BaseException | None) -> None:
        self.errors = {key: e for key, e in (self.errors | {source: error}).items() if e is not None}
        self.problem.value = "".join(map(self.as_notice, self.errors.values()))

    def as_notice(self, error: BaseException) -> str:
        return notice("error", f"Error: {str(error) or repr(error)}")

    def guarded(self, callback: Callable[[], object], source: str = "controls") -> Callable[..., None]:
        def run(*_: object) -> None:
            with self.lock:
                self.report(source, None)
                try:
                    callback()
                except Exception as error:
                    self.report(source, error)

        return run

    def check(self) -> None:
        for error in self.errors.values():
            raise error

    def wait(self) -> Any:
        """Block until the picture is up to date, then raise whatever went wrong."""
        self.check()

    def move_controls(self, *leave: str) -> None:
        """Move each control but those named through its `positions`, and back. Raises if a callback did."""
        for name, control in self.controls.items():
            trait, values = positions(control)
            if values and name not in leave:
                for value in [*values[1:], values[0]]:
                    setattr(control, trait, value)
                    self.wait()

    def page_values(self) -> dict[str, list[Any]]:
        """The controls that a page offers, each with its values. One that changes another's options comes first."""
        return self.for_page or values_for_a_page(self.controls)

    def is_empty(self) -> bool:
        """Whether the present settings give a picture with nothing in it. A page does not offer those."""
        return False

    def page_text(self) -> str:
        """The HTML that goes with the present picture."""
        return ""

    def page(self, folder: Path) -> str:
        return as_page(self, folder)

    def still(self) -> tuple[dict[str, Any], dict[str, Any]]:
        """What GitHub shows, or a notebook that has not been run: the data and its metadata."""
        text = f"An interactive figure. Run the notebook to use its controls. {self.alt}"
        picture = base64.b64encode(self.image.value).decode()
        return {"image/png": picture, "text/plain": text}, {"image/png": {"alt": self.alt}}

    def _repr_mimebundle_(self, **_: object) -> tuple[dict[str, Any], dict[str, Any]]:
        folder = os.environ.get(FOLDER_VARIABLE)
        if folder:
            return {"text/html": self.page(Path(folder))}, {}
        data, metadata = self.still()
        view = {"version_major": 2, "version_minor": 0, "model_id": self.box.model_id}
        return {"application/vnd.jupyter.widget-view+json": view, **data}, metadata


# For a page without a kernel, a widget moves its own controls, and keeps each picture that it draws


def labelled_values(control: Any) -> list[tuple[str, Any]]:
    """A control's values, each with its label. One that has no list of them, such as a text box, keeps its value."""
    if isinstance(control, w.Checkbox):
        return [("off", False), ("on", True)]
    options = getattr(control, "options", [control.value])
    pairs = options.items() if isinstance(options, dict) else options
    return [(str(o[0]), o[1]) if isinstance(o, tuple) else (str(o), o) for o in pairs]


def values_for_a_page(controls: dict[str, Any]) -> dict[str, list[Any]]:
    """For each control, evenly spread values that include its present one. Sliders give way before menus do."""
    values = {name: [value for _, value in labelled_values(control)] for name, control in controls.items()}
    counts = {name: len(found) for name, found in values.items()}
    cost = {name: 2 if isinstance(control, w.SelectionSlider) else 1 for name, control in controls.items()}
    while math.prod(counts.values()) > MOST_FRAMES:
        largest = max(counts, key=lambda name: counts[name] * cost[name])
        counts[largest] -= 1
    for name, found in values.items():
        places = [round(i * (len(found) - 1) / max(1, counts[name] - 1)) for i in range(counts[name])]
        now = found.index(controls[name].value)
        places[min(range(len(places)), key=lambda i: abs(places[i] - now))] = now
        values[name] = [found[place] for place in places]
    return values


def save_frame(picture: bytes, folder: Path) -> str:
    """Save a picture, and return its address. It is named by its content, so that equal frames are one file."""
    name = f"{hashlib.sha256(picture).hexdigest()[:16]}.webp"
    if not (folder / name).exists():
        Image.open(io.BytesIO(picture)).convert("RGB").save(folder / name, quality=82, method=2)
    return f"frames/{name}"


def as_page(panel: Panel, folder: Path) -> str:
    """HTML for teaching/web/widget.js. Its tree has a level for each control, and a frame at each leaf.

    The pictures go into `folder`. A setting whose chart is empty is left out, and so is a control without a choice.
    """
    offer = panel.page_values()
    controls = {name: panel.controls[name] for name in offer}
    start = {name: control.value for name, control in controls.items()}
    thinned_out = set(panel.controls) - set(offer)  # the controls that the notebook has more settings of

    def frame() -> dict[str, Any]:
        panel.wait()
        return {"src": save_frame(bytes(panel.image.value), folder), "alt": panel.alt, "text": panel.page_text()}

    def tree(names: list[str]) -> dict[str, Any] | None:
        if not names:
            return None if panel.is_empty() else frame()
        name, *rest = names
        control = controls[name]
        if control.disabled or control.layout.display == "none":
            return tree(rest)
        branches = []
        for label, value in labelled_values(control):
            if value not in offer[name]:
                thinned_out.add(name)
                continue
            control.value = value
            panel.wait()
            branch = tree(rest)
            if branch is not None:
                branches.append(branch | {"label": label, "number": value if isinstance(value, int | float) else 0})
        if len(branches) < 2:
            return branches[0] if branches else None
        return {"control": list(controls).index(name), "name": control.description, "options": branches}

    first = frame()
    described = [
        {
            "kind": "range" if isinstance(control, w.SelectionSlider) else type(control).__name__.lower(),
            "start": next(label for label, value in labelled_values(control) if value == start[name]),
        }
        for name, control in controls.items()
    ]
    data = json.dumps({"controls": described, "tree": tree(list(controls)) or first}, ensure_ascii=False)
    for name, control in controls.items():  # a later cell may read them
        control.value = start[name]
    more = "<small>This page holds a part of the settings. The notebook has them all.</small>"
    return (
        f'<div class="widget" data-frames="{escape(data)}"><div class="controls"></div>'
        f'<img src="{first["src"]}" alt="{escape(first["alt"])}"><div class="said" role="status">{first["text"]}</div>'
        f"{more if thinned_out else ''}</div>"
    )
