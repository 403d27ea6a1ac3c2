"""Fourier transforms that were written as matrix products or as a convolution, which a real FFT does faster.

A transform is recognised by its numbers, so a convolution with a Fourier basis counts whoever wrote it.
"""

import numpy as np
import onnx_ir as ir

from modelport.backends.onnx.graph.nodes import (
    Writer,
    attribute,
    constant,
    dims,
    integers,
    is_op,
    operand,
    optional,
    producer,
    scalar,
    split_constant,
)
from modelport.runtime.core.tensors import Array
from modelport.runtime.engines.onnx.kernels import DOMAIN

_LARGEST_RADIX = 31
_LENGTHS = range(
    32, 4097
)  # Shorter ones are as fast as products. Longer ones have too large a basis for their function.
_CLOSE = 2e-6


def _is_smooth(length: int) -> bool:
    for radix in range(2, _LARGEST_RADIX + 1):
        while length % radix == 0:
            length //= radix
    return length == 1


def _is_transform(parts: Array, signals: Array) -> bool:
    """Whether `parts` has the real and then the imaginary parts of the first bins of each column of `signals`."""
    spectra = np.fft.fft(signals, axis=0)[: len(parts) // 2]
    wanted = np.concatenate([spectra.real, spectra.imag])
    return parts.shape == wanted.shape and bool(np.abs(parts - wanted).max() <= _CLOSE * np.abs(wanted).max())


def _write_spectrum(node: ir.Node, signal: ir.Value, window: Array, hop: int, bins: int) -> ir.Value:
    write = Writer(node)
    flat = write("Reshape", signal, [0, -1])
    return write(f"{DOMAIN}.Spectrum", flat, window.astype(np.float32), length=len(window), hop=hop, bins=bins, power=0)


def convolution_as_spectrum(node: ir.Node) -> ir.Value | None:
    basis = constant(node.inputs[1]) if is_op(node, "Conv") and optional(node, 2) is None else None
    if basis is None or basis.dtype != np.float32 or basis.ndim != 3 or basis.shape[1] != 1:
        return None
    is_plain = attribute(node, "group", 1) == 1 and attribute(node, "dilations", [1]) == [1]
    is_padded = any(attribute(node, "pads", [])) or attribute(node, "auto_pad", "NOTSET") not in ("NOTSET", "VALID")
    window, bins = basis[0, 0], len(basis) // 2
    if not is_plain or is_padded or len(window) not in _LENGTHS or not _is_smooth(len(window)) or not bins:
        return None
    if not _is_transform(basis[:, 0], np.diag(window.astype(np.float64))):
        return None
    return _write_spectrum(node, operand(node, 0), window, attribute(node, "strides", [1])[0], bins)


def stages_as_spectrum(node: ir.Node) -> ir.Value | None:
    """What `rewrites.fourier` writes for a long transform: two products, and a gathering of the bins."""
    if not is_op(node, "Gather") or attribute(node, "axis") != 1 or (order := constant(node.inputs[1])) is None:
        return None
    chain, value = [], operand(node, 0)
    for op_type, index in (
        ("Reshape", 0),
        ("MatMul", 1),
        ("Reshape", 0),
        ("MatMul", 1),
        ("Reshape", 0),
        ("Transpose", 0),
    ):
        if (link := producer(value, op_type)) is None:
            return None
        chain.append(link)
        value = operand(link, index)
    fine, coarse, length = constant(chain[1].inputs[0]), constant(chain[3].inputs[0]), (dims(value) or [""])[-1]
    if fine is None or coarse is None or fine.ndim != 3 or coarse.ndim != 2 or order.ndim != 1:
        return None
    targets = [[0, fine.shape[0] * fine.shape[1], -1], [0, len(fine), fine.shape[2], -1], [0, coarse.shape[1], -1]]
    if [integers(link, 1) for link in chain[:5:2]] != targets or attribute(chain[5], "perm") != [0, 2, 1]:
        return None
    if not isinstance(length, int) or length not in _LENGTHS or not _is_smooth(length):
        return None
    if length * len(coarse) != coarse.shape[1] * len(fine) * fine.shape[2]:
        return None
    signals = np.random.default_rng(0).standard_normal((length, 4))
    staged = (coarse @ signals.reshape(coarse.shape[1], -1)).reshape(len(fine), fine.shape[2], -1)
    if not _is_transform((fine @ staged).reshape(-1, 4)[order], signals):
        return None
    window = np.ones(length)
    if (times := producer(value, "Mul")) and (split := split_constant(times)) and split[1].shape == (length,):
        value, window = split
    signal, hop = _before_framing(value, length) or (value, length)
    return _write_spectrum(node, signal, window, hop, len(order) // 2)


def _before_framing(frames: ir.Value, length: int) -> tuple[ir.Value, int] | None:
    """The signal and the hop, where frames are gathered from its blocks as `rewrites.fourier` gathers them."""
    join = producer(frames, "Reshape")
    gather = producer(join.inputs[0], "Gather") if join else None
    if gather is None or attribute(gather, "axis") != 1:
        return None
    blocks, index = producer(gather.inputs[0], "Reshape"), producer(gather.inputs[1], "Add")
    target = integers(blocks, 1) if blocks else None
    if blocks is None or not target or target[:2] != [0, -1] or len(target) != 3 or length % target[2]:
        return None
    count = length // target[2]
    column = producer(index.inputs[0], "Unsqueeze") if index and integers(index, 1) == list(range(count)) else None
    starts = producer(column.inputs[0], "Range") if column else None
    if starts is None or scalar(starts.inputs[0]) != 0 or (stride := scalar(starts.inputs[2])) is None:
        return None
    limit, cut = producer(starts.inputs[1], "Squeeze"), producer(blocks.inputs[0], "Slice")
    if limit is None or cut is None or (integers(cut, 1), integers(cut, 3)) != ([0], [1]):
        return None
    whole_blocks = _before(cut.inputs[2], "Mul", target[2])
    size = producer(_before(whole_blocks, "Div", target[2]), "Gather")
    shape = producer(size.inputs[0], "Shape") if size and integers(size, 1) == [1] else None
    if (
        shape is None
        or shape.inputs[0] is not cut.inputs[0]
        or _before(limit.inputs[0], "Sub", count - 1) is not whole_blocks
    ):
        return None
    return operand(cut, 0), int(stride) * target[2]


def _before(value: ir.Value | None, op_type: str, number: int) -> ir.Value | None:
    """x, where `value` is x with this operator and number. A factor of 1 has been dropped."""
    if number == 1 and op_type != "Sub":
        return value
    node = producer(value, op_type)
    return node.inputs[0] if node and scalar(node.inputs[1]) == number else None


def fuse_power(node: ir.Node) -> ir.Value | None:
    """The sum of the squares of the two parts, and the square of its root."""
    if (root := producer(_root_of(node.outputs[0]), "Sqrt")) and _spectrum_of(root.inputs[0], power=1):
        return root.inputs[0]
    planes, order = _summed_squares(node), None
    if is_op(node, "ReduceSum") and integers(node, 1) in ([-1], [3]) and not attribute(node, "keepdims", 1):
        move = producer(_root_of(node.inputs[0]), "Transpose")
        if move and attribute(move, "perm", [0])[-1] == 1:
            planes, order = move.inputs[0], [max(axis - 1, 0) for axis in attribute(move, "perm")[:-1]]
    split = producer(planes, "Reshape")
    spectrum = _spectrum_of(split.inputs[0], power=0) if split else None
    if split is None or spectrum is None or integers(split, 1) != [0, 2, attribute(spectrum, "bins"), -1]:
        return None
    write = Writer(node)
    power = write(f"{DOMAIN}.Spectrum", *spectrum.inputs, **dict(spectrum.attributes) | {"power": 1})
    return write("Transpose", power, perm=order) if order else power


def _spectrum_of(value: ir.Value | None, power: int) -> ir.Node | None:
    node = value.producer() if value else None
    is_spectrum = node is not None and (node.domain, node.op_type) == (DOMAIN, "Spectrum")
    return node if node and is_spectrum and attribute(node, "power") == power else None


def _summed_squares(node: ir.Node) -> ir.Value | None:
    """x, where the node is the sum of x² over axis 1, which has two elements."""
    if is_op(node, "ReduceSum") and integers(node, 1) == [1] and not attribute(node, "keepdims", 1):
        return _root_of(node.inputs[0])
    picks = [producer(_root_of(term), "Gather") for term in node.inputs] if is_op(node, "Add") else [None]
    found = {(pick.inputs[0], scalar(pick.inputs[1])) for pick in picks if pick and attribute(pick, "axis") == 1}
    planes = picks[0].inputs[0] if picks[0] and dims(picks[0].inputs[1]) == [] else None
    return planes if found == {(planes, 0), (planes, 1)} else None


def _root_of(square: ir.Value | None) -> ir.Value | None:
    node = producer(square, "Mul", "Pow")
    if node is None:
        return None
    is_square = node.inputs[0] is node.inputs[1] if node.op_type == "Mul" else scalar(node.inputs[1]) == 2
    return node.inputs[0] if is_square else None
