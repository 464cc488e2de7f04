"""The λ slider, over a stored sweep, a class's files, or a sweep that trains in the background."""

import os
import warnings
from html import escape, unescape
from os import PathLike
from pathlib import Path
from typing import Any

import ipywidgets as w
import pandas as pd
from tqdm import tqdm

from ewc_nb.engine.estimators import Signs, name_of
from ewc_nb.experiments.devices import Device, available_devices, get_device
from ewc_nb.experiments.experiment import CONTROL_FISHERS, ExperimentOrLoop, five_estimators
from ewc_nb.lessons.plots.style import power
from ewc_nb.lessons.plots.sweep import SweepFigure, sweep_view, why_no_paper
from ewc_nb.lessons.widgets.controls import LABEL, LambdaInput, checkbox, dropdown, hbox, html_area, notice, set_visible
from ewc_nb.lessons.widgets.edits import EditGuard, Latest
from ewc_nb.lessons.widgets.jobs import Job, TooLong, ask_if_long
from ewc_nb.lessons.widgets.live_runs import LiveRuns
from ewc_nb.lessons.widgets.panel import FOLDER_VARIABLE, unattended
from ewc_nb.lessons.widgets.training import TrainingPanel
from ewc_nb.results.identity import Identity
from ewc_nb.results.loading import functions_apart, load_results, stored_presets
from ewc_nb.results.schema import NO_EWC, Row, to_frame, trimmed
from ewc_nb.results.summary import quantity
from ewc_nb.sweeps.choosing import choose_estimators, choose_runs
from ewc_nb.sweeps.runs import Listener, Run
from ewc_nb.sweeps.schedule import gpu_advice, time_warning
from ewc_nb.sweeps.trainers import missing, trainer_for


def read_files(place: str, subject: ExperimentOrLoop) -> tuple[pd.DataFrame, str]:
    """The preset's runs in a file or folder, and a note of what is left out."""
    if not place.strip():
        return to_frame([]), "Type the name of a results file, or of a folder of them, and press Enter."
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        runs = load_results(Path(place.strip()))
    ours = runs[runs.preset.str.replace(r" \(variant \d+\)$", "", regex=True) == subject.name]
    ours = ours[ours.preset.isin(ours.preset.mode()[:1])]
    notes = [str(warning.message) for warning in caught]
    others = runs.drop(ours.index)
    if len(others):
        notes.append(f"Not shown: {quantity(len(others), 'run')} of {', '.join(others.preset.unique())}.")
    return ours, "\n".join(notes)


