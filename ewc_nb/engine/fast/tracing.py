"""Record a forward pass, and prove from its autograd graph which parameters a layer rule covers.

The recorder watches torch functions, not modules, so subclasses, hooks and parametrizations cannot mislead it.
It hands each recorded call a stand-in for the parameter. If the parameter itself still turns up in the graph,
it was used somewhere else too, and the rule would miss that share of its gradient.
"""

from collections import Counter
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from functools import partial
from types import FunctionType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.graph import GradientEdge, get_gradient_edge
from torch.overrides import TorchFunctionMode

from ewc_nb.engine.classifier import Classifier
from ewc_nb.engine.fast import rules
from ewc_nb.engine.fast.rules import RULES, Rule
from ewc_nb.engine.graphs import keeps_rows, leaves, nodes_of

FEW_CHANNELS = 16  # a convolution with no more outputs is as fast or faster in the usual memory format
TRANSPOSES = torch.t, Tensor.t, Tensor.T.__get__, Tensor.mT.__get__  # type: ignore[attr-defined]
PRODUCTS = torch.matmul, Tensor.matmul, Tensor.__matmul__, torch.mm, Tensor.mm
SUMS = torch.add, Tensor.add, Tensor.__add__, Tensor.__radd__
# torch's attention hands itself to a mode as one call. This copy of it does not, so its linear layers show.
ATTENTION = F.multi_head_attention_forward
OPEN_ATTENTION = FunctionType(
    ATTENTION.__code__, vars(F) | {"has_torch_function": lambda _: False}, argdefs=ATTENTION.__defaults__
)


@dataclass(frozen=True)
class Call:
    """One call of a torch function that a layer rule covers."""

    rule: Callable[[Tensor], Rule]  # of the input, once that has a row an example
    names: dict[int, str]  # the covered parameters, by the id of the tensor that the rule pairs with each
    output: GradientEdge  # stays put if the model then changes the output in place
    output_shape: tuple[int, ...]
    input: Tensor
    version: int  # of the input, to notice a later change in place
    by_vector: bool  # whether it treats each vector along the last axis alike, so that any axis may be the examples


@dataclass(frozen=True)
class RecordedPass:
    """A recorded forward pass."""

    output: Tensor  # all of the model's
    classes: list[int] | None  # its columns that enter the softmax
    logits: Tensor  # those columns
    calls: list[Call]  # with only the names that a rule covers
    uncovered: dict[str, str]  # the other parameters that the logits depend on, and why
    keeps_rows: bool  # whether it is certain that the model routes no example to another's rows
    channels_last: bool  # whether we gave a convolution its input in that memory format


