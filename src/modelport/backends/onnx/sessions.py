"""Open a graph in ONNX Runtime, for a pass that wants to try it."""

import tempfile
from pathlib import Path
from typing import Any

import onnx_ir as ir

from modelport.backends.onnx.graph.files import save_model
from modelport.build.quantize.cases import Call
from modelport.runtime.engines.onnx.kernels import DOMAIN
from modelport.runtime.engines.onnx.runner import open_session
from modelport.runtime.engines.runner import KERNELS, Settings


def open_call(path: Path, threads: int, kernels: bool = False, **more: Any) -> Call:
    # Threads that spin on after a call would slow whatever is timed or computed next.
    session = open_session(
        path, Settings(threads, options={KERNELS: kernels}), {"session.force_spinning_stop": "1"}, **more
    )
    names = {value.name for value in (*session.get_inputs(), *session.get_overridable_initializers())}
    return lambda inputs: session.run(None, {name: array for name, array in inputs.items() if name in names})


def open_model(model: ir.Model, folder: Path, threads: int, kernels: bool = True, **more: Any) -> Call:
    path = Path(tempfile.mkdtemp(dir=folder)) / "model.onnx"
    save_model(model, path)
    return open_call(path, threads, kernels and DOMAIN in model.opset_imports, **more)
