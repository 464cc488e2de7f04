"""From rows of runs to curves and tables. Accuracies here are in percent, as the paper prints them.

One rule says which runs go into a mean, for every table, plot and widget. Seeds differ more than estimators do, so
means over different seeds would put steps into a curve, and false gaps between curves.

1. An estimator's seeds are those of its largest complete block of seeds × λ.
2. All curves are cut to the seeds that they share, and a curve has a point at each λ that has all those seeds.
3. But an estimator cuts no other curve if two thirds of the estimators have at least twice as many seeds. It is a
   late addition, and is shown with its own number of seeds.
"""

import re
from typing import Any

import numpy as np
import pandas as pd
from scipy import stats

from ewc_nb.engine.estimators import name_of
from ewc_nb.results.schema import LOOP, NO_EWC, by_task, count_tasks, tasks_scored

HELD_OUT = "held-out accuracy"
ROUNDING = 1e-4  # in points: accuracies that were computed in float32 can differ by this much for no other reason


# Which runs count


def seeds_of(runs: pd.DataFrame) -> set[int]:
    """The seeds of the largest complete block of seeds × λ in one estimator's runs. A tie goes to more λ."""
    seeds, rows = np.unique(runs.seed, return_inverse=True)
    lambdas, columns = np.unique(runs.lam, return_inverse=True)
    finished = np.zeros((len(seeds), len(lambdas)), dtype=bool)
    finished[rows, columns] = True
    of_a_seed = list(np.unique(finished, axis=0))
    shared_by_a_lambdas_seeds = [finished[has].all(axis=0) for has in np.unique(finished.T, axis=0)]

    def complete(grid: np.ndarray) -> np.ndarray:
        return np.asarray(finished[:, grid].all(axis=1))

    grid = max(of_a_seed + shared_by_a_lambdas_seeds, key=lambda g: (complete(g).sum() * g.sum(), g.sum()))
    return set(seeds[complete(grid)].tolist())


def shared_seeds(seeds: list[set[int]]) -> set[int]:
    """The seeds that all the estimators have, leaving aside late additions."""
    established = []
    for own in seeds:
        far_ahead = sum(len(other) >= 2 * len(own) for other in seeds)
        if 3 * far_ahead < 2 * len(seeds):
            established.append(own)
    return set.intersection(*established) if established else set()


def in_means(runs: pd.DataFrame) -> np.ndarray:
    """A mask of one experiment's runs that count. A run that diverged is finished too."""
    points = runs[["estimator", "lam", "seed"]]
    own_seeds = {name: seeds_of(rows) for name, rows in points.groupby("estimator")}
    shared = shared_seeds([seeds for name, seeds in own_seeds.items() if name != NO_EWC])
    counts = np.zeros(len(runs), dtype=bool)
    for name, own in own_seeds.items():
        seeds = (own & shared) or own  # with no seed in common it still shows, and `unmatched` names it
        chosen = (points.estimator == name) & points.seed.isin(seeds)
        finished = points[chosen].groupby("lam").seed.nunique()
        counts |= (chosen & points.lam.isin(finished.index[finished == len(seeds)])).to_numpy()
    return counts & ~points.duplicated().to_numpy()


def unmatched(kept: pd.DataFrame) -> set[str]:
    """The estimators that lack some of the seeds among these runs, and so cannot be compared like with like."""
    seeds = kept.groupby("estimator").seed.nunique()
    return set(seeds.index[seeds < kept.seed.nunique()])


# Curves and tables


def without_size(estimator: str) -> str:
    """An estimator's name without the value of n or b, which differs between presets.

    "EXACT (n=12)" becomes "EXACT (n)".
    """
    return re.sub(r"=\d+", "", estimator)


def quantity(number: int, noun: str) -> str:
    """A number with its noun, such as "1 run" or "2,000 runs"."""
    return f"{number:,} {noun}" if number == 1 else f"{number:,} {noun}s"


def check_comparable(runs: pd.DataFrame) -> None:
    """Raise unless it makes sense to average these runs."""
    if not isinstance(runs, pd.DataFrame) or not {"preset", "seed", "accuracy"} <= set(runs.columns):
        raise TypeError("Pass the runs that sweep or load_results returns, with one row for each run.")
    if runs.preset.nunique() > 1:
        raise ValueError(f"These runs mix the presets {', '.join(runs.preset.unique())}. Choose one.")
    if runs[runs.estimator != NO_EWC]["normalize"].nunique() > 1:
        raise ValueError("These runs mix normalised and plain Fishers. Load them with normalize=True or False.")
    if tasks_scored(runs).nunique() > 1:
        raise ValueError("These runs differ in their number of tasks. Give each version of a study its own name.")


def split_runs(runs: pd.DataFrame) -> tuple[pd.DataFrame, pd.DataFrame]:
    """The runs that go into means, and those that are left out so that the means are over the same seeds."""
    check_comparable(runs)
    counts = in_means(runs)
    return runs[counts].reset_index(drop=True), runs[~counts]


