"""An edit to anything that a function reaches changes its hash, and nothing else does."""

import importlib
import itertools
import linecache
import os
import sys
from pathlib import Path

import pytest

from ewc_nb.experiments import code_text
from ewc_nb.experiments.hashing import hash_code
from helpers import run

SOURCE = '''
import dataclasses, enum, functools, logging, math, re, threading, types, typing
from random import shuffle
import numpy as np, pandas as pd, torch
from torch.nn.functional import relu as activation

RATE = 0.1
TABLE = {"a": [1, 2], "b": {"x", "y", "z"}}
WEIGHTS = torch.tensor([1.5, 2.5], dtype=torch.bfloat16)
ARRAY = np.arange(7)
FRAME = pd.DataFrame({"c": [11, 12]})
OPTIONS = types.SimpleNamespace(width=64)
PATTERN = re.compile("first")
LOCK, LOG, PLACE = threading.Lock(), logging.getLogger("mine"), torch.device("cpu")
BACKBONE = torch.nn.Sequential(torch.nn.Dropout(0.25))
UNUSED = 5

@dataclasses.dataclass
class Config:
    depth: int = 3
    sizes: list = dataclasses.field(default_factory=lambda: [21])

class Kind(enum.Enum):
    ONE = 31

class Base(torch.nn.Module):
    SHARE = 0.75
    def forward(self, x):
        return x + 41

class Net(Base):
    def __init__(self):
        super().__init__()
        self.size = 51
    @property
    def scale(self):
        return 61
    @staticmethod
    def shift():
        return 71
    @functools.cached_property
    def once(self):
        return 81

@functools.lru_cache
def cached(n=91):
    return n if n < 2 else cached(n - 1)

@torch.no_grad()
def decorated():
    return math.sin(101)

def closing(factor):
    def inner(*, power=111):
        return factor**power, inner
    return inner

closure = closing(121)
bound = functools.partial(closing, factor={"lr": 131})
method = Net().forward
one, two = lambda: 141, lambda: lambda: 151

def run(seed):
    """Words."""
    used = TABLE, WEIGHTS, ARRAY, FRAME, OPTIONS, PATTERN, LOCK, LOG, PLACE, BACKBONE, Config, Kind.ONE, shuffle
    return used, cached, decorated, closure, bound, method, two, [activation(RATE) for _ in f"{seed:>{seed}} {'a'}"]
'''
EDITS = [
    *((str(n), str(n + 1)) for n in (0.1, 1.5, 11, 64, 21, 31, 0.75, 41, 51, 61, 71, 81, 91, 101, 111, 121, 131)),
    ("0.25", "0.5"),
    ("151", "152"),
    ("[1, 2]", "[2, 1]"),
    ('"z"', '"w"'),
    ("bfloat16", "float16"),
    ("arange(7)", "arange(7.0)"),
    ('"first"', '"second"'),
    ("int = 3", "int = 4"),
    ("import relu as", "import gelu as"),
    ("math.sin", "math.cos"),
    ("no_grad", "enable_grad"),
    ("Dropout(0.25))", "Dropout(0.25)).eval()"),
]
NO_EDITS = [
    ("def run", "\n\n# A comment.\ndef run"),
    ("Words.", "Other words."),
    ("x + 41", "(\n x+41  # why\n)"),
    ("UNUSED = 5", "UNUSED = 6"),
    ("141", "142"),
    ('device("cpu")', 'device("cuda")'),
    ("one, two = lambda: 141, ", "two = "),
]
cells = itertools.count()


def in_a_cell(source, keep_text=True):
    """The hash of `run`, with the source kept as IPython keeps a cell's."""
    name = f"<cell {next(cells)}>"
    if keep_text:
        linecache.cache[name] = len(source), None, source.splitlines(True), name
    exec(compile(source, name, "exec"), names := {"__name__": "__main__"})
    return hash_code({"run": names["run"]}).whole


@pytest.mark.parametrize("keep_text", [True, False], ids=["with its source", "typed at a prompt"])
def test_every_edit_gives_a_hash_of_its_own(keep_text):
    assert all(old in SOURCE for old, _ in EDITS)
    hashes = {edit: in_a_cell(SOURCE.replace(*edit), keep_text) for edit in [("", ""), *EDITS]}
    assert len(set(hashes.values())) == len(hashes), hashes
    assert in_a_cell(SOURCE, keep_text) == hashes["", ""]


@pytest.mark.parametrize("edit", NO_EDITS)
def test_what_cannot_change_a_run_is_no_edit(edit):
    assert edit[0] in SOURCE
    assert in_a_cell(SOURCE.replace(*edit)) == in_a_cell(SOURCE)


@pytest.mark.slow
def test_a_script_has_the_hash_of_a_notebook_in_any_process():
    Path("script.py").write_text(
        f"{SOURCE}\nfrom ewc_nb.experiments.hashing import hash_code\nprint(hash_code({{'run': run}}).whole)"
    )
    found = {run(sys.executable, "script.py", env=os.environ | {"PYTHONHASHSEED": seed}).strip() for seed in "12"}
    assert found == {in_a_cell(SOURCE)}


def test_a_functions_text_is_the_same_in_every_version_of_python():
    """The expected text is written out, so that whichever Python runs the tests must arrive at it."""
    source = "one, two = lambda: 0, lambda n: f'{n:>{n}}'\n"
    Path("two.py").write_text(source)
    exec(compile(source, "two.py", "exec"), names := {})
    texts = [code_text.code_text(names[name].__code__, "two.py") for name in ("one", "two")]
    n = ("value", ("Name", [("id", "n"), ("ctx", ("Load", []))]))
    inner = ("FormattedValue", [n, ("conversion", -1)])
    body = ("f", [("FormattedValue", [n, ("conversion", -1), ("format_spec", ("f", ["'>'", inner]))])])
    assert texts == [
        repr(("Lambda", [("args", ("arguments", [])), ("body", "0")])),
        repr(("Lambda", [("args", ("arguments", [("args", [("arg", [("arg", "n")])])])), ("body", body)])),
    ]


@pytest.mark.parametrize(
    "use",
    [
        "import helpers_of_mine\ndef run(): return helpers_of_mine.rate()",
        "import helpers_of_mine\ndef run(): return getattr(helpers_of_mine, 'ra' + 'te')()",
        "from helpers_of_mine import rate\ndef run(): return rate()",
        "def run():\n    from helpers_of_mine import rate\n    return rate()",
    ],
)
def test_a_users_module_counts_as_it_is_loaded_and_not_as_its_file_says(use, monkeypatch):
    monkeypatch.syspath_prepend(Path.cwd())
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.delitem(sys.modules, "helpers_of_mine", raising=False)
    Path("helpers_of_mine.py").write_text("def rate():\n    return 0.1\n")
    first = in_a_cell(use)
    Path("helpers_of_mine.py").write_text("def rate():\n    return 0.25\n")
    assert in_a_cell(use) == first
    importlib.reload(sys.modules["helpers_of_mine"])
    assert in_a_cell(use) != first


@pytest.mark.parametrize("source", ["numbers = (n for n in [1])\ndef run(): return numbers", "def run(): eval('a')"])
def test_what_cannot_be_read_has_changed(source):
    assert in_a_cell(source) != in_a_cell(source)
