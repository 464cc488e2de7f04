"""The presets' networks, which end in ten outputs, and an experiment's model for a seed."""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import Tensor, nn

from ewc_nb.core.modes import hold_in_eval_mode
from ewc_nb.core.seeds import derive_seed, generator_for
from ewc_nb.engine.isolation import seeded
from ewc_nb.experiments.data import CLASSES
from ewc_nb.experiments.experiment import Experiment


def mlp(*sizes: int) -> nn.Sequential:
    """Linear layers of these widths, from the input to the output, with a ReLU between each two."""
    layers = [layer for a, b in pairwise(sizes) for layer in (nn.Linear(a, b), nn.ReLU())]
    return nn.Sequential(*layers[:-1])


def conv_bn(inputs: int, outputs: int, kernel: int, stride: int, bias: bool = False) -> nn.Sequential:
    return nn.Sequential(nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=bias), nn.BatchNorm2d(outputs))


class SmallCNN(nn.Sequential):
    """Marks what `cnn` builds, for the stacked trainer."""


def cnn(*sizes: int) -> nn.Sequential:
    """Stride-2 convolutions with BatchNorm on 32×32 images. The last size is a hidden linear layer's."""
    *channels, hidden = sizes
    layers = [layer for a, b in pairwise([3, *channels]) for layer in (conv_bn(a, b, 3, 2), nn.ReLU())]
    features = channels[-1] * (32 >> len(channels)) ** 2
    return SmallCNN(*layers, nn.Flatten(), *mlp(features, hidden, CLASSES))


class Block(nn.Module):
    """ResNet's basic block, without the ReLU that follows it."""

    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        self.residual = nn.Sequential(conv_bn(inputs, outputs, 3, stride), nn.ReLU(), conv_bn(outputs, outputs, 3, 1))
        self.shortcut = nn.Identity() if stride == 1 and inputs == outputs else conv_bn(inputs, outputs, 1, stride)

    def forward(self, x: Tensor) -> Tensor:
        return self.residual(x) + self.shortcut(x)


def resnet18(width: int) -> nn.Sequential:
    """The paper's reduced ResNet-18. Only the stem has a bias, and no ReLU follows the last block."""
    layers: list[nn.Module] = [conv_bn(3, width, 3, 1, bias=True)]
    widths = [width, width, 2 * width, 4 * width, 8 * width]
    for a, b in pairwise(widths):
        layers += [nn.ReLU(), Block(a, b, 1 if a == b else 2), nn.ReLU(), Block(b, b, 1)]
    return nn.Sequential(*layers, nn.AvgPool2d(4), nn.Flatten(), nn.Linear(widths[-1], CLASSES))


NETWORKS: dict[str, Callable[..., nn.Sequential]] = {"mlp": mlp, "cnn": cnn, "resnet18": resnet18}


@dataclass(frozen=True)
class Network:
    """An experiment's `model`: one of the networks above."""

    kind: str
    sizes: tuple[int, ...]

    def __str__(self) -> str:
        return "-".join(map(str, (self.kind, *self.sizes)))

    def __call__(self, generator: torch.Generator | None = None) -> nn.Module:
        """PyTorch's default initialisation. With a private generator, a sweep can run beside the user's code."""
        with torch.device("meta"):
            model = NETWORKS[self.kind](*self.sizes)
        for layer in model.to_empty(device="cpu").modules():
            if isinstance(layer, nn.Linear | nn.Conv2d):
                bound = layer.weight[0].numel() ** -0.5
                for parameter in layer.parameters():
                    nn.init.uniform_(parameter, -bound, bound, generator=generator)
            elif isinstance(layer, nn.BatchNorm2d):
                layer.reset_parameters()
        return model


def make_model(experiment: Experiment, seed: int) -> nn.Module:
    """The experiment's untrained model for this seed, on the CPU."""
    if isinstance(experiment.model, Network):
        return experiment.model(generator_for(seed, "weights"))
    with seeded(derive_seed(seed, "weights")), torch.device("cpu"):
        model = experiment.model()
    if not isinstance(model, nn.Module):
        raise TypeError(f"model() must return a torch.nn.Module, not {type(model).__name__}.")
    lazy = [name for name, p in model.named_parameters() if nn.parameter.is_lazy(p)]
    if lazy:
        raise ValueError(f"The parameter {lazy[0]} is lazy and has no shape yet. Run the model once inside model().")
    if not any(p.requires_grad for p in model.parameters()):
        raise ValueError("The model has no parameter that requires a gradient, so there is nothing to train.")
    model = copy.deepcopy(model).cpu()  # it may hold a pretrained part, which the next run needs unchanged
    hold_in_eval_mode(model)
    return model