def has_test_scores(runs: pd.DataFrame) -> bool:
    """Whether every finished run has a test accuracy beside its held-out one."""
    finished = runs[runs.status == "ok"]
    return "test_accuracy" in runs and len(finished) > 0 and bool(finished.test_accuracy.notna().all())


def score_of(runs: pd.DataFrame) -> str:
    """What the column `accuracy` measures. We cannot know what a user's own loop scores on."""
    if runs.settings.str.contains("hold_out=").any() or has_test_scores(runs):
        return HELD_OUT
    return "accuracy" if runs.settings.str.startswith(LOOP).any() else "test accuracy"


def means_of(kept: pd.DataFrame) -> pd.DataFrame:
    """`curves`, for runs that `split_runs` has kept."""
    task_columns = by_task("accuracy", count_tasks(kept.columns))
    task_columns = [
        task for task in task_columns if kept[task].notna().any()
    ] or task_columns  # a pool may hold longer experiments
    scores = kept[task_columns].assign(
        percent=kept.accuracy, old=kept[task_columns[:-1]].mean(axis=1), new=kept[task_columns[-1]]
    )
    if has_test_scores(kept):
        scores["test_percent"] = kept.test_accuracy
    scores = 100 * scores.astype(float).where(kept.status == "ok", axis=0)
    groups = scores.groupby([kept.estimator, kept.lam], sort=False)
    means = groups.mean()
    if "test_percent" in means:
        means["test_sem"] = groups.test_percent.sem()
    means["sem"] = groups.percent.sem()
    means["seeds"] = groups.percent.count()
    means["diverged"] = groups.size() - means.seeds
    return means.reset_index()


def curves(runs: pd.DataFrame) -> pd.DataFrame:
    """Means over the seeds that count, with a row for each estimator and λ.

    runs: one row for each run, as `sweep` and `load_results` return them.

    The result has these columns, beside `estimator` and `lam`:
    percent, sem: the mean final accuracy and its standard error. accuracy_k is task k's, `new` the last task's, and
        `old` the others'. With held-out scores, test_percent and test_sem are those on the test set.
    seeds, diverged: how many runs are in the mean, and how many more diverged.
    """
    return means_of(split_runs(runs)[0])


def half_rise(curve: pd.DataFrame, baseline: float) -> float:
    """The log10 λ at which a curve first gets halfway from no EWC to its best. NaN if the grid does not show it."""
    curve = curve[curve.lam > 0].sort_values("lam")
    x = np.log10(curve.lam.to_numpy())
    y = curve.percent.to_numpy()
    if not len(y) or not y.max() > baseline:
        return np.nan
    half = (baseline + y.max()) / 2
    i = int(np.argmax(y >= half))
    return float(np.interp(half, y[i - 1 : i + 1], x[i - 1 : i + 1])) if i else np.nan


def scores_at(kept: pd.DataFrame, estimator: str, lam: float, column: str = "accuracy") -> pd.Series:
    """One estimator's accuracies at one λ, by seed and in percent."""
    rows = kept[(kept.estimator == estimator) & (kept.lam == lam) & (kept.status == "ok")]
    return 100 * rows.set_index("seed")[column]


def best_point(kept: pd.DataFrame, curve: pd.DataFrame) -> dict[str, Any]:
    """One row of `best`, from one estimator's means."""
    name = curve.estimator.iloc[0]
    diverged = curve.diverged.sum()
    # The seeds that survive are the easy ones, so only the λ with the fewest losses compete.
    sound = curve[(curve.diverged == curve.diverged.min()) & (curve.seeds > curve.diverged)]
    if sound.empty:
        return {"estimator": name, "seeds": 0, "edge": False, "diverged": diverged}
    top = sound.loc[sound.percent.idxmax()].to_dict()
    baseline = scores_at(kept, NO_EWC, 0)
    gains = (scores_at(kept, name, top["lam"]) - baseline).dropna()
    within_noise = gains.mean() <= 2 * gains.sem()
    rise = np.nan if within_noise else half_rise(sound, baseline[gains.index].mean())
    edge = top["lam"] > 0 and top["lam"] in (curve.lam.min(), curve.lam.max())
    return top | {"half_rise": rise, "edge": edge, "diverged": diverged}


def best(runs: pd.DataFrame) -> pd.DataFrame:
    """The paper's table: a row for each estimator, at the λ with its highest mean accuracy.

    runs: one row for each run, as `sweep` and `load_results` return them.

    The result has these columns:
    lam, percent, sem, seeds: as in `curves`. A λ at which more seeds diverged than at another is never chosen, and
        nor is one at which half of them did. With held-out scores, those choose λ, and test_percent is what to report.
    half_rise: the log10 λ at which the curve first gets halfway from no EWC to its best. NaN if the gain over no EWC
        is within two standard errors.
    edge: whether λ is the smallest or largest that was tried, so that a better one may lie beyond.
    diverged, left_out: how many of the estimator's runs diverged at any λ, and how many are in no mean.
    unmatched: whether it lacks seeds that other rows have.
    """
    kept, left_out = split_runs(runs)
    means = means_of(kept)
    rows = [best_point(kept, curve) for _, curve in means.groupby("estimator", sort=False)]
    test = ["test_percent", "test_sem"] if "test_percent" in means else []
    columns = ["estimator", "lam", "percent", "sem", *test, "seeds", "half_rise", "edge", "diverged"]
    table = pd.DataFrame(rows, columns=columns).set_index("estimator")
    table["left_out"] = left_out.estimator.value_counts().reindex(table.index, fill_value=0)
    table["unmatched"] = table.index.isin(unmatched(kept))
    return table.rename_axis(columns=HELD_OUT if score_of(runs) == HELD_OUT else None)


