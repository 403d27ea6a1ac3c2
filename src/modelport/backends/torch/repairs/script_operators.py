"""TorchScript's operators, through torch's Python functions. A number that is traced is a tensor."""

import contextlib
import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from modelport.backends.torch.repairs.control_flow import UNSET, truth
from modelport.backends.torch.repairs.nodes import INTERNALS, as_tensor, is_traced, untraced
from modelport.backends.torch.repairs.python_values import binary, substitute

# By the numbers that TorchScript has for them.
_DTYPES = dict(
    enumerate((torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64, torch.half, torch.float, torch.double))
) | {9: torch.complex64, 11: torch.bool}
_PLACEMENT = ("layout", "device", "pin_memory", "memory_format", "requires_grad")
_LIBRARIES = ("_VariableFunctions", "_nn", "_linalg", "_fft", "_special")


def _kept(function: Callable[..., Any]) -> Callable[..., Any]:
    return substitute(function, flow=False)  # type: ignore[no-any-return]


def _contains(items: Any, item: Any) -> Any:
    return (
        functools.reduce(operator.or_, [item == each for each in items]) if is_traced(item) and items else item in items
    )


def _slice(input: Any, *rest: Any) -> Any:
    if not isinstance(input, Tensor):
        return input[slice(*rest)]
    dim, start, end, step = rest
    return input[(*[slice(None)] * (dim % input.ndim), slice(start, end, step))]


def _append(items: list[Any], item: Any) -> list[Any]:
    items.append(item)
    return items


_ON_ANYTHING: dict[str, Callable[..., Any]] = {
    "ListConstruct": lambda *items: list(items),
    "TupleConstruct": lambda *items: items,
    "DictConstruct": lambda *items: dict(zip(items[::2], items[1::2], strict=True)),
    "Uninitialized": lambda: UNSET,
    "unchecked_cast": lambda value: value,
    "NumToTensor": as_tensor,
    "device": lambda tensor: tensor.device,
    "dtype": lambda tensor: next(number for number, dtype in _DTYPES.items() if dtype == tensor.dtype),
    "is_cuda": lambda tensor: False,
    "dim": lambda tensor: tensor.ndim,
    "size": lambda tensor, dim=None: list(tensor.shape) if dim is None else tensor.shape[dim],
    "len": lambda items: items.shape[0] if isinstance(items, Tensor) else len(items),
    "slice": _slice,
    "select": lambda tensor, dim, index: tensor.select(dim, index),
    "index": lambda tensor, indices: tensor[tuple(slice(None) if each is None else each for each in indices)],
    "append": _append,
    "list": list,
    "format": lambda text, *_: text,
    "warn": lambda *_: None,
    "__is__": operator.is_,
    "__isnot__": operator.is_not,
    "__not__": lambda value: ~truth(value) if is_traced(value) else not value,
    "__contains__": _contains,
    **dict.fromkeys(("__getitem__", "TupleIndex"), operator.getitem),
    **dict.fromkeys(("Int", "IntImplicit"), _kept(int)),
    **dict.fromkeys(("Float", "FloatImplicit"), _kept(float)),
    **dict.fromkeys(("ScalarImplicit", "item"), lambda value: value.reshape(()) if is_traced(value) else value.item()),
    "Bool": _kept(bool),
}
_ON_NUMBERS: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge", "neg", "__and__", "__or__")},
    **{name: functools.partial(binary, name) for name in ("add", "sub", "mul", "floordiv", "pow")},
    "div": functools.partial(binary, "truediv"),
    "remainder": functools.partial(binary, "mod"),
    **{function.__name__: _kept(function) for function in (min, max, math.ceil, math.floor, math.sqrt, math.log)},
}


def run_operator(node: Any, given: list[Any]) -> Sequence[Any]:
    """The values of the node's outputs."""
    name = node.kind().partition("::")[2]
    if name == "Constant":
        with untraced():
            return [node.output().toIValue()]
    if name in ("TupleUnpack", "ListUnpack"):
        return list(given[0])
    if name in _ON_ANYTHING:
        return [_ON_ANYTHING[name](*given)]
    if name in _ON_NUMBERS and not any("Tensor" in str(each.type()) for each in node.inputs()):
        return [_ON_NUMBERS[name](*given)]
    result = _call(node, name, given)
    return [result] if node.outputsSize() == 1 else result or ()


def _call(node: Any, name: str, given: list[Any]) -> Any:
    schema = torch._C.parse_schema(node.schema())
    named = {each.name: value for each, value in zip(schema.arguments, given, strict=True)}
    if named.get("dtype") is not None:
        named["dtype"] = _DTYPES[named["dtype"]]
    if name == "to":
        dtype = named["other"].dtype if "other" in named else named.get("dtype")
        return given[0] if dtype is None else given[0].to(dtype)
    if name == "tensor":
        return _kept(torch.tensor)(given[0], dtype=named.get("dtype"))
    args = [named[each.name] for each in schema.arguments if not each.kwarg_only]
    kwargs = {
        each.name: named[each.name] for each in schema.arguments if each.kwarg_only and each.name not in _PLACEMENT
    }
    holders = (*(getattr(INTERNALS, library) for library in _LIBRARIES), Tensor)
    for function in filter(None, (getattr(holder, name, None) for holder in holders)):
        with contextlib.suppress(TypeError):
            return function(*args, **kwargs)
    # This way in takes any operator, but would freeze a size.
    sizes = [value for each, value in zip(node.inputs(), given, strict=True) if "Tensor" not in str(each.type())]
    if any(map(is_traced, tree_leaves(sizes))):
        raise NotImplementedError(f"the operator {name} is not supported with sizes that vary")
    return getattr(getattr(torch.ops, node.kind().partition("::")[0]), name)(*given)
