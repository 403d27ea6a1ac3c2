"""The PyTorch model that calls the entries: watch what it passes to them, or run it with artifacts in their place."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import torch

from modelport.backends.torch.source.entry import TorchEntry
from modelport.build.sources.layout import lay_out, map_leaves
from modelport.build.sources.source import SourceEntry
from modelport.runtime.core.errors import InputError
from modelport.runtime.core.nesting import flatten_outputs
from modelport.runtime.core.tensors import Tensors
from modelport.runtime.engines.torch.call import to_array, to_tensor


class TorchWhole:
    """`parts` gives each entry and the path of its module. Unless `required`, samples may be the entries' own."""

    def __init__(self, entry: TorchEntry, parts: Mapping[str, tuple[TorchEntry, str]], required: bool) -> None:
        self.entry: SourceEntry = entry
        self.required = required
        self._whole = entry
        self._parts = {
            name: (part, path)
            for name, (part, path) in parts.items()
            if part is not entry and not isinstance(part.module, torch.jit.ScriptModule)
        }

    def capture(self, inputs: Tensors) -> tuple[Tensors, dict[str, list[Any]]]:
        calls: dict[str, list[Any]] = {name: [] for name in self._parts}
        copies: dict[tuple[int, int], tuple[torch.Tensor, torch.Tensor]] = {}

        def keep(_: str, leaf: Any) -> Any:
            """The model may write into it later. A tensor that is passed again and again is copied once."""
            if not isinstance(leaf, torch.Tensor):
                return leaf
            if (key := (id(leaf), leaf._version)) not in copies:
                copies[key] = leaf, leaf.clone()
            return copies[key][1]

        def watch(name: str, original: Callable[..., Any], args: Any, kwargs: Any) -> Any:
            calls[name].append(map_leaves(_as_sample(name, self._parts[name][0].spec, args, kwargs), "", keep))
            return original(*args, **kwargs)

        return self._run(inputs, watch), {name: seen for name, seen in calls.items() if seen}

    def is_entry(self, name: str) -> bool:
        return name not in self._parts

    def release(self, name: str) -> None:
        self._parts[name][0].whole = None

    def run_with(self, inputs: Tensors, artifacts: Mapping[str, Callable[[Tensors], Tensors]]) -> Tensors:
        def replace(name: str, original: Callable[..., Any], args: Any, kwargs: Any) -> Any:
            if name not in artifacts:
                return original(*args, **kwargs)
            _, tensors = lay_out(name, self._parts[name][0].spec, args, kwargs)
            outputs = artifacts[name]({key: to_array(value) for key, value in tensors.items()})
            # The source builds the result, of whatever classes; then each tensor in it takes the artifact's values.
            result = original(*args, **kwargs)
            for key, leaf in flatten_outputs(result).items():
                if isinstance(leaf, torch.Tensor):
                    leaf.data = to_tensor(outputs[key]).to(leaf.device)
            return result

        return self._run(inputs, replace)

    def _run(self, inputs: Tensors, around: Callable[[str, Callable[..., Any], Any, Any], Any]) -> Tensors:
        def call(name: str, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            return around(name, original, args, kwargs)

        module = self._whole.fresh()
        for name, (part, path) in self._parts.items():
            owner = module.get_submodule(path)
            original = getattr(owner, part.method)
            object.__setattr__(owner, part.method, functools.partial(call, name, original))
        return self._whole.run(module, inputs)


def _as_sample(name: str, spec: inspect.Signature, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    sample: dict[str, Any] = {}
    for key, value in spec.bind(*args, **kwargs).arguments.items():
        kind = spec.parameters[key].kind
        if kind in (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.POSITIONAL_ONLY):
            if kwargs:
                raise InputError(f'The entry "{name}" is given both *args and keywords. Name its parameters.')
            return args
        sample |= value if kind is inspect.Parameter.VAR_KEYWORD else {key: value}
    return sample
