"""Three ways to add Σ (s Jᵀu)² to a total, fastest first: layer rules, torch.func, and one example at a time."""

import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import GradientEdge, get_gradient_edge
from torch.utils import _pytree as pytree

from ewc_nb.core import loops
from ewc_nb.engine.classifier import Classifier
from ewc_nb.engine.directions import Direction, rescaled
from ewc_nb.engine.estimators import Fisher
from ewc_nb.engine.fast.tracing import Call, RecordedPass
from ewc_nb.engine.inputs import Column, map_tensors, tensors_in
from ewc_nb.engine.rounding import at_least_float32, tolerance

# The directions of some rows of a chunk, made when needed: 1,000 classes have too many to keep.
Directions = Callable[[slice], Iterable[Direction]]
Layout = Callable[[Tensor], Tensor]  # puts the examples on the first axis


@dataclass(frozen=True)
class Route:
    """Vectors to send back from one place in the graph to the calls of `forward`."""

    forward: RecordedPass
    start: GradientEdge
    groups: Iterable[tuple[Iterable[Tensor], Tensor]]  # the vectors that go at once, and what they were divided by


def budget(device: torch.device) -> int:
    """Bytes of activations or per-example gradients to work on at once. On a CPU, more is slower."""
    return 2**25 if device.type == "cpu" else 2**29


def keep_freed_memory() -> None:
    """Let each chunk use the last one's memory again. Getting it anew from Linux can take a tenth of the time.

    glibc keeps twice as much free memory as the largest block that it has seen freed, for blocks under 32 MB
    (see M_MMAP_THRESHOLD in `man mallopt`). This block is never touched, so it costs nothing.
    """
    torch.empty(31 * 2**20, dtype=torch.uint8, device="cpu")


def gradients(output: Any, inputs: Sequence[Any], u: Tensor) -> Sequence[Tensor | None]:
    """Jᵀu for each of the inputs, or None where the output does not depend on it. The graph is kept."""
    return torch.autograd.grad([output], inputs, [u], retain_graph=True, allow_unused=True)


def send_back(route: Route, vectors: Iterable[Tensor], tick: Callable[[], object]) -> list[Any]:
    """For each call, δ at its output as a list over the directions.

    Where an example has one vector of δ, a rule sees only Σ δ², and the root of that stands for all the directions.
    """
    outputs = [call.output for call in route.forward.calls]
    examples = len(route.forward.logits)
    deltas: list[Any] = [[] for _ in outputs]
    squares: dict[int, Tensor] = {}
    for vector in vectors:
        tick()
        for i, delta in enumerate(gradients(route.start, outputs, vector)):
            if delta is None:
                continue
            delta = delta.to(at_least_float32(delta.dtype))
            if not deltas[i] or delta.shape[:-1] != (examples,):
                deltas[i].append(delta)
            else:
                so_far = squares[i] if i in squares else deltas[i][0].square()
                squares[i] = so_far.addcmul_(delta, delta)
    return [[squares[i].sqrt_()] if i in squares else found for i, found in enumerate(deltas)]


def in_groups(directions: Iterable[Any], size: int) -> Iterator[list[Any]]:
    """`size` directions at a time, each made only when its group is asked for."""
    remaining = iter(directions)
    return iter(lambda: list(islice(remaining, size)), [])


def stack_directions(tensors: Sequence[Tensor]) -> Tensor:
    """As torch.stack, but it keeps a channels-last format, and does not copy a single tensor."""
    joined = tensors[0] if len(tensors) == 1 else torch.cat(list(tensors))
    return joined.unflatten(0, (len(tensors), -1))


def route_from_logits(forward: RecordedPass, directions: Directions, directions_at_once: int) -> Route:
    """The way that suits any model and estimator."""
    groups = in_groups(directions(slice(None)), directions_at_once)
    return Route(forward, get_gradient_edge(forward.logits), map(rescaled, groups))


