"""One callable of a PyTorch model: name its inputs, and call it."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import functools
import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeAlias

import torch

from modelport.backends.torch.repairs.counted import Given
from modelport.backends.torch.repairs.interpret import has_scripts, with_scripts_interpreted
from modelport.backends.torch.repairs.nodes import concrete, is_traced
from modelport.backends.torch.source.copies import is_unchanged, light_copy, settings_restored
from modelport.backends.torch.source.devices import CPU, answering_on, device_of
from modelport.backends.torch.source.draws import Draws
from modelport.backends.torch.source.kept_state import STATE, KeptState
from modelport.backends.torch.source.original import Original, check_copy
from modelport.backends.torch.source.overrides import checking_bags, without_autocast
from modelport.build.sources.layout import Layout, as_call, has_defaults, lay_out, parameter_names
from modelport.build.sources.source import SourceEntry
from modelport.runtime.core.draws import SEED, seeded
from modelport.runtime.core.errors import InputError
from modelport.runtime.core.forms import ITEMS, unpacked_item
from modelport.runtime.core.gate import Gate
from modelport.runtime.core.nesting import flatten_outputs
from modelport.runtime.core.signature import Signature
from modelport.runtime.core.tensors import Array, Tensors
from modelport.runtime.engines.torch.call import to_array, to_tensor

Convert: TypeAlias = Callable[[torch.Tensor], torch.Tensor]


def _unchanged(tensor: torch.Tensor) -> torch.Tensor:
    return tensor


class _Captured(BaseException):
    """Stops the whole model once the entry's arguments are known; model code does not catch it."""


@contextlib.contextmanager
def reference_mode(device: torch.device = CPU) -> Iterator[list[str]]:
    """No gradients, no autocast, and torch's transformer layers on the path that exporters see."""
    fast = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        with torch.no_grad(), checking_bags(), without_autocast(device.type) as autocasts:
            yield autocasts
    finally:
        torch.backends.mha.set_fastpath_enabled(fast)


