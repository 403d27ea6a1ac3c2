"""A layer's weights in the layout that the kernels read, and the node that holds them."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from modelport.backends.onnx.graph.nodes import NodeInput, Writer, discard, replace
from modelport.backends.onnx.kernels.chains import chain_attributes
from modelport.backends.onnx.kernels.fused import MORE, FusedLayer, layer_of, new_layer, variable_operands
from modelport.backends.onnx.kernels.operators import (
    BLOCK_STEPS,
    PANEL,
    POINTWISE,
    TAPS_TO_POINTS,
    Arithmetic,
    NormKind,
)
from modelport.backends.onnx.quantize.noise import Smoothing
from modelport.backends.onnx.quantize.statistics import Activations
from modelport.build.quantize.blocks import round_in_blocks
from modelport.build.quantize.groups import round_in_groups
from modelport.build.quantize.rounding import round_weights
from modelport.runtime.core.tensors import Array
from modelport.runtime.engines.onnx.kernels import DOMAIN

INT16_LENGTH = 32000  # Rows and columns are scaled to this Euclidean length, so no sum can leave 32 bits.


@dataclass(frozen=True, eq=False)
class PackedWeights:
    """`columns` has each column's scale, the total of its integers, and its bias."""

    arithmetic: Arithmetic
    weights: Array
    columns: Array
    smoothing: Smoothing = Smoothing()  # noqa: RUF009 - it is frozen
    multipliers: Array | None = None
    is_winograd: bool = False


