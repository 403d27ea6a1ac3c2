"""Give each layer of a lowered model its precision by a rule. Such a model is as fast as a real mix, but noisier."""

from collections.abc import Callable

import onnx_ir as ir

from modelport.backends.onnx.kernels.choices import Way, fastest_wide_on
from modelport.backends.onnx.kernels.fused import FusedLayer, pending_layers
from modelport.backends.onnx.kernels.operators import Arithmetic
from modelport.backends.onnx.kernels.packing import install, pack, pack_winograd
from modelport.backends.onnx.kernels.patterns.attention import is_attention
from modelport.backends.onnx.kernels.patterns.sizes import deciding_sizes
from modelport.backends.onnx.quantize.layers import MIN_WEIGHTS
from modelport.runtime.engines.onnx.kernels import DOMAIN, VERSION

_MOST_INPUTS = 1 << 16  # More could overflow a sum of 32 bits in int8.
_FEWEST_CHAINED = 128  # Weights. Such a layer rounds its input so cheaply that it can gain with few.


def settle_the_rest(model: ir.Model, path: str) -> None:
    """What no mix has a say in: attention, and the layers that are small, grouped or decide a size."""
    model.opset_imports[DOMAIN] = VERSION
    exact, wide = deciding_sizes(model.graph), fastest_wide_on(path)
    for node in filter(is_attention, model.graph.all_nodes()):
        node.op_type = f"Attention{(Arithmetic.FP32 if node in exact else wide).value}"
    for node, layer in pending_layers(model.graph):
        if node in exact or layer.inputs * layer.columns < (_FEWEST_CHAINED if layer.chains else MIN_WEIGHTS):
            install(node, layer, pack(layer, Arithmetic.FP32))
        elif (layer.groups > 1 and not layer.recurrence) or layer.inputs > _MOST_INPUTS:
            install(node, layer, pack(layer, wide))


def install_by_rule(model: ir.Model, way_of: Callable[[FusedLayer], Way | None]) -> None:
    """With no way, a layer is in fp32."""
    for node, layer in pending_layers(model.graph):
        way = way_of(layer) or Way(Arithmetic.FP32)
        install(node, layer, pack_winograd(layer) if way.is_winograd else pack(layer, way.arithmetic))
