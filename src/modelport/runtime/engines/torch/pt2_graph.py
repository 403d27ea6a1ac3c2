"""Find Python code in the JSON of an exported program, wherever torch would evaluate it or write it into source."""

import ast
import contextlib
import json
import re
import sys
from collections.abc import Iterator
from typing import Any

import sympy  # type: ignore[import-untyped]
from torch.fx.experimental.symbolic_shapes import SYMPY_INTERP
from torch.utils._sympy import functions

_NAMES = ("name", "as_name", "forward_arg_names", "user_input_name")
_OPERATOR = re.compile(r"torch\.ops(\.\w+){2,3}|torch\._?sym_\w+|(_operator|math)\.[a-z]\w*")
_LEAVES_A_STRING = re.compile(r"""["'\\\n\r]""")
_WORD_OR_NUMBER = re.compile(r"\w+|[-+]?[\d.]+(e[-+]?\d+)?")  # SymPy evaluates a function's text arguments too.
_GUARD_CALL = re.compile(
    r"abs|min|max|round|int|float|bool|len|math\.[a-z]\w*|torch\._?sym_\w+"
    r"|.*\.(size|stride|storage_offset|dim|ndimension|numel|item|is_integer)"
)
_ARITHMETIC = (
    ast.Expression, ast.BinOp, ast.UnaryOp, ast.BoolOp, ast.Compare, ast.IfExp, ast.Tuple, ast.List, ast.Name,
    ast.operator, ast.unaryop, ast.boolop, ast.cmpop, ast.Load,
)  # fmt: skip


def code_in_graph(value: Any, key: str = "", in_node: bool = False) -> Iterator[str]:
    """`key` is the field that holds `value`."""
    if isinstance(value, dict):
        for field, part in value.items():
            is_note = field == "metadata" and all(isinstance(each, str) for each in part.values())
            if not is_note:
                # A node's subgraph has inputs of its own.
                yield from code_in_graph(part, field, field == "nodes" or (in_node and field != "graph"))
    elif isinstance(value, list):
        for part in value:
            yield from code_in_graph(part, key, in_node)
    elif isinstance(value, str) and not _is_data(value, key, in_node):
        yield f"the {key} {value[:80]!r}"


def _is_data(text: str, key: str, in_node: bool) -> bool:
    if key == "guards_code":  # Loading does not evaluate them.
        return True
    if key == "expr_str":
        return is_arithmetic(text, is_guard=False)
    if key in ("in_spec", "out_spec"):
        return _is_plain_tree(json.loads(text), names_arguments=key == "in_spec")
    if key == "target":  # torch itself checks that it is an operator.
        return bool(re.fullmatch(r"[\w.#:]+", text))
    if key == "as_operator":
        return bool(_OPERATOR.fullmatch(text))
    if key in _NAMES:
        return bool(re.fullmatch(r"[\w.]*", text))
    if key == "fqn" or (key in ("as_string", "as_strings") and in_node):  # These are never written without repr.
        return True
    return not _LEAVES_A_STRING.search(text)


def is_arithmetic(text: str, is_guard: bool) -> bool:
    """A guard may also look into the inputs, as in L['x'].size()[0]."""
    try:
        nodes = list(ast.walk(ast.parse(text, mode="eval")))
    except (SyntaxError, ValueError):
        return False
    return "#" not in text and all(_is_plain_node(node, is_guard) for node in nodes)


def _is_plain_node(node: ast.AST, is_guard: bool) -> bool:
    if isinstance(node, ast.Call):
        called = ast.unparse(node.func)
        return _is_sympy_class(called) or (is_guard and (called in SYMPY_INTERP or bool(_GUARD_CALL.fullmatch(called))))
    if isinstance(node, ast.Constant):
        if not isinstance(node.value, str):
            return not isinstance(node.value, bytes)
        return not _LEAVES_A_STRING.search(node.value) if is_guard else bool(_WORD_OR_NUMBER.fullmatch(node.value))
    if isinstance(node, ast.keyword):  # It could hand a function to one that calls it.
        return isinstance(node.value, ast.Constant)
    if isinstance(node, ast.Attribute):
        return is_guard and "__" not in node.attr
    return isinstance(node, _ARITHMETIC) or (is_guard and isinstance(node, ast.Subscript))


def _is_sympy_class(name: str) -> bool:
    found = getattr(functions, name, None) or getattr(sympy, name, None)
    is_class = isinstance(found, type) and issubclass(found, sympy.Basic)
    return is_class or name in ("ExprCondPair", "Str")  # SymPy writes these, and does not export them.


def _is_plain_tree(value: Any, names_arguments: bool) -> bool:
    """A tree of inputs or outputs can name modules to import, and the inputs' keys become a function's arguments."""
    if isinstance(value, dict):
        modules = [str(value[key]).partition(":")[0] for key in ("default_factory_module", "fqn") if key in value]
        return all(module in sys.modules for module in modules) and _is_plain_tree([*value.values()], names_arguments)
    if isinstance(value, list):
        return all(_is_plain_tree(part, names_arguments) for part in value)
    if not isinstance(value, str):
        return True
    with contextlib.suppress(ValueError):
        if isinstance(context := json.loads(value), list | dict):  # A node's context is JSON inside the JSON.
            return _is_plain_tree(context, names_arguments)
    return not (names_arguments and (_LEAVES_A_STRING.search(value) or set(value) & set("()=")))
