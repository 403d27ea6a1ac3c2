"""The kernels that ONNX Runtime would run for a model.

It is asked to optimize the graph. Only a graph with modelport's operators is run, once, since nothing else tells sizes.
"""

from __future__ import annotations

import dataclasses
import math
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime as ort

from modelport.latency.kernel import RUN, Kernel, sweep, with_footprint
from modelport.latency.operators import Node, Operand, describe
from modelport.latency.own_operators import describe_own
from modelport.latency.running import Event, as_call, end_profiling
from modelport.runtime.engines.onnx.kernels import DOMAIN
from modelport.runtime.engines.onnx.runner import add_kernels

_SHORT = 16
_ITEMS = {"bool": 1, "int8": 1, "uint8": 1, "float16": 2, "bfloat16": 2, "int16": 2, "int64": 8, "double": 8}
_OPTIMIZED = "optimized.onnx"


class Sessions:
    """Opens models with `threads` each, or with None on the one pool that this process has set up.

    With `own_threads`, modelport's operators are run by its kernels, which cut their work for so many threads.
    """

    def __init__(self, threads: int | None, blocked: bool = True, own_threads: int = 0) -> None:
        self._threads, self._blocked, self._own_threads = threads, blocked, own_threads

    def _has_own(self, model: onnx.ModelProto) -> bool:
        return self._own_threads > 0 and has_own_operators(model)

    def options(self) -> Any:
        options = ort.SessionOptions()
        options.log_severity_level = 4
        if self._threads is None:
            options.use_per_session_threads = False
        else:
            options.intra_op_num_threads = self._threads
        return options

    def open(self, model: onnx.ModelProto, weights: Path | None = None, options: Any = None) -> Any:
        """`weights` is the folder of the model's external data."""
        options = options or self.options()
        if weights:
            options.add_session_config_entry("session.model_external_initializers_file_folder_path", str(weights))
        if self._has_own(model):
            add_kernels(options, self._own_threads)
        disabled = [] if self._blocked else ["NchwcTransformer"]
        return ort.InferenceSession(
            model.SerializeToString(), options, ["CPUExecutionProvider"], disabled_optimizers=disabled
        )

    def open_optimized(self, model: onnx.ModelProto, weights: Path | None, options: Any) -> tuple[Any, onnx.ModelProto]:
        """The session, and the graph that it runs."""
        with tempfile.TemporaryDirectory(prefix="modelport-") as folder:
            options.optimized_model_filepath = str(Path(folder) / _OPTIMIZED)
            options.add_session_config_entry("session.optimized_model_external_initializers_file_name", "weights")
            session = self.open(model, weights, options)
            return session, onnx.load(Path(folder) / _OPTIMIZED, load_external_data=False)

    def kernels(self, model: onnx.ModelProto, weights: Path | None = None) -> list[Kernel]:
        options = self.options()
        options.add_session_config_entry("session.disable_prepacking", "1")
        if not self._has_own(model):
            return self.describe(self.open_optimized(model, weights, options)[1], [])
        with tempfile.TemporaryDirectory(prefix="modelport-") as folder:
            options.enable_profiling, options.profile_file_prefix = True, str(Path(folder) / "profile")
            session, optimized = self.open_optimized(model, weights, options)
            try:
                as_call(session)()
            finally:
                events = end_profiling(session)
        return self.describe(optimized, events)

    def describe(self, optimized: onnx.ModelProto, events: Sequence[Event]) -> list[Kernel]:
        """A graph with modelport's operators needs the `events` of a run."""
        graph = optimized.graph
        operands = (
            _declared(graph) | _observed(graph, events) if self._has_own(optimized) else self._operands(optimized)
        )
        call = Kernel("the call itself", RUN, RUN, sweep(0, 0, 0, parts=len(graph.input)))
        return with_footprint([*_placed(graph, operands), call])

    def _operands(self, optimized: onnx.ModelProto) -> dict[str, Operand]:
        """Only the runtime can infer shapes through its own operators, and it tells only those of outputs."""
        graph, operands = optimized.graph, _declared(optimized.graph)
        probe = onnx.ModelProto()
        probe.CopyFrom(optimized)
        del probe.graph.initializer[:], probe.graph.output[:], probe.graph.value_info[:]
        inputs = {value.name for value in graph.input}
        for tensor in graph.initializer:
            if tensor.data_location != onnx.TensorProto.EXTERNAL:
                probe.graph.initializer.append(tensor)
            elif tensor.name not in inputs:
                probe.graph.input.append(onnx.helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims))
        nodes = [node for node in graph.node if not any(_bodies(node))]
        # What a branch or a loop gives is taken as declared, since its body's weights are gone.
        declared = {value.name: value for value in (*graph.value_info, *graph.output)}
        for name in (name for node in graph.node if any(_bodies(node)) for name in node.output):
            probe.graph.input.append(declared.get(name) or _result_of_body(graph, name))
        del probe.graph.node[:]
        probe.graph.node.extend(nodes)
        probe.graph.output.extend(onnx.ValueInfoProto(name=name) for node in nodes for name in node.output if name)
        options = self.options()
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
        session = self.open(probe, None, options) if nodes else None
        for port in (*session.get_inputs(), *session.get_outputs()) if session else ():
            item = _ITEMS.get(port.type.removeprefix("tensor(").removesuffix(")"), 4)
            operands.setdefault(port.name, _operand(port.shape, item))
        return operands


