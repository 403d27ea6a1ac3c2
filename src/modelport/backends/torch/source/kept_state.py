"""Turn the attributes that a model changes from call to call into inputs and outputs."""

from __future__ import annotations

import contextlib
import copy
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from modelport.backends.torch.repairs.control_flow import choose
from modelport.backends.torch.repairs.nodes import is_traced
from modelport.backends.torch.source.copies import own_attributes
from modelport.build.sources.layout import map_leaves
from modelport.runtime.core.nesting import flatten_inputs, flatten_outputs, leaves
from modelport.runtime.core.tensors import Tensors
from modelport.runtime.engines.torch.call import to_array

STATE, NEXT_STATE = "kept_state", "next_kept_state"
_STARTED = "has_started"
_NUMBERS = {bool: torch.bool, int: torch.int64, float: torch.float64}


def held_by(module: torch.nn.Module) -> dict[str, Any]:
    """Its buffers and plain attributes, by dotted name, but for those inside scripted parts."""
    parts = [(path, part) for path, part in module.named_modules() if not isinstance(part, torch.jit.ScriptModule)]
    return {
        f"{path}.{key}".lstrip("."): value
        for path, part in parts
        for key, value in (part._buffers | own_attributes(part)).items()
    }


def _held_by_script(module: Any, method: str) -> dict[str, Any]:
    graph = str(getattr(module, method).inlined_graph)
    keys = sorted(set(re.findall(r'prim::[GS]etAttr\[name="(\w+)"\]', graph)))
    return {
        f"{path}.{key}".lstrip("."): getattr(part, key)
        for path, part in module.named_modules()
        for key in keys
        if part._c.hasattr(key)
    }


def changed(before: Mapping[str, Any], after: Mapping[str, Any]) -> list[str]:
    """Those that now hold only tensors and numbers, and other ones than before."""

    def is_same(old: Any, new: Any) -> bool:
        if isinstance(new, Tensor):
            return isinstance(old, Tensor) and old.dtype == new.dtype and torch.equal(old, new)
        return type(old) is type(new) and old == new

    found = []
    for name, value in after.items():
        old, new = dict(leaves(before.get(name), "")), dict(leaves(value, ""))
        if new and all(isinstance(leaf, Tensor) or type(leaf) in _NUMBERS for leaf in new.values()):
            found += [name] * (old.keys() != new.keys() or not all(is_same(old[key], new[key]) for key in new))
    return found


def _plain_names(paths: list[str]) -> dict[str, str]:
    names = ["_".join(part.strip("_") for part in path.split(".")) for path in paths]
    return {
        path: name if names.count(name) == 1 else f"{name}_{n}"
        for n, (path, name) in enumerate(zip(paths, names, strict=True))
    }


class _Calling(torch.jit.ScriptModule):
    def __init__(self, script: torch.nn.Module, code: str) -> None:
        super().__init__()
        self.script = script
        self.define(code)


class OpenedScript(torch.nn.Module):
    """A scripted module whose state is held here, in Python, where a tracer can follow it."""

    def __init__(self, script: Any, method: str, state: Mapping[str, Any]) -> None:
        super().__init__()
        self._names = _plain_names(list(state))
        self._kinds = [type(value) if type(value) in _NUMBERS else None for value in state.values()]
        arguments = getattr(script, method).schema.arguments[1:]
        self._defaults = {each.name: each.default_value for each in arguments}
        given = [f"{each.name}: {each.type.annotation_str}" for each in arguments]
        setting, getting = [], []
        for (path, name), kind in zip(self._names.items(), self._kinds, strict=True):
            owner, _, key = path.rpartition(".")
            attribute = re.sub(r"\.(\d+)", r"[\1]", f"self.script.{path}")
            stated = dict(script.named_modules())[owner]._concrete_type.get_attributes().get(key) if not kind else None
            given.append(f"kept_{name}: {stated[0].annotation_str if stated else 'Tensor'}")
            setting.append(f"{attribute} = {kind.__name__ if kind else ''}(kept_{name})")
            getting.append(f"torch.tensor({attribute})" if kind else attribute)
            setattr(self, name, state[path])
        call = f"result = self.script.{method}({', '.join(self._defaults)})"
        body = [*setting, call, f"return result, {', '.join(getting)}"]
        self.inner = _Calling(
            script, f"def forward(self, {', '.join(given)}):\n" + "".join(f"    {line}\n" for line in body)
        )
        self.training = False

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        named = self._defaults | dict(zip(self._defaults, args, strict=False)) | kwargs
        held = zip((getattr(self, name) for name in self._names.values()), self._kinds, strict=True)
        result, *state = self.inner(*named.values(), *(torch.as_tensor(v) if kind else v for v, kind in held))
        for name, kind, value in zip(self._names.values(), self._kinds, state, strict=True):
            setattr(self, name, value.item() if kind and not is_traced(value) else value)
        return result


