"""Operations on text, out of the few that ONNX has: matching, splitting and joining."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from modelport.backends.onnx.graph.nodes import Writer

_T = ir.DataType
_BLANKS = "\t\n\v\f\r"


def _flat(write: Writer, texts: ir.Value) -> ir.Value:
    return write("Reshape", texts, [-1])


def lower_ascii(write: Writer, texts: ir.Value, is_ascii: bool = True) -> ir.Value:
    """The runtime's own operator needs a locale that is installed, and only "C" always is."""
    lowered = write(
        "StringNormalizer", _flat(write, texts), case_change_action="LOWER", locale="C" if is_ascii else "C.UTF-8"
    )
    return write("Reshape", lowered, write("Shape", texts))


def split_text(write: Writer, texts: ir.Value, separator: str) -> ir.Value:
    """Rows of pieces, filled up with empty ones. With no `separator`, runs of white space part them."""
    if separator:
        return write.several(2, "StringSplit", texts, delimiter=separator)[0]
    return write.several(2, "StringSplit", replace_text(write, texts, list(_BLANKS), " "))[0]


def replace_text(write: Writer, texts: ir.Value, olds: Sequence[str], new: str) -> ir.Value:
    flat = _flat(write, texts)
    for old in olds:
        pieces, counts = write.several(2, "StringSplit", flat, delimiter=old)
        longest = write("ReduceMax", counts, keepdims=0)
        blanks = write("Expand", _text(write, ""), write("Shape", flat))
        flat = write("Loop", longest, None, blanks, body=_joining(pieces, counts, new))
    return write("Reshape", flat, write("Shape", texts))


def _text(write: Writer, text: str) -> ir.Value:
    return write("Constant", value=_string(text))


def _string(text: str) -> ir.StringTensor:
    return ir.StringTensor([text.encode()], shape=ir.Shape([]))


def _joining(pieces: ir.Value, counts: ir.Value, between: str) -> ir.Graph:
    """A loop's body, which adds one column of pieces to the texts."""
    column = ir.Value(type=ir.TensorType(_T.INT64), shape=ir.Shape([]))
    going = ir.Value(type=ir.TensorType(_T.BOOL), shape=ir.Shape([]))
    so_far = ir.Value(type=ir.TensorType(_T.STRING))
    nodes: list[ir.Node] = []

    def add(operator: str, *inputs: ir.Value, **attributes: Any) -> ir.Value:
        nodes.append(ir.node(operator, inputs, attributes))
        return nodes[-1].outputs[0]

    start = so_far
    if between:
        is_later = add("Greater", column, add("Constant", value=ir.tensor(np.array(0))))
        is_inside = add("And", is_later, add("Less", column, counts))
        start = add("Where", is_inside, add("StringConcat", so_far, add("Constant", value=_string(between))), so_far)
    outputs = [add("Identity", going), add("StringConcat", start, add("Gather", pieces, column, axis=1))]
    outputs[0].type, outputs[1].type = going.type, so_far.type
    return ir.Graph([column, going, so_far], outputs, nodes=nodes, name="join")
