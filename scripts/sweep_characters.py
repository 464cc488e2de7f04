"""Train lesson 10's character model for each seed, estimator and λ: python scripts/sweep_characters.py

The code is taken from the lesson's cells that are tagged `study`. It takes about five minutes on one core.
If it is interrupted, the same command goes on with the next seed.
"""

import json
import platform
from functools import partial

import nbformat
import pandas as pd
from tqdm import tqdm

from ewc_nb import fisher_diagonal
from ewc_nb.publish.course_files import LESSONS
from ewc_nb.results.language import FOLDER

SEEDS = 10
LAMBDAS = [0.1, 1, 10, 100, 1000]


def lessons_code():
    """Run the lesson's cells that define the texts and the model, and return their variables."""
    names = {"device": "cpu"}
    for cell in nbformat.read(LESSONS / "10_language_models.ipynb", 4).cells:
        if "study" in cell.metadata.get("tags", []):
            exec(cell.source, names)
    return names


def store(rows, table):
    frame = pd.DataFrame(rows).assign(python_version=platform.python_version())
    frame.to_csv(FOLDER / f"{table}.csv", index=False, float_format="%.7g")


def store_in_parts(rows_of, parts, table):
    """Store the rows of each part. A file keeps the finished parts until the last one is done."""
    unfinished = FOLDER / f"{table}.unfinished.json"
    finished = json.loads(unfinished.read_text()) if unfinished.exists() else []
    for part in tqdm(parts[len(finished) :], desc=table):
        finished.append(list(rows_of(part)))
        unfinished.write_text(json.dumps(finished))
    store([row for rows in finished for row in rows], table)
    unfinished.unlink()


def runs_of_seed(lesson, seed):
    """All the runs of a seed start from one model, which has learned English."""
    english_model, examples = lesson["learn_english"](seed)

    def row(estimator, lam, model):
        return {"seed": seed, "estimator": estimator, "lam": lam, **lesson["test_losses"](model)}

    yield row("before Python", None, english_model)
    yield row("NO EWC", 0, lesson["learn_python"](english_model, None, 0, seed))
    for estimator in lesson["ESTIMATORS"]:
        fisher = fisher_diagonal(english_model, examples, estimator, seed=seed)
        for lam in LAMBDAS:
            yield row(str(estimator), lam, lesson["learn_python"](english_model, fisher, lam, seed))


if __name__ == "__main__":
    store_in_parts(partial(runs_of_seed, lessons_code()), range(SEEDS), "characters")
