"""Hold the copies that modelport runs to the user's own object, which is left as it was."""

from __future__ import annotations

import collections
import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from modelport.backends.torch.source.copies import attributes, light_copy
from modelport.backends.torch.source.devices import device_of
from modelport.runtime.core.channels import scales_among
from modelport.runtime.core.errors import VerificationError, first_line
from modelport.runtime.core.gate import Gate
from modelport.runtime.core.tensors import Tensors
from modelport.runtime.core.tolerance import first_difference

_MOST_DEPTH = 3
_ADVICE = (
    "  Something that it calls, such as a hook, reaches the model through an object outside it. Make that object an\n"
    "  attribute of the model, or return the values from forward."
)


@dataclass(frozen=True)
class Original:
    """The entry is this `method` of the user's `module`. If that `is_borrowed`, the user will go on to use it."""

    module: torch.nn.Module
    method: str
    is_borrowed: bool


def check_copy(
    original: Original, run: Callable[[Any, Tensors], Tensors], samples: Sequence[Tensors], gate: Gate
) -> None:
    """`run` calls a function on inputs. Raises VerificationError."""

    device = device_of(original.module)

    def answers(module: torch.nn.Module) -> list[Tensors]:
        function = module if original.method == "forward" else getattr(module, original.method)
        with torch.random.fork_rng(devices=[device] if device.type == "cuda" else []):
            torch.manual_seed(0)
            return [run(function, inputs) for inputs in samples]

    copy, failure = light_copy(original.module, share_weights=not original.is_borrowed), None
    try:
        got = answers(copy)  # First, since it could otherwise read what the original's run has left behind.
    except Exception as error:
        got, failure = [], first_line(error)
    try:
        with _restoring(original):
            expected = answers(original.module)
    except Exception:
        return  # The samples are at fault, or it does not run as it is. Running them will say which.
    if failure:
        raise VerificationError(f"The model runs, but a copy of it raises {failure}\n{_ADVICE}")
    usual = scales_among(expected)
    for number, (wanted, outputs) in enumerate(zip(expected, got, strict=True)):
        if name := first_difference(wanted, outputs, gate, usual):
            with _restoring(original):
                again = answers(original.module)[number]
            # One that is random, or remembers its calls in a global, gets a message of its own later.
            if not first_difference(wanted, again, gate, usual):
                raise VerificationError(f'A copy of the model gives another "{name}" than the model itself.\n{_ADVICE}')


@contextlib.contextmanager
def _restoring(original: Original) -> Iterator[None]:
    """Its attributes and its tensors. In a worker the parameters are the copies' too, and are left as they run."""
    module = original.module
    tensors = [value for _, value in attributes(module) if isinstance(value, torch.Tensor)]
    tensors = [each for each in tensors if original.is_borrowed or not isinstance(each, torch.nn.Parameter)]
    saved = [(each, each.detach().clone()) for each in tensors if each.layout == torch.strided]
    holders = [each for part in module.modules() for each in _containers(vars(part), 0)]
    contents = [each.copy() for each in holders]
    try:
        yield
    finally:
        for holder, before in zip(holders, contents, strict=True):
            holder.clear()
            (holder.update if isinstance(holder, dict | set) else holder.extend)(before)
        for tensor, value in saved:
            if not torch.equal(tensor, value):
                tensor.data = value


def _containers(value: Any, depth: int) -> Iterator[Any]:
    if depth > _MOST_DEPTH or isinstance(value, torch.nn.Module | torch.Tensor | type):
        return
    if type(value) in (dict, list, set, collections.OrderedDict, collections.defaultdict, collections.deque):
        yield value
    parts = value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else ()
    for part in parts:
        yield from _containers(part, depth + 1)