def by_rules(total: Fisher, route: Route, tick: Callable[[], object] = lambda: None) -> list[str]:
    """One backward pass a direction, which stops at the layers' outputs. The rules take several at once.

    Returns the parameters that it had to leave out, since their layer's rows are not the examples.
    """
    forward = route.forward
    layouts = [candidates(call, len(forward.logits)) for call in forward.calls]
    sure = forward.keeps_rows or len(forward.logits) == 1  # of which rows belong to which example
    if not sure and any(layouts) and forward.logits.shape[1] > 2:
        # The first classes' directions may be zero for an example. A random one reaches all that later ones will.
        vector = random_direction(forward.logits)
        deltas = list(gradients(forward.logits, [call.output for call in forward.calls], vector))
        layouts = confirmed_layouts(forward, layouts, vector, deltas)
        sure = True
    for vectors, largest in route.groups:
        if not any(layouts):
            break
        deltas = send_back(route, vectors, tick)
        if not sure:  # two classes have one direction, which serves for the trial too
            vector = next(iter(vectors))
            layouts = confirmed_layouts(forward, layouts, vector, [found[0] if found else None for found in deltas])
        with torch.no_grad():
            for call, options, found in zip(forward.calls, layouts, deltas, strict=True):
                if options and found:
                    delta = stack_directions([options[0](d) for d in found])
                    for p, rule in call.rule(options[0](call.input)):
                        if id(p) in call.names:
                            total[call.names[id(p)]].addcmul_(rule(delta), largest.to(delta).square())
    failed = (call for call, options in zip(forward.calls, layouts, strict=True) if not options)
    return [name for call in failed for name in call.names.values()]


def confirmed_layouts(
    forward: RecordedPass, layouts: list[list[Layout]], vector: Tensor, deltas: Sequence[Any]
) -> list[list[Layout]]:
    """Of each call's layouts, the first that autograd bears out. `deltas` are what `vector` gives at the outputs."""
    factors = random_factors(vector)
    scaled_deltas = gradients(forward.logits, [call.output for call in forward.calls], vector * factors[:, None])
    confirmed = []
    for options, delta, scaled in zip(layouts, deltas, scaled_deltas, strict=True):
        if scaled is None:  # the logits do not depend on this call
            confirmed.append(options)
        else:
            first = next((layout for layout in options if fits(layout, delta, scaled, factors)), None)
            confirmed.append([] if first is None else [first])
    return confirmed


@contextmanager
def replaced(model: nn.Module, by_id: Mapping[int, Tensor]) -> Iterator[None]:
    """Stand-ins for parameters. functional_call would leave them behind in a module that has two names."""
    slots = [(m._parameters, key, p) for m in model.modules() for key, p in m._parameters.items()]
    try:
        for parameters, key, p in slots:
            parameters[key] = by_id.get(id(p), p)  # type: ignore[assignment]
        yield
    finally:
        for parameters, key, p in slots:
            parameters[key] = p


