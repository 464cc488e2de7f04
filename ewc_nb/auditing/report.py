"""What `audit` found, in words."""

import textwrap
from dataclasses import dataclass
from html import escape

from ewc_nb.auditing.readings import EXAMPLES

UNKNOWN = "unknown"
PILE_UP = "Gradients pile up in .grad from one backward() to the next. Call model.zero_grad() before each."
LABELS = {
    "all": "every class, weighted by its predicted probability",
    "sampled": "drawn from the model's prediction",
    "true": "the true label",
    "argmax": "the most probable class (argmax)",
    "true-weighted": "the true label, weighted by its predicted probability",
}
SQUARES = {
    "example": "each example's gradient",
    "batch": "each batch's gradient",
    "dataset": "the whole data set's gradient, once",
}
MISTAKES = {
    "all": "you summed over all the classes",
    "sampled": "you sampled a label",
    "true": "you used the true label",
    "argmax": "you used the most probable class, and an argmax is not a sample",
    "true-weighted": "you used the true label alone, weighted by its probability",
}
FIXES = {
    "all": "sum over all the classes, each weighted by its predicted probability",
    "sampled": "draw one label from the model's prediction",
    "true": "use the true label",
}


@dataclass(frozen=True, repr=False)
class Report:
    """What a function computes. Print it, or read its fields."""

    name: str
    labels: str = UNKNOWN  # a key of LABELS
    squares: str = UNKNOWN  # a key of SQUARES
    reduction: str | None = None  # "mean" or "sum", where gradients are added before the square
    factor: float | None = None  # against a plain mean of the squares, where that is a constant
    normaliser: str | None = None  # anything other than a plain mean, in words
    cap: float | None = None
    eval_mode: bool | None = None
    examples: int | None = None  # where it uses only some
    probed: int = EXAMPLES  # examples in the largest data set that was tried. A limit above that cannot show.
    batch_size: int | None = None  # where it has its own, and not the loader's
    changes: tuple[str, ...] = ()  # what it does to the model
    problem: str | None = None  # why it could not be audited

    @property
    def nearest(self) -> str | None:
        """The paper's estimator that is most like it. The whole data set's squared gradient is like none."""
        if self.labels == UNKNOWN or self.squares not in ("example", "batch"):
            return None
        if self.squares == "batch":
            return "BATCHED"
        # For a well-fitted model the most probable class is the true one, and its probability is near 1.
        return {"all": "EXACT", "sampled": "SAMPLE"}.get(self.labels, "EMPIRICAL")

    @property
    def count(self) -> str:
        """How many examples it uses, in words. Only the smaller data sets count them one by one."""
        if self.examples is None:
            return f"all {self.probed:,} that were tried. For more, pass examples= to audit."
        return str(self.examples) if self.examples < EXAMPLES else f"about {self.examples:,}"

    def advice(self, labels: str = "all", squares: str = "example") -> list[str]:
        """What to change to get EXACT, or another estimator's labels and squares."""
        if self.problem:
            return [self.problem]
        found = []
        if self.labels != labels:
            found.append(
                f"{MISTAKES.get(self.labels, 'the labels or their weights fit no known recipe')}: {FIXES[labels]}"
            )
        if self.squares != squares:
            did = {
                "example": "you squared each example's gradient",
                UNKNOWN: "what you square fits no known recipe",
            }
            added = f"you squared after {'summing' if self.reduction == 'sum' else 'averaging'}"
            found.append(f"{did.get(self.squares, added)}: square {SQUARES[squares]}")
        if self.normaliser:
            found.append(f"it {self.normaliser}: take a plain mean of the squares")
        if self.factor not in (None, 1):
            found.append(f"the result is {self.factor:g} times a plain mean: divide by that")
        if self.cap is not None:
            found.append(f"values are capped at {self.cap:g}: remove the cap")
        if self.eval_mode is False:
            found.append("it runs in train mode, so dropout adds noise and BatchNorm adapts: call model.eval() first")
        if self.examples is not None:
            found.append(f"it uses only {self.count} examples: use all, or say how many")
        if "changes the weights" in self.changes:
            found.append("it changes the weights: take no optimizer step")
        return [line[0].upper() + line[1:].rstrip(".") + "." for line in found]

    def rows(self) -> list[tuple[str, str]]:
        squares = SQUARES.get(self.squares, UNKNOWN)
        if self.squares == "batch":
            size = f"{self.batch_size} examples" if self.batch_size else "the loader's batch"
            squares += f": the {self.reduction or 'mean or sum'} over {size}"
        scale = [f"× {self.factor:g}"] if self.factor and self.factor != 1 else []
        plain = "a plain mean" if self.factor == 1 else UNKNOWN
        found = [
            ("Labels", LABELS.get(self.labels, UNKNOWN)),
            ("Squares", squares),
            ("Examples", UNKNOWN if self.squares == UNKNOWN else self.count),
            ("Scale", "; ".join([*scale, self.normaliser] if self.normaliser else scale) or plain),
            ("Cap", f"{self.cap:g}" if self.cap else "none"),
            ("Mode", {True: "eval", False: "train", None: UNKNOWN}[self.eval_mode]),
            ("Side effects", "; ".join(self.changes) or "none"),
            ("Nearest estimator", self.nearest or "none"),
        ]
        advice = self.advice() or [f"Nothing: on data sets of up to {self.probed:,} examples this is EXACT."]
        if self.problem:
            return [("Result", "unknown"), ("Why", self.problem)]
        return found + [("" if i else "To get EXACT", line) for i, line in enumerate(advice)]

    def __repr__(self) -> str:
        lines = [
            textwrap.fill(text, 99, initial_indent=f"  {key:<19}", subsequent_indent=" " * 21)
            for key, text in self.rows()
        ]
        return "\n".join([f"Audit of {self.name}", *lines])

    def _repr_html_(self) -> str:
        left = 'style="text-align: left"'
        rows = "".join(f"<tr><th {left}>{key}</th><td {left}>{escape(text)}</td></tr>" for key, text in self.rows())
        head = f'<tr><th colspan="2" {left}>Audit of <code>{escape(self.name)}</code></th></tr>'
        return f'<table class="tex2jax_ignore mathjax_ignore"><thead>{head}</thead>{rows}</table>'
