"""A user's model, seen as a function from a batch of inputs to the logits of the classes that matter."""

from collections.abc import Iterable
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree

from ewc_nb.engine.calling import Forward, call, logits_in
from ewc_nb.engine.estimators import Fisher, check_count
from ewc_nb.engine.inputs import Column, Inputs, Unpack, count_rows, tensors_in
from ewc_nb.engine.rounding import all_finite, at_least_float32, tolerance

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

    @cached_property
    def dtype(self) -> torch.dtype:
        """The type that a NumPy array of floats gets."""
        return at_least_float32(next(iter(self.parameters.values())).dtype)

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

    def copied(self, x: Any) -> Any:
        """The inputs with a copy of every tensor on the model's device, also of those in a Column."""
        if isinstance(x, Tensor):
            return x.to(self.device, copy=True)
        if isinstance(x, Column):
            return Column(self.copied(list(x)))
        return pytree.tree_map_only((Tensor, Column), self.copied, x)

    def output(self, x: Inputs) -> Any:
        """All of the model's logits, unchecked. The model gets a copy of x, which it may change in place."""
        copy = self.copied(x)
        with ForwardWatcher(self.device, self.precision) if self.autocasts else nullcontext():
            output = call(self.model, copy, self.forward)
        output = logits_in(output)
        if isinstance(output, Tensor) and output.ndim == 1 and count_rows(x) == 1:
            return output[None]  # the model's own squeeze() took the batch axis
        return output

    def chosen(self, output: Tensor) -> Tensor:
        """The columns that enter the softmax."""
        return output if self.classes is None else output[..., self.classes]

    def checked(self, output: Any, x: Inputs) -> Tensor:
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

    def output_and_logits(self, x: Inputs) -> tuple[Tensor, Tensor]:
        """All of the model's logits, and the checked ones of the chosen classes."""
        output = self.output(x)
        return output, self.checked(output, x)

    def logits(self, x: Inputs) -> Tensor:
        """The checked logits of the chosen classes: (examples, classes), or (examples, ..., classes)."""
        return self.checked(self.output(x), x)

    def moved(self, x: Inputs, logits: Tensor, rows: list[int]) -> list[int]:
        """Those of the rows whose logits change when the other rows of x are not with them."""
        alone = self.logits(x[rows]).detach()  # not under no_grad, where torch's attention takes another path
        if alone.shape[1:] != logits.shape[1:]:  # positions that the model has trimmed to the longest example
            return []
        logits = logits.detach()
        share = tolerance(logits.dtype if self.precision == torch.float32 else self.precision)
        close = (alone - logits[rows]).abs().flatten(1).amax(1) <= share * logits.abs().max().clamp(min=1)
        return [row for row, same in zip(rows, close.tolist(), strict=True) if not same]

    def check_independent(self, x: Inputs, logits: Tensor, rows: Iterable[int]) -> None:
        """p(y|x) only exists if an example's logits depend on that example alone. These rows are tried alone."""
        if any(self.moved(x, logits, [row]) for row in rows):
            self.refuse_mixing(x, logits)

    def check_outlier(self, x: Inputs, logits: Tensor) -> None:
        """Try the chunk's most unusual example alone. If the model may single out examples, try every one again."""
        if len(logits) == 1:
            return
        values = logits.detach().flatten(1)[:, :4096].float()
        self.check_independent(x, logits, [int((values - values.mean(0)).abs().sum(1).argmax())])
        if not self.selects:
            return
        order = torch.randperm(len(logits), generator=torch.Generator().manual_seed(0), device="cpu")
        found = [row for rows in order.chunk(4) for row in self.moved(x, logits, sorted(rows.tolist()))]
        if len(found) == 1:
            # Rounding may have tipped a choice between two experts. A limit on the batch also tells its copies apart.
            x = x[found * len(logits)]
            logits = self.logits(x)
            found = self.moved(x, logits, [len(logits) - 1])
        if found:
            self.refuse_mixing(x, logits)

    def refuse_mixing(self, x: Inputs, logits: Tensor) -> None:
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

    def columns(self, y: Inputs | None, shape: tuple[int, ...]) -> Tensor:
        """Where each label stands among the chosen classes, for logits of this shape. On the CPU."""
        if y is None:
            raise ValueError("This estimator needs labels, and the data has no class numbers. Pass (x, y), or unpack=.")
        if not isinstance(y, Tensor):
            raise ValueError("The labels must be class numbers, one for each example. Pick them with unpack=.")
        y = y.cpu()
        if y.ndim == 2 and y.shape[1:] == self.shape:
            if not (((y == 0) | (y == 1)).all() and (y.sum(1) == 1).all()):
                raise ValueError(
                    "This estimator needs each example's true class, and these soft labels are not one-hot. "
                    "To take the likeliest, pass y.argmax(1). EXACT, SAMPLE and SIGNS need no labels."
                )
            y = y.int().argmax(1)
        if y.numel() != shape[0]:
            raise ValueError(
                f"The labels must be one class number for each example, or one-hot over all the model's outputs, but "
                f"{shape[0]} examples have labels of shape {tuple(y.shape)}."
            )
        matches = y.double().reshape(-1, 1) == torch.tensor(self.classes or range(shape[1]), device="cpu")
        strays = y.flatten()[~matches.any(1)]
        if len(strays):
            place = f"outside classes={self.classes}" if self.classes else f"out of range for {shape[1]} outputs"
            raise ValueError(f"The label {strays[0].item()} is {place}. Labels are column numbers of the full output.")
        return matches.int().argmax(1)
