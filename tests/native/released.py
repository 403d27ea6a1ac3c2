"""A model with a node of each operator, whose operands and answers are constants. `python released.py FILE` writes one.

It leaves out the operators that the files beside it hold. A file that was released must never be written again.
"""

import os
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import onnx_ir as ir

from modelport.backends.onnx.graph.nodes import Writer, clean
from modelport.backends.onnx.kernels.functions.define import define_functions
from modelport.runtime.engines.onnx.kernels import DOMAIN
from modelport.runtime.engines.onnx.runner import open_session
from modelport.runtime.engines.runner import KERNELS, Settings
from tests.native.draws import random_nodes, references
from tests.native.nodes import Node, assert_agrees


def write(path):
    smallest, held = (
        {},
        {name for file in Path(path).parent.glob("version-*.onnx") for name in replay(file, "portable")},
    )
    for node, outputs in sorted(zip(random_nodes(), references(), strict=True), key=lambda pair: -bytes_of(*pair)):
        is_new = node.operator not in held
        if (
            is_new
            and node.is_finite
            and outputs[0].size >= 24
            and node.inputs[0].shape[-1] > 4
            and np.isfinite(outputs[0]).all()
        ):
            smallest[node.operator] = node, outputs
    end = ir.node("Identity", [])
    graph = ir.Graph([], [], nodes=[end], opset_imports={"": 18}, name="released")
    add = Writer(end)
    for name, (node, outputs) in sorted(smallest.items()):
        results = add.several(node.outputs, f"{DOMAIN}.{name}", *node.inputs, **node.attributes)
        for number, (result, expected) in enumerate(zip(results, outputs, strict=True)):
            pair = [add("Cast", each, to=int(ir.DataType.FLOAT)) for each in (result, expected)]
            for value, role in zip(pair, ("got", "expected"), strict=True):
                value.name, value.dtype = f"{name}.{number}.{role}", ir.DataType.FLOAT
            graph.outputs.extend(pair)
    graph.remove(end)
    model = ir.Model(graph, ir_version=10)
    clean(model)
    define_functions(model)
    ir.save(model, path)


def bytes_of(node, outputs):
    return sum(array.nbytes for array in (*node.inputs, *outputs))


def replay(file, path):
    with mock.patch.dict(os.environ, MODELPORT_KERNELS=path or "off"):
        session = open_session(file, Settings(1, options={KERNELS: bool(path), "literal": True}))
    results = session.run(None, {})
    for output, got, expected in zip(session.get_outputs()[::2], results[::2], results[1::2], strict=True):
        assert_agrees(Node(output.name.partition(".")[0], [], {}), [got], [expected])
    return {output.name.partition(".")[0] for output in session.get_outputs()}


if __name__ == "__main__":
    write(sys.argv[1])
