"""Put compiled methods and a model's constants into one TorchScript file."""

from __future__ import annotations

import contextlib
import json
import keyword
import zipfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from modelport.backends.torch.source.copies import light_copy
from modelport.build.core.job import Job
from modelport.build.sources.source import Source
from modelport.runtime.core.errors import StepError
from modelport.runtime.core.nesting import flatten_outputs
from modelport.runtime.engines.torch.call import to_array
from modelport.runtime.generation.rules import GENERATION_CONFIG, RULES, is_language_model


@dataclass(frozen=True)
class CompiledMethod:
    """The method `name` of a script module, which was compiled from `origin`."""

    module: Any
    name: str
    origin: torch.nn.Module | None = None

    @property
    def arguments(self) -> list[Any]:
        return list(self.module._c._get_method(self.name).schema.arguments[1:])


def write(job: Job, entries: Mapping[str, CompiledMethod], source: Source, extras: Mapping[str, CompiledMethod]) -> str:
    """`extras` are further methods to keep. Returns the end of the step's note.

    A constant becomes an attribute, or a method if it was one. Each is read back from the file. The module is frozen,
    which makes constants of its weights, unless `options["keep_parameters"]` is set.
    """
    target, methods = job.target, {**extras, **entries}
    module = _join(methods)
    constants = {
        name: _storable(value)
        for name, value in source.constants.items()
        if name.isidentifier() and not keyword.iskeyword(name) and name not in (*methods, *dir(torch.nn.Module()))
        if name != GENERATION_CONFIG and (name != RULES or not is_language_model(entries, source.constants))
    }
    for name, value in constants.items():
        _add_constant(module, name, value, name in source.getters)
    note = ""
    if not job.options.get("keep_parameters"):
        with contextlib.suppress(RuntimeError, AttributeError):  # It may be frozen already, or hold what cannot be.
            module, note = torch.jit.freeze(module.eval(), [*methods, *constants]), ", frozen"
    whole = target.with_suffix(".whole")
    torch.jit.save(module, whole)
    _without_debug_records(whole, target)
    whole.unlink()
    getters = {name: method for name, method in extras.items() if name not in entries and not method.arguments}
    if constants or getters:
        _read_back(target, constants, getters)
        note += f", checked {', '.join([*getters, *constants])}"
    if unchecked := [name for name in extras if name not in getters and name not in entries]:
        note += f", kept without a check: {', '.join(unchecked)}"
    return note


def _join(methods: Mapping[str, CompiledMethod]) -> Any:
    """The module that has them all, under these names; or a new one that passes each call on."""
    first = next(iter(methods.values())).module
    if all(method.module is first and method.name == name for name, method in methods.items()):
        return first
    parts = {id(method.module): method.module for method in methods.values()}
    holder = type("Exported", (torch.nn.Module,), {})()
    for number, part in enumerate(parts.values()):
        holder.add_module(f"_part_{number}", part)
    module = torch.jit.script(holder.eval())
    for name, method in methods.items():
        names = ", ".join(argument.name for argument in method.arguments)
        part = f"self._part_{list(parts).index(id(method.module))}"
        module.define(f"def {name}(self, {_parameters(method)}):\n    return {part}.{method.name}({names})\n")
    return module


def _parameters(method: CompiledMethod) -> str:
    """With their defaults, where those can be written down."""
    written = []
    for argument in method.arguments:
        value, default = argument.default_value, ""
        if argument.has_default_value() and isinstance(value, bool | int | float | str | None):
            default = f" = {value!r}"
        written.append(f"{argument.name}: {argument.type.annotation_str}{default}")
    needed = max((n + 1 for n, each in enumerate(written) if " = " not in each), default=0)
    return ", ".join(each.partition(" = ")[0] if n < needed else each for n, each in enumerate(written))


def _storable(value: Any) -> Any:
    """TorchScript's lists and dicts hold one type. Anything else is kept as JSON text."""
    fits = value is not None and value not in ([], {}) and torch._C._jit_try_infer_type(value).success()
    return value if fits else json.dumps(value)


def _add_constant(module: Any, name: str, value: Any, as_method: bool) -> None:
    if module._c._has_method(name) or module._c.hasattr(name):
        return  # The model's own; reading back tells whether it is the same.
    attribute = f"_constant_{name}" if as_method else name
    module._c._register_attribute(attribute, torch._C._jit_try_infer_type(value).type(), value)
    if as_method:
        module.define(f"def {name}(self):\n    return self.{attribute}\n")


def _read_back(target: Path, constants: Mapping[str, Any], getters: Mapping[str, CompiledMethod]) -> None:
    saved = torch.jit.load(target, map_location="cpu")
    for name, expected in constants.items():
        found = getattr(saved, name)
        found = found() if callable(found) else found
        if _plain(found) != _plain(expected):
            raise StepError(f'the constant "{name}" is {found!r} in the file, not {expected!r}. Give it another name.')
    for name, method in getters.items():
        assert method.origin is not None
        found, expected = getattr(saved, name)(), getattr(light_copy(method.origin), name)()
        if not _agree(found, expected):
            raise StepError(f"{name}() gives {found!r} in the file, and {expected!r} in the source")


def _plain(value: Any) -> str:
    return json.dumps(value, sort_keys=True, default=lambda tensor: tensor.tolist())


def _agree(found: Any, expected: Any) -> bool:
    ours, theirs = ([to_array(leaf).tolist() for leaf in flatten_outputs(each).values()] for each in (found, expected))
    return ours == theirs


def _without_debug_records(source: Path, target: Path) -> None:
    """Those records hold the paths and the source of the machine that exported; loading does not need them."""
    reader, writer = torch._C.PyTorchFileReader(str(source)), torch._C.PyTorchFileWriter(str(target))
    with zipfile.ZipFile(source) as archive:
        names = [name.partition("/")[2] for name in archive.namelist()]
    for name in names:
        if not name.endswith(".debug_pkl") and name not in ("byteorder", ".data/serialization_id"):
            data = reader.get_record(name)
            writer.write_record(name, data, len(data))
    writer.write_end_of_file()
