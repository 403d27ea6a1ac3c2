"""An NVIDIA GPU as the device. Nothing else that runs a PyTorch artifact needs a GPU to be tested."""

import contextlib
from collections.abc import Sequence
from typing import Any

import torch

from modelport.runtime.core.errors import InputError
from modelport.runtime.engines.torch.device import Captured, Device, Function


def gpu_library() -> str:
    if not torch.cuda.is_available():
        why = "cannot use this machine's GPU or driver" if torch.version.cuda else "was built without CUDA"
        raise InputError(f"PyTorch {torch.__version__} {why}. Install a build of it for the driver's CUDA.")
    return f"PyTorch {torch.__version__}"


class Cuda(Device):
    kind = "cuda"

    def __init__(self) -> None:
        gpu_library()
        self.name = f"cuda:{torch.cuda.current_device()}"
        self._stream = torch.cuda.Stream()
        self._pool = torch.cuda.graph_pool_handle()  # Graphs take turns, so they can share their scratch memory.

    def selected(self) -> contextlib.AbstractContextManager[object]:
        return torch.cuda.device(self.name)

    def describe(self) -> str:
        return f"{torch.cuda.get_device_name()} {torch.cuda.get_device_capability()}, {super().describe()}"

    def host_buffer(self, like: torch.Tensor) -> torch.Tensor:
        """torch keeps a pool of pinned memory, and reuses a block only once its copies are done."""
        return torch.empty(like.shape, dtype=like.dtype, pin_memory=True)

    def wait(self) -> None:
        torch.cuda.current_stream().synchronize()

    def open_package(self, library: str, folder: str, streams: int) -> Function:
        """Unless it is single-threaded, the package queries events, which a capture forbids."""
        runners: Any = torch._C._aoti
        run: Function = runners.AOTIModelContainerRunnerCuda(library, 1, self.name, folder, True).run
        return run

    def capture(self, function: Function, inputs: Sequence[torch.Tensor]) -> Captured:
        graph = torch.cuda.CUDAGraph()
        self._stream.wait_stream(torch.cuda.current_stream())
        # It also puts the caller's stream back where ending a failed capture raises.
        with torch.cuda.stream(self._stream):
            function(inputs)  # Libraries allocate their workspaces at the first call on a stream.
            with torch.cuda.graph(graph, self._pool, self._stream, capture_error_mode="thread_local"):
                outputs = function(inputs)
        return graph.replay, outputs
