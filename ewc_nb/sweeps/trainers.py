"""One face for an Experiment and a TrainingLoop: tell what its runs are made with, check them, and train them."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar

import pandas as pd

from ewc_nb.engine.estimators import name_of
from ewc_nb.experiments.data import load_data
from ewc_nb.experiments.devices import Device, describe_device, get_device
from ewc_nb.experiments.experiment import ControlFisher, Experiment, ExperimentOrLoop, TrainingLoop
from ewc_nb.experiments.hashing import allow_changes, hash_as_it_is, hash_code
from ewc_nb.experiments.settings import settings_of
from ewc_nb.experiments.tasks import Data, TaskSizes
from ewc_nb.results.identity import NO_CODE, Identity
from ewc_nb.results.schema import LOOP, key_of
from ewc_nb.sweeps.cluster import train_on_cluster
from ewc_nb.sweeps.own_loop import train_loop
from ewc_nb.sweeps.runs import Listener, Run, check_tasks, count_steps
from ewc_nb.sweeps.threads import train_locally


@dataclass(frozen=True)
class Ready:
    """What is known once the runs are checked, and before they train."""

    identity: Identity
    sizes: TaskSizes  # as far as they are known
    place: str  # as in "on cpu"


def missing(runs: Sequence[Run], saved: pd.DataFrame, identity: Identity) -> list[Run]:
    """The runs that are not among these saved rows. Every resume is decided here."""
    finished = {key_of(row) for row in identity.own_runs(saved).assign(code="").to_dict("records")}
    return [run for run in runs if run.key not in finished]


class Trainer(ABC):
    """Trains runs of the user's code as it is now. Use it in a `with` block, around all that calls that code."""

    options: ClassVar[tuple[str, ...]]  # which of "device", "normalize" and "any estimator" are the sweep's to choose

    def __init__(self, subject: Any, estimators: Sequence[Any], device: Device = None, client: Any = None) -> None:
        """client: that of a Dask cluster to train on."""
        self.subject = subject
        self.device = device
        self.client = client
        functions = {name_of(estimator): estimator for estimator in estimators if callable(estimator)}
        self.code = hash_code(subject.code) if subject.code else NO_CODE
        self.functions = {name: hash_code({name: function}) for name, function in functions.items()}
        self.watched = [({name: function}, self.functions[name]) for name, function in functions.items()]
        self.watched += [(subject.code, self.code)] if subject.code else []

    def __enter__(self) -> "Trainer":
        return self

    def __exit__(self, *error: object) -> None:
        for things, before in self.watched:
            allow_changes(things, before)

    def hashes_now(self) -> list[str]:
        return [hash_as_it_is(things).whole for things, _ in self.watched]

    def load(self) -> None:  # noqa: B027
        """Read whatever takes long and cannot be interrupted."""

    @abstractmethod
    def identify(self) -> Identity:
        """Enough to recognise saved runs, found without loading a preset's images."""

    @abstractmethod
    def get_ready(self, runs: Sequence[Run]) -> Ready:
        """Raise now whatever would stop these runs later."""

    @abstractmethod
    def count_steps(self, ready: Ready, runs: Sequence[Run]) -> int:
        """What `on_steps` will add up to."""

    @abstractmethod
    def train(self, ready: Ready, runs: Sequence[Run], listener: Listener) -> None:
        """Train the runs. The listener gets their rows before `Identity.stamp`."""


def inspect_runs(experiment: Experiment, data: Data | None, device: Device, seeds: list[int], code: str) -> Ready:
    """Check the tasks where they will train. A cluster's worker has no `data` yet, and reads its own."""
    data = data or load_data(experiment).to(get_device(device))
    check_tasks(experiment, data, seeds)
    identity = Identity(experiment.name, settings_of(experiment, data, code), data.fingerprint)
    return Ready(identity, data.sizes, f"on {describe_device(data.device)}")


class ExperimentTrainer(Trainer):
    """For an Experiment, which we train."""

    options = ("device", "normalize", "any estimator")

    @cached_property
    def on_cpu(self) -> Data:
        return load_data(self.subject)

    @cached_property
    def data(self) -> Data:
        device = get_device(self.device)  # first, since a wrong name should not wait for the data
        return self.on_cpu.to(device)

    def load(self) -> None:
        _ = self.on_cpu

    def identify(self) -> Identity:
        data = None if self.subject.dataset else self.on_cpu
        settings = settings_of(self.subject, data, self.code.whole)
        return Identity(self.subject.name, settings, data.fingerprint if data else None, self.code, self.functions)

    def get_ready(self, runs: Sequence[Run]) -> Ready:
        arguments = self.device, list(dict.fromkeys(run.seed for run in runs)), self.code.whole
        if self.client is None:
            ready = inspect_runs(self.subject, self.data, *arguments)
        else:
            ready = self.client.submit(inspect_runs, self.subject, None, *arguments, pure=False).result()
            ready = replace(ready, place=f"{ready.place}, in the cluster")
        return replace(ready, identity=replace(ready.identity, code=self.code, functions=self.functions))

    def count_steps(self, ready: Ready, runs: Sequence[Run]) -> int:
        return count_steps(self.subject, ready.sizes, runs)

    def train(self, ready: Ready, runs: Sequence[Run], listener: Listener) -> None:
        if self.client is None:
            train_locally(self.subject, self.data, runs, listener)
        else:
            fingerprint = ready.identity.data or ""
            train_on_cluster(self.client, self.subject, self.device, fingerprint, ready.sizes, runs, listener)


class LoopTrainer(Trainer):
    """For a TrainingLoop, which its own function trains."""

    options = ()

    def identify(self) -> Identity:
        return Identity(self.subject.name, LOOP + self.code.whole, "", self.code, self.functions)

    def get_ready(self, runs: Sequence[Run]) -> Ready:
        if any(run.normalize for run in runs):
            raise ValueError("A TrainingLoop computes its own Fishers. Pass normalize=True to EWC inside its `run`.")
        if any(isinstance(run.estimator, ControlFisher) for run in runs):
            raise ValueError("UNIFORM and SHUFFLED need an Experiment. In a TrainingLoop, write them as functions.")
        return Ready(self.identify(), TaskSizes(count=1, examples=0), "in your own loop")

    def count_steps(self, ready: Ready, runs: Sequence[Run]) -> int:
        return len(runs)

    def train(self, ready: Ready, runs: Sequence[Run], listener: Listener) -> None:
        train_loop(self.subject, runs, listener, self.client)


def trainer_for(subject: ExperimentOrLoop) -> type[Trainer]:
    return LoopTrainer if isinstance(subject, TrainingLoop) else ExperimentTrainer
