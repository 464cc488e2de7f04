"""One hash of all the code and values that a user's object reaches. When in doubt, it has changed.

The walk follows what pickle would save, and goes on into the user's own functions, classes and modules, and into
the variables that they name. What an installed library defines counts by its name.
"""

import dis
import hashlib
import inspect
import io
import sys
import sysconfig
import threading
import uuid
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, fields, is_dataclass
from functools import cache, cached_property, reduce
from importlib.util import find_spec
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any

import cloudpickle
import numpy as np
import torch

from ewc_nb.experiments.code_text import code_text, nested

LIBRARY_FOLDERS = sysconfig.get_path("stdlib"), Path(__file__).parents[1]
WITHOUT_VALUE = torch.device, io.IOBase, type(threading.Lock()), type(threading.RLock())  # they say where, not what
REACH_ANYTHING = {"globals", "eval", "exec"}
ADDED_TO_CLASSES = {"_abc_impl", "__replace__"}  # by Python, and not alike in each version
NAMES_KEPT = 40  # in a row of results

UNREADABLE: dict[int, tuple[Any, str]] = {}  # by id: an object that pickle cannot read, and the word that stands for it


def digest(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:16]


# Whose code is it?


@cache
def is_installed(file: str) -> bool:
    path = Path(file).resolve()
    in_packages = bool({"site-packages", "dist-packages"} & set(path.parts))
    return in_packages or any(path.is_relative_to(Path(folder).resolve()) for folder in LIBRARY_FOLDERS)


def is_library(module: str | None) -> bool:
    """Whether the module of this name belongs to Python, to an installed package or to us. Nothing is imported."""
    top = (module or "__main__").partition(".")[0]
    try:
        spec = None if top == "__main__" else find_spec(top)
    except (ImportError, ValueError):  # such as a module that was made by hand
        return False
    if spec is None:
        return False
    places = [spec.origin] if spec.origin else list(spec.submodule_search_locations or [])
    return spec.origin in ("built-in", "frozen") or any(map(is_installed, places))


def library_name(value: Any) -> str | None:
    """The name under which a library offers this function or class, if one does."""
    owner = type(getattr(value, "__self__", None))  # random.shuffle is a method of a hidden generator
    for holder, attribute in ((value, "__qualname__"), (owner, "__name__")):
        with suppress(AttributeError, KeyError):
            module = holder.__module__
            name = getattr(value, attribute)
            if reduce(getattr, name.split("."), sys.modules[module]) is value and is_library(module):
                return f"{module}.{name}"
    return None


def is_written_by_python(name: str, value: Any) -> bool:
    """Whether Python itself has put this into a class or module, as it does `__doc__` or a dataclass's `__init__`."""
    code = getattr(inspect.unwrap(value), "__code__", None) if inspect.isfunction(value) else None
    if name in ADDED_TO_CLASSES or (code is not None and code.co_qualname.startswith("__create_fn__")):
        return True
    is_method = callable(value) or isinstance(value, classmethod | property)
    return name.startswith("__") and name.endswith("__") and not is_method


def own_modules_imported(function: FunctionType) -> Iterator[ModuleType]:
    """The user's modules that the function imports when it runs. They are imported now."""
    for code in nested(function.__code__):
        steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
        for level, names, step in zip(steps, steps[1:], steps[2:], strict=False):
            if step.opname == "IMPORT_NAME" and (level.argval or not is_library(step.argval)):
                with suppress(ImportError):  # the function may allow for that itself
                    yield __import__(step.argval, function.__globals__, None, names.argval, level.argval)


def globals_named(function: FunctionType) -> list[str]:
    steps = (step for code in nested(function.__code__) for step in dis.get_instructions(code))
    loads = "LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS"
    return sorted({step.argval for step in steps if step.opname in loads} - {"__name__", "__file__"})


# The walk


