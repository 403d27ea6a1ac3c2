"""Read and write ONNX files without holding their weights twice."""

from __future__ import annotations

import contextlib
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path

import onnx
import onnx_ir as ir

from modelport.runtime.core.draws import SEED, seeded

# Protobuf copies what it parses, while a side file is mapped. It also cannot pass 2 GB.
SINGLE_FILE_BYTES = 32 << 20
# Shapes and axes have to stay in the graph, where shape inference can read them.
_INLINE_BYTES = 4096


def load_model(path: Path) -> ir.Model:
    """Weights in a side file are mapped when first read, not loaded."""
    return as_model(onnx.load(path, "protobuf", load_external_data=False), path.parent)


def as_model(proto: onnx.ModelProto, folder: Path) -> ir.Model:
    """`folder` has its side files."""
    model = ir.serde.deserialize_model(proto)
    ir.external_data.set_base_dir(model.graph, folder)
    if (seed := model.graph.initializers.pop(SEED, None)) is not None:
        seed.const_value = None
    return model


@contextlib.contextmanager
def _drawing_by_default(model: ir.Model) -> Iterator[None]:
    """In a file the seed has a default, so that any runtime can call the graph with the source's inputs alone."""
    seeds = [value for value in model.graph.inputs if value.name == SEED]
    for seed in seeds:
        seed.const_value = ir.tensor(seeded(0)[SEED], name=SEED)
        model.graph.register_initializer(seed)
    try:
        yield
    finally:
        for _ in seeds:
            model.graph.initializers.pop(SEED).const_value = None


def without_seed_default(path: Path) -> bytes:
    """The graph for a reader that takes an input with a default for a constant. Its side files stay where they are."""
    proto = onnx.load(path, "protobuf", load_external_data=False)
    for seed in [each for each in proto.graph.initializer if each.name == SEED]:
        proto.graph.initializer.remove(seed)
    return bytes(proto.SerializeToString())


def weight_bytes(model: ir.Model) -> int:
    return sum(value.const_value.nbytes for value in _initializers(model) if value.const_value is not None)


def save_model(model: ir.Model, path: Path, is_shared: bool = False) -> None:
    """One file when the model is small. Otherwise, or for another graph to share, its weights go to `<name>.data`."""
    with _drawing_by_default(model):
        _save(model, path, is_shared)


def _save(model: ir.Model, path: Path, is_shared: bool) -> None:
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
    with _drawing_by_default(model):
        ir.save(model, path, "protobuf")


def save_sharing(models: Mapping[Path, ir.Model]) -> None:
    """Models that were loaded from one folder into another, with a copy of the side files that they share."""
    folder = next(iter(models)).parent
    tensors = (value.const_value for model in models.values() for value in _initializers(model))
    for file in {Path(tensor.path) for tensor in tensors if isinstance(tensor, ir.ExternalTensor)}:
        shutil.copyfile(file, folder / file.name)
    for path, model in models.items():
        save_beside(model, path)


def _initializers(model: ir.Model) -> list[ir.Value]:
    return [value for graph in model.graphs() for value in graph.initializers.values()]
