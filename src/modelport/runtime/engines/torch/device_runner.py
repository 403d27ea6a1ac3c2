"""Call a torch function on a device: from arrays on the host, or from tensors that are there already."""

import contextlib
import threading
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from modelport.runtime.core.admission import check_inputs
from modelport.runtime.core.draws import SEED
from modelport.runtime.core.signature import Axis, Signature
from modelport.runtime.core.tensors import Array, Tensors, outline_of
from modelport.runtime.engines.runner import GRAPHS, ROUNDED_LENGTHS, TF32, Settings
from modelport.runtime.engines.torch.device import Device, Function, allowing_tf32
from modelport.runtime.engines.torch.graphs import Graphs
from modelport.runtime.engines.torch.indices import OUTSIDE
from modelport.runtime.engines.torch.lengths import Lengths

_ALIGNMENT = 16  # In bytes. Compiled kernels take it for granted.
_REMEMBERED_SHAPES = 4096
# The switches for TF32 are the whole process's, and a graph has one set of buffers.
_ONE_AT_A_TIME = threading.Lock()


class DeviceRunner:
    """A function that `flags_indices` gives one more output, as `program.as_function` describes."""

    def __init__(
        self,
        function: Function,
        device: Device,
        signature: Signature,
        settings: Settings,
        can_capture: bool = False,
        flags_indices: bool = False,
    ) -> None:
        torch.set_num_threads(max(1, settings.threads // settings.streams))
        options = settings.options
        self._function, self._device, self._flags_indices = function, device, flags_indices
        self._names, self._tf32 = signature.input_names, bool(options.get(TF32))
        self._signature = Signature(signature.inputs, axes=dict.fromkeys(signature.axes, Axis(0)))
        self._admitted: set[tuple[Any, ...]] = set()
        can_capture &= SEED not in self._names  # A replay of fresh noise could not be checked.
        self.graphs = Graphs(function, device) if options.get(GRAPHS) and can_capture else None
        mask = options.get(ROUNDED_LENGTHS, {}).get(settings.entry)
        self._lengths = Lengths(signature, mask) if mask else None

    def __call__(self, inputs: Tensors) -> Sequence[Array]:
        given = [torch.from_numpy(np.require(inputs[name], requirements=("C", "W"))) for name in self._names]
        with self._computing():
            outputs = self._run(given, from_host=True)[0]
            staged = [self._device.host_buffer(each).copy_(each, non_blocking=True) for each in outputs]
            self._device.wait()
        # A copy, since pinned memory is scarce and the caller may keep its answers.
        return [each.clone().numpy() for each in self._checked(staged)]

    def run_tensors(self, inputs: Mapping[str, torch.Tensor]) -> Sequence[torch.Tensor]:
        with self._computing():
            outputs, are_buffers = self._run([inputs[name] for name in self._names], from_host=False)
            outputs = [each.clone() for each in outputs] if are_buffers else outputs
            self._device.wait()  # The next call may come on another stream.
            return self._checked(outputs)

    @contextlib.contextmanager
    def _computing(self) -> Iterator[None]:
        kind = self._device.kind
        with self._device.selected(), contextlib.ExitStack() as stack:
            if kind != "cpu" or self.graphs is not None:
                stack.enter_context(_ONE_AT_A_TIME)
                stack.enter_context(allowing_tf32(self._tf32))
            if torch.is_autocast_enabled(kind):
                stack.enter_context(torch.autocast(kind, enabled=False))
            # Buffers that were made in the caller's inference mode could not be written outside it.
            with torch.inference_mode(False), torch.no_grad():
                yield

    def _run(self, given: Sequence[torch.Tensor], from_host: bool) -> tuple[Sequence[torch.Tensor], bool]:
        """The outputs, and whether the next call may overwrite them."""
        self._admit(given)
        lengths = self._lengths if self.graphs is not None and self.graphs.is_in_use else None
        padded = lengths.pad(given) if lengths else given
        inputs = self._staged(padded) if from_host else padded
        replayed = None if self.graphs is None else self.graphs(inputs)
        outputs = self._function(list(map(self._dense, inputs))) if replayed is None else replayed
        return lengths.cut(outputs, given) if lengths and padded is not given else outputs, replayed is not None

    def _admit(self, given: Sequence[torch.Tensor]) -> None:
        """Ranks, dtypes and sizes that have to agree. An axis's bounds are for `load` to enforce."""
        key = tuple([(each.shape, each.dtype) for each in given])
        if key not in self._admitted:
            check_inputs(dict(zip(self._names, map(outline_of, given), strict=True)), self._signature)
            if len(self._admitted) < _REMEMBERED_SHAPES:
                self._admitted.add(key)

    def _staged(self, given: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        return [self._device.host_buffer(each).copy_(each) for each in given]

    def _dense(self, tensor: torch.Tensor) -> torch.Tensor:
        """The tensor itself, if it is on the device and laid out as a compiled package assumes."""
        tensor = tensor.to(self._device.name, non_blocking=True).resolve_conj().resolve_neg()
        is_aligned = tensor.storage_offset() * tensor.element_size() % _ALIGNMENT == 0
        return tensor if is_aligned and tensor.is_contiguous() else tensor.clone(memory_format=torch.contiguous_format)

    def _checked(self, outputs: Sequence[torch.Tensor]) -> Sequence[torch.Tensor]:
        if self._flags_indices and outputs[-1]:
            raise IndexError(OUTSIDE)
        return outputs[:-1] if self._flags_indices else outputs
