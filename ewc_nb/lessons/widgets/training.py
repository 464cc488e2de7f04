"""What the widgets that train share: a job in the background, its progress, Cancel, and the offer of missing data."""

import threading
import time
from collections.abc import Callable
from functools import partial
from html import escape
from typing import Any, ClassVar

import ipywidgets as w
from tqdm import tqdm

from ewc_nb.experiments.downloads import MEGABYTES, MissingData, download
from ewc_nb.experiments.experiment import ExperimentOrLoop, TrainingLoop
from ewc_nb.experiments.presets import PRESETS, resolve_preset
from ewc_nb.lessons.widgets.controls import descendants, dropdown, html_area, notice, set_visible
from ewc_nb.lessons.widgets.jobs import Job, TooLong
from ewc_nb.lessons.widgets.panel import Panel, kernel_request

SECONDS_BETWEEN_REDRAWS = 0.7  # drawing holds Python's lock, and more of it would starve the training


def running_cell() -> tuple[str | None, str | None]:
    """The id of the cell that is running, and the id of this one run of it. None where the client gives none."""
    message = kernel_request()
    metadata = message.get("metadata", {})
    cell = metadata.get("cellId") or metadata.get("colab", {}).get("cell_id")
    return cell, message.get("header", {}).get("msg_id")


