"""Small ONNX models, for tests that need a source but no framework."""

import numpy as np
import onnx
from onnx import helper, numpy_helper


def graph_model(nodes, inputs, weights, outputs=("y",), domains=()):
    graph = helper.make_graph(
        nodes,
        "tiny",
        [helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, shape) for name, shape in inputs.items()],
        [helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None) for name in outputs],
        [numpy_helper.from_array(np.asarray(array), name) for name, array in weights.items()],
    )
    opsets = [helper.make_opsetid("", 18), *(helper.make_opsetid(domain, 1) for domain in domains)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=8)


def weight(*shape, seed=0):
    return (np.random.default_rng(seed).standard_normal(shape) / np.sqrt(np.prod(shape[1:]) or 1)).astype(np.float32)


def linear(path, seed=0, width=4, name="x", output="y", batch="batch", detour=0):
    """y = x @ weight. A `detour` is so many products that change nothing, and only take time."""
    nodes, source = [], name
    for step in range(detour):
        nodes += [helper.make_node("MatMul", [source, "out"], [f"wide{step}"])]
        nodes += [helper.make_node("MatMul", [f"wide{step}", "back"], [source := f"narrow{step}"])]
    nodes.append(helper.make_node("MatMul", [source, "w"], [output]))
    wide = np.eye(width, 1 << 16, dtype=np.float32)
    weights = {"w": weight(width, width, seed=seed)} | ({"out": wide, "back": wide.T.copy()} if detour else {})
    onnx.save(graph_model(nodes, {name: [batch, width]}, weights, (output,)), path)
    return path


def convolutional(size="size"):
    nodes = [
        helper.make_node("Conv", ["x", "first"], ["a"], "first", pads=[1] * 4),
        helper.make_node("BatchNormalization", ["a", "ones", "ones", "ones", "ones"], ["b"]),
        helper.make_node("Relu", ["b"], ["c"]),
        helper.make_node("Conv", ["c", "second"], ["y"], "second", pads=[1] * 4, strides=[2, 2], group=32),
    ]
    weights = {"first": weight(32, 16, 3, 3), "second": weight(32, 1, 3, 3), "ones": np.ones(32, np.float32)}
    return graph_model(nodes, {"x": ["batch", 16, size, size]}, weights)
