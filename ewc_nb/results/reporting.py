"""Results as text for a paper: tables, and a paragraph for the methods section."""

import re
from typing import Any

import pandas as pd

from ewc_nb.engine.estimators import from_name
from ewc_nb.results.schema import LOOP, NO_EWC, OUR_NAME, tasks_scored
from ewc_nb.results.summary import HELD_OUT, best, has_test_scores, quantity, score_of, split_runs, unmatched

LATEX = str.maketrans(
    {sign: "\\" + sign for sign in "&%$#_{}"}
    | {sign: f"${sign}$" for sign in "<>|"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "[": "{[}"}
    | {"λ": r"$\lambda$", "±": r"$\pm$"}
)
CONTROLS_IN_WORDS = {"UNIFORM": "EXACT's trace, spread evenly", "SHUFFLED": "EXACT's entries, in a random order"}


# Tables


class TextTable(pd.DataFrame):
    """A DataFrame of text, whose `to_latex` compiles as it is, given the package booktabs."""

    @property
    def _constructor(self) -> type["TextTable"]:
        return TextTable

    def __repr__(self) -> str:
        return self.to_string()  # pandas would hide the middle columns on a narrow screen

    def to_latex(self, *args: Any, **options: Any) -> Any:  # type: ignore[override,misc]
        def escape(cell: object) -> object:
            return cell.translate(LATEX) if isinstance(cell, str) else cell

        escaped = pd.DataFrame(self).map(escape).rename(index=escape, columns=escape)
        return escaped.to_latex(*args, **options | {"escape": False})


def lambda_text(lam: float) -> str:
    """λ with all its digits, such as 1e3 or 2500. Empty for the run without EWC."""
    if not lam:
        return ""
    short = re.sub(r"e\+?(-?)0?", r"e\1", f"{lam:.0e}")
    full = re.sub(r"e\+?(-?)0?", r"e\1", f"{lam:.12g}")
    prefer_short = (short.startswith("1") and not 0.1 <= lam <= 100) or len(short) < len(full)
    return short if float(short) == lam and prefer_short else full


def note_on(row: pd.Series) -> str:
    """What a reader must know about a row of `best` or `paired`."""
    notes = []
    if row.get("edge"):
        notes.append("λ at the edge of the grid")
    if row.get("diverged"):
        notes.append(f"{quantity(int(row.diverged), 'run')} diverged")
    if row.get("left_out"):
        notes.append(f"{quantity(int(row.left_out), 'run')} left out to match the seeds")
    if row.get("unmatched"):
        notes.append("lacks some of the others' seeds")
    if "margin" in row and pd.isna(row.margin) and row.seeds > 1:
        notes.append("no interval: every seed gave the same difference")
    return "; ".join(notes)


def readable(table: pd.DataFrame) -> pd.DataFrame:
    """The same table as text, with rounded numbers under plain headings. Its `to_latex()` needs no further escaping.

    table: from `best`, `paired` or `paper_table`.
    """
    score = HELD_OUT if table.columns.name == HELD_OUT else "accuracy"
    forms = {
        "lam": ("best λ", lambda_text),
        "percent": (f"{score} (%)", "{:.2f}".format),
        "sem": ("± standard error", "{:.2f}".format),
        "test_percent": ("test accuracy (%)", "{:.2f}".format),
        "test_sem": ("± its standard error", "{:.2f}".format),
        "half_rise": ("half-rise", "{:z.1f}".format),
        "difference": (f"{table.columns.name or 'difference'} (points)", "{:+z.2f}".format),
        "margin": ("± 95% interval", lambda margin: f"{max(margin, 0.01):.2f}"),  # never rounded down to certainty
        "seeds": ("seeds", "{:.0f}".format),
    }
    text = TextTable(index=table.index.rename(None))
    for column, (heading, form) in forms.items():
        if column in table:
            text[heading] = ["" if pd.isna(value) else form(value) for value in table[column]]
    if text.columns.empty:
        raise ValueError("readable takes a table from best or paired.")
    notes = [note_on(row) for _, row in table.iterrows()]
    if any(notes):
        text["note"] = notes
    return text


# The paragraph, which says only what the runs themselves record


def listing(items: list[str]) -> str:
    """The items as "a, b and c"."""
    return " and ".join(filter(None, [", ".join(items[:-1]), *items[-1:]]))


