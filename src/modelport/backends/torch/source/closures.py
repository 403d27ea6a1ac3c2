"""Point the functions that a copied model holds, such as its hooks, at the copy.

deepcopy shares functions, so a hook that is a closure over the model would go on reading and writing the original.
"""

import contextlib
import functools
import types
from typing import Any, cast

import torch

_FUNCTIONS = (types.FunctionType, types.MethodType)
_MOST_DEPTH = 4


def rebind_functions(memo: dict[int, Any]) -> None:
    """`memo` is deepcopy's, once it has copied the model."""
    rebinder = _Rebinder(memo)
    for copied in _holders(memo):
        places = copied.items() if isinstance(copied, dict) else enumerate(copied)
        for place, value in [each for each in places if type(each[1]) in _FUNCTIONS]:
            copied[place] = rebinder.rebound(value)
    for partial in [each for each in memo.values() if type(each) is functools.partial]:
        parts = map(rebinder.rebound, (partial.func, partial.args, partial.keywords))
        cast(Any, partial).__setstate__((*parts, vars(partial)))


def _holders(memo: dict[int, Any]) -> list[Any]:
    """The copy's dicts and lists, and the attributes of its objects."""
    copies = [each for key, each in memo.items() if key != id(memo) and not isinstance(each, torch.Tensor)]
    holders = [each if isinstance(each, dict | list) else getattr(each, "__dict__", None) for each in copies]
    return [each for each in holders if isinstance(each, dict | list) and each]


class _Rebinder:
    def __init__(self, memo: dict[int, Any]) -> None:
        self._memo = memo
        self._done: dict[int, Any] = {}  # Functions and cells, which several hooks may share.

    def rebound(self, value: Any, depth: int = 0) -> Any:
        """The value itself, unless it leads to something that was copied."""
        if id(value) in self._memo and not isinstance(value, int | float | str):
            return self._memo[id(value)]
        if id(value) in self._done or depth > _MOST_DEPTH:
            return self._done.get(id(value), value)
        if isinstance(value, types.FunctionType):
            self._done[id(value)] = value  # It may call itself.
            self._done[id(value)] = self._function(value, depth)
            return self._done[id(value)]
        if isinstance(value, types.MethodType):
            function, owner = self.rebound(value.__func__, depth + 1), self.rebound(value.__self__, _MOST_DEPTH + 1)
            is_same = function is value.__func__ and owner is value.__self__
            return value if is_same else types.MethodType(function, owner)
        if type(value) in (list, tuple):
            items = [self.rebound(item, depth + 1) for item in value]
            return type(value)(items) if _differ(items, value) else value
        if type(value) is dict:
            items = [self.rebound(item, depth + 1) for item in value.values()]
            return dict(zip(value, items, strict=True)) if _differ(items, value.values()) else value
        return value

    def _function(self, function: types.FunctionType, depth: int) -> types.FunctionType:
        cells = tuple(self._cell(cell, depth) for cell in function.__closure__ or ())
        defaults, keywords = (
            self.rebound(each, depth + 1) for each in (function.__defaults__, function.__kwdefaults__)
        )
        named = {name: function.__globals__.get(name) for name in function.__code__.co_names}
        copied = {name: self._memo[id(value)] for name, value in named.items() if id(value) in self._memo}
        parts = (*cells, defaults, keywords)
        if not copied and not _differ(
            parts, (*(function.__closure__ or ()), function.__defaults__, function.__kwdefaults__)
        ):
            return function
        scope = function.__globals__ | copied if copied else function.__globals__
        rebound = types.FunctionType(function.__code__, scope, function.__name__, defaults, cells)
        rebound.__kwdefaults__, rebound.__qualname__ = keywords, function.__qualname__
        rebound.__module__, rebound.__annotations__ = function.__module__, function.__annotations__
        rebound.__dict__.update({key: self.rebound(value, depth + 1) for key, value in vars(function).items()})
        return rebound

    def _cell(self, cell: types.CellType, depth: int) -> types.CellType:
        if id(cell) not in self._done:
            self._done[id(cell)] = cell
            with contextlib.suppress(ValueError):  # It is empty.
                if (contents := self.rebound(cell.cell_contents, depth + 1)) is not cell.cell_contents:
                    self._done[id(cell)] = types.CellType(contents)
        known: types.CellType = self._done[id(cell)]
        return known


def _differ(first: Any, second: Any) -> bool:
    return any(one is not other for one, other in zip(first, second, strict=True))
