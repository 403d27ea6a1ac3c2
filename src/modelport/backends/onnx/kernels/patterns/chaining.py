"""Give each chain of elementwise operators to the layer before it, or else to the one after it, or to an operator."""

import contextlib
import dataclasses
import math

import onnx_ir as ir

from modelport.backends.onnx.graph.nodes import (
    Writer,
    attribute,
    dims,
    discard,
    is_op,
    operand,
    optional,
    producer,
    rank,
    replace,
)
from modelport.backends.onnx.kernels.chains import (
    MOST_AXES,
    UNCHANGED,
    Apply,
    ChainTooLongError,
    Leaf,
    Operation,
    Term,
    chain_attributes,
    compile_chain,
    leaves,
    walk,
)
from modelport.backends.onnx.kernels.fused import (
    MORE,
    RESIDUAL,
    SOURCE,
    Chains,
    FusedLayer,
    layer_of,
    pending_layers,
    write_pending,
)
from modelport.backends.onnx.kernels.operators import Epilogue
from modelport.backends.onnx.kernels.patterns.attention import is_attention
from modelport.backends.onnx.kernels.patterns.elementwise import activated, clip, leaf_of
from modelport.backends.onnx.kernels.patterns.regions import Region, find_regions, is_stretched, region_ending_at
from modelport.runtime.engines.onnx.kernels import DOMAIN

_FEW_NUMBERS = 16  # Arithmetic on sizes has no more. The runtime may yet fold it, which a chain would prevent.


def fuse_chains(graph: ir.Graph) -> None:
    """Between attentions, matrix products stay as they are, since only so can they skip padding."""
    has_attention = any(map(is_attention, graph.all_nodes()))

    def can_chain(layer: FusedLayer | None) -> bool:
        return layer is not None and layer.can_chain and (layer.is_convolution or not has_attention)

    for region in find_regions(graph):
        _join_layer_before(region, [node for node in _layers_read(region) if can_chain(layer_of(node))])
    for node, layer in pending_layers(graph):
        if can_chain(layer) and layer.is_convolution and not layer.chains:
            _rewrite(node, layer, node.outputs[0], _epilogue_of(node, layer))
    for node, layer in pending_layers(graph):
        if layer.chains and not layer.is_depthwise:
            _take_in_source(node, layer, layer.chains)
    for region in find_regions(graph):
        if _gains_alone(region):
            tensors: list[ir.Value] = []
            attributes = chain_attributes("chain", compile_chain([region.term()], tensors))
            replace(region.result, Writer(region.nodes[0])(f"{DOMAIN}.Chain", *tensors, **attributes))
            discard(region.nodes[0])


def _layers_read(region: Region) -> list[ir.Node]:
    """Those whose result the region alone reads, and does not repeat."""
    values = dict.fromkeys(value for node in region.nodes for value in node.inputs if value is not None)
    own = [value for value in values if region.holds_all_readers(value) and not is_stretched(value, region.result)]
    return [node for value in own if (node := value.producer()) and node.graph is region.nodes[0].graph]


def _join_layer_before(region: Region, candidates: list[ir.Node]) -> None:
    for node in candidates:
        if (layer := layer_of(node)) and not layer.chains:
            with contextlib.suppress(ChainTooLongError):
                return _rewrite(node, layer, region.result, region.term({node.outputs[0]: _epilogue_of(node, layer)}))
    return None


def _epilogue_of(node: ir.Node, layer: FusedLayer) -> Term:
    """What is fused already, with the node's output standing for its sums."""
    term = activated(Leaf(node.outputs[0]), layer.epilogue)
    if (residual := optional(node, RESIDUAL)) is not None:
        term = Apply(Operation.ADD, (term, leaf_of(residual)))
    return clip(term, layer.epilogue.low, layer.epilogue.high)


def _rewrite(node: ir.Node, layer: FusedLayer, end: ir.Value, after: Term) -> None:
    tensors = [node.outputs[0]]
    chained = dataclasses.replace(layer, epilogue=Epilogue(), chains=Chains(UNCHANGED, compile_chain([after], tensors)))
    last = end.producer()
    assert last is not None
    replace(end, write_pending(Writer(last), chained, operand(node, SOURCE), more=tensors[1:]))
    discard(last)


def _take_in_source(node: ir.Node, layer: FusedLayer, chains: Chains) -> None:
    """The layer computes its own input, or reads it from its parts, while it copies and rounds it."""
    source, more = operand(node, SOURCE), [operand(node, at) for at in range(MORE, len(node.inputs))]
    parts = _parts_of(source, node)
    first = leaves(parts[0])[0].value
    tensors = [first, *more]
    with contextlib.suppress(ChainTooLongError):
        if (before := compile_chain(parts, tensors)) != UNCHANGED:
            chained = dataclasses.replace(layer, chains=Chains(before, chains.after))
            replace(node.outputs[0], write_pending(Writer(node), chained, first, more=tensors[1:]))
            discard(node)


def _parts_of(value: ir.Value, reader: ir.Node) -> list[Term]:
    """Channels side by side. They can be gathered for any number of readers, but are computed only for a lone one."""
    concat, axes = producer(value, "Concat"), rank(value) or 0
    if concat and 0 < axes <= MOST_AXES and attribute(concat, "axis") in (-1, axes - 1):
        is_lone = _is_read_once(value, reader)
        inner = [operand(concat, at) for at in range(len(concat.inputs))]
        return [part for each in inner for part in (_parts_of(each, concat) if is_lone else [leaf_of(each)])]
    maker = value.producer()
    region = region_ending_at(maker) if maker and _is_read_once(value, reader) else None
    return [region.term() if region else leaf_of(value)]


def _is_read_once(value: ir.Value, reader: ir.Node) -> bool:
    return len(value.uses()) == 1 and not value.is_graph_output() and value.graph is reader.graph


def _gains_alone(region: Region) -> bool:
    """The runtime is as fast at one plain operator on whole tensors, and slow where it repeats a short row."""
    sizes = dims(region.result)
    if not sizes or math.prod(size if isinstance(size, int) else _FEW_NUMBERS + 1 for size in sizes) <= _FEW_NUMBERS:
        return False
    term = region.term()
    if isinstance(term, Leaf):
        return False
    rows = [leaf for leaf in leaves(term) if (dims(leaf.value) or [1])[-1] != 1]
    is_awkward = any(leaf.count or is_stretched(leaf.value, region.result) for leaf in rows)
    is_slow = any(isinstance(each, Apply) and each.operation > Operation.TANH for each in walk(term))
    return len(region.nodes) > 1 or is_awkward or is_slow or is_op(region.nodes[0], "HardSwish", "PRelu")
