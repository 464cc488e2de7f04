"""Two processes under torch.distributed. test_training_loops.py runs this file in a folder that holds given.pt."""

import copy
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch._dynamo  # optimizers need it: imported once here, and not by each process after the fork
import torch.distributed as dist
import torch.nn.functional as F
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

from ewc_nb import EWC, Batched, Empirical, Exact, Sample, Signs
from ewc_nb.core import loops
from helpers import assert_same


def is_equal_in_both(model):
    own = torch.nn.utils.parameters_to_vector(model.parameters()).detach()
    both = [torch.empty_like(own) for _ in range(2)]
    dist.all_gather(both, own)
    return torch.equal(*both)


def the_recipe(net, tasks, recipe):
    """Each task is three epochs of one batch, which the two processes share."""
    three_epochs = recipe.replace("for x, y in loader:", "for x, y in [*loader] * 3:")
    names = {"net": net, "tasks": [TensorDataset(*task) for task in tasks]}
    exec(three_epochs, names)
    assert is_equal_in_both(net)
    assert "a total of 24 examples in 2 processes" in names["ewc"].describe()
    if dist.get_rank() == 0:
        torch.save(net, "trained.pt")


def replicas_stay_equal(net, x, y):
    def random_importance(model, loader):
        return [torch.rand_like(p) for p in model.parameters()]

    rank = dist.get_rank()
    dataset = TensorDataset(x, y)
    sources = [
        DataLoader(dataset, 8, shuffle=True),  # all the data in each process
        DataLoader(dataset, 8, sampler=DistributedSampler(dataset)),
        DataLoader(TensorDataset(x.split(16)[rank], y.split(16)[rank]), 8),  # uneven shards, with no sampler
    ]
    model = DistributedDataParallel(net)
    for estimator in (Exact(5), Sample(), Empirical(), Batched(8), Signs(8), random_importance):
        for data in sources:
            ewc = EWC(net, 10.0, estimator=estimator, normalize=True)  # the bare model, as under Trainer
            ewc.consolidate(data)
            optimizer = torch.optim.SGD(model.parameters(), 0.05)
            ewc.attach(optimizer)
            for _ in range(3):
                optimizer.zero_grad()
                F.cross_entropy(model(x[rank::2]), y[rank::2]).backward()
                optimizer.step()
            assert is_equal_in_both(net), (estimator, data)


def uneven_shards_give_the_fisher_of_all_the_data(net, x, y):
    shard = x.split(20)[dist.get_rank()], y.split(20)[dist.get_rank()]
    batch_losses = (F.cross_entropy(net(xs), ys) for xs, ys in zip(x.split(10), y.split(10), strict=True))
    batched = loops.mean_square(net, ((1.0, loss) for loss in batch_losses), 3)
    for estimator, expected in ((Exact(), loops.exact(net, x)), (Batched(10, shuffle=False), batched)):
        ewc = EWC(net, 1.0, estimator=estimator)
        ewc.consolidate(shard)
        assert_same(ewc.anchors[0].fisher, expected, 1e-5)
        assert ewc.counts == [24]


def other_weights_are_refused_unless_each_is_on_its_own(net, x, y):
    net[0].weight.data += dist.get_rank()
    ewc = EWC(net, 1.0)
    with pytest.raises(ValueError, match="distributed=False"):
        ewc.consolidate(x)
    if dist.get_rank() == 0:  # and it waits for no other process
        ewc.consolidate(x, distributed=False)
        assert_same(ewc.anchors[0].fisher, loops.exact(net, x), 1e-5)


def a_wrappers_own_process_group_counts(net, x, y):
    groups = [dist.new_group([rank]) for rank in range(2)]
    net[0].weight.data += dist.get_rank()
    ewc = EWC(DistributedDataParallel(net, process_group=groups[dist.get_rank()]), 1.0)
    ewc.consolidate(x)
    assert_same(ewc.anchors[0].fisher, loops.exact(net, x), 1e-5)


def sharded_weights_are_refused(net, x, y):
    fully_shard(net, mesh=dist.device_mesh.init_device_mesh("cpu", (2,)))
    with pytest.raises(ValueError, match="sharded"):
        EWC(net, 1.0).consolidate(x)


def main(rank):
    meeting = Path("meeting").absolute().as_uri()
    dist.init_process_group("gloo", init_method=meeting, rank=rank, world_size=2, timeout=timedelta(seconds=120))
    torch.manual_seed(rank)
    net, tasks, recipe = torch.load("given.pt", weights_only=False)
    the_recipe(copy.deepcopy(net), tasks, recipe)
    for case in (
        replicas_stay_equal,
        uneven_shards_give_the_fisher_of_all_the_data,
        other_weights_are_refused_unless_each_is_on_its_own,
        a_wrappers_own_process_group_counts,
        sharded_weights_are_refused,
    ):
        case(copy.deepcopy(net), *tasks[0])
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    torch.multiprocessing.start_processes(main, nprocs=2, start_method="fork")
