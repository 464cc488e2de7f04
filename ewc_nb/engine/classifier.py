"""A user's model, seen as a function from a batch of inputs to the logits of the classes that matter.

Whatever would make the Fisher wrong without an error of its own is refused here, with the cause and the remedy.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass, replace
from functools import cached_property
from os import PathLike
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ewc_nb.engine import batches, calling, inputs
from ewc_nb.engine.estimators import Fisher, check_count
from ewc_nb.engine.graphs import kind, last_steps, leaves, nodes_of
from ewc_nb.engine.inputs import LABEL_KEYS, Chunk, Unpack, count_rows, fields_of, take, tensors_in
from ewc_nb.engine.rounding import all_finite, at_least_float32, tolerance

Forward = Callable[[Any, Any], Any]

LINEAR = ("Addmm", "Mm")
TO_PYTHON = ("item", "tolist", "numpy", "__bool__", "__float__")


def check_classes(classes: Iterable[int] | Tensor | None) -> list[int] | None:
    """The user's `classes` as a list."""
    if classes is None:
        return None
    if not isinstance(classes, Iterable):
        raise TypeError(f"classes must list output columns, such as [0, 1], not {classes!r}.")
    listed = classes.tolist() if isinstance(classes, Tensor) else classes
    columns = [check_count("Each entry of classes", c, least=0) for c in listed]
    if len(columns) < 2 or len(set(columns)) < len(columns):
        raise ValueError(f"classes must name at least two output columns, each once, not {columns}.")
    return columns


def are_probabilities(t: Tensor, slack: float) -> bool:
    """Whether no entry is negative, and those along the last axis sum to 1."""
    sums = t.detach().float().sum(-1)
    return bool((t >= 0).all()) and bool(((sums - 1).abs() < slack).all())


class ForwardWatcher(TorchFunctionMode):
    """Sees each operation of a forward pass. Where the model has switched autocast on, it keeps the given precision."""

    def __init__(self, device: torch.device, precision: torch.dtype) -> None:
        super().__init__()
        self.device_type = device.type
        self.precision = precision
        self.autocasts = False
        self.selects = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.is_autocast_enabled(self.device_type):
            self.autocasts = True
            # Not switched off, since the model may rely on it to mix types. Its `with` block restores the setting.
            torch.set_autocast_dtype(self.device_type, self.precision)
        result = func(*args, **kwargs)
        name = getattr(func, "__name__", "")
        if name == "cumsum":
            axes = [value for value in (*args, *kwargs.values()) if isinstance(value, int)]
            self.selects = self.selects or 0 in axes
        elif name == "logical_not":
            pass  # torch's TransformerEncoder does this to its padding mask, after it has made floats of it
        elif args and isinstance(args[0], Tensor) and args[0].is_floating_point():
            results = result if isinstance(result, tuple) else [result]
            decides = any(isinstance(t, Tensor) and not t.is_floating_point() for t in results)
            self.selects = self.selects or decides or name in TO_PYTHON
        return result


