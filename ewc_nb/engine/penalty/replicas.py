"""Give every process of a torch.distributed job the same Fisher. With different ones, the replicas would drift apart.

The rule does not depend on the loader: each process computes the Fisher of the data that it was given, and all
take the mean.
"""

from dataclasses import dataclass
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn

from ewc_nb.engine.estimators import Batched, EstimatorLike, Fisher
from ewc_nb.engine.penalty.parameters import plain_parameters

SAMPLE = 64  # about so many weights of each parameter are compared between the processes


@dataclass(frozen=True)
class Replicas:
    """The processes that train one model together."""

    count: int = 1
    group: Any = None  # torch's process group. None is all the processes.

    def gather(self, value: Any) -> list[Any]:
        """Each process's value, by rank."""
        values = [None] * self.count
        dist.all_gather_object(values, value, self.group)
        return values

    def sum(self, tensor: Tensor) -> Tensor:
        """The sum of each process's tensor, on the tensor's own device."""
        # NCCL only takes tensors on a GPU, and Lightning moves the model to the CPU after `fit`.
        needs_gpu = tensor.is_cpu and "cpu" not in dist.get_backend_config(self.group)
        total = tensor.to("cuda" if needs_gpu else tensor.device).contiguous()
        dist.all_reduce(total, group=self.group)
        return total.to(tensor.device)

    def mean(self, fisher: Fisher, examples: int | None, estimator: EstimatorLike) -> tuple[Fisher, int | None]:
        """The Fisher of all the processes' examples, and their number. That is None for a user's own function."""
        if self.count == 1:
            return fisher, examples
        if examples is None:
            return {name: self.sum(f / self.count) for name, f in fisher.items()}, None
        terms = estimator.terms(examples) if isinstance(estimator, Batched) else examples  # what F is the mean of
        share = terms / sum(self.gather(terms))
        return {name: self.sum(share * f) for name, f in fisher.items()}, sum(self.gather(examples))


def sample_of(parameter: Tensor) -> list[float]:
    """Evenly spaced weights. Unlike a sum, they are the same on every kind of device."""
    step = max(1, parameter.numel() // SAMPLE)
    return parameter.detach().flatten()[::step].nan_to_num().tolist()


def replicas_of(model: nn.Module, distributed: bool) -> Replicas:
    """The processes to share the Fisher with, or an error in all of them if their weights differ."""
    if not dist.is_available() or not dist.is_initialized():
        return Replicas()
    parameters = {name: p for name, p in plain_parameters(model).items() if p.requires_grad}
    if any(hasattr(p, "device_mesh") for p in parameters.values()):
        raise ValueError(
            "The model's weights are sharded over the processes, as by FSDP, and EWC needs them whole. "
            "Use DistributedDataParallel."
        )
    wrappers = [module for module in model.modules() if isinstance(module, nn.parallel.DistributedDataParallel)]
    group = wrappers[0].process_group if wrappers else None
    if not distributed or dist.get_world_size(group) == 1:
        return Replicas()
    replicas = Replicas(dist.get_world_size(group), group)
    samples = replicas.gather({name: (tuple(p.shape), sample_of(p)) for name, p in parameters.items()})
    if any(sample != samples[0] for sample in samples):
        raise ValueError(
            "The processes hold different weights, so they cannot share a Fisher. If they are to be replicas, wrap "
            "the model in DistributedDataParallel first. If each trains a whole model of its own, "
            "call ewc.consolidate(data, distributed=False)."
        )
    return replicas
