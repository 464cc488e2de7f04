"""Share a sweep's stacks out over the workers of a Dask cluster."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib.util import find_spec
from typing import Any

import torch

from ewc_nb.experiments.data import load_data
from ewc_nb.experiments.devices import Device, get_device
from ewc_nb.experiments.experiment import Experiment
from ewc_nb.experiments.tasks import Data, TaskSizes
from ewc_nb.results.schema import Row
from ewc_nb.sweeps.runs import AfterFirstTask, Listener, Run, count_steps, first_task
from ewc_nb.sweeps.schedule import Pace, capacity, find_pace, finish_runs, stacks_of, widest


@contextmanager
def connect(address: str) -> Iterator[Any]:
    """A client of the Dask scheduler at this address."""
    if find_spec("distributed") is None:
        raise ValueError("A cluster needs Dask, which is not installed here. Run: pip install distributed")
    from distributed import Client

    try:
        client = Client(address, timeout=10, set_as_default=False)
    except (OSError, ValueError) as error:
        raise OSError(f"No Dask scheduler answers at {address}. Start one with `dask scheduler`.") from error
    with client:
        yield client


def on_worker(experiment: Experiment, device: Device) -> Data:
    """The data on a cluster's worker, which reads its own copy and has its own default device."""
    torch.set_flush_denormal(True)
    return load_data(experiment).to(get_device(device))


def remote_pace(experiment: Experiment, device: Device, width: int) -> Pace:
    data = on_worker(experiment, device)
    return find_pace(experiment, data, min(width, capacity(experiment, data)[1]), lambda steps: None)


def remote_first(experiment: Experiment, device: Device, seed: int) -> AfterFirstTask:
    return first_task(experiment, on_worker(experiment, device), seed).to("cpu")


def remote_later(
    experiment: Experiment, device: Device, fingerprint: str, first: AfterFirstTask, runs: Sequence[Run]
) -> list[Row]:
    """Finish a stack on a cluster's worker, whose data must match the fingerprint."""
    data = on_worker(experiment, device)
    if data.fingerprint != fingerprint:
        raise ValueError(f"The workers' data differ ({fingerprint} and {data.fingerprint}). Give all the same files.")
    stacks = finish_runs(experiment, data, first.to(data.device), runs, lambda steps: None)
    return [row for rows in stacks for row in rows]


def train_on_cluster(
    client: Any,
    experiment: Experiment,
    device: Device,
    fingerprint: str,
    sizes: TaskSizes,
    runs: Sequence[Run],
    listener: Listener,
) -> None:
    """As `train_locally`, on a Dask cluster. If a worker dies, Dask gives its stacks to the others."""
    from distributed import as_completed

    workers = max(1, sum(client.nthreads().values()))
    pace = client.submit(remote_pace, experiment, device, widest(runs, workers, len(runs)), pure=False).result()
    listener.on_estimate(pace.seconds(count_steps(experiment, sizes, runs), workers))
    jobs = {}
    for rank, stacks in enumerate(stacks_of(runs, workers, pace.width)):
        options = {"pure": False, "priority": -rank}  # seeds finish in order
        first = client.submit(remote_first, experiment, device, stacks[0][0].seed, **options)
        for stack in stacks:
            jobs[client.submit(remote_later, experiment, device, fingerprint, first, stack, **options)] = stack
    finished: list[Run] = []
    for job in as_completed(jobs, loop=client.loop):
        listener.on_rows(job.result())
        before = count_steps(experiment, sizes, finished)
        finished += jobs[job]
        listener.on_steps(count_steps(experiment, sizes, finished) - before)
