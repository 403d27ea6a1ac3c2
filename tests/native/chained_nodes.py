"""Seeded random nodes of the operators with chains, of the recurrent ones, and of those between convolutions."""

import dataclasses

import numpy as np
import onnx_ir as ir

from modelport.backends.onnx.kernels.chains import Apply, Leaf, Operation, chain_attributes, compile_chain
from modelport.backends.onnx.kernels.fused import Chains, Recurrence, new_layer
from modelport.backends.onnx.kernels.operators import NO_MASK, NO_TERM, Arithmetic, Direction, SlidingWindow
from modelport.backends.onnx.kernels.packing import constant_operands, operator_of, pack, pack_winograd
from modelport.backends.onnx.quantize.noise import Smoothing
from tests.native.nodes import Node, activations, batch_size, normal, one_of, size, sliding, weights

ARITHMETICS = [each for each in Arithmetic if not each.group_bits]
# Beside a layer, a chain must not magnify its rounding, nor squeeze its result until only the rounding is left.
GENTLE = [
    (Operation.AFFINE, (-0.8, 0.1)),
    (Operation.CLIP, (0, np.inf)),
    (Operation.ABS, (0, 0)),
    (Operation.LEAKY_RELU, (0.1, 0)),
    (Operation.HARD_SWISH, (1 / 6, 0.5)),
    (Operation.SWISH, (1, 0)),
    (Operation.GELU, (0, 0)),
]
OTHERS = [(Operation.SWISH, (1.6, 0.07)), (Operation.ELU, (0.7, 0)), (Operation.CLIP, (-1, 2))]
OTHERS += [(Operation[name], (0, 0)) for name in ("SIGMOID", "TANH", "ERF", "SOFTPLUS")]


class Tensors:
    """The operands of a node's chains. The first is given."""

    def __init__(self, rng, first):
        self.rng, self.values, self.arrays = rng, [ir.Value()], [first]

    def add(self, array):
        self.values.append(ir.Value())
        self.arrays.append(array)
        return self.values[-1]

    def operand(self, shape):
        """It broadcasts to the shape: whole, repeated along any axes, or cut out of a wider tensor."""
        rng = self.rng
        own = [each if rng.random() < 0.6 else 1 for each in shape[rng.integers(len(shape) + 1) :]]
        own = one_of(rng, list(shape), own)
        if own and own[-1] and rng.random() < 0.3:
            return Leaf(self.add(normal(rng, *own[:-1], own[-1] + 5)), int(rng.integers(6)), own[-1])
        return Leaf(self.add(normal(rng, *own)))

    def gentle(self, shape, term=None):
        rng, term = self.rng, term or Leaf(self.values[0])
        for _ in range(rng.integers(4)):
            operation, numbers = one_of(rng, *GENTLE)
            if rng.random() < 0.5:
                term = Apply(operation, (term,), numbers)
            else:
                term = Apply(one_of(rng, Operation.ADD, Operation.SUBTRACT), (term, self.operand(shape)))
        return term

    def any_term(self, shape):
        """Terms are read again, so registers are needed."""
        rng, terms = self.rng, [Leaf(self.values[0])]
        for _ in range(rng.integers(1, 8)):
            x, y = terms[-1], one_of(rng, self.operand(shape), *terms)
            positive = Apply(Operation.AFFINE, (Apply(Operation.ABS, (y,)),), (1, 0.5))
            bounded = Apply(Operation.CLIP, (x,), (-3, 3))
            operation, numbers = one_of(rng, *GENTLE, *OTHERS)
            test = Apply(one_of(rng, Operation.GREATER, Operation.GREATER_OR_EQUAL), (terms[0], self.operand(shape)))
            binary = Operation[one_of(rng, "ADD", "MULTIPLY", "SUBTRACT", "MIN", "MAX", "PRELU")]
            options = [
                Apply(operation, (x,), numbers),
                Apply(binary, one_of(rng, (x, y), (y, x))),
                Apply(Operation.DIVIDE, (one_of(rng, x, terms[0]), positive)),
                Apply(Operation.ADD, (x, Apply(one_of(rng, Operation.LOG, Operation.SQRT), (positive,)))),
                Apply(one_of(rng, Operation.EXP, Operation.SIN, Operation.COS), (bounded,)),
                Apply(one_of(rng, Operation.KEEP_IF, Operation.KEEP_UNLESS), (x, test)),
            ]  # fmt: skip
            terms.append(one_of(rng, options[0], options[1], *options))
        return terms[-1]


def chain(rng):
    leading = one_of(rng, (), (size(rng, 90),), (batch_size(rng), size(rng, 30)), (2, 3, size(rng, 9)))
    shape = (*leading, one_of(rng, 1, size(rng, 70), size(rng, 70), size(rng, 1500)))
    tensors = Tensors(rng, normal(rng, *shape))
    parts = [tensors.any_term(shape) for _ in range(one_of(rng, 1, 1, 2))]
    steps = compile_chain(parts, tensors.values)
    return Node("Chain", tensors.arrays, chain_attributes("chain", steps))


