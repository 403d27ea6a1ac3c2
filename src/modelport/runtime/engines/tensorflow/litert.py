"""TensorFlow Lite files, in LiteRT on the CPU. TensorFlow itself is not needed."""

import threading
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from ai_edge_litert.interpreter import Interpreter, OpResolverType

from modelport.runtime.core.signature import Signature
from modelport.runtime.core.tensors import Array, Tensors
from modelport.runtime.engines.runner import AfterFork, Runner, Settings
from modelport.runtime.system.forks import spared_in_forks


class _Session:
    """An interpreter serves one call at a time, and is planned again whenever the inputs' shapes change."""

    def __init__(self, path: Path, signature: Signature, **options: Any) -> None:
        self.interpreter = Interpreter(str(path), **options)
        ports = self.interpreter.get_signature_runner()
        inputs, outputs = ports.get_input_details(), ports.get_output_details()
        self._inputs = {name: inputs[name]["index"] for name in signature.input_names}
        self._outputs = [outputs[name]["index"] for name in signature.output_names]
        self._shapes: list[tuple[int, ...]] = []

    def __call__(self, inputs: Tensors) -> Sequence[Array]:
        interpreter, shapes = self.interpreter, [inputs[name].shape for name in self._inputs]
        if shapes != self._shapes:
            self._shapes = []
            for index, shape in zip(self._inputs.values(), shapes, strict=True):
                interpreter.resize_tensor_input(index, shape)
            interpreter.allocate_tensors()
            self._shapes = shapes
        for name, index in self._inputs.items():
            interpreter.set_tensor(index, inputs[name])
        interpreter.invoke()
        return [np.asarray(interpreter.get_tensor(index)) for index in self._outputs]


def open_artifact(path: Path, signature: Signature, settings: Settings) -> Runner:
    def open_session() -> _Session:
        return spared_in_forks(_Session(path, signature, num_threads=max(1, settings.threads // settings.streams)))

    local = threading.local()
    local.session = open_session()

    def run(inputs: Tensors) -> Sequence[Array]:
        if not hasattr(local, "session"):
            local.session = open_session()
        outputs: Sequence[Array] = local.session(inputs)
        return outputs

    return run


def after_fork(settings: Settings) -> AfterFork:
    return "works" if settings.threads // settings.streams == 1 else "needs reopening"


def intermediates(path: Path, signature: Signature, inputs: Tensors) -> Iterable[Array]:
    plain = OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES
    session = _Session(path, signature, experimental_op_resolver_type=plain, experimental_preserve_all_tensors=True)
    session(inputs)
    for details in session.interpreter.get_tensor_details():
        try:
            array = np.asarray(session.interpreter.get_tensor(details["index"]))
        except ValueError:  # A scratch tensor has no data.
            continue
        scale, zero = details["quantization"]
        yield (array.astype(np.float32) - zero) * scale if scale else array
