"""ONNX to OpenVINO IR."""

import re
from pathlib import Path

import onnx_ir as ir
import openvino

from modelport.backends.onnx.graph.files import load_model
from modelport.backends.openvino.workarounds import work_around_faults
from modelport.build.core.job import Built, Job
from modelport.build.quantize.cases import scratch
from modelport.runtime.core.draws import SEED
from modelport.runtime.core.errors import StepError, first_line


def run(job: Job) -> Built:
    with scratch(job) as folder:
        return _convert(_prepared(job, folder), job)


def _prepared(job: Job, folder: Path) -> Path:
    """OpenVINO takes an input that has a default for a constant, so the seed loses its own."""
    assert job.parent is not None
    model = load_model(job.parent)
    if not work_around_faults(model) and SEED not in job.signature.input_names:
        return job.parent
    ir.save(model, folder / "prepared.onnx", "protobuf", "prepared.onnx.data")
    return folder / "prepared.onnx"


def _convert(path: Path, job: Job) -> Built:
    try:
        model = openvino.convert_model(path)
    except Exception as error:
        if match := re.search(r"No conversion rule found for operations: (.*)", str(error)):
            raise StepError(f"OpenVINO has no operator {match[1]}\n  Use --to onnx.") from error
        raise StepError(f"OpenVINO cannot convert the graph: {first_line(error, 200)}\n  Use --to onnx.") from error
    half = job.options.get("precision") == "fp16"
    openvino.save_model(model, job.target, compress_to_fp16=half)
    return Built("OpenVINO, fp16 weights" if half else "OpenVINO")
