"""An ONNX source as an ONNX artifact, with its weights beside it."""

from __future__ import annotations

from modelport.backends.onnx.finish import declare_inputs, finish
from modelport.backends.onnx.graph.files import load_model, save_model
from modelport.backends.onnx.source import OnnxEntry
from modelport.core.job import Built, Job


def run(job: Job, entry: OnnxEntry) -> Built:
    model = load_model(entry.path)
    if job.options.get("untouched"):
        declare_inputs(model, job.signature)
        save_model(model, job.target)
        return Built("the source graph", kept_branches=("*",))
    finish(model, job)
    return Built("the source graph, tidied", kept_branches=("*",))
