"""Write the body of an ONNX function.

One body has to serve every node of an operator, so it branches on the attributes. The runtime folds those branches when
it loads the model. It infers shapes through both sides first, so each must make sense for any operands.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from modelport.backends.onnx.graph.nodes import NodeInput, Writer
from modelport.runtime.core.tensors import Array

END = 2**62  # Of a slice that runs to the end.
_KINDS = {"value_int": ir.AttributeType.INT, "value_ints": ir.AttributeType.INTS, "value_float": ir.AttributeType.FLOAT}


class FunctionBody(Writer):
    """`inputs` and `attributes` are those that have been asked for, in that order."""

    def __init__(self, opset: int) -> None:
        self._end = ir.node("Identity", [])
        self.graph = ir.Graph([], [], nodes=[self._end], name="body", opset_imports={"": opset})
        self.attributes: dict[str, ir.Attr] = {}
        super().__init__(self._end)

    def inputs(self, *names: str) -> Sequence[ir.Value]:
        values = [ir.Value(name=name) for name in names]
        self.graph.inputs.extend(values)
        return values

    def attribute(self, name: str, holder: str = "value_int") -> ir.Value:
        """An attribute of the calling node, as a tensor. `holder` is the attribute of Constant that has its type."""
        self.attributes[name] = ir.Attr(name, _KINDS[holder], None)
        return self("Constant", **{holder: ir.RefAttr(holder, name, _KINDS[holder])})

    def size_in(self, name: str) -> ir.Value:
        """An integer attribute as a tensor of one element, for shapes."""
        return self("Unsqueeze", self.attribute(name), [0])

    def constant(self, data: Array | np.generic | Sequence[int]) -> ir.Value:
        """A Constant node, since a function has no initializers."""
        array = np.asarray(data) if isinstance(data, np.ndarray | np.generic) else np.array(data, np.int64)
        return self("Constant", value=ir.tensor(array))

    def when(self, test: ir.Value, then: Callable[[FunctionBody], ir.Value], otherwise: ir.Value) -> ir.Value:
        branches: dict[str, Any] = {}
        for name, write in (("then_branch", then), ("else_branch", lambda body: body("Identity", otherwise))):
            body = FunctionBody(self.graph.opset_imports[""])
            branches[name] = body.close(write(body))
        return self("If", test, **branches)

    def close(self, *results: ir.Value) -> ir.Graph:
        self.graph.outputs.extend(results)
        self.graph.remove(self._end)
        return self.graph


def joined(write: Writer, *sizes: NodeInput) -> ir.Value:
    return write("Concat", *sizes, axis=0)


def reshaped(write: Writer, value: ir.Value, *sizes: NodeInput) -> ir.Value:
    """Reshape to exactly these sizes, even where one is zero."""
    return write("Reshape", value, joined(write, *sizes), allowzero=1)


def row_of(write: Writer, table: ir.Value, number: int) -> ir.Value:
    return write("Gather", table, np.int64(number), axis=0)
