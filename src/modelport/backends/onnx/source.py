"""An ONNX file as the source. Its reference answers come from ONNX Runtime."""

import dataclasses
import functools
import hashlib
import itertools
import re
import tempfile
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import onnx
import onnx_ir as ir

from modelport.backends.onnx.disturb import disturbances
from modelport.backends.onnx.draws import draws_noise, seed_draws
from modelport.backends.onnx.graph.files import as_model, save_model
from modelport.backends.onnx.graph.maps import maps_as_arrays
from modelport.backends.onnx.graph.nodes import clean, is_op
from modelport.backends.onnx.operator_times import count_work
from modelport.backends.onnx.ultralytics import stated_task
from modelport.build.sources.disturbances import Disturbance
from modelport.build.sources.layout import by_name
from modelport.build.sources.source import Context, Source, SourceEntry, T
from modelport.runtime.core.draws import SEED, seeded
from modelport.runtime.core.errors import InputError, first_line
from modelport.runtime.core.forms import MAX_VARIANTS, CallForm
from modelport.runtime.core.rows import SKIP_PADDING
from modelport.runtime.core.signature import Axis, Signature, TensorSpec
from modelport.runtime.core.tensors import Tensors
from modelport.runtime.engines.onnx.runner import open_session
from modelport.runtime.engines.onnx.structures import as_runner, is_list, output_names
from modelport.runtime.engines.runner import Settings

_PLACEHOLDERS = ("none", "null", "unk", "unknown", "dynamic", "any")
_WITH_WEIGHTS = ("Conv", "ConvTranspose", "Gemm", "MatMul", "LSTM", "GRU", "RNN", "Gather", "BatchNormalization")
_FIRST_WITH_DEFAULTS = 4  # Before this version of the format, every initializer had to be an input.
_ALL_SUBSETS = 3


def read_graph(path: Path) -> tuple[ir.Model, dict[str, list[Any]]]:
    """Each output that is a sequence of maps becomes an array. Beside the graph are the keys of its columns."""
    try:
        proto = onnx.load(path, "protobuf", load_external_data=False)
        keys = maps_as_arrays(proto)
        model = as_model(proto, path.parent)
    except Exception as error:
        raise InputError(f"{path} is truncated or not an ONNX file ({first_line(error)}). Export it again.") from error
    if not model.graph.outputs:
        raise InputError(f"{path} holds no ONNX graph: it is empty or truncated. Export it again.")
    return model, keys


def declared_signature(model: ir.Model) -> Signature:
    """A sequence counts as one of its items. An axis with no real name gets one."""

    def spec(value: ir.Value) -> TensorSpec:
        shape = [
            size
            if isinstance(size, int) and size >= 0
            else _axis_name(size) or re.sub(r"\W", "_", f"{value.name}_{index}")
            for index, size in enumerate(value.shape or ())
        ]
        dtype = "str" if value.dtype == ir.DataType.STRING else (value.dtype or ir.DataType.FLOAT).numpy().name
        return TensorSpec(str(value.name), dtype, tuple(shape))

    inputs = tuple(spec(value) for value in model.graph.inputs if not value.is_initializer())
    axes = {axis: Axis() for each in inputs for axis in each.shape if isinstance(axis, str)}
    return Signature(inputs, tuple(map(spec, model.graph.outputs)), axes)


def input_defaults(model: ir.Model) -> Tensors:
    """Some exporters list every weight as an input. Those are no inputs that a caller would give."""
    listed = [each for each in model.graph.inputs if each.is_initializer() and each.const_value is not None]
    is_weight = (any(is_op(node, *_WITH_WEIGHTS) for node in each.consumers()) for each in listed)
    lists_all = len(listed) == len(model.graph.initializers) and any(is_weight)
    if model.ir_version < _FIRST_WITH_DEFAULTS or lists_all:
        return {}
    return {
        str(each.name): each.const_value.numpy().copy()
        for each in listed
        if each.const_value is not None and each.name != SKIP_PADDING
    }


def _take_as_inputs(model: ir.Model, names: Sequence[str]) -> None:
    for name in names:
        model.graph.initializers.pop(name).const_value = None


def _axis_name(size: int | ir.SymbolicDim) -> str | None:
    name = size.value if isinstance(size, ir.SymbolicDim) else None
    return name if name and re.search(r"[^\W\d]", name) and name.lower() not in _PLACEHOLDERS else None


