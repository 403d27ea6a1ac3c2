"""A SavedModel to one whose subgraphs are TensorRT engines, built ahead for a range of shapes."""

from collections.abc import Iterator

import tensorflow as tf

from modelport.build.core.job import Built, Job
from modelport.runtime.core.errors import StepError
from modelport.runtime.core.size_ranges import resized, shapes_at
from modelport.runtime.core.tensors import Tensors, read_case
from modelport.runtime.engines.tensorflow.tf_trt import allow_tf32, gpu_library


def run(job: Job) -> Built:
    """By entry, `options["profile"]` has each axis's three sizes."""
    library, precision = gpu_library(), job.options["precision"]
    allow_tf32(precision)
    workspace = job.options.get("workspace")
    converter = tf.experimental.tensorrt.Converter(
        input_saved_model_dir=str(job.parent),
        precision_mode="FP16" if precision == "fp16" else "FP32",
        use_calibration=False,
        use_dynamic_shape=True,
        dynamic_shape_profile_strategy="Range",
        **({"max_workspace_size_bytes": workspace} if workspace else {}),
    )
    graph = converter.convert().graph.as_graph_def()
    nodes = [*graph.node, *(node for function in graph.library.function for node in function.node_def)]
    if not (engines := sum(node.op == "TRTEngineOp" for node in nodes)):
        raise StepError("TF-TRT found no subgraph that TensorRT can run\n  Use --to trt, or --to tf-savedmodel.")
    shapes, example = shapes_at(job.signature, job.options["profile"][job.entry]), read_case(job.examples[0]).inputs

    def calls() -> Iterator[Tensors]:
        """The converter takes its profile from the shapes that it sees."""
        for point in (1, 0, 2):
            yield resized(example, {name: each[point] for name, each in shapes.items()})

    converter.build(input_fn=calls)
    converter.save(str(job.target))
    # An engine that fails to build is only logged, and its subgraph then runs in TensorFlow.
    saved = [path for path in job.target.glob("assets/trt-serialized-engine.*") if path.stat().st_size]
    if not saved:
        raise StepError("TensorRT built none of the engines; -v shows why\n  Raise --workspace, or use --to trt.")
    return Built(f"{library}, {len(saved)} of {engines} subgraphs as engines")
