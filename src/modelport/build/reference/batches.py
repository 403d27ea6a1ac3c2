"""Get the source's answers to many samples, several in a call where it keeps the rows of a batch apart."""

import contextlib
from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np

from modelport.build.reference.binding import answer
from modelport.build.reference.reference import EntryReference
from modelport.build.reference.store import Kept
from modelport.build.sources.source import SourceEntry
from modelport.runtime.core.gate import Gate
from modelport.runtime.core.row_mixing import IndependentRows
from modelport.runtime.core.rows import take_rows
from modelport.runtime.core.tensors import Case, Tensors, read_case
from modelport.runtime.core.tolerance import first_difference

_BATCH_WORK = 0.3  # Nominal seconds. A longer call gains nothing, and its activations leave the caches.
_MOST_SAMPLES = 16
_FEWEST_SAMPLES = 3  # One of each batch is run alone too.


def answer_in_batches(
    entry: SourceEntry, reference: EntryReference, samples: Sequence[Kept], rows: IndependentRows | None
) -> Iterator[tuple[Kept, Case]]:
    """In any order. Only samples of one shape share a call, so nothing is padded.

    Probes have shown the rows to be independent, but a model may tie them together on real inputs only. So a sample of
    each batch is also run alone. If one differs, every sample is run alone, and some are then given twice.
    """
    size = int(min(_BATCH_WORK / reference.call_work, _MOST_SAMPLES))
    if rows is None or size < _FEWEST_SAMPLES or not _can_share_calls(reference, rows):
        yield from _alone(entry, samples)
        return
    for batch in _of_one_shape(samples, size):
        if len(batch) < _FEWEST_SAMPLES:
            yield from _alone(entry, batch)
            continue
        calls = [read_case(kept.path).inputs for kept in batch]
        first, answers = answer(entry, batch[0].name, calls[0]), _together(entry, calls, rows)
        if answers is None or first_difference(first, answers[0], Gate()):
            yield from _alone(entry, samples)
            return
        yield from zip(batch, map(Case, calls, [first, *answers[1:]]), strict=True)


def _can_share_calls(reference: EntryReference, rows: IndependentRows) -> bool:
    """Every input needs rows. With a mask, an output of a size of its own may be cut to the batch's longest row."""
    signature = reference.signature
    has_mask = any(role.kind in ("mask", "length") for role in reference.prober.roles.values())
    own_sizes = {axis for spec in signature.outputs for axis in spec.shape if isinstance(axis, str)} - {*signature.axes}
    has_rows = rows.split is not None and rows.inputs.keys() == set(signature.input_names)
    return has_rows and reference.streams is None and not (has_mask and own_sizes)


def _alone(entry: SourceEntry, samples: Sequence[Kept]) -> Iterator[tuple[Kept, Case]]:
    for kept in samples:
        inputs = read_case(kept.path).inputs
        yield kept, Case(inputs, answer(entry, kept.name, inputs))


def _of_one_shape(samples: Sequence[Kept], size: int) -> Iterator[list[Kept]]:
    by_shape = defaultdict(list)
    for kept in samples:
        by_shape[tuple(kept.shapes.values())].append(kept)
    for alike in by_shape.values():
        yield from (alike[start : start + size] for start in range(0, len(alike), size))


def _together(entry: SourceEntry, calls: Sequence[Tensors], rows: IndependentRows) -> list[Tensors] | None:
    """None if the source refuses the batch."""
    count = rows.count(calls[0])
    joined = {name: np.concatenate([each[name] for each in calls], rows.inputs[name]) for name in calls[0]}
    with contextlib.suppress(Exception):
        outputs = entry(joined)
        return [take_rows(outputs, rows.outputs, range(n * count, (n + 1) * count)) for n in range(len(calls))]
    return None
