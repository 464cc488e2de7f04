"""Know a user's model and estimator by what they do on a few examples, on the CPU and under a fixed seed."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.data import TensorDataset

from ewc_nb.engine.diagonal import fisher_diagonal
from ewc_nb.engine.estimators import Fisher
from ewc_nb.engine.functions import make_loader
from ewc_nb.engine.isolation import differentiable, full_precision, generator_for, seeded
from ewc_nb.experiments.devices import Device, get_device
from ewc_nb.experiments.experiment import Experiment
from ewc_nb.experiments.fingerprints import agree, as_probe, of_source, sketch
from ewc_nb.experiments.models import Network, make_model, train_mode
from ewc_nb.experiments.tasks import Data, Pair, Task, as_scored, split_tasks
from ewc_nb.experiments.training import task_loss
from ewc_nb.sweeps.fishers import with_second_moment

MODEL_EXAMPLES = 8
FUNCTION_EXAMPLES = 128
CPU = torch.device("cpu")


class PortableDraws(TorchDispatchMode):
    """Dropout's masks and sampled labels come from `torch.rand`. Their own kernels draw otherwise with MKL."""

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        kind = operator.overloadpacket
        if kind in (torch.ops.aten.bernoulli, torch.ops.aten.bernoulli_) and args[0].is_cpu:
            in_place = kind is torch.ops.aten.bernoulli_
            default_p = 0.5 if in_place else args[0]
            p = args[1] if len(args) > 1 else default_p
            mask = torch.rand(args[0].shape, generator=kwargs.get("generator"), device="cpu") < p
            return args[0].copy_(mask) if in_place else mask.to(args[0].dtype)
        if kind is torch.ops.aten.multinomial and args[0].is_cpu and args[1] == 1:
            waits = -torch.rand(args[0].shape, generator=kwargs.get("generator"), device="cpu").log()
            return (args[0] / waits).argmax(-1, keepdim=True)
        return operator(*args, **kwargs)


def some_examples(task: Task, count: int) -> Pair:
    order = torch.randperm(len(task.train_indices), generator=generator_for(0, "probe"), device="cpu")
    indices = task.train_indices[order[:count].to(task.train_indices.device)]
    return task.data.train[0][indices], task.data.train[1][indices]


def model_to_probe(experiment: Experiment) -> nn.Module:
    """Seed 0's model. A parameter that starts at zero would hide the layers before it, so it gets small values."""
    model = make_model(experiment, 0).to(CPU, torch.float32)
    generator = generator_for(0, "probe")
    with torch.no_grad():
        for parameter in model.parameters():
            if not parameter.any():
                parameter.add_(0.02 * (torch.rand(parameter.shape, generator=generator, device="cpu") - 0.5))
    return model


def of_model(experiment: Experiment, task: Task) -> str:
    """A probe of the model: its logits and gradients in a training step, and then its logits in eval mode."""
    x, y = some_examples(task, MODEL_EXAMPLES)
    model = model_to_probe(experiment).to(x.device)
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    with seeded(0), differentiable(x.device), full_precision, PortableDraws():
        training = train_mode(model)(x.clone())
        gradients = torch.autograd.grad(task_loss(training, y, task.classes), trainable, allow_unused=True)
        scoring = model.eval()(x.clone())
    dense = [gradient.to_dense() for gradient in gradients if gradient is not None]
    # Rounding can switch a ReLU, which moves a gradient far more than a logit.
    numbers = [*sketch([training]), *sketch([scoring]), *sketch(dense, sensitivity=0.05)]
    return as_probe([tuple(gradient.shape) for gradient in dense], numbers)


def settings_of(experiment: Experiment, data: Data | None = None, device: Device = CPU) -> str:
    """What must be equal, beside the data, for two runs to be comparable. A preset needs no `data`."""
    tasks = [] if data is None else split_tasks(data.to(CPU), 0)
    is_ours = isinstance(experiment.model, Network)
    try:
        network = str(experiment.model) if is_ours else of_model(experiment, tasks[0])
    except (RuntimeError, ValueError):  # it may run on its own device only
        network = of_model(experiment, tasks[0].to(get_device(device), torch.float32))
    parts = [network]
    parts.append(f"steps={experiment.steps} batch={experiment.batch} lr={experiment.lr:g}")
    if experiment.hold_out:
        parts.append(f"hold_out={experiment.hold_out:g}")
    # Runs that an earlier release saved lack these two words, and were scored or trained otherwise.
    if any(as_scored(task, tasks).classes != task.classes for task in tasks):
        parts.append("class-incremental")
    if not is_ours and has_layers_held_in_eval(make_model(experiment, 0)):
        parts.append("frozen-in-eval-mode")
    return " ".join(parts)


def has_layers_held_in_eval(model: nn.Module) -> bool:
    """Whether some dropout, or some layer with running statistics, is in eval mode during training."""
    for layer in train_mode(model).modules():
        depends_on_mode = isinstance(layer, nn.modules.dropout._DropoutNd) or hasattr(layer, "running_mean")
        if depends_on_mode and not layer.training:
            return True
    return False


def of_function(function: Callable[..., Any], experiment: Experiment, data: Data, device: Device) -> str:
    """A probe of the importances that it gives the untrained model. With unseeded draws, its source text instead."""

    def importances(examples: tuple[Tensor, Tensor], classes: list[int], draws: Any) -> str:
        model = train_mode(model_to_probe(experiment)).to(examples[0].device)

        def moment() -> Fisher:  # a stand-in for Adam's
            return {name: p.detach().square() for name, p in model.named_parameters() if p.requires_grad}

        loader = make_loader(TensorDataset(*examples), experiment.batch, shuffle=True)
        try:
            with draws():
                fisher = fisher_diagonal(model, loader, with_second_moment(function, moment), classes=classes, seed=0)
        except FloatingPointError:
            return of_source(function)
        return as_probe("importances", sketch(f.sqrt() for f in fisher.values()))  # the root lets small entries count

    task = split_tasks(data.to(CPU), 0)[0]
    arguments: Any = some_examples(task, max(FUNCTION_EXAMPLES, experiment.batch)), task.classes, PortableDraws
    try:
        first = importances(*arguments)
    except Exception:  # it may need its device, or more examples. If it fails there too, that is the error to show.
        first = ""
    if not first:
        arguments = split_tasks(data.to(get_device(device)), 0)[0].train, task.classes, nullcontext
        first = importances(*arguments)
    return first if agree(first, importances(*arguments)) else of_source(function)
