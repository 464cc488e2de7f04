"""The step of `nbgrader autograde` that runs a submission."""

from contextlib import suppress
from typing import Any

from nbclient.exceptions import CellTimeoutError, DeadKernelError
from nbformat.v4 import new_markdown_cell, new_output
from nbgrader.preprocessors import Execute
from nbgrader.utils import is_grade, is_solution

NOTE = "**To the marker:** "
HUNG = "did not finish within the time limit"
CRASHED = "ended the kernel: it crashed, ran out of memory, or called exit()"
MOST_PRINTED = 1_000_000  # characters in one cell. An endless loop that prints would fill the marker's memory.


class KernelLost(Exception):
    """A cell has ended the kernel, or cannot be interrupted."""


def shorten_errors(test: Any) -> None:
    """Cut a test's traceback down to its message, since it shows the lines of other asserts and of hidden tests."""
    for output in test.outputs:
        if output.output_type == "error" and len(output.traceback) > 1:
            output.traceback = [f"{output.ename}: {output.evalue}" if output.evalue else output.ename]


class ExecuteToTheEnd(Execute):
    """A cell that hangs or ends the kernel fails alone, where nbgrader would drop the whole submission."""

    def preprocess(self, nb: Any, resources: Any = None, km: Any = None) -> tuple[Any, Any]:
        self.stopped: dict[int, str] = {}  # by the index of a cell, what it did
        finished = None
        while finished is None:  # each new run leaves out one more cell
            with suppress(KernelLost):
                finished = super().preprocess(nb, resources, km)
        for index, what in sorted(self.stopped.items(), reverse=True):
            cell = nb.cells[index]
            message = f"This cell {what}."
            cell.outputs = [new_output("error", ename="Stopped", evalue=message, traceback=[message])]
            nb.cells.insert(index, new_markdown_cell(f"{NOTE}the next cell {what}. The later cells were still run."))
            name = cell.metadata.get("nbgrader", {}).get("grade_id", cell.source[:40])
            self.log.warning("The cell %r in the submission of %s %s.", name, resources["nbgrader"]["student"], what)
        return finished

    def preprocess_cell(self, cell: Any, resources: Any, index: int) -> tuple[Any, Any]:
        if index in self.stopped:
            return cell, resources
        try:
            super().preprocess_cell(cell, resources, index)
        except DeadKernelError:
            self.stopped[index] = CRASHED
            raise KernelLost from None
        except CellTimeoutError:
            self.stopped[index] = HUNG
            raise KernelLost from None
        if cell.cell_type == "code" and is_grade(cell) and not is_solution(cell):
            shorten_errors(cell)
        return cell, resources

    def on_cell_executed(self, **kwargs: Any) -> None:
        super().on_cell_executed(**kwargs)
        reply = kwargs["execute_reply"]["content"]
        if reply.get("ename") == self.error_on_timeout["ename"]:
            self.stopped[kwargs["cell_index"]] = HUNG
        # After exit() the kernel still replies, and the next cell would get the blame.
        if any(payload["source"] == "ask_exit" for payload in reply.get("payload", [])):
            raise DeadKernelError

    def output(self, outs: list[Any], msg: Any, display_id: Any, cell_index: int) -> Any:
        if msg["msg_type"] == "stream" and sum(len(output.get("text", "")) for output in outs) > MOST_PRINTED:
            return None
        return super().output(outs, msg, display_id, cell_index)
