"""A question for a show of hands, whose answer and figure stay hidden until the lecturer reveals them."""

import base64
from collections.abc import Sequence
from html import escape
from pathlib import Path
from string import ascii_uppercase
from typing import Any

import ipywidgets as w
from matplotlib.figure import Figure

from ewc_nb.lessons.plots.style import describe, png
from ewc_nb.lessons.widgets.controls import hbox, set_visible
from ewc_nb.lessons.widgets.panel import Panel, unattended

LECTURE = Path(__file__).with_name("lecture.html").read_text("utf-8")


class Question(Panel):
    """A question for a show of hands. Its answer stays hidden until Reveal is pressed.

    question: the text to ask. Here and in the other texts, a formula stands between dollar signs.
    choices: the possible answers, which are lettered from A.
    answer: the right choice's letter.
    why: a sentence or two that explain it.
    show: the figure or the widget that goes with the answer, if there is one.
    """

    def __init__(
        self, question: str, choices: Sequence[str], answer: str, why: str, show: Figure | Panel | None = None
    ) -> None:
        super().__init__("question")
        letters = list(ascii_uppercase[: len(choices)])
        if answer not in letters:
            raise ValueError(f"answer must be one of the letters {', '.join(letters)}, not {answer!r}.")
        self.shown = show if isinstance(show, Panel) else Panel("figure")
        self.has_figure = show is not None
        if show is not None and not isinstance(show, Panel):
            self.shown.set_picture(png(show), describe(show))
            self.shown.arrange(self.shown.image)
        self.asked = w.HTMLMath(layout={"height": "auto"}).add_class("ewc-asked")
        self.told = w.HTMLMath(layout={"height": "auto"}).add_class("ewc-told")
        items = "".join(f"<li>{escape(choice)}</li>" for choice in choices)
        self.asked.value = f'<p><b>{escape(question)}</b></p><ol type="A">{items}</ol>'
        self.told.value = f"<b>{answer}. {escape(choices[letters.index(answer)])}</b> {escape(why)}"
        self.told.layout.flex = "1 1 400px"
        self.reveal = w.Button(button_style="primary", layout={"width": "auto", "min_width": "90px"})
        self.reveal.on_click(lambda _: self.set_revealed(not self.revealed))
        self.reveal.add_class("ewc-reveal")
        as_lecture = w.HTML(LECTURE, layout={"display": "none"})
        self.arrange(self.asked, hbox(self.reveal, self.told), self.shown.box, as_lecture)
        for revealed in (True, False) if unattended() else (False,):
            self.set_revealed(revealed)

    def set_revealed(self, revealed: bool) -> None:
        """The answer takes the question's place, so that it and its figure fit one screen."""
        self.revealed = revealed
        self.reveal.description = "Hide" if revealed else "Reveal"
        for part, visible in ((self.asked, not revealed), (self.told, revealed), (self.shown.box, revealed)):
            set_visible(part, visible)

    def wait(self) -> Any:
        return self.shown.wait()

    def folded(self, figure: str) -> str:
        answer = f"<details><summary>Reveal</summary><p>{self.told.value}</p>{figure}</details>"
        return f'<div class="question">{self.asked.value}{answer}</div>'

    def page(self, folder: Path) -> str:
        return self.folded(self.shown.page(folder) if self.has_figure else "")

    def still(self) -> tuple[dict[str, Any], dict[str, Any]]:
        picture = base64.b64encode(self.shown.image.value).decode()
        image = f'<img src="data:image/png;base64,{picture}" alt="{escape(self.shown.alt)}">' if picture else ""
        return {"text/html": self.folded(image), "text/plain": "A question, with its answer folded away."}, {}