def with_scripts_opened(module: torch.nn.Module, used: torch.nn.Module, method: str) -> torch.nn.Module:
    """`module` is a copy that may be changed. `used` is another, which has been run."""
    if isinstance(module, torch.jit.ScriptModule):
        if not hasattr(module, method):
            return module
        before = _held_by_script(module, method)
        paths = changed(before, _held_by_script(used, method))
        return OpenedScript(module, method, {path: before[path] for path in paths}) if paths else module
    for name, child in module.named_children():
        setattr(module, name, with_scripts_opened(child, getattr(used, name), "forward"))
    return module


@dataclass(frozen=True)
class KeptState:
    """`first` and `later` are what each attribute holds before any call, and after some.

    It `is_flagged` if the first call is like no other, so that an input has to say which one this is.
    """

    first: dict[str, Any]
    later: dict[str, Any]
    is_flagged: bool = False

    @property
    def _names(self) -> dict[str, str]:
        return _plain_names(list(self.later))

    def initial(self) -> Tensors:
        state = {name: self.first.get(path) for path, name in self._names.items()}
        if self.is_flagged:
            zeros = {
                name: map_leaves(self.later[path], "", lambda _, leaf: leaf * 0) for path, name in self._names.items()
            }
            state = zeros | {_STARTED: False}
        return {name: np.array(to_array(_as_tensor(leaf))) for name, leaf in flatten_inputs({STATE: state}).items()}

    def around(
        self, module: torch.nn.Module, state: Mapping[str, Any] | None, call: Callable[[], Any]
    ) -> dict[str, Any]:
        """The outputs of the `call`, made from this state, and the next state."""
        state = state or {}
        if not self.is_flagged:
            return self._from(module, state, call)
        if is_traced(started := state[_STARTED]):
            outputs = choose(started, self._from(module, state, call), self._from(module, {}, call))
        else:
            outputs = self._from(module, state if started else {}, call)
        return {**outputs, f"{NEXT_STATE}.{_STARTED}": started | ~started}

    def _from(self, module: torch.nn.Module, state: Mapping[str, Any], call: Callable[[], Any]) -> dict[str, Any]:
        given, places = flatten_inputs(state), {}

        def as_held(name: str, example: Any) -> Any:
            is_number = type(example) in _NUMBERS and not is_traced(given[name])
            return given[name].item() if is_number else given[name].clone()  # The model may write into it.

        for path, name in self._names.items():
            owner, _, key = path.rpartition(".")
            places[name] = module.get_submodule(owner), key
            if name in state:
                setattr(*places[name], _map_items(self.later[path], name, as_held))
            elif path in self.first:
                setattr(*places[name], copy.deepcopy(self.first[path]))
            else:
                with contextlib.suppress(AttributeError):
                    delattr(*places[name])
        outputs = flatten_outputs(call())
        after = flatten_inputs({NEXT_STATE: {name: getattr(*place) for name, place in places.items()}})
        return outputs | {name: _as_tensor(value) for name, value in after.items()}


def _map_items(value: Any, name: str, change: Callable[[str, Any], Any]) -> Any:
    """Unlike an argument, a list of numbers is no array here."""
    if type(value) is list:
        return [_map_items(item, f"{name}.{number}", change) for number, item in enumerate(value)]
    return map_leaves(value, name, lambda inner, leaf: leaf if leaf is None else change(inner, leaf))


def _as_tensor(value: Any) -> Tensor:
    return value if isinstance(value, Tensor) else torch.tensor(value, dtype=_NUMBERS[type(value)])
