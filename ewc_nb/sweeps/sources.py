"""Where a sweep's runs come from. `sweep` and the widget see only a `Source`, whatever kind of study it trains."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar

from ewc_nb.engine.estimators import name_of
from ewc_nb.experiments.data import MissingData, load_data
from ewc_nb.experiments.devices import Device, describe_device, get_device
from ewc_nb.experiments.experiment import ControlFisher, Experiment, ExperimentOrLoop, TrainingLoop
from ewc_nb.experiments.fingerprints import of_source
from ewc_nb.experiments.models import Network
from ewc_nb.experiments.tasks import Data
from ewc_nb.results.saving import Identity
from ewc_nb.results.schema import LOOP, Row
from ewc_nb.sweeps.own_loop import train_loop
from ewc_nb.sweeps.probes import of_function, settings_of
from ewc_nb.sweeps.runs import Run, check_tasks
from ewc_nb.sweeps.schedule import count_steps
from ewc_nb.sweeps.stack import Tick
from ewc_nb.sweeps.workers import train_locally, train_on_cluster


@dataclass(frozen=True)
class Survey:
    """What is known before training."""

    identity: Identity
    task_count: int  # as far as is known, and at least 1
    place: str  # as in "on cpu"

    def with_codes(self, runs: Sequence[Run]) -> list[Run]:
        return [replace(run, code=self.identity.codes.get(run.name, "")) for run in runs]


@dataclass(frozen=True)
class Listener:
    """What a source tells as it trains. Each gets one call at a time, and `on_steps` may raise to stop."""

    on_estimate: Callable[[float], None]  # first, with the seconds that it will take, or 0 if that is unknown
    on_steps: Tick
    on_rows: Callable[[list[Row]], None]


def functions_among(estimators: Sequence[Any]) -> dict[str, Any]:
    return {name_of(estimator): estimator for estimator in estimators if callable(estimator)}


class Source(ABC):
    """Something that trains runs. Making one is quick, and it can be sent to a cluster's worker."""

    options: ClassVar[tuple[str, ...]]  # which of "device", "normalize" and "any estimator" are the sweep's to choose

    def load(self) -> None:  # noqa: B027
        """Read whatever takes long and cannot be interrupted."""

    @abstractmethod
    def identify(self, estimators: Sequence[Any]) -> Identity:
        """Enough to recognise saved runs, found without loading a preset's images if that can be avoided."""

    @abstractmethod
    def survey(self, runs: Sequence[Run]) -> Survey:
        """Raise now whatever would stop these runs later."""

    def survey_on(self, client: Any, runs: Sequence[Run]) -> Survey:
        """`survey`, for training on the cluster of this Dask client."""
        return self.survey(runs)

    @abstractmethod
    def count_steps(self, survey: Survey, runs: Sequence[Run]) -> int:
        """What `on_steps` will add up to."""

    @abstractmethod
    def train(self, survey: Survey, runs: Sequence[Run], listener: Listener, client: Any = None) -> None:
        """Train the runs here, or on the cluster of this Dask client."""


class ExperimentSource(Source):
    """The runs of an Experiment, which we train."""

    options = ("device", "normalize", "any estimator")

    def __init__(self, experiment: Experiment, device: Device) -> None:
        self.experiment = experiment
        self.device = device

    @cached_property
    def on_cpu(self) -> Data:
        return load_data(self.experiment)

    @cached_property
    def data(self) -> Data:
        device = get_device(self.device)  # first, since a wrong name should not wait for the data
        return self.on_cpu.to(device)

    def load(self) -> None:
        _ = self.on_cpu

    def probe(self, estimators: Sequence[Any]) -> Identity:
        functions = functions_among(estimators)
        codes = {name: of_function(f, self.experiment, self.on_cpu, self.device) for name, f in functions.items()}
        settings = settings_of(self.experiment, self.on_cpu, self.device)
        return Identity(self.experiment.name, settings, self.on_cpu.fingerprint, codes)

    def identify(self, estimators: Sequence[Any]) -> Identity:
        all_ours = self.experiment.dataset and isinstance(self.experiment.model, Network)
        if all_ours and not functions_among(estimators):
            return Identity(self.experiment.name, settings_of(self.experiment))
        try:
            return self.probe(estimators)
        except MissingData:
            return Identity(self.experiment.name)

    def survey(self, runs: Sequence[Run]) -> Survey:
        task_count = check_tasks(self.experiment, self.data, dict.fromkeys(run.seed for run in runs))
        return Survey(
            self.probe([run.estimator for run in runs]), task_count, f"on {describe_device(self.data.device)}"
        )

    def survey_on(self, client: Any, runs: Sequence[Run]) -> Survey:
        survey = client.submit(self.survey, runs, pure=False).result()  # only the workers need have the data
        return replace(survey, place=f"{survey.place}, in the cluster")

    def count_steps(self, survey: Survey, runs: Sequence[Run]) -> int:
        return count_steps(self.experiment, survey.task_count, runs)

    def train(self, survey: Survey, runs: Sequence[Run], listener: Listener, client: Any = None) -> None:
        def on_rows(rows: list[Row]) -> None:
            listener.on_rows([survey.identity.stamp(row) for row in rows])

        work = survey.task_count, runs, on_rows, listener.on_steps, listener.on_estimate
        if client is None:
            train_locally(self.experiment, self.data, *work)
        else:
            train_on_cluster(client, self.experiment, self.device, survey.identity.data or "", *work)


class LoopSource(Source):
    """The runs of a TrainingLoop, which its own function trains."""

    options = ()

    def __init__(self, loop: TrainingLoop) -> None:
        self.loop = loop

    def identify(self, estimators: Sequence[Any]) -> Identity:
        codes = {name: of_source(function) for name, function in functions_among(estimators).items()}
        return Identity(self.loop.name, LOOP + self.loop.source, "", codes)

    def survey(self, runs: Sequence[Run]) -> Survey:
        if any(run.normalize for run in runs):
            raise ValueError("A TrainingLoop computes its own Fishers. Pass normalize=True to EWC inside its `run`.")
        if any(isinstance(run.estimator, ControlFisher) for run in runs):
            raise ValueError("UNIFORM and SHUFFLED need an Experiment. In a TrainingLoop, write them as functions.")
        return Survey(self.identify([run.estimator for run in runs]), 1, "in your own loop")

    def count_steps(self, survey: Survey, runs: Sequence[Run]) -> int:
        return len(runs)

    def train(self, survey: Survey, runs: Sequence[Run], listener: Listener, client: Any = None) -> None:
        def on_row(row: Row) -> None:
            listener.on_rows([survey.identity.stamp(row)])

        listener.on_estimate(0)
        train_loop(self.loop, runs, on_row, listener.on_steps, client)


def source_of(study: ExperimentOrLoop, device: Device = None) -> Source:
    """The study's source of runs. This is the one place that asks what kind of study it is."""
    return LoopSource(study) if isinstance(study, TrainingLoop) else ExperimentSource(study, device)
