"""Make an ONNX graph's random draws follow a seed, as `core.draws` describes."""

from collections.abc import Callable

import numpy as np
import onnx_ir as ir

from modelport.backends.onnx.graph.nodes import FLOAT, Writer, attribute, clean, is_op, operand, opset, rewrite
from modelport.runtime.core.draws import PERIOD, SEED, SEED_STEP, Distribution, table

_DRAWS = ("RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike", "Bernoulli")
_APART = 1543  # How far along the table each draw starts after the one before.


def draws_noise(model: ir.Model) -> bool:
    return any(is_op(node, *_DRAWS) for node in model.graph.all_nodes())


def seed_draws(model: ir.Model) -> None:
    """A graph that has the seed already is left as it is."""
    if any(value.name == SEED for value in model.graph.inputs):
        return
    model.graph.inputs.append(seed := ir.val(SEED, ir.DataType.INT64, []))
    numbers = {node: n for n, node in enumerate(each for each in model.graph.all_nodes() if is_op(each, *_DRAWS))}
    rewrite(model, lambda node: _seeded(node, seed, numbers[node]) if node in numbers else None)
    clean(model)


def _seeded(node: ir.Node, seed: ir.Value, number: int) -> ir.Value:
    write = Writer(node)
    shape = write("Shape", operand(node, 0)) if node.inputs else write.constant(attribute(node, "shape"))
    zeros = write("ConstantOfShape", shape)

    def noise(distribution: Distribution) -> ir.Value:
        count, period = write("Reshape", write("Size", zeros), [1]), write.constant([PERIOD])
        start = write("Mod", write("Add", write("Mul", seed, [SEED_STEP]), [number * _APART]), period)
        repeated = write("Tile", table(distribution), write("Add", write("Div", count, period), [2]))
        cut = write("Slice", repeated, start, write("Add", start, count))
        shared = write("Reshape", cut, shape, **({"allowzero": 1} if opset(node) >= 14 else {}))
        own_seed = {"seed": attribute(node, "seed")} if "seed" in node.attributes else {}
        own = write(f"Random{distribution.capitalize()}Like", zeros, **own_seed)
        return write("Where", write("Cast", seed, to=int(ir.DataType.BOOL)), shared, own)

    drawn = _from_standard(node, write, noise)
    like = operand(node, 0).dtype if node.inputs else FLOAT
    if (dtype := attribute(node, "dtype", like)) is None:
        return write("CastLike", drawn, operand(node, 0)) if opset(node) >= 15 else drawn
    return write("Cast", drawn, to=int(dtype))


def _from_standard(node: ir.Node, write: Writer, noise: Callable[[Distribution], ir.Value]) -> ir.Value:
    if node.op_type == "Bernoulli":
        return write("Less", noise("uniform"), write("Cast", operand(node, 0), to=int(FLOAT)))
    if "Normal" in node.op_type:
        drawn, start, width = noise("normal"), attribute(node, "mean", 0.0), attribute(node, "scale", 1.0)
    else:
        drawn, start = noise("uniform"), attribute(node, "low", 0.0)
        width = attribute(node, "high", 1.0) - start
    return write("Add", write("Mul", drawn, np.float32(width)), np.float32(start))
