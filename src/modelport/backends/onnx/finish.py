"""Give a freshly exported graph the entry's signature, tidy it, and save it."""

import numpy as np
import onnx_ir as ir
from onnx_ir.passes import common

from modelport.backends.onnx.graph.files import save_model
from modelport.backends.onnx.graph.nodes import forget_inner_axes
from modelport.backends.onnx.rewrites.kernel_types import cast_for_kernels
from modelport.backends.onnx.rewrites.tidy import tidy
from modelport.build.core.job import Job
from modelport.runtime.core.errors import StepError
from modelport.runtime.core.signature import Signature, TensorSpec


def output_names(signature: Signature) -> list[str]:
    """ONNX has one namespace, so an output that is named like an input gets a suffix."""
    return [f"{name}.out" if name in signature.input_names else name for name in signature.output_names]


def finish(model: ir.Model, job: Job) -> tuple[str, ...]:
    """Gives warnings."""
    conform(model, job)
    narrowed = cast_for_kernels(model)
    save_model(model, job.target, is_shared=bool(job.kv_cache_pairs))
    if not narrowed or all(spec.dtype != "float64" for spec in (*job.signature.inputs, *job.signature.outputs)):
        return ()
    return (f"ONNX Runtime has no float64 form of {', '.join(narrowed)}, so the artifact rounds to float32 there.",)


def conform(model: ir.Model, job: Job) -> None:
    signature, graph = job.signature, model.graph
    if len(graph.outputs) != len(signature.outputs):
        raise StepError(f"the exporter gave {len(graph.outputs)} outputs; the source gives {len(signature.outputs)}")
    opset = model.opset_imports.get("")
    if job.options.get("opset", opset) != opset:  # The dynamo exporter keeps its own when it cannot convert.
        raise StepError(f"the exporter wrote opset {opset}, not {job.options['opset']}\n  Use --opset {opset}.")
    declare_inputs(model, signature)
    common.OutputFixPass()(model)
    for value in graph.outputs:
        value.shape = None
    tidy(model)
    common.OutputFixPass()(model)
    for value, name, spec in zip(graph.outputs, output_names(signature), signature.outputs, strict=True):
        value.name, value.dtype = name, value.dtype or _dtype(spec)
        if value.shape is None or len(value.shape) == len(spec.shape):
            value.shape = ir.Shape(spec.shape)
    common.NameFixPass()(model)
    forget_inner_axes(model)


def declare_inputs(model: ir.Model, signature: Signature) -> None:
    """Exporters drop the inputs that a graph does not use, and name axes as they please."""
    inputs = model.graph.inputs
    present = {value.name: value for value in inputs if not value.is_initializer()}
    values = [
        present.pop(spec.name) if spec.name in present else ir.val(spec.name, _dtype(spec)) for spec in signature.inputs
    ]
    if present:
        raise StepError(f"the exporter added inputs that the model does not have: {', '.join(map(str, present))}")
    inputs.clear()
    inputs.extend(values)
    for value, spec in zip(values, signature.inputs, strict=True):
        value.shape = ir.Shape(spec.shape)


def _dtype(spec: TensorSpec) -> ir.DataType:
    return ir.DataType.STRING if spec.dtype == "str" else ir.DataType.from_numpy(np.dtype(spec.dtype))
