"""Fourier transforms of a fixed length as matrix products, which runtimes do far faster than their DFT operators."""

import math

import numpy as np
import onnx_ir as ir

from modelport.backends.onnx.graph.nodes import (
    FLOAT,
    Writer,
    attribute,
    constant,
    dims,
    integers,
    is_op,
    only_consumer,
    operand,
    opset,
    optional,
    producer,
    rank,
    scalar,
)
from modelport.runtime.core.tensors import Array

_MAX_BASIS = 1 << 22  # Entries. Beyond this the operator's own FFT wins, and the file would swell.
TWO_STAGES_FROM = 384  # Below this length, the extra operators cost more than the arithmetic saved.


def stft_as_products(node: ir.Node) -> ir.Value | None:
    if not is_op(node, "STFT") or (signal := _single_precision(node)) is None or signal.dtype != FLOAT:
        return None
    shape, hop, window = dims(signal), scalar(node.inputs[1]), constant(optional(node, 2))
    if optional(node, 2) is None and (length := scalar(optional(node, 3))):
        window = np.ones(int(length))
    if shape is None or shape[2:] not in ([], [1]) or not hop or window is None:
        return None
    length, write = window.size, Writer(node)
    bins = length // 2 + 1 if attribute(node, "onesided", 1) else length
    if first := _first_stage(length):
        frames = _frames(write, write("Reshape", signal, [0, -1]), length, int(hop))
        windowed = write("Mul", frames, window.astype(np.float32))
        parts = _two_stages(write, write("Transpose", windowed, perm=[0, 2, 1]), length, first, bins)
    elif 2 * bins * length <= _MAX_BASIS:
        basis = _real_and_imaginary(_roots(np.arange(bins), np.arange(length), length) * window)
        kernel = basis.reshape(2 * bins, 1, length).astype(np.float32)
        parts = write("Conv", write("Reshape", signal, [0, 1, -1]), kernel, strides=[int(hop)], kernel_shape=[length])
    else:
        return None
    spectrum = write("Transpose", write("Reshape", parts, [0, 2, bins, -1]), perm=[0, 3, 2, 1])
    return write("Cast", spectrum, to=int(operand(node, 0).dtype or FLOAT))


def dft_as_products(node: ir.Node) -> ir.Value | None:
    if not is_op(node, "DFT") or (signal := _single_precision(node)) is None or (shape := dims(signal)) is None:
        return None
    axis = _dft_axis(node)
    if axis is None or signal.dtype not in (FLOAT, ir.DataType.DOUBLE):
        return None
    axis %= len(shape)
    given, parts = shape[axis], shape[-1]
    if not isinstance(given, int) or not isinstance(parts, int):
        return None
    inverse, onesided = bool(attribute(node, "inverse")), bool(attribute(node, "onesided"))
    natural = 2 * (given - 1) if inverse and onesided else given
    length = int(natural if optional(node, 1) is None else scalar(node.inputs[1]) or 0)
    points = length // 2 + 1 if onesided and not inverse else length
    result_parts = 1 if inverse and onesided else 2
    is_plain = not inverse and parts == 1 and given == length and signal.dtype == FLOAT
    first = _first_stage(length) if is_plain and len(shape) == 4 and axis == 2 else None
    if not length or (not first and given * parts * points * result_parts > _MAX_BASIS):
        return None
    write = Writer(node)
    if first:
        columns = write("Transpose", write("Reshape", signal, [0, 0, length]), perm=[0, 2, 1])
        planes = write("Reshape", _two_stages(write, columns, length, first, points), [0, 2, points, -1])
        result = write("Transpose", planes, perm=[0, 3, 2, 1])
    else:
        order = [*(other for other in range(len(shape) - 1) if other != axis), axis, len(shape) - 1]
        leading = [0] * (len(shape) - 2)
        rows = write("Reshape", write("Transpose", signal, perm=order), [*leading, given * parts])
        basis = _dft_basis(given, length, points, inverse, onesided)[:, :parts, :, :result_parts]
        product = write("MatMul", rows, basis.reshape(given * parts, -1).astype(signal.dtype.numpy()))
        spectrum = write("Reshape", product, [*leading, points, result_parts])
        result = write("Transpose", spectrum, perm=[order.index(other) for other in range(len(shape))])
    return write("Cast", result, to=int(operand(node, 0).dtype or FLOAT))


def read_parts_in_place(node: ir.Node) -> ir.Value | None:
    """Take a power, a magnitude or one part from the planes of real and imaginary parts, before they interleave."""
    if not is_op(node, "ReduceSumSquare", "ReduceL2", "Gather") or not (move := producer(node.inputs[0], "Transpose")):
        return None
    order, shape, write = attribute(move, "perm"), dims(node.inputs[0]), Writer(node)
    is_part = node.op_type == "Gather"
    axes = [attribute(node, "axis", 0)] if is_part else integers(node, 1, "axes")
    if not order or not shape or len(shape) < 3 or shape[-1] != 2 or axes not in ([-1], [len(shape) - 1]):
        return None
    planes, axis = operand(move, 0), order[-1]
    if planes.dtype != FLOAT or (is_part and rank(node.inputs[1]) != 0):
        return None
    if is_part:
        result = write("Gather", planes, node.inputs[1], axis=axis)
    else:
        result = write.along("ReduceSum", write("Mul", planes, planes), [axis], keepdims=0)
        result = write("Sqrt", result) if node.op_type == "ReduceL2" else result
    result = write("Transpose", result, perm=[other - (other > axis) for other in order[:-1]])
    return write.along("Unsqueeze", result, [-1]) if not is_part and attribute(node, "keepdims", 1) else result


