"""LSTMs and GRUs that went through `quantize_dynamic`, which finds a new scale for the state at every step."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from modelport.backends.torch.repairs.control_flow import Loop
from modelport.backends.torch.repairs.counted import rows_of
from modelport.backends.torch.repairs.nodes import is_tracing, untraced
from modelport.backends.torch.repairs.python_values import joined

Linear = Callable[[Tensor, Any, bool], Tensor]


def _step(given: Tensor, remembered: Tensor, state: Sequence[Tensor]) -> list[Tensor]:
    """An LSTM has two tensors of state."""
    if len(state) == 2:
        admit, keep, new, show = (given + remembered).reshape(given.shape[0], 4, -1).unbind(1)
        cell = keep.sigmoid() * state[1] + admit.sigmoid() * new.tanh()
        return [show.sigmoid() * cell.tanh(), cell]
    ours, theirs = (each.reshape(given.shape[0], 3, -1).unbind(1) for each in (given, remembered))
    new = (ours[2] + (ours[0] + theirs[0]).sigmoid() * theirs[2]).tanh()
    return [(state[0] - new) * (ours[1] + theirs[1]).sigmoid() + new]


def run_cell(linear: Linear, values: Tensor, hidden: Any, for_input: Any, for_state: Any) -> Any:
    state = [hidden] if isinstance(hidden, Tensor) else hidden
    found = _step(linear(values, for_input, False), linear(state[0], for_state, False), state)
    return found[0] if isinstance(hidden, Tensor) else tuple(found)


def _run_side(project: Callable[[Tensor, Any], Tensor], steps: Tensor, packed: Any, state: list[Tensor]) -> Any:
    given, outputs = project(steps, packed[0]), list[Tensor]()
    loop = Loop(rows_of(given) if is_tracing() else given, None, [lambda: state, lambda: outputs], [False, True])
    for each in loop:
        state, outputs = loop.take() or (state, outputs)
        state = _step(each, project(state[0], packed[1]), state)
        outputs.append(state[0])
    state, outputs = loop.take() or (state, outputs)
    return joined(True, outputs), state


def run_layers(linear: Linear, is_lstm: bool, values: Tensor, hidden: Any, cells: Any, *settings: Any) -> Any:
    if len(settings) != 6 or not isinstance(settings[0], bool):  # The form for packed sequences has one more tensor.
        return NotImplemented
    _, layers, _, _, is_two_sided, is_batch_first = settings
    steps, starts, ends = values.transpose(0, 1) if is_batch_first else values, hidden if is_lstm else [hidden], []
    for layer in range(layers):
        sides = []
        for is_backwards in (False, True)[: 1 + is_two_sided]:
            number = layer * (1 + is_two_sided) + is_backwards
            with untraced():
                _, _, _, flags, packed = cells[number].__getstate__()[0]
            project = functools.partial(linear, reduce_range=bool(flags and flags[0]))  # type: ignore[call-arg]
            given = steps.flip(0) if is_backwards else steps
            outputs, state = _run_side(project, given, packed, [each[number] for each in starts])
            sides.append(outputs.flip(0) if is_backwards else outputs)
            ends.append(state)
        steps = torch.cat(sides, -1)
    return steps.transpose(0, 1) if is_batch_first else steps, *map(torch.stack, zip(*ends, strict=True))
