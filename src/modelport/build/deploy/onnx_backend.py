"""An ONNX artifact, for Triton's ONNX Runtime backend."""

from __future__ import annotations

import posixpath
from collections.abc import Callable
from pathlib import Path

import onnx
from onnx import helper

from modelport.build.deploy.served import EntryToServe, Served, ServedTensor, copy_to, pairs_by_order
from modelport.runtime.bundle.side_files import side_files
from modelport.runtime.core.draws import without_seed
from modelport.runtime.core.errors import InputError
from modelport.runtime.core.signature import TensorSpec
from modelport.runtime.engines.onnx.runner import AS_WRITTEN, open_session
from modelport.runtime.server.names import dims_of

_FILE = "model.onnx"


def lay_out(subject: EntryToServe, version: Path) -> Served:
    inside = subject.record.files[subject.name]
    weights = side_files(subject.bundle, subject.record, inside)
    target = version / _FILE / _FILE if weights else version / _FILE
    for name in weights:
        copy_to(subject.bundle.folder / name, target.parent / posixpath.relpath(name, posixpath.dirname(inside) or "."))
    copy_to(subject.path, target)
    model = onnx.load(target, "protobuf", load_external_data=False)
    for value in (*model.graph.input, *model.graph.output):
        if not value.type.HasField("tensor_type"):
            raise InputError(f'"{value.name}" is not a tensor, and Triton has only those. Use modelport serve.')
    if notes := _adapt(model.graph, subject):
        target.write_bytes(model.SerializeToString())
    del model

    # The backend compares the config with the shapes that ONNX Runtime infers, not with those that the file declares.
    session = open_session(target, AS_WRITTEN)
    signature, taken = subject.entry.signature, {port.name for port in session.get_inputs()}
    inputs = {
        s.name: ServedTensor(s.name, s.dtype, dims_of(s.shape) or (1,)) for s in signature.inputs if s.name in taken
    }
    outputs = {
        spec.name: ServedTensor(port.name, spec.dtype, dims_of(port.shape))
        for spec, port in zip(signature.outputs, session.get_outputs(), strict=True)
    }
    cuda = {"name": "cuda", "parameters": {"key": "use_tf32", "value": "0"}}
    settings = {"optimization": {"execution_accelerators": {"gpu_execution_accelerator": cuda}}}
    return Served("onnxruntime", "onnxruntime_onnx", inputs, outputs, settings if subject.on_gpu else {}, notes=notes)


def _adapt(graph: onnx.GraphProto, subject: EntryToServe) -> tuple[str, ...]:
    """Change the graph's interface, never its arithmetic, where Triton could not serve it. Says what changed."""
    signature, state = subject.entry.signature, subject.entry.state
    taken = {value.name for value in (*graph.input, *graph.initializer)}
    taken |= {name for node in graph.node for name in node.output}

    def fresh(name: str) -> str:
        while name in taken:
            name += "_"
        taken.add(name)
        return name

    notes = []
    scalars = {spec.name for spec in without_seed(signature).inputs if not spec.shape}
    for value in graph.input:
        if value.name in scalars:
            inner = fresh(f"{value.name}.scalar")
            _rename(graph, value.name, inner)
            _reshape(graph, value.name, inner, [], fresh, 0)
            _declare(value, (1,))
            notes.append(f'Triton has no scalars, so input "{value.name}" has shape [1].')
    ports = dict(zip(signature.outputs, graph.output, strict=True))
    for spec, value in ports.items():
        if not spec.shape:
            name, inner = value.name, fresh(f"{value.name}.scalar")
            _rename(graph, name, inner)
            value.name = name
            _reshape(graph, inner, name, [1], fresh, len(graph.node))
            _declare(value, (1,))
            notes.append(f'Triton has no scalars, so output "{name}" has shape [1].')
        elif not value.type.tensor_type.HasField("shape"):
            _declare(value, spec.shape)
            notes.append(f'The shape of output "{value.name}" was added to the graph.')
    carried: dict[TensorSpec, str] = {spec: state[spec.name] for spec in ports if spec.name in state}
    if not pairs_by_order({ports[spec].name: fed for spec, fed in carried.items()}):
        for number, spec in enumerate(sorted(carried, key=carried.__getitem__)):
            name = fresh(f"state{number:04}.{spec.name}")
            graph.node.append(helper.make_node("Identity", [ports[spec].name], [name]))
            ports[spec].name = name
        notes.append("The state outputs were renamed to sort like their inputs, which is how Triton pairs them.")
    return tuple(notes)


def _reshape(
    graph: onnx.GraphProto, source: str, target: str, shape: list[int], fresh: Callable[[str], str], place: int
) -> None:
    name = fresh(f"{target}.shape")
    value = helper.make_tensor(name, onnx.TensorProto.INT64, [len(shape)], shape)
    graph.node.insert(place, helper.make_node("Reshape", [source, name], [target]))
    graph.node.insert(place, helper.make_node("Constant", [], [name], value=value))


def _declare(value: onnx.ValueInfoProto, shape: tuple[int | str, ...]) -> None:
    value.type.CopyFrom(helper.make_tensor_type_proto(value.type.tensor_type.elem_type, shape))


def _rename(graph: onnx.GraphProto, old: str, new: str) -> None:
    """Everywhere but among the graph's inputs."""
    for values in (graph.output, graph.value_info, graph.initializer):
        for value in values:
            if value.name == old:
                value.name = new
    for node in graph.node:
        for names in (node.input, node.output):
            names[:] = [new if name == old else name for name in names]
        for attribute in node.attribute:
            for inner in (attribute.g, *attribute.graphs):
                if all(value.name != old for value in inner.input):
                    _rename(inner, old, new)
