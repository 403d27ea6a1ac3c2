"""One callable of a PyTorch model, with all that a search asks of it besides its answers."""

import contextlib
import copy
import dataclasses
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from modelport.backends.torch.source.call import TorchCall, reference_mode
from modelport.backends.torch.source.copies import light_copy, moved_values
from modelport.backends.torch.source.devices import CPU
from modelport.backends.torch.source.diagnose.behaviour import (
    check_repeatable,
    check_unchanged,
    describe_fast_path,
    is_defined_at,
)
from modelport.backends.torch.source.diagnose.coverage import Coverage
from modelport.backends.torch.source.diagnose.disturb import disturbances
from modelport.backends.torch.source.diagnose.diverge import find_divergence
from modelport.backends.torch.source.diagnose.work import Counting
from modelport.backends.torch.source.lifting import lift, written_inputs
from modelport.backends.torch.source.weights import hash_module, keep_weights, weights_of
from modelport.build.samples.read import Sample
from modelport.build.sources.disturbances import Disturbance
from modelport.build.sources.lengths import switch_lengths
from modelport.build.sources.reachable import hash_reachable
from modelport.build.sources.source import Lifted, T
from modelport.build.sources.watch import Watcher
from modelport.runtime.core.gate import Gate
from modelport.runtime.core.signature import Signature
from modelport.runtime.core.tensors import Array, Case, Tensors
from modelport.runtime.engines.torch.call import to_array

_AUTOCAST = (
    "The model turns autocast on. It was exported in float32, and that is the reference; "
    "turn autocast off before you compare with it."
)


class TorchEntry(TorchCall):
    def lift(self, samples: Iterable[Sample], has_state: bool) -> Lifted:
        return lift(self, samples, has_state)

    def give_written_inputs(self, samples: Iterable[Sample]) -> dict[str, str]:
        self.writes = {}
        self.writes = written_inputs(self, samples)
        return self.writes

    def has_among_weights(self, array: Array) -> bool:
        module = self.whole.module if self.whole else self.module
        small = (each for each in weights_of(module).values() if each.numel() <= array.size and not each.is_quantized)
        return any(np.isin(array, to_array(each)).all() for each in small)

    def size_bytes(self) -> int:
        if self.origin is not None:
            return self.origin.stat().st_size
        return sum(tensor.nbytes for tensor in weights_of(self.module).values())

    def device_type(self) -> str:
        return self.device.type

    def on_cpu(self) -> "TorchEntry":
        return on_cpu([self])[0]

    def fingerprint(self, folder: Path) -> str:
        if self.origin is None:
            keep_weights(self.module, folder / "weights.pt")
        call = f"{self.method}({self.layout}){self.packed or ''}{self.writes or ''} on {self.device.type}"
        return hash_module(self.module, call, self.origin)

    def hash_settings(self) -> str | None:
        return "" if self.origin else hash_reachable(self.module)

    def owner(self) -> object:
        return self.module

    def weigh(self, inputs: Tensors, call: Callable[[Tensors], T]) -> tuple[T, float]:
        with Counting() as counting:
            return call(inputs), counting.tally.seconds

    def switch_lengths(self) -> tuple[int, ...]:
        """Those of each transformers model in it."""
        configs = {id(each): each for part in self.module.modules() if (each := vars(part).get("config")) is not None}
        own = (each for each in configs.values() if hasattr(each, "to_dict"))
        return tuple(sorted({length for config in own for length in switch_lengths(config)}))

    def has_native_loop(self, signature: Signature) -> bool:
        if isinstance(method := getattr(self.module, self.method), torch.ScriptMethod):
            return "prim::Loop" in str(cast(Any, method).inlined_graph)
        scripted = [part for part in self.module.modules() if isinstance(part, torch.jit.ScriptModule)]
        return any("prim::Loop" in str(getattr(getattr(part, "forward", None), "graph", "")) for part in scripted)

    def is_defined_at(self, inputs: Tensors) -> bool:
        return is_defined_at(self, inputs)

    def checking_sizes(self) -> contextlib.AbstractContextManager[object]:
        """torch's fused attention takes keys and values of different lengths, and reads past the shorter."""
        plain: contextlib.AbstractContextManager[object] = sdpa_kernel(SDPBackend.MATH)
        return plain

    def check_repeatable(self, samples: Sequence[Tensors], gate: Gate) -> None:
        check_repeatable(self, samples, gate)

    def check_after_probes(self, first: Case, padded: Iterable[Case], gate: Gate) -> list[str]:
        check_unchanged(self, first.inputs, first.outputs, gate)
        with reference_mode(self.device) as autocasts:
            self.invoke(self.fresh(), self.values(first.inputs))
        return [_AUTOCAST] * bool(autocasts) + describe_fast_path(self, padded, gate)

    def watcher(self) -> Watcher:
        return Coverage(self)

    def disturbances(self, thorough: bool) -> Sequence[Disturbance]:
        return disturbances(self, thorough)

    def locate(self, inputs: Tensors, computed: Callable[[], Iterable[Array]], tolerance: float) -> str:
        return "" if self.origin else str(find_divergence(self, inputs, computed(), tolerance))


def on_cpu(entries: Sequence[TorchEntry]) -> list[TorchEntry]:
    """Entries that are methods of one module stay so."""
    modules = {id(each.module): each.module for each in entries if each.device != CPU}
    copies = {key: light_copy(module, device=CPU) for key, module in modules.items()}
    return [_with_module(each, copies[id(each.module)]) if each.device != CPU else each for each in entries]


def _with_module(entry: TorchEntry, module: torch.nn.Module) -> TorchEntry:
    moved = copy.copy(entry)
    moved.module, moved.device = module, CPU
    moved.running = moved.fresh()
    if kept := entry.kept:
        moved.kept = dataclasses.replace(kept, first=moved_values(kept.first, CPU))
    return moved
