"""Keep indices inside their tables. On a GPU one that is not ends CUDA for the process, and a package may abort."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

_BY_ROW = ("embedding", "embedding_bag", "embedding_bag_forward_only")
_ALONG_AN_AXIS = (
    "index_select", "index_add", "index_copy", "index_reduce", "gather", "scatter", "scatter_add", "scatter_reduce",
)  # fmt: skip
_BY_SUBSCRIPT = ("index", "index_put", "index_put_impl", "unsafe_index", "unsafe_index_put")
_OTHERS = ("index_fill", "take", "take_along_dim", "one_hot")
_MASKS = (torch.bool, torch.uint8)

OUTSIDE = "an id or an index lies outside its table"


def takes_indices(operator: Any) -> bool:
    return _name_of(operator) in (*_BY_ROW, *_ALONG_AN_AXIS, *_BY_SUBSCRIPT, *_OTHERS)


def _name_of(operator: Any) -> str:
    is_aten = isinstance(operator, torch._ops.OpOverload) and operator.namespace == "aten"
    return str(operator.overloadpacket.__name__).strip("_") if is_aten else ""


def bounded_indices(operator: Any, args: Sequence[Any]) -> Iterator[tuple[torch.Tensor, int, int]]:
    """Each argument that holds indices, with the least and the largest that the operator takes."""
    name = _name_of(operator)
    if name in _BY_ROW:
        yield args[1], 0, args[0].shape[0] - 1
    elif name in _ALONG_AN_AXIS:
        yield args[2], 0, _length(args[0], args[1]) - 1
    elif name == "index_fill":
        yield _from_either_end(args[2], _length(args[0], args[1]))
    elif name in ("take", "take_along_dim"):
        yield _from_either_end(args[1], _length(args[0], args[2] if args[2:] else None))
    elif name == "one_hot" and args[1:] and args[1] > 0:
        yield args[0], 0, args[1] - 1
    elif name in _BY_SUBSCRIPT:
        axis = 0
        for indices in args[1]:
            is_mask = indices is not None and indices.dtype in _MASKS
            if indices is not None and not is_mask:
                yield _from_either_end(indices, args[0].shape[axis])
            axis += indices.ndim if is_mask else 1


def _length(tensor: torch.Tensor, axis: int | None) -> int:
    return tensor.shape[axis] if tensor.ndim and axis is not None else tensor.numel()


def _from_either_end(indices: torch.Tensor, length: int) -> tuple[torch.Tensor, int, int]:
    return indices, -length, length - 1


def call_clamped(operator: Any, *args: Any, **kwargs: Any) -> tuple[Any, list[torch.Tensor]]:
    """The operator's result for indices that are clamped to their tables, and flags that say where that moved one.

    It never waits for the device, so it can be compiled and captured.
    """
    bounded = list(bounded_indices(operator, args))
    clamped = [indices.clamp(low, high) for indices, low, high in bounded]
    flags = [(safe != indices).any() for safe, (indices, _, _) in zip(clamped, bounded, strict=True)]
    name = _name_of(operator)
    if name in _BY_SUBSCRIPT:
        pending = iter(clamped)
        subscripts = [each if each is None or each.dtype in _MASKS else next(pending) for each in args[1]]
        args = (args[0], subscripts, *args[2:])
    elif clamped:
        place = 0 if name == "one_hot" else 2 if name in (*_ALONG_AN_AXIS, "index_fill") else 1
        args = (*args[:place], clamped[0], *args[place + 1 :])
    return operator(*args, **kwargs), flags


def any_of(flags: Sequence[torch.Tensor | Sequence[torch.Tensor]], device: torch.device) -> torch.Tensor:
    """One flag for all. A map or a scan gives one for each of its rounds."""
    found = [flag.any() for flag in tree_leaves(flags)]
    return torch.stack(found).any() if found else torch.zeros((), dtype=torch.bool, device=device)
