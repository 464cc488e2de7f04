"""What floating-point numbers can and cannot hold."""

import torch
from torch import Tensor


def at_least_float32(dtype: torch.dtype) -> torch.dtype:
    """The type to square in: squares of half-precision gradients underflow and overflow."""
    return torch.promote_types(dtype, torch.float32)


def all_finite(x: Tensor) -> bool:
    """Whether x holds no NaN and no infinity. The sum is the quicker test, but it may overflow."""
    return not x.is_floating_point() or bool(x.sum().isfinite()) or bool(x.isfinite().all())


def tolerance(dtype: torch.dtype) -> float:
    """A relative difference that rounding can explain."""
    return min(0.1, 3 * torch.finfo(dtype).eps ** 0.5)
