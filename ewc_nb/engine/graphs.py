"""What an autograd graph shows about a forward pass."""

from collections.abc import Iterable
from typing import Any

from torch import Tensor

# Backward functions that leave each example's numbers in that example's rows.
ROW_WISE = (
    *("AccumulateGrad", "Add", "View", "UnsafeView", "ReshapeAlias", "Clone", "Relu", "LeakyRelu", "Gelu", "Tanh"),
    *("Convolution", "NativeBatchNorm", "CudnnBatchNorm", "AvgPool2D", "MaxPool2DWithIndices", "AdaptiveAvgPool2D"),
)
SCALING = (
    *("Add", "Sub", "Mul", "Div", "Tanh", "Clamp", "LogSoftmax"),
    *("Clone", "ToCopy", "Alias", "Slice", "ConstantPadNd"),
)
LINEAR = ("Addmm", "Mm")
MOVING = ("Permute", "Transpose")
PICKING = ("Index", "Select", "Squeeze", "Unsqueeze", "Cat", "Stack")


def nodes_of(output: Tensor) -> set[Any]:
    """Every node of the graph behind this tensor."""
    seen = set()
    waiting = [output.grad_fn]
    while waiting:
        node = waiting.pop()
        if node is not None and node not in seen:
            seen.add(node)
            waiting += [following for following, _ in node.next_functions]
    return seen


def leaves(nodes: Iterable[Any]) -> set[int]:
    """The ids of the tensors at which the gradient ends."""
    return {id(node.variable) for node in nodes if hasattr(node, "variable")}


def kind(node: Any) -> str:
    """The operation that a node belongs to, such as "Addmm"."""
    return type(node).__name__.partition("Backward")[0]


def last_steps(output: Tensor) -> list[str]:
    """The kinds of the operations behind an output, last first, back to one that computes its entries."""
    node: Any = output.grad_fn
    steps = [kind(node)]
    while steps[-1] in (*SCALING, *MOVING, *PICKING) or keeps_last_axis(node, output.shape[-1]):
        node = next(following for following, _ in node.next_functions if following is not None)
        steps.append(kind(node))
    return steps


def keeps_last_axis(node: Any, size: int) -> bool:
    return kind(node) in ("View", "UnsafeView") and node._saved_self_sym_sizes[-1:] == (size,)


def is_weight(node: Any) -> bool:
    """Whether the node stands for a constant or a parameter, which may be transposed."""
    if kind(node) == "T":
        return is_weight(node.next_functions[0][0])
    return node is None or kind(node) == "AccumulateGrad"


def keeps_rows(nodes: Iterable[Any]) -> bool:
    """Whether the graph has no way to route an example elsewhere. A product may only be with a weight on its right."""
    return all(
        is_weight(node.next_functions[-1][0]) if kind(node) in (*LINEAR, "T") else kind(node) in ROW_WISE
        for node in nodes
    )
