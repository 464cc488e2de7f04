"""Train many runs of one seed side by side: the same batches, but each run its own weights and penalty.

Every tensor here has the runs as its first axis. `mask` is 0 for the task's classes and −∞ for the others, which takes
them out of the softmax.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.optim.adam import adam

from ewc_nb.core.tasks import Task, class_positions
from ewc_nb.engine.inputs import map_tensors
from ewc_nb.experiments.models import SmallCNN

Weights = dict[str, Tensor]
Backprop = Callable[[Tensor, Tensor, Tensor, list[Tensor]], None]  # (x, y, mask, g): adds the gradient to g
Tick = Callable[[int], None]  # told how many more training steps are done, over all runs; may raise to stop


# The logits, and the task loss's gradient


def is_mlp(model: nn.Module) -> bool:
    """Whether it is Linear, ReLU, ..., Linear, with nothing shared, frozen or hooked: the products below assume it."""
    if type(model) is not nn.Sequential:
        return False
    linear_layers = len(model) // 2 + 1
    alternates = [type(layer) for layer in model] == ([nn.Linear, nn.ReLU] * linear_layers)[:-1]
    parameters = list(model.parameters())
    all_train = len(parameters) == 2 * linear_layers and all(p.requires_grad for p in parameters)
    hooked = any(m._forward_hooks or m._forward_pre_hooks or m._backward_hooks for m in model.modules())
    return alternates and all_train and not hooked


def mlp_layers(theta: Weights) -> tuple[list[Tensor], list[Tensor]]:
    """The weights (runs × inputs × outputs) and the biases (runs × 1 × outputs)."""
    tensors = list(theta.values())
    return tensors[::2], [bias[:, None] for bias in tensors[1::2]]


def mlp_forward(weights: list[Tensor], biases: list[Tensor], x: Tensor) -> list[Tensor]:
    """Each layer's input, and last the logits: runs × examples × width."""
    values = [x.expand(len(weights[0]), -1, -1)]
    for weight, bias in zip(weights, biases, strict=True):
        output = torch.bmm(values[-1], weight).add_(bias)
        values.append(output if weight is weights[-1] else output.relu_())
    return values


def through_layer(delta: Tensor, weight: Tensor, inputs: Tensor) -> Tensor:
    """From δ at a layer's output to δ before the ReLU that gave its inputs: δWᵀ · (inputs > 0)."""
    delta = torch.bmm(delta, weight.mT)
    return torch.ops.aten.threshold_backward.grad_input(delta, inputs, 0, grad_input=delta)


def mlp_backprop(theta: Weights) -> Backprop:
    """Backpropagation written out as batched matrix products."""
    weights, biases = mlp_layers(theta)
    onehot = torch.eye(weights[-1].shape[-1], dtype=weights[0].dtype, device=weights[0].device)

    def add(x: Tensor, y: Tensor, mask: Tensor, g: list[Tensor]) -> None:
        *inputs, logits = mlp_forward(weights, biases, x)
        # With the examples last, a CPU's softmax is several times as fast.
        p = logits.add_(mask).mT.softmax(1)  # runs × outputs × examples
        delta = p.sub_(onehot.index_select(1, y)).div_(len(y)).mT  # the loss's gradient at the logits
        for k in reversed(range(len(weights))):
            g[2 * k].baddbmm_(inputs[k].mT, delta)
            g[2 * k + 1].add_(delta.sum(1))
            if k:
                delta = through_layer(delta, weights[k], inputs[k])

    return add


