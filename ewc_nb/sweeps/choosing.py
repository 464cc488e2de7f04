"""Turn the seeds, estimators and values of λ that a user asks for into runs."""

from collections.abc import Iterable
from itertools import islice
from numbers import Number
from typing import Any

from ewc_nb.engine.estimators import (
    FAMILIES,
    Batched,
    EstimatorLike,
    Exact,
    check_count,
    check_estimator,
    from_name,
    name_of,
)
from ewc_nb.engine.penalty.ewc import check_lambda
from ewc_nb.experiments.experiment import CONTROL_FISHERS, ControlFisher, ExperimentOrLoop, check_name
from ewc_nb.results.schema import (
    OUR_NAME,
    lambda_key,
)
from ewc_nb.sweeps.runs import Run

MAX_RUNS = 100_000  # about what a results file can hold
TOO_MANY = f"That is more than {MAX_RUNS:,} runs. Sweep fewer seeds at a time."


def parse_estimator(text: str, subject: ExperimentOrLoop) -> EstimatorLike | ControlFisher:
    """The estimator of this name, in any letter case. `exact-n` and a bare `batched` take the subject's n and b."""
    name = "".join(text.split()).upper()
    short: dict[str, EstimatorLike | ControlFisher] = {str(control): control for control in CONTROL_FISHERS}
    n, b = subject.sizes
    short |= {"EXACT-N": Exact(n), "EXACT(N)": Exact(n), "BATCHED": Batched(b), "BATCHED-SUM": Batched(b, "sum")}
    if name in short:
        return short[name]
    estimator = from_name(text)
    if estimator is None:
        names = ", ".join(sorted({*FAMILIES, *short} - {"EXACT(N)"})).lower()
        raise ValueError(
            f"There is no estimator {text!r}. Choose from {names}, "
            "or give a size as in 'exact(n=100)' or 'batched(b=64)'."
        )
    return estimator


def listed(values: Any, what: str) -> list[Any]:
    """One value or several as a list, which must be neither empty nor too long."""
    several = isinstance(values, Iterable) and not isinstance(values, str)
    found = list(islice(values, MAX_RUNS + 1)) if several else [values]  # it may have no end
    if len(found) > MAX_RUNS:
        raise ValueError(TOO_MANY)
    if not found:
        raise ValueError(f"Choose at least one {what}.")
    return found


def choose_estimators(estimators: Any, subject: ExperimentOrLoop) -> list[EstimatorLike | ControlFisher]:
    """The user's `estimators=` as a list of estimators and functions, each with a name of its own."""
    chosen: dict[str, Any] = {}
    for estimator in listed(subject.estimators if estimators is None else estimators, "estimator"):
        if isinstance(estimator, str):
            estimator = parse_estimator(estimator, subject)
        elif not isinstance(estimator, ControlFisher):
            check_estimator(estimator)
        name = name_of(estimator)
        check_name(name)
        if callable(estimator) and OUR_NAME.fullmatch(name):
            raise ValueError(f"The name {name!r} is taken. Results go by name, so rename your function.")
        if chosen.setdefault(name, estimator) != estimator:
            raise ValueError(f"Two estimators are called {name!r}. Results go by name, so rename your function.")
    return list(chosen.values())


def check_seed(seed: Any) -> int:
    if check_count("A seed", seed, least=0) >= 2**63:
        raise ValueError(f"A seed must be below 2⁶³, which {seed} is not.")
    return int(seed)


def choose_runs(subject: ExperimentOrLoop, seeds: Any, estimators: Any, lambdas: Any, normalize: bool) -> list[Run]:
    """For each seed, a run without EWC and then every estimator at every λ. A number of seeds counts from 0."""
    if isinstance(seeds, Number):
        seeds = range(check_count("The number of seeds", seeds))
    chosen = choose_estimators(estimators, subject)
    values = map(check_lambda, listed(subject.lambdas if lambdas is None else lambdas, "λ"))
    lams = {lambda_key(lam): lam for lam in values}.values()
    seeds = listed(seeds, "seed")
    if len(seeds) * (1 + len(chosen) * len(lams)) > MAX_RUNS:
        raise ValueError(TOO_MANY)
    runs = []
    for seed in dict.fromkeys(map(check_seed, seeds)):
        runs.append(Run(None, 0.0, seed))
        runs += [Run(estimator, lam, seed, bool(normalize)) for estimator in chosen for lam in lams]
    return runs
