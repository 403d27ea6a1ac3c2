"""What a runner asks of the device that it computes on. This one is the CPU, and `cuda.py` has the GPU."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

import torch

from modelport.runtime.engines.table import resolve
from modelport.runtime.system.cpu import this_cpu

Function: TypeAlias = Callable[[Sequence[torch.Tensor]], Sequence[torch.Tensor]]
Captured: TypeAlias = tuple[Callable[[], None], Sequence[torch.Tensor]]  # How to replay, and the outputs that it fills.


class Device:
    kind = name = "cpu"  # A GPU's name has its index too, as its tensors' device has.

    def selected(self) -> contextlib.AbstractContextManager[object]:
        """While this lasts, it is the calling thread's current device."""
        return contextlib.nullcontext()

    def describe(self) -> str:
        """All that a compiled package depends on."""
        return str(this_cpu())

    def host_buffer(self, like: torch.Tensor) -> torch.Tensor:
        """Dense memory on the host, for copies to and from the device."""
        return torch.empty(like.shape, dtype=like.dtype)

    def wait(self) -> None:
        """Return once the work that was queued is done."""

    def open_package(self, library: str, folder: str, streams: int) -> Function:
        runners: Any = torch._C._aoti
        run: Function = runners.AOTIModelContainerRunnerCpu(library, streams).run
        return run

    def capture(self, function: Function, inputs: Sequence[torch.Tensor]) -> Captured:
        """A CPU has no graphs, so a replay calls the function again, between the same buffers."""
        outputs = [each.clone() for each in function(inputs)]

        def replay() -> None:
            for output, result in zip(outputs, function(inputs), strict=True):
                output.copy_(result)

        return replay, outputs


def open_device(name: str) -> Device:
    device: Device = resolve("modelport.runtime.engines.torch.cuda:Cuda")() if name == "cuda" else Device()
    return device


@contextlib.contextmanager
def allowing_tf32(is_allowed: bool) -> Iterator[None]:
    """The switches are the whole process's, and cuDNN's is on by default.

    torch has older ones and newer ones, and raises where they disagree. Setting an older one sets both.
    """
    backends: Any = torch.backends
    newer = (backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn, backends.mkldnn.matmul)
    with contextlib.ExitStack() as undo:
        for switch in newer:
            undo.callback(setattr, switch, "fp32_precision", switch.fp32_precision)
        with contextlib.suppress(RuntimeError):  # The caller uses the newer ones.
            undo.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
        with contextlib.suppress(RuntimeError):
            undo.callback(setattr, backends.cudnn, "allow_tf32", backends.cudnn.allow_tf32)
        backends.cuda.matmul.allow_tf32 = backends.cudnn.allow_tf32 = is_allowed
        if not is_allowed:  # They would otherwise follow a switch for all of torch.
            for switch in newer:
                switch.fp32_precision = "ieee"
        yield
