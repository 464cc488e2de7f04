"""The wall of digits: two networks that train again whenever a control moves."""

import math
from collections import defaultdict
from dataclasses import dataclass, field
from functools import cache
from html import escape
from pathlib import Path
from typing import Any

import ipywidgets as w
import pandas as pd

from ewc_nb.engine.estimators import Signs, check_count, name_of
from ewc_nb.engine.penalty.ewc import check_lambda
from ewc_nb.experiments.data import load_data
from ewc_nb.experiments.devices import Device, describe_device, get_device
from ewc_nb.experiments.experiment import Experiment
from ewc_nb.experiments.hashing import hash_code
from ewc_nb.experiments.models import Network
from ewc_nb.experiments.presets import get_preset
from ewc_nb.experiments.tasks import split_tasks
from ewc_nb.lessons.plots.style import power
from ewc_nb.lessons.plots.wall import AXIS_LEFT, AXIS_WIDTH, WallFigure, strengths, two_digits
from ewc_nb.lessons.widgets.controls import LABEL, LambdaInput, as_typed, checkbox, dropdown, hbox, set_visible, slider
from ewc_nb.lessons.widgets.edits import Latest
from ewc_nb.lessons.widgets.jobs import Job, ask_if_long
from ewc_nb.lessons.widgets.panel import unattended
from ewc_nb.lessons.widgets.training import TrainingPanel
from ewc_nb.results.loading import stored_runs
from ewc_nb.results.schema import NO_EWC, to_frame
from ewc_nb.results.summary import curves, without_size
from ewc_nb.sweeps.choosing import choose_estimators
from ewc_nb.sweeps.histories import History, train_histories
from ewc_nb.sweeps.runs import AfterFirstTask, Run, count_steps
from ewc_nb.sweeps.schedule import time_step

LAMBDAS = [10 ** (k / 4) for k in range(-8, 53)]
NONE = "no EWC"
TASKS = 5  # of images: one for each task of a preset


@cache
def stored_curves(preset: Experiment, normalize: bool) -> dict[str, pd.DataFrame]:
    by_name = stored_runs(preset, normalize).groupby("estimator")
    return {str(name): curves(runs).sort_values("lam") for name, runs in by_name}


def steps_with(lam: float) -> list[float]:
    """The slider's steps. λ takes the place of the nearest one, so that each step stays under its place on the axis."""
    if not LAMBDAS[0] <= lam <= LAMBDAS[-1]:
        raise ValueError(f"The wall takes λ from {as_typed(LAMBDAS[0])} to {as_typed(LAMBDAS[-1])}.")
    nearest = min(LAMBDAS, key=lambda step: abs(math.log(step / lam)))
    return [lam if step == nearest else step for step in LAMBDAS]


def under_the_axis(lam: LambdaInput) -> w.HBox:
    """The slider's row, in which its track spans just what the picture's λ axis does."""
    width = AXIS_LEFT + AXIS_WIDTH
    lam.slider.layout = {"width": f"{width:.2%}", "margin": "0 12px 0 0", "flex": "none"}
    lam.slider.style.description_width = f"{AXIS_LEFT / width:.2%}"
    lam.slider.continuous_update = False
    lam.slider.add_class("ewc-on-axis")
    return w.HBox([lam.slider, lam.box], layout={"align_items": "center"})


@dataclass
class Trained:
    """What is kept for one preset and seed."""

    first: AfterFirstTask | None = None
    histories: dict[tuple[Any, ...], History] = field(default_factory=dict)  # by the run's key


