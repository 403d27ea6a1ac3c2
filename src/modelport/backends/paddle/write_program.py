"""Write a Paddle program in the older format: model.pdmodel, a protobuf message, and model.pdiparams."""

import struct
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import paddle
from paddle.base.proto import framework_pb2 as messages

from modelport.runtime.core.errors import StepError
from modelport.runtime.core.tensors import Array
from modelport.runtime.engines.paddle.files import DTYPES

_TENSOR, _FEEDS, _FETCHES = 7, 9, 10  # In VarType.
_FIELDS = {
    messages.INT: ("i", int), messages.FLOAT: ("f", float), messages.STRING: ("s", str), messages.BOOLEAN: ("b", bool),
    messages.LONG: ("l", int), messages.INTS: ("ints", int), messages.FLOATS: ("floats", float),
    messages.STRINGS: ("strings", str), messages.BOOLEANS: ("bools", bool), messages.LONGS: ("longs", int),
    messages.FLOAT64: ("float64", float),
}  # fmt: skip
_INT32 = 2**31 - 1


def prototype(kind: str) -> Any:
    """What an operator takes and gives, or None if there is no such operator."""
    return paddle.base.framework.OpProtoHolder.instance().op_proto_map.get(kind)


class ProgramWriter:
    def __init__(self) -> None:
        self._program = messages.ProgramDesc()
        self._program.version.version = 0
        self._block = self._program.blocks.add(idx=0, parent_idx=-1)
        self._weights: dict[str, Array] = {}
        self._names: dict[int, tuple[str, Array]] = {}
        self._feeds: list[str] = []
        self._fetches: dict[int, str] = {}
        for name, kind in (("feed", _FEEDS), ("fetch", _FETCHES)):
            self._block.vars.add(name=name, persistable=True).type.type = kind

    def variable(self, dtype: str, shape: Sequence[int], name: str | None = None) -> str:
        if dtype not in DTYPES:
            raise StepError(f"a .pdmodel cannot hold a {dtype} tensor")
        variable = self._block.vars.add(name=name or f"value.{len(self._block.vars)}", persistable=False)
        variable.type.type = _TENSOR
        described = variable.type.dense_tensor.tensor
        described.data_type = DTYPES[dtype]
        described.dims.extend(shape)
        return str(variable.name)

    def weight(self, array: Array) -> str:
        if id(array) not in self._names:
            name = self.variable(array.dtype.name, array.shape, f"weight.{len(self._weights):06}")
            self._block.vars[-1].persistable = True
            self._weights[name], self._names[id(array)] = array, (name, array)
        return self._names[id(array)][0]

    def feed(self, name: str) -> None:
        self._feeds.append(name)

    def fetch(self, name: str, column: int) -> None:
        self._fetches[column] = name

    def operator(
        self,
        kind: str,
        inputs: Mapping[str, list[str]],
        outputs: Mapping[str, list[str]],
        attributes: Mapping[str, Any],
    ) -> None:
        """Defaults are written out, since Paddle-Lite has none."""
        op = self._block.ops.add(type=kind)
        for ports, given in ((op.inputs, inputs), (op.outputs, outputs)):
            for parameter, arguments in given.items():
                ports.add(parameter=parameter, arguments=arguments)
        op.attrs.add(name="op_role", type=messages.INT, i=0)  # Forward.
        values = paddle.base.core.get_op_attrs_default_value(kind.encode()) | dict(attributes)
        for declared in prototype(kind).attrs:
            if declared.name in values and not declared.name.startswith("op_"):
                _add_attribute(op, declared.name, declared.type, values[declared.name])

    def save(self, folder: Path) -> None:
        body = [op.SerializeToString() for op in self._block.ops]
        del self._block.ops[:]
        for column, name in enumerate(self._feeds):
            self.operator("feed", {"X": ["feed"]}, {"Out": [name]}, {"col": column})
        for op in body:
            self._block.ops.add().ParseFromString(op)
        for column, name in sorted(self._fetches.items()):
            self.operator("fetch", {"X": [name]}, {"Out": ["fetch"]}, {"col": column})
        folder.mkdir()
        (folder / "model.pdmodel").write_bytes(self._program.SerializeToString())
        if self._weights:
            with (folder / "model.pdiparams").open("wb") as file:
                for _, array in sorted(self._weights.items()):
                    described = messages.VarType.TensorDesc(data_type=DTYPES[array.dtype.name], dims=array.shape)
                    header = described.SerializeToString()
                    # A version, no levels of detail, the tensor's own version, and the length of its header.
                    file.write(struct.pack("<IQIi", 0, 0, 0, len(header)) + header + np.asarray(array).tobytes())


def _add_attribute(op: Any, name: str, kind: int, value: Any) -> None:
    kind = kind if kind in _FIELDS else messages.FLOAT  # A scalar of any type, which Paddle 2 and Lite read as a float.
    field, convert = _FIELDS[kind]
    values = [convert(each.value() if hasattr(each, "value") else each) for each in np.ravel(np.array(value, object))]
    if field in ("i", "ints"):
        values = [max(-_INT32, min(each, _INT32)) for each in values]  # A slice's open end is the largest int64.
    if len(field) > 1 and field.endswith("s"):
        op.attrs.add(name=name, type=kind, **{field: values})
    elif values:
        op.attrs.add(name=name, type=kind, **{field: values[0]})