def chained_node(rng, layer, source, shape, is_winograd=False):
    """At times the source lies in two tensors, and at times an operand stretches the result."""
    tensors, half = Tensors(rng, source), source.shape[-1] // 2
    before = [Leaf(tensors.values[0]) if layer.is_depthwise else tensors.gentle(source.shape)]
    if half and not layer.is_depthwise and rng.random() < 0.3:
        before = [tensors.gentle((*source.shape[:-1], half), Leaf(tensors.values[0], 0, half))]
        before.append(Leaf(tensors.add(source[..., half:].copy())))
    after = tensors.gentle(shape)
    if rng.random() < 0.1:
        after = Apply(Operation.ADD, (after, Leaf(tensors.add(normal(rng, 2, *[1] * len(shape))))))
    chains = Chains(*(compile_chain(parts, tensors.values) for parts in (before, [after])))
    layer, channels = dataclasses.replace(layer, chains=chains), layer.inputs // layer.taps
    gain, shift = np.exp(normal(rng, channels) / 8), normal(rng, channels) * np.float32(1e-3)
    smoothing = one_of(rng, None, Smoothing(np.tile(gain, layer.taps), np.tile(shift, layer.taps)))
    packed = pack_winograd(layer) if is_winograd else pack(layer, one_of(rng, *ARITHMETICS), smoothing)
    operator, attributes = operator_of(layer, packed, gives_norm=False)
    return Node(operator, [source, *constant_operands(layer, packed), *tensors.arrays[1:]], attributes)


def direct(rng):
    channels, outputs = size(rng, one_of(rng, 24, 24, 200)), size(rng, 70)
    window, source, leading = sliding(rng, channels)
    if rng.random() < 0.15:  # Several tiles in a line.
        window, source = SlidingWindow([1, 3], [1, 1], [1, 2], [0, 2, 0, 2]), activations(rng, 1, 450, channels)
        leading = source.shape[:-1]
    if rng.random() < 0.3:
        window, leading = None, one_of(rng, (), (size(rng, 700),), (batch_size(rng), size(rng, 40)), (2, 1, 3))
        source = activations(rng, *leading, channels)
    layer = new_layer(*weights(rng, int(np.prod(window.taps if window else 1)) * channels, outputs), window)
    return chained_node(rng, layer, source, (*leading, outputs))


def winograd(rng):
    channels, outputs, pads = size(rng, 70), size(rng, 90), [int(each) for each in rng.integers(0, 3, 4)]
    source = activations(rng, batch_size(rng), 2 + size(rng, 36), 2 + size(rng, 36), channels)
    counts = [source.shape[1 + axis] + pads[axis] + pads[axis + 2] - 2 for axis in (0, 1)]
    layer = new_layer(*weights(rng, 9 * channels, outputs), SlidingWindow([3, 3], [1, 1], [1, 1], pads))
    return chained_node(rng, layer, source, (len(source), *counts, outputs), is_winograd=True)


def depthwise(rng):
    channels = size(rng, 70)
    window, source, leading = sliding(rng, channels)
    if rng.random() < 0.6:  # Taps that share their pixels.
        taps, stride = one_of(rng, 3, 5, 7, 15), one_of(rng, 1, 2)
        window = SlidingWindow([3, taps], [1, stride], [1, 1], [1, taps // 2, 1, taps // 2])
        source = activations(rng, batch_size(rng), size(rng, 9), size(rng, 40), channels)
        leading = (*source.shape[:2], (source.shape[2] - 1) // stride + 1)
    layer = new_layer(*weights(rng, int(np.prod(window.taps)), channels), window)
    return chained_node(rng, dataclasses.replace(layer, is_depthwise=True), source, (*leading, channels))


def recurrent(rng):
    cell = Recurrence(bool(rng.integers(2)), one_of(rng, *Direction), bool(rng.integers(2)))
    hidden, steps, batch = size(rng, one_of(rng, 70, 70, 300)), size(rng, 9), one_of(rng, 0, 1, 1, 2, 7, 13)
    directions = 1 + (cell.direction is Direction.BOTH)
    parts = directions * (3 + cell.is_lstm)
    layer = dataclasses.replace(new_layer(*weights(rng, hidden, parts * hidden), groups=parts), recurrence=cell)
    gains = Smoothing(np.exp(normal(rng, hidden) / 8), normal(rng, hidden) * np.float32(1e-3))
    constants = constant_operands(layer, packed := pack(layer, one_of(rng, *ARITHMETICS), one_of(rng, None, gains)))
    lengths = one_of(rng, NO_MASK, rng.integers(0, steps + 1, batch))
    states = [one_of(rng, NO_TERM, normal(rng, directions, batch, hidden) / 2) for _ in range(1 + cell.is_lstm)]
    operator, attributes = operator_of(layer, packed, gives_norm=False)
    source = normal(rng, steps, batch, parts * hidden)
    return Node(operator, [source, *constants[:3], lengths, *states, *constants[3:]], attributes)


def image(rng, channels):
    return activations(rng, batch_size(rng), *one_of(rng, (size(rng, 700),), (size(rng, 30), size(rng, 30))), channels)


def means(rng):
    return Node("Means", [image(rng, size(rng, 70))], {"squared": int(rng.integers(2))})


def moments(rng):
    groups = one_of(rng, 1, 3, 8)
    source = image(rng, groups * size(rng, 20)) + np.float32(one_of(rng, 0, 50))
    return Node("Moments", [source, normal(rng, 2, source.shape[-1])], {"groups": groups, "epsilon": 1e-5})


def norm(rng):
    source = image(rng, 2 + size(rng, 200))
    return Node("Norm", [source, normal(rng, 2, source.shape[-1])], {"norm": one_of(rng, 1, 2), "epsilon": 1e-5})


def resample(rng):
    source = activations(rng, batch_size(rng), size(rng, 20), size(rng, 20), size(rng, 40))
    places = [rng.uniform(0, each - 1, size(rng, 50)).astype(np.float32) for each in source.shape[1:3]]
    return Node("Resample", [source, *(one_of(rng, each, np.rint(each)) for each in places)], {})
