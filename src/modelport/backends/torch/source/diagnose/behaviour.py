"""Recognise a PyTorch model whose answer does not follow from its input: it is random, or it remembers."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from modelport.backends.torch.source.call import TorchCall, as_outputs
from modelport.backends.torch.source.copies import attributes
from modelport.backends.torch.source.devices import rng_state
from modelport.build.sources.own_code import calling_line, own_files, quote
from modelport.runtime.core.errors import VerificationError
from modelport.runtime.core.gate import Gate
from modelport.runtime.core.tensors import Case, Tensors
from modelport.runtime.core.tolerance import first_difference


def check_repeatable(entry: TorchCall, samples: Sequence[Tensors], gate: Gate) -> None:
    """Raises VerificationError, since nothing could be verified against such a model."""
    module = entry.fresh()
    first = entry.run(module, samples[0])
    for _ in range(2):
        if name := first_difference(first, entry.run(entry.fresh(), samples[0]), gate):
            raise VerificationError(_explain_randomness(entry, samples[0], name))
    try:
        for inputs in (*samples[1:], samples[0]):
            again = entry.run(module, inputs)
    except Exception:
        for inputs in samples:  # If a fresh copy refuses one too, the sample is at fault, and is reported as such.
            try:
                entry.run(entry.fresh(), inputs)
            except Exception:
                return
        again = {}
    if name := first_difference(first, again, gate):
        raise VerificationError(_explain_state(entry, module, name))


def check_unchanged(entry: TorchCall, inputs: Tensors, expected: Tensors, gate: Gate) -> None:
    """After all the probes, the copy that ran them must still give its first answer."""
    if name := first_difference(expected, entry(inputs), gate):
        raise VerificationError(_explain_state(entry, entry.running, name))


def describe_fast_path(entry: TorchCall, padded: Iterable[Case], gate: Gate) -> list[str]:
    """torch's own encoder has a fast path, which exporters cannot see, and which zeroes padded positions."""
    if not any(isinstance(part, torch.nn.TransformerEncoder) for part in entry.module.modules()):
        return []
    names = (first_difference(case.outputs, as_outputs(entry.as_served()(case.inputs)), gate) for case in padded)
    if not (name := next(filter(None, names), None)):
        return []
    return [
        f'Under no_grad, nn.TransformerEncoder zeroes padded positions, which changes "{name}". Artifacts follow its '
        "ordinary path, as with gradients on. Mask those positions in the model to make the two agree."
    ]


class _FindUndefined(TorchDispatchMode):
    """Quantizers and grid sampling cast floats to integers, which C++ leaves undefined for those out of range."""

    is_found = False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = func.name()
        cast = args[1] if "grid_sampler" in name else args[0] if re.search("quantize|_fq_", name) else None
        if isinstance(cast, torch.Tensor) and cast.is_floating_point() and not cast.isfinite().all():
            self.is_found = True
        return func(*args, **(kwargs or {}))


def is_defined_at(entry: TorchCall, inputs: Tensors) -> bool:
    with _FindUndefined() as finder, contextlib.suppress(Exception):  # type: ignore[no-untyped-call]
        entry.first_answer(inputs)
    return not finder.is_found


class _FindRandom(TorchDispatchMode):
    def __init__(self, files: set[str], device: torch.device) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._files, self._device = files, device
        self.found: list[str] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        state = rng_state(self._device) if torch.Tag.nondeterministic_seeded in func.tags else None
        result = func(*args, **(kwargs or {}))
        if state is not None and not torch.equal(state, rng_state(self._device)):
            place = calling_line(self._files)
            self.found.append(f"{quote(*place) if place else 'The model'}   draws random numbers ({func.name()}).")
        return result


def _explain_randomness(entry: TorchCall, inputs: Tensors, output: str) -> str:
    with _FindRandom(own_files(entry.module), entry.device) as finder:
        entry.run(entry.fresh(), inputs)
    place = finder.found[0] if finder.found else "Look for NumPy's or Python's random, or for state in a global."
    return (
        f'The model is random at inference: "{output}" differs between two runs on the same input.\n  {place}\n'
        "  Pass training=self.training to dropout, or make the noise an input, so that an artifact can be verified."
    )


def _explain_state(entry: TorchCall, used: torch.nn.Module, output: str) -> str:
    before = dict(attributes(entry.module))

    def changed(name: str, value: Any) -> bool:
        old = before.get(name)
        if isinstance(value, torch.Tensor):
            return not isinstance(old, torch.Tensor) or not torch.equal(old, value)
        return isinstance(value, bool | int | float | str) and value != old

    names = [f"self.{name}" for name, value in attributes(used) if changed(name, value)]
    return (
        f'The model keeps hidden state between calls: "{output}" depends on the calls before.\n'
        f"  {', '.join(names[:4]) or 'Something that it holds'} changed while it ran.\n"
        "  Make that state an input and an output of forward, or reset it at the start of each call."
    )
