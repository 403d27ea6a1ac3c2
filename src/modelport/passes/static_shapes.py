"""Fix dynamic axes at given sizes, and fold the shape arithmetic that follows from them."""

from __future__ import annotations

import onnx_ir as ir

from modelport.core.job import Built, Job
from modelport.passes.onnx_file import load_model, save_model
from modelport.passes.tidy import tidy


def run(job: Job) -> Built:
    """`options["sizes"]` maps the signature's axis names to sizes."""
    assert job.parent is not None
    sizes: dict[str, int] = job.options.get("sizes", {})
    model, fixed = load_model(job.parent), {}
    specs = {spec.name: spec.shape for spec in job.signature.inputs}
    for value in model.graph.inputs:
        if value.shape is None:
            continue
        shape = list(value.shape)
        # An exporter may have named the axes its own way.
        for index, axis in enumerate(specs.get(str(value.name)) or map(str, value.shape)):
            if isinstance(axis, str) and axis in sizes and not isinstance(shape[index], int):
                shape[index] = fixed[axis] = int(sizes[axis])
        value.shape = ir.Shape(shape)
    if not fixed:
        return Built(declined="no dynamic axis was given a size")
    tidy(model)
    save_model(model, job.target)
    return Built(note=", ".join(f"{axis} = {size}" for axis, size in fixed.items()))
