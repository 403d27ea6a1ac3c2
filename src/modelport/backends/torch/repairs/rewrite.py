"""Rewrite a model's functions so that their calls, arithmetic, branches and loops go through `hooks.KeepPython`."""

import ast
import copy
import itertools
from collections.abc import Collection, Sequence
from typing import Any, TypeGuard

from modelport.backends.torch.repairs.jumps import has_loop_jump, has_return, remove_jumps, thunk, walk_scope
from modelport.backends.torch.syntax import is_check, is_scripted
from modelport.build.sources.own_code import hook_call

_OPERATORS = {
    ast.Add: "add", ast.Sub: "sub", ast.Mult: "mul", ast.Div: "truediv", ast.FloorDiv: "floordiv", ast.Mod: "mod",
    ast.Pow: "pow",
}  # fmt: skip
_UNMOVABLE = (ast.Yield, ast.YieldFrom, ast.Await, ast.NamedExpr, ast.Global, ast.Nonlocal)


def _statements(source: str, at: ast.AST) -> list[ast.stmt]:
    statements = ast.parse(source).body
    for part in (each for statement in statements for each in ast.walk(statement)):
        ast.copy_location(part, at)
    return statements


def _can_move(node: ast.AST) -> bool:
    """Whether this code means the same inside a lambda."""
    return not any(isinstance(n, _UNMOVABLE) or (isinstance(n, ast.Name) and n.id == "super") for n in ast.walk(node))


class RewriteFunctions(ast.NodeTransformer):
    """`settled` are the lines whose conditions and loops the input has no say in; they stay plain Python."""

    def __init__(self, file: str, settled: Collection[int], flow: bool) -> None:
        self._file, self._settled, self._flow = file, settled, flow

    def visit_FunctionDef(self, node: ast.FunctionDef) -> ast.AST:
        self.generic_visit(node)
        if is_scripted(node) or any(isinstance(n, _UNMOVABLE[:3]) for part in node.body for n in walk_scope(part)):
            return node
        body = _Body(self._file, self._settled, self._flow, node)
        if self._flow:
            remove_jumps(node, body.is_open)
        body.locals |= {n.id for n in ast.walk(node) if isinstance(n, ast.Name) and n.id.startswith("_modelport")}
        holder = body.generic_visit(ast.Module(node.body, []))
        node.body = holder.body  # type: ignore[attr-defined]
        return node