def has_own_operators(model: onnx.ModelProto) -> bool:
    return any(node.domain == DOMAIN for node in _all_nodes(model.graph))


def _all_nodes(graph: onnx.GraphProto) -> Iterator[onnx.NodeProto]:
    for node in graph.node:
        yield node
        yield from (inner for body in _bodies(node) for inner in _all_nodes(body))


def _observed(graph: onnx.GraphProto, events: Sequence[Event]) -> dict[str, Operand]:
    results = {event.node: event.outputs for event in events}
    return {
        name: Operand(shape, _ITEMS.get(dtype, 4))
        for node in _all_nodes(graph)
        for name, (dtype, shape) in zip(filter(None, node.output), results.get(node.name, ()), strict=False)
    }


def _result_of_body(graph: onnx.GraphProto, name: str) -> onnx.ValueInfoProto:
    node = next(node for node in graph.node if name in node.output)
    value = onnx.ValueInfoProto()
    value.CopyFrom(next(_bodies(node)).output[list(node.output).index(name) + (node.op_type == "Loop")])
    value.name = name
    if node.op_type != "If":  # It may be stacked over the iterations.
        value.type.tensor_type.ClearField("shape")
    return value


def _operand(shape: Sequence[Any], item: int) -> Operand:
    known = [size if isinstance(size, int) and size >= 0 else None for size in shape]
    return Operand(tuple(1 if size is None else size for size in known), item, is_sure=None not in known)


def _declared(graph: onnx.GraphProto) -> dict[str, Operand]:
    operands = {}
    for value in graph.input:
        kind = value.type.tensor_type
        shape = [dim.dim_value if dim.HasField("dim_value") else None for dim in kind.shape.dim]
        operands[value.name] = _operand(shape, _item(kind.elem_type))
    for tensor in graph.initializer:
        is_short = math.prod(tensor.dims) <= _SHORT and tensor.data_type != onnx.TensorProto.STRING
        values = tuple(onnx.numpy_helper.to_array(tensor).ravel().tolist()) if is_short else ()
        operands[tensor.name] = Operand(tuple(tensor.dims), _item(tensor.data_type), True, values)
    return operands


def _item(data_type: int) -> int:
    return int(np.dtype(onnx.helper.tensor_dtype_to_np_dtype(data_type)).itemsize) if data_type else 4


def _bodies(node: onnx.NodeProto) -> Iterator[onnx.GraphProto]:
    return (attribute.g for attribute in node.attribute if attribute.type == onnx.AttributeProto.GRAPH)


