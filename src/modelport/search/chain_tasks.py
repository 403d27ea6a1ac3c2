"""The source worker's tasks for checks that span many calls: parts chained, and streams."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path

from modelport.core.gate import Gate
from modelport.core.request import Artifact
from modelport.core.runtime import open_runner
from modelport.core.state import fit_state
from modelport.core.tensors import Tensors, read_case
from modelport.core.tolerance import Noise, largest_errors
from modelport.reference.initial_state import is_placeholder
from modelport.reference.reference import EntryReference, Reference
from modelport.search.source_tasks import source_of
from modelport.verify import chain, drift, gates
from modelport.verify.gates import Comparison


def check_chain(
    folder: Path, reference: Reference, artifact: Artifact, threads: int, gate: Gate, exact: bool
) -> Comparison:
    whole = source_of(folder).whole
    assert whole is not None
    parts = {
        each.name: _as_part(artifact, each, threads) for each in reference.entries if each.name in reference.chained
    }
    return chain.check_chain(lambda inputs: whole.run_with(inputs, parts), reference.chain, gate, exact)


def _as_part(artifact: Artifact, part: EntryReference, threads: int) -> Callable[[Tensors], Tensors]:
    signature = part.signature
    runner = open_runner(artifact, part.name, signature, threads)
    initial = read_case(part.streams.initial).inputs if part.streams else {}

    def call(given: Tensors) -> Tensors:
        inputs = {n: array for n, array in given.items() if n not in initial or not is_placeholder(array, initial[n])}
        return gates.call(runner, signature, fit_state(initial, signature, inputs) | inputs)

    return call


def chain_noise(folder: Path, case: Path) -> Noise:
    whole = source_of(folder).whole
    assert whole is not None
    return whole.entry.rounding_noise(read_case(case), {})


def stream_noise(folder: Path, part: EntryReference, first_chunk: Path) -> Noise:
    """How far the source drifts over that stream from itself in double precision."""
    entry = source_of(folder).entries[part.name]
    assert part.streams is not None
    chunks = next(each for each in part.streams.recordings if each[0] == first_chunk)
    errors: dict[str, float] = {}
    try:
        for case, precise, _ in drift.replay(entry.in_double, chunks, part.streams.pairs):
            for name, error in largest_errors(precise, case.outputs).items():
                errors[name] = max(errors.get(name, 0.0), error)
    except (KeyError, ValueError):  # It does not run in double precision, or goes another way there.
        return Noise({})
    return Noise(errors)
