"""Python sequences whose length follows the input, such as `range(x.shape[1])` or `x.unbind(1)`."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from modelport.backends.torch.repairs.nodes import MARKERS, as_tensor, concrete, is_traced, node, untraced


class Counted(list[Any]):
    """An ordinary list of this example's items. `length` is traced, and `item(i)` traces any one of them."""

    def __init__(self, items: Iterable[Any], length: Any, item: Callable[[Any], Any]) -> None:
        super().__init__(items)
        self.length, self.item = length, item

    def __getitem__(self, index: Any) -> Any:
        if not isinstance(index, slice):
            return self.item(index if is_traced(index) or index >= 0 else self.length + index)
        forwards = index.step is None or index.step > 0
        order = torch.arange(self.length)
        positions = order[index] if forwards else order.flip(0)[:: -index.step]
        if not forwards and (index.start, index.stop) != (None, None):
            raise NotImplementedError("a bounded, backward slice of a list of dynamic length is not supported")
        return self._picked(list(self)[slice(*map(concrete, (index.start, index.stop, index.step)))], positions)

    def _picked(self, items: list[Any], positions: Tensor) -> Counted:
        return Counted(items, as_tensor(positions.shape[0]), lambda index: self.item(positions[index]))


class Given(Counted):
    """A list that the model takes as an input."""


class Collected(Counted):
    """The tensors that a loop appended. `join(dim, new_axis)` traces their concatenation."""

    def __init__(self, items: list[Tensor], join: Callable[[int, bool], Tensor]) -> None:
        self.join = join
        self._stacked: Tensor | None = None
        list.__init__(self, items)

    def __getattr__(self, name: str) -> Any:
        if name not in ("length", "item"):
            raise AttributeError(name)
        stacked = self.join(0, True)  # Only on demand: the items may differ in shape.
        self.length, self.item = as_tensor(stacked.shape[0]), stacked.__getitem__
        return getattr(self, name)

    def _picked(self, items: list[Any], positions: Tensor) -> Counted:
        rows = self.item(positions)

        def join(dim: int, new_axis: bool) -> Tensor:
            dim %= rows.ndim - (not new_axis)
            moved: Tensor = rows.movedim(0, dim)
            return moved if new_axis else moved.flatten(dim, dim + 1)

        return Collected(items, join)

    def reverse(self) -> None:
        backwards = self[::-1]
        super().reverse()
        self.__dict__ = {"join": backwards.join}


def collect(items: list[Tensor], sequence: Tensor) -> Collected:
    """`sequence` is the loop's output that stands for them."""

    def join(dim: int, new_axis: bool) -> Tensor:
        with untraced():
            result = (torch.stack if new_axis else torch.cat)(items, dim)
        return node(f"{MARKERS}::Join", [sequence], [result], axis_i=dim % result.ndim, new_axis_i=int(new_axis))[0]

    return Collected(items, join)


def rows_of(tensor: Tensor, dim: int = 0) -> Counted:
    return Counted(tensor.unbind(dim), as_tensor(tensor.shape[dim]), lambda index: tensor.select(dim, index))


def as_counted(items: Any) -> Any:
    return rows_of(items) if is_traced(items) else items


def counted_range(*bounds: Any) -> Counted:
    start, stop, step = (0, *bounds, 1) if len(bounds) == 1 else (*bounds, 1)[:3]
    span, stride = (stop - start, step) if concrete(step) > 0 else (start - stop, -step)
    length = (as_tensor(span).clamp(min=0) + stride - 1) // stride
    return Counted(range(*map(concrete, bounds)), length, lambda index: start + index * step)


def counted_split(tensor: Tensor, split_size_or_sections: Any = None, dim: int = 0, split_size: Any = None) -> Any:
    size = split_size if split_size_or_sections is None else split_size_or_sections
    if isinstance(size, list | tuple):
        return tensor.split(size, dim)
    before = (slice(None),) * (dim % tensor.ndim)
    if isinstance(size, Tensor) and size.ndim:
        ends = size.cumsum(0)
        return tuple(tensor[(*before, slice(ends[n] - size[n], ends[n]))] for n in range(concrete(size.shape[0])))
    starts = counted_range(0, tensor.shape[dim], size)

    def piece(index: Any) -> Tensor:
        return tensor[(*before, slice(index * size, (index + 1) * size))]

    return Counted(map(piece, range(len(starts))), starts.length, piece)


def counted_zip(*parts: Any, strict: bool = False) -> Any:
    counted = [as_counted(part) for part in parts]
    if not all(isinstance(part, Counted) for part in counted):
        return zip(*parts, strict=strict)
    length = torch.stack([part.length for part in counted]).min()
    return Counted(zip(*counted, strict=False), length, lambda index: tuple(part.item(index) for part in counted))


def counted_enumerate(items: Any, start: int = 0) -> Counted:
    items = as_counted(items)
    return Counted(enumerate(items, start), items.length, lambda index: (index + start, items.item(index)))
