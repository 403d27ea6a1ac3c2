"""Trace both sides of a branch, and one round of a loop, between markers that later become ONNX's If and Loop."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_map, tree_unflatten

from modelport.backends.torch.repairs.complex_tensor import Complex
from modelport.backends.torch.repairs.counted import Counted, collect
from modelport.backends.torch.repairs.nodes import MARKERS, as_tensor, concrete, is_traced, is_tracing, node, untraced
from modelport.backends.torch.repairs.views import Views

Reader: TypeAlias = Callable[[], Any]

_NO_LIMIT = 2**62
_IS_NONE = "_is_none_when"

torch.utils._pytree.register_pytree_node(Complex, lambda z: ([z.real, z.imag], None), lambda parts, _: Complex(*parts))


class OtherExampleNeeded(Exception):
    """The side of a branch that this example does not take cannot run on it."""


class _Unset:
    """A variable with no value yet, or with values that one graph cannot hold. Using it raises."""


UNSET = _Unset()


def _read(readers: Sequence[Reader]) -> list[Any]:
    values = []
    for reader in readers:
        try:
            values.append(reader())
        except (NameError, AttributeError):
            values.append(UNSET)
    return values


def _is_value(leaf: Any) -> bool:
    return isinstance(leaf, Tensor | bool | int | float)


def truth(value: Tensor) -> Tensor:
    return value.bool().reshape(())


class Either:
    """One of two things that a graph cannot hold, such as layers. Calling it traces both, and picks a result."""

    def __init__(self, condition: Tensor, when_true: Any, when_false: Any) -> None:
        self._condition, self._sides = condition, (when_true, when_false)

    def map(self, function: Callable[[Any], Any]) -> Any:
        return choose(
            self._condition, *(s.map(function) if isinstance(s, Either) else function(s) for s in self._sides)
        )

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.map(lambda side: side(*args, **kwargs))

    def __bool__(self) -> bool:
        raise NotImplementedError("a value that is a tensor on only one side of a branch is not supported")


def is_none(value: Any) -> Any:
    """A value that is None on one side of a branch goes on as the other side's tensor, and only this test knows."""
    return value.__dict__.get(_IS_NONE, False) if isinstance(value, Tensor) else value is None


def choose(condition: Tensor, when_true: Any, when_false: Any) -> Any:
    """Merge two values of like structure into one that the graph picks at run time."""
    if when_true is when_false or when_false is UNSET:
        return when_true
    if when_true is UNSET:
        return when_false
    if {type(when_true), type(when_false)} == {Tensor, type(None)}:
        tensor = (when_false if when_true is None else when_true).clone()
        tensor.__dict__[_IS_NONE] = condition if when_true is None else ~condition
        return tensor
    (first, structure), (second, other) = tree_flatten(when_true), tree_flatten(when_false)
    if structure != other:
        return UNSET
    differing = [
        index
        for index, (a, b) in enumerate(zip(first, second, strict=True))
        if a is not b and (isinstance(a, Tensor) or isinstance(b, Tensor) or a != b)
    ]
    if not all(_is_value(side[index]) for side in (first, second) for index in differing):
        return Either(condition, when_true, when_false) if structure.is_leaf() else UNSET
    pairs = [_alike(first[index], second[index]) for index in differing]
    if pairs:
        trues, falses = zip(*pairs, strict=True)
        merged = node(f"{MARKERS}::Select", [condition, *trues, *falses], trues if concrete(condition) else falses)
        for index, tensor in zip(differing, merged, strict=True):
            first[index] = tensor
    return tree_unflatten(first, structure)


def _alike(a: Any, b: Any) -> tuple[Tensor, Tensor]:
    with untraced():
        tensors = isinstance(a, Tensor) or isinstance(b, Tensor)
        dtype = torch.result_type(a, b) if tensors else torch.promote_types(as_tensor(a).dtype, as_tensor(b).dtype)
    return as_tensor(a).to(dtype), as_tensor(b).to(dtype)


class TracedBranch:
    """One execution of an `if`. `changed` marks the variables that a side may write into, not only rebind."""

    def __init__(
        self,
        condition: Any,
        readers: Sequence[Reader],
        changed: Sequence[bool],
        detours: list[TracedBranch],
        views: Views,
    ) -> None:
        self.traced = is_traced(condition)
        self._condition = truth(condition) if self.traced else bool(condition)
        self._readers, self._changed, self._detours = readers, changed, detours
        self._before = _read(readers) if self.traced else []
        self._after_true: list[Any] = []
        self._views = views

    def takes(self, side: bool) -> bool:
        if not self.traced:
            return self._condition is side
        if not side:
            self._after_true = _read(self._readers)
            self._leave_side()
        condition = self._condition
        assert isinstance(condition, Tensor)
        guard = lambda new, old: choose(condition, *((new, old) if side else (old, new)))  # noqa: E731
        self._views.guards.append((condition, guard))
        if concrete(self._condition) is not side:
            self._detours.append(self)
        return True

    def _leave_side(self) -> None:
        self._views.guards.pop()
        if self in self._detours:
            self._detours.remove(self)

    def enter(self) -> list[Any]:
        return [
            tree_map(self._copy, value) if changed else value
            for value, changed in zip(self._before, self._changed, strict=True)
        ]

    def _copy(self, leaf: Any) -> Any:
        """A copy would lose a tensor's aliases, so writes to such a tensor are made conditional instead."""
        is_own = isinstance(leaf, Tensor) and not self._views.is_shared(leaf) and is_none(leaf) is False
        return leaf.clone() if is_own else leaf

    def merge(self) -> list[Any]:
        self._leave_side()
        assert isinstance(self._condition, Tensor)
        pairs = list(zip(self._after_true, _read(self._readers), strict=True))
        # One marker for all of them where possible, so that the work they share stays inside the branch.
        whole = [n for n, pair in enumerate(pairs) if _mergeable(*pair)]
        merged = choose(self._condition, [pairs[n][0] for n in whole], [pairs[n][1] for n in whole])
        return [merged[whole.index(n)] if n in whole else choose(self._condition, *p) for n, p in enumerate(pairs)]


