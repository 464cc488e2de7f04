"""The named experiments. Each learns five tasks of two classes."""

from ewc_nb.experiments.data import Split
from ewc_nb.experiments.experiment import PAPER_LAMBDAS, Experiment, ExperimentOrLoop
from ewc_nb.experiments.models import Network

PRESETS = {
    preset.name: preset
    for preset in (
        Experiment(
            "digits",
            Network("mlp", (64, 64, 64, 10)),
            Split("digits"),
            steps=200,
            batch=32,
            lr=0.003,
            n=12,
            b=32,
            about="8×8 digits, scaled down",
        ),
        Experiment(
            "mnist",
            Network("mlp", (784, 400, 400, 10)),
            Split("mnist"),
            steps=2000,
            batch=128,
            n=500,
            b=128,
            about="Split MNIST, the paper's protocol",
        ),
        Experiment(
            "cifar10",
            Network("resnet18", (20,)),
            Split("cifar10", standardise=True),
            steps=2000,
            batch=256,
            n=500,
            b=128,
            about="Split CIFAR-10, the paper's protocol",
        ),
        # Narrow, and with a large step, so that it forgets as much as the ResNet does.
        Experiment(
            "cifar10-small",
            Network("cnn", (8, 16, 16, 32)),
            Split("cifar10", train_per_class=512, test_per_class=512),
            steps=150,
            batch=32,
            lr=0.01,
            n=40,
            b=32,
            lambdas=(0.01, 0.1, *PAPER_LAMBDAS),
            about="Split CIFAR-10, scaled down",
        ),
        # So few images that the network fits them, and becomes as sure of them as the ResNet does.
        Experiment(
            "cifar10-fitted",
            Network("cnn", (8, 16, 32, 32)),
            Split("cifar10", train_per_class=128, test_per_class=256),
            steps=250,
            batch=32,
            lr=0.005,
            n=12,
            b=32,
            lambdas=(0.01, *PAPER_LAMBDAS[::2]),
            about="Split CIFAR-10, scaled down until the network fits its training images",
        ),
    )
}


def resolve_preset(preset: str | ExperimentOrLoop) -> ExperimentOrLoop:
    """The preset of this name. An Experiment or a TrainingLoop is returned as it is."""
    if isinstance(preset, ExperimentOrLoop):
        return preset
    if not isinstance(preset, str) or preset not in PRESETS:
        raise ValueError(
            f"There is no preset {preset!r}. Choose one of: {', '.join(PRESETS)}, "
            "or pass an Experiment or a TrainingLoop."
        )
    return PRESETS[preset]


def get_preset(preset: str | ExperimentOrLoop) -> Experiment:
    """The settings of a preset, as an Experiment. It has `steps`, `batch`, `lr`, `estimators` and `lambdas`.

    preset: "digits", "mnist", "cifar10", "cifar10-small" or "cifar10-fitted". An Experiment is returned as it is.
    """
    study = resolve_preset(preset)
    if not isinstance(study, Experiment):
        raise TypeError("This needs the model and the tasks, so pass an Experiment. A TrainingLoop can only be swept.")
    return study
