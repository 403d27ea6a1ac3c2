"""The kernels with every layer in fp32, or with the option `precision` in bf16."""

from modelport.backends.onnx.kernels.lookup import install_with_lookups
from modelport.backends.onnx.kernels.lower import NOTHING_TO_DO, describe_fusions, lower, save_lowered
from modelport.backends.onnx.kernels.operators import Arithmetic
from modelport.backends.onnx.kernels.packing import pack
from modelport.build.core.job import Built, Job


def run(job: Job) -> Built:
    assert job.parent is not None
    if (model := lower(job.parent)) is None:
        return Built(declined=NOTHING_TO_DO)
    note, arithmetic = describe_fusions(model), Arithmetic[job.options.get("precision", "fp32").upper()]
    install_with_lookups(model.graph, lambda layer: pack(layer, arithmetic))
    save_lowered(model, job.target, job.signature)
    return Built(note)