def pack(
    layer: FusedLayer, arithmetic: Arithmetic, smoothing: Smoothing | None = None, seen: Activations | None = None
) -> PackedWeights:
    """Pack a layer. Int8 weights get GPTQ-style rounding on what was `seen`; their bias cancels the mean error."""
    if layer.is_depthwise:
        return PackedWeights(Arithmetic.FP32, layer.weight(), layer.bias)
    if layer.chains and (layer.inputs // layer.taps) % arithmetic.run_channels:
        return _pack_padded(layer, arithmetic, smoothing or Smoothing(), seen)
    if arithmetic.group_bits:
        return _pack_groups(layer, arithmetic, arithmetic.group_bits, seen)
    if arithmetic.rounds_rows_to_bytes:
        return _pack_int8(layer, arithmetic, smoothing or Smoothing(), seen)
    weight, scales = layer.weight(), np.ones(layer.columns, np.float32)
    if arithmetic is Arithmetic.INT16:
        lengths = np.sqrt(np.einsum("ij,ij->j", weight, weight, dtype=np.float64))
        scales = np.maximum(lengths / INT16_LENGTH, 1e-30).astype(np.float32)
        weight = np.rint(weight / scales).astype(np.int16)
    elif arithmetic is Arithmetic.BF16:
        weight = weight.astype(ir.DataType.BFLOAT16.numpy())
    return PackedWeights(arithmetic, _in_panels(weight, layer.parts), _columns(layer, scales, 0 * scales, layer.bias))


def _pack_padded(
    layer: FusedLayer, arithmetic: Arithmetic, smoothing: Smoothing, seen: Activations | None
) -> PackedWeights:
    def padded(array: Array, fill: float = 0) -> Array:
        by_tap = array.reshape(*array.shape[:-1], layer.taps, -1)
        widths = [(0, 0)] * array.ndim + [(0, -by_tap.shape[-1] % arithmetic.run_channels)]
        return np.pad(by_tap, widths, constant_values=fill).reshape(*array.shape[:-1], -1)

    wider = dataclasses.replace(layer, pieces=tuple(padded(piece.T).T for piece in layer.pieces))
    gain, shift = smoothing.gain, smoothing.shift
    smoothing = Smoothing(None if gain is None else padded(gain, 1), None if shift is None else padded(shift))
    return pack(wider, arithmetic, smoothing, seen and dataclasses.replace(seen, sample=padded(seen.sample)))


def pack_winograd(layer: FusedLayer) -> PackedWeights:
    """Pack Winograd's weights in int16, with a part for each point. The first part has the bias."""
    points = np.einsum("pt,tio->ipo", TAPS_TO_POINTS, layer.weight().reshape(9, -1, layer.columns), optimize=True)
    weight = points.reshape(len(points), -1)
    parts = new_layer(weight, np.pad(layer.bias, (0, weight.shape[1] - layer.columns)), groups=len(TAPS_TO_POINTS))
    return dataclasses.replace(pack(parts, Arithmetic.INT16), is_winograd=True)


def _pack_int8(
    layer: FusedLayer, arithmetic: Arithmetic, smoothing: Smoothing, seen: Activations | None
) -> PackedWeights:
    weight = layer.weight()
    smoothed = smoothing.offset(weight)
    bias = layer.bias if smoothing.shift is None else layer.bias + smoothing.shift @ weight
    mean, centred = seen.centred(smoothing.apply) if seen else (None, None)
    if arithmetic is Arithmetic.INT8:
        values, scales = round_weights(smoothed, False, centred)
        whole, multipliers = values.astype(np.float32), None
    else:
        blocks = round_in_blocks(smoothed, centred)
        values, scales, whole = blocks.values, blocks.scales, blocks.whole()
        in_parts = _in_parts(blocks.multipliers, layer.parts)
        multipliers = np.ascontiguousarray(in_parts.transpose(2, 3, 0, 4, 1))
    if mean is not None:
        bias = bias + mean @ smoothed - (mean @ whole) * scales
    columns = _columns(layer, scales, whole.sum(0, np.float64), bias)
    return PackedWeights(arithmetic, _in_panels(values, layer.parts), columns, smoothing, multipliers)


def _pack_groups(layer: FusedLayer, arithmetic: Arithmetic, bits: int, seen: Activations | None) -> PackedWeights:
    weight, bias, count = layer.weight(), layer.bias, 16 // bits
    mean, centred = seen.centred(lambda rows: rows) if seen else (None, None)
    groups = round_in_groups(weight, bits, centred)
    if mean is not None:
        bias = bias + mean @ weight - (mean @ groups.whole()[: len(weight)]) * groups.scales
    fields = groups.values.view(np.uint8).reshape(-1, count, 2, layer.columns) & (1 << bits) - 1
    lines = sum(fields[:, number].astype(np.uint16) << bits * number for number in range(count))
    weights = _in_panels(np.reshape(lines, (-1, layer.columns)).view(np.int16), layer.parts)
    multipliers = np.ascontiguousarray(_in_parts(groups.multipliers, layer.parts).transpose(1, 2, 0, 3))
    columns = _columns(layer, groups.scales, 0 * groups.scales, bias)
    return PackedWeights(arithmetic, weights, columns, multipliers=multipliers)


def _in_parts(array: Array, parts: int) -> Array:
    """[..., columns] to [..., parts, panels, PANEL], padded with zeros."""
    split = array.reshape(*array.shape[:-1], parts, -1)
    if missing := -split.shape[-1] % PANEL:
        split = np.pad(split, [(0, 0)] * array.ndim + [(0, missing)])
    return split.reshape(*split.shape[:-1], -1, PANEL)


def _in_panels(weight: Array, parts: int) -> Array:
    """[inputs, columns] to [parts, panels, steps, PANEL, the inputs that fit in four bytes]."""
    depth = 4 // weight.itemsize
    if missing := -len(weight) % (depth * BLOCK_STEPS):
        weight = np.pad(weight, [(0, missing), (0, 0)])
    in_steps = _in_parts(weight.reshape(-1, depth, weight.shape[1]), parts)
    return np.ascontiguousarray(in_steps.transpose(2, 3, 0, 4, 1))


def _columns(layer: FusedLayer, scales: Array, totals: Array, bias: Array) -> Array:
    return _in_parts(np.stack([scales, totals, bias]).astype(np.float32), layer.parts).reshape(3, layer.parts, -1)


def constant_operands(layer: FusedLayer, packed: PackedWeights) -> list[Array]:
    """The weights, the columns, the channels and, in blocks or groups, the multipliers.

    The channels have for each input the norm's scale and shift, and then the gain and the offset that int8 applies.
    With chains, all the taps share those of the first.
    """
    if layer.is_depthwise:
        return [packed.weights, packed.columns]
    count, smoothing = (
        layer.inputs // layer.taps if layer.chains or packed.is_winograd else layer.inputs,
        packed.smoothing,
    )
    count += -count % packed.arithmetic.run_channels if layer.chains and not packed.is_winograd else 0
    channels = np.zeros((4, count), np.float32)
    channels[0], channels[1] = (layer.norm.scale, layer.norm.shift) if layer.norm else (1, 0)
    channels[2] = 1 if smoothing.gain is None else smoothing.gain[:count]
    channels[3] = 0 if smoothing.shift is None else -smoothing.shift[:count] * channels[2]
    return [packed.weights, packed.columns, channels, *([] if packed.multipliers is None else [packed.multipliers])]


def operator_of(layer: FusedLayer, packed: PackedWeights, gives_norm: bool) -> tuple[str, dict[str, Any]]:
    """The operator's name and its attributes."""
    arithmetic = packed.arithmetic
    attributes: dict[str, Any] = {"outputs": layer.columns // layer.parts}
    if cell := layer.recurrence:
        attributes |= {"direction": int(cell.direction)}
        attributes |= {} if cell.is_lstm else {"linear_before_reset": int(cell.linear_before_reset)}
        return ("Lstm" if cell.is_lstm else "Gru") + arithmetic.value, attributes
    if layer.chains:
        attributes |= vars(layer.window or POINTWISE) | chain_attributes("after", layer.chains.after)
        if layer.is_depthwise:
            return "ChainedDepthwise", attributes
        attributes |= chain_attributes("before", layer.chains.before)
        if packed.is_winograd:
            return "ChainedWinogradInt16", attributes
        return "Direct" + arithmetic.value, attributes | {"inputs": layer.inputs // layer.taps}
    if layer.is_depthwise:
        return "Depthwise", layer.epilogue.attributes | vars(layer.window)
    attributes = layer.epilogue.attributes | attributes
    if layer.window:
        kind = "Winograd" if packed.is_winograd else "Convolution"
        return kind + arithmetic.value, attributes | vars(layer.window) | {"groups": layer.groups}
    norm, epsilon = (layer.norm.kind, layer.norm.epsilon) if layer.norm else (NormKind.NONE, 0.0)
    attributes |= {"norm": int(norm), "epsilon": epsilon, "gated": int(layer.is_gated)}
    return ("ProductAndNorm" if gives_norm else "Product") + arithmetic.value, attributes


def _used_outputs(pending: ir.Node) -> Sequence[ir.Value]:
    """A recurrent layer gives all of its outputs."""
    first, *others = pending.outputs
    layer = layer_of(pending)
    is_optional = layer is not None and layer.norm is not None
    return [first, *(value for value in others if not is_optional or value.uses() or value.is_graph_output())]


def write_packed(write: Writer, pending: ir.Node, layer: FusedLayer, packed: PackedWeights) -> Sequence[ir.Value]:
    """One result for each of the pending node's outputs that is read."""
    (source, residual, mask), more = variable_operands(pending), pending.inputs[MORE:]
    constants, outputs = constant_operands(layer, packed), len(_used_outputs(pending))
    name, attributes = operator_of(layer, packed, gives_norm=outputs > 1)
    operands: list[NodeInput]
    if layer.chains or layer.is_depthwise:
        operands = [source, *constants, *more]
    else:
        operands = [source, *constants[:3], *(more if layer.recurrence else (residual, mask)), *constants[3:]]
    return write.several(outputs, f"{DOMAIN}.{name}", *operands, **attributes)


def replace_pending(pending: ir.Node, results: Sequence[ir.Value]) -> None:
    for old, new in zip(_used_outputs(pending), results, strict=True):
        replace(old, new)
    discard(pending)


def install(pending: ir.Node, layer: FusedLayer, packed: PackedWeights) -> None:
    replace_pending(pending, write_packed(Writer(pending), pending, layer, packed))
