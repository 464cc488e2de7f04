"""The Fishers of a stack's runs. Every tensor is runs × the parameter's shape in the module.

An MLP's and a small CNN's are computed for all the runs at once. A ResNet's arithmetic outweighs the cost of launching
it, so its runs go through the usual paths one by one.
"""

import inspect
from collections.abc import Callable, Iterator, Sequence
from functools import partial, wraps

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ewc_nb.core.loaders import loader_of
from ewc_nb.core.seeds import generator_for
from ewc_nb.core.tasks import Inputs, Task, class_positions
from ewc_nb.engine.classifier import Classifier
from ewc_nb.engine.diagonal import estimate, fisher_diagonal
from ewc_nb.engine.directions import rescaled
from ewc_nb.engine.estimators import Estimator, EstimatorLike, Exact, Fisher, PerExample
from ewc_nb.engine.examples import draw_order
from ewc_nb.engine.fast.self_test import rules_throughout
from ewc_nb.engine.isolation import evaluating, full_precision, seeded
from ewc_nb.engine.matching import logits_of
from ewc_nb.experiments.experiment import UNIFORM, ControlFisher
from ewc_nb.experiments.models import SmallCNN
from ewc_nb.sweeps.stack import (
    Stack,
    Tick,
    Weights,
    cnn_logits,
    is_mlp,
    load_run,
    mlp_forward,
    mlp_layers,
    moment_in_stack,
    swap_layout,
    through_layer,
)

Squares = Callable[[Tensor, int], list[Tensor]]  # (δ at the logits, b): `squared_gradients` of every parameter
Held = dict[str, list[int]]  # for a parameter of which only some rows are held, those rows

CHUNK_NUMBERS = 2**22  # for each run, so that a run's rounding does not depend on the size of its stack
CNN_NUMBERS = 2**16  # for each example: a small CNN's patches, activations and gradients


