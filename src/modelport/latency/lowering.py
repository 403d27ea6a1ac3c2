"""A graph with modelport's kernels, as a search would leave it. It needs no samples, and its answers mean nothing."""

import random
from collections.abc import Callable, Iterator
from pathlib import Path

import onnx
import onnx_ir as ir

from modelport.backends.onnx.graph.files import save_model
from modelport.backends.onnx.graph.nodes import clean
from modelport.backends.onnx.kernels.choices import Way, fastest_way
from modelport.backends.onnx.kernels.fused import FusedLayer, pending_layers
from modelport.backends.onnx.kernels.lower import lower
from modelport.backends.onnx.kernels.uncalibrated import install_by_rule, settle_the_rest

# In a network of convolutions, the gate usually leaves int8 to the layers that sum up at least so many products.
_DEEP_LAYER = 512
_FP32_SHARE = 0.3


def as_expected(source: Path, folder: Path, path: str, all_int8: bool) -> onnx.ModelProto | None:
    """With the mix that the gate usually allows. Its weights go to `folder`. None if the kernels have nothing to do."""
    if (model := lower(source)) is None:
        return None
    has_convolutions = any(layer.window for _, layer in pending_layers(model.graph))
    has_attention = any(node.op_type.startswith("Attention") for node in model.graph.all_nodes())
    is_robust = all_int8 or has_attention or not has_convolutions
    settle_the_rest(model, path)
    return _mixed(model, lambda layer: fastest_way(layer, path, is_robust or layer.inputs >= _DEEP_LAYER).how, folder)


def in_every_precision(network: onnx.ModelProto, folder: Path, path: str, seed: int) -> Iterator[onnx.ModelProto]:
    """For calibration. The network's weights are in `folder`, and so are each result's, until the next is made."""
    (source := folder / "network.onnx").write_bytes(network.SerializeToString())
    if (model := lower(source)) is None:
        return
    settle_the_rest(model, path)
    draw = random.Random(seed)
    yield _mixed(model.clone(), lambda layer: fastest_way(layer, path).how, folder)
    yield _mixed(model.clone(), lambda layer: fastest_way(layer, path, with_int8=False).how, folder)
    if draw.random() < _FP32_SHARE:
        yield _mixed(model, lambda layer: None, folder)


def _mixed(model: ir.Model, way_of: Callable[[FusedLayer], Way | None], folder: Path) -> onnx.ModelProto:
    install_by_rule(model, way_of)
    clean(model)
    for file in folder.glob("lowered.onnx*"):
        file.unlink()  # A session may still have it mapped.
    save_model(model, folder / "lowered.onnx")
    return onnx.load(folder / "lowered.onnx", load_external_data=False)
