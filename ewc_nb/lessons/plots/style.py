"""One look for every figure: large type, and one colour and marker for each estimator."""

import base64
import inspect
import io
import math
import threading
import zlib
from collections.abc import Callable, Hashable, Iterable
from functools import wraps
from typing import Any, cast

import torch
from matplotlib.axis import Axis
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.colors import TABLEAU_COLORS
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import LogLocator
from PIL import Image
from torch.utils._pytree import tree_map_only

from ewc_nb.results.schema import NO_EWC
from ewc_nb.results.summary import without_size

DRAWING = threading.RLock()  # matplotlib's font cache is not thread-safe
GREY = "#999999"
DARK = "#333333"
OLD = "#332288"  # this and the next are for tasks, and differ from the estimators' colours
NEW = "#AA4499"
# Okabe and Ito's colours, which colour-blind readers can tell apart, and a violet that is darker than any of them.
LOOKS = {
    "EXACT": ("#0072B2", "o"),
    "EXACT (n": ("#56B4E9", "s"),
    "SAMPLE": ("#009E73", "^"),
    "EMPIRICAL": ("#E69F00", "D"),
    "BATCHED": ("#D55E00", "v"),
    "SIGNS": ("#5D3A9B", "p"),
    "UNIFORM": ("#000000", "P"),
    "SHUFFLED": ("#CC79A7", "X"),
}
OTHER_COLOURS = ("#332288", "#999933", "#AA4499", "#882255", "#44AA99", "#8C510A")
OTHER_MARKERS = "*<>hdP8"
Looks = dict[str, dict[str, Any]]  # by estimator: its color and marker
ABOUT_EVERY_PLOT = """alt: what the figure shows, in a sentence or two, for readers who cannot see it.

Returns a matplotlib figure."""
MOST_LAYERS = 64  # that a Backdrop keeps
VERBATIM = "\N{ZERO WIDTH SPACE}"
SUPERSCRIPT = str.maketrans("-0123456789", "⁻⁰¹²³⁴⁵⁶⁷⁸⁹")


class Picture(Figure):
    """Shows itself in a notebook, with or without pyplot."""

    def _repr_mimebundle_(self, **_: object) -> tuple[dict[str, Any], dict[str, Any]]:
        picture = base64.b64encode(png(self)).decode()
        alt = describe(self)
        return {"image/png": picture, "text/plain": alt}, {"image/png": {"alt": alt}}


def describe(fig: Figure) -> str:
    """The figure in words, for readers who cannot see it: the text written for it, or else its titles and axes."""
    if fig.get_label():
        return str(fig.get_label())
    parts = [text.get_text() for text in fig.texts]
    for ax in fig.axes:
        parts.append(ax.get_title() or ax.get_title("left"))
        parts.append(" against ".join(label for label in (ax.get_ylabel(), ax.get_xlabel()) if label))
    return ". ".join(["A figure", *dict.fromkeys(" ".join(part.split()) for part in parts if part)]) + "."


def plot_function(plot: Callable[..., Figure]) -> Callable[..., Figure]:
    """Let a plot take tensors from any device, with or without gradients, and the keyword `alt`."""

    @wraps(plot)
    def with_cpu_tensors(*args: Any, alt: str = "", **kwargs: Any) -> Figure:
        moved, by_keyword = tree_map_only(torch.Tensor, lambda t: t.detach().cpu(), (args, kwargs))
        with torch.device("cpu"):
            fig = plot(*moved, **by_keyword)
        if alt:
            fig.set_label(alt)
        return fig

    with_cpu_tensors.__doc__ = f"{inspect.getdoc(plot)}\n{ABOUT_EVERY_PLOT}"
    return with_cpu_tensors


def blank_figure(width: float, height: float, **options: Any) -> Figure:
    fig = Picture((width, height), **options)
    FigureCanvasAgg(fig)
    return fig


def figure(
    columns: int = 1, rows: int = 1, height: float = 3.6, width: float = 8.4, **options: Any
) -> tuple[Figure, Any]:
    """A figure and its axes. It has few inches at many dots each, so its type can be read from the back of a room."""
    fig = blank_figure(width, height, dpi=130, layout="constrained")
    axes = fig.subplots(rows, columns, **options)
    for ax in fig.axes:
        ax.spines[["top", "right"]].set_visible(False)
    return fig, axes


def png(fig: Figure, draw: bool = True) -> bytes:
    """The figure as a PNG file's bytes. Without `draw`, its canvas is taken as it is."""
    with DRAWING:
        canvas = fig.canvas if isinstance(fig.canvas, FigureCanvasAgg) else FigureCanvasAgg(fig)
        if draw:
            canvas.draw()
        image = Image.frombytes("RGBA", canvas.get_width_height(physical=True), bytes(canvas.buffer_rgba()))
    file = io.BytesIO()
    image.convert("RGB").save(file, "png", compress_level=3 if draw else 1)
    return file.getvalue()


