"""An ONNX artifact as one file, which a browser can open by its address alone."""

from pathlib import Path

import onnx_ir as ir

from modelport.backends.onnx.graph.files import load_model, weight_bytes
from modelport.runtime.core.errors import StepError

_MOST_BYTES = 2_000_000_000  # Protobuf's limit is a little more, and the browser holds the weights twice in its 4 GB.


def write_one_file(source: Path, target: Path) -> None:
    """A seed loses its default, since onnxruntime-web takes no input that has one."""
    model = load_model(source)
    if (size := weight_bytes(model)) > _MOST_BYTES:
        raise StepError(f"its weights take {size / 1e9:.1f} GB, and a browser opens {_MOST_BYTES / 1e9:g} GB at most")
    ir.save(ir.external_data.load_to_model(model), target, "protobuf")
