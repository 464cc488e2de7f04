"""What a loaded function's code says, without its comments, its layout or the version of Python.

Compiled code differs between versions of Python, so the source is preferred. But the file may have changed since it
was loaded, so a source counts only if it compiles to the loaded code.
"""

import __future__

import ast
import linecache
import warnings
from collections.abc import Iterator
from functools import cache, lru_cache
from types import CodeType
from typing import Any

FUNCTIONS = ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda


def constants_of(value: Any) -> Any:
    """A constant of compiled code, or all that the code consists of but for its place in the file."""
    if isinstance(value, CodeType):
        names = value.co_names, value.co_varnames, value.co_freevars, value.co_cellvars
        arguments = value.co_argcount, value.co_posonlyargcount, value.co_kwonlyargcount, value.co_flags
        return value.co_code, value.co_exceptiontable, names, arguments, list(map(constants_of, value.co_consts))
    if isinstance(value, frozenset):
        return sorted(map(repr, value))  # a set's order differs between processes
    return repr(value)


def nested(code: CodeType) -> Iterator[CodeType]:
    """The code, and that of every function, class and comprehension inside it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from nested(constant)


@lru_cache(maxsize=64)
def compiled(source: str, flags: int) -> tuple[ast.Module, list[CodeType]]:
    """The source's tree and its code, both as a module compiles it and as a notebook does, statement by statement."""
    flags |= ast.PyCF_ALLOW_TOP_LEVEL_AWAIT
    with warnings.catch_warnings(action="ignore"):  # they were shown when it was loaded
        tree = ast.parse(source)
        units = [tree, *(ast.Module([statement], []) for statement in tree.body)]
        codes = [compile(unit, "<source>", "exec", flags, dont_inherit=True) for unit in units]
    return tree, [inner for code in codes for inner in nested(code)]


def starts_like(node: Any, code: CodeType) -> bool:
    """Whether this function of the tree has the code's name and first line."""
    first_line = min(part.lineno for part in [node, *getattr(node, "decorator_list", [])])
    return (getattr(node, "name", "<lambda>"), first_line) == (code.co_name, code.co_firstlineno)


def holds(node: Any, code: CodeType) -> bool:
    """Whether the code lies in the body of this lambda."""
    start = node.body.lineno, node.body.col_offset
    end = node.body.end_lineno, node.body.end_col_offset
    return any(start <= (line, column or 0) < end for line, _, column, _ in code.co_positions() if line)


def is_silent(node: Any) -> bool:
    """A docstring, or the empty text that some versions of Python put into an f-string."""
    if isinstance(node, ast.Expr):
        return isinstance(node.value, ast.Constant)
    return isinstance(node, ast.Constant) and node.value == ""


def outline(node: Any) -> Any:
    """The tree as nested lists. Empty fields are left out, since each version of Python adds some."""
    if isinstance(node, ast.Constant):
        return repr(node.value)
    if isinstance(node, ast.JoinedStr):
        return "f", [outline(part) for part in node.values if not is_silent(part)]
    if isinstance(node, ast.AST):
        return type(node).__name__, [(name, outline(value)) for name, value in ast.iter_fields(node) if value]
    if isinstance(node, list):
        return [outline(item) for item in node if not (isinstance(item, ast.Expr) and is_silent(item))]
    return node


@cache  # so that a later edit of the file does not change what we say of the code that is still loaded
def code_text(code: CodeType, filename: str) -> str:
    """The outline of the function's source, or its compiled form if that source is gone."""
    linecache.checkcache(filename)
    loaded = constants_of(code)
    try:
        source = "".join(linecache.getlines(filename))
        tree, codes = compiled(source, code.co_flags & __future__.annotations.compiler_flag)
    except (SyntaxError, ValueError):
        return repr(loaded)
    for twin in codes:
        if twin.co_firstlineno == code.co_firstlineno and constants_of(twin) == loaded:
            nodes = [node for node in ast.walk(tree) if isinstance(node, FUNCTIONS) and starts_like(node, twin)]
            if len(nodes) > 1:  # one line may hold several lambdas
                nodes = [node for node in nodes if holds(node, twin)]
            if nodes:
                return repr(outline(nodes[-1]))  # the innermost
    return repr(loaded)
