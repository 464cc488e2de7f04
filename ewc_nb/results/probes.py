"""Format 3 told users' code apart by probes: a hash, and numbers that may differ by rounding. Such runs still pool."""

import re

import pandas as pd

NUMBER = re.compile(r"/(-?\d+)")  # as in "probe:1f2e3d4c5b/48211/-1234"
ROUNDING = 10  # in the numbers' own steps, of 0.0001


def agree(one: str, other: str) -> bool:
    numbers = zip(NUMBER.findall(one), NUMBER.findall(other), strict=False)
    return NUMBER.sub("/", one) == NUMBER.sub("/", other) and all(abs(int(a) - int(b)) <= ROUNDING for a, b in numbers)


def as_first_seen(texts: pd.Series) -> pd.Series:
    """Probes that differ only by rounding all become the first of them."""
    firsts: dict[str, str] = {}
    for text in texts.unique():
        firsts[text] = next((first for first in firsts.values() if agree(first, text)), text)
    return texts.map(firsts).astype(texts.dtype)


def with_one_text_for_each_probe(runs: pd.DataFrame) -> pd.DataFrame:
    return runs.assign(**{column: as_first_seen(runs[column]) for column in ("settings", "data", "code")})
