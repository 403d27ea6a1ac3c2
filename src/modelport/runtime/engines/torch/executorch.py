"""ExecuTorch's .pte files, in its own runtime."""

import sys
import threading
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from modelport.runtime.core.errors import StepError
from modelport.runtime.core.signature import Signature
from modelport.runtime.core.tensors import Array, Tensors
from modelport.runtime.engines.runner import AfterFork, Runner, Settings
from modelport.runtime.engines.torch.call import to_array, to_tensor

# A method works in one block of memory, and XNNPACK shares its own among all the programs of a process.
_ONE_AT_A_TIME = threading.Lock()


def open_artifact(path: Path, signature: Signature, settings: Settings) -> Runner:
    with _ONE_AT_A_TIME:
        method = _runtime(settings.threads).load_program(path).load_method("forward")

    def run(inputs: Tensors) -> Sequence[Array]:
        tensors = [to_tensor(inputs[name]) for name in signature.input_names]
        with _ONE_AT_A_TIME:
            return [to_array(output) for output in method.execute(tensors)]

    return run


def _runtime(threads: int) -> Any:
    """A process has one pool of threads. It can be replaced only before any program holds on to it."""
    is_first = "executorch.extension.pybindings.portable_lib" not in sys.modules
    from executorch.extension.pybindings import portable_lib
    from executorch.runtime import Runtime

    if is_first:
        portable_lib._unsafe_reset_threadpool(threads)
    return Runtime.get()


def after_fork(settings: Settings) -> AfterFork:
    return "needs a new process"


def intermediates(path: Path, signature: Signature, inputs: Tensors) -> Iterable[Array]:
    raise StepError("XNNPACK does not show the tensors inside its parts")
