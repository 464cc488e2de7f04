"""The one import of a lesson. docs/reference.md lists these names, and says what later releases keep."""

from ewc_nb.auditing.conversion import convert_lambda
from ewc_nb.auditing.inference import audit
from ewc_nb.core import loops
from ewc_nb.core.training import accuracy, batches, train_run, train_task
from ewc_nb.engine.diagonal import fisher_diagonal
from ewc_nb.engine.estimators import Batched, Empirical, Exact, Sample, Signs, trace
from ewc_nb.engine.penalty.ewc import EWC
from ewc_nb.experiments.devices import get_device
from ewc_nb.experiments.experiment import Experiment, TrainingLoop
from ewc_nb.experiments.presets import get_preset
from ewc_nb.experiments.snapshots import setup, take_snapshots, trained
from ewc_nb.lessons.comparison import compare_layers
from ewc_nb.lessons.exercises.checks import check
from ewc_nb.lessons.exercises.mysteries import MYSTERIES
from ewc_nb.lessons.exercises.scenarios import compare_scenarios
from ewc_nb.lessons.exercises.toy import permuted_digits, toy_tasks
from ewc_nb.lessons.exercises.unknown import unknown_fisher
from ewc_nb.lessons.plots.charts import (
    fair_sample,
    plot_bars,
    plot_grid,
    plot_intervals,
    plot_lines,
    plot_panels,
    plot_scales,
)
from ewc_nb.lessons.plots.fisher import (
    plot_batches,
    plot_draws,
    plot_ellipses,
    plot_gradient_grid,
    plot_matrices,
    plot_parabolas,
    plot_probabilities,
    plot_squares,
)
from ewc_nb.lessons.plots.language import plot_passages, plot_trade_off
from ewc_nb.lessons.plots.parameters import plot_agreement, plot_carriers, plot_scatter
from ewc_nb.lessons.plots.sweep import plot_paired, plot_sweeps
from ewc_nb.lessons.plots.training import (
    plot_accuracy_matrix,
    plot_confusion,
    plot_forgetting,
    plot_network,
    plot_scenarios,
    plot_tasks,
    plot_toy,
    plot_training,
    plot_valleys,
)
from ewc_nb.lessons.widgets.controls import checkbox, dropdown, slider
from ewc_nb.lessons.widgets.explorer import explore
from ewc_nb.lessons.widgets.fishers import FisherExplorer, parameter_explorer
from ewc_nb.lessons.widgets.question import Question
from ewc_nb.lessons.widgets.sweep import SweepWidget
from ewc_nb.lessons.widgets.wall import ForgettingWall
from ewc_nb.results.language import stored_language
from ewc_nb.results.loading import load_results, paper_curves, paper_table, stored_permuted_digits, stored_successors
from ewc_nb.results.reporting import methods_paragraph, readable
from ewc_nb.results.saving import save_results
from ewc_nb.results.summary import best, by_seed, caption, curves, paired, without_size
from ewc_nb.sweeps.sweep import sweep
