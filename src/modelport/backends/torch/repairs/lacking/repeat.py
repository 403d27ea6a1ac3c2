"""A loop inside a replaced operator, whose number of rounds may follow the input."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from modelport.backends.torch.repairs.control_flow import Loop
from modelport.backends.torch.repairs.counted import counted_range
from modelport.backends.torch.repairs.nodes import as_tensor, is_traced

Round = Callable[..., Sequence[Tensor]]


def repeat(count: Any, step: Round, *state: Tensor) -> list[Tensor]:
    """`step(index, *state)` gives the next state."""
    values = list(state)
    loop = Loop(counted_range(count) if is_traced(count) else range(count), None, [lambda: values], [False])
    for index in loop:
        (values,) = loop.take() or [values]
        values = list(step(as_tensor(index), *values))
    (values,) = loop.take() or [values]
    return list(values)


def doubling(length: Any, step: Round, *state: Tensor, backwards: bool = False) -> list[Tensor]:
    """`step(size, *state)` for each power of two below `length`."""
    sizes = torch.tensor([1 << power for power in range(40)])
    count = (sizes < length).sum() if is_traced(length) else int(length - 1).bit_length()
    return repeat(count, lambda index, *now: step(sizes[count - 1 - index if backwards else index], *now), *state)
