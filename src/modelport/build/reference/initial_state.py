"""Settle which tensors are a streaming entry's state, and what they are before the first chunk."""

import contextlib
import copy
import dataclasses
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from modelport.build.reference.binding import answer, bind_samples
from modelport.build.samples.read import Sample
from modelport.build.sources.source import Source, SourceEntry
from modelport.runtime.core.errors import InputError
from modelport.runtime.core.gate import Gate
from modelport.runtime.core.nesting import flatten_inputs
from modelport.runtime.core.signature import Signature
from modelport.runtime.core.state import Pairs, next_state
from modelport.runtime.core.tensors import Array, Tensors
from modelport.runtime.core.tolerance import first_difference

_MAX_TRIALS = 128


def declare_state(source: Source, flags: Sequence[str]) -> None:
    """Add the pairs that were given as `[ENTRY:]OUTPUT=INPUT`."""
    for text in flags:
        output, _, target = (part.strip() for part in text.partition("="))
        prefix, _, rest = output.partition(":")
        if not output or not target:
            raise InputError(f"--state {text}: write OUTPUT=INPUT, as in output_1=hidden.")
        if prefix in source.entries and rest:
            source.state.setdefault(prefix, {})[rest] = target
        elif len(source.entries) == 1:
            source.state.setdefault(next(iter(source.entries)), {})[output] = target
        else:
            raise InputError(f"--state {text}: write ENTRY:OUTPUT=INPUT. The entries are {', '.join(source.entries)}.")
    source.state = {name: pairs for name, pairs in source.state.items() if pairs and name in source.entries}


def find_initial_state(entry: SourceEntry, declared: Pairs, first: Sample) -> tuple[dict[str, str], Tensors]:
    """The pairs, with nested names spelt out, and the initial state. `first.data` is a dict of arguments.

    A model that starts from None, or from a placeholder such as `zeros(0, 0, 0, 0)`, takes a branch that no graph
    should need. It is given zeros or an empty cache of the real shape instead, if that yields the same answer.
    """
    for target in declared.values():
        if entry.parameters() and not any(
            _under(a, b) for n in entry.parameters() for a, b in ((n, target), (target, n))
        ):
            raise InputError(f'The state goes to "{target}", but the inputs are {", ".join(entry.parameters())}.')
    data = entry.initial_state() | dict(first.data)
    if entry.declared:
        data = _zeros(entry.declared, declared, flatten_inputs(data)) | data
    try:
        inputs = _bind(entry, first, data)
    except InputError as error:
        if any(_under(name, target) for name in flatten_inputs(data) for target in declared.values()):
            raise
        raise InputError(f"{error} The first sample needs the initial state, unless the model has a default.") from None
    outputs = answer(entry.first_answer, first.name, inputs)
    pairs = _spell_out(declared, outputs)
    after = next_state(pairs, outputs)
    state = {name: inputs[name] for name in after if name in inputs}
    for name, array in state.items():
        if array.size and (array.dtype, array.ndim) != (after[name].dtype, after[name].ndim):
            raise InputError(
                f'The state "{name}" is {array.dtype}{list(array.shape)}, but the output that feeds it is '
                f"{after[name].dtype}{list(after[name].shape)}. Check the pairs, which are written OUTPUT=INPUT."
            )
    if all(name in state and not is_placeholder(state[name], after[name]) for name in after):
        return pairs, state
    chunk = {name: value for name, value in data.items() if not any(_under(target, name) for target in after)}
    open_ = {name: array for name, array in after.items() if name not in state or is_placeholder(state[name], array)}
    growing: dict[str, tuple[int, ...]] = {}
    with contextlib.suppress(Exception):
        growing = {name: a.shape for name, a in next_state(pairs, entry(_bind(entry, first, chunk | after))).items()}
    for guess in itertools.islice(_guesses(open_, growing), _MAX_TRIALS):
        with contextlib.suppress(Exception):
            if not first_difference(outputs, entry(_bind(entry, first, chunk | state | guess)), Gate()):
                return pairs, {name: (state | guess)[name] for name in after}
    if missing := after.keys() - state.keys():
        raise InputError(
            f'Without "{min(missing)}" the model starts from a state that is neither zeros nor an empty cache. '
            "Give the initial state in the first sample."
        )
    return pairs, state


