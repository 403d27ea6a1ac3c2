"""An ONNX file as the source. Its reference answers come from ONNX Runtime."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import onnx_ir as ir

from modelport.backends.onnx.operator_times import count_work
from modelport.backends.onnx.runtime import open_session
from modelport.core.errors import InputError, first_line
from modelport.core.runtime import Settings
from modelport.core.signature import Axis, Signature, TensorSpec
from modelport.core.tensors import Tensors
from modelport.sources.layout import by_name
from modelport.sources.source import Context, Source, SourceEntry, T


def read_graph(path: Path) -> ir.Model:
    try:
        model = ir.load(path, format="protobuf")
    except Exception as error:
        raise InputError(f"{path} is truncated or not an ONNX file ({first_line(error)}). Export it again.") from error
    if not model.graph.outputs:
        raise InputError(f"{path} holds no ONNX graph: it is empty or truncated. Export it again.")
    return model


def declared_signature(model: ir.Model) -> Signature:
    def spec(value: ir.Value) -> TensorSpec:
        if not isinstance(value.type, ir.TensorType) or value.type.dtype == ir.DataType.STRING:
            raise InputError(f'"{value.name}" is not a numeric tensor. modelport reads only graphs of those.')
        shape = [
            size if isinstance(size, int) and size >= 0 else getattr(size, "value", None) or f"{value.name}_{index}"
            for index, size in enumerate(value.shape or ())
        ]
        return TensorSpec(str(value.name), value.type.dtype.numpy().name, tuple(shape))

    inputs = tuple(spec(value) for value in model.graph.inputs if not value.is_initializer())
    axes = {axis: Axis() for each in inputs for axis in each.shape if isinstance(axis, str)}
    return Signature(inputs, tuple(map(spec, model.graph.outputs)), axes)


class OnnxEntry(SourceEntry):
    framework = "onnx-file"
    title = "ONNX Runtime"

    def __init__(self, path: Path, threads: int) -> None:
        self.path, self._threads = path, threads
        model = read_graph(path)
        self._signature = declared_signature(model)
        self.declared: Signature | None = self._signature
        weights = [value.const_value for graph in model.graphs() for value in graph.initializers.values()]
        self._files = [path, *sorted({Path(w.path) for w in weights if isinstance(w, ir.ExternalTensor)})]
        self._has_loop = any(node.op_type == "Loop" for node in ir.traversal.RecursiveGraphIterator(model.graph))
        try:
            self._session = open_session(path, Settings(threads))
        except Exception as error:
            raise InputError(
                f"ONNX Runtime cannot open {path}: {first_line(error)}. Check that the file and its weights are whole."
            ) from error

    def parameters(self) -> list[str]:
        return self._signature.input_names

    def bind(self, samples: Iterable[tuple[str, Any]]) -> Iterable[Tensors]:
        return (by_name(name, sample, self.parameters()) for name, sample in samples)

    def __call__(self, inputs: Tensors) -> Tensors:
        return dict(zip(self._signature.output_names, self._session.run(None, inputs), strict=True))

    def has_native_loop(self, signature: Signature) -> bool:
        return self._has_loop

    def weigh(self, inputs: Tensors, call: Callable[[Tensors], T]) -> tuple[T, float]:
        return call(inputs), count_work(self.path, inputs, self._threads)

    def fingerprint(self, folder: Path) -> str:
        digest = hashlib.sha256()
        for file in self._files:
            with file.open("rb") as stream:
                digest.update(hashlib.file_digest(stream, "sha256").digest())
        return digest.hexdigest()

    def size_bytes(self) -> int:
        return sum(file.stat().st_size for file in self._files)


def open_onnx(path: Path, context: Context) -> Source:
    if set(context.entries) - {"forward"}:
        raise InputError(f"{path.name} is one graph, so it has no entries to pick. Drop --entry.")
    return Source(path.name, {"forward": OnnxEntry(path, context.threads)})
