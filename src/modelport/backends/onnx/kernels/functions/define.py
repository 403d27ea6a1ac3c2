"""Give a model a function for each of our operators that it uses."""

import functools
from collections.abc import Callable

import onnx_ir as ir

from modelport.backends.onnx.graph.nodes import attribute_values
from modelport.backends.onnx.kernels.functions import (
    attention,
    cache,
    chains,
    images,
    layers,
    padding,
    recurrent,
    spectrum,
    windows,
)
from modelport.backends.onnx.kernels.functions.body import FunctionBody
from modelport.backends.onnx.kernels.operators import Arithmetic
from modelport.runtime.engines.onnx.kernels import DOMAIN, VERSION

LEAST_OPSET = 18  # The bodies are written for it, and hold for every later one.

_LAYERS: dict[str, Callable[..., list[ir.Value]]] = {
    "Product": layers.product,
    "ProductAndNorm": functools.partial(layers.product, gives_norm=True),
    "Convolution": layers.convolution,
}
BODIES: dict[str, Callable[[FunctionBody], list[ir.Value]]] = {
    **{
        kind + each.value: functools.partial(body, arithmetic=each)
        for kind, body in _LAYERS.items()
        for each in Arithmetic
        if not (each.group_bits and body is layers.convolution)
    },
    "WinogradInt16": functools.partial(layers.convolution, arithmetic=Arithmetic.INT16, is_winograd=True),
    "AttentionFp32": attention.attention,
    "AttentionInt16": attention.attention,
    "CacheWriteFp32": functools.partial(cache.cache_write, held=ir.DataType.FLOAT),
    "CacheWriteFp16": functools.partial(cache.cache_write, held=ir.DataType.FLOAT16),
    "CacheAttentionFp32": cache.cache_attention,
    "CacheAttentionFp16": cache.cache_attention,
    "Spectrum": spectrum.spectrum,
    "Pooling": windows.pooling,
    "Depthwise": windows.depthwise,
    "ClearPadding": padding.clear_padding,
    "Means": images.means,
    "Moments": images.moments,
    "Resample": images.resample,
    "Norm": layers.norm,
}
_IN_ANY_ARITHMETIC: dict[str, Callable[..., list[ir.Value]]] = {
    "Direct": chains.direct,
    "Lstm": functools.partial(recurrent.recurrent, is_lstm=True),
    "Gru": functools.partial(recurrent.recurrent, is_lstm=False),
}
# No one body could serve all the nodes of these. They are given a node's attributes, and the count of its inputs.
OVERLOADED: dict[str, Callable[..., list[ir.Value]]] = {
    **{
        kind + each.value: functools.partial(body, arithmetic=each)
        for kind, body in _IN_ANY_ARITHMETIC.items()
        for each in Arithmetic
        if not each.group_bits
    },
    "ChainedWinogradInt16": chains.winograd,
    "ChainedDepthwise": chains.depthwise,
    "Chain": chains.chain,
}


def define_functions(model: ir.Model) -> None:
    model.opset_imports[DOMAIN] = VERSION
    model.ir_version = max(model.ir_version, 8)
    for known in [name for name in model.functions if name[0] == DOMAIN]:
        del model.functions[known]
    nodes, overloads = [node for node in model.graph.all_nodes() if node.domain == DOMAIN], dict[str, str]()
    for node in sorted(nodes, key=lambda node: node.op_type):
        body, attributes = FunctionBody(model.opset_imports[""]), attribute_values(node)
        if node.op_type in OVERLOADED:
            model.ir_version = max(model.ir_version, 10)
            node.overload = overloads.setdefault(
                repr((node.op_type, attributes, len(node.inputs))), str(len(overloads))
            )
        if node.op_identifier() in model.functions:
            continue
        results = (
            OVERLOADED[node.op_type](body, attributes, len(node.inputs))
            if node.overload
            else BODIES[node.op_type](body)
        )
        graph = body.close(*results)
        _number_values(graph)
        function = ir.Function(*node.op_identifier(), graph=graph, attributes=list(body.attributes.values()))
        model.functions[function.identifier()] = function


def _number_values(graph: ir.Graph) -> None:
    for number, node in enumerate(graph.all_nodes()):
        node.name = f"{node.op_type}_{number}"
        for place, value in enumerate(node.outputs):
            value.name = f"v{number}_{place}" if place else f"v{number}"