@dataclass(frozen=True)
class Classifier:
    """A model, with the arguments of `fisher_diagonal` that say how to call it."""

    model: nn.Module
    classes: list[int] | None = None
    forward: Forward | None = None
    unpack: Unpack | None = None
    positions: bool = False  # whether an example may have logits at many positions
    # What `tried_on` finds:
    shape: tuple[int, ...] = ()  # of one example's output
    autocasts: bool = False  # whether the model switches autocast on, as it does after Trainer(bf16=True)
    selects: bool = False  # whether it compares, ranks or counts values, and so may single out some examples

    @cached_property
    def parameters(self) -> dict[str, Tensor]:
        found: dict[str, Tensor] = {name: p for name, p in self.model.named_parameters() if p.requires_grad}
        if not found:
            raise ValueError("The model has no trainable parameters: none has requires_grad=True.")
        for name, p in found.items():
            if nn.parameter.is_lazy(p):
                raise ValueError(f"The parameter {name} is lazy and has no shape yet. Run the model once first.")
            if p.is_complex():
                raise ValueError(f"The parameter {name} is complex. The Fisher here is for real parameters.")
        return found

    @cached_property
    def device(self) -> torch.device:
        """Where the inputs go: to the first parameter, trainable or not, if the model is split over devices."""
        first_trainable = next(iter(self.parameters.values()))
        return next((p for p in self.model.parameters() if not p.is_meta), first_trainable).device

    def zeros(self) -> Fisher:
        return {name: torch.zeros_like(p, dtype=at_least_float32(p.dtype)) for name, p in self.parameters.items()}

    @cached_property
    def precision(self) -> torch.dtype:
        """The coarsest type among the weights, or float32."""
        types = {p.dtype for p in self.model.parameters() if p.is_floating_point() and p.itemsize > 1}
        return max({torch.float32, *types}, key=lambda dtype: torch.finfo(dtype).eps)

    @cached_property
    def generators(self) -> list[Any]:
        """The Hugging Face models that generate text, among the model and its parts."""
        return [module for module in self.model.modules() if getattr(module, "can_generate", lambda: False)()]

    @cached_property
    def has_decoder(self) -> bool:
        """Whether one of them is an encoder-decoder, such as T5 or BART."""
        return any(getattr(module.config, "is_encoder_decoder", False) for module in self.generators)

    def inputs_and_labels(self, batch: Any) -> Chunk:
        """A batch as (x, y): by the user's `unpack`, or by the usual forms."""
        if self.unpack is not None:
            return self.unpack(batch)
        x, y = batches.inputs_and_labels(batch)
        if isinstance(batch, list | tuple) and y is not None:
            calling.check_tuple(self.model, batch)
            if self.positions:
                check_spare_masks(batch)
        if self.positions and self.has_decoder and isinstance(batch, Mapping) and "labels" in batch:
            return batch, y  # it makes its decoder's inputs from the labels
        return x, y

    def output(self, x: Any) -> Any:
        """All of the model's logits, unchecked. The model gets a copy of x, which it may change in place."""
        copy = inputs.copied_to(self.device, x)
        with ForwardWatcher(self.device, self.precision) if self.autocasts else nullcontext():
            output = self.forward(self.model, copy) if self.forward else calling.call(self.model, copy)
        output = calling.logits_in(output)
        if isinstance(output, Tensor) and output.ndim == 1 and count_rows(x) == 1:
            return output[None]  # the model's own squeeze() took the batch axis
        return output

    def chosen(self, output: Tensor) -> Tensor:
        """The columns that enter the softmax."""
        return output if self.classes is None else output[..., self.classes]

    def checked(self, output: Any, x: Any) -> Tensor:
        """The logits of the chosen classes, or an error that says what is wrong with the output."""
        if not isinstance(output, Tensor):
            raise TypeError(
                f"The model returned a {type(output).__name__}, not logits. "
                "Pass forward=lambda model, x: ... to pick them out."
            )
        if output.ndim < 2 or len(output) != count_rows(x) or (output.ndim > 2 and not self.positions):
            raise ValueError(
                f"The logits must have the shape (batch, classes), but {count_rows(x)} examples gave "
                f"{tuple(output.shape)}. Pass forward=lambda model, x: ... to pool or pick a time step. "
                "For the Fisher of every token or pixel, use the estimator Signs()."
            )
        if output.shape[-1] < 2:
            raise ValueError(
                "The model has a single output column, whose softmax is always 1. If it is the logit of a binary "
                "classifier, before any sigmoid, pass forward=lambda model, x: F.pad(model(x), (1, 0)). "
                "If it is a regression, this Fisher does not apply."
            )
        if self.classes is not None and max(self.classes) >= output.shape[-1]:
            raise ValueError(f"classes names column {max(self.classes)}, but the model has {output.shape[-1]} outputs.")
        if not output.requires_grad:
            raise ValueError("The logits are detached from the parameters. Look for detach() or no_grad().")
        logits = self.chosen(output)
        if not all_finite(logits.detach()):
            if not all(map(all_finite, tensors_in(x))):
                raise ValueError("The inputs are not finite: they hold NaN or infinity.")
            raise FloatingPointError(
                "The logits are not finite (NaN or infinity). Has training diverged? To mask classes, use classes=."
            )
        return logits

    def logits(self, x: Any) -> Tensor:
        """The checked logits of the chosen classes: (examples, classes), or (examples, ..., classes)."""
        return self.checked(self.output(x), x)

    def tried_on(self, x: Any, y: Any) -> Self:
        """This classifier, with what the first examples show. It raises unless its outputs are logits."""
        sources = leaves(node for t in inputs.contents(x) if isinstance(t, Tensor) for node in nodes_of(t))
        for name, p in self.parameters.items():
            if id(p) in sources:
                raise ValueError(
                    f"The inputs were computed from the parameter {name}. Pass the raw inputs, "
                    "and do that step in forward=lambda model, x: ..."
                )
        try:
            with ForwardWatcher(self.device, self.precision) as watcher:
                output = self.output(x)
        except (TypeError, AttributeError, IndexError, KeyError) as error:
            error.add_note(
                f"x was a {type(x).__name__}. To say which part of a batch is x and which the labels, pass "
                "unpack=lambda batch: (x, y). To say how the model takes x, pass forward=lambda model, x: ..."
            )
            raise
        self.checked(output, x)
        if any(kind(node) == "CheckpointFunction" for node in nodes_of(output)):
            raise ValueError(
                "Re-entrant checkpointing hides its parameters' gradients. Pass use_reentrant=False to it."
            )
        check_logits(output)
        hidden = any(isinstance(module, torch.jit.ScriptModule) for module in self.model.modules())
        tried = replace(self, shape=output.shape[1:], autocasts=watcher.autocasts, selects=watcher.selects or hidden)
        if isinstance(x, Tensor) and isinstance(y, Tensor) and self.unpack is None:
            self.check_second_field(y, output)
        if output.ndim > 2 and isinstance(y, Tensor) and self.forward is None:
            tried.check_labels_unused(x, y, output)
        return tried

    def check_second_field(self, y: Tensor, output: Tensor) -> None:
        """In data without labels, a tuple's second field may be a mask or the lengths, which the model should get."""
        like_mask = y.shape != output.shape and calling.is_padding(y)
        no_class = y.ndim == 1 and self.forward is None and bool((y.long() >= output.shape[-1]).any())
        if like_mask or no_class:
            calling.check_spare(self.model, {1: y}, given=calling.arguments_of(self.model)[0][:1])

    def check_labels_unused(self, x: Any, y: Tensor, output: Tensor) -> None:
        """A model that predicts a sequence may need the labels as an input, and yet run without them."""
        names = calling.arguments_of(self.model)[0]
        given = fields_of(x) or dict.fromkeys(names[:1], x)
        classes = y.long().clamp(0, output.shape[-1] - 1)  # its own loss may know no void label
        for key in set(LABEL_KEYS).intersection(names).difference(x if isinstance(x, Mapping) else ()):
            differs = False
            with suppress(Exception):  # with labels it may return only its loss, or want them in another form
                other = self.output(given | {key: classes})
                differs = other.ndim == output.ndim and not torch.allclose(other, output, rtol=0.01, atol=1e-4)
            if differs:
                raise ValueError(
                    f"The model's logits depend on its argument {key!r}, which it would not get. "
                    f"Pass unpack=lambda batch: (x, y), where x is a dict of its arguments that holds {key!r} too."
                )

    def moved(self, x: Any, logits: Tensor, rows: list[int]) -> list[int]:
        """Those of the rows whose logits change when the other rows of x are not with them."""
        alone = self.logits(take(x, rows)).detach()  # not under no_grad, where torch's attention takes another path
        if alone.shape[1:] != logits.shape[1:]:  # positions that the model has trimmed to the longest example
            return []
        logits = logits.detach()
        share = tolerance(logits.dtype if self.precision == torch.float32 else self.precision)
        close = (alone - logits[rows]).abs().flatten(1).amax(1) <= share * logits.abs().max().clamp(min=1)
        return [row for row, same in zip(rows, close.tolist(), strict=True) if not same]

    def check_independent(self, x: Any, logits: Tensor, rows: Iterable[int]) -> None:
        """p(y|x) only exists if an example's logits depend on that example alone. These rows are tried alone."""
        if any(self.moved(x, logits, [row]) for row in rows):
            self.refuse_mixing(x, logits)

    def check_outlier(self, x: Any, logits: Tensor) -> None:
        """Try the chunk's most unusual example alone. If the model may single out examples, try every one again."""
        if len(logits) == 1:
            return
        values = logits.detach().flatten(1)[:, :4096].float()
        self.check_independent(x, logits, [int((values - values.mean(0)).abs().sum(1).argmax())])
        if not self.selects:
            return
        order = torch.randperm(len(logits), generator=torch.Generator().manual_seed(0), device="cpu")
        moved = [row for rows in order.chunk(4) for row in self.moved(x, logits, sorted(rows.tolist()))]
        if len(moved) == 1:
            # Rounding may have tipped a choice between two experts. A limit on the batch also tells its copies apart.
            x = take(x, moved * len(logits))
            logits = self.logits(x)
            moved = self.moved(x, logits, [len(logits) - 1])
        if moved:
            self.refuse_mixing(x, logits)

    def refuse_mixing(self, x: Any, logits: Tensor) -> None:
        """Raise, and say whether chance or the other examples have changed the logits."""
        if self.moved(x, logits, list(range(len(logits)))):
            raise ValueError(
                "The same input gives different logits, even in eval mode. "
                "Look for noise, for state, or for F.dropout without training=self.training."
            )
        raise ValueError(
            "An example's logits depend on the others in its batch, so it has no gradient of its own. Look for a mean "
            "over the batch axis, a missing batch_first=True, or experts that take only so many tokens."
        )

    def check_labels(self, y: Any) -> None:
        """Also where the estimator needs no labels, they show whether the model was trained as a classifier."""
        if y is None or len(self.shape) != 1:
            return
        if not isinstance(y, Tensor):
            names = inputs.has_rows(y) and isinstance(next(iter(y)), str | bytes | PathLike | None)
            fine = names or self.forward is not None  # which may pick one head, of several with a label each
        elif y.ndim and y.numel() == len(y):
            fine = not y.is_floating_point() or bool((y == y.round()).all())
        else:
            of_other_heads = self.forward is not None and not y.is_floating_point() and y.shape[1:] != self.shape
            fine = of_other_heads or (y.ndim == 2 and are_probabilities(y, slack=0.02))
        if not fine:
            raise ValueError(
                "The labels are not one class for each example, and this is the Fisher of a softmax over classes. It "
                "does not apply to a regression. For several yes-or-no labels at once, pass Signs() and forward=lambda "
                "model, x: F.pad(model(x)[..., None], (1, 0)). If that field is not this softmax's label, say what is: "
                "unpack=lambda batch: (x, y), with None for y if there is none."
            )

    def columns(self, y: Any, shape: tuple[int, ...]) -> Tensor:
        """Where each label stands among the chosen classes, for logits of this shape. On the CPU."""
        if y is None:
            raise ValueError("This estimator needs labels, and the data has none. Pass (x, y), or unpack=.")
        try:
            y = torch.as_tensor(y, device="cpu")
        except (TypeError, ValueError, RuntimeError):
            raise ValueError("The labels must be class numbers, one for each example.") from None
        if y.numel() != shape[0]:
            raise ValueError(
                f"The labels must be one class number for each example, but {shape[0]} examples have labels "
                f"of shape {tuple(y.shape)}."
            )
        matches = y.double().reshape(-1, 1) == torch.tensor(self.classes or range(shape[1]), device="cpu")
        strays = y.flatten()[~matches.any(1)]
        if len(strays):
            place = f"outside classes={self.classes}" if self.classes else f"out of range for {shape[1]} outputs"
            raise ValueError(f"The label {strays[0].item()} is {place}. Labels are column numbers of the full output.")
        return matches.int().argmax(1)


