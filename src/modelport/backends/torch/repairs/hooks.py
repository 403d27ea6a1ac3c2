"""What a model's rewritten code calls while it is traced."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch

from modelport.backends.torch.repairs import python_values
from modelport.backends.torch.repairs.control_flow import (
    Either,
    Loop,
    OtherExampleNeeded,
    Reader,
    TracedBranch,
    choose,
    gathered,
    is_none,
    truth,
)
from modelport.backends.torch.repairs.counted import Counted, as_counted
from modelport.backends.torch.repairs.derived import is_derived
from modelport.backends.torch.repairs.nodes import as_tensor, concrete, is_traced, is_tracing
from modelport.backends.torch.repairs.python_values import unwrap
from modelport.backends.torch.repairs.rewrite import RewriteFunctions
from modelport.backends.torch.repairs.views import Views
from modelport.build.sources.own_code import Rewritten


class KeepPython:
    """Keeps in the graph what tracing would freeze: Python arithmetic always, and for ONNX, branches and loops.

    `settled` are the places whose conditions the probes found not to depend on the input. `views` are
    the operator replacements', which only the ONNX route has.
    """

    binary = staticmethod(python_values.binary)
    is_none = staticmethod(is_none)

    def __init__(self, files: Sequence[str], settled: Sequence[tuple[str, int]], views: Views | None = None) -> None:
        flow = self._flow = views is not None
        self._views = views or Views()
        self._kept: set[str] = set()
        self._detours: list[Any] = []
        self._code = Rewritten(
            files,
            lambda file, tree: RewriteFunctions(
                Path(file).name, {line for where, line in settled if where == file}, flow
            ).visit(tree),
        )

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        with self._code.active(self):
            try:
                yield
            except Exception as error:
                if self._detours:
                    raise OtherExampleNeeded("one side of a branch cannot run on the other's inputs") from error
                raise

    def kept(self) -> tuple[str, ...]:
        return tuple(sorted(self._kept))

    def compared(self, place: str, value: Any) -> Any:
        if is_traced(unwrap(value)):
            self._kept.add(place)
        return value

    def call(self, place: str, function: Any) -> Any:
        if not is_tracing():
            return function
        replacement = python_values.substitute(function, self._flow)
        if function is min or function is max:
            self._kept.add(place)  # On numbers that are not traced, the input has no say in it.
        if getattr(function, "__name__", None) == "item":
            return lambda *args, **kwargs: self.compared(place, replacement(*args, **kwargs))
        return replacement

    def settle(self, value: Any) -> bool:
        """One that follows the input's contents after all is left for the tracer to see, and to report."""
        value = unwrap(value)
        return bool(value if is_derived(value) else concrete(value))

    def negate(self, value: Any) -> Any:
        return ~truth(unwrap(value)) if is_traced(unwrap(value)) else not value

    def connect(self, is_and: bool, *parts: Reader) -> Any:
        """`and` or `or`. Once a part is traced the rest must be too, so they are all evaluated."""
        so_far = None
        for part in parts:
            value = part()
            if is_traced(tensor := unwrap(value)) and (so_far is not None or part is not parts[-1]):
                if tensor.dtype != torch.bool and so_far is None and not is_and and len(parts) == 2:
                    return choose(truth(tensor), tensor, parts[1]())  # `size or default`
                so_far = (
                    truth(tensor) if so_far is None else so_far & truth(tensor) if is_and else so_far | truth(tensor)
                )
            elif (part is parts[-1] and so_far is None) or bool(value) != is_and:
                return value
        return so_far

    def branch(self, place: str, condition: Any, readers: Sequence[Reader], changed: Sequence[bool]) -> TracedBranch:
        return TracedBranch(self.compared(place, unwrap(condition)), readers, changed, self._detours, self._views)

    def select(self, place: str, condition: Any, when_true: Reader, when_false: Reader) -> Any:
        value = None
        branch = self.branch(place, condition, [lambda: value], [False])
        for side, reader in ((True, when_true), (False, when_false)):
            if branch.takes(side):
                value = reader()
        return branch.merge()[0] if branch.traced else value

    def loop(self, place: str, items: Any, test: Reader | None, readers: Sequence[Reader], appended: Any) -> Loop:
        watched = test and (lambda: self.compared(place, unwrap(test())))
        return Loop(as_counted(unwrap(items)), watched, readers, appended)

    def until(self, items: Any, stopped: Reader) -> Any:
        """The items of a loop that had a `break`. They end early if the break does not depend on the input."""
        if isinstance(items, Counted) or is_traced(items):
            return items

        def limited() -> Iterator[Any]:
            for item in items:
                yield item
                if stopped() is True:
                    return

        return limited()

    def comprehend(self, items: Any, comprehension: Callable[[Any], Any]) -> Any:
        items = as_counted(items)
        if not isinstance(items, Counted) or not is_tracing():
            return comprehension(items)
        return gathered(items, comprehension)

    def item(self, container: Any, index: Any) -> Any:
        """`container[index]`, where the input may pick one of several layers."""
        if isinstance(index, Either):
            return index.map(container.__getitem__)
        listed = isinstance(container, torch.nn.ModuleList | torch.nn.Sequential) or type(container) in (list, tuple)
        if not (listed and is_traced(index)):
            return container[index]
        picked = container[0]
        for position, part in list(enumerate(container))[1:]:
            picked = choose(truth((index == position) | (index == position - len(container))), part, picked)
        return picked

    def equal(self, left: Any, right: Any, wanted: bool) -> Any:
        """`==` or `!=`. Python compares shapes by freezing one size after another."""
        shapes = isinstance(left, tuple | list) and isinstance(right, tuple | list) and len(left) == len(right)
        if shapes and any(map(is_traced, (*left, *right))):
            same = torch.stack([truth(as_tensor(a == b)) for a, b in zip(left, right, strict=True)]).all()
            return same if wanted else ~same
        return left == right if wanted else left != right