def _mergeable(a: Any, b: Any) -> bool:
    (first, structure), (second, other) = tree_flatten(a), tree_flatten(b)
    return structure == other and all(map(_is_value, first + second))


class Loop:
    """One execution of a `for` over `items`, or of a `while test()`.

    When `pending`, the model's variables have to be set to `take()`: before the round that is traced, and at the end.
    `appended` marks the variables that are lists which the body appends to.
    """

    def __init__(self, items: Any, test: Reader | None, readers: Sequence[Reader], appended: Sequence[bool]) -> None:
        self._items, self._test, self._readers, self._appended = items, test, readers, appended
        self.pending: list[Any] | None = None

    def take(self) -> list[Any] | None:
        values, self.pending = self.pending, None
        return values

    def __iter__(self) -> Iterator[Any]:
        items, test = self._items, self._test
        if test is None and not (isinstance(items, Counted) and is_tracing()):
            yield from items
            return
        # A variable that starts as None has no place in the graph until one round has run.
        done = int(any(value is None for value in _read(self._readers)))
        if test is None:
            yield from [items.item(0)][:done]
            yield from self._traced(items.length - done, True, lambda index: items.item(index + done))
            return
        while not is_traced(condition := test()) or done:
            if not concrete(condition):
                return
            done = 0
            yield None
        yield from self._traced(_NO_LIMIT, truth(condition), lambda index: None)

    def _traced(self, limit: Any, condition: Any, item: Callable[[Any], Any]) -> Iterator[Any]:
        before = _read(self._readers)
        lists = [n for n, value in enumerate(before) if self._appended[n] and type(value) is list]
        # Of a list, the body can read the last element, as in `states.append(cell(x, states[-1]))`.
        leaves, structure = tree_flatten([value[-1:] if n in lists else value for n, value in enumerate(before)])
        carried = [n for n, leaf in enumerate(leaves) if _is_value(leaf)]
        initial = [as_tensor(leaves[n]) for n in carried]
        index, *inner = node(f"{MARKERS}::Begin", [limit, condition, *initial], [as_tensor(0), *initial])
        state = dict(zip(carried, inner, strict=True))
        inside = tree_unflatten([state.get(n, leaf) for n, leaf in enumerate(leaves)], structure)
        self.pending = [before[n][:-1] + value if n in lists else value for n, value in enumerate(inside)]
        yield item(index)

        after = _read(self._readers)
        again = as_tensor(self._test() if self._test else True)
        again, added = truth(again), [after[n][len(before[n]) :] for n in lists]
        outputs = _carried_values(before, after, lists)
        fresh = [n for n, value in enumerate(before) if value is UNSET and isinstance(after[n], Tensor)]
        with untraced():
            if concrete(limit) > 0 and concrete(condition):
                rounds = 1
                while rounds < concrete(limit) and (self._test is None or self._test()):
                    yield item(rounds)
                    rounds += 1
                final = _read(self._readers)
            else:
                final = [after[n] if n in fresh else value for n, value in enumerate(before)]
            results = [
                *_carried_values(before, final, lists),
                *(as_tensor(final[n]) for n in fresh),
                *(as_tensor(new[0]) if new else index for new in added),  # Stands for the list, and has its type.
            ]
        members = [as_tensor(each) for n, new in zip(lists, added, strict=True) for each in (*before[n], *new)]
        made = node(
            f"{MARKERS}::End",
            [index, again, *outputs, *(after[n] for n in fresh), *members],
            [*results, index],
            counts_i=[
                len(outputs),
                len(fresh),
                *(len(x) for n, a in zip(lists, added, strict=True) for x in (before[n], a)),
            ],
        )
        state = dict(zip(carried, made, strict=False))
        self.pending = tree_unflatten([state.get(n, leaf) for n, leaf in enumerate(leaves)], structure)
        for n, value in zip([*fresh, *lists], made[len(carried) :], strict=False):
            self.pending[n] = collect([as_tensor(each) for each in final[n]], value) if n in lists else value


def gathered(items: Counted, comprehension: Callable[[Any], Any]) -> Any:
    """What `comprehension` gives for these items, collected by a loop in the graph."""
    results: list[Any] = []
    loop = Loop(items, None, [lambda: results], [True])
    for item in loop:
        (results,) = loop.take() or [results]
        results.extend(comprehension([item]))
    return (loop.take() or [results])[0]


def _carried_values(before: list[Any], now: list[Any], lists: list[int]) -> list[Tensor]:
    values = []
    for n, (old, new) in enumerate(zip(before, now, strict=True)):
        if n in lists:
            old, new = old[-1:], new[-1:] if old else []
        old_leaves, new_leaves = tree_flatten(old)[0], tree_flatten(new)[0]
        if any(map(_is_value, old_leaves)):
            if len(old_leaves) != len(new_leaves):
                raise NotImplementedError("a variable changes its structure from one round of a loop to the next")
            values += [as_tensor(b) for a, b in zip(old_leaves, new_leaves, strict=True) if _is_value(a)]
    return values
