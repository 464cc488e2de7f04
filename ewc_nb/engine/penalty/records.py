"""What `EWC` records about its tasks: as a saved state, and as a sentence for a paper."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import asdict
from itertools import groupby
from typing import Any

from torch import nn

from ewc_nb.engine.estimators import FAMILIES, Estimator, EstimatorLike, name_of
from ewc_nb.engine.penalty.parameters import WRAPPED, plain_names, plain_parameters

STATE_FORMAT = 1
SETTINGS = ("lam", "combine", "gamma", "normalize", "seed")


# The saved state


def recorded(estimator: EstimatorLike) -> dict[str, Any]:
    """An estimator's family and fields, or the name of a user's own function."""
    if isinstance(estimator, Estimator):
        return {"family": estimator.family, **asdict(estimator)}
    return {"function": name_of(estimator)}


def restored(saved: Mapping[str, Any]) -> Estimator:
    """The estimator that `recorded` wrote down."""
    if saved.get("family") not in FAMILIES:
        raise ValueError(f"This state's estimator, {saved.get('family')}, is unknown to this version of ewc-nb.")
    return FAMILIES[saved["family"]](**{key: value for key, value in saved.items() if key != "family"})


def uncompiled(name: str) -> str:
    return ".".join(part for part in name.split(".") if part not in WRAPPED)


def translation(saved: Collection[str], model: nn.Module) -> dict[str, str]:
    """From each saved name to the model's plain one. A state may hold the names of a wrapped model."""
    known = {uncompiled(name): plain for name, plain in plain_names(model).items()}
    known |= {name: name for name in plain_parameters(model)}
    names = {name: uncompiled(name) for name in saved}
    # A wrapper around the whole model puts "module." before every name. So may the model's own submodule.
    while not known.keys() >= set(names.values()) and all(name.startswith("module.") for name in names.values()):
        names = {original: name.removeprefix("module.") for original, name in names.items()}
    return {original: known.get(name, name) for original, name in names.items()}


def read_state(state: Any, model: nn.Module, estimator: EstimatorLike) -> dict[str, Any]:
    """The state with its estimator as an object, copies of its anchors under plain names, and its `recipes`.

    estimator: stands in for a user's own function, of which a state holds only the name.
    """
    if not isinstance(state, Mapping) or "format" not in state:
        raise ValueError("This is not the state of an EWC object. Pass what ewc.state_dict() returned.")
    if state["format"] != STATE_FORMAT:
        raise ValueError(f"This EWC state has format {state['format']}. Upgrade ewc-nb to open it.")
    missing = {*SETTINGS, "estimator", "anchors", "traces", "counts"} - state.keys()
    if missing:
        raise ValueError(f"This EWC state is incomplete: it lacks {', '.join(sorted(missing))}.")

    saved = dict(state["estimator"])
    if "function" not in saved:
        estimator = restored(saved)
    elif not callable(estimator):
        raise ValueError(f"This state was made with the function {saved['function']}. Pass it as estimator=.")

    anchors = []
    for anchor in state["anchors"]:
        names = translation(anchor["fisher"].keys(), model)
        fisher = {plain: anchor["fisher"][name].detach().clone() for name, plain in names.items()}
        theta = {plain: anchor["theta"][name].detach().clone() for name, plain in names.items()}
        anchors.append({"fisher": fisher, "theta": theta})

    # A state that does not list its tasks' recipes used its own settings for all of them.
    recipe = {"estimator": saved, "normalize": state["normalize"], "gamma": state["gamma"]}
    recipes = state.get("recipes", [recipe] * len(state["traces"]))
    return {**state, "estimator": estimator, "anchors": anchors, "recipes": recipes}


# The sentence


def describe_examples(n: int | None, counts: Sequence[int | None], processes: int) -> str:
    """Such as "all 24 to 30 examples". `counts` has the number that each task used, or None before the first."""
    known = sorted({count for count in counts if count})
    if not known:
        return "all examples" if n is None else f"{n:,} examples drawn without replacement"
    number = f"{known[0]:,}" if len(known) == 1 else f"{known[0]:,} to {known[-1]:,}"
    drawn = n is not None and known[-1] >= n * processes
    if processes > 1:  # they may have had the same examples, so the total is not the size of the data
        return f"a total of {number} examples{' drawn without replacement' if drawn else ''} in {processes} processes"
    return f"{number} examples drawn without replacement" if drawn else f"all {number} examples"


def describe_recipe(recipe: Mapping[str, Any], counts: Sequence[int | None]) -> str:
    """The clause for tasks that share a recipe. A user's function may compute no Fisher at all."""
    scale = "scaled to sum to 1" if recipe["normalize"] else "not normalised"
    if "function" in recipe["estimator"]:
        return (
            f"importances F were computed by our own function {recipe['estimator']['function']}, "
            f"which decides what they measure, and were {scale}"
        )
    estimator = restored(recipe["estimator"])
    examples = describe_examples(estimator.n, counts, recipe.get("processes", 1))
    how = f"in eval mode on {examples} as {estimator.family} ({estimator.describe()})"
    return f"diagonal Fisher was computed {how}, and was {scale}"


def describe_tasks(lam: float, combine: str, recipes: Sequence[Mapping[str, Any]], counts: Sequence[int | None]) -> str:
    """The whole sentence, from one recipe and one count for each task."""
    gammas = [f"{recipe['gamma']:g}" for recipe in recipes[1:] or recipes]  # the first task has nothing to decay
    gamma = gammas[0] if len(set(gammas)) == 1 else f"{', '.join(gammas)} in turn"
    if combine == "online":
        kind = f"online EWC (one anchor, the latest, and F ← γF + F_new with γ = {gamma})"
    else:
        kind = "EWC with a separate anchor and penalty for each task"

    def method(task: int) -> tuple[Any, ...]:
        return recipes[task]["estimator"], recipes[task]["normalize"], recipes[task].get("processes", 1)

    parts = []
    for _, group in groupby(range(len(recipes)), method):
        tasks = list(group)
        if len(tasks) == len(recipes):
            whose = "each task's"
        elif len(tasks) == 1:
            whose = f"for task {tasks[0] + 1} the"
        else:
            whose = f"for tasks {tasks[0] + 1} to {tasks[-1] + 1} the"
        parts.append(f"{whose} {describe_recipe(recipes[tasks[0]], [counts[task] for task in tasks])}")
    return f"We used {kind}, with the penalty λ/2 · Σ F (θ − θ*)² and λ = {lam:g}; {'; '.join(parts)}."