class Walk:
    """Hashes values. Each variable that the user's code names is hashed apart, so that a message can name it."""

    def __init__(self) -> None:
        self.seen: dict[int, tuple[Any, str]] = {}  # by id. Keeping the value keeps its id from being used again.
        self.depth = 0
        self.places: dict[tuple[int, str], int] = {}
        self.variables: list[tuple[str, Any]] = []  # names and values, in the order in which they were met

    def variable(self, holder: object, name: str, value: Any) -> tuple[str, int]:
        """Queue a variable. Returns its name, and a number that tells it from others of that name."""
        if (id(holder), name) not in self.places:
            self.places[id(holder), name] = sum(other == name for other, _ in self.variables)
            self.variables.append((name, value))
        return name, self.places[id(holder), name]

    def hash(self, value: Any) -> str:
        if type(value) in (type(None), bool, int, float, complex, str):
            return repr(value)
        if id(value) not in self.seen:
            self.seen[id(value)] = value, f"circle {self.depth}"  # if it leads back to itself
            self.depth += 1
            try:
                contents = self.contents(value)
            except Exception:  # only this very object, in this process, is known to be the same
                contents = UNREADABLE.setdefault(id(value), (value, uuid.uuid4().hex))[1]
            self.depth -= 1
            self.seen[id(value)] = value, digest(contents)
        return self.seen[id(value)][1]

    def each(self, values: Any) -> list[str]:
        return [self.hash(value) for value in values]

    def contents(self, value: Any) -> Any:
        """What the value consists of, with a hash in place of each part."""
        kind = type(value)
        if kind in (list, tuple):
            return kind.__name__, self.each(value)
        if kind is dict:
            return "dict", self.each(value), self.each(value.values())
        if kind in (set, frozenset):
            return "set", sorted(self.each(value))
        if kind in (bytes, bytearray):
            return hashlib.sha256(value).hexdigest()
        if isinstance(value, WITHOUT_VALUE):
            return "no value"
        if kind in (torch.Tensor, torch.nn.Parameter) and value.layout == torch.strided:
            numbers = value.detach().cpu().flatten().clone(memory_format=torch.contiguous_format).view(torch.uint8)
            return (
                str(value.dtype),
                tuple(value.shape),
                value.requires_grad,
                hashlib.sha256(numbers.numpy().data).hexdigest(),
            )
        if (kind is np.ndarray or isinstance(value, np.generic)) and not value.dtype.hasobject:
            return str(value.dtype), value.shape, self.contents(value.tobytes())
        if isinstance(value, ModuleType):
            return self.of_module(value)
        name = library_name(value) if inspect.isroutine(value) else None
        if name:
            return name
        if isinstance(value, type):
            return self.of_class(value)
        if isinstance(value, FunctionType):
            return self.of_function(value)
        if isinstance(value, cached_property):
            return self.hash(value.func)
        return self.as_pickled(value)

    def as_pickled(self, value: Any) -> Any:
        reducer: Callable[[Any], Any] | None = cloudpickle.Pickler.dispatch_table.get(type(value))
        recipe = reducer(value) if reducer else value.__reduce_ex__(4)
        if isinstance(recipe, str):  # it goes by a name, as a function under lru_cache does
            return recipe, self.each([type(value), getattr(value, "__wrapped__", None)])
        return self.each(list(part) if isinstance(part, Iterator) else part for part in recipe)

    def of_module(self, module: ModuleType) -> Any:
        """All of a user's module, since any of its variables may be looked up while the code runs."""
        if is_library(module.__name__):
            return module.__name__
        names = sorted(name for name, value in vars(module).items() if not is_written_by_python(name, value))
        return [self.variable(vars(module), name, vars(module)[name]) for name in names]

    def of_class(self, kind: type) -> Any:
        made_by_exec = vars(kind).get("__module__") == "builtins"
        if is_library(kind.__module__) and not made_by_exec:
            return kind.__module__, kind.__qualname__
        members = {name: value for name, value in sorted(vars(kind).items()) if not is_written_by_python(name, value)}
        defaults = [(f.name, f.default, f.default_factory) for f in fields(kind)] if is_dataclass(kind) else []
        return kind.__name__, self.each([kind.__bases__, type(kind), members, defaults])

    def of_function(self, function: FunctionType) -> Any:
        code = function.__code__
        variables = []
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            with suppress(ValueError):  # it has no value yet
                variables.append(self.variable(cell, name, cell.cell_contents))
        given = self.each([function.__defaults__, function.__kwdefaults__, vars(function)])
        if is_library(function.__globals__.get("__name__")):  # such as the wrapper that torch.no_grad() makes
            return code.co_qualname, variables, given
        for name in globals_named(function):
            if name in function.__globals__:
                variables.append(self.variable(function.__globals__, name, function.__globals__[name]))
            elif name in REACH_ANYTHING:
                variables.append(self.variable(code, f"{name}()", uuid.uuid4().hex))
        return code_text(code, code.co_filename), variables, given, self.each(own_modules_imported(function))


@dataclass(frozen=True)
class CodeHash:
    """The hash of all that something reaches, and a short hash for each variable on the way."""

    whole: str  # as in "code:1f2e3d4c5b6a7988"
    reached: str  # as in "run=1f2e lr=77aa"


def hash_as_it_is(things: dict[str, Any]) -> CodeHash:
    """things: by the names that a message should use for them."""
    walk = Walk()
    walk.variables += things.items()
    hashes = defaultdict(list)
    for name, value in walk.variables:  # the list grows on the way
        hashes[name].append(walk.hash(value))
    own = dict.fromkeys(name for name, value in walk.variables if not inspect.ismodule(value) and name != "__class__")
    reached = [f"{name}={digest(hashes[name])[:4]}" for name in own]
    return CodeHash(f"code:{digest(sorted(hashes.items()))}", " ".join(reached[:NAMES_KEPT]))


# Runs may change what they reach, as when they fill a cache. That is no edit: one longer sweep would do it too.

BEFORE_ITS_RUNS: dict[str, CodeHash] = {}  # by the hash after them


def hash_code(things: dict[str, Any]) -> CodeHash:
    """`hash_as_it_is`, but for the changes that were passed to `allow_changes` in this process."""
    found = hash_as_it_is(things)
    return BEFORE_ITS_RUNS.get(found.whole, found)


def allow_changes(things: dict[str, Any], before: CodeHash) -> None:
    """Note that only the things' own runs have changed them since they had this hash."""
    BEFORE_ITS_RUNS[hash_as_it_is(things).whole] = before
