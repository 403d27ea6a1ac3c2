"""Rewrite the ONNX that OpenVINO's CPU runtime gets wrong when sizes are dynamic."""

import numpy as np
import onnx_ir as ir

from modelport.backends.onnx.graph.nodes import (
    FLOAT,
    Writer,
    attribute,
    attribute_values,
    clean,
    constant,
    dims,
    discard,
    is_op,
    operand,
    optional,
    producer,
    replace,
    rewrite,
    scalar,
    subgraphs,
)

_GATES = {"LSTM": 4, "GRU": 3, "RNN": 1}
_BY_VALUE = (
    "Identity",
    "Add",
    "Sub",
    "Mul",
    "Div",
    "Neg",
    "Abs",
    "Clip",
    "Relu",
    "Tanh",
    "Sigmoid",
    "Sqrt",
    "Exp",
    "Log",
)
_SHUT = 1e4  # What a gate is given at a padded step. Its sigmoid is then exactly 0 or 1.


def work_around_faults(model: ir.Model) -> bool:
    """Whether anything was changed."""
    layers = [node for node in model.graph.all_nodes() if is_op(node, *_GATES) and _has_lengths(node)]
    branches = [node for node in model.graph.all_nodes() if _is_cheap_branch(node)]
    count = rewrite(model, _find_masked_rows)
    for node in branches:
        _run_both_sides(node)
    for node in layers:
        _without_lengths(node)
    clean(model)
    return bool(count or layers or branches)


def _is_cheap_branch(node: ir.Node) -> bool:
    """Both sides work value by value, on floats of one shape, so running both does no harm."""
    sides = subgraphs(node) if is_op(node, "If") else []
    pairs = list(zip(*(side.outputs for side in sides), strict=True))
    is_alike = all(a.dtype == b.dtype == FLOAT and a.shape is not None and dims(a) == dims(b) for a, b in pairs)
    return bool(pairs) and is_alike and all(is_op(inner, *_BY_VALUE) for side in sides for inner in side)


def _run_both_sides(branch: ir.Node) -> None:
    """A convolution that follows a branch reads stale memory at each new size."""
    write, results = Writer(branch), []
    for side in (attribute(branch, "then_branch"), attribute(branch, "else_branch")):
        copies = {value: write.constant(value.const_value.numpy()) for value in side.initializers.values()}
        for inner in side:
            attributes = attribute_values(inner)
            copies[inner.outputs[0]] = write(inner.op_type, *(copies.get(v, v) for v in inner.inputs), **attributes)
        results.append([copies[value] for value in side.outputs])
    for old, pair in zip(branch.outputs, zip(*results, strict=True), strict=True):
        replace(old, write("Where", branch.inputs[0], *pair))
    discard(branch)


def _find_masked_rows(node: ir.Node) -> ir.Value | None:
    """The maximum of a row of -inf is the lowest finite number there."""
    top = producer(node.inputs[0], "ReduceMax") if is_op(node, "Equal") else None
    if top is None or scalar(node.inputs[1]) != -np.inf:
        return None
    write = Writer(node)
    is_open = write("Cast", write("Greater", top.inputs[0], node.inputs[1]), to=int(FLOAT))
    attributes = attribute_values(top)
    return write("Less", write("ReduceMax", is_open, *top.inputs[1:], **attributes), np.float32(0.5))


def _has_lengths(node: ir.Node) -> bool:
    is_known = constant(optional(node, 1)) is not None and not attribute(node, "layout", 0)
    return optional(node, 4) is not None and is_known and optional(node, 7) is None


def _without_lengths(node: ir.Node) -> None:
    """A recurrent layer runs on through the padding, whatever lengths it is given. Here each side runs by itself."""
    write, steps = Writer(node), operand(node, 0)
    lengths = write("Cast", operand(node, 4), to=int(ir.DataType.INT64))
    places = write("Range", np.int64(0), write("Gather", write("Shape", steps), np.int64(0)), np.int64(1))
    places = write.along("Unsqueeze", places, [1])

    def marking(operator: str, bound: ir.Value) -> ir.Value:
        return write.along("Unsqueeze", write("Cast", write(operator, places, bound), to=int(FLOAT)), [2])

    is_data, is_last = marking("Less", lengths), marking("Equal", write("Sub", lengths, np.int64(1)))
    direction = attribute(node, "direction", "forward")
    backwards = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}[direction]
    sides = []
    for side, is_backwards in enumerate(backwards):

        def turned(value: ir.Value, is_backwards: bool = is_backwards) -> ir.Value:
            return write("ReverseSequence", value, lengths, time_axis=0, batch_axis=1) if is_backwards else value

        outputs, *cell = _one_side(node, side, len(backwards), turned(steps), is_data)
        last = write.along("ReduceSum", write("Mul", outputs, is_last), [0], keepdims=1)
        sides.append([write.along("Unsqueeze", turned(write("Mul", outputs, is_data)), [1]), last, *cell])
    for number, (old, parts) in enumerate(zip(node.outputs, zip(*sides, strict=True), strict=False)):
        replace(old, write("Concat", *parts, axis=int(number == 0)))
    discard(node)


def _one_side(node: ir.Node, side: int, count: int, steps: ir.Value, is_data: ir.Value) -> list[ir.Value]:
    """Its outputs as `[steps, rows, size]`, and an LSTM's last cell state."""
    write, size, weights = Writer(node), attribute(node, "hidden_size"), np.asarray(constant(node.inputs[1]))[[side]]
    if node.op_type == "LSTM":  # One more feature shuts the input gate and opens the forget gate, so the cell stays.
        holding = np.repeat(np.float32([-_SHUT, 0, _SHUT, 0]), size).reshape(1, -1, 1)  # type: ignore[arg-type]
        weights = np.concatenate([weights, holding], -1)
        steps = write("Concat", steps, write("Sub", np.float32(1), is_data), axis=-1)
    own = [value and write("Gather", value, [side]) for value in (optional(node, index) for index in (2, 3, 5, 6))]
    settings = attribute_values(node)
    settings.pop("direction", None)
    if names := settings.get("activations"):
        settings["activations"] = list(names)[side * len(names) // count : (side + 1) * len(names) // count]
    given = (steps, weights, *own[:2], None, *own[2 : 4 if node.op_type == "LSTM" else 3])
    outputs, _, *cell = write.several(3 if node.op_type == "LSTM" else 2, node.op_type, *given, **settings)
    return [write.along("Squeeze", outputs, [1]), *cell]
