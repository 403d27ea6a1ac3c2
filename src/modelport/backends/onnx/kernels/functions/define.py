"""Give a model a function for each of our operators that it uses."""

import functools
from collections.abc import Callable

import onnx_ir as ir

from modelport.backends.onnx.kernels.functions import attention, cache, layers, padding, spectrum, windows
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
}


def define_functions(model: ir.Model) -> None:
    model.opset_imports[DOMAIN] = VERSION
    model.ir_version = max(model.ir_version, 8)
    for known in [name for name in model.functions if name[0] == DOMAIN]:
        del model.functions[known]
    for name in sorted({node.op_type for node in model.graph.all_nodes() if node.domain == DOMAIN}):
        body = FunctionBody(model.opset_imports[""])
        graph = body.close(*BODIES[name](body))
        for number, node in enumerate(graph.all_nodes()):
            node.name = f"{node.op_type}_{number}"
            node.outputs[0].name = f"v{number}"
        function = ir.Function(DOMAIN, name, graph=graph, attributes=list(body.attributes.values()))
        model.functions[function.identifier()] = function
