"""A TensorFlow entry as ONNX: tf2onnx translates the operators, and our passes undo TensorFlow's idioms."""

import dataclasses
import functools
import logging
from typing import Any

import numpy as np
import onnx_ir as ir
import tensorflow as tf
from onnx import defs
from onnx_ir.passes import common
from tf2onnx import optimizer, tf_loader, tfonnx

from modelport.backends.onnx.finish import declare_inputs, finish
from modelport.backends.onnx.graph.nodes import Writer, is_op, operand, opset, producer, rewrite
from modelport.backends.onnx.rewrites.channels_last import restore_channels_first
from modelport.backends.onnx.rewrites.recurrence import fuse_recurrences
from modelport.backends.onnx.rewrites.tidy import tidy
from modelport.backends.tensorflow.export import preprocessing
from modelport.backends.tensorflow.export.dense_text import dense_calls
from modelport.backends.tensorflow.export.graph import Frozen, freeze, trace
from modelport.backends.tensorflow.source.entry import TensorFlowEntry
from modelport.backends.tensorflow.source.layers import changed
from modelport.build.core.job import Built, Job
from modelport.build.core.request import DEFAULT_OPSET
from modelport.runtime.core.errors import StepError

_NEWEST_OPSET = 18  # tf2onnx writes no later one.
_LARGE_MODEL_BYTES = 256 << 20  # From here on, the converter's many copies of the graph are kept free of weights.
_LARGE_WEIGHT_BYTES = 1 << 20
_PARTS = ("Real", "Imag", "ComplexAbs")


def run(job: Job, entry: TensorFlowEntry) -> Built:
    version = job.options.get("opset", DEFAULT_OPSET)
    if version > _NEWEST_OPSET:
        raise StepError(f"tf2onnx cannot write opset {version}\n  Use --opset {_NEWEST_OPSET}.")
    with changed(dense_calls(entry.layers)):
        function = trace(entry, job.signature)
    size = sum(variable.shape.num_elements() * variable.dtype.size for variable in function.variables)
    frozen = freeze(function, job.signature, _LARGE_WEIGHT_BYTES if size > _LARGE_MODEL_BYTES else size + 1)
    model = _translate(frozen, version, bool(job.options.get("has_own_opset")))
    job = dataclasses.replace(job, options=job.options | {"opset": model.opset_imports[""]})
    _name_inputs(model, frozen, job)
    tidy(model)
    fused = fuse_recurrences(model)
    restore_channels_first(model)
    note = ", ".join(["tf2onnx", *(f"{name} ×{count}" for name, count in fused.items())])
    return Built(note, kept_branches=("*",), warnings=finish(model, job))


def _translate(frozen: Frozen, version: int, is_fixed: bool) -> ir.Model:
    logging.getLogger("tf2onnx").setLevel(logging.CRITICAL)
    inputs = [*frozen.inputs, *frozen.weights, *frozen.tables]
    with tf.Graph().as_default():
        definition = tf_loader.tf_optimize(inputs, frozen.outputs, tf_loader.fix_freezing_errors_part2(frozen.graph))
    if frozen.tables:
        definition = _with_shapes_of_lookups(definition)

    # These two raise unless a cell's weights are in the graph. Our own pass finds the same cells.
    off = [(tfonnx, name, lambda _, nodes: nodes) for name in ("rewriter_lstm_tf2", "rewrite_gru_tf2")]

    kept: dict[str, Any] = dict.fromkeys(
        (*_spectral_operators(definition), *preprocessing.OPERATORS), (lambda *_: None, [])
    )

    def translate() -> Any:
        with tf.Graph().as_default() as graph, changed(off if frozen.weights else ()):
            tf.import_graph_def(definition, name="")
            return tfonnx.process_tf_graph(
                graph,
                opset=version,
                input_names=inputs,
                output_names=frozen.outputs,
                custom_op_handlers=kept,
                custom_rewriter=[preprocessing.keep_from_converter],
            )

    graph = translate()
    # Its own pass over transposes raises on common networks, and ours does that work.
    optimizers = {name: each for name, each in optimizer._get_optimizers().items() if name != "optimize_transpose"}
    try:
        graph = optimizer.optimize_graph(graph, catch_errors=False, optimizers=optimizers)
    except Exception:  # They work in place, and the graph is right without them.
        graph = translate()
    model = ir.from_proto(graph.make_model("model"))
    assert isinstance(model, ir.Model)
    common.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0)(model)
    preprocess = functools.partial(preprocessing.rewrite_preprocessing, tables=frozen.tables)
    if rewrite(model, _spell_out, _read_spectrum, preprocess):
        common.RemoveUnusedNodesPass()(model)
    for value in [each for each in model.graph.inputs if each.name in frozen.tables]:
        model.graph.inputs.remove(value)
    preprocessing.import_opsets(model, is_fixed)
    _check_operators(model, version)
    return model


