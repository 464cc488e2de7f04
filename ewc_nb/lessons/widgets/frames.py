"""A widget for a page without a kernel: it moves its own controls, and keeps each picture that it draws."""

import hashlib
import io
import json
import math
from html import escape
from pathlib import Path
from typing import Any

import ipywidgets as w
from PIL import Image

MOST_FRAMES = 40  # of a widget that does not choose its own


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


def as_page(panel: Any, folder: Path) -> str:
    """A Panel as HTML for publish/web/widget.js. Its tree has a level for each control, and a frame at each leaf.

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
    frames = tree(list(controls))
    if frames is None:
        raise ValueError("The widget has nothing to show at any of the settings that a page would offer.")
    data = json.dumps({"controls": described, "tree": frames}, ensure_ascii=False)
    for name, control in controls.items():  # a later cell may read them
        control.value = start[name]
    more = "<small>This page holds a part of the settings. The notebook has them all.</small>"
    return (
        f'<div class="widget" data-frames="{escape(data)}"><div class="controls"></div>'
        f'<img src="{first["src"]}" alt="{escape(first["alt"])}"><div class="said" role="status">{first["text"]}</div>'
        f"{more if thinned_out else ''}</div>"
    )
