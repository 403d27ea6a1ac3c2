"""Describe each node of an optimized ONNX graph as a kernel."""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from modelport.latency import kernel
from modelport.latency.kernel import Kernel, sweep, traffic

BLOCKED = "com.microsoft.nchwc"
_KNOWN_DOMAINS = ("", "ai.onnx", "com.microsoft", BLOCKED)

Described: TypeAlias = tuple[str, dict[str, int]]


@dataclass(frozen=True)
class Operand:
    """`values` are those of a short constant."""

    shape: tuple[int, ...] = (0,)
    item: int = 4
    is_constant: bool = False
    values: tuple[float, ...] = ()
    is_sure: bool = True

    @property
    def count(self) -> int:
        return math.prod(self.shape)

    @property
    def bytes(self) -> int:
        return self.count * self.item


@dataclass(frozen=True)
class Node:
    name: str
    op: str
    domain: str
    attributes: dict[str, Any]
    inputs: Sequence[Operand]
    outputs: Sequence[Operand]

    def input(self, index: int) -> Operand:
        return self.inputs[index] if index < len(self.inputs) else Operand()

    def sweep(self, count: int | None = None, read: int | None = None, **sizes: int) -> dict[str, int]:
        read = sum(each.bytes for each in self.inputs) if read is None else read
        count = sum(each.count for each in self.outputs) if count is None else count
        return sweep(count, read, sum(each.bytes for each in self.outputs), **sizes)

    def choice(self, attribute: str, *known: str) -> int:
        value = self.attributes.get(attribute, b"").decode()
        return 1 + known.index(value) if value in known else bool(value) * (1 + len(known))


def describe(node: Node, describer: Callable[[Node], Described] | None = None) -> Kernel:
    """An operator that has no description, here or by a `describer`, is a kind of its own, which no profile has."""
    is_known = node.domain in _KNOWN_DOMAINS or describer is not None
    op = node.op if node.domain in _KNOWN_DOMAINS else f"{node.domain}.{node.op}"
    doubt = not all(each.is_sure for each in (*node.inputs, *node.outputs))
    try:
        kind, sizes = (describer or _DESCRIBERS.get(op, _elementwise))(node)
    except (IndexError, ZeroDivisionError, ValueError):  # A rank that could not be inferred.
        (kind, sizes), doubt = _elementwise(node), True
    return Kernel(node.name, op, kind if is_known else op, sizes, doubt)


def _channels_second(shape: tuple[int, ...], node: Node) -> tuple[int, ...]:
    is_last = node.attributes.get("channels_last") or node.op == "NhwcMaxPool"
    return (shape[0], shape[-1], *shape[1:-1]) if is_last else shape


def _convolution(node: Node) -> Described:
    attributes, is_quantized = node.attributes, node.op == "QLinearConv"
    family = "BlockedConv" if node.domain == BLOCKED else node.op.removeprefix("Fused")
    return kernel.convolution(
        family, _channels_second(node.input(0).shape, node), node.input(3 if is_quantized else 1).shape,
        _channels_second(node.outputs[0].shape, node), attributes.get("group", 1), max(attributes.get("strides", [1])),
        max(attributes.get("dilations", [1])), max(attributes.get("pads", [0])), node.input(0).item,
        node.choice("activation", "Relu", "Clip", "LeakyRelu", "HardSigmoid", "HardSwish"),
        int(family in ("Conv", "BlockedConv") and node.input(3).count > 0),
    )  # fmt: skip


_PRODUCTS = (
    "MatMul", "Gemm", "FusedMatMul", "FusedGemm", "MatMulInteger", "MatMulIntegerToFloat", "DynamicQuantizeMatMul",
    "QLinearMatMul", "QGemm",
)  # fmt: skip


def _product(node: Node) -> Described:
    first, result = node.input(0), node.outputs[0]
    second = node.input(3 if node.op.startswith("Q") else 1)
    depth = first.shape[-2 if node.attributes.get("transA") else -1]
    columns = result.shape[-1] if len(second.shape) > 1 else 1
    batch = math.prod(result.shape[:-2]) if len(second.shape) > 2 else 1
    fixed = second.is_constant and len(second.shape) == 2  # Only then is it packed ahead.
    form = _PRODUCTS.index(node.op) + 10 * (not fixed and bool(node.attributes.get("transB")))
    rows = result.count // (batch * columns)
    return kernel.product(batch, rows, depth, columns, fixed, 1 if second.item == 1 else 4, form)


