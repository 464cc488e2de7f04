"""Layer rules: a parameter's squared per-example gradients, from its layer's input and output gradient alone.

A rule takes the arguments of its torch function. It returns each parameter with a function from δ, the gradient
at the output (directions × examples × ...), to the squares summed over directions and examples. For arguments
that it does not cover, it returns nothing.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import lru_cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

Rule = list[tuple[Tensor | None, Callable[[Tensor], Tensor]]]

CACHED_NUMBERS = 2**17  # so many squared inputs stay in a CPU's cache until they are used


def squares(g: Tensor) -> Tensor:
    """Square each example's gradient, and add up over the directions and the examples."""
    return g.square().sum((0, 1))


def over_positions(delta: Tensor, shape: Sequence[int]) -> Tensor:
    """Sum what lies between the examples and the trailing shape."""
    delta = delta.reshape(*delta.shape[:2], -1, *shape)
    return delta[:, :, 0] if delta.shape[2] == 1 else delta.sum(2)


def over_pixels(delta: Tensor) -> Tensor:
    """Sum what follows the channels."""
    return delta.sum(tuple(range(3, delta.ndim))) if delta.ndim > 3 else delta


def examples_at_once(delta: Tensor, inputs: int) -> int:
    """For `shared_weight`: on a CPU, so few that their patches and their gradients stay in the cache."""
    _, examples, groups, outputs, positions = delta.shape
    numbers = 2**18 if delta.device.type == "cpu" else 2**26
    return min(examples, max(1, numbers // (groups * inputs * max(outputs, positions))))


def shared_weight(delta: Tensor, patches: Iterable[Tensor], inputs: int) -> Tensor:
    """Σ (δ · patches)² for a weight that every position uses, as (groups · outputs) × inputs.

    delta: directions × examples × groups × outputs × positions.
    patches: for each `examples_at_once` examples, (examples · groups) × positions × inputs.
    """
    _, _, groups, outputs, _ = delta.shape
    step = examples_at_once(delta, inputs)
    total = delta.new_zeros(step * groups, outputs, inputs)
    part = total
    g = torch.empty_like(total)
    for a, deltas in zip(patches, delta.split(step, 1), strict=True):
        if a.shape[0] < g.shape[0]:  # the last piece is short
            g = g[: len(a)]
            part = total[: len(a)]
        for d in deltas.unbind():
            torch.bmm(d.flatten(0, 1), a, out=g)
            part.addcmul_(g, g)
    total = total.view(step, groups * outputs, inputs)
    return total[0] if step == 1 else total.sum(0)


def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Rule:
    """input @ weight.T + bias."""
    if input.ndim < 2 or weight.ndim != 2 or (bias is not None and bias.shape != weight.shape[:1]):
        return []
    outputs, inputs = weight.shape
    one_position = input.shape[1:].numel() == inputs

    @lru_cache(maxsize=1)  # the weight and the bias both need it
    def squared(delta: Tensor) -> Tensor:
        """δ², summed over the directions: examples × outputs."""
        first, *others = delta.reshape(len(delta), -1, outputs)
        total = first.square()
        for d in others:
            total.addcmul_(d, d)
        return total

    def of_weight(delta: Tensor) -> Tensor:
        a = input.to(delta.dtype).reshape(len(input), -1, inputs)
        if one_position:
            # An example's gradient is the outer product δaᵀ, so its square is (δ²)(a²)ᵀ.
            step = max(CACHED_NUMBERS // inputs, 4 * outputs) if a.device.type == "cpu" else len(a)
            total = a.new_zeros(outputs, inputs)
            for deltas, rows in zip(squared(delta).split(step), a[:, 0].split(step), strict=True):
                total.addmm_(deltas.T, rows.square())
            return total
        delta = delta.reshape(*delta.shape[:2], 1, -1, outputs).mT
        return shared_weight(delta, a.split(examples_at_once(delta, inputs)), inputs)

    def of_bias(delta: Tensor) -> Tensor:
        return squared(delta).sum(0) if one_position else squares(over_positions(delta, [outputs]))

    return [(weight, of_weight), (bias, of_bias)]


def product(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Rule:
    """input @ weight + bias: a linear layer that keeps its weight the other way round."""
    rule = linear(input, weight.detach().T, bias) if weight.ndim == 2 else []
    if not rule:
        return []
    return [(weight, lambda delta: rule[0][1](delta).T), rule[1]]


def by_example(delta: Tensor, shape: Sequence[int]) -> Tensor:
    """Each example's gradient of a term of this shape, which was added to all of them."""
    shape = [*[1] * (delta.ndim - 1 - len(shape)), *shape]
    return delta.sum_to_size(*delta.shape[:2], *shape[1:])


def is_shared(input: Tensor, shape: Sequence[int]) -> bool:
    """Whether a term of this shape is the same for every example of the input that it is added to."""
    if input.ndim == 2 and tuple(shape[-1:]) != input.shape[-1:]:
        return False  # one number for a whole vector needs the signs of δ, which `send_back` drops
    return len(shape) < input.ndim or shape[0] == 1


def shift(input: Tensor, bias: Tensor) -> Rule:
    """input + bias."""
    if not is_shared(input, bias.shape):
        return []
    return [(bias, lambda delta: squares(by_example(delta, bias.shape)).view(bias.shape))]


def shared_embedding(input: Tensor, rule: Callable[[Tensor], Rule], indices: Tensor, shape: Sequence[int]) -> Rule:
    """input + embedding(indices), with the same indices for every example. `rule` is that embedding's."""
    own = rule(indices.flatten().expand(len(input), -1)) if is_shared(input, shape) else []
    if not own:
        return []
    return [(own[0][0], lambda delta: own[0][1](by_example(delta, shape)))]


def convolution(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Rule:
    """A convolution is a linear layer on patches of its input, with one weight for all the positions."""
    if input.ndim != weight.ndim:
        return []
    kernel = weight.shape[2:]
    inputs = weight.shape[1:].numel()

    def by_axis(value: Any) -> list[int]:
        values = list(value) if isinstance(value, Sequence) else [value]
        return values * (len(kernel) // len(values))

    def patches(dtype: torch.dtype, step: int) -> Iterator[Tensor]:
        """Of `step` examples at a time. All pieces pass through the same two buffers, which stay in the cache."""
        spans = [d * (k - 1) + 1 for d, k in zip(by_axis(dilation), kernel, strict=True)]
        if padding == "same":
            pads = [((span - 1) // 2, span // 2) for span in spans]
        else:
            pads = [(p, p) for p in by_axis(0 if padding == "valid" else padding)]
        _, channels, *sizes = input.shape
        # With the channels last, a patch is a few long runs of memory, and cheap to copy.
        padded_sizes = [size + sum(pad) for size, pad in zip(sizes, pads, strict=True)]
        padded = input.new_zeros(step, *padded_sizes, channels, dtype=dtype)
        inside = padded
        windows = padded
        for axis, (s, d) in enumerate(zip(by_axis(stride), by_axis(dilation), strict=True)):
            inside = inside.narrow(axis + 1, pads[axis][0], sizes[axis])
            windows = windows.unfold(axis + 1, spans[axis], s)[..., ::d]
        # step × groups × the positions' axes × the kernel's axes × a group's channels
        windows = windows.movedim(len(kernel) + 1, -1).unflatten(-1, (groups, -1)).movedim(-2, 1)
        buffer = padded.new_empty(windows.shape)
        rows = buffer.view(step * groups, -1, inputs)
        for piece in input.movedim(1, -1).split(step):
            if piece.shape[0] < step:  # the last piece is short
                inside = inside[: len(piece)]
                rows = rows[: len(piece) * groups]
            inside.copy_(piece)
            buffer.copy_(windows)
            yield rows

    def of_weight(delta: Tensor) -> Tensor:
        delta = delta.flatten(3).unflatten(2, (groups, -1))
        total = shared_weight(delta, patches(delta.dtype, examples_at_once(delta, inputs)), inputs)
        return total.view(len(weight), *kernel, -1).movedim(-1, 1)

    return [(weight, of_weight), (bias, lambda delta: squares(over_pixels(delta)))]


def scale_and_shift(
    weight: Tensor | None,
    bias: Tensor | None,
    normalized: Callable[[torch.dtype], Tensor],
    reduce: Callable[[Tensor], Tensor],
) -> Rule:
    """Every normalisation layer ends in weight · normalized + bias."""
    return [
        (weight, lambda delta: squares(reduce(delta * normalized(delta.dtype)))),
        (bias, lambda delta: squares(reduce(delta))),
    ]


def batch_norm(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Rule:
    if training or running_mean is None or running_var is None:
        return []

    def normalized(dtype: torch.dtype) -> Tensor:
        return F.batch_norm(input.to(dtype), running_mean.to(dtype), running_var.to(dtype), eps=eps)

    return scale_and_shift(weight, bias, normalized, over_pixels)


def group_norm(
    input: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Rule:
    return scale_and_shift(weight, bias, lambda dtype: F.group_norm(input.to(dtype), num_groups, eps=eps), over_pixels)


def layer_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Rule:
    if input.ndim <= len(normalized_shape):
        return []
    return scale_and_shift(
        weight,
        bias,
        lambda dtype: F.layer_norm(input.to(dtype), normalized_shape, eps=eps),
        lambda delta: over_positions(delta, normalized_shape),
    )


def embedding(
    input: Tensor,
    weight: Tensor,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Rule:
    """weight[input]: only the rows that an example looks up get a gradient."""
    if input.ndim < 1 or max_norm is not None or scale_grad_by_freq:
        return []

    def of_weight(delta: Tensor) -> Tensor:
        # A token that occurs twice in one example has one gradient: add before squaring.
        example = torch.arange(len(input), device=input.device)[:, None]
        keys = example * len(weight) + input.reshape(len(input), -1)
        pairs, pair_of = keys.flatten().unique(return_inverse=True)
        g = delta.new_zeros(len(delta), len(pairs), weight.shape[1])
        g.index_add_(1, pair_of, delta.reshape(len(delta), -1, weight.shape[1]))
        total = delta.new_zeros(weight.shape).index_add_(0, pairs % len(weight), g.square().sum(0))
        if padding_idx is not None:
            total[padding_idx] = 0
        return total

    return [(weight, of_weight)]


RULES: dict[Callable[..., Any], Callable[..., Rule]] = {
    F.linear: linear,
    F.conv1d: convolution,
    F.conv2d: convolution,
    F.conv3d: convolution,
    F.batch_norm: batch_norm,
    F.group_norm: group_norm,
    F.layer_norm: layer_norm,
    F.embedding: embedding,
}