def state_to_ship(entry: SourceEntry, declared: Pairs, first: Sample, initial: Tensors) -> Tensors:
    """The first sample may come from the middle of a recording, whose state is neither a start nor anyone else's.

    So that is replaced by the state that the model starts from by itself, or else left out.
    """
    given = [name for name in flatten_inputs(first.data) if any(_under(name, root) for root in declared.values())]
    private = {name for name in given if name in initial and not _is_impersonal(entry, initial[name])}
    if not private:
        return initial
    roots = {target.partition(".")[0] for target in declared.values()}
    chunk = {name: value for name, value in first.data.items() if name.partition(".")[0] not in roots}
    with contextlib.suppress(Exception):
        own = find_initial_state(copy.copy(entry), declared, dataclasses.replace(first, data=chunk))[1]
        if own.keys() == initial.keys():
            return own
    return {name: array for name, array in initial.items() if name not in private}


def _is_impersonal(entry: SourceEntry, array: Array) -> bool:
    """One value throughout, or for every row one of the model's own tensors, such as a learned initial state."""
    return len(np.unique(array)) <= 1 or entry.has_among_weights(array)


def is_placeholder(given: Any, real: Any) -> bool:
    """Whether it is empty, and not merely a cache of the real shape that holds nothing yet."""
    return not given.size and (given.ndim != real.ndim or sum(map(int.__ne__, given.shape, real.shape)) > 1)


def _under(name: str, root: str) -> bool:
    return name == root or name.startswith(f"{root}.")


def _bind(entry: SourceEntry, sample: Sample, data: Mapping[str, Any]) -> Tensors:
    return next(bind_samples(entry, [dataclasses.replace(sample, data=data)]))[1]


def _spell_out(declared: Pairs, outputs: Tensors) -> dict[str, str]:
    pairs: dict[str, str] = {}
    for output, target in declared.items():
        found = {name: target + name.removeprefix(output) for name in outputs if _under(name, output)}
        if not found:
            raise InputError(f'The state comes from "{output}", but the outputs are {", ".join(outputs)}.')
        pairs |= found
    if len(set(pairs.values())) < len(pairs):
        raise InputError("Two outputs feed the same state input. Give each input one.")
    return pairs


def _guesses(real: Tensors, next_shapes: Mapping[str, tuple[int, ...]]) -> Iterator[Tensors]:
    """Zeros, or empty along one axis: first those seen to grow. Tensors of one shape are guessed alike."""
    options = {}
    for name, array in real.items():
        shape, later = array.shape, next_shapes.get(name, array.shape)
        axes = sorted(range(array.ndim - 1, -1, -1), key=lambda axis: shape[axis] == later[axis])
        options[shape] = [shape, *((*shape[:axis], 0, *shape[axis + 1 :]) for axis in axes)]
    for shapes in itertools.product(*options.values()):
        chosen = dict(zip(options, shapes, strict=True))
        yield {name: np.zeros(chosen[array.shape], array.dtype) for name, array in real.items()}


def _zeros(signature: Signature, declared: Pairs, given: Mapping[str, Any]) -> Tensors:
    """For a model file that states its inputs. An axis that no other input sets is a cache's, which starts empty."""
    sizes: dict[int | str, int] = {}
    for spec in signature.inputs:
        if spec.name in given:
            sizes |= dict(zip(spec.shape, np.shape(given[spec.name]), strict=False))
    rows = next((np.shape(value)[0] for value in given.values() if np.ndim(value)), 1)

    def size(index: int, axis: int | str) -> int:
        return axis if isinstance(axis, int) else sizes.get(axis, rows if index == 0 or "batch" in axis.lower() else 0)

    return {
        spec.name: np.zeros([size(*each) for each in enumerate(spec.shape)], spec.dtype)
        for spec in signature.inputs
        if spec.name not in given and any(_under(spec.name, target) for target in declared.values())
    }
