"""What an ONNX file holds."""

from collections import Counter
from pathlib import Path

from modelport.backends.onnx.copy import with_weights
from modelport.backends.onnx.source import declared_signature, read_graph
from modelport.build.core.contents import Contents


def read(path: Path) -> Contents:
    model, _ = read_graph(path)
    kind = f"ONNX, opset {model.opset_imports.get('')}"
    operators = Counter(node.op_type for node in model.graph.all_nodes())
    return Contents(kind, {"forward": declared_signature(model)}, operators, tuple(with_weights(path)))
