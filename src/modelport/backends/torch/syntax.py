"""Questions about the syntax of a model's code."""

import ast
import contextlib
import functools
from collections.abc import Sequence

_REPORTING = frozenset({"print", "warn", "warning", "warning_once", "info", "debug", "error"})


def is_harmless(body: Sequence[ast.stmt]) -> bool:
    """Whether this side of a branch cannot change an answer: it ends by raising, or it only prints."""
    if body and isinstance(body[-1], ast.Raise):
        return not any(isinstance(node, ast.Return) for statement in body for node in ast.walk(statement))
    return bool(body) and all(map(_only_reports, body))


def is_check(node: ast.If) -> bool:
    """Whether this `if` only decides whether to raise or to print, and so has no place in a graph."""
    raises = any(is_harmless(side) and isinstance(side[-1], ast.Raise) for side in (node.body, node.orelse))
    return raises or (is_harmless(node.body) and not node.orelse)


@functools.lru_cache(maxsize=64)
def checking_lines(source: str) -> frozenset[int]:
    """The lines that only assert, raise or print, or only decide whether to."""
    lines: set[int] = set()
    with contextlib.suppress(SyntaxError):
        for node in ast.walk(ast.parse(source)):
            if isinstance(node, ast.If) and is_check(node):
                lines.update(range(node.lineno, (node.test.end_lineno or node.lineno) + 1))
            elif isinstance(node, ast.Raise) or (isinstance(node, ast.stmt) and _only_reports(node)):
                lines.update(range(node.lineno, (node.end_lineno or node.lineno) + 1))
    return frozenset(lines)


def _only_reports(statement: ast.stmt) -> bool:
    if isinstance(statement, ast.Expr) and isinstance(call := statement.value, ast.Call):
        return getattr(call.func, "attr", getattr(call.func, "id", None)) in _REPORTING
    return isinstance(statement, ast.Assert)


def harmless_sides(node: ast.If, following: Sequence[ast.stmt]) -> tuple[bool, bool]:
    """Whether it is harmless to miss the false side, and the true side. `following` is the rest of the block."""
    if is_harmless(node.body) and not node.orelse and not isinstance(node.body[-1], ast.Raise):
        return True, True
    leaves = isinstance(node.body[-1], ast.Return | ast.Continue | ast.Break)
    return is_harmless(node.orelse or (following if leaves else ())), is_harmless(node.body)


def is_scripted(function: ast.FunctionDef) -> bool:
    """TorchScript compiles such a function from its source, so rewriting it would have no effect."""
    return any(ast.unparse(decorator).endswith("jit.script") for decorator in function.decorator_list)
