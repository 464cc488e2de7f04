"""Share a sweep's stacks out over this machine's cores.

Threads will do, since torch computes without Python's lock. They share the data, need no pickling, and end with the
process.
"""

import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from typing import Any

import torch

from ewc_nb.experiments.devices import cores
from ewc_nb.experiments.experiment import Experiment
from ewc_nb.experiments.tasks import Data
from ewc_nb.sweeps.runs import AfterFirstTask, Listener, Run, count_steps, first_task
from ewc_nb.sweeps.schedule import capacity, find_pace, finish_runs, stacks_of, widest


@contextmanager
def worker_pool(workers: int, threads: int) -> Iterator[ThreadPoolExecutor]:
    """Workers that each let torch use this many threads."""

    def prepare() -> None:
        torch.get_num_threads()  # torch sets a new thread up on first use, which would undo the next line
        torch.set_num_threads(threads)
        torch.set_flush_denormal(True)  # a well-fitted model's gradients underflow, which many CPUs do slowly

    before = torch.get_num_threads()
    pool = ThreadPoolExecutor(workers, "ewc-nb", prepare)
    try:
        yield pool
    finally:
        pool.shutdown(cancel_futures=True)
        torch.set_num_threads(before)


def train_locally(experiment: Experiment, data: Data, runs: Sequence[Run], listener: Listener) -> None:
    """Train the runs, and tell the listener. If its `on_steps` raises, every worker stops within a step."""
    workers, width = capacity(experiment, data)
    workers = min(workers, len(runs))
    lock = threading.Lock()
    stop = threading.Event()

    def tick(steps: int) -> None:
        if stop.is_set():
            raise CancelledError
        with lock:
            listener.on_steps(steps)

    def finish(first: Future[AfterFirstTask], stack: list[Run]) -> None:
        for rows in finish_runs(experiment, data, first.result(), stack, tick):
            with lock:
                listener.on_rows(rows)

    def wait_for(jobs: Any) -> None:
        while jobs:
            done, jobs = wait(jobs, timeout=0.2, return_when="FIRST_EXCEPTION")  # wakes up for Ctrl-C
            for job in done:
                job.result()

    with worker_pool(workers, max(1, cores() // workers)) as pool:
        try:
            timing = pool.submit(find_pace, experiment, data, widest(runs, workers, width), tick)
            wait_for([timing])
            pace = timing.result()
            listener.on_estimate(pace.seconds(count_steps(experiment, data.sizes, runs), workers))
            by_seed = stacks_of(runs, workers, pace.width)
            jobs = []
            for start in range(0, len(by_seed), workers):  # first tasks go ahead in groups, so that no worker idles
                group = by_seed[start : start + workers]
                firsts = [pool.submit(first_task, experiment, data, stacks[0][0].seed, tick) for stacks in group]
                for first, stacks in zip(firsts, group, strict=True):
                    jobs += [pool.submit(finish, first, stack) for stack in stacks]
            wait_for(jobs)
        finally:
            stop.set()
