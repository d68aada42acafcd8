"""Reads the source of a task's decorators, to see whether they hand its positional arguments on in their places."""

import ast
import inspect
from collections.abc import Callable, Iterator
from contextlib import suppress
from textwrap import dedent
from typing import Any


def layers(function: Any) -> Iterator[Any]:
    """The wrappers round a function, outermost first."""
    while hasattr(function, "__wrapped__"):
        yield getattr(function, "__func__", function)
        function = function.__wrapped__


def shifts_arguments(function: Callable[..., Any]) -> bool:
    """A wrapper passes more positional arguments than it takes, and no `__signature__` says which are the caller's."""
    for layer in layers(function):
        if hasattr(layer, "__signature__"):
            break
        with suppress(OSError, TypeError, ValueError, SyntaxError, AttributeError):  # It has no source to read.
            if _shifts(layer):
                return True
    return False


def _shifts(wrapper: Any) -> bool:
    code = wrapper.__code__
    cells = dict(zip(code.co_freevars, wrapper.__closure__ or (), strict=True))
    wrapped = {name for name, cell in cells.items() if cell.cell_contents is wrapper.__wrapped__}
    definition: Any = ast.parse(dedent(inspect.getsource(code))).body[0]
    rest = {definition.args.vararg.arg} if definition.args.vararg else set()
    for node in ast.walk(definition):
        if isinstance(node, ast.Assign) and _is_named(node.targets[0], rest) and _before(node.value, rest):
            return True
        if isinstance(node, ast.Call):
            # As in `function(session, *args)`, and in `partial(function, session, *args)`.
            parts = [node.func, *node.args]
            for position, part in enumerate(parts):
                passed = ast.Tuple(parts[position + 1 :])
                if _is_named(part, wrapped) and (position == 0 or rest) and _before(passed, rest) > code.co_argcount:
                    return True
    return False


def _is_named(node: ast.expr, names: set[str]) -> bool:
    return isinstance(node, ast.Name) and node.id in names


def _before(node: ast.expr, rest: set[str]) -> int:
    """How many values an expression puts ahead of the wrapper's `*args`. Without `*args`, how many it has."""
    if isinstance(node, ast.BinOp):
        return len(getattr(node.left, "elts", ())) if _is_named(node.right, rest) else 0
    items = node.elts if isinstance(node, ast.Tuple | ast.List) else []
    for position, item in enumerate(items):
        if isinstance(item, ast.Starred):
            return position if _is_named(item.value, rest) else _before(item.value, rest)
    return 0 if rest else len(items)