def describe_training(runs: pd.DataFrame) -> list[str]:
    """Sentences on the tasks, the training and the penalty."""
    settings = runs.settings.iloc[0]
    task_count = max(tasks_scored(runs), default=0)
    what = f'the {quantity(task_count, "task") if task_count else "tasks"} of "{runs.preset.iloc[0]}"'
    if settings.startswith(LOOP):
        return [f"We trained on {what} one after the other, with our own training loop."]
    values = dict(re.findall(r"(\w+)=(\S+)", settings))
    network = "" if ":" in settings else f" the network {settings.split()[0]}"
    scaled = "scaled to sum to 1" if runs["normalize"].any() else "not normalised"
    sentences = [
        f"We trained{network} on {what} one after the other, each for {int(values['steps']):,} steps on batches of "
        f"{values['batch']}, with Adam at a step size of {values['lr']} and its state kept across the tasks."
    ]
    if "frozen-in-eval-mode" in settings:
        sentences.append("Frozen layers stayed in eval mode, so any running statistics of theirs did not change.")
    if "class-incremental" in settings:
        sentences.append("The tasks were class-incremental: each was scored over all the classes seen so far.")
    else:
        sentences.append("Each task was trained and scored with the softmax over its own classes.")
    sentences.append(
        "We used online EWC, with the penalty λ/2 · Σ F (θ − θ*)², the latest weights as the anchor θ*, and F the sum "
        f"of the earlier tasks' importances, which were {scaled}."
    )
    if "hold_out" in values:
        sentences.append(f"We held out {100 * float(values['hold_out']):g}% of each task's training data.")
    return sentences


def estimator_in_words(name: str) -> str:
    """Its name, and in brackets what it computes."""
    estimator = from_name(name) if OUR_NAME.fullmatch(name) else None
    if estimator is None:
        return f"{name} ({CONTROLS_IN_WORDS.get(name, 'our own function')})"
    examples = f", on {estimator.n:,} examples" if estimator.n else ""
    return f"{estimator.family} ({estimator.describe()}{examples})"


def describe_comparison(kept: pd.DataFrame) -> list[str]:
    """Sentences on the estimators, the values of λ and the seeds."""
    grids: dict[tuple[float, ...], list[str]] = {}
    for name, rows in kept[kept.estimator != NO_EWC].groupby("estimator", sort=False):
        grids.setdefault(tuple(sorted(rows.lam.unique())), []).append(estimator_in_words(str(name)))
    sentences = []
    for lambdas, names in grids.items():
        values = listing([lambda_text(lam) or "0" for lam in lambdas])
        sentences.append(f"We ran {listing(names)} at λ = {values}.")
    baseline = ", each also with a run without EWC" if (kept.estimator == NO_EWC).any() else ""
    return [*sentences, f"We used {quantity(kept.seed.nunique(), 'seed')}{baseline}."]


def describe_scores(kept: pd.DataFrame) -> str:
    """A sentence on the score that chose λ, and the one that is reported."""
    measure = "after the last task, averaged over the tasks and the seeds"
    if has_test_scores(kept):
        return f"We chose each method's λ by its held-out accuracy {measure}, and report the test accuracy there."
    score = score_of(kept)
    caution = "" if score == HELD_OUT else ", which favours every method a little"
    return f"We report the {score} {measure}. Each method's λ was chosen on that same score{caution}."


def methods_paragraph(runs: pd.DataFrame) -> str:
    """A paragraph for a methods section: how the runs were trained, which of them count, and how λ is chosen.

    runs: one row for each run, as `sweep` and `load_results` return them.
    """
    kept, left_out = split_runs(runs)
    if kept.empty:
        raise ValueError("There are no runs to describe.")
    table = best(runs)
    sentences = [*describe_training(kept), *describe_comparison(kept), describe_scores(kept)]
    if kept.seed.nunique() > 1:
        sentences.append("Intervals on differences are 95% t intervals, paired by seed.")
    for name in sorted(unmatched(kept)):
        sentences.append(f"{name} ran on only {quantity(kept[kept.estimator == name].seed.nunique(), 'seed')}.")
    if len(left_out):
        sentences.append(f"We left out {quantity(len(left_out), 'run')}, so that the means have the same seeds.")
    if table.diverged.any():
        diverged = quantity(int(table.diverged.sum()), "run")
        sentences.append(f"{diverged} diverged, and λ was chosen among a method's values with the fewest such runs.")
    if table.edge.any():
        sentences.append(f"The best λ lay at the edge of the grid for {listing(list(table.index[table.edge]))}.")
    versions = listing([text.replace(" torch ", " with torch ") for text in kept.versions.unique()])
    devices = listing([device for device in kept.device.unique() if device])
    sentences.append(f"The runs used {versions}" + (f", on {devices}." if devices else "."))
    return " ".join(sentences)
