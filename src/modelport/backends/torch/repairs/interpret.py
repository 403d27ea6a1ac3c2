"""Run TorchScript as Python, one operator at a time, so that the repairs for Python models reach it too."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from modelport.backends.torch.repairs.control_flow import choose, truth
from modelport.backends.torch.repairs.lacking.repeat import repeat
from modelport.backends.torch.repairs.nodes import as_tensor, concrete, is_traced, untraced
from modelport.backends.torch.repairs.script_operators import run_operator
from modelport.runtime.core.errors import first_line


class Interpreted(torch.nn.Module):
    """It stands in for a scripted module. `lost` gets the error of each side of a branch that cannot be traced."""

    def __init__(self, script: Any, lost: list[str]) -> None:
        super().__init__()
        vars(self).update(
            script=script, lost=lost, training=False
        )  # Not as a submodule, which exporters would compile.

    def __getattr__(self, name: str) -> Any:
        script = vars(self).get("script")
        if script is None or name not in script._c._method_names():
            return getattr(script, name)
        return lambda *args, **kwargs: self._call(name, args, kwargs)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self._call("forward", args, kwargs)

    def _call(self, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        method = getattr(self.script, name)
        rest = [kwargs.get(each.name, each.default_value) for each in method.schema.arguments[1 + len(args) :]]
        return _Run(self.lost).block(method.inlined_graph, [_Part(self.script._c, ""), *args, *rest])[0]


def with_scripts_interpreted(module: torch.nn.Module, lost: list[str]) -> torch.nn.Module:
    """`module` is a copy that may be changed."""
    if isinstance(module, torch.jit.ScriptModule):
        return Interpreted(module, lost)
    for name, child in module.named_children():
        setattr(module, name, with_scripts_interpreted(child, lost))
    return module


def has_scripts(module: torch.nn.Module) -> bool:
    return any(isinstance(part, torch.jit.ScriptModule) for part in module.modules())


@dataclass(frozen=True)
class _Part:
    script: Any
    path: str


class _Refusal(ValueError):
    """The script itself raised."""


@dataclass
class _Run:
    """`attributes` are those that the script has read or set, by path. Its own stay as they were."""

    lost: list[str]
    values: dict[int, Any] = field(default_factory=dict)
    attributes: dict[str, Any] = field(default_factory=dict)
    originals: dict[str, Any] = field(default_factory=dict)

    def block(self, block: Any, inputs: Sequence[Any]) -> list[Any]:
        self.values.update(zip((each.unique() for each in block.inputs()), inputs, strict=True))
        for node in block.nodes():
            results = self._node(node, [self.values[each.unique()] for each in node.inputs()])
            self.values.update(zip((each.unique() for each in node.outputs()), results, strict=False))
        return [self.values[each.unique()] for each in block.outputs()]

    def _node(self, node: Any, given: list[Any]) -> Sequence[Any]:
        kind = node.kind()
        if kind == "prim::If":
            return self._branch(node, given[0])
        if kind == "prim::Loop":
            return self._loop(next(node.blocks()), *given)
        if kind == "prim::RaiseException":
            raise _Refusal(given[0])
        if kind not in ("prim::GetAttr", "prim::SetAttr"):
            return run_operator(node, given)
        path = f"{given[0].path}.{node.s('name')}"
        if path not in self.originals:
            held = given[0].script.getattr(node.s("name"))
            held = held.detach() if isinstance(held, torch.Tensor) else held
            self.originals[path] = _Part(held, path) if isinstance(held, torch.ScriptModule) else held
        if kind == "prim::SetAttr":
            self.attributes[path] = given[1]
        return [self.attributes.get(path, self.originals[path])]

    def _branch(self, node: Any, condition: Any) -> list[Any]:
        sides, is_true = list(node.blocks()), bool(concrete(condition))
        taken, other = sides if is_true else sides[::-1]
        if not is_traced(condition):
            return self.block(taken, ())
        before = dict(self.attributes)
        theirs = (self.block(other, ()), self.attributes) if self._can_run(other) else None
        self.attributes = before
        ours = self.block(taken, ())
        if theirs is None:
            return ours
        paths = sorted(self.attributes.keys() | theirs[1].keys())
        both = [
            [*results, *(held.get(path, self.originals[path]) for path in paths)]
            for results, held in ((ours, self.attributes), theirs)
        ]
        merged = choose(truth(condition), *(both if is_true else both[::-1]))
        if not isinstance(merged, list):
            raise NotImplementedError("the sides of a branch in TorchScript give values of different kinds")
        self.attributes = dict(zip(paths, merged[len(ours) :], strict=True))
        return merged[: len(ours)]

    def _can_run(self, side: Any) -> bool:
        """Tried out of the tracer's sight, since an operator that raises leaves its graph broken."""
        values = {key: list(value) if type(value) is list else value for key, value in self.values.items()}
        try:
            with untraced():
                _Run(self.lost, values, dict(self.attributes), dict(self.originals)).block(side, ())
        except _Refusal:
            return False
        except Exception as error:
            self.lost.append(first_line(error))
            return False
        return True

    def _loop(self, body: Any, count: Any, going: Any, *state: Any) -> Sequence[Any]:
        def step(index: Any, *now: Any) -> Sequence[Any]:
            again, *after = self.block(body, [index, *now])
            if again is not True:
                raise NotImplementedError("a loop in TorchScript that may end early is not supported")
            return [as_tensor(each) for each in after]

        if is_traced(count) and going is True:
            return repeat(count, step, *map(as_tensor, state))
        index = 0
        while going and index < count:
            going, *state = self.block(body, [index, *state])  # type: ignore[assignment]
            index += 1
            if is_traced(going):
                raise NotImplementedError("a loop in TorchScript that ends on a value is not supported")
        return state
