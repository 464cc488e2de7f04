"""The task loss's gradient for many runs at once. Every tensor has the runs as its first axis.

`mask` is 0 for the task's classes and −∞ for the others, which takes them out of the softmax.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import scipy.sparse
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ewc_nb.experiments.data import Data
from ewc_nb.experiments.presets import CLASSES

Weights = dict[str, Tensor]
relu_backward = torch.ops.aten.threshold_backward.default  # one pass, where δ · (h > 0) takes three


@dataclass(frozen=True)
class Backprop:
    fetch: Callable[[Tensor], Any]  # a batch, from its row numbers
    add: Callable[[Any, Tensor, list[Tensor]], None]  # add(batch, mask, g) adds the batch's gradient to g


def is_mlp(model: nn.Module) -> bool:
    return all(isinstance(layer, nn.Linear | nn.ReLU) for layer in model.children())


@lru_cache(maxsize=1)
def sparse_rows(data: Data) -> scipy.sparse.csr_array | None:
    """Four in five MNIST pixels are blank, and on a CPU skipping them halves the first layer's cost."""
    x = data.train[0]
    if x.device.type != "cpu" or x[:1000].count_nonzero() > x[:1000].numel() / 4:
        return None
    return scipy.sparse.csr_array(x.numpy())


def bags(matrix: Any) -> list[Tensor]:
    return [torch.from_numpy(part) for part in (matrix.indices, matrix.indptr, matrix.data)]


def sparse_product(rows: list[Tensor], dense: Tensor) -> Tensor:
    """rows @ dense[0]. An embedding bag does it three times as fast as torch's sparse product."""
    columns, offsets, values = rows
    return F.embedding_bag(
        columns, dense[0], offsets, mode="sum", per_sample_weights=values, include_last_offset=True
    )[None]


def mlp_backprop(theta: Weights, data: Data) -> Backprop:
    """Backpropagation written out as batched matrix products. Weights are runs × inputs × outputs."""
    weights, biases = list(theta.values())[::2], [b[:, None] for b in list(theta.values())[1::2]]
    x, y = data.train
    runs, onehot = len(weights[0]), torch.eye(CLASSES, dtype=x.dtype, device=x.device)
    sparse = sparse_rows(data) if runs == 1 else None

    def fetch(rows: Tensor) -> tuple[Any, Any, Tensor]:
        if sparse is None:
            inputs = x[rows].expand(runs, -1, -1)
            return inputs, inputs.mT, onehot[y[rows]]
        pixels = sparse[rows.numpy()]
        return bags(pixels), bags(pixels.tocsc()), onehot[y[rows]]

    def add(batch: tuple[Any, Any, Tensor], mask: Tensor, g: list[Tensor]) -> None:
        inputs, transposed, target = batch
        z = torch.bmm(inputs, weights[0]) if sparse is None else sparse_product(inputs, weights[0])
        hidden = []
        for bias, weight in zip(biases, weights[1:], strict=False):
            hidden.append(z.add_(bias).relu_())
            z = torch.bmm(hidden[-1], weight)
        delta = z.add_(biases[-1] + mask).softmax(2).sub_(target).div_(len(target))
        for k in range(len(hidden), 0, -1):
            g[2 * k].baddbmm_(hidden[k - 1].mT, delta)
            g[2 * k + 1].add_(delta.sum(1))
            delta = relu_backward(torch.bmm(delta, weights[k].mT), hidden[k - 1], 0)
        if sparse is None:
            g[0].baddbmm_(transposed, delta)
        else:
            g[0].add_(sparse_product(transposed, delta))
        g[1].add_(delta.sum(1))

    return Backprop(fetch, add)


def autograd_backprop(model: nn.Module, theta: Weights, buffers: Weights, data: Data) -> Backprop:
    """For any network. vmap turns the runs' convolutions into one grouped convolution."""
    x, y = data.train
    runs = len(next(iter(theta.values())))
    # A single run skips vmap and its cost. The leaves share their memory with the stack.
    leaves = {name: (t if runs > 1 else t[0]).detach().requires_grad_() for name, t in theta.items()}
    state = leaves | {name: t if runs > 1 else t[0] for name, t in buffers.items()}

    def add(rows: Tensor, mask: Tensor, g: list[Tensor]) -> None:
        images = x[rows]

        def forward(one_run: Weights) -> Tensor:
            return torch.func.functional_call(model, one_run, (images,), tie_weights=False)

        with torch.enable_grad():
            logits = (torch.func.vmap(forward) if runs > 1 else forward)(state) + mask
            loss = F.cross_entropy(logits.view(-1, CLASSES), y[rows].repeat(runs), reduction="sum") / len(
                rows
            )
            found = torch.autograd.grad(loss, list(leaves.values()))
        torch._foreach_add_(g, [new if runs > 1 else new[None] for new in found])

    return Backprop(lambda rows: rows, add)