class TorchCall(SourceEntry):
    """`module` is never run: exporters get copies of it as it was handed over.

    An entry picked out of a larger model has that model as `whole`, and lies at `path` in it. One read from a file
    has it as `origin`; a .pt2 also fixes how many arguments go `unnamed`, and the values `baked` into it.
    Each input that the model `writes` into is also given back as an output, by that output's name.
    """

    framework = "torch"
    title = "PyTorch"

    def __init__(
        self, module: torch.nn.Module, method: str = "forward", whole: TorchCall | None = None, path: str = ""
    ) -> None:
        self.module, self.method, self.whole, self.path = module, method, whole, path
        self.device: torch.device = whole.device if whole else device_of(module)
        self.on_host: set[str] = set()  # The inputs that its samples keep on the CPU, beside others on its GPU.
        self.declared: Signature | None = None
        self.origin: Path | None = None
        self.unnamed = 0
        self.baked: dict[str, Any] = {}
        self.layout = Layout({})
        self.packed: tuple[str, ...] = ()
        self.kept: KeptState | None = None
        self.original: Original | None = None
        self.writes: dict[str, str] = {}
        self.draws = self.needs_gradients = False
        self.spec = _read_signature(getattr(module, method))
        self.running = self.fresh()

    def parameters(self) -> list[str]:
        return parameter_names(self.spec)

    def whole_parameters(self) -> list[str]:
        return self.parameters() + (self.whole.parameters() if self.whole else [])

    def has_optional_inputs(self) -> bool:
        return has_defaults(self.spec)

    def take_packed(self, lists: Sequence[str]) -> None:
        self.packed = tuple(lists)

    def initial_state(self) -> Tensors:
        return self.kept.initial() if self.kept else {}

    def first_answer(self, inputs: Tensors) -> Tensors:
        return self.run(self.fresh(), inputs)

    def fresh(self) -> torch.nn.Module:
        return light_copy(self.module)

    def mended(self, module: torch.nn.Module) -> torch.nn.Module:
        """A copy to go on with, after a call that was cut short and may have left this one half changed."""
        return module if is_unchanged(module, self.module) else self.fresh()

    def invoke(self, module: torch.nn.Module, tensors: Mapping[str, Any]) -> Any:
        """Call this entry on `module`, a copy, with flat tensors nested as the samples were."""
        args, kwargs = self._arguments(tensors)
        state = kwargs.pop(STATE, None) if self.kept else None
        is_seeded = self.draws and SEED in tensors
        if is_seeded and has_scripts(module):  # Their draws can be reached in no other way.
            module = with_scripts_interpreted(module, [])

        def call() -> Any:
            with contextlib.ExitStack() as modes:
                if self.needs_gradients:
                    modes.enter_context(torch.enable_grad())
                if is_seeded:
                    modes.enter_context(Draws(tensors[SEED], self.device))
                return (module if self.method == "forward" else getattr(module, self.method))(*args, **kwargs)

        result = self.kept.around(module, state, call) if self.kept else call()
        written = {output: tensors[name].clone() for output, name in self.writes.items() if name in tensors}
        return flatten_outputs(result) | written if written else result

    def _arguments(self, tensors: Mapping[str, Any]) -> tuple[list[Any], dict[str, Any]]:
        args, kwargs = self.layout.fill(tensors)
        return args, kwargs | {name: _unpacked(kwargs[name]) for name in self.packed if kwargs.get(name) is not None}

    def check_copy(self, samples: Sequence[Tensors], gate: Gate) -> None:
        def run(function: Any, inputs: Tensors) -> Tensors:
            args, kwargs = self._arguments(own.values(inputs))
            kwargs = {name: value for name, value in kwargs.items() if not (self.kept and name == STATE)}
            with reference_mode(own.device), answering_on(own.device), torch.set_grad_enabled(self.needs_gradients):
                return as_outputs(function(*args, **kwargs))

        if self.original and not has_scripts(self.original.module):  # What TorchScript holds could not be put back.
            own = copy.copy(self)
            own.device = device_of(self.original.module)  # Its user's object was not moved.
            check_copy(self.original, run, samples, gate)

    def place(self, name: str, array: Array) -> torch.Tensor:
        tensor = to_tensor(array)
        return tensor if self.device == CPU or name in self.on_host else tensor.to(self.device)

    def values(self, inputs: Tensors, convert: Convert = _unchanged) -> dict[str, Any]:
        numbers = {slot.name for slot in self.layout.slots() if slot.number}
        return {
            name: _as_number(array) if name in numbers else convert(self.place(name, array))
            for name, array in inputs.items()
        }

    def run(self, module: torch.nn.Module, inputs: Tensors, convert: Convert = _unchanged) -> Tensors:
        with reference_mode(self.device), answering_on(self.device), settings_restored(module):
            return as_outputs(self.invoke(module, self.values(inputs, convert)))

    def __call__(self, inputs: Tensors) -> Tensors:
        try:
            return self.run(self.running, inputs)
        except Exception:
            self.running = self.mended(self.running)
            raise

    def as_served(self) -> Callable[[Tensors], Any]:
        """On a GPU it is timed from arrays to arrays, as artifacts are. The copy back also waits for its kernels."""
        module = self.fresh()

        def call(inputs: Tensors) -> Any:
            with torch.no_grad():
                result = self.invoke(module, self.values({key: array for key, array in inputs.items() if key != SEED}))
            return result if self.device == CPU else {key: to_array(v) for key, v in flatten_outputs(result).items()}

        return call

    def bind(self, samples: Iterable[tuple[str, Any]]) -> Iterator[Tensors]:
        first = None
        for name, sample in samples:
            args, kwargs = self._capture(sample) or as_call(sample, self.spec)
            baked = {key: value for key, value in self.baked.items() if key not in self.parameters()[: len(args)]}
            layout, tensors = lay_out(name, self.spec, args, baked | kwargs)
            layout = dataclasses.replace(layout, by_position=max(layout.by_position, self.unnamed))
            layout.arguments.update(self.baked)
            if first is None:
                first, self.layout, self.on_host = name, layout, _kept_on_host(tensors)
            elif not layout.matches(self.layout):
                raise InputError(f"{name} has {layout}, but {first} has {self.layout}. Give each the same inputs.")
            arrays = {slot.name: to_array(tensors[slot.name]).copy() for slot in self.layout.slots()}
            yield arrays | (seeded(1) if self.draws else {})

    def _capture(self, sample: Any) -> tuple[tuple[Any, ...], dict[str, Any]] | None:
        """The arguments that this entry gets when the whole model runs `sample`; None if it is not reached so."""
        if self.whole is None or isinstance(self.module, torch.jit.ScriptModule):
            return None

        def stop(*args: Any, **kwargs: Any) -> None:
            raise _Captured(args, kwargs)

        whole = self.whole.fresh()
        object.__setattr__(whole.get_submodule(self.path), self.method, stop)
        try:
            self.whole.run(whole, next(self.whole.bind([("", sample)])))
        except _Captured as captured:
            return captured.args[0], captured.args[1]
        except Exception:
            pass  # Then the sample is meant for the entry itself, whose own errors say what is wrong with it.
        return None


def _kept_on_host(sample: Mapping[str, Any]) -> set[str]:
    devices = {name: value.device for name, value in sample.items() if isinstance(value, torch.Tensor)}
    return {name for name, device in devices.items() if device == CPU} if set(devices.values()) - {CPU} else set()


def _as_number(array: Array) -> Any:
    """As its caller wrote it. The float32 nearest to 0.7 is less than that, and ten of them make no 7."""
    return float(str(array.flat[0])) if array.dtype.name == "float32" else array.item()


def _unpacked(packed: Mapping[str, torch.Tensor]) -> list[torch.Tensor]:
    count, item = packed[ITEMS].shape[0], functools.partial(unpacked_item, packed)
    items = [item(number) for number in range(concrete(count))]
    return Given(items, count, item) if is_traced(count) else items


def as_outputs(result: Any) -> Tensors:
    outputs = {name: to_array(value).copy() for name, value in flatten_outputs(result).items()}
    for name, array in outputs.items():
        if array.dtype.kind not in "biufc":
            raise InputError(f'The output "{name}" is not a tensor or a number. Return only those from the model.')
    if not outputs:
        raise InputError("The model returned no tensor. Return its results from forward.")
    return outputs


def _read_signature(function: Any) -> inspect.Signature:
    if not isinstance(function, torch.ScriptMethod):
        return inspect.signature(function)
    return inspect.Signature(
        [
            inspect.Parameter(
                argument.name,
                inspect.Parameter.POSITIONAL_OR_KEYWORD,
                default=argument.default_value if argument.has_default_value() else inspect.Parameter.empty,
                annotation=str(argument.type),
            )
            for argument in function.schema.arguments[1:]
        ]
    )