def _kernels(graph: onnx.GraphProto, operands: dict[str, Operand]) -> Iterator[tuple[onnx.NodeProto, Kernel]]:
    for node in graph.node:
        inputs = [operands.get(name, Operand(is_sure=not name)) for name in node.input]
        largest = max(inputs, key=lambda each: (not each.is_constant, each.count), default=Operand())
        for name in filter(None, node.output):
            found = operands.get(name, Operand(is_sure=False))
            # An unknown rank is told as rank 0. Where a size is unknown, the input's is a better guess than 1.
            if not found.is_sure or (not found.shape and not largest.is_sure):
                found = found if found.count > largest.count else dataclasses.replace(largest, is_constant=False)
                operands[name] = dataclasses.replace(found, is_sure=False)
        outputs = [operands.get(name, Operand()) for name in node.output]
        attributes = {
            each.name: onnx.helper.get_attribute_value(each) for each in node.attribute if each.type != each.GRAPH
        }
        described = Node(node.name, node.op_type, node.domain, attributes, inputs, outputs)
        yield node, describe(described, describe_own if node.domain == DOMAIN else None)
        # One pass of the longer branch, or of a loop's body. The node itself is reported as unknown.
        if body := max(_bodies(node), key=lambda each: len(each.node), default=None):
            yield from _kernels(body, operands | _declared(body))


def _placed(graph: onnx.GraphProto, operands: dict[str, Operand]) -> Iterator[Kernel]:
    """With the sizes that say how warm a kernel finds its tensors.

    `earlier` is the bytes that were written before it, and `age` those since its largest input was. `origin` is 0 if
    that is the model's input, 1 if a layer with weights wrote it, and else 2. With `final`, it writes an output.
    """
    results = {value.name for value in graph.output}
    earlier, made = 0, dict[str, tuple[int, int]]()
    for node, kernel in _kernels(graph, operands):
        sources = [name for name in node.input if name in operands and not operands[name].is_constant]
        then, origin = made.get(max(sources, key=lambda name: operands[name].bytes, default=""), (0, 0))
        final = int(not results.isdisjoint(node.output))
        place = {"earlier": earlier, "age": earlier - then, "origin": origin, "final": final}
        yield dataclasses.replace(kernel, sizes=kernel.sizes | place)
        is_view = kernel.kind == "View"
        earlier += kernel.sizes["written"] * (not is_view)
        made |= dict.fromkeys(
            node.output, (then, origin) if is_view else (earlier, 1 if kernel.sizes["weights"] else 2)
        )


def fix_shapes(model: onnx.ModelProto, shapes: Mapping[str, Sequence[int]]) -> None:
    """Give the inputs these shapes, so that the runtime folds all arithmetic on sizes away."""
    for value in model.graph.input:
        if value.name in shapes:
            dims = value.type.tensor_type.shape.dim
            del dims[:]
            dims.extend(onnx.TensorShapeProto.Dimension(dim_value=size) for size in shapes[value.name])
    del model.graph.value_info[:]
    for value in model.graph.output:
        if value.type.HasField("tensor_type"):
            value.type.tensor_type.ClearField("shape")


def channel_block() -> int:
    """How many channels this machine's convolutions take at a time in their own layout; 0 if they have none."""
    make, shape = onnx.helper, [1, 4, 8, 8]
    weight = onnx.numpy_helper.from_array(np.ones((4, 4, 1, 1), np.float32), "w")
    ports = [[make.make_tensor_value_info(name, onnx.TensorProto.FLOAT, shape)] for name in "xy"]
    graph = make.make_graph([make.make_node("Conv", ["x", "w"], ["y"])], "probe", ports[0], ports[1], [weight])
    model = make.make_model(graph, opset_imports=[make.make_opsetid("", 18)], ir_version=8)
    blocked = [each for each in Sessions(1).kernels(model) if each.kind.startswith("BlockedConv")]
    return blocked[0].sizes["outputs"] if blocked else 0
