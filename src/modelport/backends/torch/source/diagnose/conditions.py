"""Rewrite a model's code so that every condition reports its operands and its outcome."""

import ast
from typing import Any

from modelport.backends.torch.syntax import harmless_sides, is_scripted
from modelport.build.sources.own_code import hook_call
from modelport.build.sources.watch import Condition

_ORDERINGS = (ast.Lt, ast.LtE, ast.Gt, ast.GtE, ast.Eq, ast.NotEq)


class MarkConditions(ast.NodeTransformer):
    """Appends to `conditions`; a condition's place in that list is its number in the hooks."""

    def __init__(self, file: str, conditions: list[Condition], asserted: set[tuple[str, int]]) -> None:
        self._file, self._conditions, self._asserted = file, conditions, asserted
        self._following: dict[ast.stmt, list[ast.stmt]] = {}

    def generic_visit(self, node: ast.AST) -> ast.AST:
        for block in (getattr(node, name, None) for name in ("body", "orelse")):
            if isinstance(block, list):
                self._following |= {part: block[n + 1 :] for n, part in enumerate(block) if isinstance(part, ast.If)}
        return super().generic_visit(node)

    def _number(self, line: int, harmless: tuple[bool, bool] = (False, False), is_loop: bool = False) -> ast.Constant:
        self._conditions.append(Condition(self._file, line, harmless, is_loop))
        return ast.Constant(len(self._conditions) - 1)

    def _test(self, node: ast.expr, line: int, harmless: tuple[bool, bool] = (False, False)) -> ast.expr:
        """Each part of an `and`, `or` or `not` is a condition of its own."""
        if isinstance(node, ast.BoolOp):
            return ast.copy_location(ast.BoolOp(node.op, [self._test(v, line, harmless) for v in node.values]), node)
        if isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.Not):
            return ast.copy_location(ast.UnaryOp(node.op, self._test(node.operand, line, harmless[::-1])), node)
        number = self._number(line, harmless)
        inner = self._operands(node, number) if _is_ordering(node) else self.visit(node)
        return ast.copy_location(hook_call("test", number, hook_call("begin"), inner), node)

    def _operands(self, node: Any, number: ast.Constant) -> ast.expr:
        left, *rest = (hook_call("operand", number, self.visit(part)) for part in (node.left, *node.comparators))
        return ast.copy_location(ast.Compare(left, node.ops, list(rest)), node)

    def _branching(self, node: Any, harmless: tuple[bool, bool] = (False, False)) -> ast.AST:
        test, node.test = node.test, ast.Constant(None)
        self.generic_visit(node)
        node.test = self._test(test, node.lineno, harmless)
        result: ast.AST = node
        return result

    def visit_If(self, node: ast.If) -> ast.AST:
        return self._branching(node, harmless_sides(node, self._following.get(node, ())))

    def visit_While(self, node: ast.While) -> ast.AST:
        return self._branching(node)

    def visit_IfExp(self, node: ast.IfExp) -> ast.AST:
        return self._branching(node)

    def visit_comprehension(self, node: ast.comprehension) -> ast.AST:
        tests, node.ifs = node.ifs, []
        self.generic_visit(node)
        node.ifs = [self._test(test, test.lineno) for test in tests]
        node.iter = self._counted(node.iter)
        return node

    def visit_For(self, node: ast.For) -> ast.AST:
        self.generic_visit(node)
        node.iter = self._counted(node.iter)
        return node

    def _counted(self, items: ast.expr) -> ast.expr:
        """A loop has no side to miss, but repairs need to know whether its length follows the input."""
        return ast.copy_location(hook_call("count", self._number(items.lineno, (True, True), True), items), items)

    def visit_Compare(self, node: ast.Compare) -> ast.AST:
        if not _is_ordering(node):
            return self.generic_visit(node)
        number = self._number(node.lineno)
        return ast.copy_location(hook_call("stored", number, self._operands(node, number)), node)

    def visit_Call(self, node: ast.Call) -> ast.AST:
        self.generic_visit(node)
        picks = isinstance(node.func, ast.Name) and node.func.id in ("min", "max")
        if picks and len(node.args) == 2 and not node.keywords and ast.Starred not in map(type, node.args):
            return ast.copy_location(hook_call("pick", self._number(node.lineno), node.func, *node.args), node)
        return node

    def visit_Assert(self, node: ast.Assert) -> ast.AST:
        self._asserted |= {(self._file, line) for line in range(node.lineno, (node.end_lineno or node.lineno) + 1)}
        return node

    def visit_FunctionDef(self, node: ast.FunctionDef) -> ast.AST:
        return node if is_scripted(node) else self.generic_visit(node)


def _is_ordering(node: ast.expr) -> bool:
    return isinstance(node, ast.Compare) and all(isinstance(op, _ORDERINGS) for op in node.ops)
