"""An experiment's settings, as a results file holds them."""

from torch import nn

from ewc_nb.core.modes import train_mode
from ewc_nb.core.tasks import as_scored
from ewc_nb.experiments.experiment import Experiment
from ewc_nb.experiments.hashing import Walk, digest
from ewc_nb.experiments.models import make_model
from ewc_nb.experiments.tasks import Data, split_tasks


def fixed_weights(experiment: Experiment) -> str:
    """A hash of the model's shapes, and of the weights that the seed does not decide, such as pretrained ones."""
    one, other = (make_model(experiment, seed).state_dict() for seed in (0, 1))
    walk = Walk()
    fixed = {name: walk.hash(t) for name, t in one.items() if walk.hash(t) == walk.hash(other.get(name))}
    return digest([(name, list(getattr(t, "shape", [])), fixed.get(name)) for name, t in one.items()])


def has_layers_held_in_eval(model: nn.Module) -> bool:
    """Whether some dropout, or some layer with running statistics, is in eval mode during training."""
    for layer in train_mode(model).modules():
        depends_on_mode = isinstance(layer, nn.modules.dropout._DropoutNd) or hasattr(layer, "running_mean")
        if depends_on_mode and not layer.training:
            return True
    return False


def settings_of(experiment: Experiment, data: Data | None = None, code: str = "") -> str:
    """What must be equal, beside the data, for two runs to be comparable. A preset needs no `data` and no `code`."""
    users_model = "model" in experiment.code
    parts = [f"code:{digest([code, fixed_weights(experiment)])}"] if users_model else [str(experiment.model), code]
    parts.append(f"steps={experiment.steps} batch={experiment.batch} lr={experiment.lr:g}")
    if experiment.hold_out:
        parts.append(f"hold_out={experiment.hold_out:g}")
    # Runs that an earlier release saved lack these words, and were scored or trained otherwise.
    tasks = [] if data is None else split_tasks(data, 0)
    if any(as_scored(task, tasks).classes != task.classes for task in tasks):
        parts.append("class-incremental")
    if users_model and has_layers_held_in_eval(make_model(experiment, 0)):
        parts.append("frozen-in-eval-mode")
    if getattr(experiment.tasks, "standardise", False):
        parts.append("standardised")
    return " ".join(filter(None, parts))