def in_whole_batches(indices: Tensor, size: int, b: int) -> Iterator[Tensor]:
    """About `size` rows at a time, in whole batches of b. A short last batch comes alone."""
    whole = len(indices) // b * b
    chunks = [*indices[:whole].split(max(1, size // b) * b), indices[whole:]]
    return (chunk for chunk in chunks if len(chunk))


def squared_gradients(inputs: Tensor, delta: Tensor, b: int) -> tuple[Tensor, Tensor]:
    """For a linear layer's weight and bias: the squared gradient of each b examples' sum, added up."""
    if b == 1:  # an example's gradient is the outer product aδᵀ, so its square is (a²)(δ²)ᵀ
        delta = delta.square()
        return inputs.square().mT @ delta, delta.sum(1)
    inputs = inputs.unflatten(1, (-1, b))  # runs × batches × b × width
    delta = delta.unflatten(1, (-1, b))
    return (inputs.mT @ delta).square_().sum(1), delta.sum(2).square_().sum(1)


def mlp_squares(theta: Weights, x: Tensor) -> tuple[Tensor, Squares]:
    """An MLP's logits, and its `Squares` in the stack's layout."""
    weights, biases = mlp_layers(theta)
    *inputs, logits = mlp_forward(weights, biases, x)

    def squares(delta: Tensor, b: int) -> list[Tensor]:
        found: list[Tensor] = []
        for k in reversed(range(len(weights))):
            found[:0] = squared_gradients(inputs[k], delta, b)
            if k:
                delta = through_layer(delta, weights[k], inputs[k])
        return found

    return logits, squares


def cnn_squares(model: nn.Module, state: Weights, x: Tensor) -> tuple[Tensor, Squares]:
    """A SmallCNN's logits and its `Squares`. A convolution is a linear layer that each patch of an image shares."""
    calls: list[tuple[str, Tensor, Tensor]] = []
    with torch.enable_grad():
        logits = cnn_logits(model.eval(), state, x.detach().requires_grad_(), calls)
    runs = len(logits)

    def by_position(images: Tensor, channels: int) -> Tensor:
        """From examples × (runs · channels) × positions to runs × (examples · positions) × channels."""
        return images.flatten(2).unflatten(1, (-1, channels)).permute(1, 0, 3, 2).flatten(1, 2)

    def squares(at_logits: Tensor, b: int) -> list[Tensor]:
        deltas = torch.autograd.grad(logits, [output for _, _, output in calls], at_logits, retain_graph=True)
        found: list[Tensor] = []
        for (name, inputs, _), delta in zip(calls, deltas, strict=True):
            layer = model.get_submodule(name)
            if isinstance(layer, nn.Conv2d):
                patches = by_position(F.unfold(inputs, 3, padding=1, stride=2), layer.weight[0].numel())
                group = b * delta[0, 0].numel()
                weight, _ = squared_gradients(patches, by_position(delta, layer.out_channels), group)
                found.append(weight.mT.reshape(runs, *layer.weight.shape))
            elif isinstance(layer, nn.BatchNorm2d):
                mean, variance = (state[f"{name}.running_{key}"].flatten() for key in ("mean", "var"))
                for g in (delta * F.batch_norm(inputs, mean, variance), delta):  # the weight's terms, and the bias's
                    found.append(g.sum((2, 3)).unflatten(0, (-1, b)).sum(1).square().sum(0).view(runs, -1))
            else:
                weight, bias = squared_gradients(inputs, delta, b)
                found += [weight.mT, bias]
        return found

    return logits.detach(), squares


def side_by_side(
    model: nn.Module, state: Weights, task: Task, estimator: Estimator, generator: torch.Generator, tick: Tick
) -> Fisher:
    """An MLP's or a SmallCNN's Fishers. The runs share their random draws, since they share their seed."""
    totals = {name: torch.zeros_like(state[name]) for name, _ in model.named_parameters()}
    order = draw_order(estimator, len(task.train_indices), generator)
    indices = task.train_indices if order is None else task.train_indices[order]
    b = 1 if isinstance(estimator, PerExample) else estimator.b
    if is_mlp(model):
        forward = partial(mlp_squares, state)
        numbers = sum(sum(w.shape[1:]) + (w[0].numel() // b if b > 1 else 0) for w in mlp_layers(state)[0])
    else:
        forward = partial(cnn_squares, model, state)
        numbers = CNN_NUMBERS
    for chunk in in_whole_batches(indices, CHUNK_NUMBERS // numbers, b):
        x, y = (t[chunk] for t in task.data.train)
        logits, squares = forward(x)
        p = logits[..., task.classes].softmax(2)
        size = min(b, len(chunk))
        labels = estimator.labels(p, partial(class_positions, y, task.classes), generator)
        if isinstance(estimator, PerExample):
            weight = 1 / len(indices)
        else:
            weight = estimator.weight(size) / estimator.terms(len(indices))
        vectors, largest = rescaled(list(estimator.directions(p, labels)))
        for vector in vectors:
            delta = torch.zeros_like(logits)
            delta[..., task.classes] = vector
            for total, found in zip(totals.values(), squares(delta, size), strict=True):
                total += found.mul_(weight).mul_(by_run(largest, total).square())
        tick(0)
    return {name: swap_layout(model, f) for name, f in totals.items()}


def by_run(values: Tensor, like: Tensor) -> Tensor:
    """One value a run, shaped to multiply a stacked tensor."""
    return values.view(-1, *[1] * (like.ndim - 1))


def with_second_moment(estimator: EstimatorLike, moment: Callable[[], Fisher]) -> EstimatorLike:
    """A user's function that has an argument `second_moment` gets Adam's, by parameter name."""
    if callable(estimator) and "second_moment" in inspect.signature(estimator).parameters:
        return wraps(estimator)(lambda model, loader: estimator(model, loader, second_moment=moment()))
    return estimator


def one_fisher(model: nn.Module, task: Task, estimator: EstimatorLike, batch: int, seed: int, tick: Tick) -> Fisher:
    """The Fisher of one run, whose weights are in the model."""
    x, y = task.train
    if callable(estimator):
        return fisher_diagonal(model.train(), loader_of((x, y), batch), estimator, classes=task.classes, seed=seed)
    # Not through fisher_diagonal: its guards borrow the global generators, which the user's thread may be using.
    classifier = Classifier(model.eval(), task.classes)
    generator = generator_for(seed, "fisher")
    with torch.enable_grad():
        paths = rules_throughout(classifier, x)
        return estimate(classifier, (x, y), estimator, generator, paths, lambda examples: tick(0))[0]


def stack_fishers(
    model: nn.Module,
    stack: Stack,
    runs: list[int],
    task: Task,
    estimator: EstimatorLike | ControlFisher,
    *,
    batch: int,
    seed: int,
    tick: Tick,
) -> Fisher:
    """The Fishers of the runs at these places in the stack. NaN where one overflows.

    batch: the size of the batches that a user's function gets.
    seed: gives the same draws as it does in `fisher_diagonal`.
    """
    computed = Exact() if isinstance(estimator, ControlFisher) else estimator
    generator = generator_for(seed, "fisher")
    with full_precision:
        if (is_mlp(model) or isinstance(model, SmallCNN)) and isinstance(computed, Estimator):
            state = {name: t[runs] for name, t in (stack.theta | stack.buffers).items()}
            fishers = side_by_side(model, state, task, computed, generator, tick)
        else:
            each = []
            for place in runs:
                load_run(model, stack, place)
                given = with_second_moment(computed, partial(moment_in_stack, model, stack, place))
                try:
                    each.append(one_fisher(model, task, given, batch, seed, tick))
                except FloatingPointError:
                    each.append({name: torch.full_like(p, torch.nan) for name, p in model.named_parameters()})
                tick(0)
            fishers = {name: torch.stack([fisher[name] for fisher in each]) for name in each[0]}
    if isinstance(estimator, ControlFisher):
        return scramble(fishers, estimator, held_in_last_layer(list(fishers), task.classes), generator)
    return fishers


# The controls, which have EXACT's scale but not its shape


def held_in_last_layer(names: Sequence[str], classes: Sequence[int]) -> Held:
    """The task's rows in a network's last two parameters, a weight and a bias with a row for each output."""
    return dict.fromkeys(names[-2:], sorted(classes))


def held_in_any_model(model: nn.Module, x: Inputs, classes: Sequence[int]) -> Held:
    """All rows but those that, on these examples, move other outputs and none of the task's."""
    theta = {name: p for name, p in model.named_parameters() if p.requires_grad}
    with seeded(0), evaluating(model), torch.enable_grad():
        logits = logits_of(model, x)
        factors = 1 + torch.rand(logits.shape, device="cpu").to(logits)  # so that no gradients cancel
        own = logits.new_tensor([c in classes for c in range(logits.shape[1])])

        def moves(outputs: Tensor) -> list[Tensor]:
            total = (logits * factors * outputs).sum()
            gradients = torch.autograd.grad(total, list(theta.values()), retain_graph=True, materialize_grads=True)
            rows = [torch.atleast_1d(g.to_dense()) for g in gradients]
            return [(g != 0).reshape(len(g), -1).any(1).cpu() for g in rows]

        free = [others & ~mine for mine, others in zip(moves(own), moves(1 - own), strict=True)]
    return {name: (~rows).nonzero()[:, 0].tolist() for name, rows in zip(theta, free, strict=True) if rows.any()}


def scramble(exact: Fisher, control: ControlFisher, held: Held, generator: torch.Generator) -> Fisher:
    """From a stack of EXACT Fishers (runs × each parameter's shape) to the control's.

    Other tasks' heads stay free, as under any real Fisher. Holding them would stop those tasks from learning.
    """
    stacked = {name: f if f.ndim > 1 else f[:, None] for name, f in exact.items()}  # a single number is one row
    rows = {name: held.get(name, slice(None)) for name in exact}
    parts = [f[:, rows[name]] for name, f in stacked.items()]
    values = torch.cat([part.flatten(1) for part in parts], 1)  # runs × the entries that are held
    if control == UNIFORM:
        values = values.mean(1, keepdim=True).expand_as(values)
    else:
        values = values[:, torch.randperm(values.shape[1], generator=generator, device="cpu")]
    found = {}
    for name, part, new in zip(exact, parts, values.split([part[0].numel() for part in parts], 1), strict=True):
        fisher = torch.zeros_like(stacked[name])
        fisher[:, rows[name]] = new.reshape(part.shape)
        found[name] = fisher.reshape(exact[name].shape)
    return found
