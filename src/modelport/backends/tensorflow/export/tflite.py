"""A TensorFlow entry as a TensorFlow Lite file, in built-in operators only, so that LiteRT alone can run it."""

import re
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf

from modelport.backends.tensorflow.export.graph import Frozen, freeze, trace
from modelport.backends.tensorflow.source.entry import TensorFlowEntry
from modelport.build.core.job import Built, Job
from modelport.build.quantize.cases import Quota, cases_within
from modelport.build.quantize.forecast import predict
from modelport.runtime.core.errors import StepError, first_line, is_installed
from modelport.runtime.core.tensors import Tensors
from modelport.runtime.engines.runner import Settings, find_runtime

_MAX_BYTES = 2**31 - 1  # Of the protobuf that the converter is handed.
_CONVOLUTIONS = {"Conv2D", "DepthwiseConv2dNative", "Conv2DBackpropInput"}
_LOOPS = {"While", "StatelessWhile"}


def run(job: Job, entry: TensorFlowEntry) -> Built:
    """Inputs and outputs keep their dtypes at every precision."""
    if entry.size_bytes() > _MAX_BYTES:
        raise StepError("TensorFlow Lite cannot convert a model of over 2 GB\n  Use --to onnx.")
    traced = trace(entry, job.signature)
    frozen = freeze(traced, job.signature)
    if frozen.tables:
        raise StepError("the model reads a lookup table, which a frozen graph cannot hold\n  Use --to onnx.")
    _size_lists(frozen.graph)
    function, precision = _as_function(frozen, traced, job), job.options.get("precision", "fp32")
    operators = {node.op for node in frozen.graph.node}
    # Calibration speeds up convolutions. Elsewhere it gains nothing over scales found at run time, and costs accuracy.
    if precision == "int8" and job.calibration and operators & _CONVOLUTIONS and not operators & _LOOPS:
        quota = Quota(job.calls)
        _write(
            function, job, precision, lambda: (case.inputs for case in cases_within(job.calibration, quota.share(0.4)))
        )
        if not is_installed("ai_edge_litert") or _passes(job, quota):
            return Built("TensorFlow Lite, int8 weights and activations", kept_branches=("*",), has_fixed_ranges=True)
    _write(function, job, precision)
    return Built("TensorFlow Lite" + ("" if precision == "fp32" else f", {precision} weights"), kept_branches=("*",))


def _passes(job: Job, quota: Quota) -> bool:
    try:
        runner = find_runtime("litert").open_artifact(job.target, job.signature, Settings(job.threads))
        return predict(runner, job, quota).passes
    except (RuntimeError, ValueError):
        return False


def _write(function: Any, job: Job, precision: str, samples: Callable[[], Iterator[Tensors]] | None = None) -> None:
    converter = tf.lite.TFLiteConverter.from_concrete_functions([function], tf.Module())
    if precision != "fp32":
        converter.optimizations = [tf.lite.Optimize.DEFAULT]
    if precision == "fp16":
        converter.target_spec.supported_types = [tf.float16]
    converter.representative_dataset = samples
    try:
        job.target.write_bytes(converter.convert())
    except Exception as error:
        missing = sorted(set(re.findall(r"'tf\.(\w+)' op", str(error))))
        cause = f"has no built-in form of {', '.join(missing[:5])}" if missing else f"fails: {first_line(error, 200)}"
        raise StepError(f"TensorFlow Lite {cause}\n  Use --to onnx or --to tf-savedmodel.") from error


def _as_function(frozen: Frozen, traced: Any, job: Job) -> Any:
    """The converter mistakes the variables that a loop reads for state, so it is given none."""

    def call(*tensors: Any) -> dict[str, Any]:
        feeds = dict(zip(frozen.inputs, tensors, strict=True))
        outputs = tf.graph_util.import_graph_def(frozen.graph, feeds, frozen.outputs, name="model")
        return dict(zip(job.signature.output_names, outputs, strict=True))

    return tf.function(call, autograph=False).get_concrete_function(*traced.structured_input_signature[0])


def _size_lists(graph: Any) -> None:
    """Give each list that a loop fills the batch size of the sequence that the loop reads.

    Recurrent layers leave it as -1, which the converter refuses; a size that is computed at run time, it takes.
    """
    nodes = {node.name: node for node in graph.node}

    def add(name: str, op: str, inputs: list[str], **types: int) -> Any:
        node = graph.node.add(name=name, op=op, input=inputs)
        for key, dtype in types.items():
            node.attr[key].type = dtype
        return node

    def constant(name: str, value: Any) -> str:
        add(name, "Const", [], dtype=int32).attr["value"].tensor.CopyFrom(tf.make_tensor_proto(value, tf.int32))
        return name

    int32 = tf.int32.as_datatype_enum
    for loop in [node for node in nodes.values() if node.op in _LOOPS]:
        feeders = [nodes[name.partition(":")[0]] for name in loop.input if not name.startswith("^")]
        read = next((node for node in feeders if node.op == "TensorListFromTensor"), None)
        for reserve in (node for node in feeders if read and node.op == "TensorListReserve"):
            given, name = nodes[reserve.input[0].partition(":")[0]], f"{reserve.name}/sized"
            shape = tf.make_ndarray(given.attr["value"].tensor).ravel().tolist() if given.op == "Const" else []
            if read is None or len(shape) < 2 or shape[0] != -1 or -1 in shape[1:]:
                continue
            add(f"{name}/all", "Shape", [read.input[0]], T=read.attr["element_dtype"].type, out_type=int32)
            span = [constant(f"{name}/{part}", [1]) for part in ("begin", "size")]
            add(f"{name}/batch", "Slice", [f"{name}/all", *span], T=int32, Index=int32)
            parts = [f"{name}/batch", constant(f"{name}/rest", shape[1:]), constant(f"{name}/axis", 0)]
            add(name, "ConcatV2", parts, T=int32, Tidx=int32).attr["N"].i = 2
            reserve.input[0] = name
