"""Open a graph in ONNX Runtime, for a pass that wants to try it."""

from __future__ import annotations

import tempfile
from pathlib import Path
from typing import Any

import onnx_ir as ir
import onnxruntime as ort

from modelport.backends.onnx.graph.files import save_model
from modelport.quantise.cases import Call


def open_session(path: Path, threads: int, **settings: Any) -> Call:
    options = ort.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    # Threads that spin on after a call would slow whatever is timed or computed next.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    for name, value in settings.items():
        setattr(options, name, value)
    session = ort.InferenceSession(str(path), options, ["CPUExecutionProvider"])
    names = {value.name for value in session.get_inputs()}
    return lambda inputs: session.run(None, {name: array for name, array in inputs.items() if name in names})


def open_model(model: ir.Model, folder: Path, threads: int, **settings: Any) -> Call:
    path = Path(tempfile.mkdtemp(dir=folder)) / "model.onnx"
    save_model(model, path)
    return open_session(path, threads, **settings)
