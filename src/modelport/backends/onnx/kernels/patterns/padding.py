"""Let the layers and the attention skip the padding on the right of each sequence."""

import numpy as np
import onnx_ir as ir

from modelport.backends.onnx.graph.nodes import FLOAT, Writer, dims
from modelport.backends.onnx.kernels.fused import MASK, pending_layers
from modelport.backends.onnx.kernels.patterns.attention import ATTENTION_MASK, is_attention
from modelport.runtime.core.rows import SKIP_PADDING
from modelport.runtime.core.signature import Signature
from modelport.runtime.engines.onnx.kernels import DOMAIN


def skip_padding(graph: ir.Graph, name: str, signature: Signature) -> bool:
    """The source has to answer the same with and without what the mask `name` hides. False if it is no use.

    Where the outputs have values at the padding, some callers read them. There it is skipped only on request.
    """
    mask = next(value for value in graph.inputs if value.name == name)
    sizes = dims(mask) or []
    outputs = {index: spec for index, spec in enumerate(signature.outputs) if sizes[1] in spec.shape}
    if any(spec.dtype != "float32" or list(spec.shape[:2]) != sizes for spec in outputs.values()):
        return False
    places = {
        node: MASK for node, layer in pending_layers(graph) if not (layer.window or layer.chains or layer.recurrence)
    }
    places |= {node: ATTENTION_MASK for node in graph if is_attention(node)}
    places = {node: index for node, index in places.items() if (dims(node.inputs[0]) or [])[:-1] == sizes}
    if not places:
        return False
    write = Writer(graph[0])
    if mask.dtype != ir.DataType.INT64:
        mask = write("Cast", write("Cast", mask, to=int(ir.DataType.BOOL)), to=int(ir.DataType.INT64))
    if outputs:
        switch = ir.val(SKIP_PADDING, ir.DataType.BOOL, [], const_value=ir.tensor(np.array(False), name=SKIP_PADDING))
        graph.inputs.append(switch)
        graph.register_initializer(switch)
        mask = write("Where", switch, mask, np.int64(1))
    for node, index in places.items():
        node.resize_inputs(index + 1)
        node.replace_input_with(index, mask)
    graph.append(end := ir.node("Identity", [mask]))
    for index in outputs:
        computed = graph.outputs[index]
        cleared = Writer(end)(f"{DOMAIN}.ClearPadding", computed, mask)
        cleared.dtype, cleared.shape = FLOAT, computed.shape
        cleared.name, computed.name = computed.name, cleared.name
        graph.outputs[index] = cleared
    graph.remove(end, safe=True)
    return True
