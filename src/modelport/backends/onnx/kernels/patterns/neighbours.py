"""Fuse into each layer what comes before and after it."""

import dataclasses
import itertools
from collections.abc import Callable, Sequence

import numpy as np
import onnx_ir as ir

from modelport.backends.onnx.graph.nodes import (
    Writer,
    dims,
    discard,
    only_consumer,
    operand,
    optional,
    producer,
    rank,
    replace,
    split_constant,
    with_dims,
)
from modelport.backends.onnx.kernels.fused import RESIDUAL, SOURCE, FusedLayer, layer_of, pending_layers, write_pending
from modelport.backends.onnx.kernels.operators import Activation
from modelport.backends.onnx.kernels.patterns.activations import find_activation
from modelport.backends.onnx.kernels.patterns.norms import find_norm


def fuse_neighbours(graph: ir.Graph) -> None:
    """Fuse in the order in which a kernel applies them, but for the norm, which merged layers then share."""
    fusions = (_restore_axes, _fold_constant, _fuse_activation, _fuse_gate, _fuse_residual, _fuse_activation)
    fusion: Callable[[ir.Node, FusedLayer], ir.Node | None]
    for fusion in (*fusions, _merge_siblings, _fuse_norm):
        for start, own in pending_layers(graph):
            node: ir.Node | None = None if own.recurrence else start
            while node is not None and node.graph is not None and (layer := layer_of(node)):
                node = fusion(node, layer)
    graph.sort()


def _take_over(end: ir.Value, layer: FusedLayer, source: ir.Value, residual: ir.Value | None = None) -> ir.Node | None:
    """A new node makes `end`, and those that made it go."""
    last = end.producer()
    assert last is not None
    result = write_pending(Writer(last), layer, source, residual)
    replace(end, result)
    discard(last)
    return result.producer()


def _restore_axes(node: ir.Node, layer: FusedLayer) -> ir.Node | None:
    """Gemm takes only matrices, so exporters flatten the leading axes around it."""
    flatten, restore = producer(node.inputs[SOURCE], "Reshape"), only_consumer(node.outputs[0], "Reshape")
    if layer.window or flatten is None or restore is None:
        return None
    before, after = dims(flatten.inputs[0]), dims(restore.outputs[0])
    if not before or before[-1] != layer.inputs or after != [*before[:-1], layer.columns]:
        return None
    return _take_over(restore.outputs[0], layer, operand(flatten, 0))


def _fold_constant(node: ir.Node, layer: FusedLayer) -> ir.Node | None:
    """Fold in a bias or a scale, for all columns or for each."""
    follower = only_consumer(node.outputs[0], "Add", "Mul")
    if follower is None or (split := split_constant(follower)) is None:
        return None
    term = split[1]
    is_by_column = term.size == 1 or term.size == term.shape[-1] == layer.columns
    if not is_by_column or term.ndim > (rank(node.outputs[0]) or 1) or not np.isfinite(term).all():
        return None
    term = term.ravel()
    if follower.op_type == "Add":
        layer = dataclasses.replace(layer, bias=layer.bias + term)
    else:
        layer = dataclasses.replace(layer, scale=layer.scale * term, bias=layer.bias * term)
    return _take_over(follower.outputs[0], layer, operand(node, SOURCE))


def _fuse_activation(node: ir.Node, layer: FusedLayer) -> ir.Node | None:
    if layer.epilogue.clips or (found := find_activation(node.outputs[0])) is None:
        return None
    end, epilogue = found
    if epilogue.activation is Activation.NONE:
        epilogue = dataclasses.replace(layer.epilogue, low=epilogue.low, high=epilogue.high)
    elif not layer.is_linear or optional(node, RESIDUAL) is not None:
        return None
    fused = dataclasses.replace(layer, epilogue=epilogue)
    return _take_over(end, fused, operand(node, SOURCE), optional(node, RESIDUAL))


def _other_operand(node: ir.Node, own: ir.Value) -> ir.Value:
    return operand(node, 1 if node.inputs[0] is own else 0)


def _fuse_gate(node: ir.Node, layer: FusedLayer) -> ir.Node | None:
    """Fuse a gated linear unit, as in SwiGLU: activation(x · A) times x · B."""
    times = only_consumer(node.outputs[0], "Mul")
    if times is None or layer.window or layer.is_gated or layer.epilogue.clips:
        return None
    other = _other_operand(times, node.outputs[0])
    twin = other.producer()
    second = layer_of(twin) if twin is not node and only_consumer(other, "Mul") else None
    if (
        twin is None
        or second is None
        or second.window
        or second.recurrence
        or not second.is_linear
        or second.columns != layer.columns
    ):
        return None
    if twin.inputs[SOURCE] is not node.inputs[SOURCE]:
        return None
    gated = dataclasses.replace(_side_by_side([layer, second]), is_gated=True)
    return _take_over(times.outputs[0], gated, operand(node, SOURCE))


def _fuse_residual(node: ir.Node, layer: FusedLayer) -> ir.Node | None:
    add = only_consumer(node.outputs[0], "Add")
    if add is None or layer.is_depthwise or layer.epilogue.clips or optional(node, RESIDUAL) is not None:
        return None
    residual = _other_operand(add, node.outputs[0])
    own, added = dims(node.outputs[0]), dims(residual)
    if residual is node.outputs[0] or not own or not added or len(added) > len(own):
        return None
    trailing = list(itertools.dropwhile(lambda size: size == 1, added[:-1])) + added[-1:]
    if trailing != own[-len(trailing) :]:
        return None
    return _take_over(add.outputs[0], layer, operand(node, SOURCE), residual)


def _side_by_side(layers: Sequence[FusedLayer]) -> FusedLayer:
    pieces = tuple(piece for layer in layers for piece in layer.pieces)
    scale, bias = np.concatenate([each.scale for each in layers]), np.concatenate([each.bias for each in layers])
    return dataclasses.replace(layers[0], pieces=pieces, scale=scale, bias=bias)


def _merge_siblings(node: ir.Node, layer: FusedLayer) -> None:
    """Plain products of one input, such as queries, keys and values, share its rounding."""
    source, siblings = operand(node, SOURCE), {}
    for reader in source.consumers():
        found = layer_of(reader) if reader.graph is node.graph and reader.inputs[SOURCE] is source else None
        if found and found.is_linear and not (found.window or found.recurrence) and optional(reader, RESIDUAL) is None:
            siblings[reader] = found
    if node not in siblings or len(siblings) < 2:
        return
    write, merged, start = Writer(node), _side_by_side(list(siblings.values())), 0
    wide = write_pending(write, merged, source)
    if leading := dims(source):
        with_dims(wide, [*leading[:-1], merged.columns])
    parts = [write("Slice", wide, [start], [start := start + each.columns], [-1]) for each in siblings.values()]
    for sibling, part in zip(siblings, parts, strict=True):
        replace(sibling.outputs[0], part)
        discard(sibling)


def _fuse_norm(node: ir.Node, layer: FusedLayer) -> None:
    """Its other readers get it from the layer. So a residual, which might be one of them, rules it out."""
    normed = operand(node, SOURCE)
    if layer.window or optional(node, RESIDUAL) is not None or normed.graph is not node.graph:
        return
    if (found := find_norm(normed, layer.inputs)) is None:
        return
    last = normed.producer()
    assert last is not None
    fused = _take_over(node.outputs[0], dataclasses.replace(layer, norm=found[1]), found[0])
    assert fused is not None
    if last.graph is not None:
        replace(normed, fused.outputs[1])
        discard(last)
