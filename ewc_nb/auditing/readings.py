"""A model and data on which a Fisher function gives itself away.

The model is linear, and each example has an input feature that no other has. That feature's weights get a
gradient from this example alone, however the function batches, shuffles or picks. Other features are shared
on purpose, to show whose gradients were added before the square.
"""

import copy
import io
from collections.abc import Callable
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

from ewc_nb.engine.functions import by_name
from ewc_nb.engine.isolation import differentiable, seeded

CLASSES = 3  # with two, the squares of every label have the same pattern
EXAMPLES = 1280  # in the largest reading
STAND_INS = 256  # examples that stand for a larger data set
SMALL = 2.0**-14  # inputs so small that no sensible cap touches their squares
PARTNERS = 3  # examples that share a feature with each of the others
LADDER = 4.0 ** torch.arange(-7, 15, device="cpu")  # inputs of growing size, which run into any cap


class ModeGate(nn.Dropout):
    """Passes the last feature in train mode only. A Dropout, for code that switches those off by type."""

    def forward(self, input: Tensor) -> Tensor:
        return input if self.training else torch.cat([input[..., :-1], 0 * input[..., -1:]], -1)


@dataclass(frozen=True)
class Reading:
    """What a function returned for one data set. Tables have a row for each example and a column for each class."""

    p: Tensor
    y: Tensor
    batch_size: int
    own: Tensor  # at each example's own feature
    pairs: Tensor  # PARTNERS tables, at the feature that example i shares with example k
    shared: Tensor  # at features that all examples have, one row for each size of input
    blank: Tensor  # at a feature that is always zero
    eval_mode: bool
    changes: tuple[str, ...]


def clear_before_each_backward(model: nn.Module) -> None:
    """Make the model clear its gradients itself, as if the caller never forgot zero_grad()."""
    for p in model.parameters():
        p.register_hook(lambda gradient, p=p: setattr(p, "grad", None))


def run_on(function: Callable[..., Any], model: nn.Module, loader: DataLoader[Any]) -> Tensor:
    """What the function returns for the linear layer's weights, with the shape (features, classes)."""
    before = copy.deepcopy(model)
    with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):  # its progress bars are not our news
        result = function(model, loader)
    return by_name(result, before, "It")["1.weight"].T.cpu().double()


def share_used(function: Callable[..., Any], count: int) -> float:
    """About which share of a data set of this size it uses. Only some examples, evenly spread, have a feature."""
    x = torch.zeros(count, STAND_INS + 2)
    x[:, STAND_INS:] = SMALL  # so that no example's gradient is zero
    x[((torch.arange(STAND_INS) + 0.5) * count / STAND_INS).long(), torch.arange(STAND_INS)] = SMALL
    with seeded(0), differentiable(torch.device("cpu")):
        model = nn.Sequential(ModeGate(), nn.Linear(STAND_INS + 2, CLASSES, bias=False))
        fisher = run_on(function, model, DataLoader(TensorDataset(x, torch.arange(count) % CLASSES), 32))
    return float(fisher[:STAND_INS].any(1).double().mean())


def take_reading(function: Callable[..., Any], count: int, batch_size: int, ladder: bool = False) -> Reading:
    """Call the function on `count` made-up examples. With `ladder`, the shared inputs come in growing sizes."""
    generator = torch.Generator().manual_seed(count)
    # Each example gets three unequal probabilities, in a random order.
    top = 0.55 + 0.25 * torch.rand(count, 1, generator=generator)
    p = torch.cat([top, 0.65 * (1 - top), 0.35 * (1 - top)], 1)
    p = p.gather(1, torch.rand(count, CLASSES, generator=generator).argsort(1))
    y = torch.randint(CLASSES, (count,), generator=generator)  # unrelated to p, so that the two can be told apart
    own = torch.eye(count)
    pairs = [own.index_fill(0, torch.tensor([k]), 1.0) for k in range(PARTNERS)]
    sizes = LADDER if ladder else torch.tensor([SMALL])
    shared = sizes.expand(count, -1)
    blank_and_gated = torch.tensor([[0, SMALL]] * count)  # one is always zero, and ModeGate switches the other
    x = torch.cat([SMALL * torch.cat([own, *pairs], 1), shared, blank_and_gated], 1)
    head = nn.Linear(x.shape[1], CLASSES, bias=False)
    with torch.no_grad():
        head.weight.zero_()
        head.weight[:, :count] = p.log().T / SMALL  # so that the model predicts p
    model = nn.Sequential(ModeGate(), head)  # in train mode, as after a training loop
    before = head.weight.detach().clone()
    fisher = run_on(function, model, DataLoader(TensorDataset(x, y.clone()), batch_size))
    changes = {
        "changes the weights": not torch.equal(head.weight.cpu(), before),
        "leaves gradients in .grad": head.weight.grad is not None and bool(head.weight.grad.any()),
        "leaves the model in eval mode": not all(module.training for module in model.modules()),
    }
    tables = (fisher[: (1 + PARTNERS) * count] / SMALL**2).view(-1, count, CLASSES)
    return Reading(
        p.double(),
        y,
        batch_size,
        own=tables[0],
        pairs=tables[1:],
        shared=fisher[(1 + PARTNERS) * count : -2],
        blank=fisher[-2],
        eval_mode=bool((fisher[-1] == fisher[-2]).all()),
        changes=tuple(change for change, happened in changes.items() if happened),
    )


def take_readings(function: Callable[..., Any]) -> list[Reading]:
    """Two sizes of data and batch tell a constant from a normaliser. The third reading looks for a cap."""
    with seeded(0), differentiable(torch.device("cpu")):
        return [
            take_reading(function, EXAMPLES, 32),
            take_reading(function, 512, 16),
            take_reading(function, 256, 16, ladder=True),
        ]
