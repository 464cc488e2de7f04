"""EXACT near the head, a model's last linear layer, where the classes need no backward pass each.

With logits Wh + b, the gradient of log p(y|x) is onehot(y) − p at the logits, and W[y] − pW at h. Its square, averaged
over y, is p(1 − p) at the logits, and the variance of W's rows at h. A layer from which only element-wise steps lead
to one of these two places needs nothing else, so one vector, the root of that square, stands for all the classes.
Deeper layers need the rows' whole covariance, which min(C − 1, the width of h) directions give.

The head is read from each chunk's autograd graph. Any graph that is not understood gets a direction for each class.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, get_gradient_edge

from ewc_nb.engine.fast.paths import Route, in_groups
from ewc_nb.engine.fast.tracing import Call, RecordedPass
from ewc_nb.engine.graphs import is_weight, kind

# Kinds of autograd nodes. AFTER_HEAD may lie between a head and the logits, as a temperature or a slice does.
AFTER_HEAD = ("Add", "Sub", "Mul", "Div", "Clone", "ToCopy", "Alias", "Slice")
ELEMENT_WISE = (
    *("Add", "Sub", "Mul", "Div", "Neg", "Pow", "Exp", "Clamp", "Clone", "ToCopy", "Alias", "View", "UnsafeView"),
    *("Relu", "LeakyRelu", "Gelu", "Silu", "Elu", "Mish", "Softplus", "Tanh", "Sigmoid", "Hardtanh", "Hardswish"),
    *("NativeBatchNorm", "CudnnBatchNorm"),
)


@dataclass(frozen=True)
class Head:
    """A model's last linear layer, and the recorded calls by how they reach it."""

    output: GradientEdge  # the model's, but before a last log_softmax
    input: GradientEdge  # h
    weight: Tensor  # classes × the width of h, times any temperature. It is empty if nothing below needs it.
    at_output: list[Call]
    at_input: list[Call]  # from which only element-wise steps lead to h
    deeper: list[Call]

    @property
    def directions(self) -> int:
        """How many the deepest call needs."""
        classes, width = self.weight.shape
        return min(classes - 1, width) if self.deeper else 1


def find_head(forward: RecordedPass) -> Head | None:
    """The head, if every gradient passes through it, and the logits are a multiple of its outputs plus constants."""
    if forward.logits.shape[1] == 2:
        return None  # one direction is all that two classes take
    output = get_gradient_edge(forward.output)
    if kind(output.node) == "LogSoftmax":  # it passes on unchanged a gradient that sums to zero, as all of ours do
        output = inputs_of(output.node)[0]
    steps: list[Any] = [output.node]
    while kind(steps[-1]) in AFTER_HEAD:
        varying = [edge.node for edge in inputs_of(steps[-1]) if not is_weight(edge.node)]
        if len(varying) != 1:
            return None
        steps += varying
    product = steps[-1]
    if kind(product) not in ("Addmm", "Mm") or getattr(product, "_saved_alpha", 1) != 1:
        return None
    *bias, input, weight = inputs_of(product)
    if not all(is_weight(edge.node) for edge in (*bias, weight)):
        return None

    at_output = [call for call in forward.calls if call.output.node in steps]
    below = [call for call in forward.calls if call.output.node not in steps]
    rows = product._saved_mat2.detach().T if below else None
    if len(steps) > 1:
        # What each of the head's outputs is multiplied by on its way: 0 if it is cut off, and else the same for all.
        (slopes,) = torch.autograd.grad([output], [GradientEdge(product, 0)], [torch.ones_like(forward.output)], True)
        kept = slopes[0] != 0
        alike = len(slopes) == len(forward.output) and bool((slopes == kept * slopes[0, kept.int().argmax()]).all())
        if not alike or int(kept.sum()) != forward.output.shape[1]:
            return None
        rows = None if rows is None else (rows * slopes[0, :, None])[kept]
    if rows is None:
        return Head(output, input, torch.empty(0, 0), at_output, [], [])

    element_wise = reached_element_wise(input.node)
    shape = (len(forward.logits), rows.shape[1])
    near = [call.output.node in element_wise and call.output_shape == shape for call in below]
    at_input = [call for call, is_near in zip(below, near, strict=True) if is_near]
    deeper = [call for call, is_near in zip(below, near, strict=True) if not is_near]
    rows = rows if forward.classes is None else rows[forward.classes]
    return Head(output, input, rows, at_output, at_input, deeper)


