"""Store weights in bf16. ONNX Runtime's CPU kernels have no bf16, so the graph widens them and computes in fp32."""

import onnx_ir as ir

from modelport.backends.onnx.graph.files import load_model, save_model
from modelport.build.core.job import Built, Job

_BF16 = ir.DataType.BFLOAT16


def run(job: Job) -> Built:
    assert job.parent is not None
    model = load_model(job.parent)
    graph, count = model.graph, 0
    for value in list(graph.initializers.values()):
        weights = value.const_value
        if weights is None or weights.dtype != ir.DataType.FLOAT or len(weights.shape) < 2 or not value.uses():
            continue
        narrow = ir.tensor(weights.numpy().astype(_BF16.numpy()), _BF16, f"{value.name}.bf16")
        stored = ir.val(narrow.name, _BF16, list(narrow.shape.numpy()), const_value=narrow)
        widen = ir.node("Cast", [stored], {"to": int(ir.DataType.FLOAT)})
        graph.register_initializer(stored)
        graph.insert_before(graph[0], widen)
        value.replace_all_uses_with(widen.outputs[0], replace_graph_outputs=True)
        widen.outputs[0].name = graph.initializers.pop(str(value.name)).name
        count += 1
    if not count:
        return Built(declined="the graph has no weight matrix")
    save_model(model, job.target)
    return Built(f"{count} weights stored in bf16")
