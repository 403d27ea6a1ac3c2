"""Keras's preprocessing in ONNX: lookup tables, buckets and the handling of text, all of which tf2onnx lacks."""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx_ir as ir

from modelport.backends.onnx.graph.nodes import FLOAT, Writer, attribute, constant, is_op, operand, producer
from modelport.backends.onnx.rewrites.strings import lower_ascii, replace_text, split_text
from modelport.runtime.core.errors import StepError
from modelport.runtime.core.tensors import Array

Table = tuple[Array, Array]  # Keys, and their values.

OPERATORS = ("LookupTableFindV2", "Bucketize", "StringLower", "StaticRegexReplace", "StringSplitV2", "SparseToDense")
_ON_TEXT = {
    "Equal": "Equal",
    "NotEqual": "NotEqual",
    "SelectV2": "Where",
    "Add": "StringConcat",
    "AddV2": "StringConcat",
}
_ON_INTEGERS = {"FloorMod": "Mod"}
_INTEGERS = (ir.DataType.INT32, ir.DataType.INT64)
_TEXT_OPSET = 20
_ML = "ai.onnx.ml"
_ASCII = [chr(code) for code in range(1, 128)]


def keep_from_converter(graph: Any, nodes: list[Any]) -> list[Any]:
    """A rewriter for tf2onnx, which would cast text to numbers, and round a negative quotient the wrong way."""
    for node in nodes:
        dtype = graph.get_dtype(node.input[-1]) if node.input else None
        same = _ON_TEXT if dtype == ir.DataType.STRING else _ON_INTEGERS if dtype in _INTEGERS else {}
        if node.type in same:
            node.type, node.skip_conversion = same[node.type], True
            node.attr.clear()
    return nodes


def rewrite_preprocessing(node: ir.Node, tables: Mapping[str, Table]) -> ir.Value | None:
    if is_op(node, "NotEqual"):
        return Writer(node)("Not", Writer(node)("Equal", *node.inputs))
    if not is_op(node, *OPERATORS):
        return None
    write, source = Writer(node), operand(node, 0)
    if node.op_type == "LookupTableFindV2":
        return _look_up(node, *tables[str(source.name)])
    if node.op_type == "Bucketize":
        values = write.along("Unsqueeze", write("Cast", source, to=int(FLOAT)), [-1])
        is_past = write("Not", write("Less", values, np.array(attribute(node, "boundaries"), np.float32)))
        return write.along("ReduceSum", write("Cast", is_past, to=int(ir.DataType.INT32)), [-1], keepdims=0)
    if node.op_type == "StringLower":
        return lower_ascii(write, source, is_ascii=not attribute(node, "encoding"))
    if node.op_type == "StaticRegexReplace" and attribute(node, "replace_global", 1):
        return replace_text(write, source, _alternatives(attribute(node, "pattern")), attribute(node, "rewrite", ""))
    if node.op_type == "SparseToDense" and (split := producer(source, "StringSplitV2")):
        separator = constant(operand(split, 1))
        return None if separator is None else split_text(write, operand(split, 0), _text(separator.item()))
    return None


def import_opsets(model: ir.Model, is_fixed: bool) -> None:
    """Those that the rewritten operators need. If the opset `is_fixed`, the user chose it."""
    nodes = list(model.graph.all_nodes())
    if any(node.domain == _ML for node in nodes):
        model.opset_imports[_ML] = 2
    if not any(is_op(node, "StringSplit", "StringConcat") or _compares_text(node) for node in nodes):
        return
    if is_fixed:
        raise StepError(f"text is split, joined and compared only from opset {_TEXT_OPSET} on\n  Drop --opset.")
    # Of the operators that tf2onnx writes, only DFT and GridSample have changed their form since.
    model.opset_imports[""] = _TEXT_OPSET


def _compares_text(node: ir.Node) -> bool:
    return is_op(node, "Equal") and operand(node, 0).dtype == ir.DataType.STRING


def _text(value: str | bytes) -> str:
    return value.decode() if isinstance(value, bytes) else value


def _look_up(node: ir.Node, keys: Array, values: Array) -> ir.Value | None:
    if (default := constant(operand(node, 2))) is None:
        return None
    kinds = [
        "string" if each.dtype.kind == "U" else "float" if each.dtype.kind == "f" else "int64"
        for each in (keys, values)
    ]
    missing = _text(default.item()) if kinds[1] == "string" else default.item()
    settings = {
        f"keys_{kinds[0]}s": keys.tolist(),
        f"values_{kinds[1]}s": values.tolist(),
        f"default_{kinds[1]}": missing,
    }
    write, asked = Writer(node), operand(node, 1)
    if kinds[0] == "int64":
        asked = write("Cast", asked, to=int(ir.DataType.INT64))
    found = write(f"{_ML}.LabelEncoder", asked, **settings)
    return write("Cast", found, to=int(ir.DataType.INT32)) if values.dtype == np.int32 else found


def _alternatives(pattern: str) -> list[str]:
    """ONNX can split a text at a fixed string, and so replace one. It cannot search for a pattern."""
    if re.fullmatch(r"\[(?!\^)(?:\\[^A-Za-z]|\\[sdwnrt]|[ -\[^-~])+\]", pattern, re.ASCII):
        return [letter for letter in _ASCII if re.fullmatch(pattern, letter, re.ASCII)]
    if re.fullmatch(r"(?:\\[^A-Za-z0-9]|[^\\.^$*+?()\[\]{}|])+", pattern):
        return [re.sub(r"\\(.)", r"\1", pattern)]
    raise StepError(
        f"ONNX cannot replace the pattern {pattern!r}, only a fixed text or a list of ASCII characters\n"
        "  Clean the text before the model, or use --to tf-savedmodel."
    )
