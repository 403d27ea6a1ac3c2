"""ONNX to OpenVINO IR."""

from __future__ import annotations

import re

import openvino

from modelport.core.errors import StepError, first_line
from modelport.core.job import Built, Job


def run(job: Job) -> Built:
    try:
        model = openvino.convert_model(job.parent)
    except Exception as error:
        if match := re.search(r"No conversion rule found for operations: (.*)", str(error)):
            raise StepError(f"OpenVINO has no operator {match[1]}\n  Use --to onnx.") from error
        raise StepError(f"OpenVINO cannot convert the graph: {first_line(error, 200)}\n  Use --to onnx.") from error
    half = job.options.get("precision") == "fp16"
    openvino.save_model(model, job.target, compress_to_fp16=half)
    return Built("OpenVINO, fp16 weights" if half else "OpenVINO")