def check_logits(output: Tensor) -> None:
    """Raise for probabilities. A linear layer's logits may look like them by chance."""
    last = last_steps(output)[-1]
    squashed = last in ("Softmax", "Sigmoid") and bool(output.min() >= 0) and bool(output.max() <= 1)
    normalized = are_probabilities(output, slack=8 * torch.finfo(output.dtype).eps + 1e-6)
    if squashed or (normalized and last not in (*LINEAR, "Convolution", "AccumulateGrad")):
        raise ValueError(
            "The model's outputs are probabilities, and the Fisher needs logits. Leave out the final softmax or "
            "sigmoid. Or pass forward=lambda model, x: model(x).log() after a softmax, and forward=lambda model, x: "
            "F.pad(model(x).logit(), (1, 0)) after the sigmoid of a binary classifier."
        )


def check_spare_masks(batch: Sequence[Any]) -> None:
    """A tuple's further fields are not used, so none may mask out a position that has a label."""
    y = batch[1]
    for place, t in enumerate(batch[2:], 2):
        fits = isinstance(y, Tensor) and isinstance(t, Tensor) and t.shape == y.shape and calling.is_binary(t)
        if fits and ((t == 0) & (y >= 0) & (y != 255)).any():
            raise ValueError(
                f"The field batch[{place}] may say which positions count. Pass unpack=lambda batch: (x, y)."
            )