def cnn_logits(model: nn.Module, state: Weights, x: Tensor, calls: list[tuple[str, Tensor, Tensor]]) -> Tensor:
    """The logits of a SmallCNN. Its runs lie side by side as channels, which is faster than vmap on a CPU.

    calls: gets the name, the input and the output of each layer that has parameters.
    """

    def noted(name: str, inputs: Tensor, output: Tensor) -> Tensor:
        calls.append((name, inputs.detach(), output))
        return output

    runs = len(next(iter(state.values())))
    groups = 1  # the first layer's input is the same for all
    for i, layer in model.named_children():
        if isinstance(layer, nn.Sequential):
            weight = state[f"{i}.0.weight"].flatten(0, 1).contiguous(memory_format=torch.channels_last)
            norm = (state[f"{i}.1.{key}"].flatten() for key in ("running_mean", "running_var", "weight", "bias"))
            x = noted(f"{i}.0", x, F.conv2d(x, weight, stride=2, padding=1, groups=groups))
            x = noted(f"{i}.1", x, F.batch_norm(x, *norm, training=model.training))  # type: ignore[misc,arg-type]
            groups = runs
        elif isinstance(layer, nn.Flatten):
            x = x.unflatten(1, (runs, -1)).transpose(0, 1).flatten(2)  # runs × examples × features
        elif isinstance(layer, nn.Linear):
            x = noted(i, x, torch.bmm(x, state[f"{i}.weight"].mT) + state[f"{i}.bias"][:, None])
        else:
            x = x.relu()
    return x


def module_logits(model: nn.Module, state: Weights, x: Tensor) -> Tensor:
    """The logits of a preset's convolutional network, from its stacked parameters and buffers."""
    if isinstance(model, SmallCNN):
        return cnn_logits(model, state, x, calls=[])

    def forward(one_run: Weights) -> Tensor:
        return torch.func.functional_call(model, one_run, (x,), tie_weights=False)

    if len(next(iter(state.values()))) == 1:  # a single run skips vmap and its cost
        return forward({name: t.squeeze(0) for name, t in state.items()})[None]
    # Under vmap, cuDNN's BatchNorm fails on images that have their channels last, as the readers give them.
    x = x.clone(memory_format=torch.contiguous_format)
    return torch.func.vmap(forward)(state)


def autograd_backprop(model: nn.Module, theta: Weights, buffers: Weights) -> Backprop:
    """Backpropagation by autograd, for a convolutional network."""
    leaves = {name: t.detach().requires_grad_() for name, t in theta.items()}  # they share the stack's memory

    def add(x: Tensor, y: Tensor, mask: Tensor, g: list[Tensor]) -> None:
        with torch.enable_grad():
            logits = module_logits(model, leaves | buffers, x) + mask
            loss = F.cross_entropy(logits.flatten(0, 1), y.repeat(len(logits)), reduction="sum") / len(y)
            found = torch.autograd.grad(loss, list(leaves.values()))
        torch._foreach_add_(g, found)

    return add


# The stack


@dataclass(frozen=True)
class Stack:
    """All runs' parameters lie in one vector, so that the penalty and Adam take three operators for any network.

    Training changes the tensors in place.
    """

    runs: int
    shapes: dict[str, torch.Size]  # of one run's parameters
    weights: Tensor
    mean: Tensor  # Adam's two moments, and its count of steps
    variance: Tensor
    step: Tensor
    stiffness: Tensor  # λ · F, summed over the tasks so far
    buffers: Weights  # runs × shape

    def by_name(self, vector: Tensor) -> Weights:
        """Views of one of the vectors: runs × shape for each parameter."""
        sizes = [self.runs * shape.numel() for shape in self.shapes.values()]
        parts = vector[: sum(sizes)].split(sizes)
        return {name: part.view(-1, *shape) for (name, shape), part in zip(self.shapes.items(), parts, strict=True)}

    @property
    def theta(self) -> Weights:
        return self.by_name(self.weights)

    def to(self, device: torch.device | str) -> Self:
        moved = map_tensors(lambda t: t.to(device), vars(self))
        return type(self)(**moved | {"shapes": self.shapes})  # a pytree gives a torch.Size back as a tuple

    def repeated(self, runs: int) -> Self:
        """Copies of a one-run stack."""
        vectors = {
            key: as_vector(t.expand(runs, *t.shape[1:]) for t in self.by_name(getattr(self, key)).values())
            for key in ("weights", "mean", "variance", "stiffness")
        }
        buffers = {name: torch.cat([b] * runs) for name, b in self.buffers.items()}
        return replace(self, runs=runs, step=self.step.clone(), buffers=buffers, **vectors)  # type: ignore[arg-type]


