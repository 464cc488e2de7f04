"""The networks. Each ends in one linear layer of ten outputs, two for each task."""

from collections.abc import Callable
from itertools import pairwise

import torch
from torch import Tensor, nn

from ewc_nb.experiments.presets import CLASSES, Preset
from ewc_nb.fisher.isolation import generator_for


def mlp(*sizes: int) -> nn.Sequential:
    layers = [layer for a, b in pairwise(sizes) for layer in (nn.Linear(a, b), nn.ReLU())]
    return nn.Sequential(*layers[:-1])


def conv_bn(inputs: int, outputs: int, kernel: int, stride: int, bias: bool = False) -> nn.Sequential:
    return nn.Sequential(nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=bias), nn.BatchNorm2d(outputs))


def cnn(*sizes: int) -> nn.Sequential:
    """Stride-2 convolutions with BatchNorm on 32×32 images. The last size is a hidden linear layer's."""
    *channels, hidden = sizes
    layers = [layer for a, b in pairwise([3, *channels]) for layer in (conv_bn(a, b, 3, 2), nn.ReLU())]
    features = channels[-1] * (32 >> len(channels)) ** 2
    return nn.Sequential(*layers, nn.Flatten(), *mlp(features, hidden, CLASSES))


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


def make_model(preset: Preset, seed: int) -> nn.Sequential:
    """PyTorch's default initialisation, but from a private generator: a sweep may run beside the user's code."""
    kind, *sizes = preset.network.split("-")
    with torch.device("meta"):
        model = NETWORKS[kind](*map(int, sizes))
    model.to_empty(device="cpu")
    generator = generator_for(seed, "weights")
    for layer in model.modules():
        if isinstance(layer, nn.Linear | nn.Conv2d):
            bound = layer.weight[0].numel() ** -0.5
            for parameter in layer.parameters():
                nn.init.uniform_(parameter, -bound, bound, generator=generator)
        elif isinstance(layer, nn.BatchNorm2d):
            layer.reset_parameters()
    return model


NETWORKS: dict[str, Callable[..., nn.Sequential]] = {"mlp": mlp, "cnn": cnn, "resnet18": resnet18}