class ForgettingWall(TrainingPanel):
    """Two networks learn five tasks, each with its own estimator and λ. The arguments set the controls.

    preset, seed, device: as for `setup`, but the preset must be one of ours.
    left, right: "no EWC", a name from the menu such as "BATCHED (b)", or any estimator that `sweep` takes.
    lam: the λ of both sides, or of the left one if there is a `right_lam`.
    right_lam: the right side's own λ.
    traces: show λ times the trace of each task's Fisher.
    stored: show the stored sweep's curves, which give away the best λ.
    """

    def __init__(
        self,
        preset: str | Experiment = "digits",
        seed: int = 0,
        device: Device = None,
        *,
        left: Any = "EXACT",
        right: Any = "BATCHED (b)",
        lam: float = 1e3,
        right_lam: float | None = None,
        traces: bool = True,
        stored: bool = False,
    ) -> None:
        super().__init__("wall", get_preset(preset))
        if not self.preset.dataset or not isinstance(self.preset.model, Network):
            raise ValueError("The wall shows the presets only. For your own experiment, use SweepWidget.")
        self.device = get_device(device)
        seed = check_count("seed", seed, least=0)
        self.trained: dict[tuple[Experiment, int], Trained] = defaultdict(Trained)
        self.figures: dict[tuple[Experiment, int], WallFigure] = {}
        self.step_seconds: dict[Experiment, float] = {}
        self.runs: list[Run] = []  # left and right, as the controls ask for them
        self.training: tuple[Experiment, list[Run]] | None = None
        self.stopped = False  # by Cancel, until a control moves
        self.shows_earlier_runs = True  # as points in the chart
        self.extras: dict[str, Latest] = {}  # by name, the estimators that the usual menu lacks
        left, right = self.add_to_menu(left, right)

        self.lam = LambdaInput("Both λ", check_lambda(lam), steps_with, self.guarded(self.tie_and_start))
        first_right = check_lambda(lam if right_lam is None else right_lam)
        self.right_lam = LambdaInput("Right λ", first_right, steps_with, self.guarded(self.untie_and_start))
        self.controls |= {
            "left": dropdown("Left", list(self.estimators()), left),
            "right": dropdown("Right", list(self.estimators()), right),
            "lam": self.lam.slider,
            "right_lam": self.right_lam.slider,
            "same_lam": checkbox("Same λ", right_lam is None),
            "task": slider("After task", range(1, TASKS + 1), value=TASKS),
            "seed": w.BoundedIntText(seed, min=0, max=max(seed, 10**9), description="Seed", **LABEL),
            "normalize": checkbox("Each Fisher sums to 1"),
            "traces": checkbox("λ × trace", traces),
            "stored": checkbox("Stored curves", stored),
        }
        self.lay_out()
        for name in ("preset", "left", "right", "same_lam", "seed", "normalize"):
            self.controls[name].observe(self.guarded(self.tie_and_start), "value")
        for name in ("task", "traces", "stored"):
            self.controls[name].observe(self.guarded(self.refresh), "value")
        self.guarded(self.tie_and_start)()
        if unattended():
            self.try_controls()
        elif self.preset.dataset == "digits":  # a moment, and the saved notebook gets its still picture
            self.wait()

    def lay_out(self) -> None:
        c = self.controls
        c["task"].layout.width = "270px"
        c["seed"].layout.width = "120px"
        self.run_button.description = "Train"
        self.image.layout.margin = "0"
        sliders = [under_the_axis(self.lam), under_the_axis(self.right_lam)]
        buttons = [self.cancel_button, self.run_button, self.download_button, self.anyway_button]
        self.arrange(
            hbox(c["left"], c["right"], c["task"], c["seed"]),
            w.VBox([self.image, *sliders], layout={"max_width": self.image.layout.max_width}),
            hbox(c["same_lam"], c["normalize"], c["traces"], c["stored"], self.lam.refusal, self.right_lam.refusal),
            hbox(c["preset"], self.progress, *buttons, self.status),
            self.problem,
        )

    def try_controls(self) -> None:
        """Move the controls, raise if a callback did, and leave no sign of it in the picture."""
        same_lam = self.value("same_lam")
        self.move_controls("preset", "left", "right", "same_lam", "seed")
        self.controls["same_lam"].value = same_lam
        self.wait()
        kept = self.trained[self.scene]
        kept.histories = {run.key: kept.histories[run.key] for run in self.runs}
        self.refresh()

    def add_to_menu(self, *sides: Any) -> list[str]:
        """Each side's entry in the menu. An estimator that has none yet gets one."""
        usual = self.estimators()
        names = []
        for side in sides:
            if side is None or (isinstance(side, str) and side.upper() == NO_EWC):
                names.append(NONE)
            elif isinstance(side, str) and side in usual:
                names.append(side)
            else:
                others = [extra.get() for extra in self.extras.values()]
                (estimator,) = choose_estimators([side], self.preset)
                choose_estimators([*others, estimator], self.preset)  # refuses two functions of one name
                name = next((name for name, known in usual.items() if known == estimator), name_of(estimator))
                if name not in usual:
                    self.extras[name] = Latest(estimator)
                names.append(name)
        return names

    def estimators(self) -> dict[str, Any]:
        """By names that hold for every preset, whatever its n and b."""
        usual = {without_size(str(e)): e for e in (*self.preset.estimators, Signs())}
        return {NONE: None} | usual | {name: extra.get() for name, extra in self.extras.items()}

    @property
    def scene(self) -> tuple[Experiment, int]:
        return self.preset, self.value("seed")

    def read_controls(self) -> list[Run]:
        runs = []
        for menu, lam in (("left", "lam"), ("right", "right_lam")):
            estimator = self.estimators()[self.value(menu)]
            if estimator is None:
                runs.append(Run(None, 0.0, self.value("seed")))
            else:
                code = hash_code({"estimator": estimator}).whole if callable(estimator) else ""
                runs.append(Run(estimator, self.value(lam), self.value("seed"), self.value("normalize"), code))
        return runs

    def missing(self) -> list[Run]:
        histories = self.trained[self.scene].histories
        return list({run.key: run for run in self.runs if run.key not in histories}.values())

    def tie_and_start(self) -> None:
        self.lam.slider.description = "Both λ" if self.value("same_lam") else "Left λ"
        if self.value("same_lam"):
            self.right_lam.show(self.value("lam"))
        self.start()

    def untie_and_start(self) -> None:
        if self.value("same_lam"):
            self.controls["same_lam"].value = False  # which starts
        else:
            self.start()

    def start(self, *, ask: bool = True) -> None:
        """Train what the controls ask for and is not yet here. A job for an earlier position gives way."""
        self.stopped = False
        self.runs = self.read_controls()
        preset = self.preset
        runs = self.missing()
        kept = self.trained[self.scene]

        def work(job: Job) -> None:
            with job.data_on(self.device, preset) as data:
                place = describe_device(self.device)
                steps = count_steps(preset, data.sizes, runs)
                if kept.first is not None:
                    steps -= preset.steps
                if preset not in self.step_seconds:
                    job.begin("Timing a few steps")
                    self.step_seconds[preset] = time_step(preset, data, 1, job.tick)
                if ask:
                    ask_if_long(steps * self.step_seconds[preset], preset, f"on {place}")
                what = " and ".join(run.name if run.estimator else NONE for run in runs)
                job.begin(f"Training {what} on {place}", steps)
                kept.first, found = train_histories(preset, data, runs, kept.first, job.tick)
            with self.lock:
                kept.histories.update(zip([run.key for run in runs], found, strict=True))

        def go_on() -> None:
            if not self.stopped and self.missing():
                self.start()

        if self.busy and self.worker is not None:
            if self.training != (preset, runs):
                self.worker.cancel.set()
        elif runs:
            self.training = preset, runs
            self.launch(work, then=go_on)
        else:
            self.forget_failure()
        self.refresh()

    def cancel(self) -> None:
        self.stopped = True
        super().cancel()

    def refresh(self) -> None:
        missing = self.missing()
        histories = self.trained[self.scene].histories
        set_visible(self.run_button, bool(missing) and not self.busy)
        if missing:
            if not self.busy:
                outdated = " The picture is still of the earlier settings." if self.image.value else ""
                self.status.value = ("Cancelled." if self.stopped else "Not trained.") + outdated
            return
        preset, seed = self.scene
        if self.scene not in self.figures:
            self.figures[self.scene] = WallFigure(preset, split_tasks(load_data(preset), seed), LAMBDAS)
            if len(self.figures) > 4:  # each keeps many pictures
                del self.figures[next(iter(self.figures))]
        normalize = self.value("normalize")
        sides = [histories[run.key] for run in self.runs]
        tried = [side.row for side in sides]
        if self.shows_earlier_runs:
            codes = {row["code"] for row in tried}  # an edited function's earlier runs are not its own
            rows = [history.row for history in histories.values() if history.row["code"] in codes]
            tried = [row for row in rows if row["estimator"] == NO_EWC or row["normalize"] == normalize]
        stored = stored_curves(preset, normalize) if self.value("stored") else {}
        picture = self.figures[self.scene].frame(sides, self.value("task"), tried, stored, self.value("traces"))
        self.set_picture(picture, self.in_words(sides))
        if not self.busy:
            self.status.value = f"Trained on {escape(sides[0].row['device'])}. {self.page_text()}"

    def in_words(self, sides: list[History]) -> str:
        """The picture, for readers who cannot see it."""
        after = self.value("task")
        sentences = [f"Each task's test images after task {after}, with the mistakes of two networks marked."]
        for side in sides:
            row = side.row
            name = NONE if row["estimator"] == NO_EWC else f"{row['estimator']} at λ = {power(row['lam'])}"
            scores = ", ".join(f"{right.float().mean():.0%}" for right in side.right[after - 1])
            sentences.append(f"With {name}, the tasks score {scores}.")
            if self.value("traces") and row["estimator"] != NO_EWC:
                sentences.append(f"Its λ × trace is {', '.join(map(two_digits, strengths(row, TASKS)[:after]))}.")
        return " ".join(sentences)

    def page_values(self) -> dict[str, list[Any]]:
        if self.for_page:
            return self.for_page
        lambdas = [10.0**k for k in (0, 1, 2, 3, 4, 5, 7, 9)]
        both = [False, True]
        offer = {"stored": both, "lam": [*lambdas, self.value("lam")]}
        if self.value("same_lam"):
            return {"normalize": both, **offer, "task": list(range(1, TASKS + 1))}
        return {**offer, "right_lam": [*lambdas, self.value("right_lam")]}

    def page_text(self) -> str:
        rows = [self.trained[self.scene].histories[run.key].row for run in self.runs]
        left, right = (f"{row['accuracy']:.1%}" if row["status"] == "ok" else "none (diverged)" for row in rows)
        return f"Final mean accuracy: {left} and {right}."

    def page(self, folder: Path) -> str:
        self.shows_earlier_runs = False  # those would be the export's, and not the reader's
        self.refresh()
        return super().page(folder)

    def wait(self) -> pd.DataFrame:
        """Block until the wall is drawn. Returns a results row for each side, or none if it was cancelled."""
        super().wait()
        histories = self.trained[self.scene].histories
        return to_frame([] if self.missing() else [histories[run.key].row for run in self.runs])
