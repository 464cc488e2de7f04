"""Write the tables of docs/results.md from the stored rows: python scripts/refresh_results.py

Each stands between `<!-- NAME PRESET -->` and `<!-- end -->`, where NAME is a function here.
"""

import re
from pathlib import Path

import numpy as np
import pandas as pd

from ewc_nb.course import (
    best,
    load_results,
    paired,
    paper_table,
    readable,
    stored_language,
    stored_permuted_digits,
    stored_successors,
    without_size,
)

PAGE = Path(__file__).parents[1] / "docs" / "results.md"


def columns(table, prefix):
    text = readable(table).drop(columns=["seeds", "note"], errors="ignore")
    if "edge" in table:
        text.loc[table.edge, "best λ"] += " (edge)"
    accuracy = (text.pop("accuracy (%)") + " ± " + text.pop("± standard error")).rename(f"{prefix}: accuracy")
    return pd.concat([accuracy, text], axis=1)


def markdown(*parts):
    table = pd.concat(parts, axis=1)
    rows = [["Estimator", *table.columns], ["---"] * (1 + table.shape[1]), *table.itertuples()]
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def ours(preset, prefix, normalize=False):
    table = best(load_results(preset, normalize=normalize, controls=True))
    return columns(table, f"{prefix}, {table.seeds.max()} seeds")


def beside_the_paper(preset):
    found, quoted = ours(preset, "Ours"), columns(paper_table(preset), "The paper's").rename(index=without_size)
    return markdown(found, quoted.loc[found.index.map(without_size)].set_axis(found.index))


def plain(preset):
    return markdown(ours(preset, "As computed"))


def scaled(preset):
    return markdown(ours(preset, "Summing to 1", normalize=True))


def both(preset):
    return markdown(ours(preset, "As computed"), ours(preset, "Summing to 1", normalize=True))


def against_exact(runs, prefix):
    """With each one's accuracy minus EXACT's, seed by seed, and that mean's 95% interval."""
    table, gaps = best(runs), paired(runs)
    text = gaps.apply(lambda gap: f"{gap.difference:+z.2f} ± {gap.margin:.2f}", axis=1)
    found = columns(table, f"{prefix}, {table.seeds.max()} seeds")
    return found.assign(**{"minus EXACT": text}).fillna("")


def with_pairs(preset):
    plain, normalised = load_results(preset, signs=True), load_results(preset, normalize=True)
    tables = [against_exact(plain, "As computed"), against_exact(normalised, "Summing to 1")]
    return markdown(*(table.reindex(tables[0].index, fill_value="") for table in tables))


def signs(presets):
    tables = {name: against_exact(load_results(name, signs=True), name) for name in presets.split(",")}
    rows = {
        f"{estimator} on {table.columns[0].removesuffix(': accuracy')}": table.loc[estimator].to_numpy()
        for table in tables.values()
        for estimator in ("EXACT", "SIGNS (b=32)")
    }
    return markdown(pd.DataFrame(rows, index=["accuracy", "best λ", "half-rise", "minus EXACT"]).T)


def successors(_):
    tables = [against_exact(stored_successors(k > 0), title) for k, title in enumerate(["As computed", "Summing to 1"])]
    names = ["EXACT", "improved_empirical", "ewc_dr", "ewc_dr_uncapped", "squisher", "mas"]
    return markdown(*(table.loc[names] for table in tables))


def steps(_):
    names = ["BATCHED (b=32)", "signs_only", "times_b_only", "signed_true_labels", "EMPIRICAL", "SIGNS (b=32)", "EXACT"]
    table = against_exact(stored_successors(), "As computed").loc[names]
    return markdown(table.rename(index={"signed_true_labels": "signed_true_labels (times b, and signs)"}))


def leads(presets):
    tables = [against_exact(load_results(name), name).rename(index=without_size) for name in presets.split(",")]
    titles = [table.columns[0].removesuffix(": accuracy") for table in tables]
    gaps = [table["minus EXACT"].drop(["NO EWC", "EXACT"]) for table in tables]
    return markdown(*(gap.rename(title) for gap, title in zip(gaps, titles, strict=True)))


def distances(preset):
    """In decades: the spread of the half-rises, and how far the traces lie below EXACT's."""
    runs = load_results(preset)
    rises = pd.concat([best(runs[runs.seed != seed]).half_rise.dropna() for seed in runs.seed.unique()], axis=1)
    traces = runs.query("lam == 1").set_index(["estimator", "seed"]).loc[:, "trace_1":"trace_4"]
    below = {name: f"{np.median(np.log10(traces.loc['EXACT'] / traces.loc[name])):z.1f}" for name in rises.index}
    spread = rises.apply(lambda row: f"{row.min():.1f} to {row.max():.1f}", axis=1)
    return markdown(spread.rename("Half-rise, leaving out one seed"), pd.Series(below, name="Trace below EXACT's"))


def beyond(_):
    runs = stored_permuted_digits()
    table = best(runs)
    gaps = paired(runs).apply(lambda gap: f"{gap.difference:+z.1f} ± {gap.margin:.1f}", axis=1)
    test = table.apply(lambda row: f"{row.test_percent:.1f} ± {row.test_sem:.1f}", axis=1)
    parts = {f"Test accuracy, {table.seeds.max()} seeds": test, "λ": readable(table)["best λ"], "minus EXACT": gaps}
    return markdown(pd.DataFrame(parts).loc[table.index].fillna(""))


def losses(table):
    """The mean test losses on English and on Python, with a column for each λ."""
    means = stored_language(table).query("lam > 0").groupby(["estimator", "lam"], sort=False).mean(numeric_only=True)
    text = means.apply(lambda row: f"{row.English:.2f}, {row.Python:.2f}", axis=1)
    return markdown(text.unstack(sort=False).rename(columns="λ = {:g}".format))


def refreshed(text):
    def fill(match):
        return f"{match[1]}\n\n{globals()[match[2]](match[3])}\n\n<!-- end -->"

    return re.sub(r"(<!-- (\w+) ([\w,-]+) -->).*?<!-- end -->", fill, text, flags=re.DOTALL)


if __name__ == "__main__":
    PAGE.write_text(refreshed(PAGE.read_text("utf-8")), "utf-8")
