"""Allocate the temporaries of a compiled function once, instead of at every call.

On a small problem, allocating them takes several times as long as the arithmetic. On a large
one, the system takes big blocks back and must clear them again.
"""

import ast
import contextlib
import inspect
import math
import re
import textwrap
from collections.abc import Callable
from typing import Any

from obo_framework.compiler import operators
from obo_framework.compiler.failures import Mismatch

#: How many entries one function may keep between calls.
_BUDGET = 16 * 2**20


_WRAPPER = "the Python code that Inductor writes"


def _names(node: ast.AST) -> set[str]:
    return {n.id for n in ast.walk(node) if isinstance(n, ast.Name)}


def _parsed(call: Callable[..., Any]) -> ast.FunctionDef:
    """The wrapper, if it is straight code in which each buffer is assigned once."""
    try:
        source = textwrap.dedent(inspect.getsource(call))
    except (OSError, TypeError) as error:
        raise Mismatch(_WRAPPER, error) from error
    source = re.sub(r"torch\.ops\.obo_framework\.(\w+)\.default\(", r"\1(", source)
    # A scalar has no layout to get wrong.
    source = re.sub(r"(?m)^ *assert_size_stride\(\w+, \(\), \(\).*\n", "", source)
    match ast.parse(source).body:
        case [ast.FunctionDef(body=[*body, ast.Return()]) as function] if (
            inspect.ismethod(call)
            and len(function.args.args) == 2
            and all(isinstance(s, ast.Assign | ast.Expr | ast.Delete) for s in body)
        ):
            targets = [n for s in body if isinstance(s, ast.Assign) for n in _names(s.targets[0])]
            uses_self = any(function.args.args[0].arg in _names(s) for s in function.body)
            if len(targets) == len(set(targets)) and not uses_self:
                return function
    raise Mismatch(_WRAPPER, "it is not a method that assigns each buffer once, with no branch")


def keeping_scratch(call: Callable[..., Any]) -> Callable[..., Any]:
    """Rewrite the wrapper that Inductor generated for the CPU, or raise `Mismatch`."""
    function = _parsed(call)
    *body, returned = function.body
    assignments = [s for s in body if isinstance(s, ast.Assign)]
    # A result may be a view of whatever it was made from, and results must be new each time.
    escaping = _names(returned)
    for statement in reversed(assignments):
        if _names(statement.targets[0]) & escaping:
            escaping |= _names(statement.value)
    kept: dict[str, ast.stmt] = {}
    room: float = _BUDGET
    for statement in assignments:
        target, cost = statement.targets[0], _cost_of_keeping(statement.value, kept)
        if isinstance(target, ast.Name) and target.id not in escaping and cost <= room:
            kept[target.id], room = statement, room - cost
    function.body = [returned]
    for line in reversed(body):
        if isinstance(line, ast.Delete):
            line.targets = [t for t in line.targets if ast.unparse(t) not in kept]
        if line not in kept.values() and getattr(line, "targets", True):
            function.body.insert(0, line)
    function.args.args = function.args.args[-1:]  # Without ``self``.
    namespace = call.__globals__ | operators.FUNCTIONS
    try:
        exec(compile(ast.Module([*kept.values(), function], []), "<round>", "exec"), namespace)
    except NameError as error:  # A buffer depends on something that exists only during a call.
        raise Mismatch(_WRAPPER, error) from error
    return namespace[function.name]


def _cost_of_keeping(value: ast.expr, kept: dict[str, ast.stmt]) -> float:
    """The entries of a new buffer; nothing for a view of a kept one; infinite for anything else."""
    if isinstance(value, ast.Call) and ast.unparse(value.func) == "empty_strided_cpu":
        with contextlib.suppress(ValueError):  # Unless its size is computed during the call.
            return float(math.prod(ast.literal_eval(value.args[0])))
    if isinstance(value, ast.Call) and ast.unparse(value.func) == "reinterpret_tensor":
        value = value.args[0]
    return 0 if isinstance(value, ast.Name) and value.id in kept else math.inf
