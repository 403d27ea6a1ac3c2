"""Rewrite `return`, `continue` and `break` as plain branches, since a graph cannot jump."""

import ast
import copy
from collections.abc import Callable, Iterator

from modelport.build.sources.own_code import hook_call

RESULT = "_modelport_result"
_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda, ast.ClassDef)
_LOOPS = (ast.For, ast.While)


def walk_scope(node: ast.AST, stop: tuple[type, ...] = ()) -> Iterator[ast.AST]:
    """Like ast.walk, but not into nested functions, nor into nodes of the kinds in `stop`."""
    yield node
    if not isinstance(node, _SCOPES + stop):
        for child in ast.iter_child_nodes(node):
            yield from walk_scope(child, stop)


def has_return(node: ast.AST) -> bool:
    return any(isinstance(each, ast.Return) for each in walk_scope(node))


def has_loop_jump(node: ast.AST) -> bool:
    return any(isinstance(each, ast.Break | ast.Continue) for each in walk_scope(node, _LOOPS))


def _assign(name: str, value: ast.expr, at: ast.AST) -> ast.stmt:
    return ast.copy_location(ast.Assign([ast.Name(name, ast.Store())], value), at)


def _load(name: str) -> ast.Name:
    return ast.Name(name, ast.Load())


def _fold(
    block: list[ast.stmt], jumps: Callable[[ast.AST], bool], land: Callable[[ast.stmt], list[ast.stmt]]
) -> list[ast.stmt]:
    """Move what follows an `if` that jumps into its sides, and replace each jump by what `land` gives for it."""
    for index, statement in enumerate(block):
        rest = block[index + 1 :]
        if isinstance(statement, ast.Raise):
            return block[: index + 1]
        if not jumps(statement):
            continue
        if isinstance(statement, ast.Return | ast.Break | ast.Continue):
            return block[:index] + land(statement)
        if isinstance(statement, ast.If):
            statement.body = _fold(statement.body + copy.deepcopy(rest), jumps, land)
            statement.orelse = _fold(statement.orelse + rest, jumps, land)
            return block[: index + 1]
        if isinstance(statement, ast.With) and isinstance(statement.body[-1], ast.Return):
            statement.body = _fold(statement.body, jumps, land)
            return block[: index + 1]
        return block  # Inside a `try`, say. The jump stays, and its branch is traced as it falls.
    return block


class _Loops(ast.NodeTransformer):
    def __init__(self, wanted: Callable[[ast.AST], bool]) -> None:
        self._wanted = wanted

    def visit(self, node: ast.AST) -> ast.AST | list[ast.stmt]:
        if isinstance(node, _SCOPES):
            return node
        self.generic_visit(node)
        if not isinstance(node, _LOOPS) or node.orelse or not self._wanted(node):
            return node
        stop, returned = f"_modelport_stop_{node.lineno}", f"_modelport_returned_{node.lineno}"
        kinds = {type(each) for part in node.body for each in walk_scope(part, _LOOPS)}

        def land(jump: ast.stmt) -> list[ast.stmt]:
            if isinstance(jump, ast.Continue):
                return [ast.copy_location(ast.Pass(), jump)]
            flags = [_assign(stop, ast.Constant(True), jump)]
            if isinstance(jump, ast.Return):
                flags += [_assign(RESULT, jump.value or ast.Constant(None), jump)]
                flags += [_assign(returned, ast.Constant(True), jump)]
            return flags

        node.body = _fold(node.body, lambda each: has_loop_jump(each) or has_return(each), land)
        if not kinds & {ast.Break, ast.Return}:
            return node
        going = ast.UnaryOp(ast.Not(), _load(stop))
        if isinstance(node, ast.While):
            node.test = ast.BoolOp(ast.And(), [going, node.test])
        else:
            node.body = [ast.copy_location(ast.If(going, node.body, []), node.body[0])]
            node.iter = ast.copy_location(hook_call("until", node.iter, thunk(_load(stop))), node.iter)
        statements = [_assign(stop, ast.Constant(False), node), node]
        if ast.Return in kinds:
            leave = ast.copy_location(ast.If(_load(returned), [ast.Return(_load(RESULT))], []), node.body[-1])
            statements = [_assign(returned, ast.Constant(False), node), *statements, leave]
        return statements


def thunk(value: ast.expr, *parameters: str) -> ast.Lambda:
    return ast.Lambda(ast.arguments([], [ast.arg(name) for name in parameters], None, [], [], None, []), value)


def remove_jumps(function: ast.FunctionDef, wanted: Callable[[ast.AST], bool]) -> None:
    """Only within statements for which `wanted` holds."""
    _Loops(wanted).generic_visit(function)
    if any(has_return(part) and wanted(part) for part in function.body if not isinstance(part, ast.Return)):
        end = function.body[-1]
        body = [*function.body, ast.copy_location(ast.Return(None), end)]
        body = _fold(
            body, has_return, lambda jump: [_assign(RESULT, getattr(jump, "value", None) or ast.Constant(None), jump)]
        )
        function.body = [*body, ast.copy_location(ast.Return(_load(RESULT)), end)]
