"""How far each weight moves on the next task, for the parameter explorer."""

from dataclasses import dataclass

import torch

from ewc_nb.experiments.snapshots import Snapshots
from ewc_nb.experiments.training import batches
from ewc_nb.sweeps.runs import Run, accuracies, add_stiffness
from ewc_nb.sweeps.stack import Weights, right_answers, stack_of, swap_layout, train_stack

MOST_STEPS = 200  # so that a widget answers soon on any preset


@dataclass(frozen=True)
class Drift:
    """How far the weights moved on the next task. The dicts have each estimator's name, and "no EWC"."""

    moved: dict[str, Weights]  # θ − θ*, on the CPU
    old_accuracy: dict[str, float]  # on the first task, afterwards
    steps: int


def drift_on_next_task(snapshots: Snapshots, step: int, lam: float, normalize: bool) -> Drift:
    """Train on from a snapshot, with Adam's state kept: one run for each of its Fishers, and one without."""
    model, optimizer = snapshots.states[step]
    fishers = snapshots.fishers[step]
    names = [*fishers, "no EWC"]
    start = stack_of(model)
    for key, vector in (("exp_avg", start.mean), ("exp_avg_sq", start.variance)):
        for p, part in zip(model.parameters(), start.by_name(vector).values(), strict=True):
            swap_layout(model, part).copy_(optimizer.state[p].get(key, torch.zeros_like(p)))
    start.step.fill_(step)
    stack = start.repeated(len(names))
    stacked = {key: torch.stack([f[key] for f in fishers.values()]).to(stack.weights) for key in stack.shapes}
    add_stiffness(model, stack, dict.fromkeys(range(len(fishers)), Run(None, lam, 0, normalize)), stacked)
    indices = batches(snapshots.next_task, snapshots.preset, snapshots.seed)[:MOST_STEPS]
    train_stack(model, stack, snapshots.next_task, indices, snapshots.preset.lr, lambda steps: None)
    moved = {key: swap_layout(model, t - start.theta[key]).cpu() for key, t in stack.theta.items()}
    scores = accuracies(right_answers(model, stack, snapshots.task, lambda steps: None))
    by_name = {name: {key: t[i] for key, t in moved.items()} for i, name in enumerate(names)}
    return Drift(by_name, dict(zip(names, scores, strict=True)), len(indices))
