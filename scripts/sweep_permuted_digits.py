"""Sweep lesson 9's own training loop, into the stored file: python scripts/sweep_permuted_digits.py

The code is taken from the lesson's cells that are tagged `study`. It trains every run again.
"""

import runpy
import tempfile
from pathlib import Path

import nbformat

from ewc_nb import sweep
from ewc_nb.publish.course_files import LESSONS
from ewc_nb.results.loading import PERMUTED_DIGITS, STORED

SEEDS = 20


def lessons_code(folder):
    """Its variables. The code runs from a file, so that its hash is made from its source, as in the lesson."""
    cells = nbformat.read(LESSONS / "09_beyond_the_diagonal.ipynb", 4).cells
    sources = [cell.source for cell in cells if "study" in cell.metadata.get("tags", [])]
    path = Path(folder, "lesson_9.py")
    path.write_text("\n".join(["seed = 0", "device = 'cpu'", *sources]), "utf-8")
    return runpy.run_path(str(path))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        names = lessons_code(folder)
        out = STORED / f"{PERMUTED_DIGITS}.csv"
        out.unlink(missing_ok=True)  # rows of the lesson's earlier code would otherwise stop the sweep
        sweep(names["study"], seeds=SEEDS, out=out)
        sweep(names["study"], seeds=SEEDS, estimators=[names["replay"], names["joint"]], lambdas=0, out=out)
