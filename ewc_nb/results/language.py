"""The stored numbers of lesson 10. They are losses and traces, so they are plain tables and no results files."""

from pathlib import Path

import pandas as pd

FOLDER = Path(__file__).parent / "lesson-10"
TABLES = ("characters", "distilgpt2-traces", "distilgpt2-losses")


def stored_language(table: str) -> pd.DataFrame:
    """A stored table of lesson 10. Its column `python_version` names the Python whose texts were used.

    table: "characters" has the character model's test losses on English and Python for each seed, estimator and λ.
        "distilgpt2-losses" has the same for one short fine-tuning of distilgpt2, and "distilgpt2-traces" has
        the traces of its Fishers for each parameter tensor. A row with no λ is the model before it learned Python.
    """
    if table not in TABLES:
        raise ValueError(f"There is no stored table {table!r}. There are: {', '.join(TABLES)}.")
    return pd.read_csv(FOLDER / f"{table}.csv", dtype={"python_version": str})
