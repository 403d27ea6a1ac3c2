"""A CUDA graph for each shape of the inputs, up to a limit. Replaying one saves launching its kernels one by one."""

import warnings
from collections import Counter, OrderedDict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import torch

from modelport.runtime.core.errors import first_line
from modelport.runtime.engines.torch.device import Device, Function

_Shapes: TypeAlias = tuple[torch.Size, ...]

MOST_GRAPHS = 64
CALLS_TO_REPLACE = 8  # A capture costs several calls, so one in a full table is only for a shape that recurs.
_MOST_COUNTED = 1024
_MOST_BYTES = 32 << 20  # Of one graph's inputs and outputs. Beside kernels of that size, a launch costs nothing.
_ROUNDING = 1e-2  # Of the largest value. A replay that has gone wrong gives stale values, and is off by far more.


@dataclass(frozen=True)
class _Graph:
    inputs: Sequence[torch.Tensor]
    replay: Callable[[], None]
    outputs: Sequence[torch.Tensor]

    def __call__(self, inputs: Sequence[torch.Tensor]) -> Sequence[torch.Tensor]:
        for buffer, given in zip(self.inputs, inputs, strict=True):
            buffer.copy_(given, non_blocking=True)
        self.replay()
        return self.outputs


class Graphs:
    """One thread at a time may use it. After a capture fails, no other is tried."""

    def __init__(self, function: Function, device: Device) -> None:
        self._function, self._device = function, device
        self._graphs = OrderedDict[_Shapes, _Graph]()  # The one that was used longest ago comes first.
        self._calls = Counter[_Shapes]()
        self._too_large: set[_Shapes] = set()
        self._has_failed = False

    def __len__(self) -> int:
        return len(self._graphs)

    @property
    def is_in_use(self) -> bool:
        return bool(self._graphs) or not self._has_failed

    def __call__(self, inputs: Sequence[torch.Tensor]) -> Sequence[torch.Tensor] | None:
        """Outputs that last until the next call, or None where these shapes get no graph."""
        shapes = tuple([each.shape for each in inputs])
        if graph := self._graphs.get(shapes):
            self._graphs.move_to_end(shapes)
            return graph(inputs)
        if not self._is_worth_capturing(shapes):
            return None
        # What the function itself raises is the caller's to see, and is no failure to capture.
        expected = self._function(self._copies(inputs))
        if sum(each.nbytes for each in (*inputs, *expected)) > _MOST_BYTES:
            self._too_large.add(shapes)
            return expected
        try:
            graph = self._graphs[shapes] = self._capture(inputs, expected)
        except Exception as error:
            self._has_failed = True
            warnings.warn(f"The model runs without new CUDA graphs: {first_line(error)}", stacklevel=2)
            return expected
        if len(self._graphs) > MOST_GRAPHS:
            self._graphs.popitem(last=False)
        return graph.outputs

    def _is_worth_capturing(self, shapes: _Shapes) -> bool:
        if len(self._calls) + len(self._too_large) > _MOST_COUNTED:
            self._calls.clear()
            self._too_large.clear()
        if self._has_failed or shapes in self._too_large or any(0 in each for each in shapes):
            return False
        self._calls[shapes] += 1
        if len(self._graphs) >= MOST_GRAPHS and self._calls[shapes] < CALLS_TO_REPLACE:
            return False
        self._calls.clear()  # So that many shapes which are all as common replace each other seldom.
        return True

    def _copies(self, inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        return [each.to(self._device.name, copy=True, memory_format=torch.contiguous_format) for each in inputs]

    def _capture(self, inputs: Sequence[torch.Tensor], expected: Sequence[torch.Tensor]) -> _Graph:
        buffers = self._copies(inputs)
        graph = _Graph(buffers, *self._device.capture(self._function, buffers))
        if not all(map(_is_close, graph(inputs), expected)):
            raise ValueError("a replay gives another answer than the call itself")
        return graph


def _is_close(got: torch.Tensor, expected: torch.Tensor) -> bool:
    if not (expected.is_floating_point() or expected.is_complex()) or not expected.numel():
        return torch.equal(got, expected)
    largest = float(expected.abs().nan_to_num(0, 0).max())
    return torch.allclose(got, expected, rtol=0, atol=_ROUNDING * largest, equal_nan=True)
