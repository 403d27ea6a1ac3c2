"""ONNX files, in ONNX Runtime on the CPU."""

from __future__ import annotations

import tempfile
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime

from modelport.core.signature import Signature
from modelport.core.tensors import Array, Tensors
from modelport.runtimes.open import Runner, Settings


def open_session(path: Path, settings: Settings) -> Any:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = max(1, settings.threads // settings.streams)
    options.log_severity_level = 4  # Errors are raised as well as logged.
    for axis, size in settings.sizes.items():
        options.add_free_dimension_override_by_name(axis, size)
    return onnxruntime.InferenceSession(str(path), options, providers=["CPUExecutionProvider"])


def open_artifact(path: Path, signature: Signature, settings: Settings) -> Runner:
    session = open_session(path, settings)
    outputs = [output.name for output in session.get_outputs()]

    def run(inputs: Tensors) -> Sequence[Array]:
        results: list[Array] = session.run(outputs, inputs)
        return results

    return run


def intermediates(path: Path, signature: Signature, inputs: Tensors) -> Iterable[Array]:
    import onnx_ir as ir

    model = ir.load(path)
    known = set(model.graph.outputs)
    model.graph.outputs.extend(v for node in model.graph for v in node.outputs if v.name and v not in known)
    with tempfile.TemporaryDirectory() as folder:
        exposed = Path(folder) / "exposed.onnx"
        ir.save(model, exposed, external_data="exposed.onnx.data")
        results = open_session(exposed, Settings(threads=1)).run(None, inputs)
    return [result for result in results if isinstance(result, np.ndarray)]
