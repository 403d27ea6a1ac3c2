"""Record which lines of a PyTorch model's own code run, and which way each condition goes."""

from __future__ import annotations

import contextlib
import math
import sys
import types
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from modelport.backends.torch.repairs import derived
from modelport.backends.torch.source.call import TorchCall
from modelport.backends.torch.source.diagnose.conditions import MarkConditions
from modelport.build.sources.own_code import Rewritten, is_own, own_files
from modelport.build.sources.watch import Condition, Observation, Observed
from modelport.runtime.core.errors import first_line
from modelport.runtime.core.tensors import Tensors

_MAX_OBSERVATIONS = 4096  # For one condition in one run: a loop over time repeats itself.


class Coverage(TorchFunctionMode):
    """Also the hooks that the rewritten code calls, and the mode that follows which tensors derive from the inputs."""

    def __init__(self, entry: TorchCall) -> None:
        super().__init__()
        self.conditions: list[Condition] = []
        self.failure: str | None = None  # Why the model could not be watched, though it runs.
        self._entry, self._module = entry, entry.fresh()
        self._files = own_files(entry.module)
        self._asserted: set[tuple[str, int]] = set()
        self._marked: set[str] = set()
        self._code: list[Rewritten] = []
        self._operands: dict[int, list[Any]] = defaultdict(list)
        self._run, self._open_tests, self._conversions = Observed(), 0, 0

    def observe(self, inputs: Tensors) -> tuple[Tensors, Observed]:
        while True:
            self._run, self._open_tests = Observed(), 0
            try:
                with self._recording():
                    outputs = self._entry.run(self._module, inputs, self._as_input)
            except Exception as error:
                self._module = self._entry.mended(self._module)
                outputs = self._entry(inputs)  # Raises too, if it is the model that refuses.
                self.failure = first_line(error)
                return outputs, Observed()
            unmarked = set(self._run.lines) - self._marked
            if not unmarked:
                return outputs, self._run
            self._marked |= unmarked
            marker = lambda file, tree: MarkConditions(file, self.conditions, self._asserted).visit(tree)  # noqa: E731
            self._code.append(Rewritten(sorted(unmarked), marker))

    def _as_input(self, tensor: torch.Tensor) -> torch.Tensor:
        derived.mark_input(tensor)
        return tensor

    @contextlib.contextmanager
    def _recording(self) -> Iterator[None]:
        def on_line(frame: types.FrameType, event: str, arg: Any) -> Any:
            self._run.lines.setdefault(frame.f_code.co_filename, set()).add(frame.f_lineno)
            self._run.steps += 1
            return on_line

        def on_call(frame: types.FrameType, event: str, arg: Any) -> Any:
            return on_line if is_own(frame.f_code.co_filename, self._files) else None

        previous = sys.gettrace()
        with contextlib.ExitStack() as stack:
            for code in self._code:
                stack.enter_context(code.active(self))
            stack.enter_context(self)
            stack.callback(sys.settrace, previous)
            sys.settrace(on_call)
            yield

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        name = derived.name_of(func)
        derived.follow(name, args, kwargs, result)
        if derived.reads_contents(name, args):
            caller = sys._getframe(1)
            while caller.f_back and caller.f_globals.get("__name__") in ("torch._tensor", "torch.overrides"):
                caller = caller.f_back
            if caller.f_code.co_filename in self._marked and not self._open_tests:
                lines = (line for *_, line in caller.f_code.co_lines() if line)
                self._run.open_lines |= {(caller.f_code.co_filename, line) for line in lines}
            if name in derived.TO_PYTHON:
                self._converted(result, caller)
        return result

    def _converted(self, result: Any, caller: types.FrameType) -> None:
        """A tensor became a Python value. A truth value that is kept for later is a branch in waiting."""
        self._conversions += 1
        place = caller.f_code.co_filename, caller.f_lineno
        if isinstance(result, bool) and not self._open_tests and place[0] in self._marked:
            if place in self._asserted:
                return
            if Condition(*place) not in self.conditions:
                self.conditions.append(Condition(*place))
            self._note(self.conditions.index(Condition(*place)), Observation(result, None, True))

    def _note(self, number: int, observation: Observation) -> None:
        seen = self._run.observations.setdefault(number, [])
        if len(seen) < _MAX_OBSERVATIONS:
            seen.append(observation)

    def begin(self) -> int:
        self._open_tests += 1
        return self._conversions

    def operand(self, number: int, value: Any) -> Any:
        self._operands[number].append(value)
        return value

    def test(self, number: int, conversions: int, value: Any) -> bool:
        outcome = bool(value)
        self._note(number, Observation(outcome, self._gap(number, value), self._conversions > conversions))
        self._open_tests -= 1
        return outcome

    def stored(self, number: int, value: Any) -> Any:
        gap = self._gap(number, None)
        if isinstance(value, bool | np.bool_):
            self._note(number, Observation(bool(value), gap, False))
        return value

    def count(self, number: int, items: Iterable[Any]) -> Iterator[Any]:
        rounds = 0
        try:
            for rounds, item in enumerate(items, 1):  # noqa: B007
                yield item
        finally:
            self._note(number, Observation(True, rounds, False))

    def pick(self, number: int, choose: Callable[[Any, Any], Any], first: Any, second: Any) -> Any:
        left, right = _number(first), _number(second)
        if left is not None and right is not None:
            self._note(number, Observation(left < right, left - right, False, tie=left == right))
        self._open_tests += 1
        try:
            return choose(first, second)
        finally:
            self._open_tests -= 1

    def _gap(self, number: int, value: Any) -> float | None:
        """How far apart the two operands that decided a comparison are; or a bare number's distance from zero."""
        operands = self._operands.pop(number, None) or [0 if isinstance(value, bool) else value, 0]
        left, right = map(_number, operands[-2:])
        return None if left is None or right is None or not math.isfinite(left - right) else left - right


def _number(value: Any) -> float | None:
    if isinstance(value, torch.Tensor) and value.numel() == 1 and not value.is_complex():
        with torch._C.DisableTorchFunction():
            return float(value)
    return float(value) if isinstance(value, int | float | np.integer | np.floating) else None