def _einsum(node: Node) -> Described:
    """Two operands are a batch of matrix products, between transpositions."""
    terms, arrow, result = node.attributes["equation"].decode().replace(" ", "").partition("->")
    if len(node.inputs) != 2 or not arrow:
        return "Einsum.other", node.sweep()
    first, second = (
        dict(zip(term.replace("...", "0123456789"[10 + len(term) - 3 - len(each.shape) :]), each.shape, strict=True))
        for term, each in zip(terms.split(","), node.inputs, strict=True)
    )
    shared = [label for label in first if label in second]
    depth = math.prod(first[label] for label in shared if label not in result and not label.isdigit())
    rows, columns = (math.prod(n for label, n in each.items() if label not in shared) for each in (first, second))
    return "Einsum.product", kernel.product(node.input(0).count // (rows * depth), rows, depth, columns, False)[1]


def _fourier(node: Node) -> Described:
    """A length that is no power of two takes several transforms of a power of two that is at least twice as long."""
    result = node.outputs[0]
    if node.op == "STFT":
        length, bins = node.input(2).count or int(node.input(3).values[0]), result.shape[2]
    else:
        axis = int((*node.input(2).values, node.attributes.get("axis", 1))[0])
        length, bins = int((*node.input(1).values, node.input(0).shape[axis])[0]), result.shape[axis]
    is_padded = length & (length - 1) > 0
    levels = (length - 1).bit_length() + is_padded
    work = result.count // (bins * result.shape[-1]) * (levels << levels) * (1 + 2 * is_padded)
    return "Fourier", node.sweep(work, run=length, mode=int(is_padded))


def _recurrent(node: Node) -> Described:
    steps, batch, inputs = node.input(0).shape
    hidden, both = node.attributes["hidden_size"], node.attributes.get("direction") == b"bidirectional"
    inward, looped = node.input(1), node.input(2)
    return node.op, traffic(
        steps * batch * (inward.count + looped.count), node.input(0).bytes, 4 * steps * batch * hidden * (1 + both),
        inward.bytes + looped.bytes, steps * looped.count, steps=steps, batch=batch, inputs=inputs, hidden=hidden,
        looped=looped.bytes // (1 + both), directions=1 + both, mode=node.attributes.get("linear_before_reset", 0),
    )  # fmt: skip


def _attention(node: Node) -> Described:
    query, heads = node.input(0), node.attributes.get("num_heads") or node.attributes.get("q_num_heads")
    projects = node.op == "Attention" and node.domain == "com.microsoft"
    keys = query.shape[1] if projects else node.input(1).shape[-2]
    heads, length = heads or query.shape[1], query.shape[-2]
    result, weights = node.outputs[0], node.input(1).bytes * projects
    scores = query.shape[0] * heads * length * keys
    return "Attention", traffic(
        2 * result.count * keys + query.shape[0] * length * weights // 4, 3 * query.bytes, result.bytes, weights,
        scores, heads=query.shape[0] * heads, length=length, keys=keys,
        head=result.count // (query.shape[0] * heads * length), mode=int(projects),
        parts=sum(each.count > 0 for each in node.inputs),
    )  # fmt: skip


def _pooling(node: Node) -> Described:
    source, result = (_channels_second(each.shape, node) for each in (node.input(0), node.outputs[0]))
    window, stride = node.attributes.get("kernel_shape", source[2:]), max(node.attributes.get("strides", [1]))
    kind = "Blocked" * (node.domain == BLOCKED) + node.op + ".int8" * (node.input(0).item == 1)
    return kind, kernel.pooling(source, result, window, stride, node.input(0).item)


_KINDS = {
    **dict.fromkeys(("Reshape", "Flatten", "Squeeze", "Unsqueeze", "Identity", "Dropout", "Shape", "Size"), "View"),
    **dict.fromkeys(("Add", "Sub", "Mul"), "Arithmetic"),
    **dict.fromkeys(("Equal", "Less", "Greater", "LessOrEqual", "GreaterOrEqual", "And", "Or", "Xor"), "Compare"),
    **dict.fromkeys(("Min", "Max", "Sum", "Mean"), "Variadic"),
    **dict.fromkeys(("Neg", "Abs", "Sign", "Not"), "Neg"),
    **dict.fromkeys(("Floor", "Ceil"), "Floor"),
    **dict.fromkeys(("Sin", "Cos"), "Sin"),
    **dict.fromkeys(("ReduceSum", "ReduceMean"), "ReduceSum"),
    **dict.fromkeys(("ReduceMax", "ReduceMin"), "ReduceMax"),
    **dict.fromkeys(("ReduceL1", "ReduceL2", "ReduceSumSquare", "ReduceProd"), "ReduceL2"),
    **dict.fromkeys(("ArgMax", "ArgMin"), "ArgMax"),
    **dict.fromkeys(("QLinearAdd", "QLinearMul"), "QLinearAdd"),
    **dict.fromkeys(("QLinearSigmoid", "QLinearLeakyRelu"), "QLinearSigmoid"),
    "RMSNormalization": "SimplifiedLayerNormalization",
    "SpaceToDepth": "DepthToSpace",
    "Upsample": "Resize",
}


def _kind(node: Node) -> str:
    return "Blocked" * (node.domain == BLOCKED and not node.op.startswith("Reorder")) + _KINDS.get(node.op, node.op)


def _elementwise(node: Node) -> Described:
    if node.op in ("Gelu", "FastGelu") and (node.op == "FastGelu" or node.attributes.get("approximate") == b"tanh"):
        return "FastGelu", node.sweep()
    mode = node.attributes.get("channels_last", 0) + 2 * (node.attributes.get("alpha") == 1)
    span = math.prod(node.input(0).shape[2:]) if node.op.startswith("Reorder") or "Normal" in node.op else 1
    return _kind(node), node.sweep(mode=mode, span=span)


def _broadcast(node: Node) -> Described:
    """The runtime works through runs in which each operand is either a vector or one value."""
    result = node.outputs[0].shape
    operands = [node.input(0), node.input(3)] if node.op.startswith("QLinear") else node.inputs
    shapes = [(1,) * (len(result) - len(each.shape)) + each.shape for each in operands]
    patterns = [(size, [shape[axis] > 1 for shape in shapes]) for axis, size in enumerate(result) if size > 1][::-1]
    run = math.prod(size for size, _ in itertools.takewhile(lambda each: each[1] == patterns[0][1], patterns))
    mode = int(bool(patterns) and not all(patterns[0][1]))
    if node.op == "Pow":  # Squares and cubes are multiplied out.
        return "Pow" if node.input(1).values not in ((2,), (3,)) else "Square", node.sweep(run=run, mode=mode)
    return _kind(node), node.sweep(run=run, mode=mode, parts=sum(each.shape == result for each in operands))


def _transpose(node: Node) -> Described:
    shape = node.input(0).shape
    order = list(node.attributes.get("perm", reversed(range(len(shape)))))
    moving = [axis for axis in order if shape[axis] > 1]
    ranks = [sorted(moving).index(axis) for axis in moving]
    blocks = [[moving[i] for i, _ in run] for _, run in itertools.groupby(enumerate(ranks), lambda n: n[1] - n[0])]
    if len(blocks) < 2:
        return "Transpose.copy", node.sweep()
    last = blocks[-1]
    stride, length = math.prod(shape[last[-1] + 1 :]), math.prod(shape[axis] for axis in last)
    moved = [axis for axis in order if (rest := [a for a in order if a != axis]) == sorted(rest)]
    mode = 0 if not moved else 1 if any(order.index(axis) < axis for axis in moved) else 2
    sizes = node.sweep(run=length, mode=mode, span=stride, parts=len(blocks))
    return f"Transpose.{'runs' if stride == 1 else 'elements'}", sizes


def _along_axis(node: Node) -> Described:
    shape = node.input(0).shape
    axis = node.attributes.get("axis", 0 if node.op.startswith("Arg") else -1) % len(shape)
    if node.op == "CumSum":
        axis = int((node.input(1).values or (-1,))[0]) % len(shape)
    inner = math.prod(shape[axis + 1 :])
    run, span = (shape[axis] * inner, 1) if "Normalization" in node.op else (shape[axis], inner)
    parts = sum(each.count > 0 for each in (*node.inputs, *node.outputs))
    return _kind(node), node.sweep(node.input(0).count, run=run, span=span, parts=parts)


def _reduce(node: Node) -> Described:
    shape = node.input(0).shape
    axes = {int(axis) % len(shape) for axis in node.attributes.get("axes") or node.input(1).values or range(len(shape))}
    groups = [list(run) for _, run in itertools.groupby([a for a, n in enumerate(shape) if n > 1], axes.__contains__)]
    is_last = bool(groups) and groups[-1][0] in axes
    run, reduced = math.prod(shape[a] for a in (groups or [[]])[-1]), math.prod(shape[a] for a in axes)
    return _kind(node), node.sweep(math.prod(shape), run=run, mode=int(is_last), span=reduced, parts=len(groups))


def _copy(node: Node) -> Described:
    """What is copied at a time is the trailing axes that stay whole, and the first one that does not."""
    pieces = node.inputs[2::3] if node.op == "QLinearConcat" else node.inputs
    source, result = pieces[0].shape, node.outputs[0].shape
    pairs = list(zip(source[::-1], result[::-1], strict=False))
    whole = [size for size, _ in itertools.takewhile(lambda pair: pair[0] == pair[1], pairs)]
    run = math.prod(whole) * (min(pairs[len(whole)]) if len(whole) < len(pairs) else 1)
    mode = node.choice("mode", "constant", "nearest", "linear") + any(step != 1 for step in node.input(4).values)
    parts = max(len(pieces) if "Concat" in node.op else 1, len(node.outputs))
    read = min(sum(each.bytes for each in pieces), sum(each.bytes for each in node.outputs))
    return _kind(node), node.sweep(read=read, run=run, mode=mode, span=math.prod(whole), parts=parts)


def _gather(node: Node) -> Described:
    table = node.input(0)
    run = math.prod(table.shape[node.attributes.get("axis", 0) % len(table.shape) + 1 :]) if node.op == "Gather" else 1
    return node.op, node.sweep(read=node.outputs[0].bytes, run=run, mode=int(table.is_constant))


def _named(
    describer: Callable[[Node], Described], names: str | Sequence[str]
) -> dict[str, Callable[[Node], Described]]:
    return dict.fromkeys(names.split() if isinstance(names, str) else names, describer)


_DESCRIBERS = {
    **_named(_convolution, "Conv FusedConv QLinearConv ConvInteger ConvTranspose"),
    **_named(_product, _PRODUCTS),
    **_named(_recurrent, "LSTM GRU RNN DynamicQuantizeLSTM"),
    **_named(_attention, "Attention MultiHeadAttention"),
    **_named(_pooling, "MaxPool AveragePool GlobalAveragePool GlobalMaxPool NhwcMaxPool"),
    **_named(_pooling, "QLinearAveragePool QLinearGlobalAveragePool"),
    **_named(_broadcast, [op for op, kind in _KINDS.items() if kind in ("Arithmetic", "Compare", "Variadic")]),
    **_named(_broadcast, "Div Pow PRelu Where QLinearAdd QLinearMul BiasGelu"),
    **_named(_along_axis, "Softmax LogSoftmax QLinearSoftmax ArgMax ArgMin TopK CumSum LayerNormalization"),
    **_named(_along_axis, "SimplifiedLayerNormalization RMSNormalization SkipLayerNormalization"),
    **_named(_reduce, [op for op in _KINDS if op.startswith("Reduce")]),
    **_named(_copy, "Concat QLinearConcat Split Slice Pad Expand Tile Resize Upsample"),
    **_named(_gather, "Gather GatherElements GatherND"),
    **_named(_fourier, "STFT DFT"),
    "Einsum": _einsum,
    "Transpose": _transpose,
}