def _dft_axis(node: ir.Node) -> int | None:
    if opset(node) < 20:
        return int(attribute(node, "axis", 1))
    axis = -2 if optional(node, 2) is None else scalar(node.inputs[2])
    return None if axis is None else int(axis)


def _single_precision(node: ir.Node) -> ir.Value | None:
    """The signal, without a cast to double that serves only the operator's own rounding: products do not need it."""
    widen, narrow = producer(node.inputs[0], "Cast"), only_consumer(node.outputs[0], "Cast")
    if widen and narrow and operand(widen, 0).dtype == FLOAT and attribute(narrow, "to") == FLOAT:
        return widen.inputs[0]
    return node.inputs[0]


def _roots(rows: Array, columns: Array, length: int) -> Array:
    """exp(-2πi·row·column/length), with exact zeros: the phase of a real bin hangs on them."""
    circle = np.exp(-2j * np.pi * np.arange(length) / length)
    circle.real[np.abs(circle.real) < 1e-12] = 0
    circle.imag[np.abs(circle.imag) < 1e-12] = 0
    roots: Array = circle[np.multiply.outer(rows, columns) % length]
    return roots


def _real_and_imaginary(values: Array, axis: int = 0) -> Array:
    return np.stack([values.real, values.imag], axis)


def _dft_basis(given: int, length: int, points: int, inverse: bool, onesided: bool) -> Array:
    """Indexed by input point, input part, output point and output part."""
    index = np.arange(given)
    roots = _roots(index, np.arange(points), length)
    weight = (index < length).astype(float)
    if inverse and onesided:
        # Each bin but the two real ones stands for its mirror image too.
        weight = np.where((index == 0) | (2 * index == length), 1.0, 2.0 * (2 * index < length))
    roots = (roots.conj() / length if inverse else roots) * weight[:, None]
    return _real_and_imaginary(np.stack([roots, 1j * roots], 1), -1)


def _first_stage(length: int) -> int | None:
    """The factor of `length` that makes two stages cheapest, if they are worth it."""
    factors = [first for first in range(4, 129) if length % first == 0 and length // first >= 16]
    costs = {first: length * (first + 2) + (first // 2 + 1) * 4 * (length // first) ** 2 for first in factors}
    best = min(costs, key=costs.__getitem__, default=None)
    return best if best and length >= TWO_STAGES_FROM and costs[best] < min(length**2 / 3, _MAX_BASIS) else None


def _frames(write: Writer, signal: ir.Value, length: int, hop: int) -> ir.Value:
    """[batch, samples] to [batch, frames, length], copied in the largest blocks that frames have in common."""
    block = math.gcd(length, hop)
    blocks = write("Div", write.size(signal, 1), [block])
    whole = write("Slice", signal, [0], write("Mul", blocks, [block]), [1])
    limit = write.along("Squeeze", write("Sub", blocks, [length // block - 1]), [0])
    starts = write.along("Unsqueeze", write("Range", np.int64(0), limit, np.int64(hop // block)), [1])
    index = write("Add", starts, np.arange(length // block, dtype=np.int64))
    return write("Reshape", write("Gather", write("Reshape", whole, [0, -1, block]), index, axis=1), [0, 0, length])


def _two_stages(write: Writer, columns: ir.Value, length: int, first: int, bins: int) -> ir.Value:
    """Real [batch, length, frames] to [batch, 2·bins, frames], real parts first, by one Cooley–Tukey split.

    The first stage finds each bin's residue modulo `first`. A real signal needs half of the residues, since the
    bins of the others are mirror images. The second stage is one small matrix for each residue.
    """
    second, residues = length // first, first // 2 + 1
    coarse = _real_and_imaginary(_roots(np.arange(residues), np.arange(first), first), 1)
    frequency = np.arange(residues)[:, None] + first * np.arange(second)
    roots = _roots(frequency, np.arange(second), length)
    fine = _real_and_imaginary(np.concatenate([roots, 1j * roots], -1), 1)  # residue, part, bin, part × point

    wanted = np.arange(bins)
    mirrored = wanted % first >= residues
    source = np.where(mirrored, length - wanted, wanted)
    residue, row = source % first, source // first
    real_rows = 2 * second * residue + row
    signs = np.concatenate([np.ones(bins), np.where(mirrored, -1.0, 1.0)])[:, None].astype(np.float32)
    if is_half := bins <= length // 2 + 1:
        # Each row then serves one bin, so the conjugation can go into its matrix.
        fine[residue[mirrored], 1, row[mirrored]] *= -1

    staged = write("MatMul", coarse.reshape(-1, first).astype(np.float32), write("Reshape", columns, [0, first, -1]))
    staged = write("Reshape", staged, [0, residues, 2 * second, -1])
    staged = write("MatMul", fine.reshape(residues, 2 * second, -1).astype(np.float32), staged)
    staged = write("Reshape", staged, [0, residues * 2 * second, -1])
    ordered = write("Gather", staged, np.concatenate([real_rows, real_rows + second]).astype(np.int64), axis=1)
    return ordered if is_half else write("Mul", ordered, signs)
