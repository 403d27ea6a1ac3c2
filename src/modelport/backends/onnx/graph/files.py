"""Read and write ONNX files without holding their weights twice."""

from __future__ import annotations

from pathlib import Path

import onnx_ir as ir

# Protobuf copies what it parses, while a side file is mapped. It also cannot pass 2 GB.
SINGLE_FILE_BYTES = 32 << 20
# Shapes and axes have to stay in the graph, where shape inference can read them.
_INLINE_BYTES = 4096


def load_model(path: Path) -> ir.Model:
    """Weights in a side file are mapped when first read, not loaded."""
    return ir.load(path, format="protobuf")


def weight_bytes(model: ir.Model) -> int:
    return sum(value.const_value.nbytes for value in _initializers(model) if value.const_value is not None)


def save_model(model: ir.Model, path: Path, is_shared: bool = False) -> None:
    """One file when the model is small. Otherwise, or for another graph to share, its weights go to `<name>.data`."""
    if is_shared or weight_bytes(model) > SINGLE_FILE_BYTES:
        ir.save(model, path, "protobuf", f"{path.name}.data", _INLINE_BYTES, alignment=4096, convert_attributes=True)
        return
    for value in _initializers(model):
        # The library's own conversion closes the mapping, which fails while a pass still has a view of it.
        if isinstance(tensor := value.const_value, ir.ExternalTensor):
            value.const_value = ir.Tensor(tensor.numpy().copy(), tensor.dtype, name=tensor.name)
    ir.save(model, path, "protobuf")


def save_beside(model: ir.Model, path: Path) -> None:
    """A model that was loaded from this folder, with its weights left where they are."""
    ir.save(model, path, "protobuf")


def _initializers(model: ir.Model) -> list[ir.Value]:
    return [value for graph in model.graphs() for value in graph.initializers.values()]
