"""TensorRT plans, for TensorRT 10 and 11."""

from __future__ import annotations

import collections
import functools
import queue
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tensorrt as trt

from modelport.runtime.core.errors import InputError, StepError
from modelport.runtime.core.signature import Signature
from modelport.runtime.core.tensors import Array, Tensors
from modelport.runtime.engines.runner import Runner, Settings
from modelport.runtime.engines.tensorrt.cuda_memory import Buffer, CudaStream, host_array
from modelport.runtime.engines.tensorrt.plan_ports import Port, Ports, read_ports
from modelport.runtime.system.gpu import require_gpu

_OLDEST = 10


class Log(trt.ILogger):  # type: ignore[misc]
    """TensorRT's logger. A call that fails returns None or False, and says why only here."""

    def __init__(self) -> None:
        trt.ILogger.__init__(self)
        self._errors: collections.deque[str] = collections.deque(maxlen=32)

    def log(self, severity: Any, message: str) -> None:
        if severity in (trt.ILogger.Severity.INTERNAL_ERROR, trt.ILogger.Severity.ERROR):
            self._errors.append(message)

    def reason(self) -> str:
        """The first error since this was last asked: later ones follow from it."""
        errors = self._errors.copy()
        self._errors.clear()
        return " ".join(errors[0].split())[:400] if errors else "it gave no reason"


@functools.cache
def the_log() -> Log:
    """TensorRT keeps the first logger that it is given for the life of the process."""
    log = Log()
    trt.init_libnvinfer_plugins(log, "")
    return log


def gpu_library() -> str:
    require_gpu("TensorRT")
    if int(trt.__version__.partition(".")[0]) < _OLDEST:
        raise InputError(f"TensorRT {trt.__version__} is too old. Install TensorRT {_OLDEST} or later.")
    try:
        CudaStream()
    except StepError as error:
        raise InputError(f"{error}. Install the tensorrt and cuda-bindings builds for this driver's CUDA.") from None
    return f"TensorRT {trt.__version__}"


def load_engine(plan: Any) -> Any:
    """None if this TensorRT or this GPU is not the one that built it. The engine keeps its runtime alive."""
    return trt.Runtime(the_log()).deserialize_cuda_engine(plan)


def open_artifact(path: Path, signature: Signature, settings: Settings) -> Runner:
    library, ports = gpu_library(), read_ports(path)
    engine = load_engine(path.read_bytes())
    if engine is None:
        raise InputError(
            f"{library} cannot open {path.name}, which was built by {settings.options.get('built_by', 'another')}: "
            f"{the_log().reason()}. Build the plan again on this machine."
        )
    # A context serves one call at a time and holds its own activations, so further callers wait for one.
    idle: queue.SimpleQueue[_Context] = queue.SimpleQueue()
    for _ in range(settings.streams):
        idle.put(_Context(engine, ports))

    def run(inputs: Tensors) -> Sequence[Array]:
        context = idle.get()
        try:
            outputs = context.run(inputs)
        finally:
            idle.put(context)
        # TensorRT has no float64, and computes such a tensor in float32.
        return [array.astype(spec.dtype, copy=False) for array, spec in zip(outputs, signature.outputs, strict=True)]

    return run


def intermediates(path: Path, signature: Signature, inputs: Tensors) -> Iterable[Array]:
    raise InputError("A TensorRT plan keeps no intermediate tensors. Look inside the onnx artifact instead.")


class _Outputs(trt.IOutputAllocator):  # type: ignore[misc]
    """TensorRT asks for each output's memory during the call, since its size may depend on the data."""

    def __init__(self) -> None:
        trt.IOutputAllocator.__init__(self)
        self.buffers: dict[str, Buffer] = collections.defaultdict(Buffer)
        self.shapes: dict[str, tuple[int, ...]] = {}

    def reallocate_output(self, name: str, memory: int, size: int, alignment: int) -> int:
        return self.buffers[name].reserve(size)

    def reallocate_output_async(self, name: str, memory: int, size: int, alignment: int, stream: int) -> int:
        return self.buffers[name].reserve(size)

    def notify_shape(self, name: str, shape: Any) -> None:
        self.shapes[name] = tuple(shape)


class _Context:
    def __init__(self, engine: Any, ports: Ports) -> None:
        self._context = engine.create_execution_context()
        if self._context is None:
            raise StepError(f"TensorRT cannot make a context, perhaps for lack of GPU memory: {the_log().reason()}")
        self._ports, self._stream, self._outputs = ports, CudaStream(), _Outputs()
        self._inputs = {port.name: Buffer() for port in ports.inputs}
        names = [port.name for port in (*ports.inputs, *ports.outputs)]
        self._on_host = {name for name in names if engine.get_tensor_location(name) == trt.TensorLocation.HOST}
        for port in ports.outputs:
            if port.name not in self._on_host:
                _succeeded(self._context.set_output_allocator(port.name, self._outputs), f'output "{port.name}"')

    def run(self, inputs: Tensors) -> list[Array]:
        context, stream = self._context, self._stream
        stream.select_device()
        held: Tensors = {}  # Host memory that the stream may use until it is waited for.
        try:
            for port in self._ports.inputs:
                held[port.name] = self._bind(port, inputs[port.name])
            for port in self._ports.outputs:
                if port.name in self._on_host:
                    held[port.name] = host_array(tuple(context.get_tensor_shape(port.name)), port.dtype)
                    _succeeded(context.set_tensor_address(port.name, held[port.name].ctypes.data), f'"{port.name}"')
            self._outputs.shapes.clear()
            _succeeded(context.execute_async_v3(stream.handle), "the call")
            for port in self._ports.outputs:
                if port.name not in self._on_host:
                    shape = self._outputs.shapes.get(port.name)
                    shape = tuple(context.get_tensor_shape(port.name)) if shape is None else shape
                    held[port.name] = np.empty(shape, port.dtype)
                    stream.download(self._outputs.buffers[port.name].address, held[port.name])
        finally:
            stream.wait()
        return [held[port.name] for port in self._ports.outputs]

    def _bind(self, port: Port, given: Array) -> Array:
        if port.low and not np.all((port.low <= given.ravel()) & (given.ravel() <= port.high)):
            raise InputError(
                f'input "{port.name}" is {given.tolist()}, but it decides shapes, and this plan was built for '
                f"{list(port.low)} to {list(port.high)}. Build it again with a sample that has this value."
            )
        if port.name in self._on_host:
            array = host_array(given.shape, port.dtype)
            array[...] = given
            address = array.ctypes.data
        else:
            array = np.asarray(given, port.dtype, order="C")
            address = self._inputs[port.name].reserve(array.nbytes)
            self._stream.upload(array, address)
        if -1 in port.shape:
            _succeeded(self._context.set_input_shape(port.name, array.shape), f'input "{port.name}"')
        _succeeded(self._context.set_tensor_address(port.name, address), f'input "{port.name}"')
        return array


def _succeeded(result: bool, what: str) -> None:
    if not result:
        raise RuntimeError(f"TensorRT refuses {what}: {the_log().reason()}")
