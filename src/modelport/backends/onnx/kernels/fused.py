"""A layer while its neighbours are being fused into it, and before its arithmetic is chosen."""

import operator
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir

from modelport.backends.onnx.graph.nodes import NodeInput, Writer, operand, optional
from modelport.backends.onnx.kernels.chains import Chain
from modelport.backends.onnx.kernels.operators import NO_MASK, NO_TERM, Direction, Epilogue, NormKind, SlidingWindow
from modelport.runtime.core.tensors import Array
from modelport.runtime.engines.onnx.kernels import DOMAIN

# The inputs of a layer's node. From MORE on come its chains' other tensors, or its sequences' lengths and states.
SOURCE, RESIDUAL, MASK, MORE = range(4)
_PENDING = "Layer"


@dataclass(frozen=True, eq=False)
class RowNorm:
    kind: NormKind
    epsilon: float
    scale: Array
    shift: Array


@dataclass(frozen=True)
class Chains:
    """Tensor 0 is the layer's source in the chain `before` it, and its result in the one `after`."""

    before: Chain
    after: Chain


@dataclass(frozen=True)
class Recurrence:
    is_lstm: bool
    direction: Direction
    linear_before_reset: bool = False

    @property
    def directions(self) -> int:
        return 2 if self.direction is Direction.BOTH else 1


@dataclass(frozen=True, eq=False)
class FusedLayer:
    """With a `window` it is a convolution with channels last, whose inputs are [taps, channels of a group].

    Its weights are in `pieces` of [inputs, outputs], side by side, which stay mapped from the file until they are
    packed. Their columns fall into equal parts: one for each group, or two if the first gates the second.

    `chains` take the place of the epilogue and the residual. With a `recurrence`, the weights are those that multiply
    the state, and there is a group for each direction and gate. A depthwise layer's inputs are its taps alone.
    """

    pieces: tuple[Array, ...]
    scale: Array  # For each column of the weights.
    bias: Array
    window: SlidingWindow | None = None
    groups: int = 1
    is_gated: bool = False
    norm: RowNorm | None = None
    epilogue: Epilogue = field(default_factory=Epilogue)
    is_convolution: bool = False  # Even if it is pointwise, and so has no window.
    is_depthwise: bool = False
    chains: Chains | None = None
    recurrence: Recurrence | None = None

    @property
    def inputs(self) -> int:
        return len(self.pieces[0])

    @property
    def columns(self) -> int:
        return len(self.bias)

    @property
    def title(self) -> str:
        """Its kind, and its inputs and outputs."""
        if self.recurrence:
            return f"{'LSTM' if self.recurrence.is_lstm else 'GRU'} state {self.inputs} to {self.columns}"
        kind = "convolution {}x{}".format(*self.window.taps) if self.window else "product"
        return f"{kind} {self.inputs // self.taps} to {self.columns}"

    @property
    def parts(self) -> int:
        return 2 if self.is_gated else self.groups

    @property
    def is_linear(self) -> bool:
        return not self.is_gated and self.epilogue == Epilogue()

    @property
    def can_chain(self) -> bool:
        """A window that skips pixels is left out too, since a band would round them all."""
        skips = self.window and any(map(operator.gt, self.window.strides, self.window.taps)) and not self.is_depthwise
        return self.groups == 1 and not (self.is_gated or self.norm or self.recurrence or skips)

    @property
    def is_banded(self) -> bool:
        """Whether its patches are read from a band of pixels, which is rounded as a whole."""
        return bool(self.window and self.chains)

    @property
    def taps(self) -> int:
        return self.window.taps[0] * self.window.taps[1] if self.window else 1

    @property
    def suits_winograd(self) -> bool:
        window = self.window
        if window is None or self.groups != 1:
            return False
        return window.taps == [3, 3] and window.strides == window.dilations == [1, 1]

    def weight(self) -> Array:
        joined: Array = np.concatenate(self.pieces, 1)
        joined *= self.scale
        return joined


def new_layer(weight: Array, bias: Array | None, window: SlidingWindow | None = None, groups: int = 1) -> FusedLayer:
    ones = np.ones(weight.shape[1], np.float32)
    return FusedLayer((weight,), ones, 0 * ones if bias is None else bias, window, groups)


def write_pending(
    write: Writer, layer: FusedLayer, source: ir.Value, residual: ir.Value | None = None, more: Sequence[NodeInput] = ()
) -> ir.Value:
    """A placeholder node, which no runtime knows. Its further outputs are its normalized input, or its last states."""
    further = 1 + layer.recurrence.is_lstm if layer.recurrence else layer.norm is not None
    results = write.several(1 + further, f"{DOMAIN}.{_PENDING}", source, residual, *([None, *more] if more else []))
    node = results[0].producer()
    assert node is not None
    node.meta[_PENDING] = layer
    return results[0]


def layer_of(node: ir.Node | None) -> FusedLayer | None:
    layer: FusedLayer | None = None if node is None else node.meta.get(_PENDING)
    return layer


def pending_layers(graph: ir.Graph) -> list[tuple[ir.Node, FusedLayer]]:
    return [(node, layer) for node in graph.all_nodes() if (layer := layer_of(node))]


def variable_operands(node: ir.Node) -> Sequence[ir.Value | np.generic]:
    residual, mask = optional(node, RESIDUAL), optional(node, MASK)
    return operand(node, SOURCE), NO_TERM if residual is None else residual, NO_MASK if mask is None else mask