class SweepWidget(TrainingPanel):
    """The λ slider, over a stored sweep, over results files, or over a sweep that Run trains in the background.

    preset, device, seeds, estimators, lambdas: as for `sweep`. They set the controls, and so what Run trains.
    out: the results file that gets each finished live run, and gives it back after a restart. None keeps no file.
    files: a results file or a folder of them, to show in place of the stored sweep.

    Its `live` holds the live runs, one row for each, and `wait()` returns them once the sweep has ended.
    """

    def __init__(
        self,
        preset: str | ExperimentOrLoop = "digits",
        *,
        device: Device = None,
        seeds: Any = 1,
        estimators: Any = None,
        lambdas: Any = None,
        out: str | PathLike[str] | None = "live-runs.csv",
        files: str | PathLike[str] | None = None,
    ) -> None:
        if out is not None and str(out).lower() in ("none", "null", "false"):
            raise ValueError(f"out is {out!r}, which would be a file's name. Write None to keep no file.")
        super().__init__("sweep", preset)
        first = self.preset
        device = str(get_device(device))
        asked = choose_runs(first, seeds, estimators, lambdas, False)
        self.lambdas = None if lambdas is None else sorted({run.lam for run in asked if run.estimator})
        chosen = choose_estimators(estimators, first)
        self.extras = [e for e in chosen if e not in (*five_estimators(*first.sizes), Signs(), *CONTROL_FISHERS)]
        self.chosen = list(map(name_of, chosen))
        self.followed = [Latest(thing) for thing in (first, *self.extras)]
        self.kept = LiveRuns(out)
        self.identities: dict[str, Identity] = {}  # by preset: what its live runs are made with
        self.figure: SweepFigure | None = None
        self.about = ""
        self.files_note = ""
        self.warning = ""
        self.what_trains = ""  # what the latest job trains, as in "71 digits runs finished on cpu"
        self.total = 0  # of its runs
        self.finished = 0
        self.drawn = 0
        self.choice: object = None  # what the controls asked for when the status was last written

        seeds = tuple(dict.fromkeys(run.seed for run in asked))
        counts = sorted({seeds, *(tuple(range(n)) for n in (1, 2, 3, 5, 10, 30))}, key=len)
        labels = [str(len(s)) if s == tuple(range(len(s))) else f"numbers {', '.join(map(str, s))}" for s in counts]
        self.grid = self.lambdas or [1e3]  # the slider's steps, until `redraw` sets them
        self.lam = LambdaInput("λ", self.grid[0], self.steps_with, self.guarded(self.slide, "slider"))
        self.ticks = [checkbox(name_of(e), e in chosen) for e in self.offered()]
        self.controls |= {
            "source": dropdown("Show", ["stored", "live", "files"], "stored" if files is None else "files"),
            "over_stored": checkbox("Over the stored band", True),
            "normalize": checkbox("Each Fisher sums to 1"),
            "paper": checkbox("The paper's curves"),
            "files": w.Text(str(files or ""), description="File or folder", continuous_update=False, **LABEL),
            **{f"estimator_{i}": tick for i, tick in enumerate(self.ticks)},
        }
        redrawing = list(self.controls.values())
        self.controls |= {
            "lam": self.lam.slider,
            "seeds": dropdown("Seeds", list(zip(labels, counts, strict=True)), seeds),
            "device": dropdown(
                "Device", [device, *(kind for kind in available_devices() if not device.startswith(kind))]
            ),
            "one_lambda": checkbox("Only the slider's λ"),
        }
        c = self.controls
        c["lam"].layout = {"flex": "1 1 300px"}
        c["seeds"].layout = {"width": "auto", "max_width": "220px"}
        self.look_in_file()
        live = self.live
        if not unattended() and files is None and len(live):
            c["source"].value = "live"
            c["normalize"].value = bool(live[live.estimator != NO_EWC]["normalize"][-1:].any())
        for control in redrawing:
            control.observe(self.guarded(self.redraw), "value")
        for name in ("seeds", "device", "one_lambda"):
            c[name].observe(self.guarded(self.show_texts), "value")
        self.banner = html_area("banner")
        self.readout = html_area("readout")
        self.notes = html_area("notes")
        buttons = self.run_button, self.cancel_button, self.download_button, self.anyway_button
        self.arrange(
            hbox(c["preset"], c["source"], c["normalize"], c["paper"], *self.ticks),
            self.banner,
            self.image,
            hbox(c["lam"], self.lam.box, c["files"], c["over_stored"]),
            self.lam.refusal,
            self.readout,
            hbox(c["seeds"], c["device"], c["one_lambda"], *buttons, self.progress),
            self.status,
            self.problem,
            self.notes,
        )
        self.redraw()

    def steps_with(self, lam: float) -> list[float]:
        """A typed λ becomes one more step of the slider."""
        return sorted({*self.grid, lam})

    @property
    def live(self) -> pd.DataFrame:
        """The chosen preset's finished live runs, with the file's, but not those of earlier code."""
        identity = self.identities.get(self.preset.name)
        return to_frame([]) if identity is None else functions_apart(trimmed(identity.own_runs(self.kept.all())))[0]

    def look_in_file(self) -> None:
        """Take in the file's runs. Telling which are this preset's may be slow, so it is only done if it has some."""
        subject = self.preset
        self.kept.read_file()
        if subject.name not in self.identities and (self.kept.all().preset == subject.name).any():
            try:
                with trainer_for(subject)(subject, self.extras) as trainer:
                    self.identities[subject.name] = trainer.identify()
            except Exception as error:  # of a user's function, which Run will show in full
                self.kept.note = f"The runs in {self.kept.name} are not shown: {error}"

    def applies(self, option: str) -> bool:
        """Whether the chosen subject leaves this to the sweep. A user's own loop chooses its device, for example."""
        return option in trainer_for(self.preset).options

    def can_train(self, estimator: Any) -> bool:
        return self.applies("any estimator") or name_of(estimator) in self.chosen

    def offered(self) -> list[Any]:
        return [*five_estimators(*self.preset.sizes), Signs(), *CONTROL_FISHERS, *self.extras]

    def ticked(self) -> list[Any]:
        return [e for e, tick in zip(self.offered(), self.ticks, strict=True) if tick.value and self.can_train(e)]

    def asked(self) -> list[Run]:
        """The runs that the controls ask for."""
        lambdas = self.value("lam") if self.value("one_lambda") else self.lambdas
        normalize = self.value("normalize") and self.applies("normalize")
        return choose_runs(self.preset, self.value("seeds"), self.ticked(), lambdas, normalize)

    def runs_to_show(self) -> pd.DataFrame | None:
        self.files_note = ""
        if self.value("source") == "stored":
            return None
        if self.value("source") == "live":
            return self.live
        try:
            runs, self.files_note = read_files(self.value("files"), self.preset)
        except (OSError, ValueError) as error:
            runs = to_frame([])
            self.report("controls", error)
        return runs

    def redraw(self) -> None:
        c = self.controls
        subject = self.preset
        source = self.value("source")
        normalize = self.value("normalize") and self.applies("normalize")
        for option in ("normalize", "device"):
            set_visible(c[option], self.applies(option))
        for estimator, tick in zip(self.offered(), self.ticks, strict=True):
            tick.description = name_of(estimator)
            set_visible(tick, self.can_train(estimator))
        reason = why_no_paper(subject, normalize)
        c["paper"].description = f"The paper's curves ({reason})" if reason else "The paper's curves"
        c["paper"].disabled = bool(reason)
        set_visible(c["files"], source == "files")
        set_visible(c["over_stored"], source != "stored")
        self.drawn = self.finished
        if not self.busy:
            self.look_in_file()
        runs = self.runs_to_show()
        self.drawn_identity = self.identities.get(subject.name)
        names = list(map(name_of, self.ticked()))
        if runs is not None:  # a file may hold estimators that have no box
            names += sorted(set(runs.estimator) - {NO_EWC, *(name_of(e) for e in self.offered() if self.can_train(e))})
        options = {"over_stored": self.value("over_stored"), "paper": self.value("paper")}
        if source == "live" and FOLDER_VARIABLE in os.environ:
            source = "saved"  # nothing is live on a page
        view = sweep_view(subject, normalize, names, source=source, runs=runs, lambdas=self.lambdas or (), **options)
        self.figure = None
        self.about = f"<b>{source.upper()}</b> · {escape(view.about)}"
        lam = self.value("lam")
        typed = lam not in self.grid
        self.grid = [step for step in view.lambdas if step > 0] or [lam]
        if not typed:
            lam = next((step for step in self.grid if step >= lam), self.grid[-1])
        self.lam.show(lam)
        self.figure = SweepFigure(view)
        self.move()
        self.show_texts()

    def slide(self) -> None:
        self.move()
        if self.value("one_lambda"):
            self.show_texts()

    def move(self) -> None:
        if self.figure is None:  # drawing it failed
            return
        lam = self.value("lam")
        self.set_picture(self.figure.frame(lam), f"{self.figure.alt} A line marks λ = {power(lam)}.")
        scores = {name: means.percent for name, means in self.figure.at(lam).items()}
        absent = "no curve has a point here · " if self.figure.curves and not scores else ""
        scores |= dict(zip(["no EWC"], self.figure.baseline.percent, strict=False))
        listed = " · ".join(f"{escape(name)} <b>{percent:.1f}%</b>" for name, percent in scores.items())
        self.readout.value = f"At λ = {power(lam)}: {absent}{listed or 'no runs'}"

    def is_empty(self) -> bool:
        """Whether the chart has nothing to show at the slider's λ."""
        quoted = self.value("paper") and not self.controls["paper"].disabled
        return self.figure is None or not (self.figure.at(self.value("lam")) or quoted)

    def page_values(self) -> dict[str, list[Any]]:
        if self.for_page:
            return self.for_page
        presets = stored_presets() if self.preset.name in stored_presets() else [self.preset.name]
        both = [False, True]
        lambdas = [*self.grid, *(10.0**k for k in range(-2, 14))]
        return {"preset": presets, "normalize": both, "paper": both, "lam": lambdas}

    def page(self, folder: Path) -> str:
        """A page has no Run button. It shows the stored sweep, or where there is none, what Run would train."""
        if self.worker is None and self.value("source") != "files":
            self.controls["source"].value = "stored"
            if self.figure is not None and not self.figure.curves:
                self.start(ask=True)
                self.wait()
        return super().page(folder)

    def page_text(self) -> str:
        return f"{self.readout.value}<br>{self.about}"

    def show_texts(self) -> None:
        """The texts follow from the controls and the runs. How a Run ended is told until the choice changes."""
        asked = self.asked() if self.ticked() else []
        choice = self.preset.name, self.value("device"), asked
        if choice != self.choice and not self.busy:
            self.worker = None
            self.forget_failure()
        self.choice = choice
        idle = not self.busy and "job" not in self.errors
        empty = self.figure is not None and not self.figure.curves and self.value("source") != "files"
        advice = self.gpu_advice() or " Press Run."
        self.banner.value = self.about + advice if idle and empty and asked else self.about
        notes = [self.files_note, self.kept.note, self.warning if self.busy else ""]
        self.notes.value = "".join(notice("note", note) for note in notes)
        if not self.busy:
            where = f"Live runs are kept in {self.kept.name}." if self.kept.name and not self.kept.note else ""
            self.status.value = escape(" ".join(part for part in (self.outcome(), self.plan(asked), where) if part))

    def gpu_advice(self) -> str:
        return gpu_advice(self.preset) if self.value("device") == "cpu" else ""

    def plan(self, asked: list[Run]) -> str:
        """What Run would train now."""
        if not asked:
            return "Tick an estimator."
        identity = self.identities.get(self.preset.name)
        left = asked if identity is None else missing(asked, self.kept.all(), identity)
        if not left:
            return "These runs are all finished. Choose more seeds to add some."
        lambdas = sorted({run.lam for run in asked if run.estimator})
        at = f"λ = {power(lambdas[0])}" if len(lambdas) == 1 else f"{len(lambdas)} values of λ"
        seeds = quantity(len(self.value("seeds")), "seed")
        rest = f": {len(left):,} of those {len(asked):,} runs are left" if len(left) < len(asked) else ""
        return f"Run trains {quantity(len(self.ticked()), 'estimator')} at {at}, on {seeds}{rest}.{self.gpu_advice()}"

    def outcome(self) -> str:
        """How the latest Run ended. Empty if there was none, or if it had nothing to train."""
        job = self.worker
        if job is None or isinstance(job.error, TooLong):
            return ""
        if job.error:
            state = "Failed"
        elif not self.what_trains or self.finished != self.total:
            state = "Cancelled"
        elif self.total:
            state = "Done"
        else:
            return ""
        return f"{state}: {self.finished} of {self.total} {self.what_trains}." if self.what_trains else f"{state}."

    def describe_progress(self, job: Job) -> str:
        return f"Running: {self.finished} of {self.total} {self.what_trains}" if job.phase == "Running" else job.phase

    def refresh(self) -> None:
        if self.value("source") == "live" and self.drawn_identity != self.identities.get(self.preset.name):
            self.redraw()  # the curves on the screen are of earlier code
        elif self.finished > self.drawn:
            if self.drawn == 0 and self.value("source") != "live":
                self.controls["source"].value = "live"  # not sooner, so that a failure leaves the stored curves in view
            elif self.value("source") == "live":
                self.redraw()
        self.show_texts()

    def take_up_edits(self) -> None:
        """Use the experiment and the functions as the notebook now defines them."""
        experiment, *extras = (latest.get() for latest in self.followed)
        if experiment is not self.presets[experiment.name] or extras != self.extras:
            self.presets[experiment.name] = experiment
            self.extras = extras
            self.redraw()

    def start(self, again: bool = False, *, ask: bool = False) -> None:
        """Train what the controls ask for. Runs that are already here are left out, unless `again`.

        ask: as the Run button does, wait for Train anyway if the sweep would take hours.
        """
        if self.busy:
            return
        self.take_up_edits()
        subject = self.preset
        asked = self.asked()
        device = get_device(self.value("device"))
        trainer = trainer_for(subject)(subject, self.extras, device)
        guard = EditGuard(trainer)
        self.what_trains = ""
        self.warning = ""
        self.finished = 0
        self.drawn = 0

        def train(job: Job) -> None:
            ready = trainer.get_ready(asked)
            self.identities[subject.name] = ready.identity
            self.kept.read_file()
            self.kept.add([])  # says now, not after the first run, if the file cannot be written
            runs = asked if again else missing(asked, self.kept.all(), ready.identity)
            self.total = len(runs)
            self.what_trains = f"{subject.name} runs finished {ready.place}"

            def begin(seconds: float) -> None:
                if ask:
                    ask_if_long(seconds, subject, ready.place)
                self.warning = time_warning(seconds, subject)
                job.begin("Running", trainer.count_steps(ready, runs), seconds or None)

            def keep(rows: list[Row]) -> None:
                guard.check()
                self.kept.add(list(map(ready.identity.stamp, rows)))
                self.finished += len(rows)

            if runs:
                job.begin("Timing a few steps")
                trainer.train(ready, runs, Listener(keep, job.tick, begin))

        def work(job: Job) -> None:
            with trainer:
                try:
                    job.load(subject, trainer.load)
                    with job.using(device):
                        train(job)
                finally:
                    guard.check()

        def show_what_was_there() -> None:
            if self.what_trains and not self.total:
                self.controls["source"].value = "live"

        self.launch(work, show_what_was_there)
        self.show_texts()

    def wait(self) -> pd.DataFrame:
        """Block until the sweep ends, then raise whatever a callback or the worker raised. Returns `live`.

        The widget may not be in view yet, so a bar shows the progress. Interrupting the kernel cancels the sweep.
        """
        form = "{percentage:3.0f}%|{bar}| {desc}"
        with tqdm(total=1.0, bar_format=form, delay=2, mininterval=0.5, miniters=0, leave=False) as bar:

            def show_in_the_cell() -> None:
                bar.set_description_str(unescape(self.status.value), refresh=False)
                bar.update(self.progress.value - bar.n)

            if not unattended():
                self.join(show_in_the_cell)
        super().wait()
        return self.live

    def run_unattended(self, wait: bool | None = None) -> pd.DataFrame | None:
        """Try the controls, press Run and wait. By default only under papermill: waiting would block Cancel.

        Under papermill the notebook is a test, so it trains even the runs that the file holds.
        """
        if wait not in (None, True, False):
            raise ValueError(f"wait must be True, False or None, not {wait!r}. papermill needs the capital letter.")
        if not (unattended() if wait is None else wait):
            return None
        self.move_controls()
        self.guarded(lambda: self.start(again=unattended()))()
        return self.wait()