class _Body(ast.NodeTransformer):
    def __init__(self, file: str, settled: Collection[int], flow: bool, function: ast.FunctionDef) -> None:
        self._file, self._settled, self._flow = file, settled, flow
        self._numbers = itertools.count()
        inside = [each for part in function.body for each in walk_scope(part)]
        self.locals = {each.arg for each in ast.walk(function.args) if isinstance(each, ast.arg)}
        self.locals |= {each.id for each in inside if isinstance(each, ast.Name) and isinstance(each.ctx, ast.Store)}

    def visit(self, node: ast.AST) -> Any:
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef | ast.Raise | ast.JoinedStr):
            return node
        result = super().visit(node)
        return ast.copy_location(result, node) if isinstance(result, ast.expr) else result

    def is_open(self, node: ast.AST) -> bool:
        """Whether the input may decide some branch or loop in `node`."""
        lines = [n.iter.lineno if isinstance(n, ast.For) else n.lineno for n in walk_scope(node) if _is_flow(n)]
        return any(line not in self._settled for line in lines)

    def _place(self, node: Any) -> ast.Constant:
        return ast.Constant(f"{self._file}:{node.lineno}")

    def visit_Assert(self, node: ast.Assert) -> ast.AST:
        return node

    def visit_Call(self, node: ast.Call) -> ast.AST:
        self.generic_visit(node)
        if isinstance(node.func, ast.Name) and node.func.id in ("super", "locals", "vars"):
            return node
        node.func = hook_call("call", self._place(node), node.func)
        return node

    def visit_BinOp(self, node: ast.BinOp) -> ast.AST:
        self.generic_visit(node)
        name = _OPERATORS.get(type(node.op))
        return hook_call("binary", ast.Constant(name), node.left, node.right) if name else node

    def visit_AugAssign(self, node: ast.AugAssign) -> ast.AST:
        self.generic_visit(node)
        if not isinstance(node.target, ast.Name) or not (name := _OPERATORS.get(type(node.op))):
            return node
        value = hook_call(
            "binary", ast.Constant(name), ast.Name(node.target.id, ast.Load()), node.value, ast.Constant(True)
        )
        return ast.copy_location(ast.Assign([node.target], value), node)

    def _is_kept(self, node: Any) -> bool:
        return self._flow and node.lineno not in self._settled and _can_move(node)

    def visit_Subscript(self, node: ast.Subscript) -> ast.AST:
        self.generic_visit(node)
        if self._flow and isinstance(node.ctx, ast.Load) and not isinstance(node.slice, ast.Slice | ast.Tuple):
            return hook_call("item", node.value, node.slice)
        return node

    def visit_Compare(self, node: ast.Compare) -> ast.AST:
        if not self._is_kept(node):
            return self.generic_visit(node)
        if len(node.ops) > 1:
            operands = itertools.pairwise([node.left, *node.comparators])
            links = [ast.Compare(copy.deepcopy(a), [op], [b]) for op, (a, b) in zip(node.ops, operands, strict=True)]
            chain = ast.BoolOp(ast.And(), [ast.copy_location(link, node) for link in links])
            result: ast.AST = self.visit(ast.copy_location(chain, node))
            return result
        self.generic_visit(node)
        if isinstance(node.ops[0], ast.Is | ast.IsNot) and ast.unparse(node.comparators[0]) == "None":
            test = hook_call("is_none", node.left)
            test = test if isinstance(node.ops[0], ast.Is) else hook_call("negate", test)
            return hook_call("compared", self._place(node), test)
        if isinstance(node.ops[0], ast.Eq | ast.NotEq):
            equal = hook_call("equal", node.left, node.comparators[0], ast.Constant(isinstance(node.ops[0], ast.Eq)))
            return hook_call("compared", self._place(node), equal)
        return hook_call("compared", self._place(node), node)

    def visit_BoolOp(self, node: ast.BoolOp) -> ast.AST:
        movable = self._flow and _can_move(node)
        self.generic_visit(node)
        if not movable:
            return node
        return hook_call("connect", ast.Constant(isinstance(node.op, ast.And)), *map(thunk, node.values))

    def visit_UnaryOp(self, node: ast.UnaryOp) -> ast.AST:
        self.generic_visit(node)
        return hook_call("negate", node.operand) if self._flow and isinstance(node.op, ast.Not) else node

    def visit_IfExp(self, node: ast.IfExp) -> ast.AST:
        kept = self._is_kept(node)
        self.generic_visit(node)
        if kept:
            return hook_call("select", self._place(node), node.test, thunk(node.body), thunk(node.orelse))
        node.test = hook_call("settle", node.test) if node.lineno in self._settled else node.test
        return node

    def visit_ListComp(self, node: ast.ListComp | ast.GeneratorExp) -> ast.AST:
        first = node.generators[0]
        kept = len(node.generators) == 1 and not first.ifs and self._is_kept(first.iter) and _can_move(node)
        self.generic_visit(node)
        if not kept:
            return node
        items, first.iter = first.iter, ast.Name("_modelport_items", ast.Load())
        return hook_call("comprehend", items, thunk(node, "_modelport_items"))

    def visit_GeneratorExp(self, node: ast.GeneratorExp) -> ast.AST:
        return self.visit_ListComp(node)

    def visit_If(self, node: ast.If) -> ast.AST | list[ast.stmt]:
        sides = [*node.body, *node.orelse]
        settled = is_check(node) or node.lineno in self._settled
        jumps = any(has_return(part) or has_loop_jump(part) for part in sides)
        variables, changed, _ = self._variables(sides)
        self.generic_visit(node)
        if settled:
            node.test = hook_call("settle", node.test)
            return node
        if not self._flow or jumps:
            return node
        name = f"_modelport_branch_{next(self._numbers)}"
        restore = f"if {name}.traced: [{', '.join(variables)}] = {name}."
        branches = f"if {name}.takes(True):\n {restore}enter()\nif {name}.takes(False):\n {restore}enter()"
        start, first, second, end = _statements(f"{name} = 0\n{branches}\n{restore}merge()", node)
        assert isinstance(start, ast.Assign) and isinstance(first, ast.If) and isinstance(second, ast.If)
        start.value = hook_call(
            "branch", self._place(node), node.test, _readers(variables, node), ast.Constant(changed)
        )
        first.body += node.body
        second.body += node.orelse
        return [start, first, second, end]

    def visit_For(self, node: ast.For | ast.While) -> ast.AST | list[ast.stmt]:
        header = node.iter if isinstance(node, ast.For) else node.test
        line = node.iter if isinstance(node, ast.For) else node
        kept = self._flow and line.lineno not in self._settled and _can_move(header) and not node.orelse
        kept = kept and not any(has_return(part) or has_loop_jump(part) for part in node.body)
        variables, _, appended = self._variables(node.body)
        self.generic_visit(node)
        if not kept:
            return node
        name = f"_modelport_loop_{next(self._numbers)}"
        restore = f"if {name}.pending is not None: [{', '.join(variables)}] = {name}.take()"
        start, loop, end = _statements(f"{name} = 0\nfor {name}_item in {name}:\n {restore}\n{restore}", node)
        assert isinstance(start, ast.Assign) and isinstance(loop, ast.For)
        items, test = (
            (node.iter, ast.Constant(None)) if isinstance(node, ast.For) else (ast.Constant(None), thunk(node.test))
        )
        start.value = hook_call(
            "loop", self._place(node), items, test, _readers(variables, node), ast.Constant(appended)
        )
        if isinstance(node, ast.For):
            loop.body.append(ast.copy_location(ast.Assign([node.target], ast.Name(f"{name}_item", ast.Load())), node))
        loop.body += node.body
        return [start, loop, end]

    def visit_While(self, node: ast.While) -> ast.AST | list[ast.stmt]:
        return self.visit_For(node)

    def _variables(self, block: Sequence[ast.stmt]) -> tuple[list[str], Any, Any]:
        """What `block` may change; which of those it may write into; and which it appends to."""
        rebound: list[ast.expr] = []
        written: list[ast.expr] = []
        appended: list[ast.expr] = []
        comprehensions = (ast.ListComp, ast.GeneratorExp, ast.SetComp, ast.DictComp)
        for each in (n for statement in block for n in walk_scope(statement, comprehensions)):
            if isinstance(each, ast.Name | ast.Attribute | ast.Subscript) and isinstance(each.ctx, ast.Store):
                (written if isinstance(each, ast.Subscript) else rebound).append(each)
            elif isinstance(each, ast.AugAssign):
                (appended if isinstance(each.value, ast.List) else written).append(each.target)
            elif isinstance(each, ast.Call) and isinstance(method := each.func, ast.Attribute):
                if method.attr in ("append", "extend"):
                    appended.append(method.value)
                elif method.attr.endswith("_") and not method.attr.endswith("__"):
                    written.append(method.value)
        groups = [{name for each in group if (name := self._root(each))} for group in (rebound, written, appended)]
        names = sorted(groups[0] | groups[1] | groups[2])
        return names, tuple(n in groups[1] | groups[2] for n in names), tuple(n in groups[2] for n in names)

    def _root(self, target: ast.expr) -> str | None:
        """`out` for `out[i]`, `self.table` for `self.table[:n]`; None unless it starts from a local variable."""
        while isinstance(target, ast.Subscript):
            target = target.value
        base = target
        while isinstance(base, ast.Attribute):
            base = base.value
        return ast.unparse(target) if isinstance(base, ast.Name) and base.id in self.locals else None


def _is_flow(node: ast.AST) -> TypeGuard[ast.If | ast.For | ast.While]:
    return isinstance(node, ast.If | ast.For | ast.While)


def _readers(variables: Sequence[str], at: ast.AST) -> ast.expr:
    (statement,) = _statements(f"[{', '.join(f'lambda: {name}' for name in variables)}]", at)
    assert isinstance(statement, ast.Expr)
    return statement.value
