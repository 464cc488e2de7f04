"""Find an anchored parameter and its gradient again, after the model was wrapped, moved or grown."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from ewc_nb.core.penalty import Anchor
from ewc_nb.engine.calling import WRAPPERS
from ewc_nb.engine.rounding import at_least_float32

WRAPPED = "_orig_mod", "_checkpoint_wrapped_module"  # where torch.compile and checkpoint_wrapper keep a module


def plain_modules(module: nn.Module, prefix: str = "") -> Iterator[tuple[str, nn.Module]]:
    """Each module, under each of its names, with the prefix that its parameters would have without any wrappers."""
    yield prefix, module
    for name, child in list(module._modules.items()):  # a copy, since the guard may look from another thread
        if child is not None:
            is_wrapped = name in WRAPPED or isinstance(module, WRAPPERS)
            yield from plain_modules(child, prefix if is_wrapped else f"{prefix}{name}.")


def plain_parameters(model: nn.Module) -> dict[str, Tensor]:
    """The parameters by their plain names, which do not change when the model or a part of it is wrapped."""
    return {
        prefix + name: parameter
        for prefix, module in plain_modules(model)
        for name, parameter in list(module._parameters.items())
        if parameter is not None
    }


def plain_names(model: nn.Module) -> dict[str, str]:
    """From each name in `model.named_parameters()` to the plain one. A tied parameter gets its first."""
    first = {parameter: name for name, parameter in reversed(plain_parameters(model).items())}
    return {name: first[parameter] for name, parameter in model.named_parameters()}


def by_plain_name(model: nn.Module, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """The same tensors, whose keys were the names in `model.named_parameters()`."""
    names = plain_names(model)
    return {names[name]: tensor for name, tensor in tensors.items()}


def follow(parameter: Tensor, name: str, *tables: dict[str, Tensor]) -> None:
    """If the parameter has moved to another device, move each table's entry there too, once."""
    for table in tables:
        if table[name].device != parameter.device:
            with torch.inference_mode(False):
                table[name] = table[name].to(parameter.device, at_least_float32(parameter.dtype))


def fits_into(old: Tensor, new: Tensor) -> bool:
    """Whether a parameter that had the shape of `old` has stayed the same or grown."""
    return new.ndim == old.ndim and all(now >= then for now, then in zip(new.shape, old.shape, strict=True))


def old_part(name: str, new: Tensor, old: Tensor) -> Tensor:
    """A view of the part of `new` that was there before the parameter grew. It has the shape of `old`."""
    if new.shape == old.shape:
        return new
    if not fits_into(old, new):
        raise ValueError(
            f"The parameter {name} has shrunk from {tuple(old.shape)} to {tuple(new.shape)} since it was anchored."
        )
    return new[tuple(slice(size) for size in old.shape)]


def padded(name: str, old: Tensor, like: Tensor) -> Tensor:
    """`old` with the shape, type and device of `like`, and zeros where the parameter has grown."""
    result = torch.zeros_like(like)
    old_part(name, result, old).copy_(old)
    return result


def grown(anchor: Anchor, like: dict[str, Tensor]) -> Anchor:
    """The same quadratic, for parameters that have grown to the shapes in `like`. Their new entries have F = 0."""
    fisher = dict(anchor.fisher)
    theta = dict(anchor.theta)
    for name in fisher.keys() & like.keys():
        fisher[name] = padded(name, fisher[name], like[name])
        theta[name] = padded(name, theta[name], like[name])
    return Anchor(fisher, theta, anchor.constant)


# Sparse gradients must stay sparse when the penalty's is added, since SparseAdam refuses dense ones


def sparse_parameters(model: nn.Module) -> set[Tensor]:
    """The weights of embeddings with sparse=True. One that is tied to another kind of layer has a dense gradient."""
    sparse: set[Any] = set()
    dense: set[Any] = set()
    for _, module in plain_modules(model):
        is_sparse = isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.sparse
        (sparse if is_sparse else dense).update(module._parameters.values())
    return sparse - dense


class SparseGradient(torch.autograd.Function):
    """The identity. Its gradient lists only the rows that are not zero."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor) -> Tensor:
        return weight.view_as(weight)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return grad.to_sparse(1)


@contextmanager
def gradient_of(parameter: Tensor, sparse: bool) -> Iterator[Tensor]:
    """A dense tensor of the parameter's shape. What is added to it ends up in `.grad`, in the layout that this has.

    sparse: the layout to give a parameter that has no gradient yet.
    """
    if parameter.grad is None:
        zeros = torch.zeros_like(parameter)
        parameter.grad = zeros.to_sparse(1) if sparse else zeros
    if parameter.grad.is_sparse:
        added = torch.zeros_like(parameter)
        yield added
        parameter.grad = parameter.grad + added.to_sparse(parameter.grad.sparse_dim())
    else:
        yield parameter.grad
