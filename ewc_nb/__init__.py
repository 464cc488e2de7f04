"""The Fisher Information in Elastic Weight Consolidation: estimators, the penalty and λ sweeps."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from ewc_nb.auditing.conversion import convert_lambda
from ewc_nb.auditing.inference import audit
from ewc_nb.engine.diagonal import fisher_diagonal
from ewc_nb.engine.estimators import Batched, Empirical, Exact, Sample, Signs
from ewc_nb.engine.penalty.ewc import EWC
from ewc_nb.experiments.experiment import Experiment, TrainingLoop
from ewc_nb.version import __version__ as __version__

if TYPE_CHECKING:
    from ewc_nb.results.loading import load_results
    from ewc_nb.results.saving import save_results
    from ewc_nb.sweeps.sweep import sweep

__all__ = [
    "EWC",
    "Batched",
    "Empirical",
    "Exact",
    "Experiment",
    "Sample",
    "Signs",
    "TrainingLoop",
    "audit",
    "convert_lambda",
    "fisher_diagonal",
    "load_results",
    "save_results",
    "sweep",
]

# These bring in pandas, which someone who only wants the Fisher should not wait for.
_LAZY = {
    "load_results": "ewc_nb.results.loading",
    "save_results": "ewc_nb.results.saving",
    "sweep": "ewc_nb.sweeps.sweep",
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'ewc_nb' has no attribute {name!r}")
    return getattr(import_module(_LAZY[name]), name)