def inputs_of(node: Any) -> list[GradientEdge]:
    return [GradientEdge(*edge) for edge in node.next_functions]


def reached_element_wise(start: Any) -> set[Any]:
    """The nodes to which every way from `start` has only element-wise steps."""
    seen = set()
    waiting = [(start, True)]
    while waiting:
        node, clean = state = waiting.pop()
        if node is not None and state not in seen:
            seen.add(state)
            # An InstanceNorm is a BatchNorm in training, which mixes the entries.
            clean = clean and kind(node) in ELEMENT_WISE and not getattr(node, "_saved_training", False)
            waiting += [(following, clean) for following, _ in node.next_functions]
    return {node for node, _ in seen if (node, False) not in seen}


def routes_from(head: Head, forward: RecordedPass, p: Tensor, directions_at_once: int) -> Iterator[Route]:
    """What to send back for EXACT, where p holds the probabilities.

    A confident model's 1 − p would round to zero. So everything is measured from the most probable class, and
    computed from the small probabilities of the others.
    """
    p_top, top = p.max(1, keepdim=True)
    others = p.scatter(1, top, 0)
    rest = others.sum(1, keepdim=True)
    scale = rest.max().clamp(min=torch.finfo(p.dtype).tiny).sqrt()  # without it, half precision would underflow

    if head.at_output:
        root = others.addcmul(others, others, value=-1).scatter_(1, top, p_top * rest).sqrt_().div_(scale)
        if forward.classes is not None:
            root = in_columns(root, forward.classes, forward.output.shape[1])
        yield Route(replace(forward, calls=head.at_output, keeps_rows=True), head.output, [([root], scale)])
    if not head.at_input and not head.deeper:
        return

    p, p_top, top, others, rest, scale = (t.to(head.weight.device) for t in (p, p_top, top, others, rest, scale))
    weight = head.weight.to(p.dtype)
    weight = weight - p.mean(0) @ weight  # what the rows have in common changes nothing, and would cost digits
    top_row = weight.index_select(0, top[:, 0])
    offset = others.scatter_(1, top, -rest)  # p − onehot(top)
    shift = offset @ weight  # from the top row to the rows' mean
    if head.deeper:
        # Around this centre, the other classes' rows alone have the whole covariance (a Householder reflection).
        centre = top_row.addcdiv(shift, 1 + p_top.sqrt())
        vectors = covariance_factor(weight, centre, offset.clamp(min=0).sqrt_().div_(scale), top)
        # Where an example has one vector of δ, only the sum of its squares is kept, so all directions fit at once.
        only_vectors = all(call.output_shape[:-1] == (len(p),) for call in head.deeper)
        groups = [vectors] if only_vectors else in_groups(vectors, directions_at_once)
        yield Route(replace(forward, calls=head.deeper), head.input, ((group, scale) for group in groups))
    if head.at_input:
        # pW² − (pW)² = offset · W² − shift · (2 top_row + shift), whose terms are all as small as 1 − p.
        variance = (offset @ weight.square()).addcmul_(shift, top_row.mul_(2).add_(shift), value=-1)
        root = variance.clamp_(min=0).sqrt_().div_(scale)
        yield Route(replace(forward, calls=head.at_input, keeps_rows=True), head.input, [([root], scale)])


def in_columns(values: Tensor, columns: Sequence[int], width: int) -> Tensor:
    """Zeros of this width, with the values in these columns."""
    wide = values.new_zeros(len(values), width)
    wide[:, columns] = values
    return wide


def covariance_factor(weight: Tensor, centre: Tensor, sizes: Tensor, top: Tensor) -> Iterator[Tensor]:
    """As few directions as can be, with the same Σ vvᵀ as each example's rows size · (weight − centre)."""
    classes, width = weight.shape
    if width < classes - 1:
        # The R of rows = QR has RᵀR = rowsᵀrows. On the CPU, since not every device can factor a matrix.
        weight, centre, sizes = (t.cpu() for t in (weight, centre, sizes))
        factors = weight.new_empty(width, len(centre), width)
        for i in range(len(centre)):
            factors[:, i] = torch.linalg.qr((weight - centre[i]).mul_(sizes[i, :, None]), mode="r").R
        yield from factors.to(top.device)
    else:
        for k in range(classes - 1):
            y = k + (top <= k)  # the top class's size is zero, so each example skips it
            yield weight.index_select(0, y[:, 0]).sub_(centre).mul_(sizes.gather(1, y))
