"""A bundle's entries, called as the source was."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from modelport.runtime.core.admission import check_inputs, check_names, outside_table
from modelport.runtime.core.draws import SEED, seeded, without_seed
from modelport.runtime.core.errors import InputError, ModelportError, first_line
from modelport.runtime.core.forms import CallForm, as_answer, as_calls
from modelport.runtime.core.nesting import flatten_inputs, nest
from modelport.runtime.core.rows import PADDING_SWITCH, ROWS_APART, SKIP_PADDING
from modelport.runtime.core.tensors import Array, Tensors, as_array
from modelport.runtime.engines.runner import TensorRunner
from modelport.runtime.model.on_device import as_tensor, first_device, for_checks, gpu_of, is_tensor, on_host
from modelport.runtime.model.routing import Router
from modelport.runtime.model.runners import Runners
from modelport.runtime.model.stream import name_arguments

_MAX_REMEMBERED_SHAPES = 4096
_SKIPPING = {SKIP_PADDING: np.array(True)}


class LoadedEntry:
    """Call it with the source's own arguments. It returns arrays by name, in the source's order.

    It writes into an input where the source does. Unless it `writes_back`, it returns the new values instead.
    """

    def __init__(self, runners: Runners, name: str, writes_back: bool = True) -> None:
        record, options = runners.bundle.manifest.entries[name], runners.record.options
        self._runners, self._name, self._form = runners, name, record.form or CallForm()
        self._written = self._form.written if writes_back else {}
        signature = without_seed(record.signature)
        outputs = tuple(spec for spec in signature.outputs if spec.name not in self._written)
        self.signature = dataclasses.replace(signature, outputs=outputs)
        self._own_draws = seeded(0) if SEED in record.signature.input_names else {}
        self._names, self._outputs = signature.input_names, signature.output_names
        self._arguments = list(dict.fromkeys(name.partition(".")[0] for name in self._names))
        self._ignored = set(runners.bundle.manifest.ignored_inputs) - set(self._names)
        self._kept = set(record.state.values()) if self._form.kept_state else set()
        self._takes_tokens = "input_ids" in self._names
        self._ids, self._router = record.ids, Router(runners, name, self.signature)
        row_split = options.get(ROWS_APART, {}).get(name, {})
        self._skips_padding = name in options.get(PADDING_SWITCH, {}) or bool(row_split.get("mask"))
        self._admitted: dict[tuple[Any, ...], bool] = {}  # Whether the artifact's domain has those sizes.

    def __call__(self, /, *args: Any, **inputs: Any) -> dict[str, Array]:
        given = name_arguments(self._arguments, args, inputs) if args else inputs
        device = gpu_of(given)
        return self._run_on(device, given) if device else self._run(given, reads_padding=True)

    def on_device(self, /, *args: Any, **inputs: Any) -> dict[str, Any]:
        """Torch tensors in, and torch tensors out on the same device. A call with any on a GPU does this by itself."""
        given = name_arguments(self._arguments, args, inputs)
        return self._run_on(first_device(given), given)

    def without_padding(self, inputs: Tensors) -> dict[str, Array]:
        """For a caller who will not read the outputs where a mask hides the end of a sequence. That can be faster."""
        return self._run(dict(inputs), reads_padding=False)

    def _run(self, inputs: dict[str, Any], reads_padding: bool) -> dict[str, Array]:
        if self._ignored:
            inputs = {name: value for name, value in inputs.items() if name not in self._ignored}
        # Checking costs more than a small model's whole call, so each combination of shapes is checked once.
        key = tuple([(name, a.shape, a.dtype) if type(a) is np.ndarray else None for name, a in inputs.items()])
        if (has_sizes := self._admitted.get(key)) is None:
            inputs = self._admit(inputs)
            has_sizes = self._router.has_sizes(inputs)
            is_as_given = None not in key and all(each[2].kind not in "OS" for each in key if each)
            if is_as_given and len(self._admitted) < _MAX_REMEMBERED_SHAPES:
                self._admitted[key] = has_sizes
        runners = self._route(inputs, has_sizes)
        inputs |= self._own_draws
        more = _SKIPPING if not reads_padding and self._skips_padding and runners is self._runners else None
        try:
            outputs = dict(zip(self._outputs, runners[self._name](inputs | more if more else inputs), strict=False))
        except ModelportError:
            raise
        except Exception as error:
            raise _refusal(inputs, error) from error
        for output, name in self._written.items():
            values = outputs.pop(output)
            if inputs[name].flags.writeable and values.shape == inputs[name].shape:
                inputs[name][...] = values
        return outputs

    def _route(self, inputs: Tensors, has_sizes: bool) -> Runners:
        for name, ids in self._ids.items():
            if problem := outside_table(inputs[name], ids):
                raise InputError(f'input "{name}" {problem}.')
        return self._router.choose(inputs, has_sizes)

    def _run_on(self, device: Any, given: Mapping[str, Any]) -> dict[str, Any]:
        flat = self._flat({name: value for name, value in given.items() if name not in self._ignored})
        checked = self._admit({name: for_checks(name, flat[name], self._ids, self._router.peaks) for name in flat})
        runner = self._route(checked, self._router.has_sizes(checked))[self._name]
        if self._written or not isinstance(runner, TensorRunner):
            return self._through_host(device, flat)
        values = checked | self._own_draws | {name: value for name, value in flat.items() if is_tensor(value)}
        try:
            outputs = runner.run_tensors({name: as_tensor(value, device) for name, value in values.items()})
        except ModelportError:
            raise
        except Exception as error:
            raise _refusal(checked, error) from error
        return {name: output.to(device) for name, output in zip(self._outputs, outputs, strict=False)}

    def _through_host(self, device: Any, flat: Mapping[str, Any]) -> dict[str, Any]:
        arrays = {name: as_array(value) if is_tensor(value) else value for name, value in flat.items()}
        outputs = self._run(dict(arrays), reads_padding=True)
        for name in (name for name in self._written.values() if is_tensor(flat[name])):
            flat[name].detach().copy_(as_tensor(arrays[name], device))
        return {name: as_tensor(array, device) for name, array in outputs.items()}

    def __reduce__(self) -> tuple[Any, ...]:
        return LoadedEntry, (self._runners, self._name)

    def _flat(self, given: Mapping[str, Any]) -> dict[str, Any]:
        flat = {name: value for name, value in given.items() if name in self._names and value is not None}
        return flat | flatten_inputs({name: value for name, value in given.items() if name not in flat})

    def _admit(self, given: Mapping[str, Any]) -> Tensors:
        flat = self._flat(given)
        if self._kept - flat.keys():
            raise InputError("This model remembers its earlier calls. Call model.stream() once, and then call that.")
        check_names(flat, self.signature)
        inputs = {spec.name: _as_input(spec.name, flat[spec.name], spec.dtype) for spec in self.signature.inputs}
        if self._takes_tokens:  # For one text, a tokenizer gives plain lists, with no batch axis.
            matrices = [spec.name for spec in self.signature.inputs if len(spec.shape) == 2]
            lists = [name for name in matrices if isinstance(flat[name], list)]
            inputs |= {name: np.atleast_2d(inputs[name]) for name in lists}
        check_inputs(inputs, self._router.admitting(inputs))
        return inputs


class VariedEntry(LoadedEntry):
    """The source took lists, or took other inputs from call to call. Each call goes to the variant that fits it."""

    def __init__(self, runners: Runners, name: str) -> None:
        super().__init__(runners, name)
        records = runners.bundle.manifest.entries
        names = [each for each, record in records.items() if record.form and record.form.variant_of == name]
        self._variants = [LoadedEntry(runners, each) for each in (name, *names)]
        self._switches = {key for each in self._variants for key in each._form.settings}

    def __call__(self, /, *args: Any, **inputs: Any) -> dict[str, Array]:
        given = name_arguments(list(self._form.parameters), args, inputs)
        return self.on_device(**given) if gpu_of(given) else self._call(given)

    def on_device(self, /, *args: Any, **inputs: Any) -> dict[str, Any]:
        """Lists are packed and joined on the host, so these tensors go by way of it."""
        given = name_arguments(list(self._form.parameters), args, inputs)
        device = first_device(given)
        return {name: as_tensor(array, device) for name, array in self._call(on_host(given)).items()}

    def _call(self, given: dict[str, Any]) -> dict[str, Array]:
        form = self._form
        settings = {name: given.pop(name) for name in self._switches & given.keys()}
        spelt_out = [name for name in given if name.partition(".")[0] in (*form.one_by_one, *form.packed)]
        given |= nest({name: given.pop(name) for name in spelt_out})
        calls = list(as_calls(form, given))
        variant = self._variant_for(calls[0], {name: value for name, value in settings.items() if value is not None})
        return as_answer(variant._form, [variant(**call) for call in calls])

    def without_padding(self, inputs: Tensors) -> dict[str, Array]:
        return self(**inputs)

    def __reduce__(self) -> tuple[Any, ...]:
        return VariedEntry, (self._runners, self._name)

    def _variant_for(self, given: Mapping[str, Any], settings: Mapping[str, Any]) -> LoadedEntry:
        for each in self._variants:
            fits = each._form.settings == settings and each._flat(given).keys() == set(each._names)
            if fits or len(self._variants) == 1:
                return each
        known = "; or ".join(_described(each._names, each._form.settings) for each in self._variants)
        raise InputError(
            f"The bundle was not built for a call with {_described(list(self._flat(given)), settings)}. "
            f"It takes {known}. Build it again with a sample of that call."
        )


def _refusal(inputs: Tensors, error: Exception) -> InputError:
    shapes = ", ".join(f"{name}{list(array.shape)}" for name, array in inputs.items() if name != SEED)
    return InputError(f"The artifact refuses {shapes}: {first_line(error)}")


def _described(names: Sequence[str], settings: Mapping[str, Any]) -> str:
    return ", ".join([*names, *(f"{name}={value!r}" for name, value in settings.items())])


def open_entries(runners: Runners) -> dict[str, LoadedEntry]:
    """The entries by name, without the variants, which their entry calls."""
    forms = {name: record.form or CallForm() for name, record in runners.bundle.manifest.entries.items()}
    own = {name: form for name, form in forms.items() if not form.variant_of}
    return {name: (VariedEntry if form.parameters else LoadedEntry)(runners, name) for name, form in own.items()}


def _as_input(name: str, value: Any, dtype: str) -> Array:
    """Python numbers and lists have no dtype of their own, so they take the input's if they can."""
    try:
        array = as_array(value)
    except (ValueError, TypeError) as error:
        raise InputError(f'input "{name}" is not an array: {first_line(error)}') from None
    if hasattr(value, "dtype") or dtype == "str":
        return array
    is_whole = array.dtype.kind == "i" and np.dtype(dtype).kind == "u" and (array.astype(dtype) == array).all()
    return array.astype(dtype) if is_whole or np.can_cast(array.dtype, dtype, "same_kind") else array
