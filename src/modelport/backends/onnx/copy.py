"""An ONNX source as an ONNX artifact, with its weights beside it."""

from pathlib import Path

import onnx_ir as ir

from modelport.backends.onnx.finish import declare_inputs, finish
from modelport.backends.onnx.graph.files import save_model
from modelport.backends.onnx.source import OnnxEntry
from modelport.build.core.job import Built, Job
from modelport.runtime.engines.onnx.locations import side_files


def run(job: Job, entry: OnnxEntry) -> Built:
    model = entry.graph()
    is_plain = all(isinstance(value.type, ir.TensorType) for value in (*model.graph.inputs, *model.graph.outputs))
    if job.options.get("untouched"):
        _forget_axis_names(model)
        if is_plain:
            declare_inputs(model, job.signature)
        save_model(model, job.target)
        return Built("the source graph", kept_branches=("*",))
    if not is_plain:
        return Built(declined="it takes or gives more than tensors")
    return Built("the source graph, tidied", kept_branches=("*",), warnings=finish(model, job))


def _forget_axis_names(model: ir.Model) -> None:
    """ONNX Runtime shares memory between values whose axes have the same names, which a file may use for any axis."""
    for value in (each for node in model.graph.all_nodes() for each in node.outputs if each.shape is not None):
        value.shape = ir.Shape([size if isinstance(size, int) else None for size in value.shape or ()])


def with_weights(path: Path) -> list[Path]:
    try:
        names = side_files(path)
    except ValueError:  # Whoever opens the file says what is wrong with it.
        names = []
    return [path, *(path.parent / name for name in names if ".." not in Path(name).parts)]