class OnnxEntry(SourceEntry):
    """It declares no signature if an input is a sequence, is optional, or has no stated rank.

    Of the inputs that have `defaults`, it takes those that are `given`. The others are constants.
    """

    framework = "onnx-file"
    title = "ONNX Runtime"

    def __init__(self, path: Path, threads: int, given: Sequence[str] = ()) -> None:
        self.path, self._threads, self._given = path, threads, given
        model, self.map_keys = read_graph(path)
        self.defaults = input_defaults(model)
        _take_as_inputs(model, given)
        self._signature = declared_signature(model)
        inputs = [value for value in model.graph.inputs if not value.is_initializer()]
        is_stated = all(isinstance(value.type, ir.TensorType) and value.shape is not None for value in inputs)
        self.declared: Signature | None = self._signature if is_stated else None
        weights = [value.const_value for graph in model.graphs() for value in graph.initializers.values()]
        self._files = [path, *sorted({Path(w.path) for w in weights if isinstance(w, ir.ExternalTensor)})]
        self._has_loop = any(node.op_type == "Loop" for node in ir.traversal.RecursiveGraphIterator(model.graph))
        try:
            self.session = open_session(path, Settings(threads))
        except Exception as error:
            raise InputError(
                f"ONNX Runtime cannot open {path}: {first_line(error)}. Check that the file and its weights are whole."
            ) from error
        self._run, self._outputs = as_runner(self.session), output_names(self.session)
        self._as_served, self.draws = self._run, draws_noise(model)
        if self.draws:
            self._run = as_runner(self._open(self.graph()))
            inputs_and_seed = (*self._signature.inputs, TensorSpec(SEED, "int64", ()))
            self.declared = self.declared and dataclasses.replace(self.declared, inputs=inputs_and_seed)

    def _open(self, model: ir.Model) -> Any:
        with tempfile.TemporaryDirectory() as folder:
            save_model(model, path := Path(folder) / "changed.onnx")
            return open_session(path, Settings(self._threads))

    def disturbances(self, thorough: bool) -> Sequence[Disturbance]:
        return self._disturbances(thorough)

    @functools.cached_property
    def _disturbances(self) -> Callable[[bool], list[Disturbance]]:
        def open_graph(model: ir.Model) -> Callable[[Tensors], Tensors]:
            clean(model)
            run = as_runner(self._open(model))
            return lambda inputs: dict(zip(self._outputs, run(inputs), strict=True))

        return disturbances(self.graph, open_graph, self)

    def graph(self) -> ir.Model:
        """With arrays in place of its maps, and its draws following the seed."""
        model = read_graph(self.path)[0]
        _take_as_inputs(model, self._given)
        if self.draws:
            seed_draws(model)
        return model

    def parameters(self) -> list[str]:
        return self._signature.input_names

    def has_optional_inputs(self) -> bool:
        return any(port.type.startswith("optional") for port in self.session.get_inputs())

    def take_packed(self, lists: Sequence[str]) -> None:
        if set(lists) - {port.name for port in self.session.get_inputs() if is_list(port)}:
            super().take_packed(lists)

    def bind(self, samples: Iterable[tuple[str, Any]]) -> Iterable[Tensors]:
        seed = seeded(1) if self.draws else {}
        names = self.parameters()
        required = [name for name in names if name not in self._given]
        for name, sample in samples:
            arrays = {key: self.defaults[key] for key in self._given} | by_name(name, sample, required)
            others = {key: array for key, array in arrays.items() if key not in names and key not in self.defaults}
            yield {key: arrays[key] for key in names if key in arrays} | others | seed

    def __call__(self, inputs: Tensors) -> Tensors:
        return dict(zip(self._outputs, self._run(inputs), strict=True))

    def as_served(self) -> Callable[[Tensors], object]:
        return lambda inputs: self._as_served({name: array for name, array in inputs.items() if name != SEED})

    def has_native_loop(self, signature: Signature) -> bool:
        return self._has_loop

    def weigh(self, inputs: Tensors, call: Callable[[Tensors], T]) -> tuple[T, float]:
        return call(inputs), count_work(self.path, inputs, self._threads)

    def fingerprint(self, folder: Path) -> str:
        digest = hashlib.sha256(" ".join(self._given).encode())
        for file in self._files:
            with file.open("rb") as stream:
                digest.update(hashlib.file_digest(stream, "sha256").digest())
        return digest.hexdigest()

    def size_bytes(self) -> int:
        return sum(file.stat().st_size for file in self._files)


def open_onnx(path: Path, context: Context) -> Source:
    if set(context.entries) - {"forward"}:
        raise InputError(f"{path.name} is one graph, so it has no entries to pick. Drop --entry.")
    entry = OnnxEntry(path, context.threads)
    source = Source(path.name, {"forward": entry}, constants={f"{name}.keys": k for name, k in entry.map_keys.items()})
    if entry.declared:
        source.stated_task = stated_task(
            entry.session.get_modelmeta().custom_metadata_map, entry.declared, source.warnings
        )
    taken = [port.name for port in entry.session.get_inputs() if is_list(port)]
    given = [port.name for port in entry.session.get_outputs() if is_list(port)]
    if taken or given:
        source.forms["forward"] = CallForm(packed=dict.fromkeys(taken, ()), listed_outputs=tuple(given))
    if entry.defaults and not source.forms:
        _add_variants(source, entry, context)
    return source


def _add_variants(source: Source, entry: OnnxEntry, context: Context) -> None:
    """An entry for each set of optional inputs, so that the plain call keeps its constants."""
    optional = list(entry.defaults)
    counts = range(1, len(optional) + 1) if len(optional) <= _ALL_SUBSETS else (1, len(optional))
    subsets = [each for count in counts for each in itertools.combinations(optional, count)][1 - MAX_VARIANTS :]
    parameters = (*entry.parameters(), *optional)
    source.forms["forward"] = CallForm(parameters=parameters)
    for number, given in enumerate(subsets, 2):
        source.entries[f"forward-{number}"] = OnnxEntry(entry.path, context.threads, given)
        source.forms[f"forward-{number}"] = CallForm(variant_of="forward", parameters=parameters)