def find_name(runs: pd.DataFrame, estimator: object) -> str:
    """Its name among the runs, from an estimator or from a name in any case. A size is needed only among several."""

    def plain(name: str) -> str:
        return re.sub(r"[\s_()-]", "", name).lower()

    asked = NO_EWC if estimator is None else name_of(estimator)
    names = list(runs.estimator.unique())
    if asked in names:
        return asked
    for spelling in (str, without_size, lambda name: name.partition(" (")[0]):
        found = [name for name in names if plain(spelling(name)) == plain(asked)]
        if len(found) == 1:
            return found[0]
    raise ValueError(f"These runs have no single estimator {asked!r}. Choose one of: {', '.join(names)}.")


def by_seed(runs: pd.DataFrame, estimator: object) -> pd.DataFrame:
    """One estimator's accuracies in percent, as a table of seeds × λ. NaN where a run diverged or is missing.

    runs: one row for each run, as `sweep` and `load_results` return them.
    estimator: an estimator, or its name in any letter case.
    """
    check_comparable(runs)
    own = runs[runs.estimator == find_name(runs, estimator)].drop_duplicates(["seed", "lam"])
    return 100 * own.pivot(index="seed", columns="lam", values="accuracy")


def paired(runs: pd.DataFrame, reference: object = "EXACT") -> pd.DataFrame:
    """Each estimator's accuracy minus the reference's, seed by seed, with each at its best λ.

    runs: one row for each run, as `sweep` and `load_results` return them.
    reference: an estimator, its name, or "NO EWC".

    Returns a row for each estimator: the mean `difference` in points, the `margin` of its 95% t interval, and the
    number of `seeds`. If held-out scores chose λ, the differences are on the test set.
    The margin is NaN if all the seeds give the same difference. An accuracy moves in steps of one example, so that
    happens by chance with few seeds, and does not mean that a further seed would give it too.
    """
    kept, _ = split_runs(runs)
    reference = find_name(kept, reference)
    column, score = ("test_accuracy", "test accuracy") if has_test_scores(kept) else ("accuracy", score_of(kept))
    scores = pd.DataFrame({name: scores_at(kept, str(name), lam, column) for name, lam in best(runs).lam.items()})
    others = scores.drop(columns=[reference, NO_EWC], errors="ignore")
    differences = others.sub(scores[reference], axis=0)
    seeds = differences.count()
    has_spread = differences.std() > ROUNDING
    margin = stats.t.ppf(0.975, seeds - 1) * differences.sem().where(has_spread)
    table = pd.DataFrame({"difference": differences.mean(), "margin": margin, "seeds": seeds})
    return table.rename_axis(columns=f"{score} minus {reference}")


def caption_of(kept: pd.DataFrame, left_out: pd.DataFrame) -> str:
    """`caption`, for the two parts that `split_runs` gives."""
    devices = ", ".join(device for device in kept.device.unique() if device)
    where = f", on {devices}" if devices else ""
    sentences = [f"{quantity(len(kept), 'run')}, {quantity(kept.seed.nunique(), 'seed')}{where}."]
    for name in sorted(unmatched(kept)):
        sentences.append(f"{name} has only {kept[kept.estimator == name].seed.nunique()} of these seeds.")
    if len(left_out):
        sentences.append(f"Left out of the means, so that they have the same seeds: {quantity(len(left_out), 'run')}.")
    if kept.data.str.startswith("cifar10-image-folders").any():
        sentences.append("Measured on image files (JPEG-coded for the stored runs), not the official archive.")
    if score_of(kept) == HELD_OUT:
        sentences.append("Scored on held-out training data, not on the test set.")
    diverged = int((kept.status != "ok").sum())
    if diverged:
        sentences.append(f"{diverged} diverged and are left out.")
    return " ".join(sentences)


def caption(runs: pd.DataFrame) -> str:
    """A sentence or two for a figure: how many runs and seeds there are, and what is left out of the means.

    runs: one row for each run, as `sweep` and `load_results` return them. Each preset gets sentences of its own.
    """
    if isinstance(runs, pd.DataFrame) and "preset" in runs and runs.preset.nunique() > 1:
        return " ".join(f"{preset}: {caption(own)}" for preset, own in runs.groupby("preset", sort=False))
    return caption_of(*split_runs(runs))
