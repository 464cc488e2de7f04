"""Work that a widget does in the background, with its progress and a way to cancel it."""

import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError, ThreadPoolExecutor, wait
from contextlib import contextmanager
from typing import TypeVar

import torch

from ewc_nb.experiments.data import load_data
from ewc_nb.experiments.experiment import Experiment, ExperimentOrLoop
from ewc_nb.experiments.tasks import Data
from ewc_nb.sweeps.schedule import gpu_advice

T = TypeVar("T")
ONE_THREAD = threading.Lock()  # two threads on MPS can kill the process
ASK_ABOVE_SECONDS = 1800


class TooLong(RuntimeError):
    """The work would take so long that the user must agree to it first."""


def ask_if_long(seconds: float, subject: ExperimentOrLoop, place: str) -> None:
    """Raise TooLong if this many seconds of training at a place such as "on cpu" need the user's consent."""
    if seconds > ASK_ABOVE_SECONDS:
        hours = seconds / 3600
        raise TooLong(f"This will take about {hours:,.1f} hours {place}, so it has not started.{gpu_advice(subject)}")


class Job(threading.Thread):
    """Runs `work(job)`, which reports its phases and progress here. An exception is kept in `error`."""

    def __init__(self, work: Callable[["Job"], object]) -> None:
        super().__init__(daemon=True)
        self.work = work
        self.threads = torch.get_num_threads()
        self.cancel = threading.Event()
        self.error: BaseException | None = None
        self.begin("Starting")

    def run(self) -> None:
        torch.set_num_threads(self.threads)  # a new thread would inherit the setting of another job's workers
        try:
            self.work(self)
        except CancelledError:
            pass
        except BaseException as error:  # a user's function may even call exit()
            self.error = error

    def begin(self, phase: str, total: int = 0, seconds: float | None = None) -> None:
        """A phase of `total` steps, which is expected to take `seconds`."""
        self.phase = phase
        self.done = 0
        self.total = total
        self.expected = seconds
        self.began = time.monotonic()

    def tick(self, steps: int) -> None:
        if self.cancel.is_set():
            raise CancelledError
        self.done += steps

    @property
    def seconds_left(self) -> float | None:
        """At the pace so far. The expected time counts as a twentieth of the phase, so there is an answer at once."""
        seconds = time.monotonic() - self.began
        steps = float(self.done)
        if self.expected is not None:
            seconds = seconds + self.expected / 20
            steps = steps + self.total / 20
        return seconds / steps * (self.total - self.done) if self.total and steps > 0 else None

    def wait_for(self, function: Callable[[], T]) -> T:
        """Wait for a call that cannot be interrupted. Cancel ends the wait, and leaves the call to end by itself."""
        pool = ThreadPoolExecutor(1)
        future = pool.submit(function)
        pool.shutdown(wait=False)
        while not wait([future], timeout=0.05).done:
            self.tick(0)
        return future.result()

    def load(self, subject: ExperimentOrLoop, function: Callable[[], T]) -> T:
        """Wait for the function that loads the preset's data."""
        self.begin(f"Loading the {subject.dataset} images" if subject.dataset else "Making the tasks")
        return self.wait_for(function)

    @contextmanager
    def using(self, device: torch.device) -> Iterator[None]:
        """Hold the right to use the device."""
        exclusive = device.type not in ("cpu", "cuda")
        while exclusive and not ONE_THREAD.acquire(timeout=0.05):
            self.begin(f"Waiting for another widget to finish on {device}")
            self.tick(0)
        try:
            yield
        finally:
            if exclusive:
                ONE_THREAD.release()

    @contextmanager
    def data_on(self, device: torch.device, experiment: Experiment) -> Iterator[Data]:
        """The preset's data, and the right to use the device."""
        data = self.load(experiment, lambda: load_data(experiment))
        with self.using(device):
            yield data.to(device)
