"""ONNX to a TensorRT plan.

The network is strongly typed, as every one is in TensorRT 11: it computes in the types that the graph has.
"""

from pathlib import Path
from typing import Any

import numpy as np
import tensorrt as trt

from modelport.backends.onnx.graph.files import without_seed_default
from modelport.build.core.job import Built, Job
from modelport.runtime.core.errors import StepError
from modelport.runtime.core.size_ranges import shapes_at
from modelport.runtime.engines.tensorrt.plan_ports import Port, Ports, write_ports
from modelport.runtime.engines.tensorrt.runner import gpu_library, load_engine, the_log


def run(job: Job) -> Built:
    """By entry, `options["profile"]` has each axis's three sizes, and `options["values"]` those of small inputs."""
    assert job.parent is not None
    library, builder = gpu_library(), trt.Builder(the_log())
    network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    parser = trt.OnnxParser(network, the_log())  # It owns the weights, so it has to outlive the build.
    _parse(parser, job.parent)
    config = builder.create_builder_config()
    tf32 = job.options["precision"] == "tf32"
    if tf32:
        config.set_flag(trt.BuilderFlag.TF32)
    else:
        config.clear_flag(trt.BuilderFlag.TF32)  # It is on by default, and keeps only 10 bits of each factor.
    if workspace := job.options.get("workspace"):
        config.set_memory_pool_limit(trt.MemoryPoolType.WORKSPACE, workspace)
    profile = builder.create_optimization_profile()
    values = _fill_profile(profile, network, job)
    if config.add_optimization_profile(profile) < 0:
        raise StepError(f"TensorRT refuses the shape profile: {the_log().reason()}")
    plan = builder.build_serialized_network(network, config)
    engine = None if plan is None else load_engine(plan)
    if engine is None:
        raise StepError(
            f"TensorRT cannot build the graph: {the_log().reason()}\n"
            "  Raise --workspace, narrow the axes with --dynamic or --max-batch-size, or use --to onnx."
        )
    outputs = [network.get_output(index).name for index in range(network.num_outputs)]
    taken = {network.get_input(index).name for index in range(network.num_inputs)}
    ports = Ports(
        tuple(_port(engine, name, values.get(name)) for name in job.signature.input_names if name in taken),
        tuple(_port(engine, name, None) for name in outputs),
    )
    with job.target.open("wb") as file:
        file.write(plan)
    write_ports(job.target, ports)
    return Built(f"{library}, TF32 {'on' if tf32 else 'off'}")


def _parse(parser: Any, path: Path) -> None:
    if parser.parse(without_seed_default(path), str(path)):  # With the path, it finds the weights beside it.
        return
    reason = the_log().reason()
    if parser.num_errors:
        error = parser.get_error(0)
        reason = f'{error.node_operator()} "{error.node_name()}": {" ".join(error.desc().split())[:300]}'
    raise StepError(f"TensorRT cannot read the graph: {reason}\n  Use --to onnx, or another --opset.")


def _fill_profile(profile: Any, network: Any, job: Job) -> dict[str, list[list[int]]]:
    """Returns the least, tuned and largest values of the inputs that decide shapes."""
    shapes = shapes_at(job.signature, job.options["profile"][job.entry])
    known, values = job.options["values"][job.entry], {}
    for tensor in map(network.get_input, range(network.num_inputs)):
        if tensor.is_shape_tensor:
            if tensor.name not in known:
                raise StepError(
                    f'the values of input "{tensor.name}" decide shapes, which TensorRT allows only for a few '
                    "integers of fixed count\n  Fix its shape with --static, or use --to onnx."
                )
            values[tensor.name] = known[tensor.name]
            profile.set_shape_input(tensor.name, *known[tensor.name])
        elif -1 in tuple(tensor.shape):
            profile.set_shape(tensor.name, *shapes[tensor.name])
    return values


def _port(engine: Any, name: str, values: list[list[int]] | None) -> Port:
    dtype = np.dtype(trt.nptype(engine.get_tensor_dtype(name))).name
    port = name, dtype, tuple(engine.get_tensor_shape(name))
    bounds = (tuple(values[0]), tuple(values[2])) if values else ((), ())
    return Port(*port, engine.is_shape_inference_io(name), *bounds)
