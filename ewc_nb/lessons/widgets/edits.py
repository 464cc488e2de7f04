"""Notice when the notebook's code is edited while a widget still holds it."""

from typing import Any

from IPython.core.getipython import get_ipython

from ewc_nb.engine.estimators import name_of
from ewc_nb.sweeps.trainers import Trainer


def is_new_version(new: Any, old: Any) -> bool:
    """Whether both are experiments, or both functions, whose results go under the same name."""
    if callable(old):
        return callable(new) and name_of(new) == name_of(old)
    return hasattr(old, "name") and type(new) is type(old) and new.name == old.name


class Latest:
    """Follows an experiment or a function when the cell that defines it is edited and run again."""

    def __init__(self, thing: Any) -> None:
        self.thing = thing
        self.variables: list[str] = []
        self.shell: Any = get_ipython()
        if self.shell is not None:  # not now, since a loop in this cell may give its variable to another thing
            self.shell.events.register("post_run_cell", self.find_variables)

    def find_variables(self, *_: object) -> None:
        self.variables = [name for name, value in self.shell.user_ns.items() if value is self.thing]
        self.shell.events.unregister("post_run_cell", self.find_variables)

    def get(self) -> Any:
        """What a variable that held the thing holds now, if that has the same name. Otherwise the thing itself."""
        for variable in self.variables:
            value = self.shell.user_ns.get(variable)
            if value is not self.thing and is_new_version(value, self.thing):
                return value
        return self.thing


def cells_run() -> int:
    return getattr(get_ipython(), "execution_count", 0)


class EditGuard:
    """Cells can run while a widget trains, and its runs would then take up their edits half-way."""

    def __init__(self, trainer: Trainer) -> None:
        self.trainer = trainer
        self.cells = cells_run()
        self.hashes = trainer.hashes_now()

    def check(self) -> None:
        """Raise if the code has changed since the last check, unless no cell has run, so that its own runs did it."""
        hashes = self.trainer.hashes_now()
        cells = cells_run()
        if hashes != self.hashes and cells != self.cells:
            self.trainer.watched = []  # or it would take the edit for its runs' own change
            raise RuntimeError(
                "The code was edited while it trained, so its latest runs are not kept. Press Run again."
            )
        self.hashes = hashes
        self.cells = cells