class Recorder(TorchFunctionMode):
    """Collects a `Call` for each use of a parameter that has a layer rule."""

    def __init__(self, parameters: Mapping[str, Tensor], examples: int, channels_last: bool) -> None:
        super().__init__()
        self.names = {id(p): name for name, p in parameters.items()}
        self.examples = examples
        self.channels_last = channels_last
        self.converted = False
        self.calls: list[Call] = []
        # Tensors made from one parameter, by id. Each is kept, so that its id is not used again.
        self.transposed: dict[int, tuple[Tensor, Tensor]] = {}  # with the parameter
        self.looked_up: dict[int, tuple[Tensor, Callable[[Tensor], Rule], Tensor, int]] = {}  # rule, indices, version

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is ATTENTION:
            with self:
                return OPEN_ATTENTION(*args, **kwargs)
        if func in TRANSPOSES and id(args[0]) in self.names and args[0].ndim == 2:
            output = func(*args)
            self.transposed[id(output)] = output, args[0]
            return output
        if func in RULES:
            input = args[0] if args else kwargs["input"]
            if self.channels_last and func is F.conv2d and self.gains_from_channels_last(*args):
                input = input.to(memory_format=torch.channels_last)
                args = (input, *args[1:])
                self.converted = True
            rest = args[1:]
            options = {key: value for key, value in kwargs.items() if key != "input"}

            def rule(x: Tensor) -> Rule:
                return RULES[func](x, *rest, **options)

            if func is F.embedding and input.shape[:1] != (self.examples,):  # positions, which the batch shares
                output = func(*args, **kwargs)
                self.looked_up[id(output)] = output, rule, input, output._version
                return output
            by_vector = func is F.linear or (func is F.layer_norm and len(args) > 1 and len(args[1]) == 1)
            return self.record(func, args, kwargs, input, rule, by_vector)
        if not kwargs and all(isinstance(value, Tensor) for value in args):
            if (func in PRODUCTS and len(args) == 2) or (func is torch.addmm and len(args) == 3):
                *bias, input, weight = args
                return self.product(func, args, input, weight, *bias)
            if func in SUMS and len(args) == 2:
                return self.sum(func, *args)
        return func(*args, **kwargs)

    def gains_from_channels_last(self, input: Any = None, weight: Any = None, *options: Any) -> bool:
        """Whether a convolution with these positional arguments is faster with the channels last."""
        frozen = isinstance(weight, Tensor) and not weight.requires_grad
        return (frozen or id(weight) in self.names) and input.ndim == 4 and len(weight) > FEW_CHANNELS

    def product(self, func: Any, args: Any, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        """input @ W.t() is a linear layer, and so is input @ W."""
        if id(weight) in self.transposed:
            original = self.transposed[id(weight)][1]
            return self.record(func, args, {}, input, partial(rules.linear, weight=original, bias=bias), True, weight)
        return self.record(func, args, {}, input, partial(rules.product, weight=weight, bias=bias), True)

    def sum(self, func: Any, *args: Tensor) -> Tensor:
        """A bias, or something looked up, that is added to every example."""
        for term, input in (args[::-1], args):
            if id(term) not in self.names and id(term) not in self.looked_up:
                continue
            if not input.ndim or torch.broadcast_shapes(input.shape, term.shape) != input.shape:
                continue
            if id(term) in self.names:
                return self.record(func, args, {}, input, partial(rules.shift, bias=term), term.ndim == 1)
            if self.looked_up[id(term)][3] == term._version:
                _, rule, indices, _ = self.looked_up[id(term)]
                shared = partial(rules.shared_embedding, rule=rule, indices=indices, shape=term.shape)
                return self.record(func, args, {}, input, shared, False, term)
        return func(*args)

    def record(
        self, func: Any, args: Any, kwargs: Any, input: Tensor, rule: Any, by_vector: bool, made: Tensor | None = None
    ) -> Tensor:
        """Make the call, and note it. `made` is an argument that was made from one of the rule's parameters."""
        names = {id(p): self.names[id(p)] for p, _ in rule(input) if id(p) in self.names}
        values = [*args, *kwargs.values()]
        ours = {i for i, value in enumerate(values) if id(value) in self.names or (made is not None and value is made)}
        if not names or len(ours) != len(names):  # or a parameter is also, say, the call's input
            return func(*args, **kwargs)
        values = [value.detach().requires_grad_() if i in ours else value for i, value in enumerate(values)]
        output = func(*values[: len(args)], **dict(zip(kwargs, values[len(args) :], strict=True)))
        if output.requires_grad:
            if output._is_view():  # changing a view in place would route the gradient around it
                output = output.clone()
            edge = get_gradient_edge(output)
            self.calls.append(Call(rule, names, edge, output.shape, input, input._version, by_vector))
        return output


def record(classifier: Classifier, x: Any, allowed: Collection[str], channels_last: bool = False) -> RecordedPass:
    """One forward pass. A rule stays for an allowed parameter that is used once.

    channels_last: give 2-D convolutions their input in that memory format, which the later layers then keep.
        On a CPU that speeds up the model and the rules alike.
    """
    parameters = classifier.parameters
    try:
        with Recorder({name: parameters[name] for name in allowed}, len(x), channels_last) as recorder:
            output, logits = classifier.output_and_logits(x)
    except RuntimeError:
        if not recorder.converted:
            raise
        return record(classifier, x, allowed)  # the model needs the usual format, as x.view(len(x), -1) does
    nodes = nodes_of(output)
    uses = Counter(name for call in recorder.calls for name in call.names.values())
    in_graph = leaves(nodes)
    uncovered = {name: "no layer rule covers how it is used" for name, p in parameters.items() if id(p) in in_graph}
    uncovered |= {name: "it is used more than once" for name, count in uses.items() if count > 1 or name in uncovered}
    calls = []
    for call in recorder.calls:
        names = {key: name for key, name in call.names.items() if name not in uncovered}
        if call.input._version != call.version:
            uncovered |= dict.fromkeys(names.values(), "its layer's input is later changed in place")
        elif names and call.output.node in nodes:
            calls.append(replace(call, names=names))
    return RecordedPass(output, classifier.classes, logits, calls, uncovered, keeps_rows(nodes), recorder.converted)
