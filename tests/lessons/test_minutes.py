"""Each lesson states the minutes that the method of docs/teaching.md gives. Run as a script, this prints them."""

import re
import sys
from collections import Counter

import nbformat
import pytest

from ewc_nb.publish.handout import lessons

WORDS_A_MINUTE = 110
SOLUTION = re.compile(r"### BEGIN SOLUTION(.*?)### END SOLUTION", re.DOTALL)
STATED = re.compile(r"Allow about (\d+) minutes(?:, and (\d+) more for the optional parts?)?\.")


def count_lines(code):
    return sum(1 for line in code.splitlines() if line.strip())


def minutes_of_code(cell):
    tags = cell.metadata.get("tags", [])
    minutes = sum("image/png" in output.get("data", {}) for output in cell.outputs)
    if "folded" not in tags:
        minutes += count_lines(SOLUTION.sub("", cell.source)) / 10
    if "exercise" in tags:
        minutes += 10 if count_lines("\n".join(SOLUTION.findall(cell.source))) > 5 else 5
    return minutes


def minutes_by_part(path):
    """An optional part runs from a heading that starts with "Optional" to the next heading of its level or above."""
    minutes = Counter(main=0, optional=0)
    part = "main"
    optional_level = 0
    for cell in nbformat.read(path, 4).cells:
        if cell.cell_type == "code":
            minutes[part] += minutes_of_code(cell)
            continue
        for line in cell.source.splitlines():
            heading = re.match(r"(#+) (.*)", line)
            if heading and (part == "main" or len(heading[1]) <= optional_level):
                part = "optional" if heading[2].startswith("Optional") else "main"
                optional_level = len(heading[1])
            minutes[part] += len(line.split()) / WORDS_A_MINUTE + line.count("$$") / 2
            minutes[part] += line.count("**Predict") + line.count("**Discuss")
    return minutes


def stated_minutes(path):
    stated = STATED.search(" ".join(nbformat.read(path, 4).cells[0].source.split()))
    assert stated, "The first cell must say: Allow about N minutes[, and M more for the optional part]."
    return [int(stated[1]), int(stated[2] or 0)]


@pytest.mark.parametrize("path", [path for path in lessons() if "01" <= path.name < "11"], ids=lambda path: path.stem)
def test_a_lesson_states_its_minutes(path):
    assert stated_minutes(path) == [5 * round(minutes / 5) for minutes in minutes_by_part(path).values()]


def test_the_core_path_fits_four_hours():
    assert sum(stated_minutes(path)[0] for path in lessons() if "01" <= path.name < "06") <= 240


if __name__ == "__main__":
    for name in sys.argv[1:] or lessons():
        print(name, ", ".join(f"{part} {minutes:.1f}" for part, minutes in minutes_by_part(name).items()))
