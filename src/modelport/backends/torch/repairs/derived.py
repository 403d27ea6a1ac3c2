"""Follow which tensors derive from the contents of a model's inputs, from inside a TorchFunctionMode.

The marks are on the tensors themselves. This runs for every operator, and a weak dictionary would take longer than
most do.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch

TO_PYTHON = frozenset(
    {"__bool__", "__int__", "__index__", "__float__", "__complex__", "__contains__", "__array__"}
    | {"item", "tolist", "numpy", "equal", "allclose", "is_nonzero"}
)

_CONTENTS, _SIZE = "_contents_follow_inputs", "_size_follows_inputs"
_SIZES = frozenset({"shape", "size", "numel", "nelement", "__len__", "_shape_as_tensor"})
_SECOND_IS_A_PATTERN = frozenset({"to", "type_as", "expand_as", "view_as", "reshape_as"})
_SELECTING = frozenset({"nonzero", "argwhere", "masked_select", "unique", "unique_consecutive"})
# From which operand on their operands are sizes.
_SIZED_BY = {"arange": 0, "zeros": 0, "ones": 0, "narrow": 3, "topk": 1, "repeat": 1, "repeat_interleave": 1}
_INTO_THE_FIRST = ("__setitem__", "index_add", "index_put", "index_copy", "index_fill", "scatter", "masked_scatter")


def name_of(func: Any) -> str:
    """That of a function, or of the property that it gets."""
    name = getattr(func, "__name__", "")
    return str(getattr(func.__self__, "__name__", name) if name == "__get__" else name)


def mark_input(tensor: Any) -> None:
    _mark(tensor, _CONTENTS)


def is_derived(value: Any) -> bool:
    return _has([value], _CONTENTS)


def reads_contents(name: str, args: Sequence[Any]) -> bool:
    """Whether this call hands Python something that follows the inputs' contents, such as a count of matches."""
    return _has(args, _CONTENTS) if name in TO_PYTHON else name in _SIZES and _has(args[:1], _SIZE)


def follow(name: str, args: Sequence[Any], kwargs: Mapping[str, Any] | None, result: Any) -> None:
    operands = [*args, *kwargs.values()] if kwargs else args
    is_sized = _has(operands, _SIZE)
    if not is_sized and not _has(operands, _CONTENTS):
        return
    if name in _SIZES:  # While tracing, sizes are tensors too.
        _mark(result if is_sized else None, _CONTENTS)
        return
    if name.endswith("_like") or name.startswith("new_"):
        sources = operands[1:]
    else:
        sources = operands[:1] if name in _SECOND_IS_A_PATTERN else operands
    target = args[0] if name == "__setitem__" else result
    if _has(sources, _CONTENTS):
        _mark(target, _CONTENTS)
        if isinstance(target, torch.Tensor) and args and target is args[0]:
            _mark(target._base, _CONTENTS)
    if _has(args[:1], _SIZE) if name.startswith(_INTO_THE_FIRST) else is_sized or _selects(name, operands):
        _mark(target, _SIZE)


def _selects(name: str, operands: Sequence[Any]) -> bool:
    """Whether the size of its result follows the contents of an operand."""
    if name in _SELECTING or (name == "where" and len(operands) == 1):
        return True
    if name == "__getitem__":
        parts = operands[1] if isinstance(operands[1], tuple) else [operands[1]]
        is_mask = [isinstance(each, torch.Tensor) and each.dtype == torch.bool for each in parts]
        return _has(
            [each for each, masks in zip(parts, is_mask, strict=True) if masks or type(each) is slice], _CONTENTS
        )
    return name in _SIZED_BY and _has(operands[_SIZED_BY[name] :], _CONTENTS)


def _mark(value: Any, mark: str) -> None:
    if isinstance(value, torch.Tensor):
        value.__dict__[mark] = True
    elif isinstance(value, tuple | list):
        for part in value:
            _mark(part, mark)


def _has(values: Iterable[Any], mark: str) -> bool:
    for value in values:
        if isinstance(value, torch.Tensor):
            if mark in value.__dict__:
                return True
        elif isinstance(value, tuple | list):
            if _has(value, mark):
                return True
        elif isinstance(value, slice) and _has((value.start, value.stop), mark):
            return True
    return False
