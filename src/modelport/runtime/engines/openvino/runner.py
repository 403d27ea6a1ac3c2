"""OpenVINO IR, on the CPU."""

import functools
import threading
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import openvino

from modelport.runtime.core.signature import Signature
from modelport.runtime.core.tensors import Array, Tensors
from modelport.runtime.engines.openvino.kernel_cache import kernels_to_keep
from modelport.runtime.engines.runner import AfterFork, Runner, Settings
from modelport.runtime.system.forks import imported_before_fork, never_destroy, spared_in_forks

_PROFILED_RUNS = 5


def open_artifact(path: Path, signature: Signature, settings: Settings) -> Runner:
    _anchor()
    return _compile(openvino.Core().read_model(path), signature, settings)


@functools.cache
def _anchor() -> object:
    """A model that a forked child keeps. With none left, OpenVINO ends its threads, and aborts on the parent's."""
    port = openvino.op.Parameter(openvino.Type.f32, openvino.Shape([1]))
    anchor = spared_in_forks(compile_model(openvino.Model([port], [port]), Settings(threads=1)))
    if imported_before_fork("openvino"):
        never_destroy(anchor)
    return anchor


def after_fork(settings: Settings) -> AfterFork:
    """A single stream runs in the calling thread. Several have threads of their own."""
    return "works" if settings.streams == 1 else "needs reopening"


def intermediates(path: Path, signature: Signature, inputs: Tensors) -> Iterable[Array]:
    model = openvino.Core().read_model(path)
    for node in model.get_ordered_ops():
        if node.get_type_name() not in ("Constant", "Parameter", "Result"):
            model.add_outputs([port for port in node.outputs() if port.get_element_type().is_real()])
    return _compile(model, signature, Settings(threads=1))(inputs)


def time_operators(path: Path, inputs: Tensors, settings: Settings) -> dict[str, float]:
    """Milliseconds in each type of operator, after OpenVINO's own fusions."""
    compiled = compile_model(path, settings, PERF_COUNT="YES")
    request = compiled.create_infer_request()
    for _ in range(_PROFILED_RUNS):
        request.infer(feeds(compiled, inputs))
    times: dict[str, float] = defaultdict(float)
    for node in request.profiling_info:
        times[node.node_type] += 1000 * node.real_time.total_seconds()
    return {name: time for name, time in times.items() if time}


def compile_model(model: Any, settings: Settings, **more: str) -> Any:
    properties = {
        # Left alone, OpenVINO computes in bf16 or fp16 wherever the CPU has them.
        "INFERENCE_PRECISION_HINT": settings.options.get("compute", "f32"),
        "PERFORMANCE_HINT": "LATENCY" if settings.streams == 1 else "THROUGHPUT",
        "NUM_STREAMS": str(settings.streams),
        "INFERENCE_NUM_THREADS": str(settings.threads),
    }
    return openvino.Core().compile_model(model, "CPU", properties | more)


def feeds(model: Any, inputs: Tensors) -> Tensors:
    """The inputs that the model still has."""
    return {name: array for name, array in inputs.items() if any(name in port.get_names() for port in model.inputs)}


def _compile(model: Any, signature: Signature, settings: Settings) -> Runner:
    specs = {spec.name: spec for spec in signature.inputs}
    # A tensor can have several names, and the one that OpenVINO shows first need not be ours.
    names = [next(name for name in specs if name in port.get_names()) for port in model.inputs]
    if settings.sizes:
        shapes = [[settings.sizes.get(a, -1) if isinstance(a, str) else a for a in specs[n].shape] for n in names]
        model.reshape({index: openvino.PartialShape(shape) for index, shape in enumerate(shapes)})
    compile_anew = functools.partial(
        compile_model, model, settings, CPU_RUNTIME_CACHE_CAPACITY=str(kernels_to_keep(model))
    )
    compiled = compile_anew()
    local = threading.local()  # A request serves one call at a time.

    def run(inputs: Tensors) -> Sequence[Array]:
        nonlocal compiled
        if getattr(local, "compiled", None) is not compiled:
            local.compiled = compiled
            local.request = spared_in_forks(local.compiled.create_infer_request())
        tensors = {index: _as_tensor(inputs[name]) for index, name in enumerate(names)}
        try:
            outputs: tuple[Array, ...] = local.request.infer(tensors).to_tuple()
        except RuntimeError:
            # A call that fails midway leaves its shapes in the compiled model, and the next good one would fail too.
            compiled = compile_anew()
            raise
        return outputs

    return run


def _as_tensor(array: Array) -> Any:
    if array.ndim and array.flags.carray:
        return openvino.Tensor(array, shared_memory=True)
    return openvino.Tensor(np.array(array, order="C"))
