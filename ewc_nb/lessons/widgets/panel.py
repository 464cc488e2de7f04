"""What every widget shares: a picture with controls, and errors that cannot hide."""

import base64
import os
import threading
from collections.abc import Callable
from html import escape
from pathlib import Path
from typing import Any

import ipywidgets as w
from IPython.core.getipython import get_ipython

from ewc_nb.lessons.widgets.controls import html_area, notice
from ewc_nb.lessons.widgets.frames import as_page, values_for_a_page
from ewc_nb.lessons.widgets.rehearsal import positions

PAGE = Path(__file__).with_name("page.html").read_text("utf-8")
FOLDER_VARIABLE = "EWC_NB_FRAMES"  # set for the kernel that runs a lesson for its page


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
