"""Give each operator a type that ONNX Runtime has a kernel for. It lacks many for float64 and for small integers."""

from __future__ import annotations

import collections
import functools
from collections.abc import Sequence

import onnx
import onnx_ir as ir
from onnxruntime.capi import _pybind_state

from modelport.backends.onnx.graph.nodes import Writer, clean, subgraphs

_T = ir.DataType
# The types that can stand in for each, best first. Only float32 for float64 loses anything.
_SUBSTITUTES = {
    _T.DOUBLE: (_T.FLOAT,),
    **dict.fromkeys((_T.BOOL, _T.INT8, _T.UINT8, _T.INT16, _T.UINT16), (_T.INT32, _T.INT64, _T.FLOAT)),
    **dict.fromkeys((_T.INT32, _T.UINT32), (_T.INT64, _T.DOUBLE)),
}


@functools.cache
def _kernels() -> dict[str, list[tuple[range, dict[str, list[str]]]]]:
    found = collections.defaultdict(list)
    for kernel in _pybind_state.get_all_opkernel_def():
        if kernel.provider == "CPUExecutionProvider" and kernel.domain == "":
            first, last = kernel.version_range
            found[kernel.op_name].append((range(first, last + 1), kernel.type_constraints))
    return dict(found)


def cast_for_kernels(model: ir.Model) -> list[str]:
    """Values must have their types noted. Gives the operators that now round float64 to float32."""
    version, narrowed, is_changed = model.opset_imports.get("", 1), set[str](), False
    for graph in list(model.graphs()):
        for node in [
            each for each in graph if each.domain == "" and each.op_type in _kernels() and not subgraphs(each)
        ]:
            schema = onnx.defs.get_schema(node.op_type, version)
            for variable in (each.type_param_str for each in schema.type_constraints):
                inputs = _places(schema.inputs, node.inputs, variable)
                given = node.inputs[inputs[0]].dtype if inputs else None  # type: ignore[union-attr]
                if given and (substitute := _find_substitute(node.op_type, schema.since_version, variable, given)):
                    _cast_around(node, inputs, _places(schema.outputs, node.outputs, variable), given, substitute)
                    narrowed |= {node.op_type} if given == _T.DOUBLE else set()
                    is_changed = True
    if is_changed:
        clean(model)
    return sorted(narrowed)


def _places(
    formal: Sequence[onnx.defs.OpSchema.FormalParameter], values: Sequence[ir.Value | None], variable: str
) -> list[int]:
    typed = (n for n, value in enumerate(values) if value is not None and not isinstance(value.type, ir.SequenceType))
    return [n for n in typed if formal[min(n, len(formal) - 1)].type_str == variable]


def _find_substitute(operator: str, version: int, variable: str, given: ir.DataType) -> ir.DataType | None:
    known = {
        name for versions, types in _kernels()[operator] if version in versions for name in types.get(variable, ())
    }
    if operator in ("LSTM", "GRU"):  # Their kernels for float64 are listed, but raise.
        known.discard("tensor(double)")
    usable = (each for each in (given, *_SUBSTITUTES.get(given, ())) if f"tensor({each.name.lower()})" in known)
    found = next(usable, given)
    return None if found == given else found


def _cast_around(
    node: ir.Node, inputs: list[int], outputs: list[int], given: ir.DataType, substitute: ir.DataType
) -> None:
    assert isinstance(node.graph, ir.Graph)
    for index in inputs:
        cast = Writer(node)("Cast", node.inputs[index], to=int(substitute))
        cast.dtype = substitute
        node.replace_input_with(index, cast)
    for value in (node.outputs[index] for index in outputs if node.outputs[index].name):
        back = ir.Value(name=value.name, type=ir.TensorType(given), shape=value.shape)
        value.replace_all_uses_with(back, replace_graph_outputs=True)
        value.name, value.type = f"{back.name}.{substitute.name.lower()}", ir.TensorType(substitute)
        node.graph.insert_after(node, ir.node("Cast", [value], {"to": int(given)}, outputs=[back]))