class Backdrop:
    """A figure drawn once. Drawing a few more artists over it is many times quicker than drawing it again."""

    def __init__(self, fig: Figure) -> None:
        self.fig = fig
        self.canvas = cast(FigureCanvasAgg, fig.canvas)
        with DRAWING:
            self.canvas.draw()
            self.pixels = self.canvas.copy_from_bbox(fig.bbox)
        self.layers: dict[Hashable, Any] = {}
        for ax in fig.axes:
            ax.set_autoscale_on(False)

    def paint(self, draw: Callable[[], None]) -> None:
        """Onto the canvas goes whatever `draw` adds to the axes, which is then taken out of them again."""
        before = {artist for ax in self.fig.axes for artist in ax.get_children()}
        try:
            draw()
        finally:
            for artist in [a for ax in self.fig.axes for a in ax.get_children() if a not in before]:
                self.fig.draw_artist(artist)
                artist.remove()

    def frame(self, draw: Callable[[], None], key: Hashable = None, under: Callable[[], None] = lambda: None) -> bytes:
        """A PNG of the figure, then `under`, then `draw`. The pixels up to `under` are kept for its key."""
        with DRAWING:
            self.canvas.restore_region(self.layers.get(key, self.pixels))
            if key not in self.layers:
                self.paint(under)
                self.layers[key] = self.canvas.copy_from_bbox(self.fig.bbox)
                if len(self.layers) > MOST_LAYERS:
                    del self.layers[next(iter(self.layers))]  # the oldest
            self.paint(draw)
            return png(self.fig, draw=False)


def look(estimator: str) -> dict[str, Any]:
    """The color and the marker for an estimator's name, or for a label that starts with one."""
    known = [name for name in LOOKS if estimator.startswith(name)]
    if known:
        color, marker = LOOKS[max(known, key=len)]
    else:
        number = zlib.crc32(estimator.encode())  # so that a function keeps its look from figure to figure
        color = OTHER_COLOURS[number % len(OTHER_COLOURS)]
        marker = OTHER_MARKERS[number % len(OTHER_MARKERS)]
    return {"color": color, "marker": marker}


def distinct_looks(*panels: Iterable[str]) -> Looks:
    """A look for each name in these panels. Where two in one panel would have one colour, the later gets a spare."""
    groups = [list(dict.fromkeys(names)) for names in panels]
    looks: Looks = {}
    for name in dict.fromkeys(name for names in groups for name in names if name != NO_EWC):
        beside = {other for names in groups if name in names for other in names}
        taken = {looks[other]["color"] for other in beside if other in looks}
        looks[name] = look(name)
        if looks[name]["color"] in taken:
            spare = [color for color in (*OTHER_COLOURS, *TABLEAU_COLORS) if color not in taken]
            looks[name]["color"] = spare[0] if spare else GREY
    return looks


def as_label(name: str) -> str:
    """A user's name, marked for `legend_below`. matplotlib would hide one that starts with _, and typeset $."""
    return VERBATIM + name if name.startswith("_") or "$" in name else name


def legend_below(fig: Figure, columns: int = 4) -> None:
    """One entry for each label. Panels share an entry if their lines differ only in n or b, and have one colour."""
    found: dict[tuple[str, str], Any] = {}
    for ax in fig.axes:
        for handle, label in zip(*ax.get_legend_handles_labels(), strict=True):
            short = without_size(label)
            has_size = short != label and isinstance(handle, Line2D)
            key = short, str(handle.get_color()) if has_size else ""  # type: ignore[attr-defined]
            first, before = found.get(key, (handle, label))
            found[key] = (first, label if before == label else short)
    if found:
        handles, labels = zip(*found.values(), strict=True)
        legend = fig.legend(
            handles,
            labels,
            loc="outside lower center",
            ncols=min(columns, len(found)),
            frameon=False,
            columnspacing=1.2,
        )
        for text in legend.get_texts():
            if text.get_text().startswith(VERBATIM):
                text.set(text=text.get_text().removeprefix(VERBATIM), parse_math=False)


def power(value: float) -> str:
    """1000 as 10³. Plain text, because math text is slow to lay out and breaks across threads."""
    if not 0 < value < math.inf:
        return f"{value:g}"
    digits, exponent = f"{value:.1e}".split("e")
    factor = "" if digits == "1.0" else f"{digits.removesuffix('.0')}×"
    return f"{factor}10{str(int(exponent)).translate(SUPERSCRIPT)}"


def three_digits(value: float) -> str:
    """The value to three digits, written out where that is short."""
    return f"{float(f'{value:.3g}'):,g}" if 0.01 <= value < 1e6 else power(value)


def log_axis(axis: Axis, most: int = 7) -> None:
    """Make the axis logarithmic, with about `most` labels. Over less than a factor of 100, those are plain numbers."""

    def label(value: float, is_major: bool) -> str:
        low, high = sorted(axis.get_view_interval())
        if high < 100 * low:
            return f"{value:,g}" if 0.001 <= value < 1e6 else power(value)
        return power(value) if is_major else ""

    axis.axes.set(**{f"{axis.axis_name}scale": "log"})  # type: ignore[attr-defined]
    axis.set_major_locator(LogLocator(numticks=most + 1))
    axis.set_major_formatter(lambda value, _: label(value, is_major=True))
    axis.set_minor_locator(LogLocator(subs=(2, 5), numticks=5))
    axis.set_minor_formatter(lambda value, _: label(value, is_major=False))