class TrainingPanel(Panel):
    """A widget that trains. A subclass gives `start`, which calls `launch`, and `refresh`, which shows the state."""

    by_cell: ClassVar[dict[str, list["TrainingPanel"]]] = {}  # the widgets that each cell made when it last ran

    def __init__(self, name: str, preset: str | ExperimentOrLoop) -> None:
        super().__init__(name)
        first = resolve_preset(preset)
        # A loop's functions stand for its own methods, and mean nothing to a preset.
        self.presets = {first.name: first} if isinstance(first, TrainingLoop) else PRESETS | {first.name: first}
        self.controls["preset"] = dropdown("Preset", list(self.presets), first.name)
        self.worker: Job | None = None  # the latest job
        self.busy = False
        self.unsent: set[tuple[w.Widget, str]] = set()

        self.status = html_area("status")
        self.progress = w.FloatProgress(max=1.0, layout={"width": "110px"})
        self.run_button = self.button("Run", partial(self.start, ask=True), button_style="primary")
        self.cancel_button = self.button("Cancel", self.cancel, disabled=True)
        self.download_button = self.button("Download", self.download, button_style="warning")
        self.anyway_button = self.button("Train anyway", partial(self.start, ask=False), button_style="warning")
        self.pulse = w.Button(disabled=True, layout={"display": "none"})  # page.html clicks it
        self.pulse.add_class("ewc-pulse").on_click(self.send_again)
        self.controls["preset"].observe(self.guarded(self.forget_failure), "value")
        self.forget_failure()
        self.replace_earlier_run()

    def replace_earlier_run(self) -> None:
        """Stop the widgets of this cell's earlier run, whose Cancel buttons are gone. Leave all others alone."""
        cell, self.cell_run = running_cell()
        if cell is None:
            return
        made = TrainingPanel.by_cell.get(cell, [])
        for old in made:
            if old.cell_run != self.cell_run:
                old.cancel()
                old.join()
        TrainingPanel.by_cell[cell] = [widget for widget in made if widget.cell_run == self.cell_run] + [self]

    def button(self, label: str, action: Callable[[], None], **options: Any) -> w.Button:
        button = w.Button(description=label, layout={"width": "auto", "min_width": "80px"}, **options)
        button.on_click(self.guarded(action))
        return button

    def arrange(self, *children: w.Widget) -> None:
        super().arrange(*children, self.pulse)
        for widget in descendants(self.box):
            widget.observe(self.note_change)

    def note_change(self, change: Any) -> None:
        if threading.current_thread().name == "ewc-nb-watcher" and change.name in change.owner.keys:
            self.unsent.add((change.owner, change.name))

    def send_again(self, *_: object) -> None:
        """Colab drops what a thread sends to the page. The same, sent in answer to a click, arrives."""
        with self.lock:
            while self.unsent:
                widget, name = self.unsent.pop()
                widget.send_state(name)
            self.pulse.disabled = not self.busy

    def value(self, control: str) -> Any:
        return self.controls[control].value

    @property
    def preset(self) -> Any:
        """The experiment or loop that is chosen in the menu Preset."""
        return self.presets[self.value("preset")]

    def start(self, *, ask: bool) -> None:
        """Train what the controls ask for. With `ask`, work that would take hours waits for Train anyway."""
        raise NotImplementedError

    def refresh(self) -> None:
        raise NotImplementedError

    def forget_failure(self) -> None:
        self.report("job", None)
        set_visible(self.download_button, False)
        set_visible(self.anyway_button, False)

    def as_notice(self, error: BaseException) -> str:
        if isinstance(error, TooLong):
            return notice("warning", f"{error} Press Train anyway, or choose less.")
        return super().as_notice(error)

    def launch(self, work: Callable[[Job], object], then: Callable[[], None] = lambda: None) -> None:
        """Run `work` in the background, and `then` unless it fails."""
        self.forget_failure()
        self.worker = Job(work)
        self.busy = True
        self.pulse.disabled = False
        watcher = threading.Thread(target=self.watch, args=[self.worker, then], name="ewc-nb-watcher", daemon=True)
        self.show_progress()
        self.worker.start()
        watcher.start()

    def watch(self, job: Job, then: Callable[[], None]) -> None:
        def finish() -> None:
            self.busy = False
            if isinstance(job.error, MissingData):
                self.download_button.description = f"Download {job.error.dataset} ({MEGABYTES[job.error.dataset]} MB)"
                set_visible(self.download_button, True)
                job.error = FileNotFoundError(job.error.advice("Press Download"))
            set_visible(self.anyway_button, isinstance(job.error, TooLong))
            self.report("job", job.error)
            if job.error is None:
                then()

        while True:
            job.join(SECONDS_BETWEEN_REDRAWS)
            with self.lock:
                ended = not job.is_alive()
                if ended:
                    self.guarded(finish, "finish")()
                self.guarded(self.refresh, "refresh")()
                self.show_progress()
            if ended:
                return

    def describe_progress(self, job: Job) -> str:
        return job.phase

    def show_progress(self) -> None:
        """The buttons and the bar, and while a job runs, the status line."""
        job = self.worker
        self.run_button.disabled = self.busy
        self.cancel_button.disabled = job is None or not self.busy or job.cancel.is_set()
        self.progress.value = job.done / job.total if job and job.total and self.busy else 0
        if job is not None and self.busy:
            seconds = job.seconds_left or 0
            left = f"{tqdm.format_interval(seconds)} left" if seconds >= 2 else ""
            self.status.value = escape("Stopping…" if job.cancel.is_set() else f"{self.describe_progress(job)}… {left}")

    def cancel(self) -> None:
        if self.worker is not None and self.busy:
            self.worker.cancel.set()
            self.show_progress()

    def download(self) -> None:
        """Fetch the chosen preset's data, and go on with what needed it."""
        dataset = self.preset.dataset

        def work(job: Job) -> None:
            def on_bytes(name: str, done: int, total: int) -> None:
                if job.phase != f"Downloading {name}":
                    job.begin(f"Downloading {name}", total)
                job.tick(done - job.done)

            job.begin(f"Downloading {dataset}")
            job.wait_for(partial(download, dataset, on_bytes))

        def go_on() -> None:
            if self.worker is not None and not self.worker.cancel.is_set():
                self.start(ask=True)

        if not self.busy:
            self.launch(work, go_on)

    def join(self, meanwhile: Callable[[], None] = lambda: None) -> None:
        """Block until no job runs. Interrupting the kernel cancels the job."""
        try:
            while True:
                with self.lock:  # one job may be leading to another
                    if not self.busy:
                        return
                meanwhile()
                time.sleep(0.01)
        except KeyboardInterrupt:
            self.cancel()
            raise

    def wait(self) -> Any:
        self.join()
        self.send_again()
        self.check()