def by_func(
    classifier: Classifier, names: Sequence[str], x: Any, directions: Directions, directions_at_once: int
) -> Fisher:
    """Per-example gradients by vmap. It returns its sums, since torch.func may refuse the model half-way."""
    if any(isinstance(field, Column) for field in pytree.tree_leaves(x)):
        raise RuntimeError("vmap cannot give each example its own entry of a Python list.")
    theta = {name: classifier.parameters[name].detach() for name in names}

    def of_example(tensors: list[Tensor], u: Tensor, s: Tensor) -> Fisher:
        rows = iter(tensors)
        x_i = map_tensors(lambda t: next(rows)[None], x[:1])

        def forward(theta: Fisher) -> Tensor:
            with replaced(classifier.model, {id(classifier.parameters[name]): t for name, t in theta.items()}):
                return classifier.chosen(classifier.output(x_i))[0]

        logits, back, *_ = torch.func.vjp(forward, theta)
        sums: Fisher = {}
        for u_k, s_k in zip(u, s, strict=True):
            for name, g in back(u_k.to(logits.dtype))[0].items():
                square = (g.to(at_least_float32(g.dtype)) * s_k.to(g.device)).square()
                sums[name] = sums[name] + square if name in sums else square
        return sums

    total = {name: torch.zeros_like(p, dtype=at_least_float32(p.dtype)) for name, p in theta.items()}
    step = max(1, 2 * budget(classifier.device) // sum(f.nbytes for f in total.values()))
    with warnings.catch_warnings(), torch.no_grad():
        warnings.filterwarnings("ignore", "There is a performance drop")
        for start in range(0, len(x), step):
            rows = slice(start, start + step)
            for group in in_groups(directions(rows), max(directions_at_once, 16)):
                u, s = (torch.stack(parts, 1) for parts in zip(*group, strict=True))
                # Under vmap, cuDNN's BatchNorm refuses images that have their channels last.
                tensors = [t.detach().contiguous() for t in tensors_in(x[rows])]
                for name, squares in torch.func.vmap(of_example)(tensors, u, s).items():
                    total[name] += squares.sum(0)
    return total


def by_loop(
    total: Fisher, classifier: Classifier, names: Sequence[str], x: Any, directions: Directions, chunk_logits: Tensor
) -> None:
    """The loop of `core.loops`, one example at a time: right for any model. It checks each against `chunk_logits`."""
    wanted = {name: total[name] for name in names}
    for i in range(len(x)):
        logits = classifier.logits(x[i : i + 1])
        if (logits.detach() - chunk_logits[i]).abs().max() > tolerance(logits.dtype) * chunk_logits[i].abs().max():
            classifier.check_independent(x, chunk_logits, [i])
        for u, s in directions(slice(i, i + 1)):
            loops.add_squared_gradient(wanted, classifier.model, (u * logits).sum(), factor=s.item() ** 2)


# Layouts. A rule must know which rows of a layer's input and output belong to which example, and shapes cannot tell:
# rows may be time steps, or tokens that were routed to an expert. So each example's direction is multiplied by a random
# number of its own, and sent back by plain autograd. A layout is right if the gradient in each example's rows has grown
# by that example's number.


def candidates(call: Call, examples: int) -> list[Layout]:
    """The layouts that the call's shapes allow, the likeliest first."""
    found: list[Layout] = [lambda t: t] if len(call.input) == examples else []
    if call.by_vector and call.input.numel() and call.input.shape[:-1].numel() % examples == 0:
        found = found or [lambda t: t.reshape(examples, -1, t.shape[-1])]
        found.append(lambda t: t.reshape(-1, examples, t.shape[-1]).transpose(0, 1))  # time first
    return found


def random_direction(logits: Tensor) -> Tensor:
    """A fixed random gradient at the logits, of their shape."""
    u = torch.randn(logits.shape, generator=torch.Generator().manual_seed(0), device="cpu")
    return u.to(logits.device, at_least_float32(logits.dtype))


def random_factors(like: Tensor) -> Tensor:
    """For each row of `like`: a number of its own between 1/2 and 2, with either sign."""
    uniform = torch.rand(len(like), 2, generator=torch.Generator().manual_seed(0), device="cpu")
    sizes = torch.linspace(0.5, 2, len(like), device="cpu")[uniform[:, 0].argsort()]
    return (sizes * (uniform[:, 1] - 0.5).sign()).to(like)


def fits(layout: Layout, delta: Tensor, scaled: Tensor, factors: Tensor) -> bool:
    """Whether, in this layout, each example's rows of `scaled` are those of `delta` times its factor."""
    step = 8 if delta.ndim > 1 and delta.shape[-1] >= 256 else 1  # of a wide row, a part shows whose it is
    delta = layout(delta[..., ::step])
    scaled = layout(scaled[..., ::step])
    factors = factors.to(delta.device).view(-1, *[1] * (delta.ndim - 1))  # a model may be split over devices
    low, high = torch.addcmul(scaled, delta, factors, value=-1).aminmax()
    least, most = scaled.aminmax()
    return bool(torch.maximum(-low, high) <= tolerance(scaled.dtype) * torch.maximum(-least, most))