def as_vector(tensors: Iterable[Tensor]) -> Tensor:
    """The tensors as one vector, padded to whole SIMD registers, since a CPU rounds the last few entries otherwise."""
    parts = [t.flatten() for t in tensors]
    return torch.cat([*parts, parts[0].new_zeros(-sum(map(len, parts)) % 64)])


def swap_layout(model: nn.Module, stacked: Tensor) -> Tensor:
    """Convert between a module's layout and a stack's, which keeps an MLP's weights as runs × inputs × outputs."""
    return stacked.mT if stacked.ndim == 3 and is_mlp(model) else stacked


def stack_of(model: nn.Module) -> Stack:
    """A stack of one run, with the model's weights and a new optimizer."""
    theta = {name: swap_layout(model, p.detach()[None])[0] for name, p in model.named_parameters()}
    weights = as_vector(theta.values())
    return Stack(
        runs=1,
        shapes={name: t.shape for name, t in theta.items()},
        weights=weights,
        mean=torch.zeros_like(weights),
        variance=torch.zeros_like(weights),
        step=torch.zeros((), dtype=torch.float32, device=weights.device),  # as CUDA's fused Adam reads it
        stiffness=torch.zeros_like(weights),
        buffers={name: b[None].clone() for name, b in model.named_buffers()},
    )


@torch.no_grad()
def load_run(model: nn.Module, stack: Stack, run: int) -> None:
    """Copy one run's weights and buffers into the model."""
    for p, stacked in zip(model.parameters(), stack.theta.values(), strict=True):
        p.copy_(swap_layout(model, stacked)[run])
    for name, b in model.named_buffers():
        b.copy_(stack.buffers[name][run])


def moment_in_stack(model: nn.Module, stack: Stack, run: int) -> Weights:
    """One run's second moment in Adam, with its bias corrected, by parameter name."""
    moments = stack.by_name(stack.variance / (1 - 0.999**stack.step))
    return {name: swap_layout(model, v)[run] for name, v in moments.items()}


@torch.no_grad()
def train_stack(model: nn.Module, stack: Stack, task: Task, indices: Tensor, lr: float, tick: Tick) -> None:
    """Train one task, anchored at the weights that it starts from. No step reads a value back, so no GPU waits."""
    model.train()
    x, y = task.data.train
    backprop = mlp_backprop(stack.theta) if is_mlp(model) else autograd_backprop(model, stack.theta, stack.buffers)
    anchor = stack.weights.clone()
    g = torch.empty_like(stack.weights)  # it is reused, since a step is bound by the cache
    g_by_parameter = list(stack.by_name(g).values())
    outputs = g_by_parameter[-1].shape[1]  # the last bias has one entry for each
    mask = g.new_tensor([0 if c in task.classes else -torch.inf for c in range(outputs)])
    for batch, labels in zip(indices, y[indices], strict=True):
        torch.sub(stack.weights, anchor, out=g).mul_(stack.stiffness)  # the gradient of λ/2 · F (θ − θ*)²
        backprop(x.index_select(0, batch), labels, mask, g_by_parameter)
        adam(
            [stack.weights], [g], [stack.mean], [stack.variance], [], [stack.step],
            fused=True, lr=lr, beta1=0.9, beta2=0.999, eps=1e-8, weight_decay=0.0, amsgrad=False, maximize=False,
        )  # fmt: skip
        tick(stack.runs)


@torch.no_grad()
def right_answers(model: nn.Module, stack: Stack, task: Task, tick: Tick) -> Tensor:
    """Runs × the task's test examples, on the CPU: 1 if right, 0 if wrong, and NaN where a logit is not finite."""
    model.eval()
    x, y = task.test
    theta = stack.theta
    found = []
    for part in x.split(256):
        if is_mlp(model):
            found.append(mlp_forward(*mlp_layers(theta), part)[-1])
        else:
            found.append(module_logits(model, theta | stack.buffers, part))
        tick(0)
    logits = torch.cat(found, 1)[..., task.classes]
    right = (logits.argmax(2) == class_positions(y, task.classes)).to(logits.dtype)
    return right.where(logits.isfinite().all(2), torch.nan).cpu()
