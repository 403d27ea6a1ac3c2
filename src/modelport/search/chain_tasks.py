"""The source worker's tasks for checks that span many calls: parts chained, and streams."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from modelport.core.gate import Gate
from modelport.core.request import Artifact
from modelport.core.runtime import open_runner
from modelport.core.state import fit_state
from modelport.core.tensors import Case, Tensors, read_case
from modelport.core.tolerance import Noise
from modelport.reference.evidence import EntryReference, Reference
from modelport.reference.initial_state import is_placeholder
from modelport.search.source_tasks import source_of
from modelport.verify import chain, drift, gates
from modelport.verify.gates import Comparison


def check_chain(
    folder: Path, study: Reference, artifact: Artifact, threads: int, gate: Gate, exact: bool
) -> Comparison:
    whole = source_of(folder).whole
    assert whole is not None
    parts = {each.name: _as_part(artifact, each, threads) for each in study.entries if each.name in study.chained}
    return chain.check_chain(lambda inputs: whole.run_with(inputs, parts), study.chain, gate, exact)


def _as_part(artifact: Artifact, evidence: EntryReference, threads: int) -> Callable[[Tensors], Tensors]:
    signature = evidence.signature
    runner = open_runner(artifact, evidence.name, signature, threads)
    initial = read_case(evidence.streams.initial).inputs if evidence.streams else {}

    def call(given: Tensors) -> Tensors:
        inputs = {n: array for n, array in given.items() if n not in initial or not is_placeholder(array, initial[n])}
        return gates.call(runner, signature, fit_state(initial, signature, inputs) | inputs)

    return call


def chain_noise(folder: Path, case: Path) -> Noise:
    from modelport.backends.torch.diagnose.noise import measure_noise

    whole: Any = source_of(folder).whole
    return measure_noise(whole.entry, read_case(case))


def stream_noise(folder: Path, evidence: EntryReference, first_chunk: Path) -> Noise:
    """How far the source drifts over that stream from itself in double precision."""
    entry: Any = source_of(folder).entries[evidence.name]
    if entry.framework != "torch" or evidence.streams is None:
        return Noise({})
    from modelport.backends.torch.diagnose.noise import run_in_double

    chunks = next(each for each in evidence.streams.recordings if each[0] == first_chunk)
    errors: dict[str, float] = {}
    try:
        for case, precise, _ in drift.replay(
            lambda each: run_in_double(entry, Case(each)), chunks, evidence.streams.pairs
        ):
            for name, rounded in case.outputs.items():
                if rounded.dtype.kind in "fc":
                    error = np.abs(precise[name] - rounded)
                    errors[name] = max(errors.get(name, 0.0), float(error.max(where=np.isfinite(error), initial=0)))
    except (KeyError, ValueError):  # It does not run in double precision, or goes another way there.
        return Noise({})
    return Noise(errors)