def _with_shapes_of_lookups(definition: Any) -> Any:
    """A frozen table no longer tells that it has one value for a key, and tf2onnx takes an unknown rank for 1."""
    with tf.Graph().as_default() as graph:
        tf.import_graph_def(definition, name="")
    for operation in graph.get_operations():
        if operation.type == "LookupTableFindV2":
            operation.outputs[0].set_shape(operation.inputs[1].shape)
    return graph.as_graph_def(add_shapes=True)


def _spell_out(node: ir.Node) -> ir.Value | None:
    """Operators that tf2onnx lacks. Keras's GELU is x * erfc(-x / √2) / 2, which comes out as runtimes know it."""
    if not is_op(node, "Erfc", "Expm1"):
        return None
    write = Writer(node)
    one = write.constant(np.float32(1))
    if opset(node) >= 15:
        one = write("CastLike", one, node.inputs[0])
    if node.op_type == "Expm1":
        return write("Sub", write("Exp", node.inputs[0]), one)
    scaled = producer(node.inputs[0], "Mul", "Div")
    if scaled and (negated := producer(scaled.inputs[0], "Neg")):
        return write("Add", write("Erf", write(scaled.op_type, negated.inputs[0], scaled.inputs[1])), one)
    return write("Sub", one, write("Erf", node.inputs[0]))


def _spectral_operators(definition: Any) -> tuple[str, ...]:
    """Those that tf2onnx should leave to `_read_spectrum`. It reads only the magnitude of a transform."""
    transforms = {node.name for node in definition.node if node.op == "RFFT"}
    readers = {node.op for node in definition.node if transforms.intersection(node.input)}
    return ("RFFT", *_PARTS) if readers & {"Real", "Imag"} else ()


def _read_spectrum(node: ir.Node) -> ir.Value | None:
    transform = producer(node.inputs[0], "RFFT") if is_op(node, *_PARTS) and opset(node) >= 17 else None
    if transform is None:
        return None
    write = Writer(node)
    length = write("Cast", write.along("Squeeze", operand(transform, 1), [0]), to=int(ir.DataType.INT64))
    spectrum = write("DFT", write.along("Unsqueeze", operand(transform, 0), [-1]), length, axis=-2, onesided=1)
    if node.op_type == "ComplexAbs":
        return write.along("ReduceL2", spectrum, [-1], keepdims=0)
    return write("Gather", spectrum, np.int64(_PARTS.index(node.op_type)), axis=-1)


def _check_operators(model: ir.Model, version: int) -> None:
    """tf2onnx leaves an operator that it does not know under its TensorFlow name."""
    unknown = sorted({node.op_type for node in model.graph.all_nodes() if not defs.has(node.op_type, node.domain)})
    if unknown:
        raise StepError(
            f"ONNX opset {version} has no form of TensorFlow's {', '.join(unknown[:5])}\n"
            "  Rewrite that part of the model, or use --to tf-savedmodel."
        )


def _name_inputs(model: ir.Model, frozen: Frozen, job: Job) -> None:
    """The weights that were kept apart become initializers, and the inputs take the signature's names."""
    graph, names = model.graph, dict(zip(frozen.inputs, job.signature.input_names, strict=True))
    for value in list(graph.inputs):
        if value.name in frozen.weights:
            graph.inputs.remove(value)
            value.const_value = ir.tensor(frozen.weights.pop(value.name), name=value.name)
            graph.register_initializer(value)
        else:
            value.name = names[str(value.name)]
    declare_inputs(model, job.signature)
    common.NameFixPass()(model)
